//! Mixed precision that keeps activations in bf16 from one product to the next.
//!
//! Products and attention get operands of bf16. Attention gives bf16, and so does a linear layer, after its bias, if several
//! ops read the result, as the backward pass does. All other ops compute in f32, on values that are widened as they are loaded.
//!
//! For tensor cores, every linear layer gives bf16, with a bias of bf16, and so do convolutions. That is what the libraries write.
//! An adapter's correction is added inside the large product, and layers with one input are one product.

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::casts::{cast_under_views, push};
use super::images::{Rounding, roundings};
use super::layers::{FEW_ROWS, Gelu, Layer, layers, original, siblings, sizes};
use super::padding::{padded, padded_size, trimmed};
use crate::ir::{Attention, Binary, Composite, DType, Dims, Elementwise, Instr, Op, Program, View};

/// Below this many rows, columns or terms, rounding and packing an operand take longer than multiplying it in f32.
const SMALLEST: usize = 16;
/// From here on, the other two sides make up for a thin one on tensor cores: reading the operands takes all the time.
const LONG_SIDE: usize = 128;

/// What the products will run on.
#[derive(Clone, Copy)]
pub(crate) struct Hardware {
    pub has_tensor_cores: bool,
    /// Whether a library applies GELU and its derivative inside a product, faster than a loop after it.
    pub has_gelu_epilogues: bool,
}

pub(crate) fn autocast(program: Program, hardware: Hardware) -> Program {
    let for_tensor_cores = hardware.has_tensor_cores;
    let old = &program.instrs;
    let images = if for_tensor_cores { roundings(old) } else { vec![Rounding::None; old.len()] };
    let is_taken: Vec<bool> = (0..old.len())
        .map(|at| images[at] == Rounding::Pool || is_taken(at, old, for_tensor_cores))
        .collect();
    let layers = layers(old, &is_taken, hardware);
    let groups = if for_tensor_cores { siblings(old, &layers) } else { Vec::new() };
    let groups: FxHashMap<usize, Vec<usize>> = groups.into_iter().map(|group| (group[0], group)).collect();
    let mut pass = Pass { old, ..Pass::default() };
    for (at, instr) in old.iter().enumerate() {
        if let Some(group) = groups.get(&at) {
            pass.stacked_layers(group, &layers);
        }
        if let Some(new) = pass.ahead.remove(&at) {
            pass.note(instr, new, false);
            continue;
        }
        if let Some(layer) = layers[at].filter(|_| for_tensor_cores) {
            let new = pass.layer(layer, instr);
            pass.note(instr, new, false);
            continue;
        }
        let new = match instr.op {
            Op::Matmul(_) if is_taken[at] && for_tensor_cores => pass.padded_product(instr),
            _ if is_taken[at] => {
                let new = pass.taken(instr);
                pass.push(new)
            }
            Op::Output(index) if is_taken[instr.inputs[0] as usize] => {
                // Attention's softmaxes, and a pool's winners.
                let tuple = &old[instr.inputs[0] as usize].op;
                let stays = index == 1
                    && matches!(tuple, Op::Composite(Composite::Attention(_) | Composite::Pool(..)));
                let dtype = if stays { instr.dtype } else { DType::BF16 };
                pass.push(Instr { dtype, ..pass.renumbered(instr) })
            }
            Op::View(View::Expand) => pass.push(pass.renumbered(instr)),
            Op::View(_) | Op::Concat { .. } | Op::Alias | Op::Detach | Op::Fence | Op::Recompute
                if instr.inputs().all(|input| pass.narrow[input].is_some()) =>
            {
                let inputs = instr.inputs().filter_map(|input| pass.narrow[input]).collect();
                pass.push(Instr { inputs, dtype: DType::BF16, ..instr.clone() })
            }
            _ => pass.push(pass.renumbered(instr)),
        };
        let is_shared_layer = !for_tensor_cores && layers[at].is_some_and(|layer| layer.is_shared);
        pass.note(instr, new, is_shared_layer || images[at] == Rounding::Result);
    }
    let outputs = program.outputs.iter().map(|&output| pass.wide[output] as usize).collect();
    Program { instrs: pass.instrs, outputs, donations: program.donations }
        .without_dead_code()
        .verified("autocast")
}

