//! Finds the linear layers of a program for mixed precision: each product with the ops that can run inside it, and the layers
//! that can be one product.

use rustc_hash::FxHashMap;

use super::autocast::Hardware;
use super::padding::padded_size;
use crate::ir::{Binary, Composite, DType, Elementwise, Instr, Op, View};

/// Up to this many rows, a product is bound by reading its weights, and has kernels of its own.
pub(super) const FEW_ROWS: usize = 64;
/// The highest rank that counts as an adapter's.
pub(super) const MAX_RANK: usize = 64;
/// The elements of bf16 in 16 bytes.
const VECTOR: usize = 8;

/// `product * scale + correction + bias`. Each is the position of an instruction.
#[derive(Clone, Copy, Default)]
pub(super) struct Layer {
    pub product: usize,
    /// A run-time number, such as an adapter has between its two products.
    pub scale: Option<usize>,
    /// The result of an adapter's low-rank product.
    pub correction: Option<usize>,
    pub bias: Option<usize>,
    /// The earlier terms of a sum that it ends, such as the other gradients of a shared input. They are added in f32.
    pub earlier_terms: Option<usize>,
    pub gelu: Option<Gelu>,
    /// Whether several ops read its result.
    pub is_shared: bool,
}

/// GELU's tanh form, which a library can apply to a product. The exact form stays a loop: with the tanh form in its place,
/// the error of RoBERTa's outputs and gradients under bf16 grows by a third.
#[derive(Clone, Copy)]
pub(super) enum Gelu {
    /// This later instruction applies it to the layer's result.
    Follows(usize),
    /// The layer ends by multiplying with its derivative at this instruction.
    SlopeAt(usize),
}

/// The instruction whose value `at` has under another name.
pub(super) fn original(instrs: &[Instr], mut at: usize) -> usize {
    while instrs[at].op.is_identity() {
        at = instrs[at].inputs[0] as usize;
    }
    at
}

/// The rows, the depth and the columns of a `Composite::Linear`.
pub(super) fn sizes(instrs: &[Instr], product: usize) -> [usize; 3] {
    let last = |instr: &Instr| instr.shape[instr.shape.len() - 1];
    let product = &instrs[product];
    [product.len() / last(product).max(1), last(&instrs[product.inputs[0] as usize]), last(product)]
}

/// For each instruction, the layer whose result it is. Only those of tensor cores take in more than a bias.
pub(super) fn layers(instrs: &[Instr], is_taken: &[bool], hardware: Hardware) -> Vec<Option<Layer>> {
    let for_tensor_cores = hardware.has_tensor_cores;
    let mut finder = Finder { instrs, readers: vec![0; instrs.len()], layers: Vec::new() };
    instrs.iter().flat_map(Instr::inputs).for_each(|input| finder.readers[input] += 1);
    for (at, instr) in instrs.iter().enumerate() {
        let layer = match (&instr.op, &instr.inputs().collect::<Vec<_>>()[..]) {
            (Op::Composite(Composite::Linear { .. }), _) if is_taken[at] => (!for_tensor_cores
                || gives_bf16(instrs, at))
            .then_some(Layer { product: at, ..Layer::default() }),
            (Op::Map(Elementwise::Binary(Binary::Add)), &[a, b]) if for_tensor_cores => {
                finder.with_bias(a, b).or_else(|| finder.with_correction(a, b))
            }
            (Op::Map(Elementwise::Binary(Binary::Add)), &[a, b]) => finder.with_bias(a, b),
            (Op::Map(Elementwise::Binary(Binary::Mul)), &[a, b]) if for_tensor_cores => {
                finder.with_scale(a, b)
            }
            _ => None,
        };
        finder.layers.push(layer.map(|layer| Layer { is_shared: finder.readers[at] > 1, ..layer }));
    }
    if hardware.has_gelu_epilogues {
        finder.add_gelus(is_taken);
    }
    finder.layers
}

