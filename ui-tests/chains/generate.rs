//! Writes random chains of typed ops and layers. Their shapes follow NumPy's rules on plain numbers, and PyTorch's for layers.

use shapewise::Rng;

/// The size of every constant axis stays in the type checker's table, apart from a flattened one that a layer takes.
const LARGEST: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A constant, or a formula in constants.
    Constant,
    /// The literal 1.
    One,
    /// A name or a generic dim, or a formula with one in it.
    Symbolic,
}

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    kind: Kind,
}

const ONE: Axis = Axis { size: 1, kind: Kind::One };

fn constant(size: usize) -> Axis {
    Axis { size, kind: Kind::Constant }
}

/// One line of a chain, and the shape of `x` after it.
struct Step {
    code: String,
    /// The same with one constant changed, so that NumPy refuses it.
    mistake: Option<String>,
    shape: Vec<Axis>,
}

/// `code` has a `#` for the constant that is `right`, and could be `wrong`.
fn step(code: &str, right: usize, wrong: usize, shape: Vec<Axis>) -> Step {
    let with = |number: usize| code.replace('#', &number.to_string());
    Step { code: with(right), mistake: Some(with(wrong)), shape }
}

fn infallible(code: String, shape: Vec<Axis>) -> Step {
    Step { code, mistake: None, shape }
}

/// What a step knows of `x`.
struct Writer<'a> {
    shape: &'a [Axis],
    rng: &'a mut Rng,
}

