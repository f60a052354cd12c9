//! Reading images between their pixels, at places that are computed. The operators of `sampling` are built on this.

use std::panic::Location;

use super::checked::require;
use crate::error::Result;
use crate::graph::{Filter, Kernel, Node};
use crate::ir::{DType, Dims, Unary, count};

#[derive(Clone, Copy)]
pub(super) enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

/// What lies beyond an image.
#[derive(Clone, Copy)]
pub(super) enum Padding {
    Zeros,
    Border,
    /// Mirrored at the middle of the outer pixels, or else at their outer edge.
    Reflection {
        at_centers: bool,
    },
}

/// For each place, one of the pixels that it is made from.
struct Tap {
    pixel: Node,
    weight: Node,
    is_inside: Node,
}

/// The taps along an axis of `size`.
fn taps(places: &Node, size: usize, interpolation: Interpolation, padding: Padding) -> Vec<Tap> {
    let floor = places.unary(Unary::Floor);
    let past = places.sub(&floor);
    let (first, weights) = match interpolation {
        Interpolation::Nearest => {
            (places.unary(Unary::Round), vec![Node::constant(1.0, &[], places.dtype())])
        }
        Interpolation::Linear => (floor, vec![past.rsub(1.0), past]),
        Interpolation::Cubic => (floor.sub(1.0), cubic_weights(&past)),
    };
    let last = (size - 1) as f64;
    let tap = |(at, weight): (usize, Node)| {
        let mut pixel = first.add(at as f64);
        if let Padding::Reflection { at_centers } = padding {
            let period = if at_centers { (2.0 * last).max(1.0) } else { 2.0 * size as f64 };
            let turned = pixel.floored_rem(&Node::constant(period, &[], pixel.dtype()));
            pixel = turned.min(turned.rsub(if at_centers { period } else { period - 1.0 }));
        }
        let is_inside = match padding {
            Padding::Zeros => pixel.gt(-1.0).min(pixel.le(last)),
            _ => Node::constant(1.0, &[], DType::Bool),
        };
        // The second bound is for NaN.
        Tap { pixel: pixel.max(0.0).min(last).cast(DType::U32).min(last), weight, is_inside }
    };
    weights.into_iter().enumerate().map(tap).collect()
}

/// Those of four pixels for a place that is `past` the second. They are what interpolating the four unit vectors gives.
fn cubic_weights(past: &Node) -> Vec<Node> {
    let filter = Filter { kernel: Kernel::Cubic(-0.75), stretch: 1.0, excludes_outside: false };
    let units = Node::constant(0.0, &[4, 4], past.dtype()).identity_like();
    let weights = units.interpolate(1, &past.add(1.0).reshape(&[past.len()]), filter, Location::caller());
    (0..4).map(|tap| weights.narrow(0, tap, 1).reshape(past.shape())).collect()
}

/// Images with their channels last, so that a pixel is a row.
pub(super) struct Images {
    pixels: Node,
    sizes: Dims,
}

impl Images {
    /// From `[images, channels, ..]`.
    pub fn new(x: &Node) -> Result<Self> {
        require((3..=5).contains(&x.rank()), "it is not implemented for images of other than 1 to 3 axes")?;
        let sizes = Dims::from_slice(&x.shape()[2..]);
        let pixels = x.shape()[0] * count(&sizes);
        let is_valid = !sizes.contains(&0) && pixels <= u32::MAX as usize;
        require(is_valid, format_args!("it cannot sample images of the shape {:?}", x.shape()))?;
        let order: Dims = [0].into_iter().chain(2..x.rank()).chain([1]).collect();
        Ok(Self { pixels: x.permute(&order).reshape(&[pixels, x.shape()[1]]), sizes })
    }

    /// The weighted pixels, whose sum is the value at each place. `image`, of u32, and the `places` along each axis
    /// broadcast to one shape, which the results have with the channels after it.
    pub fn terms(
        &self,
        image: &Node,
        places: &[Node],
        interpolation: Interpolation,
        padding: Padding,
    ) -> Vec<Node> {
        let [weight, is_inside] =
            [self.pixels.dtype(), DType::Bool].map(|dtype| Node::constant(1.0, &[], dtype));
        let mut corners = vec![Tap { pixel: image.clone(), weight, is_inside }];
        for (places, &size) in places.iter().zip(&self.sizes) {
            let along = taps(places, size, interpolation, padding);
            let pairs = corners.iter().flat_map(|corner| along.iter().map(move |tap| (corner, tap)));
            let further = pairs.map(|(corner, tap)| Tap {
                pixel: corner.pixel.mul(size as f64).add(&tap.pixel),
                weight: corner.weight.mul(&tap.weight),
                is_inside: corner.is_inside.min(&tap.is_inside),
            });
            corners = further.collect();
        }
        let for_channels = |x: &Node| x.unsqueeze(x.rank());
        let term = |corner: &Tap| {
            let values = self.pixels.gather_rows(&corner.pixel, Location::caller());
            values.mul(for_channels(&corner.weight)).only_where(&for_channels(&corner.is_inside), 0.0)
        };
        corners.iter().map(term).collect()
    }

    /// The sum of those.
    pub fn sample(
        &self,
        image: &Node,
        places: &[Node],
        interpolation: Interpolation,
        padding: Padding,
    ) -> Node {
        let terms = self.terms(image, places, interpolation, padding);
        terms.into_iter().reduce(|sum, term| sum.add(term)).expect("there is a tap")
    }
}
