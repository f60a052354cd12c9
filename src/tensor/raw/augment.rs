//! Random crops, flips and mixup.

use std::panic::Location;

use super::{Raw, fail, require_share};
use crate::error::Result;
use crate::graph::{Node, sample_beta};
use crate::ir::{DType, Scalar, Site, count};
use crate::shape::check;
use crate::tensor::Rng;
use crate::tensor::augment::Border;

/// One axis of a crop.
struct Cut {
    /// That of the images.
    size: usize,
    /// `[images, kept, 1]`: where each pixel of the crop lies. Those in the padding are outside `0..size`.
    positions: Node,
}

impl Cut {
    fn random(images: usize, size: usize, kept: usize, padding: usize, rng: &mut Rng) -> Self {
        let places = (size + 2 * padding - kept + 1) as u64;
        let starts =
            rng.key().below(&rng.key(), &[images, 1, 1], places).cast(DType::I64).sub(padding as f64);
        Self { size, positions: starts.add(Node::iota(&[kept, 1], DType::I64)) }
    }

    /// The pixel of the image that stands for each position.
    fn sources(&self, border: Border) -> Node {
        let last = (self.size - 1) as f64;
        match border {
            Border::Reflect => self.positions.abs().rsub(last).abs().rsub(last),
            Border::Zeros | Border::Edge => self.positions.max(0.0).min(last),
        }
    }

    fn is_inside(&self) -> Node {
        self.positions.gt(-1.0).min(self.positions.lt(self.size as f64))
    }

    /// `[images, a, b, size] -> [images, kept, a, b]`. One index serves a whole line of `a b` elements, which a CPU copies in one go.
    fn apply(&self, images: &Node, border: Border, site: Site) -> Node {
        let &[count, a, b, size] = images.shape() else { unreachable!("images have four axes") };
        let kept = self.positions.shape()[1];
        let lines = images.reshape(&[count, a * b, size]).t();
        let index = self.sources(border).cast(DType::U32).expand(&[count, kept, a * b]);
        lines.gather(1, &index, site).reshape(&[count, kept, a, b])
    }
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
        if i32::try_from(padding).is_err() {
            return fail(OP, format_args!("a padding of {padding} is too large"));
        }
        for (size, kept) in [height, width].into_iter().zip(kept) {
            self.positions_fit(OP, size)?;
            self.require(OP, check::not_empty(OP, Some(size)))?;
            self.require(OP, check::crop(Some(kept), Some(size), padding))?;
            if border == Border::Reflect {
                self.require(OP, check::reflect(Some(size), padding, padding))?;
            }
        }
        let images = count(leading);
        let rows = Cut::random(images, height, kept[0], padding, rng);
        let columns = Cut::random(images, width, kept[1], padding, rng);
        let site = Location::caller();
        // Each cut brings its axis to the front, so the channels end up last, which is how convolutions keep them.
        let narrowed = columns.apply(&self.node.reshape(&[images, channels, height, width]), border, site);
        let mut cropped = rows.apply(&narrowed, border, site).permute(&[0, 3, 1, 2]);
        if border == Border::Zeros && padding > 0 {
            cropped = cropped.only_where(&rows.is_inside().min(columns.is_inside().t()).unsqueeze(1), 0.0);
        }
        Ok(cropped.reshape(&[leading, &[channels], &kept].concat()))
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
        } else if !(alpha as f32 > 0.0 && (alpha as f32).is_finite()) {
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
