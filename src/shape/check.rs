//! The checks that need arithmetic. Each is a `const fn` on sizes that may be unknown, so the one function
//! refuses a mistake in constants when the program is built, and a mistake in run-time sizes when it runs.

mod numerical;
mod operands;

pub use numerical::*;
pub use operands::*;

use super::describe::Part::{Axis as Dim, Number, Shape, Text};
use super::describe::{Axes, Axis, Form, Message, Operator, Part, Settings};
use super::equivalence::are_one_axis;
use super::kernel_window::Rule;

/// What is wrong, if anything.
pub type Verdict = Option<Message>;
type Size = Option<usize>;

/// Fails the build with the first verdict that objects.
///
/// Call it in a `const` block that stands directly in the function that the user calls, since rustc names only that
/// function's caller. A macro around it would double the length of the error.
#[track_caller]
pub const fn require<const N: usize>(verdicts: [Verdict; N]) {
    let mut at = 0;
    while at < N {
        if let Some(message) = &verdicts[at] {
            macro_rules! by_divisor {
                ($($parts:literal)*) => {
                    match message.uneven_parts {
                        $($parts => uneven::<$parts>(),)*
                        _ => {}
                    }
                };
            }
            by_divisor!(2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);
            by_divisor!(33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63 64);
            fail(message);
        }
        at += 1;
    }
}

#[track_caller]
const fn fail(message: &Message) {
    panic!("{}", message.as_str())
}

/// One wrong number of groups fails on many shapes. rustc reports each constant once, and this one is the same for all.
const fn uneven<const PARTS: usize>() {
    const { fail(&uneven_message(PARTS)) }
}

const fn uneven_message(parts: usize) -> Message {
    Message::new("an axis does not split into # equal parts; the last note has its size", &[Number(parts)])
}

/// `verdict`, marked as one that may be reported together with others on as many `parts`.
const fn on_parts(verdict: Verdict, parts: Size) -> Verdict {
    let (Some(mut message), Some(parts)) = (verdict, parts) else { return verdict };
    message.uneven_parts = parts;
    Some(message)
}

pub const fn unless(holds: bool, text: &str, parts: &[Part]) -> Verdict {
    if holds { None } else { Some(Message::new(text, parts)) }
}

/// For the form of an op that takes no sizes.
pub const fn constant(op: &str, axis: &Axis) -> Verdict {
    unless(
        axis.size.is_some(),
        "`#` needs a constant size, but # is known only at run time: use `#_sized`",
        &[Text(op), Dim(axis), Text(op)],
    )
}

pub const fn all_constant(op: &str, axes: &Axes) -> Verdict {
    let text = "`#` needs constant sizes, but # has one that is known only at run time: use `#_sized`";
    unless(axes.count_from(0).is_some(), text, &[Text(op), Shape(axes), Text(op)])
}

/// `text` takes the whole, then the number of parts.
pub const fn divides(whole: Size, parts: Size, text: &str) -> Verdict {
    let (Some(whole), Some(parts)) = (whole, parts) else { return None };
    unless(parts > 0 && whole % parts == 0, text, &[Number(whole), Number(parts)])
}

/// `text` takes both, in order.
pub const fn equal(a: Size, b: Size, text: &str) -> Verdict {
    let (Some(a), Some(b)) = (a, b) else { return None };
    unless(a == b, text, &[Number(a), Number(b)])
}

pub const fn at_most(a: Size, b: Size, text: &str) -> Verdict {
    let (Some(a), Some(b)) = (a, b) else { return None };
    unless(a <= b, text, &[Number(a), Number(b)])
}

pub const fn first<const N: usize>(verdicts: [Verdict; N]) -> Verdict {
    let mut at = 0;
    while at < N {
        if verdicts[at].is_some() {
            return verdicts[at];
        }
        at += 1;
    }
    None
}

pub const fn heads(width: Size, heads: Size) -> Verdict {
    divides(width, heads, "a width of # does not split into # heads")
}

pub const fn not_empty(op: &str, size: Size) -> Verdict {
    unless(!matches!(size, Some(0)), "`#` needs at least 1 element, but the axis has 0", &[Text(op)])
}

pub const fn narrow(len: Size, size: Size) -> Verdict {
    at_most(len, size, "cannot narrow to # elements an axis of #")
}