impl Writer<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> Option<T> {
        (!choices.is_empty()).then(|| choices[self.rng.below(choices.len())])
    }

    fn size(&mut self) -> usize {
        2 + self.rng.below(23)
    }

    /// Neither `size` nor a 1, which would broadcast.
    fn other_than(&mut self, size: usize) -> usize {
        size + 1 + self.rng.below(3)
    }

    fn any_axis(&mut self) -> usize {
        self.rng.below(self.shape.len())
    }

    fn constant_axis(&mut self) -> Option<usize> {
        let axes: Vec<usize> =
            (0..self.shape.len()).filter(|&at| self.shape[at].kind == Kind::Constant).collect();
        self.pick(&axes)
    }

    /// The size of the axis that has `later` axes after it, if it is constant.
    fn constant_before(&self, later: usize) -> Option<usize> {
        let axis = self.shape[self.shape.len().checked_sub(later + 1)?];
        (axis.kind == Kind::Constant).then_some(axis.size)
    }

    /// One that leaves at least 2, and a number that is no divisor.
    fn divisor(&mut self, size: usize) -> Option<(usize, usize)> {
        let divisors: Vec<usize> =
            (2..=8.min(size / 2)).filter(|&parts| size.is_multiple_of(parts)).collect();
        let others: Vec<usize> = (2..40).filter(|&parts| !size.is_multiple_of(parts)).collect();
        Some((self.pick(&divisors)?, self.pick(&others)?))
    }

    fn with(&self, at: usize, axis: Axis) -> Vec<Axis> {
        let mut shape = self.shape.to_vec();
        shape[at] = axis;
        shape
    }

    /// A 1 that is computed with is a formula, and stretches no more.
    fn resized(&self, at: usize, size: usize) -> Vec<Axis> {
        let kind = if self.shape[at].kind == Kind::Symbolic { Kind::Symbolic } else { Kind::Constant };
        self.with(at, Axis { size, kind })
    }

    fn with_last(&self, size: usize) -> Vec<Axis> {
        self.with(self.shape.len() - 1, constant(size))
    }

    /// The sizes of `x`, with each constant as its value, however the type of `x` spells it.
    fn sizes(&self) -> Vec<String> {
        let size = |(at, axis): (usize, &Axis)| match axis.kind {
            Kind::Symbolic => format!("x.size::<{at}>()"),
            _ => axis.size.to_string(),
        };
        self.shape.iter().enumerate().map(size).collect()
    }

    /// Sizes that broadcast to those of `x`, with a `#` for the axis `marked`.
    fn broadcasting(&mut self, marked: usize) -> String {
        let mut sizes = self.sizes();
        sizes.iter_mut().filter(|_| self.rng.below(3) == 0).for_each(|size| *size = "1".to_owned());
        sizes[marked] = "#".to_owned();
        sizes[self.rng.below(marked + 1)..].join(", ")
    }

    fn on_last_axis(&mut self) -> Option<Step> {
        let (width, outputs) = (self.constant_before(0)?, self.size());
        let (code, outputs) = match self.rng.below(5) {
            0 => (format!("Linear::<#, {outputs}>::new(rng).forward(&x)"), outputs),
            1 => (format!("x.matmul(&zeros(sizes![#, {outputs}]))"), outputs),
            2 => (format!("einsum!(\"...i,oi->...o\", &x, &zeros(sizes![{outputs}, #]))"), outputs),
            3 => ("LayerNorm::<Const<#>>::new().forward(&x)".to_owned(), width),
            _ => (format!("SwiGlu::<Const<#>, Const<{outputs}>>::new(rng).forward(&x)"), width),
        };
        Some(step(&code, width, self.other_than(width), self.with_last(outputs)))
    }

    fn broadcast(&mut self) -> Option<Step> {
        let at = self.constant_axis()?;
        let other = format!("zeros(sizes![{}])", self.broadcasting(at));
        let code = match self.rng.below(4) {
            0 => format!("&x + {other}"),
            1 => format!("{other} * &x"),
            2 => format!("x.masked_fill(&{other}.gt(0.0), 1.0)"),
            _ => format!("x.lt(0.0).select(&x, {other})"),
        };
        let size = self.shape[at].size;
        Some(step(&code, size, self.other_than(size), self.shape.to_vec()))
    }

    fn loss(&mut self) -> Option<Step> {
        let (at, mut sizes) = (self.constant_axis()?, self.sizes());
        sizes[at] = "#".to_owned();
        let code = format!("unreduced::mse_loss(&x, &zeros(sizes![{}]))", sizes.join(", "));
        let size = self.shape[at].size;
        Some(step(&code, size, self.other_than(size), self.shape.to_vec()))
    }

    fn cat(&mut self) -> Option<Step> {
        let (along, more, mut sizes) = (self.any_axis(), self.size(), self.sizes());
        let at = self.constant_axis().filter(|&at| at != along)?;
        (sizes[along], sizes[at]) = (more.to_string(), "#".to_owned());
        let code = format!("x.cat::<{along}, _>(&zeros(sizes![{}]))", sizes.join(", "));
        let size = self.shape[at].size;
        Some(step(&code, size, self.other_than(size), self.resized(along, self.shape[along].size + more)))
    }

    fn chunk(&mut self) -> Option<Step> {
        let at = self.constant_axis()?;
        let (parts, wrong) = self.divisor(self.shape[at].size)?;
        let code = format!("x.chunk::<{at}, #>()[1].clone()");
        Some(step(&code, parts, wrong, self.resized(at, self.shape[at].size / parts)))
    }

    fn split_last(&mut self) -> Option<Step> {
        let width = self.constant_before(0)?;
        let (parts, wrong) = self.divisor(width)?;
        let shape = [self.with_last(width / parts), vec![constant(parts)]].concat();
        Some(step("rearrange!(\"... (a b) -> ... b a\", &x, a = #)", parts, wrong, shape))
    }

    fn lengthen(&mut self) -> Option<Step> {
        let (at, number) = (self.any_axis(), 2 + self.rng.below(3));
        let size = self.shape[at].size;
        let (code, size) = match self.rng.below(3) {
            0 => (format!("x.pad::<{at}, 1, {number}>(0.0)"), size + 1 + number),
            1 => (format!("x.repeat::<{at}, {number}>()"), size * number),
            _ => (format!("x.cat::<{at}, _>(&x)"), size * 2),
        };
        Some(infallible(code, self.resized(at, size)))
    }

    fn slice(&mut self) -> Option<Step> {
        let at = self.constant_axis()?;
        let (end, stride) = (self.shape[at].size, 1 + self.rng.below(3));
        let len = (1..end).step_by(stride).count();
        Some(infallible(format!("x.slice::<{at}, 1, {end}, {stride}>()"), self.resized(at, len)))
    }

    fn move_axes(&mut self) -> Option<Step> {
        let (a, b, mut shape) = (self.any_axis(), self.any_axis(), self.shape.to_vec());
        let code = match self.rng.below(5) {
            0 => {
                shape.insert(a, ONE);
                format!("x.unsqueeze::<{a}>()")
            }
            1 => {
                shape[a] = ONE;
                format!("x.mean_keep::<{a}>()")
            }
            2 => {
                shape.remove(a);
                format!("x.sum::<{a}>()")
            }
            _ => {
                shape.swap(a, b);
                format!("x.transpose::<{a}, {b}>()")
            }
        };
        Some(infallible(code, shape))
    }

    fn merge_last(&mut self) -> Option<Step> {
        let (rest, &[a, b]) = self.shape.split_last_chunk()?;
        let kind = if [a.kind, b.kind].contains(&Kind::Symbolic) { Kind::Symbolic } else { Kind::Constant };
        let shape = [rest, &[Axis { size: a.size * b.size, kind }]].concat();
        Some(infallible("rearrange!(\"... a b -> ... (a b)\", &x)".to_owned(), shape))
    }

    fn flatten(&mut self) -> Option<Step> {
        let (&first, rest) = self.shape.split_first()?;
        let (features, outputs) = (rest.iter().map(|axis| axis.size).product::<usize>(), self.size());
        if rest.iter().any(|axis| axis.kind == Kind::Symbolic) || features < 2 {
            return None;
        }
        let code = format!("Linear::<#, {outputs}>::new(rng).forward(&x.flatten())");
        Some(step(&code, features, self.other_than(features), vec![first, constant(outputs)]))
    }

    fn convolve(&mut self) -> Option<Step> {
        let axes = 1 + self.rng.below(2);
        let (channels, outputs) = (self.constant_before(axes)?, self.size());
        let [kernel, stride, padding] = [1 + self.rng.below(4), 1 + self.rng.below(2), self.rng.below(2)];
        let mut shape = self.slid(axes, [kernel, stride, padding])?;
        shape[self.shape.len() - 1 - axes] = constant(outputs);
        let code =
            format!("Conv{axes}d::<#, {outputs}, {kernel}, {stride}, {padding}>::new(rng).forward(&x)");
        Some(step(&code, channels, self.other_than(channels), shape))
    }

    fn pool(&mut self) -> Option<Step> {
        let (axes, kernel) = (1 + self.rng.below(2), 2 + self.rng.below(2));
        Some(infallible(format!("x.max_pool{axes}d::<{kernel}, 2, 0>()"), self.slid(axes, [kernel, 2, 0])?))
    }

    /// After a window has moved along the last `axes`.
    fn slid(&self, axes: usize, [kernel, stride, padding]: [usize; 3]) -> Option<Vec<Axis>> {
        let mut shape = self.shape.to_vec();
        for at in shape.len().checked_sub(axes)?..shape.len() {
            let size = (shape[at].size + 2 * padding).checked_sub(kernel)? / stride + 1;
            shape[at] = self.resized(at, size)[at];
        }
        Some(shape)
    }

    fn normalize_channels(&mut self) -> Option<Step> {
        let channels = self.constant_before(self.shape.len().checked_sub(2)?)?;
        let code = "GroupNorm::<One, Const<#>>::new().forward(&x)";
        Some(step(code, channels, self.other_than(channels), self.shape.to_vec()))
    }

    fn attention(&mut self) -> Option<Step> {
        let width = self.constant_before(0).filter(|_| self.shape.len() > 1)?;
        let (heads, _) = self.divisor(width)?;
        let key_heads =
            self.pick(&(1..=heads).filter(|&fewer| heads.is_multiple_of(fewer)).collect::<Vec<_>>())?;
        let (head_width, keys) = (width / heads, self.size());
        let leading =
            self.sizes()[..self.shape.len() - 2].iter().map(|size| format!("{size}, ")).collect::<String>();
        // Each of these may be the constant that is changed. A literal 1 would broadcast, so key heads are spelt out.
        let mut numbers = [key_heads, head_width, keys].map(|number| number.to_string());
        let marked = self.rng.below(3);
        numbers[marked] = "#".to_owned();
        let [key_heads_text, width_text, keys_text] = numbers;
        let code = format!(
            "{{ let k = zeros(sizes![{leading}{{ {key_heads_text} }}, {keys}, {width_text}]); \
             let options = AttentionOptions::new().mask(&zeros(sizes![{heads}, 1, {keys_text}]).gt(0.0)); \
             x.split_heads::<Const<{heads}>>().attention_with(&k, &k, &options).merge_heads() }}"
        );
        let right = [key_heads, head_width, keys][marked];
        let wrong = if marked == 0 { heads + 1 } else { self.other_than(right) };
        Some(step(&code, right, wrong, self.shape.to_vec()))
    }

    /// With its heads, key heads and their width from a config, as names or as generic dims.
    fn configured_attention(&mut self) -> Option<Step> {
        let width = self.constant_before(0).filter(|_| self.shape.len() > 1)?;
        let (config, outputs) = (self.pick(&["named", "generic"])?, self.size());
        let code = format!(
            "{{ let (h, k, e) = {config}; let inputs = Size::<Const<#>>::fixed(); \
             let q = Dense::new_sized(inputs, h * e, rng).forward(&x).split_heads_sized(h); \
             let k = Dense::new_sized(Size::<Const<{width}>>::fixed(), k * e, rng).forward(&x).split_heads_sized(k); \
             let y = RmsNorm::new_sized(e).forward(&q).causal_attention(&k, &k).merge_heads(); \
             Dense::new_sized(h * e, Size::<Const<{outputs}>>::fixed(), rng).forward(&y) }}"
        );
        Some(step(&code, width, self.other_than(width), self.with_last(outputs)))
    }

    fn any_step(&mut self) -> Option<Step> {
        let kinds = [
            Self::on_last_axis,
            Self::on_last_axis,
            Self::broadcast,
            Self::broadcast,
            Self::loss,
            Self::cat,
            Self::chunk,
            Self::split_last,
            Self::lengthen,
            Self::slice,
            Self::move_axes,
            Self::merge_last,
            Self::flatten,
            Self::convolve,
            Self::pool,
            Self::normalize_channels,
            Self::attention,
            Self::configured_attention,
        ];
        let step = self.pick(&kinds)?(self)?;
        // NumPy would stretch a 1 that is no literal, and the library by design does not.
        let is_usable = |axis: &Axis| axis.kind == Kind::One || (2..=LARGEST).contains(&axis.size);
        ((1..=5).contains(&step.shape.len()) && step.shape.iter().all(is_usable)).then_some(step)
    }
}