/// Whether it is an op of f32 that is to get operands of bf16.
fn is_taken(at: usize, all: &[Instr], for_tensor_cores: bool) -> bool {
    let instr = &all[at];
    let input = |at: usize| &all[instr.inputs[at] as usize];
    let is_large = |x: &Instr| x.shape.iter().rev().take(2).all(|&size| size >= SMALLEST);
    // As the three kinds of product in a low-rank adapter are.
    let is_thin = |long: usize, a: usize, b: usize| {
        for_tensor_cores && long.min(a.max(b)) >= LONG_SIDE && a.min(b) > 0 && a.min(b).is_multiple_of(4)
    };
    instr.dtype == DType::F32
        && match instr.op {
            Op::Matmul(_) => {
                let is_gradient_of_thin_weights = matches!(input(0).op, Op::View(View::Permute(_)))
                    && matches!(instr.shape[..], [rows, cols] if is_thin(input(1).shape[0], rows, cols));
                (is_large(input(0)) && is_large(input(1)) || is_gradient_of_thin_weights)
                    && input(0).dtype == DType::F32
            }
            // Tensor cores stream such weights faster than anything else can, for any number of rows.
            Op::Composite(Composite::Linear { .. }) if for_tensor_cores && input(1).dtype != DType::F32 => {
                [instr, input(0)].iter().all(|x| x.shape.last() >= Some(&SMALLEST))
                    && input(0).dtype != DType::F16
            }
            Op::Composite(Composite::Linear { encoding: None, .. }) => {
                let [rows, depth, cols] = sizes(all, at);
                (rows >= SMALLEST && is_large(input(1)) || is_thin(rows, depth, cols))
                    && [0, 1].map(input).iter().all(|x| x.dtype != DType::F16)
            }
            // A forward pass streams weights in blocks or of f16 as they are.
            Op::Composite(Composite::RoutedLinear { transposed: true, .. })
                if !matches!(input(1).dtype, DType::F32 | DType::BF16) =>
            {
                false
            }
            Op::Composite(
                Composite::RoutedLinear { matrices, .. } | Composite::RoutedWeightGrad { matrices },
            ) => {
                let rows = input(0).shape[0];
                for_tensor_cores && rows > FEW_ROWS && rows >= SMALLEST * matrices
            }
            Op::Composite(Composite::Attention(_)) => is_large(input(0)),
            Op::Composite(Composite::AttentionGrad(_)) => is_large(input(Attention::GRAD_INPUTS)),
            Op::Composite(Composite::PagedAttention(_)) => for_tensor_cores,
            Op::Composite(Composite::Convolution(..)) => for_tensor_cores,
            _ => false,
        }
}

/// What a product gets before it is rounded, as in `Layer`. Each is a new instruction.
#[derive(Default)]
struct Epilogue {
    scale: Option<u32>,
    correction: Option<u32>,
    bias: Option<u32>,
}

#[derive(Default)]
struct Pass<'a> {
    old: &'a [Instr],
    instrs: Vec<Instr>,
    /// For each old instruction, the new one of its own type, and the one of bf16 if that is what it is widened from.
    wide: Vec<u32>,
    narrow: Vec<Option<u32>>,
    /// What old instructions have become before their turn.
    ahead: FxHashMap<usize, u32>,
    /// For old weights: their rows in the stack that they are part of, which the backward pass reads too.
    stacked: FxHashMap<usize, u32>,
}

