//! What a loss is a mean over, for whoever combines the losses or the gradients of several batches.

use super::custom::Attachment;
use super::{Node, walk};
use crate::ir::{DType, Op};

/// Stands for the divisor of a mean over all examples, which only the training loop knows.
const EXAMPLES: f32 = -1.0;
/// Losses are combined as numbers, or in a short stack. Anything larger lies below them.
const MAX_TERMS: usize = 64;

impl Node {
    /// Marks this loss as a mean over all its examples, or with a `divisor` over the labels that count.
    pub fn into_mean(self, divisor: Option<Self>) -> Self {
        self.with_attachment(Attachment::Mean(divisor))
    }

    /// The divisors of the marked means that this loss is made of, as f32. There are none if all are over the examples.
    pub fn divisors(&self) -> Vec<Self> {
        let mut divisors = Vec::new();
        let mut has_plain_mean = false;
        walk(&[self], |node, _| {
            match node.attachment() {
                Some(Attachment::Mean(Some(divisor))) => divisors.push(divisor.clone()),
                Some(Attachment::Mean(None)) => has_plain_mean = true,
                _ => return node.len() <= MAX_TERMS,
            }
            false
        });
        // One from inside `vmap` has no value.
        divisors.retain(|divisor| !divisor.comes_from_an_example());
        if !divisors.is_empty() && (has_plain_mean || self.reads_data_beside_its_means()) {
            divisors.push(Self::constant(EXAMPLES.into(), &[], DType::F32));
        }
        divisors.iter().map(|divisor| divisor.cast(DType::F32)).collect()
    }

    /// Whether it has a term of the user's own that depends on the batch. A penalty on the weights does not.
    fn reads_data_beside_its_means(&self) -> bool {
        let mut reads_data = false;
        walk(&[self], |node, state| {
            // Weights are read through an alias.
            if reads_data || *node.op() == Op::Alias || matches!(node.attachment(), Some(Attachment::Mean(_)))
            {
                return false;
            }
            let is_made_from_nothing = matches!(node.op(), Op::Const(_) | Op::Scalar | Op::Iota);
            reads_data = state.inputs.is_empty() && node.len() > 1 && !is_made_from_nothing;
            true
        });
        reads_data
    }
}

/// The different values among `divisors`, for a batch of so many `examples`. It has at least one.
pub(crate) fn divisor_values(divisors: &[Node], examples: usize) -> Vec<f64> {
    let mut values = Vec::new();
    // The batch of a rank without examples is only a stand-in.
    for divisor in divisors.iter().filter(|_| examples > 0) {
        // One within a function that is being traced has no value.
        let Ok(array) = divisor.array() else { continue };
        let value: f32 = array.get(0);
        let value = if value == EXAMPLES { examples as f64 } else { value.into() };
        if !values.contains(&value) {
            values.push(value);
        }
    }
    if values.is_empty() { vec![examples as f64] } else { values }
}
