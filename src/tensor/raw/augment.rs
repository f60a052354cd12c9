//! Random crops, flips and mixup.

use std::panic::Location;
use std::sync::Arc;

use super::{Raw, fail, require_share};
use crate::error::Result;
use crate::graph::{Node, sample_beta};
use crate::ir::{DType, Op, Reduction, Scalar, Site, count};
use crate::shape::{Any, Shape, check};
use crate::tensor::Rng;
use crate::tensor::augment::Border;

/// `[starts, len]`: the elements of the vector `source` from each of `starts` on. A CPU copies each run in one go.
fn runs(source: &Node, starts: &Node, len: usize, site: Site) -> Node {
    let windows = source.then(Op::Detach).unfold(0, source.len() - len + 1, len, 1, 1);
    let runs = windows.gather_rows(starts, site);
    if !source.dtype().is_float() {
        return runs;
    }
    // The gradient of the gather itself would have an element for each of every window.
    let rule = move |inputs: &[&Node], _: &Node, dy: &Node| {
        let [source, starts] = [inputs[0], inputs[1]];
        let dtype = if DType::U32.holds(source.len()) { DType::U32 } else { DType::U64 };
        let positions = starts.cast(dtype).unsqueeze(1).add(Node::iota(&[len], dtype));
        let [positions, dy] = [&positions, dy].map(|each| each.reshape(&[dy.len()]));
        vec![source.zeros_like().scatter(0, &positions, &dy, Some(Reduction::Sum), site), starts.zeros_like()]
    };
    runs.with_gradient(&[source.clone(), starts.clone()], Arc::new(rule))
}

impl Raw {
    /// The axes that number the images, and the channels, height and width.
    fn image_axes(&self, op: &'static str) -> Result<(&[usize], [usize; 3])> {
        match self.node.shape().split_last_chunk() {
            Some((leading, &image)) => Ok((leading, image)),
            None => fail(
                op,
                format_args!("needs images `[.., channels, height, width]`, but the shape is {self}"),
            ),
        }
    }

    #[track_caller]
    pub(crate) fn random_crop(
        &self,
        kept: [usize; 2],
        padding: usize,
        border: Border,
        rng: &mut Rng,
    ) -> Result<Node> {
        const OP: &str = "random_crop";
        let (leading, [channels, height, width]) = self.image_axes(OP)?;
        let mut padded = Self::new(self.node.clone(), Any::AXES);
        for (axis, size, kept) in [(-2, height, kept[0]), (-1, width, kept[1])] {
            self.require(OP, check::not_empty(OP, Some(size)))?;
            self.require(OP, check::crop(Some(kept), Some(size), padding))?;
            padded.node = match border {
                Border::Zeros => {
                    let zero = Node::constant(0.0, &[], self.node.dtype());
                    padded.node.pad(self.axis(OP, axis)?, padding, padding, &zero)
                }
                Border::Reflect => padded.pad_reflect(axis, padding, padding)?,
                Border::Edge => padded.pad_edge(axis, padding, padding)?,
            };
        }
        let shape = [leading, &[channels], &kept].concat();
        if count(&shape) == 0 {
            return Ok(Node::constant(0.0, &shape, self.node.dtype()));
        }

        let (images, [.., height, width]) = (count(leading), padded.image_axes(OP)?.1);
        let [top, left] = [height - kept[0], width - kept[1]]
            .map(|spare| rng.key().below(&rng.key(), &[images, 1, 1], spare as u64 + 1));
        // Where each row of each channel of a crop begins among all the padded pixels.
        let planes = Node::iota(&[images, channels, 1], DType::U64);
        let corners = planes.mul(height as f64).add(top).mul(width as f64).add(left);
        let starts = corners.add(Node::iota(&[kept[0]], DType::U64).mul(width as f64));
        let [pixels, starts] = [padded.node, starts].map(|each| each.reshape(&[each.len()]));
        Ok(runs(&pixels, &starts, kept[1], Location::caller()).reshape(&shape))
    }

    pub(crate) fn random_flip(
        &self,
        op: &'static str,
        axis: isize,
        probability: f64,
        rng: &mut Rng,
    ) -> Result<Node> {
        let (leading, _) = self.image_axes(op)?;
        require_share(op, "the probability", probability)?;
        let draws = rng.key().uniform(&[leading, &[1, 1, 1]].concat(), DType::F32);
        Ok(draws.lt(draws.number(probability)).select(&self.node.flip(self.axis(op, axis)?), &self.node))
    }

    /// These examples and their targets, mixed.
    pub(crate) fn mixup(&self, targets: &Self, alpha: f64, rng: &mut Rng) -> Result<[Node; 2]> {
        const OP: &str = "mixup";
        if self.size(OP, 0)? != targets.size(OP, 0)? {
            return self.mismatch(OP, targets, "there must be one target for each example");
        } else if !(f32::MIN_POSITIVE..=f32::MAX).contains(&(alpha as f32)) {
            return fail(OP, format_args!("alpha must be finite and above 0, but is {alpha}"));
        }
        let alpha = Node::scalar(Scalar::Float(alpha), &[], DType::F32);
        let share = sample_beta(&alpha, &alpha, &mut || rng.key());
        let mix = |own: &Self| {
            let other = own.roll(0, 1)?.widened();
            let share = share.cast(other.dtype());
            Ok(own.node.in_wide_type(|own| own.mul(&share).add(other.mul(share.rsub(1.0)))))
        };
        let examples: Result<Node> = mix(self);
        Ok([examples?, mix(targets)?])
    }
}