/// With narrow weights, a few rows keep their results in f32, which costs nothing. So does a product whose weights would have to be
/// padded for a library, unless they are bf16 and the rows are many.
fn gives_bf16(instrs: &[Instr], product: usize) -> bool {
    let [rows, depth, cols] = sizes(instrs, product);
    let needs_no_padding = padded_size(depth) == depth && padded_size(cols) == cols;
    match instrs[instrs[product].inputs[1] as usize].dtype {
        DType::F32 => true,
        DType::BF16 if rows > FEW_ROWS => true,
        _ => rows >= 2 * VECTOR && needs_no_padding,
    }
}

struct Finder<'a> {
    instrs: &'a [Instr],
    readers: Vec<usize>,
    layers: Vec<Option<Layer>>,
}

impl Finder<'_> {
    /// The layer at `at`, if its one reader may take it in.
    fn unfinished(&self, at: usize) -> Option<Layer> {
        self.layers[at]
            .filter(|layer| !layer.is_shared && layer.bias.is_none() && layer.earlier_terms.is_none())
    }

    /// The sizes of a product that nothing has been added to, and that has one reader.
    fn bare_product(&self, at: usize) -> Option<[usize; 3]> {
        self.unfinished(at).filter(|layer| layer.product == at).map(|_| sizes(self.instrs, at))
    }

    /// GELU joins a product only where its result is rounded anyway, for the next product.
    fn add_gelus(&mut self, is_taken: &[bool]) {
        let instrs = self.instrs;
        let mut is_needed_in_f32 = vec![false; instrs.len()];
        for (at, instr) in instrs.iter().enumerate().rev() {
            let needs_f32 = match instr.op {
                Op::View(View::Reshape | View::Permute(_)) => is_needed_in_f32[at],
                _ => !is_taken[at],
            };
            instr.inputs().for_each(|input| is_needed_in_f32[input] |= needs_f32);
        }
        for (at, instr) in instrs.iter().enumerate() {
            match (&instr.op, &instr.inputs[..]) {
                (Op::Composite(Composite::GeluTanh), &[x])
                    if self.readers[at] > 0 && !is_needed_in_f32[at] =>
                {
                    if let Some(layer) = self.ready_for_gelu(x as usize) {
                        self.layers[x as usize] = Some(Layer { gelu: Some(Gelu::Follows(at)), ..layer });
                    }
                }
                (Op::Map(Elementwise::Binary(Binary::Mul)), &[dy, slope]) => {
                    self.layers[at] = self.layers[at].or(self.with_slope(dy as usize, slope as usize));
                }
                _ => {}
            }
        }
    }

    /// The layer at `at`, if it has at most a bias, weights that a library takes, and rows of whole vectors.
    fn ready_for_gelu(&self, at: usize) -> Option<Layer> {
        let layer = self.layers[at]?;
        let [rows, depth, cols] = sizes(self.instrs, layer.product);
        let weights = &self.instrs[self.instrs[layer.product].inputs[1] as usize];
        let is_plain = matches!(weights.dtype, DType::F32 | DType::BF16)
            && layer.scale.is_none()
            && layer.correction.is_none()
            && layer.gelu.is_none();
        let is_large = rows > FEW_ROWS && depth.min(cols) > MAX_RANK;
        (is_plain && is_large && depth.is_multiple_of(VECTOR) && cols.is_multiple_of(VECTOR)).then_some(layer)
    }

    fn with_slope(&self, product: usize, slope: usize) -> Option<Layer> {
        self.bare_product(product)?;
        let slope = &self.instrs[slope];
        let (Op::Composite(Composite::GeluSlope), &[input]) = (&slope.op, &slope.inputs[..]) else {
            return None;
        };
        // GELU's input is then in bf16 already.
        let follows_layer = self.layers[input as usize].is_some_and(|layer| layer.earlier_terms.is_none());
        let layer = Layer { gelu: Some(Gelu::SlopeAt(input as usize)), ..self.ready_for_gelu(product)? };
        (follows_layer && slope.shape == self.instrs[product].shape).then_some(layer)
    }

    fn with_bias(&self, result: usize, bias: usize) -> Option<Layer> {
        let layer = self.unfinished(result)?;
        let [_, _, cols] = sizes(self.instrs, layer.product);
        (self.instrs[bias].shape[..] == [cols]).then_some(Layer { bias: Some(bias), ..layer })
    }

    fn with_scale(&self, product: usize, scale: usize) -> Option<Layer> {
        let [rows, _, cols] = self.bare_product(product)?;
        let scale = original(self.instrs, scale);
        let is_number = self.instrs[scale].op == Op::Scalar && self.instrs[scale].shape.is_empty();
        let layer = Layer { product, scale: Some(scale), ..Layer::default() };
        (is_number && rows > FEW_ROWS && cols <= MAX_RANK).then_some(layer)
    }

    /// `sum` is the large product, or in a backward pass, a sum that ends in it.
    fn with_correction(&self, sum: usize, correction: usize) -> Option<Layer> {
        let [rows, rank, cols] = self.bare_product(correction)?;
        let is_sum =
            self.instrs[sum].op == Op::Map(Elementwise::Binary(Binary::Add)) && self.readers[sum] == 1;
        let (earlier_terms, product) = match self.instrs[sum].inputs[..] {
            [earlier, last] if is_sum => (Some(earlier as usize), last as usize),
            _ => (None, sum),
        };
        let [_, depth, _] = self.bare_product(product)?;
        let fits = self.instrs[product].shape == self.instrs[correction].shape && padded_size(cols) == cols;
        let layer = Layer { product, correction: Some(correction), earlier_terms, ..Layer::default() };
        (fits && rows > FEW_ROWS && rank <= MAX_RANK && rank < depth).then_some(layer)
    }
}

