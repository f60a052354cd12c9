//! The loss of connectionist temporal classification, for sequences whose alignment to their labels is not known.

use std::panic::Location;

use super::loss::mean;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::count;
use crate::shape::{At, Before, CtcSequences, DimAt, Dyn, Indexes, Shape, Without, check};
use crate::tensor::raw::{self, Raw};
use crate::{Float, Tensor};

/// Writes a function of the four tensors of a CTC loss, since all have the same long signature.
macro_rules! of_sequences {
    ($(#[$doc:meta])* fn $name:ident($($self:ident)?) -> $shape:ty = $options:expr, $method:ident) => {
        $(#[$doc])*
        #[track_caller]
        pub fn $name<S, R: At<-1>, I: Shape, L: Shape, T: Float>(
            $(&$self,)?
            log_probabilities: &Tensor<S, T>,
            targets: &Tensor<R, impl Indexes<DimAt<S, -1>>>,
            input_lengths: &Tensor<I, impl Indexes<Dyn>>,
            target_lengths: &Tensor<L, impl Indexes<Dyn>>,
        ) -> Tensor<$shape, T>
        where
            S: At<-1> + At<-2>,
            Before<S, -2>: CtcSequences<Without<R, -1>> + CtcSequences<I> + CtcSequences<L>,
        {
            const {
                check::require([
                    check::same_shape(<Before<S, -2>>::AXES, <Without<R, -1>>::AXES),
                    check::same_shape(<Before<S, -2>>::AXES, I::AXES),
                    check::same_shape(<Before<S, -2>>::AXES, L::AXES),
                ])
            };
            let lengths = [&input_lengths.raw, &target_lengths.raw];
            let losses = $options.$method(&log_probabilities.raw, &targets.raw, lengths);
            Tensor::checked(losses.map(|losses| losses.cast(T::DTYPE)))
        }
    };
}

of_sequences! {
    /// The CTC loss, for log-probabilities `[.., frames, classes]`, padded targets `[.., labels]`, and the lengths `[..]` of both.
    ///
    /// It is the mean of each sequence's `-log p(target)` over its target's length, as in PyTorch. The blank is class 0, and a
    /// target that cannot be aligned has an infinite loss; [`Ctc`] has options for both. What lies past a length is ignored.
    /// A length or a label that is out of range is an error at evaluation, and so is a label that is the blank.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let log_probabilities = Tensor::<shape![1, 2, 2]>::zeros().log_softmax::<-1>();
    /// let loss = ctc_loss(&log_probabilities, &Tensor::new([[1u32]]), &Tensor::new([2u32]), &Tensor::new([1u32]));
    /// // Of the four alignments, all but that of two blanks spell the target.
    /// assert!((loss.item()? + 0.75f32.ln()).abs() < 1e-6);
    /// # Ok::<(), Error>(())
    /// ```
    fn ctc_loss() -> () = Ctc::new(), mean
}

pub(super) mod each {
    use super::*;

    of_sequences! {
        /// `-log p(target)` for each sequence of a [`ctc_loss`](crate::nn::ctc_loss). [`Ctc::unreduced`] has options.
        fn ctc_loss() -> Before<S, -2> = Ctc::new(), each
    }
}

/// [`ctc_loss`] with options.
#[doc(alias = "CTCLoss")]
#[derive(Clone, Debug, Default)]
pub struct Ctc {
    blank: usize,
    zero_infinity: bool,
}

impl Ctc {
    /// With class 0 as the blank, and infinite losses as they are.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes this class the blank.
    #[must_use]
    pub fn blank(self, class: usize) -> Self {
        Self { blank: class, ..self }
    }

    /// Gives a target that cannot be aligned, such as one that is longer than its input, a loss and a gradient of 0.
    /// Otherwise neither is finite, and an optimizer refuses the step.
    #[must_use]
    pub fn zero_infinity(self) -> Self {
        Self { zero_infinity: true, ..self }
    }

    of_sequences! {
        /// The loss, as for [`ctc_loss`].
        ///
        /// # Panics
        /// If the blank is none of the classes.
        fn loss(self) -> () = self, mean
    }

    of_sequences! {
        /// `-log p(target)` for each sequence, which is not divided by the target's length.
        ///
        /// # Panics
        /// If the blank is none of the classes.
        fn unreduced(self) -> Before<S, -2> = self, each
    }

    #[track_caller]
    fn mean(&self, log_probabilities: &Raw, targets: &Raw, lengths: [&Raw; 2]) -> Result<Node> {
        let losses = self.each(log_probabilities, targets, lengths)?;
        Ok(mean(&losses.div(lengths[1].node.cast(losses.dtype()).max(1.0))))
    }

    /// In the type that they are computed in.
    #[track_caller]
    fn each(&self, log_probabilities: &Raw, targets: &Raw, lengths: [&Raw; 2]) -> Result<Node> {
        const OP: &str = "ctc_loss";
        let (leading, sizes) = log_probabilities.node.shape().split_at(log_probabilities.axis(OP, -2)?);
        let (frames, classes, labels) = (sizes[0], sizes[1], targets.size(OP, -1)?);
        if targets.node.shape() != [leading, &[labels]].concat() {
            return log_probabilities.mismatch(
                OP,
                targets,
                "there must be one row of labels for each sequence",
            );
        }
        if let Some(wrong) = lengths.iter().find(|lengths| lengths.node.shape() != leading) {
            return log_probabilities.mismatch(OP, wrong, "there must be one length for each sequence");
        }
        if self.blank >= classes {
            return raw::fail(
                OP,
                format_args!("the blank is {}, but there are {classes} classes", self.blank),
            );
        }
        let batch = count(leading);
        let rows = log_probabilities.node.widened().reshape(&[batch, frames, classes]);
        let lengths = lengths.map(|lengths| lengths.node.reshape(&[batch, 1]));
        let targets = targets.node.reshape(&[batch, labels]);
        let losses = rows.ctc(&targets, lengths.each_ref(), self.blank, Location::caller()).reshape(leading);
        let is_impossible = losses.eq(f64::INFINITY);
        if self.zero_infinity {
            return Ok(losses.except_where(&is_impossible, 0.0));
        }
        // The loop's gradient of an infinite loss is finite, and would train on an alignment that does not exist.
        let one = Node::constant(1.0, &[], losses.dtype());
        Ok(losses.mul(one.except_where(&is_impossible, f64::INFINITY)))
    }
}
