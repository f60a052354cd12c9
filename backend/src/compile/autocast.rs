//! Mixed precision that keeps activations in bf16 from one product to the next.
//!
//! Products and attention get operands of bf16. Attention gives bf16, and so does a linear layer, after its bias, if several
//! ops read the result, as the backward pass does. All other ops compute in f32, on values that are widened as they are loaded.
//!
//! For tensor cores, every linear layer gives bf16, with a bias of bf16, and so do convolutions. That is what the libraries write.

use smallvec::smallvec;

use super::casts::{cast_under_views, push};
use super::padding::{padded, padded_size, trimmed};
use crate::ir::{Attention, Binary, Composite, DType, Dims, Elementwise, Instr, Op, Program, View, count};

/// Below this many rows, columns or terms, rounding and packing an operand take longer than multiplying it in f32.
const SMALLEST: usize = 16;

pub(crate) fn autocast(program: Program, for_tensor_cores: bool) -> Program {
    let old = &program.instrs;
    let is_taken: Vec<bool> = old.iter().map(|instr| is_taken(instr, old, for_tensor_cores)).collect();
    let layers = layers(old, &is_taken);
    let mut pass = Pass::default();
    for (at, instr) in old.iter().enumerate() {
        if let Some(layer) = layers[at].filter(|_| for_tensor_cores) {
            let new = pass.whole_layer(&old[layer.product], layer.bias);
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
                let is_softmaxes = index == 1
                    && matches!(old[instr.inputs[0] as usize].op, Op::Composite(Composite::Attention(_)));
                let dtype = if is_softmaxes { instr.dtype } else { DType::BF16 };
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
        pass.note(instr, new, !for_tensor_cores && layers[at].is_some_and(|layer| layer.is_shared));
    }
    let outputs = program.outputs.iter().map(|&output| pass.wide[output] as usize).collect();
    Program { instrs: pass.instrs, outputs, donations: program.donations }
        .without_dead_code()
        .verified("autocast")
}

/// Whether it is an op of f32 that is to get operands of bf16.
fn is_taken(instr: &Instr, all: &[Instr], for_tensor_cores: bool) -> bool {
    let input = |at: usize| &all[instr.inputs[at] as usize];
    let is_large = |x: &Instr| x.shape.iter().rev().take(2).all(|&size| size >= SMALLEST);
    instr.dtype == DType::F32
        && match instr.op {
            Op::Matmul(_) => is_large(input(0)) && is_large(input(1)) && input(0).dtype == DType::F32,
            Op::Composite(Composite::Linear { encoding: None, .. }) => {
                let rows = count(&instr.shape[..instr.shape.len() - 1]);
                rows >= SMALLEST
                    && is_large(input(1))
                    && [0, 1].map(input).iter().all(|x| x.dtype != DType::F16)
            }
            Op::Composite(Composite::Attention(_)) => is_large(input(0)),
            Op::Composite(Composite::AttentionGrad(_)) => is_large(input(Attention::GRAD_INPUTS)),
            Op::Composite(Composite::PagedAttention(_)) => for_tensor_cores && input(0).shape[1] >= SMALLEST,
            Op::Composite(Composite::Convolution(..)) => for_tensor_cores,
            _ => false,
        }
}

/// A linear layer that is taken.
#[derive(Clone, Copy)]
struct Layer {
    product: usize,
    bias: Option<usize>,
    /// Whether several ops read its result.
    is_shared: bool,
}

/// For each instruction, the layer whose result it is.
fn layers(instrs: &[Instr], is_taken: &[bool]) -> Vec<Option<Layer>> {
    let mut readers = vec![0; instrs.len()];
    instrs.iter().flat_map(Instr::inputs).for_each(|input| readers[input] += 1);
    let is_product =
        |at: usize| is_taken[at] && matches!(instrs[at].op, Op::Composite(Composite::Linear { .. }));
    let layer = |(at, instr): (usize, &Instr)| {
        let is_shared = readers[at] > 1;
        match (&instr.op, &instr.inputs().collect::<Vec<_>>()[..]) {
            (Op::Map(Elementwise::Binary(Binary::Add)), &[product, bias])
                if is_product(product) && readers[product] == 1 =>
            {
                let is_row = instrs[bias].shape[..] == instr.shape[instr.shape.len() - 1..];
                is_row.then_some(Layer { product, bias: Some(bias), is_shared })
            }
            _ => is_product(at).then_some(Layer { product: at, bias: None, is_shared }),
        }
    };
    instrs.iter().enumerate().map(layer).collect()
}

#[derive(Default)]
struct Pass {
    instrs: Vec<Instr>,
    /// For each old instruction, the new one of its own type, and the one of bf16 if that is what it is widened from.
    wide: Vec<u32>,
    narrow: Vec<Option<u32>>,
}

impl Pass {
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

    /// The bias and the rounding are fenced in, so that they are an epilogue which a library can take.
    fn whole_layer(&mut self, product: &Instr, bias: Option<usize>) -> u32 {
        let mut instr = self.taken(product);
        let last = instr.shape.len() - 1;
        instr.inputs[0] = padded(&mut self.instrs, instr.inputs[0], last);
        instr.inputs[1] =
            (0..2).fold(instr.inputs[1], |weights, axis| padded(&mut self.instrs, weights, axis));
        instr.shape[last] = padded_size(instr.shape[last]);
        let like = |op: Op, inputs: &[u32], dtype: DType, shape: &Dims| Instr {
            op,
            inputs: inputs.into(),
            dtype,
            shape: shape.clone(),
            slot: None,
            origin: product.origin,
        };
        let shape = &instr.shape.clone();
        let mut sums = self.push(instr);
        if let Some(bias) = bias {
            let row = self.operand(bias);
            let row = padded(&mut self.instrs, row, 0);
            let rows = self.push(like(Op::View(View::Expand), &[row], DType::BF16, shape));
            let wide = self.cast(rows, DType::F32);
            sums =
                self.push(like(Op::Map(Elementwise::Binary(Binary::Add)), &[sums, wide], DType::F32, shape));
        }
        let rounded = self.cast(sums, DType::BF16);
        let fenced = self.push(like(Op::Fence, &[rounded], DType::BF16, shape));
        trimmed(&mut self.instrs, fenced, &product.shape)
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
            _ => &[0, 1],
        };
        for &operand in operands {
            instr.inputs[operand] = self.operand(old.inputs[operand] as usize);
        }
        instr
    }
}