/// The groups of layers that can be one product, as a transformer's queries, keys and values can. Each has the positions
/// of its layers' results, in order.
pub(super) fn siblings(instrs: &[Instr], layers: &[Option<Layer>]) -> Vec<Vec<usize>> {
    // Of the layers that a product is part of, only the last is computed.
    let mut results = vec![None; instrs.len()];
    for (at, layer) in layers.iter().enumerate() {
        if let Some(layer) = layer {
            results[layer.product] = Some(at);
        }
    }
    let mut groups = FxHashMap::<_, Vec<usize>>::default();
    for (at, layer) in layers.iter().enumerate() {
        let Some(layer) = layer.filter(|layer| results[layer.product] == Some(at)) else { continue };
        if can_be_stacked(instrs, layer) {
            let [_, _, cols] = sizes(instrs, layer.product);
            // An adapter is trained, and would keep the frozen weights beside it from being cast once.
            let kind = (cols <= MAX_RANK, layer.scale.is_some());
            groups.entry((instrs[layer.product].inputs[0], kind)).or_default().push(at);
        }
    }
    groups.into_values().filter(|group| group.len() > 1).collect()
}

/// Stacking is free only for weights of f32, which are copied anyway. A product that widens its input fills the GPU by itself.
fn can_be_stacked(instrs: &[Instr], layer: Layer) -> bool {
    let product = &instrs[layer.product];
    let [rows, depth, cols] = sizes(instrs, layer.product);
    let is_parameter = |at: usize| {
        let instr = &instrs[original(instrs, at)];
        matches!(instr.op, Op::Input(_)) && instr.dtype == DType::F32
    };
    matches!(product.op, Op::Composite(Composite::Linear { transposed: true, .. }))
        && is_parameter(product.inputs[1] as usize)
        && layer.bias.is_none_or(is_parameter)
        && layer.correction.is_none()
        && layer.gelu.is_none()
        && rows > FEW_ROWS
        && cols <= depth
        && cols.is_multiple_of(VECTOR)
        && depth.is_multiple_of(VECTOR)
}
