//! Losses that compare a prediction with a target of its own shape, which is never broadcast.

use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Composite, Op};
use crate::shape::{At, ExpandsTo, Shape, Targets, Without};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Raw};
use crate::{Float, Tensor};

/// Each loss, and in the module `each` its form without the mean. That has the shape `$out`, and needs `$bound`.
macro_rules! losses {
    ($($(#[$doc:meta])* $name:ident($x:ident, $y:ident $(, $setting:ident)?) -> $out:ty where $bound:path = $each:expr;)*) => {
        $(
            $(#[$doc])*
            #[track_caller]
            pub fn $name<S, R, T: Float>($x: &Tensor<S, T>, $y: &Tensor<R, T> $(, $setting: f64)?) -> Tensor<(), T>
            where
                S: Shape + Targets<R>,
            {
                let Some([$x, $y]) = &misfit::report(equal_shapes(stringify!($name), &$x.raw, &$y.raw)) else {
                    return Tensor::stand_in();
                };
                Tensor::wrap(mean(&$each).cast(T::DTYPE))
            }
        )*

        pub(super) mod each {
            use super::*;

            $(
                #[doc = concat!("What [`", stringify!($name), "`](crate::nn::", stringify!($name), ") is the mean of.")]
                #[track_caller]
                pub fn $name<S, R, T: Float>($x: &Tensor<S, T>, $y: &Tensor<R, T> $(, $setting: f64)?) -> Tensor<$out, T>
                where
                    S: $bound + Targets<R>,
                {
                    let Some([$x, $y]) = &misfit::report(equal_shapes(stringify!($name), &$x.raw, &$y.raw)) else {
                        return Tensor::stand_in();
                    };
                    Tensor::wrap($each.cast(T::DTYPE))
                }
            )*
        }
    };
}

losses! {
    /// The mean of `(prediction - target)^2`.
    mse_loss(prediction, target) -> S where Shape = prediction.sub(target).square();
    /// The mean of `|prediction - target|`.
    l1_loss(prediction, target) -> S where Shape = prediction.sub(target).abs();
    /// The mean of half the squared error up to `delta`, and of a straight line from there on.
    ///
    /// # Panics
    /// If `delta` is not above 0.
    huber_loss(prediction, target, delta) -> S where Shape = huber(&prediction.sub(target).abs(), delta);
    /// The mean of `-(target log(p) + (1 - target) log(1 - p))`, with no logarithm below -100, as in PyTorch.
    ///
    /// A probability outside `[0, 1]` gives NaN. Prefer [`binary_cross_entropy_with_logits`], which never saturates.
    binary_cross_entropy(probabilities, target) -> S where Shape =
        weigh(target, &floored_log(probabilities), &floored_log(&probabilities.rsub(1.0))).neg();
    /// [`binary_cross_entropy`] of `sigmoid(logits)`, accurate for logits of any size, infinite ones too.
    binary_cross_entropy_with_logits(logits, target) -> S where Shape = weigh(target, &softplus(&logits.neg()), &softplus(logits));
    /// The Kullback-Leibler divergence `sum(target (log(target) - log_probabilities))` along the last axis, as a mean
    /// over the others. A target of 0 adds nothing. For a matrix, PyTorch's `kl_div(reduction="batchmean")`.
    kl_div_loss(log_probabilities, target) -> Without<S, -1> where At<-1> = divergence(log_probabilities, target);
}

/// [`binary_cross_entropy_with_logits`] in which a target of 1 counts `positive_weights` times, which broadcast to the
/// logits. PyTorch's `pos_weight`.
#[track_caller]
pub fn weighted_binary_cross_entropy_with_logits<S, R, W, T: Float>(
    logits: &Tensor<S, T>,
    target: &Tensor<R, T>,
    positive_weights: &Tensor<W, T>,
) -> Tensor<(), T>
where
    S: Shape + Targets<R>,
    W: Shape + ExpandsTo<S>,
{
    const LOSS: &str = "weighted_binary_cross_entropy_with_logits";
    let fits = positive_weights.raw.expands_to(LOSS, logits.node().shape());
    let Some([logits, target]) =
        misfit::report(fits.and_then(|()| equal_shapes(LOSS, &logits.raw, &target.raw)))
    else {
        return Tensor::stand_in();
    };
    let if_one = weighted(&positive_weights.node().widened(), &softplus(&logits.neg()));
    Tensor::wrap(mean(&weigh(&target, &if_one, &softplus(&logits))).cast(T::DTYPE))
}

fn softplus(x: &Node) -> Node {
    x.composite(Composite::Softplus)
}

/// Both, in the type that they are computed in.
#[track_caller]
fn equal_shapes(loss: &'static str, prediction: &Raw, target: &Raw) -> Result<[Node; 2]> {
    if prediction.node.shape() != target.node.shape() {
        return prediction.misfit(loss, target, "a loss never broadcasts, so they must be equal");
    }
    Ok([prediction.node.widened(), target.node.widened()])
}

pub(super) fn mean(losses: &Node) -> Node {
    losses.mean(&losses.all_axes()).reshape(&[]).into_mean(None)
}

#[track_caller]
fn huber(distance: &Node, delta: f64) -> Node {
    if delta <= 0.0 || delta.is_nan() {
        misfit::report::<()>(raw::fail("huber_loss", format_args!("delta must be above 0, but is {delta}")));
    }
    let near = distance.min(distance.number(delta));
    near.mul(distance.sub(near.mul(0.5)))
}

/// A term with the weight 0 adds nothing even if it is infinite, where the product would be NaN.
pub(super) fn weighted(weight: &Node, term: &Node) -> Node {
    let is_void = weight.eq(0.0).min(term.abs().eq(f64::INFINITY));
    weight.mul(term.except_where(&is_void, 0.0))
}

pub(super) fn weigh(target: &Node, if_one: &Node, if_zero: &Node) -> Node {
    weighted(target, if_one).add(weighted(&target.rsub(1.0), if_zero))
}

/// Near 0 its slope stays finite, but still leads away from there.
fn floored_log(p: &Node) -> Node {
    const TINY: f64 = 1e-12;
    let is_tiny = p.lt(TINY);
    let fixed = p.then(Op::Detach);
    let near_zero = fixed.log().max(-100.0).add(p.sub(&fixed).mul(TINY.recip()));
    is_tiny.select(&near_zero, &p.except_where(&is_tiny, 1.0).log())
}

fn divergence(log_probabilities: &Node, target: &Node) -> Node {
    let is_zero = target.eq(0.0);
    let terms = target
        .mul(target.except_where(&is_zero, 1.0).log().sub(log_probabilities.except_where(&is_zero, 0.0)));
    let last = &terms.all_axes()[terms.rank().saturating_sub(1)..];
    terms.sum(last).squeeze(last)
}
