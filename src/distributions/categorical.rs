//! The categorical distribution.

use std::panic::Location;

use super::repeated;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Composite, Reduction};
use crate::nn::weighted;
use crate::shape::{At, Concat, Dim, DimAt, ExpandsTo, Idx, Indexes, Same, Shape, Size, Without, check};
use crate::tensor::raw::Raw;
use crate::{Float, Rng, Tensor, shape};

/// A choice among the classes along the last axis of `S`, for each of its rows.
#[derive(Clone)]
pub struct Categorical<S, T = f32> {
    logits: Tensor<S, T>,
}

crate::opaque::debug_as_name!([S, T] Categorical<S, T>);

impl<S: At<-1>, T: Float> Categorical<S, T> {
    /// With the probabilities `softmax(logits)`. A logit of `-inf` rules its class out.
    ///
    /// # Panics
    /// If there is no class.
    #[track_caller]
    pub fn from_logits(logits: &Tensor<S, T>) -> Self {
        const { check::require([check::not_empty("Categorical", S::Dim::SIZE)]) };
        Self { logits: Tensor::checked(with_classes(&logits.raw)) }
    }

    /// With probabilities in proportion to these, which need not add up to 1. A negative one gives NaN.
    ///
    /// # Panics
    /// If there is no class.
    #[track_caller]
    pub fn from_probs(probs: &Tensor<S, T>) -> Self {
        // The infinite slope of the logarithm at 0 would make the gradient NaN.
        let is_zero = probs.node().eq(0.0);
        let logits = probs.node().except_where(&is_zero, 1.0).log().except_where(&is_zero, f64::NEG_INFINITY);
        Self::from_logits(&Tensor::wrap(logits))
    }

    /// One class for each row. It has no gradient.
    #[track_caller]
    pub fn sample(&self, rng: &mut Rng) -> Tensor<Without<S, -1>, Idx<DimAt<S, -1>>> {
        self.logits.categorical::<-1>(rng)
    }

    /// `count` such samples, along a new first axis.
    #[track_caller]
    pub fn sample_n<N: Dim>(
        &self,
        count: Size<N>,
        rng: &mut Rng,
    ) -> Tensor<Concat<shape![N], Without<S, -1>>, Idx<DimAt<S, -1>>> {
        let scores = rng.key().perturbed(&repeated(self.logits.node(), count.get()));
        let last = [scores.rank() - 1];
        Tensor::wrap(scores.position_of(Reduction::Max, &last).squeeze(&last))
    }

    /// The logarithm of the probability of each of `classes`, to whose shape the rows broadcast. A class out of range is an
    /// error at evaluation.
    #[track_caller]
    pub fn log_prob<L: Shape>(&self, classes: &Tensor<L, impl Indexes<DimAt<S, -1>>>) -> Tensor<L, T>
    where
        Without<S, -1>: ExpandsTo<L>,
    {
        const { check::require([check::expands(S::Without::AXES, L::AXES)]) };
        let last = classes.node().rank();
        let shape = [classes.node().shape(), &[self.classes()]].concat();
        let site = Location::caller();
        Tensor::checked(self.logits.raw.expands_to("log_prob", &shape).map(|()| {
            let chosen = self.log_probs().expand(&shape).gather(last, &classes.node().unsqueeze(last), site);
            chosen.squeeze(&[last]).cast(T::DTYPE)
        }))
    }

    /// The probability of each class.
    #[track_caller]
    pub fn probs(&self) -> Tensor<S, T> {
        self.logits.softmax::<-1>()
    }

    /// In nats, for each row.
    #[track_caller]
    pub fn entropy(&self) -> Tensor<Without<S, -1>, T> {
        let log_probs = self.log_probs();
        Tensor::wrap(row_sums(&weighted(&log_probs.exp(), &log_probs)).neg().cast(T::DTYPE))
    }

    /// `KL(self || other)`, for each row. The other's rows broadcast to these.
    #[track_caller]
    pub fn kl_divergence<R>(&self, other: &Categorical<R, T>) -> Tensor<Without<S, -1>, T>
    where
        R: At<-1> + ExpandsTo<S>,
        DimAt<S, -1>: Same<DimAt<R, -1>>,
    {
        const { check::require([check::expands(R::AXES, S::AXES), check::same(S::Dim::SIZE, R::Dim::SIZE)]) };
        let fits = match self.classes() == other.classes() {
            true => other.logits.raw.expands_to("kl_divergence", self.logits.node().shape()),
            false => self.logits.raw.mismatch("kl_divergence", &other.logits.raw, "they have other classes"),
        };
        Tensor::checked(fits.map(|()| kl_divergence(&self.log_probs(), &other.log_probs()).cast(T::DTYPE)))
    }

    fn classes(&self) -> usize {
        self.logits.size::<-1>().get()
    }

    /// In the wide type.
    fn log_probs(&self) -> Node {
        let logits = self.logits.node().widened();
        logits.composite(Composite::LogSoftmax { axis: logits.rank() - 1 })
    }
}

fn with_classes(logits: &Raw) -> Result<Node> {
    const OP: &str = "Categorical";
    logits.require(OP, check::not_empty(OP, Some(logits.size(OP, -1)?)))?;
    Ok(logits.node.clone())
}

fn row_sums(terms: &Node) -> Node {
    let last = [terms.rank() - 1];
    terms.sum(&last).squeeze(&last)
}

fn kl_divergence(log_probs: &Node, other: &Node) -> Node {
    // A class that both rule out would give `inf - inf`.
    let is_ruled_out = log_probs.eq(f64::NEG_INFINITY);
    row_sums(&weighted(&log_probs.exp(), &log_probs.sub(other).except_where(&is_ruled_out, 0.0)))
}
