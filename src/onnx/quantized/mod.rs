//! Finds the products with quantized constants in a graph, and packs those constants for our kernels.

mod patterns;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::Operators;
use super::call::Call;
use super::constant::Constant;
use super::element::ElementType;
use super::graph::{Attribute, Graph, Step};
use super::ops::{BlockedMatrix, NEWEST_OPSET};
use super::packed::{self, ByteMatrix, Packed};
use super::weights::Weight;
use crate::Rng;
use crate::error::Result;
use crate::graph::{Node, Weights};
use crate::ir::DType;
use crate::module::Stream;

const TO_FLOAT: &str = "com.microsoft.MatMulIntegerToFloat";

/// The inputs that are an operator's right matrix of bytes, and its zero point.
fn byte_inputs(operator: &str) -> Option<[usize; 2]> {
    Some(match operator {
        "MatMulInteger" | "com.microsoft.DynamicQuantizeMatMul" => [1, 3],
        "QLinearMatMul" => [3, 5],
        TO_FLOAT => [1, 5],
        "com.microsoft.QAttention" => [1, 7],
        _ => return None,
    })
}

fn is_byte(element_type: ElementType) -> bool {
    matches!(element_type, ElementType::U8 | ElementType::I8)
}

/// The constants of all graphs by their edges, while they are taken out of them.
struct Packer<'a> {
    constants: HashMap<usize, Constant>,
    weights: HashMap<usize, &'a Weight>,
    /// What has been packed in 4 bits, by its inputs, its sizes and its accuracy. Steps may share a matrix.
    nibbles: HashMap<([Option<usize>; 3], [usize; 3], bool), Weights>,
    /// How often each edge is read.
    uses: HashMap<usize, usize>,
    operators: &'a Operators,
}

pub(super) fn pack(graph: &mut Graph, weights: &[Weight], operators: &Operators) -> Result<()> {
    let weights = weights.iter().map(|weight| (weight.edge, weight)).collect();
    let mut packer = Packer {
        constants: HashMap::new(),
        weights,
        nibbles: HashMap::new(),
        uses: HashMap::new(),
        operators,
    };
    let mut owned = Vec::new();
    graph.for_each(&mut |graph| {
        owned.push(graph.constants.iter().map(|(edge, _)| *edge).collect::<Vec<_>>());
        packer.constants.extend(graph.constants.drain(..));
        let inputs = graph.steps.iter().flat_map(|step| step.inputs.iter().flatten());
        inputs.chain(&graph.outputs).for_each(|&edge| *packer.uses.entry(edge).or_default() += 1);
        Ok(())
    })?;
    graph.for_each(&mut |graph| {
        packer.join_products(graph);
        graph.steps.iter_mut().try_for_each(|step| packer.pack_step(step))
    })?;
    let mut owned = owned.into_iter();
    graph.for_each(&mut |graph| {
        let edges = owned.next().expect("the graphs are the same");
        graph.constants.extend(edges.iter().filter_map(|edge| packer.constants.remove_entry(edge)));
        Ok(())
    })
}

impl Packer<'_> {
    fn is(&self, step: &Step, operator: &str) -> bool {
        step.operator == operator && !self.operators.0.contains_key(operator)
    }

    fn constant(&self, step: &Step, at: usize) -> Option<&Constant> {
        self.constants.get(&(*step.inputs.get(at)?)?)
    }

    /// Takes an input away, and frees a constant that nothing reads any more.
    fn release(&mut self, input: Option<&mut Option<usize>>) {
        let Some(edge) = input.and_then(Option::take) else { return };
        let uses = self.uses.get_mut(&edge).expect("it was counted");
        *uses -= 1;
        if *uses == 0 {
            self.constants.remove(&edge);
        }
    }

    fn pack_step(&mut self, step: &mut Step) -> Result<()> {
        if self.is(step, "com.microsoft.MatMulNBits") {
            return self.pack_nibbles(step);
        }
        let Some([at, zero]) = byte_inputs(&step.operator).filter(|_| self.is(step, &step.operator)) else {
            return Ok(());
        };
        let Some(edge) = self.constant(step, at).map(Constant::edge) else { return Ok(()) };
        if let (&[depth @ (1..), cols @ (1..)], Some(bytes)) = (edge.shape(), edge.stored_bytes())
            && is_byte(edge.element_type())
        {
            let matrix = ByteMatrix::new(&bytes.array()?.dense()?, [depth, cols], edge.element_type())?;
            let values = matrix.values().cast(edge.element_type().dtype());
            let constant = Constant::packed(values, edge.element_type(), Packed::Bytes(Arc::new(matrix)));
            self.constants.insert(step.inputs[at].expect("it is a constant"), constant);
        }
        // Zeros would cost each call the sums of the other operand's rows.
        if let Some(zeros) = self.constant(step, zero).map(Constant::edge)
            && zeros.values().is_ok_and(|values| values.iter().all(|value| value.to_f64() == 0.0))
        {
            self.release(step.inputs.get_mut(zero));
        }
        Ok(())
    }

    /// The packed weights become the step's attribute `PACKED`, in place of three inputs. Whatever does not suit the kernels
    /// is left to the operator, which decodes it on each call or says what is wrong.
    fn pack_nibbles(&mut self, step: &mut Step) -> Result<()> {
        let edges: Vec<_> = (0..5).map(|at| self.constant(step, at).map(Constant::edge)).collect();
        let input = |at: usize| step.inputs.get(at).copied().flatten();
        let is_known = |at: usize| edges[at].is_some() || input(at).is_none();
        // Only its attributes and these constants are read.
        let stream = &Stream::new(&mut Rng::new(0));
        let call = Call {
            step,
            edges: edges.iter().map(Option::as_ref).collect(),
            opset: NEWEST_OPSET,
            stream,
            trips: 0,
        };
        let Ok(matrix) = BlockedMatrix::of(&call) else { return Ok(()) };
        if matrix.bits != 4 || !matrix.block.is_multiple_of(32) || !is_known(3) || !is_known(4) {
            return Ok(());
        }
        let is_exact = !matches!(call.int("accuracy_level"), Ok(Some(4)));
        drop(call);
        let sizes = [matrix.rows, matrix.depth, matrix.block];
        let weights = match self.nibbles.entry(([1, 2, 3].map(input), sizes, is_exact)) {
            Entry::Occupied(shared) => shared.get().clone(),
            Entry::Vacant(place) => {
                let [quants, scales, zeros] =
                    [&matrix.quants, &matrix.scales, &matrix.zeros].map(Node::array);
                let (scales, zeros) = (scales?, zeros?);
                let weights =
                    packed::nibbles(&quants?.dense()?, [&scales.dense()?, &zeros.dense()?], sizes, is_exact)?;
                place.insert(weights).clone()
            }
        };
        let constant = Constant::packed(weights.decoded(), DType::F32.into(), Packed::Nibbles(weights));
        step.attributes.push((packed::PACKED.to_owned(), Attribute::Tensor(constant)));
        for at in 1..4 {
            self.release(step.inputs.get_mut(at));
        }
        Ok(())
    }
}
