//! Losses. Each is a mean over the batch. A target has the prediction's own shape, and is never broadcast.

use std::panic::Location;
use std::sync::Arc;

use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Composite, DType, Op, Reduction, Scalar};
use crate::shape::{At, DimAt, Indexes, Labels, Shape, Targets};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Raw};
use crate::{Float, Tensor};

macro_rules! elementwise_losses {
    ($($(#[$doc:meta])* $name:ident($x:ident, $y:ident $(, $setting:ident)?) = $each:expr;)*) => {$(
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
    )*};
}

elementwise_losses! {
    /// The mean of `(prediction - target)^2`.
    mse_loss(prediction, target) = prediction.sub(target).square();
    /// The mean of `|prediction - target|`.
    l1_loss(prediction, target) = prediction.sub(target).abs();
    /// The mean of half the squared error up to `delta`, and of a straight line from there on.
    ///
    /// # Panics
    /// If `delta` is not above 0.
    huber_loss(prediction, target, delta) = huber(&prediction.sub(target).abs(), delta);
    /// The mean of `-(target log(p) + (1 - target) log(1 - p))`, with no logarithm below -100, as in PyTorch.
    ///
    /// A probability outside `[0, 1]` gives NaN. Prefer [`binary_cross_entropy_with_logits`], which never saturates.
    binary_cross_entropy(probabilities, target) =
        weigh(target, &floored_log(probabilities), &floored_log(&probabilities.rsub(1.0))).neg();
    /// [`binary_cross_entropy`] of `sigmoid(logits)`, accurate for logits of any size, infinite ones too.
    binary_cross_entropy_with_logits(logits, target) =
        weigh(target, &logits.neg().composite(Composite::Softplus), &logits.composite(Composite::Softplus));
    /// The Kullback-Leibler divergence `sum(target (log(target) - log_probabilities))` along the last axis, as a mean
    /// over the others. A target of 0 adds nothing. For a matrix, PyTorch's `kl_div(reduction="batchmean")`.
    kl_div_loss(log_probabilities, target) = divergence(log_probabilities, target);
}

/// Both, in the type that they are computed in.
#[track_caller]
fn equal_shapes(loss: &'static str, prediction: &Raw, target: &Raw) -> Result<[Node; 2]> {
    if prediction.node.shape() != target.node.shape() {
        return prediction.misfit(loss, target, "a loss never broadcasts, so they must be equal");
    }
    Ok([prediction.node.widened(), target.node.widened()])
}

fn mean(losses: &Node) -> Node {
    losses.mean(&losses.all_axes()).reshape(&[])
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
fn weigh(target: &Node, if_one: &Node, if_zero: &Node) -> Node {
    let weighted = |weight: &Node, term: &Node| {
        let is_void = weight.eq(0.0).min(term.abs().eq(f64::INFINITY));
        weight.mul(term.except_where(&is_void, 0.0))
    };
    weighted(target, if_one).add(weighted(&target.rsub(1.0), if_zero))
}

/// The cross-entropy of each row with the target that is equal for all classes.
fn uniform_cross_entropy(logits: &Node, last: usize) -> Node {
    // `log_softmax` is NaN beside a logit of infinity. The largest finite number has the same probabilities, so the
    // gradient passes through unchanged, and only the value needs to be made infinite again.
    let largest = if logits.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() };
    let fixed = logits.then(Op::Detach);
    let finite =
        fixed.min(largest).with_gradient(std::slice::from_ref(logits), Arc::new(|_, _, dy| vec![dy.clone()]));
    let log_probabilities = finite.composite(Composite::LogSoftmax { axis: last });
    let has_certain_class = fixed.reduce(Reduction::Max, &[last]).eq(f64::INFINITY);
    let is_impossible = has_certain_class.min(fixed.lt(f64::INFINITY));
    let excess = is_impossible.select(&fixed.number(f64::INFINITY), &fixed.number(0.0));
    excess.sub(log_probabilities).mean(&[last]).squeeze(&[last])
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
    terms.sum(&terms.all_axes()[terms.rank().saturating_sub(1)..])
}

/// The mean of `-log(softmax(logits)[label])`, for logits `[.., classes]` and labels `[..]`.
///
/// It neither overflows nor takes the logarithm of 0, and at an infinite logit it is the limit. A label
/// out of range is an error at evaluation.
/// [`CrossEntropy`] has label smoothing and an ignored label.
#[track_caller]
pub fn cross_entropy<S, L, T: Float>(
    logits: &Tensor<S, T>,
    labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
) -> Tensor<(), T>
where
    S: At<-1, Without: Labels<L>>,
{
    Tensor::checked(CrossEntropy::new().of(&logits.raw, &labels.raw))
}

/// The mean of `-log_probabilities[label]`, for `[.., classes]` and labels `[..]`.
#[track_caller]
pub fn nll_loss<S, L, T: Float>(
    log_probabilities: &Tensor<S, T>,
    labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
) -> Tensor<(), T>
where
    S: At<-1, Without: Labels<L>>,
{
    let rows = &log_probabilities.raw;
    let labels = &labels.raw;
    let Some(last) = misfit::report(class_axis("nll_loss", rows, labels)) else { return Tensor::stand_in() };
    Tensor::wrap(mean(&rows.node.gather(last, &labels.node.unsqueeze(last), Location::caller())).neg())
}

#[track_caller]
fn class_axis(loss: &'static str, rows: &Raw, labels: &Raw) -> Result<usize> {
    let last = rows.axis(loss, -1)?;
    if rows.node.shape()[..last] != *labels.node.shape() {
        return rows.misfit(loss, labels, "there must be one label for each row of logits");
    }
    Ok(last)
}

/// [`cross_entropy`] with options.
///
/// ```
/// # use shapewise::prelude::*;
/// let (logits, labels) = (Tensor::<shape![2, 4]>::zeros(), Tensor::new([3i64, -100]));
/// let loss = CrossEntropy::new().label_smoothing(0.1).ignore_index(-100).loss(&logits, &labels);
/// assert!((loss.item()? - 4f32.ln()).abs() < 1e-6);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct CrossEntropy {
    smoothing: f64,
    ignored: Option<i64>,
}

