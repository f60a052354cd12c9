//! The table of ONNX's own operators that run graphs, or take or give more than tensors.

use super::{OLDEST_OPSET, Operator, control, sequence};
use crate::error::Result;
use crate::onnx::call::{Call, fail};
use crate::onnx::graph::{Function, Run};
use crate::onnx::item::Item;

const fn row(
    name: &'static str,
    attributes: &'static str,
    function: fn(&Call, &[Option<Item>], &mut Run) -> Result<Vec<Item>>,
) -> Operator {
    Operator { name, attributes, since: OLDEST_OPSET, function: Function::OnItems(function) }
}

const SCAN: &str = "body num_scan_inputs directions scan_input_axes scan_input_directions scan_output_axes \
                    scan_output_directions";

pub(super) const OPERATORS: &[Operator] = &[
    row("Identity", "", |_, items, _| control::given(items, 0)),
    row("If", "then_branch else_branch", control::branch),
    row("Loop", "body", control::repeat),
    row("Scan", SCAN, control::scan),
    row("SequenceMap", "body", control::map_sequences),
    row("SequenceEmpty", "dtype", |_, _, _| Ok(vec![Item::Sequence([].into())])),
    row("SequenceConstruct", "", |_, items, _| Ok(vec![sequence::construct(items)?])),
    row("SequenceLength", "", |_, items, _| Ok(vec![sequence::length(items)?])),
    row("SequenceAt", "", |call, items, _| Ok(vec![sequence::at(call, items)?])),
    row("SequenceInsert", "", |call, items, _| Ok(vec![sequence::insert(call, items)?])),
    row("SequenceErase", "", |call, items, _| Ok(vec![sequence::erase(call, items)?])),
    row("SplitToSequence", "axis keepdims", |call, _, _| Ok(vec![sequence::split(call)?])),
    row("ConcatFromSequence", "axis new_axis", |call, items, _| Ok(vec![sequence::join(call, items)?])),
    row("Optional", "type", |_, items, _| Ok(vec![sequence::present(items).unwrap_or(Item::Absent)])),
    row("OptionalHasElement", "", |_, items, _| Ok(vec![sequence::has_element(items)])),
    row("OptionalGetElement", "", |_, items, _| match sequence::present(items) {
        Some(item) => Ok(vec![item]),
        None => fail("its optional value is absent"),
    }),
];
