//! Writes the kernels that take the place of a library's call.

use super::source::TILES;
use super::{Formula, Generated, Generator, Options};
use crate::ir::Layout;
use crate::ir::plan::{Access, Buffer, Home};

/// A schedule whose inputs are the `operands`, each from its first element on. They refer to `buffers`.
pub(in crate::backend::gpu) fn fallback(
    formula: &Formula,
    operands: &[Access],
    buffers: &[Buffer],
    options: Options,
) -> Generated {
    let mut own_buffers = Vec::new();
    let mut inputs = Vec::new();
    for (at, operand) in operands.iter().enumerate() {
        own_buffers.push(Buffer { home: Home::Input(at), ..buffers[operand.buffer].clone() });
        let layout = Layout { offset: 0, ..operand.layout.clone() };
        inputs.push(Access { buffer: at, layout, shifts: Default::default() });
    }
    let mut no_library = |_: &_, _| None;
    let mut generator = Generator::new(options, &mut no_library, own_buffers, &[], Vec::new(), 0);
    // With all operands as written, the jobs that touch one stay in order.
    generator.written = (0..inputs.len()).collect();
    match (formula, &inputs[..]) {
        (&Formula::Gemm { bias, residual }, [right, left, to, addend, row]) => {
            generator.product_with_sums(left, right, to, residual.then_some(addend), bias.then_some(row));
        }
        (&Formula::GeluGemm { bias, gelu }, [right, left, to, input, row]) => {
            generator.product_then_gelu([left, right], bias.then_some(row), gelu, input, to);
        }
        (Formula::Contraction, [left, right, to]) => generator.product_with_sums(left, right, to, None, None),
        (Formula::Convolution(pass, geometry), [x, w, y, ..]) => {
            generator.implicit_product([x, w, y], *pass, geometry);
        }
        _ => unreachable!("the operands are those of the formula"),
    }
    generator.finish(Vec::new())
}

impl Generator<'_> {
    /// `to` and `residual` are dense. They may be the same memory, so the thread that reads an element also writes it.
    fn product_with_sums(
        &mut self,
        left: &Access,
        right: &Access,
        to: &Access,
        residual: Option<&Access>,
        bias: Option<&Access>,
    ) {
        let &[rows, _] = left.layout.shape.last_chunk().expect("a matrix");
        let cols = right.layout.innermost().0;
        let stored = self.dtype(to);
        let wide = stored.wide();
        // Unlike 0, it changes no sum's sign.
        let mut addend = format!("({wide})-0.0f");
        if let Some(residual) = residual {
            addend += &format!(" + ({wide}){}[at]", self.pointer(residual));
        }
        if let Some(bias) = bias {
            addend += &format!(" + ({wide}){}[col]", self.pointer(bias));
        }
        self.include(&TILES);
        let result = format!(
            "[=](I row, I col) {{\nconst I at = (batch * {rows} + row) * {cols} + col;\n\
             return SumInto<{stored}, {wide}>{{{} + at, {addend}}}; }}",
            self.pointer(to)
        );
        let batches = to.layout.len() / rows / cols;
        self.product_of([left, right], None, result, wide, [batches, rows, cols]);
    }
}
