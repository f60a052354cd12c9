//! What the routers of mixtures of experts have chosen in a forward pass, and the loss that keeps their choices even.

use std::cell::RefCell;

use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::shape::Shape;
use crate::tensor::{raw, shape_error};
use crate::{DynTensor, Tensor};

thread_local! {
    /// For each [`Routing::record`] that is running on this thread, the calls so far.
    static RECORDINGS: RefCell<Vec<Vec<Routes>>> = const { RefCell::new(Vec::new()) };
}

/// One call of one router.
#[derive(Clone)]
pub(super) struct Routes {
    /// Both are `[tokens, experts]`.
    pub logits: Node,
    pub probabilities: Node,
    /// `[tokens, chosen]`
    pub choices: Node,
}

impl Routes {
    /// Hands it to the recordings that are running.
    pub fn note(&self) {
        RECORDINGS.with_borrow_mut(|all| all.iter_mut().for_each(|calls| calls.push(self.clone())));
    }
}

/// The choices of each [`MixtureOfExperts`](super::MixtureOfExperts) that ran in a forward pass, of one layer or of a whole model.
///
/// ```
/// # use shapewise::prelude::*;
/// let rng = &mut Rng::new(0);
/// let mut layer = MixtureOfExperts::<Const<16>, Const<32>, Const<8>>::new(2, rng);
/// let x = Tensor::<shape![10, 16]>::normal(rng);
/// let (loss, grads) = value_and_grad(&layer, |layer| {
///     let (y, routing) = Routing::record(|| layer.forward(&x));
///     mse_loss(&y, &x) + routing.balance_loss() * 0.01
/// });
/// AdamW::new(1e-3).step(&mut layer, grads)?;
/// println!("{}", loss.item()?);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "output_router_logits")]
pub struct Routing {
    calls: Vec<Routes>,
    /// `[tokens, 1]`: whether each counts.
    mask: Option<Node>,
}

crate::opaque::debug_as_name!([] Routing);

impl Routing {
    /// The result of `forward`, and the routing of the mixtures that it has called on this thread.
    ///
    /// Under [`vmap`](crate::vmap) or [`scan`](crate::scan), record inside its function, and return the loss from that.
    pub fn record<Y>(forward: impl FnOnce() -> Y) -> (Y, Self) {
        /// Ends a recording, also after a panic.
        struct End;

        impl Drop for End {
            fn drop(&mut self) {
                RECORDINGS.with_borrow_mut(Vec::pop);
            }
        }

        RECORDINGS.with_borrow_mut(|all| all.push(Vec::new()));
        let _end = End;
        let result = forward();
        let calls = RECORDINGS.with_borrow(|all| all.last().cloned()).expect("this recording is running");
        (result, Self { calls, mask: None })
    }

    /// The same, where only the tokens whose `attention_mask` is true count in the loss.
    ///
    /// # Panics
    /// If the mask does not have an element for each token that a router was given.
    #[must_use]
    #[track_caller]
    pub fn masked<S: Shape>(self, attention_mask: &Tensor<S, bool>) -> Self {
        let len = attention_mask.len();
        if let Some(tokens) =
            self.calls.iter().map(|call| call.logits.shape()[0]).find(|&tokens| tokens != len)
        {
            let problem =
                format_args!("a router was given {tokens} tokens, but the mask is {}", attention_mask.raw);
            shape_error::report::<()>(raw::fail("masked", problem));
            return self;
        }
        Self { mask: Some(attention_mask.node().reshape(&[len, 1])), ..self }
    }

    /// The routing of each call by itself, in order. A model without experts has none.
    pub fn layers(&self) -> Vec<Self> {
        self.calls.iter().map(|call| Self { calls: vec![call.clone()], mask: self.mask.clone() }).collect()
    }

    /// The scores `[tokens, experts]` of each call's router, as for a z-loss.
    #[doc(alias = "router_logits")]
    pub fn logits(&self) -> Vec<DynTensor> {
        self.calls.iter().map(|call| DynTensor::wrap(call.logits.clone())).collect()
    }

    /// The load-balancing loss of Switch Transformer: `experts * sum(share * probability)`, where an expert's share is that of the
    /// tokens that chose it, and its probability is the router's mean. Even choices give the number of experts that a token chooses.
    ///
    /// As in transformers, the tokens of all layers are pooled. [`layers`](Self::layers) gives a loss for each instead.
    /// Without any token it is 0.
    ///
    /// # Panics
    /// If no mixture was recorded, or their numbers of experts differ.
    #[track_caller]
    #[doc(alias = "load_balancing_loss_func", alias = "aux_loss")]
    pub fn balance_loss(&self) -> Tensor<()> {
        Tensor::checked(self.try_balance_loss())
    }

    fn try_balance_loss(&self) -> Result<Node> {
        const OP: &str = "balance_loss";
        let Some(first) = self.calls.first() else {
            return raw::fail(OP, "no `MixtureOfExperts` was called inside `Routing::record`, on its thread");
        };
        let experts = first.logits.shape()[1];
        let counted = |x: &Node| match &self.mask {
            Some(mask) => x.only_where(mask, 0.0).sum(&[0]),
            None => x.sum(&[0]),
        };
        let zero = Node::constant(0.0, &[], DType::F32);
        let (mut tokens, mut picks, mut probabilities) = (zero.clone(), zero.clone(), zero);
        for call in &self.calls {
            let (rows, own) = (call.logits.shape()[0], call.logits.shape()[1]);
            if own != experts {
                let advice = "take the loss of each of `layers()`";
                return raw::fail(
                    OP,
                    format_args!("mixtures of {experts} and of {own} experts cannot be pooled; {advice}"),
                );
            }
            let is_picked = call.choices.unsqueeze(2).eq(Node::iota(&[experts], DType::U32));
            picks = picks.add(counted(&is_picked.cast(DType::F32).sum(&[1]).squeeze(&[1])));
            probabilities = probabilities.add(counted(&call.probabilities));
            tokens = tokens.add(counted(&Node::constant(1.0, &[rows, 1], DType::F32)));
        }
        let tokens = tokens.max(1.0);
        Ok(picks.div(&tokens).mul(probabilities.div(&tokens)).total().mul(experts as f64))
    }
}
