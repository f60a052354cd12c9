//! Shapes as constant values: what checks at build time read, and what typed methods hand to untyped code.

use std::fmt;

#[derive(Clone, Copy)]
pub struct Axis {
    /// `None` where it is known only at run time.
    pub size: Option<usize>,
    pub form: Form,
}

#[derive(Clone, Copy)]
pub enum Form {
    Const,
    One,
    Dyn,
    Named { name: &'static str, module: &'static str },
    Arithmetic(Operator, &'static Axis, &'static Axis),
}

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub stride: usize,
    /// The padding at each end.
    pub before: usize,
    pub after: usize,
    pub dilation: usize,
    /// Whether a last window counts that reaches past the padding, as long as it does not start after the axis.
    pub ceil: bool,
}

impl Settings {
    pub const fn new(stride: usize, padding: usize, dilation: usize) -> Self {
        Self { stride, before: padding, after: padding, dilation, ceil: false }
    }

    /// With the padding that makes up for `kernel`. If that is odd, the end gets more.
    pub const fn centered(stride: usize, dilation: usize, kernel: usize) -> Self {
        let padding = kernel.saturating_sub(1).saturating_mul(dilation);
        Self { stride, before: padding / 2, after: padding - padding / 2, dilation, ceil: false }
    }

    /// From the first tap to the last.
    pub const fn reach(self, kernel: usize) -> usize {
        kernel.saturating_sub(1).saturating_mul(self.dilation).saturating_add(1)
    }

    pub const fn padded(self, size: usize) -> usize {
        size.saturating_add(self.before).saturating_add(self.after)
    }

    pub const fn windows(self, size: usize, kernel: usize) -> usize {
        if self.stride == 0 || self.dilation == 0 || kernel == 0 {
            return 0;
        }
        let overhang = if self.ceil { self.stride - 1 } else { 0 };
        let Some(room) = self.padded(size).saturating_add(overhang).checked_sub(self.reach(kernel)) else {
            return 0;
        };
        let windows = room / self.stride + 1;
        let starts = size.saturating_add(self.before).div_ceil(self.stride);
        if self.ceil && starts < windows { starts } else { windows }
    }

    /// The size that a transposed convolution makes of `windows`, with `extra` added. 0 if there is none.
    pub const fn spread(self, windows: usize, kernel: usize, extra: usize) -> usize {
        let strides = windows.saturating_sub(1).saturating_mul(self.stride);
        let padded = strides.saturating_add(self.reach(kernel)).saturating_add(extra);
        if windows == 0 || padded > isize::MAX as usize { 0 } else { padded.saturating_sub(self.padded(0)) }
    }

    const fn is(self, other: Self) -> bool {
        self.stride == other.stride
            && self.before == other.before
            && self.after == other.after
            && self.dilation == other.dilation
            && self.ceil == other.ceil
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    Sum,
    Prod,
    Quot,
    /// A quotient that is rounded up.
    QuotUp,
    /// The positions of a kernel, the second operand, along the first.
    Windows(Settings),
    /// The reverse, with this much added.
    Transposed(Settings, usize),
}

impl Operator {
    /// It never fails: the op that builds the dim refuses sizes that make no sense, in its own words.
    pub const fn apply(self, a: usize, b: usize) -> usize {
        match self {
            Self::Sum => a.saturating_add(b),
            Self::Prod => a.saturating_mul(b),
            Self::Quot | Self::QuotUp if b == 0 => 0,
            Self::Quot => a / b,
            Self::QuotUp => a.div_ceil(b),
            Self::Windows(settings) => settings.windows(a, b),
            Self::Transposed(settings, extra) => settings.spread(a, b, extra),
        }
    }

    const fn is(self, other: Self) -> bool {
        match (self, other) {
            (Self::Windows(a), Self::Windows(b)) => a.is(b),
            (Self::Transposed(a, extra), Self::Transposed(b, other)) => a.is(b) && extra == other,
            (Self::Sum, Self::Sum) | (Self::Prod, Self::Prod) => true,
            (Self::Quot, Self::Quot) | (Self::QuotUp, Self::QuotUp) => true,
            _ => false,
        }
    }
}

pub const fn same_text(a: &str, b: &str) -> bool {
    let (a, b, mut at) = (a.as_bytes(), b.as_bytes(), 0);
    while at < a.len() && at < b.len() && a[at] == b[at] {
        at += 1;
    }
    at == a.len() && at == b.len()
}

impl Axis {
    pub const DYN: Self = Self { size: None, form: Form::Dyn };

    pub const fn constant(size: usize) -> Self {
        Self { size: Some(size), form: Form::Const }
    }

    pub const fn named(name: &'static str, module: &'static str) -> Self {
        Self { size: None, form: Form::Named { name, module } }
    }

    pub const fn arithmetic(operator: Operator, a: &'static Self, b: &'static Self) -> Self {
        let size = if let (Some(a), Some(b)) = (a.size, b.size) { Some(operator.apply(a, b)) } else { None };
        Self { size, form: Form::Arithmetic(operator, a, b) }
    }

