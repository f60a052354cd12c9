//! The operators. Each builds its outputs on our graph, and a new one is a function and a row of a table, such as `standard`.

mod attention;
mod bits;
mod checked;
mod control;
mod create;
mod determinant;
mod elementwise;
mod indexing;
mod items;
mod linear;
mod linear_attention;
mod loss;
mod microsoft;
mod movement;
mod narrow;
mod norm;
mod packing;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod sampling;
mod selection;
mod sequence;
mod signal;
mod standard;
mod taps;
mod unpool;
mod window;

pub(super) use microsoft::BlockedMatrix;
pub(super) use movement::{Range, ranges, reshaped, squeezed, unsqueezed};
pub(super) use narrow::pass_on_type;
pub(super) use random::is_random;
use smallvec::SmallVec;

use super::graph::Function;
use super::value::Edge;

pub(super) type Outputs = SmallVec<[Edge; 1]>;

pub(super) const OLDEST_OPSET: i64 = 7;
pub(super) const NEWEST_OPSET: i64 = 29;

pub(super) struct Operator {
    pub name: &'static str,
    /// The attributes that it knows, with spaces between them.
    pub attributes: &'static str,
    /// The oldest opset in which it means what it means here.
    pub since: i64,
    pub function: Function,
}

/// Whether an input says how an operator works, and so is not learnt.
pub(super) fn is_setting(operator: &str, input: usize) -> bool {
    match operator {
        "Resize" | "Clip" | "Pad" | "Dropout" | "Pow" | "OneHot" | "QuantizeLinear" | "DequantizeLinear" => {
            input > 0
        }
        "RotaryEmbedding" | "Upsample" | "STFT" | "GatherBlockQuantized" => input > 0,
        "MatMulNBits" => matches!(input, 2 | 3),
        "QLinearMatMul" | "QLinearConv" => true,
        "NonMaxSuppression" | "MelWeightMatrix" => input > 1,
        "SoftmaxCrossEntropyLoss" | "NegativeLogLikelihoodLoss" => input == 2,
        other => other == "Range",
    }
}

/// Whether it is a running mean or variance.
pub(super) fn is_statistic(operator: &str, input: usize) -> bool {
    operator == "BatchNormalization" && input > 2
}

/// A table of operators. Each row has a name, the attributes, and what the operator does with the call `$call`.
macro_rules! operators {
    ($call:ident: $($name:literal $([$attributes:expr])? $(since $since:literal)? => $body:expr,)*) => {
        pub(super) const OPERATORS: &[Operator] = &[$(Operator {
            name: $name,
            attributes: [$($attributes,)? ""][0],
            since: [$($since,)? $crate::onnx::ops::OLDEST_OPSET][0],
            function: $crate::onnx::graph::Function::OnTensors(|$call| $body),
        }),*];
    };
}
use operators;

/// The operator of a name, which has its domain and a dot before it unless that is ONNX's own.
pub(super) fn find(name: &str) -> Option<&'static Operator> {
    match name.strip_prefix("com.microsoft.") {
        Some(name) => microsoft::OPERATORS.iter().find(|operator| operator.name == name),
        None => standard::OPERATORS.iter().chain(items::OPERATORS).find(|operator| operator.name == name),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_each_operator() {
        let words: Vec<&str> =
            include_str!("../../../docs/onnx.md").split(|letter: char| !letter.is_alphanumeric()).collect();
        let operators = super::standard::OPERATORS
            .iter()
            .chain(super::items::OPERATORS)
            .chain(super::microsoft::OPERATORS);
        let missing: Vec<_> = operators.map(|it| it.name).filter(|name| !words.contains(name)).collect();
        assert!(missing.is_empty(), "{missing:?}");
    }
}
