//! Products of bf16 that end in GELU's tanh form or in its derivative: inside the library's call, or else in a job after the product.

use super::{Formula, Generator, VECTOR_BYTES};
use crate::backend::gpu::product::{Gelu, Gemm, Product};
use crate::ir::DType;
use crate::ir::plan::{Access, Call, Routine};

/// Statements for `gate = gelu(x) / x`, which is `sigmoid(x (linear + cubic x^2))`.
const GATE: &str = "const f32 linear = 1.5957691f, cubic = linear * 0.044715f;\n\
                    const f32 gate = 1.0f / (1.0f + expf(-x * (linear + cubic * x * x)));";

impl Generator<'_> {
    pub(super) fn gelu_matmul(&mut self, call: &Call) {
        let [left, right, to] = [&call.inputs[0], &call.inputs[1], &call.outputs[0]];
        let (gelu, bias, input) = match (&call.routine, call.outputs.get(1)) {
            (Routine::GeluMatmulGrad, _) => (Gelu::Gradient, None, &call.inputs[2]),
            (_, Some(input)) => (Gelu::ApplyAndKeepInput, call.inputs.get(2), input),
            (_, None) => (Gelu::Apply, call.inputs.get(2), to),
        };
        let operands = [right, left, to, input, bias.unwrap_or(to)];
        let is_aligned = operands.iter().all(|operand| {
            let steps = operand.layout.axes().filter(|&(size, stride)| size > 1 && stride != 1);
            self.is_aligned(operand, steps.map(|(_, stride)| stride), VECTOR_BYTES)
        });
        let gemm = Gemm::of([&left.layout, &right.layout, &to.layout], DType::BF16, DType::BF16);
        let gemm =
            gemm.filter(|_| is_aligned).map(|gemm| Gemm { bias: bias.is_some(), gelu: Some(gelu), ..gemm });
        if !self.by_library(
            gemm.map(Product::Gemm),
            Formula::GeluGemm { bias: bias.is_some(), gelu },
            &operands,
        ) {
            self.product_then_gelu([left, right], bias, gelu, input, to);
        }
    }

    /// `input` is GELU's, where it has one in memory.
    pub(super) fn product_then_gelu(
        &mut self,
        [left, right]: [&Access; 2],
        bias: Option<&Access>,
        gelu: Gelu,
        input: &Access,
        to: &Access,
    ) {
        let sums = self.temporary(&to.layout.shape, DType::F32);
        let inputs = vec![left.clone(), right.clone()];
        let product = Call {
            routine: Routine::Matmul(None),
            inputs,
            outputs: vec![sums.clone()],
            origin: Default::default(),
        };
        self.matmul(&product, None, None);

        let mut sum = self.element(&sums, "item");
        if let Some(bias) = bias {
            sum += &format!(" + (f32){}", self.element(bias, &format!("item % {}", bias.layout.len())));
        }
        let [input, result] = [input, to].map(|access| self.element(access, "item"));
        let body = match gelu {
            Gelu::Apply => format!("const f32 x = {sum};\n{GATE}\n{result} = x * gate;"),
            Gelu::ApplyAndKeepInput => {
                format!("const f32 x = {sum};\n{GATE}\n{input} = x;\n{result} = x * gate;")
            }
            Gelu::Gradient => format!(
                "const f32 x = (f32){input};\n{GATE}\n\
                 {result} = {sum} * (gate * (1.0f + x * (1.0f - gate) * (linear + 3.0f * cubic * x * x)));"
            ),
        };
        self.launch_each(to.layout.len(), &body);
    }
}