    /// Whether a size of 1 broadcasts.
    pub const fn stretches(&self) -> bool {
        matches!(self.form, Form::One | Form::Dyn)
    }

    /// Whether it is a name, or a formula in names and constants.
    pub const fn is_named(&self) -> bool {
        self.size.is_none() && !self.has_dyn()
    }

    const fn divides_by(&self, divisor: &Self) -> bool {
        let Form::Arithmetic(operator, a, b) = self.form else { return false };
        (matches!(operator, Operator::Quot) && b.is(divisor))
            || a.divides_by(divisor)
            || b.divides_by(divisor)
    }

    const fn has_dyn(&self) -> bool {
        match self.form {
            Form::Arithmetic(_, a, b) => a.has_dyn() || b.has_dyn(),
            _ => matches!(self.form, Form::Dyn),
        }
    }

    /// Whether the two must have one size.
    pub const fn is(&self, other: &Self) -> bool {
        match (self.size, other.size, self.form, other.form) {
            (Some(a), Some(b), ..) => a == b,
            (.., Form::Named { name, module }, Form::Named { name: other, module: place }) => {
                same_text(name, other) && same_text(module, place)
            }
            (.., Form::Arithmetic(operator, a, b), Form::Arithmetic(other, c, d)) => {
                operator.is(other) && a.is(c) && b.is(d)
            }
            _ => false,
        }
    }

    /// Whether its size follows from constants and from the axes of `known`.
    pub const fn follows_from(&self, known: &Axes) -> bool {
        let mut rest = known;
        while let Axes::More(before, axis) = rest {
            if axis.is(self) {
                return true;
            }
            rest = before;
        }
        match self.form {
            Form::Arithmetic(_, a, b) => a.follows_from(known) && b.follows_from(known),
            _ => self.size.is_some(),
        }
    }

    /// The divisor of a quotient of constants in it that leaves a remainder.
    const fn uneven_divisor(&self) -> Option<usize> {
        let Form::Arithmetic(operator, a, b) = self.form else { return None };
        match (operator, a.size, b.size, a.uneven_divisor()) {
            (.., Some(divisor)) => Some(divisor),
            (Operator::Quot, Some(a), Some(b), _) if !a.is_multiple_of(b) => Some(b),
            _ => b.uneven_divisor(),
        }
    }

    /// Its size, if that follows from a tensor of shape `known` and these `sizes`.
    pub(crate) fn resolve(&self, known: &Axes, sizes: &[usize]) -> Option<usize> {
        let listed = || {
            known.backwards().zip(sizes.iter().rev()).find(|(axis, _)| axis.is(self)).map(|(_, &size)| size)
        };
        self.size.or_else(listed).or_else(|| match self.form {
            Form::Arithmetic(operator, a, b) => {
                Some(operator.apply(a.resolve(known, sizes)?, b.resolve(known, sizes)?))
            }
            _ => None,
        })
    }
}

/// A list that starts from the last axis.
pub enum Axes {
    None,
    /// Any number of further axes.
    Any,
    More(&'static Axes, &'static Axis),
}

impl Axes {
    /// The number of axes that it lists, and whether there are no others.
    pub const fn listed(&self) -> (usize, bool) {
        let (mut rest, mut count) = (self, 0);
        while let Self::More(before, _) = rest {
            (rest, count) = (before, count + 1);
        }
        (count, matches!(rest, Self::None))
    }

    pub const fn rank(&self) -> Option<usize> {
        if let (count, true) = self.listed() { Some(count) } else { None }
    }

    /// The axis that has `later` axes after it.
    pub const fn before(&self, later: usize) -> &'static Axis {
        match self {
            Self::More(_, axis) if later == 0 => axis,
            Self::More(rest, _) => rest.before(later - 1),
            _ => &Axis::DYN,
        }
    }

