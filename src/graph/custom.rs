//! Nodes that carry more than an op: a user's kernel or gradient rule, the reason that no gradient can pass, a loss's divisor, or a loop's body.

use std::sync::Arc;

use super::Node;
use crate::backend::HostKernel;
use crate::error::Error;
use crate::ir::{Composite, DType, Op};

/// `(inputs, result, the result's gradient) -> a gradient for each input`
pub(crate) type GradientRule = Arc<dyn Fn(&[&Node], &Node, &Node) -> Vec<Node> + Send + Sync>;

#[derive(Clone)]
pub(super) enum Attachment {
    Kernel(HostKernel),
    Gradient(GradientRule),
    /// The name of what computed the value outside the graph.
    Cut(&'static str),
    /// A loss, with its divisor if that is not the number of its elements.
    Mean(Option<Node>),
    Body(Arc<super::for_loop::Body>),
}

impl Node {
    /// No gradient may reach it: wrap it in `with_gradient`.
    #[track_caller]
    pub fn host(kernel: HostKernel, inputs: &[Self], shape: &[usize], dtype: DType) -> Self {
        let inputs: Vec<Self> = inputs.iter().map(|input| input.then(Op::Detach)).collect();
        Self::stated(Op::Host, &inputs.iter().collect::<Vec<_>>(), shape, dtype, None)
            .with_attachment(Attachment::Kernel(kernel))
    }

    /// This node, which was built from detached `inputs`, with `rule` for their gradients.
    #[track_caller]
    pub fn with_gradient(&self, inputs: &[Self], rule: GradientRule) -> Self {
        let all: Vec<&Self> = [self].into_iter().chain(inputs).collect();
        Self::new(Op::Composite(Composite::Custom), &all).with_attachment(Attachment::Gradient(rule))
    }

    /// A node like this one, whose evaluation fails with `error`.
    pub fn failing_like(&self, error: impl Fn() -> Error + Send + Sync + 'static) -> Self {
        Self::host(Arc::new(move |_| Err(error())), &[], self.shape(), self.dtype())
    }

    /// Whether it is from `failing_like`, which alone makes a host kernel that has neither inputs nor a value.
    pub fn is_failing(&self) -> bool {
        *self.op() == Op::Host && !self.is_evaluated() && self.state().inputs.is_empty()
    }

    /// For a node from `cut_from`: the op that was given there.
    pub fn cut_by(&self) -> Option<&'static str> {
        if let Attachment::Cut(op) = self.attachment()? { Some(op) } else { None }
    }

    pub(super) fn host_kernel(&self) -> Option<HostKernel> {
        match self.attachment()? {
            Attachment::Kernel(kernel) => Some(kernel.clone()),
            Attachment::Gradient(_) | Attachment::Cut(_) | Attachment::Mean(_) | Attachment::Body(_) => None,
        }
    }

    /// For a node from `with_gradient`.
    pub fn gradient_rule(&self) -> GradientRule {
        let Some(Attachment::Gradient(rule)) = self.attachment() else {
            unreachable!("a custom op has its rule")
        };
        rule.clone()
    }
}
