//! Losses that compare a prediction with a target of its own shape, which is never broadcast.

use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Composite, Op};
use crate::shape::{At, ExpandsTo, Shape, Targets, Without, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{Float, Tensor};

/// The mean of `(prediction - target)^2`.
#[track_caller]
pub fn mse_loss<S: Shape + Targets<R>, R: Shape, T: Float>(
    prediction: &Tensor<S, T>,
    target: &Tensor<R, T>,
) -> Tensor<(), T> {
    const { check::require([check::same_shape(S::AXES, R::AXES)]) };
    Tensor::checked(Loss::Squared.mean(&prediction.raw, &target.raw))
}

/// The mean of `|prediction - target|`.
#[track_caller]
pub fn l1_loss<S: Shape + Targets<R>, R: Shape, T: Float>(
    prediction: &Tensor<S, T>,
    target: &Tensor<R, T>,
) -> Tensor<(), T> {
    const { check::require([check::same_shape(S::AXES, R::AXES)]) };
    Tensor::checked(Loss::Absolute.mean(&prediction.raw, &target.raw))
}

/// The mean of half the squared error up to `delta`, and of a straight line from there on.
///
/// # Panics
/// If `delta` is not above 0.
#[track_caller]
pub fn huber_loss<S: Shape + Targets<R>, R: Shape, T: Float>(
    prediction: &Tensor<S, T>,
    target: &Tensor<R, T>,
    delta: f64,
) -> Tensor<(), T> {
    const { check::require([check::same_shape(S::AXES, R::AXES)]) };
    Tensor::checked(Loss::Huber { delta }.mean(&prediction.raw, &target.raw))
}

/// The mean of `-(target log(p) + (1 - target) log(1 - p))`, with no logarithm below -100, as in PyTorch.
///
/// A probability outside `[0, 1]` gives NaN. Prefer [`binary_cross_entropy_with_logits`], which never saturates.
#[track_caller]
pub fn binary_cross_entropy<S: Shape + Targets<R>, R: Shape, T: Float>(
    probabilities: &Tensor<S, T>,
    target: &Tensor<R, T>,
) -> Tensor<(), T> {
    const { check::require([check::same_shape(S::AXES, R::AXES)]) };
    Tensor::checked(Loss::Binary.mean(&probabilities.raw, &target.raw))
}

/// [`binary_cross_entropy`] of `sigmoid(logits)`, accurate for logits of any size, infinite ones too.
#[track_caller]
pub fn binary_cross_entropy_with_logits<S: Shape + Targets<R>, R: Shape, T: Float>(
    logits: &Tensor<S, T>,
    target: &Tensor<R, T>,
) -> Tensor<(), T> {
    const { check::require([check::same_shape(S::AXES, R::AXES)]) };
    Tensor::checked(Loss::BinaryWithLogits.mean(&logits.raw, &target.raw))
}

/// The Kullback-Leibler divergence `sum(target (log(target) - log_probabilities))` along the last axis, as a mean
/// over the others. A target of 0 adds nothing. For a matrix, PyTorch's `kl_div(reduction="batchmean")`.
#[track_caller]
pub fn kl_div_loss<S: Shape + Targets<R>, R: Shape, T: Float>(
    log_probabilities: &Tensor<S, T>,
    target: &Tensor<R, T>,
) -> Tensor<(), T> {
    const { check::require([check::same_shape(S::AXES, R::AXES)]) };
    Tensor::checked(Loss::Divergence.mean(&log_probabilities.raw, &target.raw))
}

pub(super) mod each {
    use super::*;

    macro_rules! unreduced {
        ($($name:ident($x:ident $(, $setting:ident)?) -> $out:ty where $bound:path = $loss:expr;)*) => {$(
            #[doc = concat!("What [`", stringify!($name), "`](crate::nn::", stringify!($name), ") is the mean of.")]
            #[track_caller]
            pub fn $name<S: $bound + Targets<R>, R: Shape, T: Float>($x: &Tensor<S, T>, target: &Tensor<R, T> $(, $setting: f64)?) -> Tensor<$out, T> {
                const { check::require([check::same_shape(S::AXES, R::AXES)]) };
                Tensor::checked($loss.each(&$x.raw, &target.raw).map(|losses| losses.cast(T::DTYPE)))
            }
        )*};
    }
    unreduced! {
        mse_loss(prediction) -> S where Shape = Loss::Squared;
        l1_loss(prediction) -> S where Shape = Loss::Absolute;
        huber_loss(prediction, delta) -> S where Shape = Loss::Huber { delta };
        binary_cross_entropy(probabilities) -> S where Shape = Loss::Binary;
        binary_cross_entropy_with_logits(logits) -> S where Shape = Loss::BinaryWithLogits;
        kl_div_loss(log_probabilities) -> Without<S, -1> where At<-1> = Loss::Divergence;
    }
}

#[derive(Clone, Copy)]
enum Loss {
    Squared,
    Absolute,
    Huber { delta: f64 },
    Binary,
    BinaryWithLogits,
    Divergence,
}

impl Loss {
    #[track_caller]
    fn mean(self, prediction: &Raw, target: &Raw) -> Result<Node> {
        Ok(mean(&self.each(prediction, target)?).cast(prediction.node.dtype()))
    }

    /// In the type that they are computed in.
    #[track_caller]
    fn each(self, prediction: &Raw, target: &Raw) -> Result<Node> {
        let [x, y] = &equal_shapes(self.name(), prediction, target)?;
        Ok(match self {
            Self::Squared => x.sub(y).square(),
            Self::Absolute => x.sub(y).abs(),
            Self::Huber { delta } => huber(&x.sub(y).abs(), delta)?,
            Self::Binary => weigh(y, &floored_log(x), &floored_log(&x.rsub(1.0))).neg(),
            Self::BinaryWithLogits => weigh(y, &softplus(&x.neg()), &softplus(x)),
            Self::Divergence => divergence(x, y),
        })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Squared => "mse_loss",
            Self::Absolute => "l1_loss",
            Self::Huber { .. } => "huber_loss",
            Self::Binary => "binary_cross_entropy",
            Self::BinaryWithLogits => "binary_cross_entropy_with_logits",
            Self::Divergence => "kl_div_loss",
        }
    }
}