/// The padding is on both sides.
pub const fn crop(kept: Size, size: Size, padding: usize) -> Verdict {
    let Some(size) = size else { return None };
    at_most(
        kept,
        Some(size.saturating_add(padding.saturating_mul(2))),
        "cannot crop # pixels out of #, padding included",
    )
}

/// Padding by reflection leaves the edge itself out.
pub const fn reflect(size: Size, before: usize, after: usize) -> Verdict {
    let padding = if before > after { before } else { after };
    let Some(size) = size else { return None };
    unless(
        padding == 0 || padding < size,
        "cannot reflect # elements of an axis of #",
        &[Number(padding), Number(size)],
    )
}

pub const fn topk(k: Size, size: Size) -> Verdict {
    at_most(k, size, "cannot take the top # of an axis of #")
}

pub const fn chunk(size: Size, chunks: usize) -> Verdict {
    on_parts(divides(size, Some(chunks), "an axis of # does not split into # equal chunks"), Some(chunks))
}

pub const fn groups(channels: Size, groups: Size) -> Verdict {
    on_parts(divides(channels, groups, "# channels do not split into # groups"), groups)
}

pub const fn split(size: Size, first: Size, second: Size) -> Verdict {
    let (Some(size), Some(a), Some(b)) = (size, first, second) else { return None };
    unless(
        a.saturating_add(b) == size,
        "cannot split an axis of # into # and #",
        &[Number(size), Number(a), Number(b)],
    )
}

/// An axis that `rearrange!` splits, the product of the parts with given sizes, and whether another is left.
pub const fn parts(size: Size, given: Size, one_is_left: bool) -> Verdict {
    if one_is_left {
        on_parts(divides(size, given, "rearrange: an axis of # does not split into parts of #"), given)
    } else {
        equal(size, given, "rearrange: the axis has size #, but the pattern says #")
    }
}

pub const fn flatten(found: Size, expected: Size) -> Verdict {
    equal(found, expected, "flattening gives # features, but # are expected")
}

pub const fn slice(start: usize, end: usize, step: usize, size: Size) -> Verdict {
    match size {
        Some(size) if end > size => unless(
            false,
            "the slice #..# reaches past an axis of #",
            &[Number(start), Number(end), Number(size)],
        ),
        _ if step == 0 => unless(false, "the step of a slice must be at least 1, but is 0", &[]),
        _ => unless(start <= end, "the slice #..# ends before it starts", &[Number(start), Number(end)]),
    }
}

pub const fn window(size: Size, kernel: Size, settings: Settings) -> Verdict {
    let Settings { stride, before, dilation, .. } = settings;
    if stride == 0 || dilation == 0 || matches!(kernel, Some(0)) {
        return unless(false, "a window's kernel, stride and dilation must each be at least 1, not 0", &[]);
    }
    let (Some(size), Some(kernel)) = (size, kernel) else { return None };
    unless(
        settings.windows(size, kernel) > 0,
        "a kernel of # does not fit an axis of # (padding #, dilation #)",
        &[Number(kernel), Number(size), Number(before), Number(dilation)],
    )
}

/// A window of padding alone would pool nothing.
pub const fn pool_padding(kernel: usize, Settings { before, after, .. }: Settings) -> Verdict {
    let padding = if before > after { before } else { after };
    unless(
        padding <= kernel / 2,
        "a pool's padding of # is more than half its kernel of #",
        &[Number(padding), Number(kernel)],
    )
}

/// The same window along each of the last `axes` axes, of which there are 1 or 2.
pub const fn pool(input: &Axes, axes: usize, kernel: usize, settings: Settings) -> Verdict {
    first([
        window(input.before(axes - 1).size, Some(kernel), settings),
        window(input.before(0).size, Some(kernel), settings),
        pool_padding(kernel, settings),
    ])
}

pub const fn output_padding(extra: usize, Settings { stride, dilation, .. }: Settings) -> Verdict {
    unless(
        extra < stride || extra < dilation,
        "an output padding of # must be below the stride or the dilation",
        &[Number(extra)],
    )
}