    /// The axis of the channels.
    pub const fn second(&self) -> &'static Axis {
        match self.rank() {
            Some(rank @ 2..) => self.before(rank - 2),
            _ => &Axis::DYN,
        }
    }

    /// Whether these are `[.., heads, length, width]` with a width that `split_heads` gave, or a formula in one.
    pub const fn was_split(&self) -> bool {
        self.before(0).divides_by(self.before(2))
    }

    /// All but the last `count` axes.
    pub const fn without_last(&self, count: usize) -> &Self {
        match self {
            Self::More(before, _) if count > 0 => before.without_last(count - 1),
            _ => self,
        }
    }

    /// Whether `axis` is a name, and one of these.
    pub const fn has_name(&self, axis: &Axis) -> bool {
        let Self::More(before, last) = self else { return false };
        axis.is_named() && (last.is(axis) || before.has_name(axis))
    }

    /// The number of elements in the axes from `first` on, if it is constant.
    pub const fn count_from(&self, first: usize) -> Option<usize> {
        let Some(rank) = self.rank() else { return None };
        let (mut count, mut axis) = (1usize, first);
        while axis < rank {
            let Some(size) = self.before(rank - 1 - axis).size else { return None };
            (count, axis) = (count.saturating_mul(size), axis + 1);
        }
        Some(count)
    }

    /// The divisor of a quotient of constants among them that leaves a remainder.
    pub(super) const fn uneven_divisor(&self) -> Option<usize> {
        let Self::More(before, axis) = self else { return None };
        if let Some(divisor) = axis.uneven_divisor() { Some(divisor) } else { before.uneven_divisor() }
    }

    /// From the last axis, and without end.
    pub(crate) fn backwards(&self) -> impl Iterator<Item = &'static Axis> + Clone {
        (0..).map(|later| self.before(later))
    }

    /// Whether a tensor of this shape can have `sizes`. If not, the reason.
    pub(crate) fn admit(&self, sizes: &[usize]) -> Result<(), String> {
        let (listed, is_all) = self.listed();
        if sizes.len() < listed || (is_all && sizes.len() > listed) {
            return Err(format!("{self} has {listed} axes, but {sizes:?} has {}", sizes.len()));
        }
        for (at, &size) in sizes.iter().enumerate() {
            let axis = self.before(sizes.len() - 1 - at);
            if let Some(expected) = axis.resolve(self, sizes).filter(|&expected| expected != size) {
                let wanted =
                    if axis.size.is_some() { expected.to_string() } else { format!("{axis} = {expected}") };
                return Err(format!("axis {at} must be {wanted} in {self}, but is {size} in {sizes:?}"));
            }
        }
        Ok(())
    }
}

/// Text that can be built in a `const` block. What does not fit is left out.
#[derive(Clone, Copy)]
pub struct Message {
    bytes: [u8; 320],
    len: usize,
    /// If it is about an axis that does not split evenly: into how many parts. Otherwise 0.
    pub(super) uneven_parts: usize,
}

/// Something to put in a message.
pub enum Part<'a> {
    Text(&'a str),
    Number(usize),
    Axis(&'a Axis),
    Shape(&'a Axes),
}

impl Message {
    /// `text`, with each `#` replaced by the next part.
    pub const fn new(text: &str, parts: &[Part]) -> Self {
        let mut message = Self { bytes: [0; 320], len: 0, uneven_parts: 0 };
        message.write(text, parts);
        message
    }

    const fn byte(&mut self, byte: u8) {
        if self.len < self.bytes.len() {
            self.bytes[self.len] = byte;
            self.len += 1;
        }
    }

    const fn write(&mut self, text: &str, parts: &[Part]) {
        let (text, mut at, mut used) = (text.as_bytes(), 0, 0);
        while at < text.len() {
            if text[at] == b'#' && used < parts.len() {
                self.part(&parts[used]);
                used += 1;
            } else {
                self.byte(text[at]);
            }
            at += 1;
        }
    }

    const fn part(&mut self, part: &Part) {
        match *part {
            Part::Text(text) => self.write(text, &[]),
            Part::Number(number) => {
                if number >= 10 {
                    self.part(&Part::Number(number / 10));
                }
                self.byte(b'0' + (number % 10) as u8);
            }
            Part::Axis(&Axis { size: Some(size), .. }) => self.part(&Part::Number(size)),
            Part::Axis(&Axis { form: Form::Named { name, .. }, .. }) => self.write(name, &[]),
            Part::Axis(&Axis { form: Form::Arithmetic(operator, a, b), .. }) => {
                let text = match operator {
                    Operator::Sum => "(# + #)",
                    Operator::Prod => "(# * #)",
                    Operator::Quot => "(# / #)",
                    Operator::QuotUp => "ceil(# / #)",
                    Operator::Windows(_) => "windows(#, #)",
                    Operator::Transposed(..) => "transposed(#, #)",
                };
                self.write(text, &[Part::Axis(a), Part::Axis(b)]);
            }
            Part::Axis(_) => self.byte(b'?'),
            Part::Shape(axes) => {
                let (mut left, is_all) = axes.listed();
                self.write(
                    if is_all {
                        "["
                    } else if left == 0 {
                        "[.."
                    } else {
                        "[.., "
                    },
                    &[],
                );
                while left > 0 {
                    left -= 1;
                    self.write(if left > 0 { "#, " } else { "#" }, &[Part::Axis(axes.before(left))]);
                }
                self.byte(b']');
            }
        }
    }

    pub const fn as_str(&self) -> &str {
        let mut len = self.len;
        loop {
            match str::from_utf8(self.bytes.split_at(len).0) {
                Ok(text) => return text,
                Err(cut) => len = cut.valid_up_to(),
            }
        }
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Message::new("#", &[Part::Axis(self)]).as_str())
    }
}

impl fmt::Display for Axes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Message::new("#", &[Part::Shape(self)]).as_str())
    }
}