/// What the file of some chains starts with.
pub const HEADER: &str = "#![allow(unused)]
use shapewise::nn::{GroupNorm, unreduced};
use shapewise::{AttentionOptions, prelude::*, shape::HeadCount};
dim!(Batch, Seq, Heads, KeyHeads, HeadWidth);
type Config<H, K, E> = (Size<H>, Size<K>, Size<E>);
fn zeros<S: Shape>(sizes: Sizes<S>) -> Tensor<S> { Tensor::zeros_sized(sizes) }
fn run(chain: fn(Size<Batch>, Config<Const<6>, Const<3>, Const<8>>, Config<Heads, KeyHeads, HeadWidth>, &mut Rng)) {
    let named = (Heads::size(4), KeyHeads::size(2), HeadWidth::size(6));
    chain(Batch::size(3), (Size::fixed(), Size::fixed(), Size::fixed()), named, &mut Rng::new(0));
}
";

/// A function `chain_NUMBER` on one line, as it is right, and with one mistake.
pub struct Chain {
    pub number: usize,
    pub right: String,
    pub wrong: String,
}

impl Chain {
    pub fn random(number: usize, rng: &mut Rng) -> Self {
        let (mut first, mut sizes) = (Vec::new(), Vec::new());
        for at in 0..2 + rng.below(3) {
            let (size, text) = match rng.below(if at == 0 { 3 } else { 10 }) {
                0 if !sizes.contains(&"generic_size".to_owned()) => (3, Some("generic_size")),
                1 if !sizes.contains(&"Seq::size(10)".to_owned()) => (10, Some("Seq::size(10)")),
                _ => (2 * (2 + rng.below(20)), None),
            };
            first.push(if text.is_some() { Axis { size, kind: Kind::Symbolic } } else { constant(size) });
            sizes.push(text.map_or_else(|| size.to_string(), str::to_owned));
        }
        let (mut steps, len): (Vec<Step>, _) = (Vec::new(), 3 + rng.below(6));
        while steps.len() < len {
            let shape = steps.last().map_or(&first, |step| &step.shape);
            let next = Writer { shape, rng }.any_step();
            steps.extend(next);
        }
        let fallible: Vec<usize> = (0..len).filter(|&at| steps[at].mistake.is_some()).collect();
        if fallible.is_empty() {
            return Self::random(number, rng);
        }
        // The later, the more formulas it meets.
        let mistaken = fallible[rng.below(fallible.len()).max(rng.below(fallible.len()))];

        let last = &steps[len - 1].shape;
        let expected: Vec<usize> = last.iter().map(|axis| axis.size).collect();
        let typed = Writer { shape: last, rng }.sizes().join(", ");
        let function = |body: String| {
            format!(
                "fn chain_{number}<G: Dim, H: Dim + HeadCount, K: Dim, E: Dim>(generic_size: Size<G>, generic: Config<H, K, E>, \
                 named: Config<Heads, KeyHeads, HeadWidth>, rng: &mut Rng) {{ let x = zeros(sizes![{}]); {body} }}",
                sizes.join(", ")
            )
        };
        let lines =
            |steps: &[Step]| steps.iter().map(|step| format!("let x = {}; ", step.code)).collect::<String>();
        // The loss has the type checker compare the result's dims too.
        let checks = format!("assert_eq!(*x.sizes(), {expected:?}); mse_loss(&x, &zeros(sizes![{typed}]));");
        // It ends at the mistake, so that no later step can be what refuses it.
        let mistake = steps[mistaken].mistake.as_ref().expect("it is fallible");
        Self {
            number,
            right: function(lines(&steps) + &checks),
            wrong: function(format!("{}let _ = {mistake};", lines(&steps[..mistaken]))),
        }
    }
}
