//! Nodes that carry a user's code: a kernel, or a gradient rule.

use std::sync::Arc;

use super::Node;
use crate::backend::HostKernel;
use crate::ir::{Composite, DType, Op};

/// `(inputs, result, the result's gradient) -> a gradient for each input`
type GradientRule = Arc<dyn Fn(&[&Node], &Node, &Node) -> Vec<Node> + Send + Sync>;

#[derive(Clone)]
pub(super) enum Attachment {
    Kernel(HostKernel),
    Gradient(GradientRule),
}

impl Node {
    /// No gradient may reach it: wrap it in `with_gradient`.
    #[track_caller]
    pub fn host(kernel: HostKernel, inputs: &[Self], shape: &[usize], dtype: DType) -> Self {
        let inputs: Vec<Self> = inputs.iter().map(|input| input.then(Op::Detach)).collect();
        Self::new(Op::Host, &inputs.iter().collect::<Vec<_>>(), shape, dtype, None)
            .with_attachment(Attachment::Kernel(kernel))
    }

    /// This node, which was built from detached `inputs`, with `rule` for their gradients.
    #[track_caller]
    pub fn with_gradient(&self, inputs: &[Self], rule: GradientRule) -> Self {
        let all: Vec<&Self> = [self].into_iter().chain(inputs).collect();
        Self::new(Op::Composite(Composite::Custom), &all, self.shape(), self.dtype(), None)
            .with_attachment(Attachment::Gradient(rule))
    }

    pub(super) fn host_kernel(&self) -> Option<HostKernel> {
        match self.attachment()? {
            Attachment::Kernel(kernel) => Some(kernel.clone()),
            Attachment::Gradient(_) => None,
        }
    }

    /// For a node from `with_gradient`, and the `inputs` that were given there.
    pub fn custom_gradients(&self, inputs: &[&Self], d_result: &Self) -> Vec<Self> {
        let Some(Attachment::Gradient(rule)) = self.attachment() else {
            unreachable!("a custom op has its rule")
        };
        rule(inputs, self, d_result)
    }
}