/// Whether `rules`, which start from the last axis, suit a kernel of these axes.
pub const fn sweep_rules(rules: &[Rule], kernel: &Axes, may_transpose: bool) -> Verdict {
    let Some(axes @ 1..=3) = kernel.rank() else {
        return unless(false, "a kernel has 1 to 3 axes, but this one has the shape #", &[Shape(kernel)]);
    };
    if rules.len() != 1 && rules.len() != axes {
        return unless(false, "there are # windows for a kernel of #", &[Number(rules.len()), Shape(kernel)]);
    }
    let mut transposed = 0;
    let mut at = 0;
    while at < rules.len() {
        transposed += rules[at].output_padding().is_some() as usize;
        at += 1;
    }
    let text = "only a convolution can be transposed, and only along all of its axes";
    unless(transposed == 0 || (may_transpose && transposed == rules.len()), text, &[])
}

/// Whether a kernel fits the last axes of `input`, and gives the sizes that `output` says.
pub const fn sweep(rules: &[Rule], input: &Axes, kernel: &Axes, output: &Axes) -> Verdict {
    let mut later = kernel.listed().0;
    while later > 0 {
        later -= 1;
        let rule = rules[later % rules.len()];
        let size = input.before(later).size;
        let Some(kernel) = kernel.before(later).size else { continue };
        let settings = rule.settings(kernel);
        let verdict = match (rule, size) {
            (Rule::Doubling, _) => doubled(size, output.before(later).size),
            (Rule::Transposed(_, extra), Some(size)) if settings.spread(size, kernel, extra) == 0 => unless(
                false,
                "a transposed convolution with a kernel of # leaves nothing of an axis of #",
                &[Number(kernel), Number(size)],
            ),
            (Rule::Transposed(_, extra), _) => output_padding(extra, settings),
            _ => window(size, Some(kernel), settings),
        };
        if verdict.is_some() {
            return verdict;
        }
    }
    None
}

/// Doubling undoes a halving only if the size was even.
pub const fn doubled(size: Size, expected: Size) -> Verdict {
    let (Some(size), Some(expected)) = (size, expected) else { return None };
    unless(
        size.saturating_mul(2) == expected,
        "an odd size of # was halved to #, and doubling does not bring it back: pad the input, or use `resize2d`",
        &[Number(expected), Number(size)],
    )
}

/// The same for the last two axes.
pub const fn upsample(input: &Axes, output: &Axes) -> Verdict {
    first([
        doubled(input.before(1).size, output.before(1).size),
        doubled(input.before(0).size, output.before(0).size),
    ])
}

pub const fn conv_groups(channels: Size, per_group: Size, outputs: Size, groups: Size) -> Verdict {
    if let (Some(channels), Some(each), Some(groups)) = (channels, per_group, groups)
        && each.saturating_mul(groups) != channels
    {
        return unless(
            false,
            "the convolution takes # groups of # channels, but the input has #",
            &[Number(groups), Number(each), Number(channels)],
        );
    }
    divides(outputs, groups, "the convolution's # output channels do not split into # groups")
}

pub const fn fit(from: &Axes, to: &Axes) -> Verdict {
    let (Some(rank), Some(other)) = (from.rank(), to.rank()) else { return None };
    let (mut later, mut agree) = (0, rank == other);
    while agree && later < rank {
        agree = equal(from.before(later).size, to.before(later).size, "").is_none();
        later += 1;
    }
    unless(agree, "a tensor of shape # does not fit the shape #", &[Shape(from), Shape(to)])
}

pub const fn respell(from: &Axes, to: &Axes) -> Verdict {
    let (mut left, is_all) = from.listed();
    let mut agree = left == to.listed().0 && is_all == to.listed().1;
    while agree && left > 0 {
        left -= 1;
        agree = are_one_axis(from.before(left), to.before(left));
    }
    unless(
        agree,
        "cannot respell # as #: each axis must keep its size, and its names in their order",
        &[Shape(from), Shape(to)],
    )
}

/// `axes` in a list of distinct ones that follows their order in the shape.
pub const fn increasing(axes: &[isize], rank: Size) -> Verdict {
    const FAR: usize = 1 << 20;
    let rank = if let Some(rank) = rank { rank } else { FAR } as isize;
    let (mut at, mut ordered) = (1, true);
    while at < axes.len() && rank > 0 {
        ordered &=
            axes[at - 1].rem_euclid(rank) < axes[at].rem_euclid(rank) && (axes[at - 1] >= 0 || axes[at] < 0);
        at += 1;
    }
    unless(ordered, "list the axes to reduce once each, from left to right, and any negative ones last", &[])
}

