//! The first few positions of each line in sorted order, found without sorting it.

use super::elements::widened;
use super::{Generator, THREADS};
use crate::ir::plan::Call;

/// Up to this length, a line gets a warp. A longer one gets a block.
const SHORT_LINE: usize = 1024;
/// Past this many elements for a thread to look at in all, the rounds of a merge sort are expected to end sooner.
const MAX_LOOKS: usize = 1024;

impl Generator<'_> {
    /// A team goes over its line once for each position, and takes the first of the elements that follow the last one found.
    /// False, with nothing done, if too many are wanted for that.
    pub(super) fn top_k(&mut self, call: &Call, axis: usize, descending: bool) -> bool {
        let (source, result) = (&call.inputs[0], &call.outputs[0]);
        let (len, wanted) = (source.layout.shape[axis], result.layout.shape[axis]);
        let team = if len <= SHORT_LINE { 32 } else { THREADS };
        if wanted == len || wanted > 32 || wanted * len.div_ceil(team) > MAX_LOOKS {
            return false;
        }
        let lines = result.layout.len() / wanted;
        let (first, second) = if descending { ("y", "x") } else { ("x", "y") };
        // The position `len` stands for none.
        let body = format!(
            "const I line = smaller(item, (I){lines} - 1);\nauto value = [&](u32 at) {{ return {}; }};\n\
             typedef decltype(value(0)) T;\n\
             auto is_before = [](T x, u32 a, T y, u32 b) {{ return precedes({first}, {second}) || (!precedes({second}, {first}) && a < b); }};\n\
             auto earlier = [&](u32 a, u32 b) {{ return b == {len}u || (a != {len}u && is_before(value(a), a, value(b), b)) ? a : b; }};\n\
             u32 found = 0;\n_Pragma(\"unroll 1\") for (int place = 0; place < {wanted}; place++) {{\n\
             const T last = value(found);\nT best = last;\nu32 own = {len}u;\n\
             for (u32 at = lane; at < {len}u; at += {team}) {{\nconst T next = value(at);\n\
             const bool is_left = place == 0 || is_before(last, found, next, at);\n\
             if (is_left && (own == {len}u || is_before(next, at, best, own))) best = next, own = at;\n}}\n\
             found = across<{team}>(own, earlier);\nif (is_due && lane == 0) {} = found;\n}}",
            widened(&self.in_line(source, axis, "line", "at"), self.dtype(source)),
            self.in_line(result, axis, "line", "place"),
        );
        self.launch_teams(lines, team, &body);
        true
    }
}
