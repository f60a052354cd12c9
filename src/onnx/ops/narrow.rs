//! How the element types that tensors lack pass through the operators, which see only the wider nodes.

use super::Outputs;
use crate::onnx::call::Call;
use crate::onnx::value::Edge;

/// Gives the narrow type of an input to the outputs that ONNX defines to have it. An operator that chooses a type itself, as
/// `Cast` does, is not listed.
pub(in crate::onnx) fn pass_on_type(operator: &str, call: &Call, outputs: &mut Outputs) {
    // Which input decides, for how many outputs, and whether those may have left the type's range.
    let (input, count, wraps) = match operator {
        "Abs" | "Neg" | "Add" | "Sub" | "Mul" | "Div" | "Pow" | "Sum" | "Shrink" | "Einsum" => (0, 1, true),
        "BitwiseNot" | "BitShift" | "ReduceSum" | "ReduceProd" | "CumSum" | "CumProd" => (0, 1, true),
        "Scatter" | "ScatterElements" | "ScatterND" | "Pad" | "Col2Im" | "GridSample" => (0, 1, true),
        "Sign" | "Relu" | "Clip" | "Mod" | "Max" | "Min" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" => {
            (0, 1, false)
        }
        "Reshape" | "Squeeze" | "Unsqueeze" | "Flatten" | "Transpose" | "Expand" | "Concat" | "Slice"
        | "Tile" | "CenterCropPad" | "DepthToSpace" | "SpaceToDepth" | "Trilu" | "Gather"
        | "GatherElements" | "GatherND" | "TensorScatter" | "ReverseSequence" | "Compress" | "TopK"
        | "Unique" | "ReduceMax" | "ReduceMin" | "MaxPool" | "Range" => (0, 1, false),
        "Split" => (0, outputs.len(), false),
        "Where" => (1, 1, false),
        "OneHot" => (2, 1, false),
        _ => return,
    };
    let Some(narrow) = call.edges.get(input).copied().flatten().and_then(Edge::narrow_type) else { return };
    for output in outputs.iter_mut().take(count) {
        let node = if wraps { narrow.convert(output.node(), true) } else { output.node().clone() };
        *output = Edge::typed(&node, narrow);
    }
}
