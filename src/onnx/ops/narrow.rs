//! How the element types that tensors lack pass through the operators, which see only the wider nodes.

use super::Outputs;
use crate::onnx::call::Call;
use crate::onnx::value::Edge;

/// How an operator's results get back into the narrow type's range.
enum Fit {
    AsTheyAre,
    Wrapped,
    /// An extreme of nothing is at the end of the wider type's range.
    Clamped,
}

/// Gives the narrow type of an input to the outputs that ONNX defines to have it. An operator that chooses a type itself, as
/// `Cast` does, is not listed.
pub(in crate::onnx) fn pass_on_type(operator: &str, call: &Call, outputs: &mut Outputs) {
    let fit = match operator {
        "Abs" | "Neg" | "Add" | "Sub" | "Mul" | "Div" | "Pow" | "Sum" | "Einsum" | "BitwiseNot"
        | "BitShift" | "ReduceSum" | "ReduceProd" | "CumSum" | "CumProd" | "Scatter" | "ScatterElements"
        | "ScatterND" | "Col2Im" | "GridSample" => Fit::Wrapped,
        "ReduceMax" | "ReduceMin" | "MaxPool" => Fit::Clamped,
        "Sign" | "Relu" | "Clip" | "Mod" | "Max" | "Min" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor"
        | "Where" | "OneHot" | "Range" | "Reshape" | "Squeeze" | "Unsqueeze" | "Flatten" | "Transpose"
        | "Expand" | "Concat" | "Split" | "Slice" | "Tile" | "Pad" | "CenterCropPad" | "DepthToSpace"
        | "SpaceToDepth" | "Trilu" | "Gather" | "GatherElements" | "GatherND" | "TensorScatter"
        | "ReverseSequence" | "Compress" | "TopK" | "Unique" => Fit::AsTheyAre,
        _ => return,
    };
    let input = match operator {
        "Where" => 1,
        "OneHot" => 2,
        _ => 0,
    };
    let Some(narrow) = call.edges.get(input).copied().flatten().and_then(Edge::narrow_type) else { return };
    let (lowest, highest) = narrow.range();
    // The further outputs of the others are positions and counts.
    let count = if operator == "Split" { outputs.len() } else { 1 };
    for output in outputs.iter_mut().take(count) {
        let node = match fit {
            Fit::AsTheyAre => output.node().clone(),
            Fit::Wrapped => narrow.convert(output.node(), false),
            Fit::Clamped => output.node().max(lowest).min(highest),
        };
        *output = Edge::typed(&node, narrow);
    }
}