impl CrossEntropy {
    /// With no smoothing, and every label counted.
    pub fn new() -> Self {
        Self::default()
    }

    /// Spreads this share of each target evenly over all classes.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn label_smoothing(self, smoothing: f64) -> Self {
        misfit::report(raw::require_share("CrossEntropy", "the smoothing", smoothing));
        Self { smoothing, ..self }
    }

    /// Leaves the rows with this label out of the mean. With none left, the loss is NaN and its gradient 0.
    #[must_use]
    pub fn ignore_index(self, label: i64) -> Self {
        Self { ignored: Some(label), ..self }
    }

    /// The loss, for logits `[.., classes]` and labels `[..]`.
    #[track_caller]
    pub fn loss<S, L, T: Float>(
        &self,
        logits: &Tensor<S, T>,
        labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
    ) -> Tensor<(), T>
    where
        S: At<-1, Without: Labels<L>>,
    {
        Tensor::checked(self.of(&logits.raw, &labels.raw))
    }

    #[track_caller]
    fn of(&self, logits: &Raw, labels: &Raw) -> Result<Node> {
        let last = class_axis("cross_entropy", logits, labels)?;
        let mut logits = logits.node.clone();
        let mut labels = labels.node.clone();
        let counts = self.ignored.map(|label| {
            labels.cast(DType::I64).ne(Node::scalar(Scalar::Int(label.into()), &[], DType::I64))
        });
        if let Some(counts) = &counts {
            labels = labels.only_where(counts, 0.0);
            // An ignored row may be masked whole, and its gradient would then be NaN times 0.
            logits = logits.only_where(&counts.unsqueeze(last), 0.0);
        }
        let mut losses =
            logits.cross_entropy(&labels.checked_below(logits.shape()[last], Location::caller()));
        if self.smoothing > 0.0 {
            let uniform = uniform_cross_entropy(&logits.widened(), last);
            losses = weigh(&losses.number(self.smoothing), &uniform, &losses);
        }
        Ok(match counts {
            Some(counts) => {
                let count = counts.cast(losses.dtype()).total();
                super::counts::note(&count);
                losses.only_where(&counts, 0.0).total().div(count)
            }
            None => mean(&losses),
        }
        .cast(logits.dtype()))
    }
}