impl Pass<'_> {
    fn push(&mut self, instr: Instr) -> u32 {
        push(&mut self.instrs, instr)
    }

    fn renumbered(&self, instr: &Instr) -> Instr {
        Instr { inputs: instr.inputs().map(|input| self.wide[input]).collect(), ..instr.clone() }
    }

    fn cast(&mut self, at: u32, dtype: DType) -> u32 {
        let op = Op::Map(Elementwise::Cast);
        self.push(Instr { op, inputs: smallvec![at], dtype, slot: None, ..self.instrs[at as usize].clone() })
    }

    /// The new instruction of bf16 for an old one.
    fn operand(&mut self, old: usize) -> u32 {
        match (self.narrow[old], self.wide[old]) {
            (Some(narrow), _) => narrow,
            (None, wide) if self.instrs[wide as usize].dtype == DType::BF16 => wide,
            (None, wide) => cast_under_views(&mut self.instrs, wide),
        }
    }

    /// A product of f32, such as the gradient of a layer's weights.
    fn padded_product(&mut self, old: &Instr) -> u32 {
        let mut instr = self.taken(old);
        if instr.shape.len() == 2 {
            for side in 0..2 {
                instr.inputs[side] = padded(&mut self.instrs, instr.inputs[side], side);
                instr.shape[side] = padded_size(instr.shape[side]);
            }
        }
        let product = self.push(instr);
        trimmed(&mut self.instrs, product, &old.shape)
    }

    /// An op that is blamed on the same line as its first input.
    fn apply(&mut self, op: Op, inputs: &[u32], shape: &[usize]) -> u32 {
        let first = self.instrs[inputs[0] as usize].clone();
        self.push(Instr { op, inputs: inputs.into(), shape: shape.into(), slot: None, ..first })
    }

    /// `a` in f32, combined with `b`.
    fn combined(&mut self, op: Binary, a: u32, b: u32, shape: &[usize]) -> u32 {
        let b = self.apply(Op::View(View::Expand), &[b], shape);
        let b = self.cast(b, DType::F32);
        self.apply(Op::Map(Elementwise::Binary(op)), &[a, b], shape)
    }

    /// `result` is the old instruction that ends it.
    fn layer(&mut self, layer: Layer, result: &Instr) -> u32 {
        let old = &self.old[layer.product];
        let mut product = self.taken(old);
        let [rows, ..] = sizes(self.old, layer.product);
        if let Some(&stacked) = self.stacked.get(&original(self.old, old.inputs[1] as usize))
            && rows > FEW_ROWS
        {
            product.inputs[1] = stacked;
        }
        let epilogue = Epilogue {
            scale: layer.scale.map(|scale| self.wide[scale]),
            correction: layer.correction.map(|correction| self.operand(correction)),
            bias: layer.bias.map(|bias| self.operand(bias)),
        };
        if let Some(gelu) = layer.gelu {
            return self.product_with_gelu(product, epilogue.bias, gelu);
        }
        let rounded = self.rounded_product(product, epilogue);
        let Some(earlier) = layer.earlier_terms else { return rounded };
        self.combined(Binary::Add, self.wide[earlier], rounded, &result.shape)
    }

    fn product_with_gelu(&mut self, mut product: Instr, bias: Option<u32>, gelu: Gelu) -> u32 {
        let Op::Composite(Composite::Linear { transposed, .. }) = product.op else {
            unreachable!("a layer is linear")
        };
        let shape = product.shape.clone();
        product.dtype = DType::BF16;
        match gelu {
            Gelu::Follows(activation) => {
                product.op = Op::Composite(Composite::GeluLinear { transposed });
                product.inputs.extend(bias);
                let tuple = self.push(product);
                let activated = self.apply(Op::Output(0), &[tuple], &shape);
                self.ahead.insert(activation, activated);
                self.apply(Op::Output(1), &[tuple], &shape)
            }
            Gelu::SlopeAt(input) => {
                product.op = Op::Composite(Composite::GeluLinearGrad { transposed });
                product.inputs.push(self.operand(input));
                self.push(product)
            }
        }
    }

    /// The epilogue and the rounding are fenced in, so that a library can take them.
    fn rounded_product(&mut self, mut product: Instr, epilogue: Epilogue) -> u32 {
        let unpadded = product.shape.clone();
        let last = unpadded.len() - 1;
        product.inputs[0] = padded(&mut self.instrs, product.inputs[0], last);
        if self.instrs[product.inputs[1] as usize].dtype == DType::BF16 {
            for axis in 0..2 {
                product.inputs[1] = padded(&mut self.instrs, product.inputs[1], axis);
            }
        }
        product.shape[last] = padded_size(unpadded[last]);
        let shape = product.shape.clone();
        let mut sums = self.push(product);
        if let Some(scale) = epilogue.scale {
            sums = self.combined(Binary::Mul, sums, scale, &shape);
        }
        if let Some(correction) = epilogue.correction {
            sums = self.combined(Binary::Add, sums, correction, &shape);
        }
        if let Some(bias) = epilogue.bias {
            let row = padded(&mut self.instrs, bias, 0);
            sums = self.combined(Binary::Add, sums, row, &shape);
        }
        let rounded = self.cast(sums, DType::BF16);
        let fenced = self.apply(Op::Fence, &[rounded], &shape);
        trimmed(&mut self.instrs, fenced, &unpadded)
    }

    /// The new instruction for an input or a number, whether or not its turn has come.
    fn leaf(&mut self, old: usize) -> u32 {
        let old = original(self.old, old);
        if let Some(&new) = self.wide.get(old).or(self.ahead.get(&old)) {
            return new;
        }
        let new = self.push(self.old[old].clone());
        self.ahead.insert(old, new);
        new
    }

    fn rounded_leaf(&mut self, old: usize) -> u32 {
        let wide = self.leaf(old);
        self.cast(wide, DType::BF16)
    }

    /// Multiplies once, by the stacked weights of all the layers whose results are the old instructions in `group`.
    fn stacked_layers(&mut self, group: &[usize], layers: &[Option<Layer>]) {
        let old = self.old;
        let members: Vec<Layer> = group.iter().filter_map(|&at| layers[at]).collect();
        let first = &old[members[0].product];
        let [_, depth, _] = sizes(old, members[0].product);
        let cols_of = |layer: &Layer| sizes(old, layer.product)[2];
        let weights_of = |layer: &Layer| original(old, old[layer.product].inputs[1] as usize);
        let all_cols = members.iter().map(cols_of).sum();
        // First, so that nothing comes between this cast and the loop that computes the input.
        let x = self.operand(first.inputs[0] as usize);

        let [mut matrices, mut biases, mut scales] = <[Vec<u32>; 3]>::default();
        for layer in &members {
            matrices.push(self.rounded_leaf(weights_of(layer)));
            let shape = Dims::from_slice(&[cols_of(layer)]);
            let zeros =
                Instr { op: Op::Const(0), inputs: smallvec![], shape, dtype: DType::BF16, ..first.clone() };
            biases.push(match layer.bias {
                Some(bias) => self.rounded_leaf(bias),
                None => self.push(zeros),
            });
            if let Some(scale) = layer.scale {
                let scale = self.leaf(scale);
                scales.push(self.apply(Op::View(View::Expand), &[scale], &[cols_of(layer)]));
            }
        }
        let stack = Op::Concat { axis: 0 };
        let weights = self.apply(stack.clone(), &matrices, &[all_cols, depth]);
        let mut epilogue = Epilogue::default();
        if members.iter().any(|layer| layer.bias.is_some()) {
            epilogue.bias = Some(self.apply(stack.clone(), &biases, &[all_cols]));
        }
        if !scales.is_empty() {
            epilogue.scale = Some(self.apply(stack, &scales, &[all_cols]));
        }
        let last = first.shape.len() - 1;
        let mut product = Instr { inputs: smallvec![x, weights], ..first.clone() };
        product.shape[last] = all_cols;
        let results = self.rounded_product(product, epilogue);

        let mut start = 0;
        for (&at, layer) in group.iter().zip(&members) {
            let own = self.apply(Op::View(View::Narrow { axis: last, start }), &[results], &old[at].shape);
            self.ahead.insert(at, own);
            let own =
                self.apply(Op::View(View::Narrow { axis: 0, start }), &[weights], &[cols_of(layer), depth]);
            self.stacked.insert(weights_of(layer), own);
            start += cols_of(layer);
        }
    }

    /// Notes what `old` has become.
    fn note(&mut self, old: &Instr, mut new: u32, is_rounded: bool) {
        if is_rounded {
            new = self.cast(new, DType::BF16);
        }
        let is_narrow = self.instrs[new as usize].dtype != old.dtype && !old.op.is_tuple();
        let wide = if is_narrow { self.cast(new, old.dtype) } else { new };
        self.wide.push(wide);
        self.narrow.push(is_narrow.then_some(new));
    }

    /// With operands of bf16.
    fn taken(&mut self, old: &Instr) -> Instr {
        let mut instr = self.renumbered(old);
        let operands: &[usize] = match &mut instr.op {
            Op::Composite(Composite::Attention(options)) => {
                (options.types.result, instr.dtype) = (DType::BF16, DType::BF16);
                &[0, 1, 2]
            }
            // The cache stays in its own type.
            Op::Composite(Composite::PagedAttention(options)) => {
                (options.types.result, instr.dtype) = (DType::BF16, DType::BF16);
                &[0]
            }
            // All but the softmaxes.
            Op::Composite(Composite::AttentionGrad(options)) => {
                (options.types.result, instr.dtype) = (DType::BF16, DType::BF16);
                &[0, 1, 3, 4, 5]
            }
            Op::Composite(Composite::Convolution(_, _, types)) => {
                (types.result, instr.dtype) = (DType::BF16, DType::BF16);
                &[0, 1]
            }
            Op::Composite(Composite::Pool(..) | Composite::PoolGrad(..)) => {
                instr.dtype = DType::BF16;
                &[0]
            }
            // Weights in blocks or of f16 are rounded as they are read.
            Op::Composite(Composite::Linear { .. } | Composite::RoutedLinear { .. })
                if !matches!(self.instrs[instr.inputs[1] as usize].dtype, DType::F32 | DType::BF16) =>
            {
                &[0]
            }
            _ => &[0, 1],
        };
        for &operand in operands {
            instr.inputs[operand] = self.operand(old.inputs[operand] as usize);
        }
        instr
    }
}
