//! Quantizers write an integer product as several operators. Those become one `MatMulIntegerToFloat`, whose scales and
//! bias are then the epilogue of its kernel.

use std::collections::HashMap;

use super::{Packer, TO_FLOAT, is_byte};
use crate::ir::DType;
use crate::onnx::graph::{Attribute, Graph, Step};
use crate::onnx::ops;
use crate::onnx::value::Edge;

/// Those of `MatMulIntegerToFloat`: the two operands, their scales, their zero points, and a bias.
type Inputs = [Option<usize>; 7];

/// A graph's steps, by the edges that they give.
struct Matcher<'a> {
    packer: &'a Packer<'a>,
    givers: HashMap<usize, &'a Step>,
}

impl Packer<'_> {
    pub(super) fn join_products(&mut self, graph: &mut Graph) {
        let givers =
            graph.steps.iter().flat_map(|step| step.outputs.iter().flatten().map(move |&edge| (edge, step)));
        let matcher = Matcher { packer: self, givers: givers.collect() };
        let find = |step| matcher.with_bias(step).or_else(|| matcher.product(step));
        let found: Vec<Option<Inputs>> = graph.steps.iter().map(find).collect();
        // From the last step back, so that each one is known to be dead before it would be joined.
        let mut kept = Vec::new();
        for (mut step, inputs) in graph.steps.drain(..).zip(found).rev() {
            let is_part = ["MatMul", "MatMulInteger", "Cast", "Mul", "DequantizeLinear"]
                .iter()
                .any(|it| self.is(&step, it));
            let is_dead =
                is_part && matches!(step.outputs[..], [Some(edge)] if self.uses.get(&edge) == Some(&0));
            if let Some(inputs) = inputs.filter(|_| !is_dead) {
                inputs.iter().flatten().for_each(|edge| *self.uses.entry(*edge).or_default() += 1);
                step.inputs.iter_mut().for_each(|input| self.release(Some(input)));
                step.inputs = inputs.into();
                step.operator = TO_FLOAT.to_owned();
                step.function = ops::find(TO_FLOAT).expect("it is in the table").function.clone();
                step.folder = None;
            }
            match is_dead {
                true => step.inputs.iter_mut().for_each(|input| self.release(Some(input))),
                false => kept.push(step),
            }
        }
        graph.steps.extend(kept.into_iter().rev());
    }
}

impl<'a> Matcher<'a> {
    fn giver(&self, edge: usize, operator: &str) -> Option<&'a Step> {
        self.givers.get(&edge).copied().filter(|step| self.packer.is(step, operator))
    }

    /// A constant's or a weight's.
    fn stored(&self, edge: Option<usize>) -> Option<Edge> {
        let constant = self.packer.constants.get(&edge?).map(|constant| constant.edge());
        constant.or_else(|| self.packer.weights.get(&edge?).map(|weight| weight.read()))
    }

    /// Whether `edge` is f32 with one value, or with one for each column of the stored `matrix`.
    fn is_by_column(&self, edge: Option<usize>, matrix: Option<usize>) -> bool {
        self.stored(edge).zip(self.stored(matrix)).is_some_and(|(values, matrix)| {
            let fits = matches!(values.shape(), [] | [1]) || matrix.shape().get(1..) == Some(values.shape());
            fits && matrix.shape().len() == 2 && values.element_type() == DType::F32.into()
        })
    }

    /// The operands of a step that commutes, in both orders.
    fn either_way(&self, step: &Step, operator: &str) -> Option<[[usize; 2]; 2]> {
        let [Some(a), Some(b)] = step.inputs[..] else { return None };
        self.packer.is(step, operator).then_some([[a, b], [b, a]])
    }

    fn with_bias(&self, step: &Step) -> Option<Inputs> {
        self.either_way(step, "Add")?.into_iter().find_map(|[product, bias]| {
            let mut inputs = self.product(self.givers.get(&product)?)?;
            inputs[6] = Some(bias);
            (self.packer.uses[&product] == 1 && self.is_by_column(inputs[6], inputs[1])).then_some(inputs)
        })
    }

    fn product(&self, step: &Step) -> Option<Inputs> {
        self.dynamic(step).or_else(|| self.dequantized(step))
    }

    /// `Cast(MatMulInteger(a, b)) * (a_scale * b_scale)`, as dynamic quantization writes it.
    fn dynamic(&self, step: &Step) -> Option<Inputs> {
        self.either_way(step, "Mul")?.into_iter().find_map(|[floats, scales]| {
            let cast = self.giver(floats, "Cast")?;
            let is_to_f32 =
                cast.attributes.iter().any(|it| matches!(it, (name, Attribute::Int(1)) if name == "to"));
            let product = self.giver((*cast.inputs.first()?)?, "MatMulInteger").filter(|_| is_to_f32)?;
            let [a, b, a_zero, b_zero] = [0, 1, 2, 3].map(|at| product.inputs.get(at).copied().flatten());
            let a_scale = (*self.giver(a?, "DynamicQuantizeLinear")?.outputs.get(1)?)?;
            let mut factors = self.either_way(self.givers.get(&scales)?, "Mul")?.into_iter();
            let [_, b_scale] = factors.find(|[first, _]| *first == a_scale)?.map(Some);
            self.is_by_column(b_scale, b).then_some([a, b, Some(a_scale), b_scale, a_zero, b_zero, None])
        })
    }

    /// A `MatMul` of two `DequantizeLinear`s, as static quantization writes it.
    fn dequantized(&self, step: &Step) -> Option<Inputs> {
        let parts = |edge: usize| {
            let step = self.giver(edge, "DequantizeLinear")?;
            let [bytes, scale, zero] = step.inputs[..] else { return None };
            let is_single = self.stored(scale)?.node().len() == 1;
            let is_known = |(name, value): &(String, Attribute)| {
                name == "axis" && (is_single || matches!(value, Attribute::Int(1 | -1)))
            };
            let suits = is_byte(self.stored(zero)?.element_type()) && step.attributes.iter().all(is_known);
            suits.then_some(([bytes, scale, zero], is_single))
        };
        let [left, right] = self.either_way(step, "MatMul")?[0];
        let (([a, a_scale, a_zero], is_single), ([b, b_scale, b_zero], _)) = (parts(left)?, parts(right)?);
        let suits = is_single && self.is_by_column(a_scale, b) && self.is_by_column(b_scale, b);
        suits.then_some([a, b, a_scale, b_scale, a_zero, b_zero, None])
    }
}