/// The sizes of `to` are known if at most one of them does not follow from `from`.
pub const fn reshape_is_determined(from: &Axes, to: &Axes) -> Verdict {
    let (mut left, is_all) = to.listed();
    let mut unknown = 0;
    while left > 0 {
        left -= 1;
        unknown += !to.before(left).follows_from(from) as usize;
    }
    unless(
        is_all && unknown <= 1,
        "the sizes of # do not follow from those of #: use `reshape_sized`",
        &[Shape(to), Shape(from)],
    )
}

pub const REORDERS: &str =
    "cannot reshape # into #: a reshape never reorders axes, use `transpose` or `permute`";

/// Over the same run-time dims, the two lists of factors must be equal. Otherwise the dims that they share must
/// keep their order, and the rest is left to run time.
pub const fn reshape(from: &Axes, to: &Axes) -> Verdict {
    let (Some(a), Some(b)) = (Factors::of(from), Factors::of(to)) else { return None };
    if !a.has_names_of(&b) || !b.has_names_of(&a) {
        return unless(a.keeps_order_in(&b), REORDERS, &[Shape(from), Shape(to)]);
    }
    let (shapes, counts) = ((Shape(from), Shape(to)), (a.constant(), b.constant()));
    if counts.0 != counts.1 {
        let text = if a.names == 0 {
            "cannot reshape # into #: # elements are not #"
        } else {
            "cannot reshape # into #: the constant axes hold # elements, not #"
        };
        let verdict = unless(false, text, &[shapes.0, shapes.1, Number(counts.0), Number(counts.1)]);
        let divisor =
            if let Some(divisor) = to.uneven_divisor() { Some(divisor) } else { from.uneven_divisor() };
        return on_parts(verdict, divisor);
    }
    let (mut at, mut same) = (0, true);
    while at < a.names {
        same &= a.name[at].is(b.name[at]) && a.between[at] == b.between[at];
        at += 1;
    }
    unless(same, REORDERS, &[shapes.0, shapes.1])
}

const MAX_NAMES: usize = 16;

/// A shape as a product: its named dims in order, and the constant before each and after the last.
struct Factors {
    name: [&'static Axis; MAX_NAMES],
    between: [usize; MAX_NAMES + 1],
    names: usize,
}

impl Factors {
    const fn of(axes: &Axes) -> Option<Self> {
        let Some(mut left) = axes.rank() else { return None };
        let mut factors = Self { name: [&Axis::DYN; MAX_NAMES], between: [1; MAX_NAMES + 1], names: 0 };
        while left > 0 {
            left -= 1;
            if !factors.push(axes.before(left)) {
                return None;
            }
        }
        Some(factors)
    }

    const fn push(&mut self, axis: &'static Axis) -> bool {
        match (axis.size, axis.form) {
            (Some(size), _) => self.between[self.names] = self.between[self.names].saturating_mul(size),
            (_, Form::Arithmetic(Operator::Prod, a, b)) => return self.push(a) && self.push(b),
            _ if self.names == MAX_NAMES => return false,
            _ => {
                self.name[self.names] = axis;
                self.names += 1;
            }
        }
        true
    }

    const fn occurrences(&self, name: &Axis) -> usize {
        let (mut at, mut count) = (0, 0);
        while at < self.names {
            (count, at) = (count + self.name[at].is(name) as usize, at + 1);
        }
        count
    }

    const fn has_names_of(&self, other: &Self) -> bool {
        let mut at = 0;
        while at < other.names
            && self.occurrences(other.name[at]) > 0
            && self.occurrences(other.name[at]) == other.occurrences(other.name[at])
        {
            at += 1;
        }
        at == other.names
    }

    const fn keeps_order_in(&self, other: &Self) -> bool {
        let (mut at, mut theirs) = (0, 0);
        while at < self.names {
            if self.occurrences(self.name[at]) == 1 && other.occurrences(self.name[at]) == 1 {
                while theirs < other.names && !other.name[theirs].is(self.name[at]) {
                    theirs += 1;
                }
                if theirs == other.names {
                    return false;
                }
            }
            at += 1;
        }
        true
    }

    const fn constant(&self) -> usize {
        let (mut at, mut product) = (0, 1usize);
        while at <= self.names {
            (product, at) = (product.saturating_mul(self.between[at]), at + 1);
        }
        product
    }
}