/// [`binary_cross_entropy_with_logits`] in which a target of 1 counts `positive_weights` times, which broadcast to the
/// logits. PyTorch's `pos_weight`.
#[track_caller]
pub fn weighted_binary_cross_entropy_with_logits<S, R: Shape, W, T: Float>(
    logits: &Tensor<S, T>,
    target: &Tensor<R, T>,
    positive_weights: &Tensor<W, T>,
) -> Tensor<(), T>
where
    S: Shape + Targets<R>,
    W: Shape + ExpandsTo<S>,
{
    const { check::require([check::same_shape(S::AXES, R::AXES), check::expands(W::AXES, S::AXES)]) };
    const LOSS: &str = "weighted_binary_cross_entropy_with_logits";
    let fits = positive_weights.raw.expands_to(LOSS, logits.node().shape());
    let Some([logits, target]) =
        shape_error::report(fits.and_then(|()| equal_shapes(LOSS, &logits.raw, &target.raw)))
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
        return prediction.mismatch(loss, target, "a loss never broadcasts, so they must be equal");
    }
    Ok([prediction.node.widened(), target.node.widened()])
}

pub(super) fn mean(losses: &Node) -> Node {
    losses.mean(&losses.all_axes()).reshape(&[]).into_mean(None)
}

#[track_caller]
fn huber(distance: &Node, delta: f64) -> Result<Node> {
    if delta <= 0.0 || delta.is_nan() {
        return raw::fail("huber_loss", format_args!("delta must be above 0, but is {delta}"));
    }
    let near = distance.min(distance.number(delta));
    Ok(near.mul(distance.sub(near.mul(0.5))))
}

/// A term with the weight 0 adds nothing even if it is infinite, where the product would be NaN.
pub(crate) fn weighted(weight: &Node, term: &Node) -> Node {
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
