//! Connectionist temporal classification (Graves et al., 2006): the forward algorithm, as a loop over the frames.
//!
//! An alignment is at a label, or at the blank before it. The two kinds of state are kept apart, so both are reached by one
//! `logaddexp`, where the usual form takes a sum of three. The gradient is the loop's own.

use std::sync::Arc;

use super::{Node, StepGraph};
use crate::ir::{Composite, DType, Op, Requirement, Site};

const INPUT_LENGTHS: Requirement =
    Requirement::ValidInput("ctc_loss: an input length is negative, or more than the frames that there are");
const TARGET_LENGTHS: Requirement =
    Requirement::ValidInput("ctc_loss: a target length is negative, or more than the labels that there are");
const LABELS: Requirement = Requirement::ValidInput(
    "ctc_loss: a label of the targets is negative, or not below the number of classes",
);
const BLANKS: Requirement = Requirement::ValidInput(
    "ctc_loss: a label of the targets is the blank; give the blank a class of its own",
);

impl Node {
    /// `-log p(target)` for each sequence of these log-probabilities `[batch, frames, classes]`. The targets are
    /// `[batch, labels]`, and both lengths `[batch, 1]`, as is the result.
    pub fn ctc(
        &self,
        targets: &Self,
        [input_lengths, target_lengths]: [&Self; 2],
        blank: usize,
        site: Site,
    ) -> Self {
        let &[batch, frames, classes] = self.shape() else { unreachable!("the batch is one axis") };
        let input_lengths = checked_lengths(input_lengths, frames, INPUT_LENGTHS, site);
        let target_lengths = checked_lengths(target_lengths, targets.shape()[1], TARGET_LENGTHS, site);
        // The last blank gets a label too, which no alignment ends at. So the two kinds of state have one shape.
        let labels = checked_labels(targets, &target_lengths, classes, blank, site);
        let labels = labels.pad(1, 0, 1, &Self::constant(blank as f64, &[], DType::U32));
        let states = labels.shape()[1];

        let of_labels =
            self.gather(2, &labels.unsqueeze(1).expand(&[batch, frames, states]), site).transpose(0, 1);
        let of_blank = of_labels.fixed_narrow(2, states - 1, 1);
        let numbers = Self::iota(&[frames], DType::U32);
        // A step compares its number with these in registers, which is quicker than to load masks.
        let ends = input_lengths.expand(labels.shape());
        // Between two equal labels there must be a blank.
        let ends_of_skipping = ends.only_where(&labels.ne(labels.delayed(1)), 0.0);

        let impossible = Self::constant(f64::NEG_INFINITY, &[], self.dtype());
        let at_earlier_label =
            |at_label: &Self| at_label.fixed_narrow(1, 0, states - 1).pad(1, 1, 0, &impossible);
        let nowhere = impossible.expand(labels.shape());
        let first = [nowhere.except_where(&labels.positions(1).eq(0.0), 0.0), nowhere];
        let step = StepGraph::of(frames, &first, &[of_blank, of_labels, numbers], |carries, frame| {
            let ([at_blank, at_label], [of_blank, of_labels, number]) = (carries, frame) else {
                unreachable!("these are what the loop is given")
            };
            let (is_given, may_skip_blank) = (number.lt(&ends), number.lt(&ends_of_skipping));
            let to_blank = either(at_blank, &at_earlier_label(at_label));
            let to_label = either(at_label, &may_skip_blank.select(&to_blank, at_blank));
            let next_blank = is_given.select(&to_blank.add(of_blank), at_blank);
            (vec![next_blank, is_given.select(&to_label.add(of_labels), at_label)], Vec::new())
        });
        let (last, _) = step.repeated(Some(site));
        either(&last[0], &at_earlier_label(&last[1])).gather(1, &target_lengths, site).neg()
    }
}

/// `logaddexp`, with a gradient that reads only the two operands. The loop then keeps no masks and no powers.
fn either(a: &Node, b: &Node) -> Node {
    let gradients = |operands: &[&Node], _: &Node, dy: &Node| {
        let (a, b) = (operands[0], operands[1]);
        // The difference of two equal infinities would be NaN.
        let gap = a.sub(b).except_where(&a.max(b).eq(f64::NEG_INFINITY), 0.0);
        let of_a = dy.mul(gap.composite(Composite::Sigmoid));
        vec![of_a.clone(), dy.sub(of_a)]
    };
    a.then(Op::Detach)
        .logaddexp(&b.then(Op::Detach))
        .with_gradient(&[a.clone(), b.clone()], Arc::new(gradients))
}

/// As u32. Evaluating them is an error unless all are from 0 to `most`.
fn checked_lengths(lengths: &Node, most: usize, requirement: Requirement, site: Site) -> Node {
    let lengths = lengths.cast(DType::I64);
    lengths.failing_if(&lengths.lt(0.0).max(lengths.gt(most as f64)), requirement, site).cast(DType::U32)
}

/// As u32, with the blank in place of whatever the targets are padded with.
fn checked_labels(targets: &Node, lengths: &Node, classes: usize, blank: usize, site: Site) -> Node {
    let is_label = targets.positions(1).lt(lengths);
    let labels = targets.cast(DType::I64).only_where(&is_label, blank as f64);
    let is_unknown = labels.lt(0.0).max(labels.lt(classes as f64).not());
    let labels = labels.failing_if(&is_unknown, LABELS, site);
    labels.failing_if(&labels.eq(blank as f64).min(is_label), BLANKS, site).cast(DType::U32)
}
