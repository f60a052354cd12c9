//! Losses that compare logits `[.., classes]` with labels `[..]`.

use std::panic::Location;
use std::sync::Arc;

use super::loss::{mean, weigh, weighted};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Composite, DType, Op, Reduction, Scalar};
use crate::shape::{At, ClassWeights, DimAt, Indexes, Labels, Shape, Targets, Without, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{Float, Tensor, shape};

/// The mean of `-log(softmax(logits)[label])`, for logits `[.., classes]` and labels `[..]`.
///
/// It neither overflows nor takes the logarithm of 0, and at an infinite logit it is the limit. A label
/// out of range is an error at evaluation.
/// [`CrossEntropy`] has label smoothing and an ignored label.
#[track_caller]
pub fn cross_entropy<S, L: Shape, T: Float>(
    logits: &Tensor<S, T>,
    labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
) -> Tensor<(), T>
where
    S: At<-1, Without: Labels<L>>,
{
    const { check::require([check::same_shape(S::Without::AXES, L::AXES)]) };
    Tensor::checked(CrossEntropy::new().mean(&logits.raw, &labels.raw, None))
}

/// [`cross_entropy`] for targets that give each class a probability, as from [`mixup`](Tensor::mixup) or a teacher. They have the
/// shape of the logits, and a gradient too.
#[track_caller]
pub fn soft_cross_entropy<S: At<-1> + Targets<R>, R: Shape, T: Float>(
    logits: &Tensor<S, T>,
    targets: &Tensor<R, T>,
) -> Tensor<(), T> {
    const { check::require([check::same_shape(S::AXES, R::AXES)]) };
    Tensor::checked(CrossEntropy::new().soft_mean(&logits.raw, &targets.raw))
}

/// The mean of `-log_probabilities[label]`, for `[.., classes]` and labels `[..]`.
#[track_caller]
pub fn nll_loss<S, L: Shape, T: Float>(
    log_probabilities: &Tensor<S, T>,
    labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
) -> Tensor<(), T>
where
    S: At<-1, Without: Labels<L>>,
{
    const { check::require([check::same_shape(S::Without::AXES, L::AXES)]) };
    Tensor::checked(chosen(&log_probabilities.raw, &labels.raw).map(|chosen| mean(&chosen).neg()))
}

#[track_caller]
fn chosen(rows: &Raw, labels: &Raw) -> Result<Node> {
    let last = class_axis("nll_loss", rows, labels)?;
    Ok(rows.node.gather(last, &labels.node.unsqueeze(last), Location::caller()).squeeze(&[last]))
}

pub(super) mod each {
    use super::*;

    /// What [`cross_entropy`](crate::nn::cross_entropy) is the mean of. [`CrossEntropy::unreduced`] has options.
    #[track_caller]
    pub fn cross_entropy<S, L: Shape, T: Float>(
        logits: &Tensor<S, T>,
        labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
    ) -> Tensor<Without<S, -1>, T>
    where
        S: At<-1, Without: Labels<L>>,
    {
        CrossEntropy::new().unreduced(logits, labels)
    }

    /// What [`nll_loss`](crate::nn::nll_loss) is the mean of.
    #[track_caller]
    pub fn nll_loss<S, L: Shape, T: Float>(
        log_probabilities: &Tensor<S, T>,
        labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
    ) -> Tensor<Without<S, -1>, T>
    where
        S: At<-1, Without: Labels<L>>,
    {
        const { check::require([check::same_shape(S::Without::AXES, L::AXES)]) };
        Tensor::checked(chosen(&log_probabilities.raw, &labels.raw).map(|chosen| chosen.neg()))
    }
}

#[track_caller]
fn class_axis(loss: &'static str, rows: &Raw, labels: &Raw) -> Result<usize> {
    let last = rows.axis(loss, -1)?;
    if rows.node.shape()[..last] != *labels.node.shape() {
        return rows.mismatch(loss, labels, "there must be one label for each row of logits");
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
        shape_error::report(raw::require_share("CrossEntropy", "the smoothing", smoothing));
        Self { smoothing, ..self }
    }

    /// Leaves the rows with this label out of the mean. With none left, the loss is NaN and its gradient 0.
    #[must_use]
    pub fn ignore_index(self, label: i64) -> Self {
        Self { ignored: Some(label), ..self }
    }

    /// The loss, for logits `[.., classes]` and labels `[..]`.
    #[track_caller]
    pub fn loss<S, L: Shape, T: Float>(
        &self,
        logits: &Tensor<S, T>,
        labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
    ) -> Tensor<(), T>
    where
        S: At<-1, Without: Labels<L>>,
    {
        const { check::require([check::same_shape(S::Without::AXES, L::AXES)]) };
        Tensor::checked(self.mean(&logits.raw, &labels.raw, None))
    }

    /// [`loss`](Self::loss) with a weight for each class. It is divided by the sum of the labels' weights, as in PyTorch.
    #[track_caller]
    pub fn weighted_loss<S, L: Shape, W: Shape, T: Float>(
        &self,
        logits: &Tensor<S, T>,
        labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
        class_weights: &Tensor<W, T>,
    ) -> Tensor<(), T>
    where
        S: At<-1, Without: Labels<L>>,
        shape![S::Dim]: ClassWeights<W>,
    {
        const {
            check::require([
                check::same_shape(S::Without::AXES, L::AXES),
                check::same_shape(<shape![S::Dim]>::AXES, W::AXES),
            ])
        };
        Tensor::checked(self.mean(&logits.raw, &labels.raw, Some(&class_weights.raw)))
    }

    /// [`soft_cross_entropy`] with this label smoothing. There are no labels, so none is ignored.
    #[track_caller]
    pub fn soft_loss<S: At<-1> + Targets<R>, R: Shape, T: Float>(
        &self,
        logits: &Tensor<S, T>,
        targets: &Tensor<R, T>,
    ) -> Tensor<(), T> {
        const { check::require([check::same_shape(S::AXES, R::AXES)]) };
        Tensor::checked(self.soft_mean(&logits.raw, &targets.raw))
    }

    /// The loss of each row, which is 0 for an ignored one.
    #[track_caller]
    pub fn unreduced<S, L: Shape, T: Float>(
        &self,
        logits: &Tensor<S, T>,
        labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
    ) -> Tensor<Without<S, -1>, T>
    where
        S: At<-1, Without: Labels<L>>,
    {
        const { check::require([check::same_shape(S::Without::AXES, L::AXES)]) };
        Tensor::checked(self.rows(&logits.raw, &labels.raw, None).map(|rows| rows.losses.cast(T::DTYPE)))
    }

    /// [`unreduced`](Self::unreduced) with a weight for each class.
    #[track_caller]
    pub fn weighted_unreduced<S, L: Shape, W: Shape, T: Float>(
        &self,
        logits: &Tensor<S, T>,
        labels: &Tensor<L, impl Indexes<DimAt<S, -1>>>,
        class_weights: &Tensor<W, T>,
    ) -> Tensor<Without<S, -1>, T>
    where
        S: At<-1, Without: Labels<L>>,
        shape![S::Dim]: ClassWeights<W>,
    {
        const {
            check::require([
                check::same_shape(S::Without::AXES, L::AXES),
                check::same_shape(<shape![S::Dim]>::AXES, W::AXES),
            ])
        };
        Tensor::checked(
            self.rows(&logits.raw, &labels.raw, Some(&class_weights.raw))
                .map(|rows| rows.losses.cast(T::DTYPE)),
        )
    }

    #[track_caller]
    fn mean(&self, logits: &Raw, labels: &Raw, class_weights: Option<&Raw>) -> Result<Node> {
        let Rows { losses, counts, weights } = self.rows(logits, labels, class_weights)?;
        let count = counts.map(|counts| counts.cast(losses.dtype()).total());
        let loss = match weights.map(|weights| weights.total()).or(count) {
            Some(divisor) => losses.total().div(&divisor).into_mean(Some(divisor)),
            None => mean(&losses),
        };
        Ok(loss.cast(logits.node.dtype()))
    }

    #[track_caller]
    fn soft_mean(&self, logits: &Raw, targets: &Raw) -> Result<Node> {
        const LOSS: &str = "soft_cross_entropy";
        let last = logits.axis(LOSS, -1)?;
        if logits.node.shape() != targets.node.shape() {
            return logits.mismatch(LOSS, targets, "there must be one target for each logit");
        }
        let mut targets = targets.node.widened();
        if self.smoothing > 0.0 {
            let even = targets.number(self.smoothing / logits.node.shape()[last] as f64);
            targets = targets.mul(targets.number(1.0 - self.smoothing)).add(even);
        }
        let losses = weighted(&targets, &losses_by_class(&logits.node.widened(), last)).sum(&[last]);
        Ok(mean(&losses.squeeze(&[last])).cast(logits.node.dtype()))
    }

    #[track_caller]
    fn rows(&self, logits: &Raw, labels: &Raw, class_weights: Option<&Raw>) -> Result<Rows> {
        let last = class_axis("cross_entropy", logits, labels)?;
        if let Some(weights) =
            class_weights.filter(|weights| *weights.node.shape() != logits.node.shape()[last..])
        {
            return logits.mismatch("cross_entropy", weights, "there must be one weight for each class");
        }
        let class_weights = class_weights.map(|weights| weights.node.widened());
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
        let site = Location::caller();
        let mut losses = logits.cross_entropy(&labels.checked_below(logits.shape()[last], site));
        let weights = class_weights.as_ref().map(|weights| weights.gather_rows(&labels, site));
        losses = weights.iter().fold(losses, |losses, weights| weighted(weights, &losses));
        if self.smoothing > 0.0 {
            let by_class = losses_by_class(&logits.widened(), last);
            let by_class = class_weights.iter().fold(by_class, |losses, weights| weighted(weights, &losses));
            losses = weigh(&losses.number(self.smoothing), &by_class.mean(&[last]).squeeze(&[last]), &losses);
        }
        let counted = |x: Node| counts.iter().fold(x, |x, counts| x.only_where(counts, 0.0));
        Ok(Rows { losses: counted(losses), weights: weights.map(counted), counts })
    }
}

/// One element for each row of logits.
struct Rows {
    losses: Node,
    /// Whether it is not ignored, if a label is.
    counts: Option<Node>,
    /// That of its class, if classes have any.
    weights: Option<Node>,
}

/// The loss of each row, were each class its label.
fn losses_by_class(logits: &Node, last: usize) -> Node {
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
    excess.sub(log_probabilities)
}
