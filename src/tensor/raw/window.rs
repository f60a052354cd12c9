//! Convolution and pooling. Each of the last axes has its own `Settings`.

use super::{Raw, fail};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{ConvPass, Convolution, DType, Pool, Sliding, Slidings, count};
use crate::shape::describe::Settings;
use crate::shape::{Rule, check};

/// What cannot matter is 1, so that kernels need not expect absurd steps.
fn sliding(size: usize, kernel: usize, windows: usize, settings: Settings) -> Sliding {
    let stride = if windows > 1 { settings.stride } else { 1 };
    let dilation = if kernel > 1 { settings.dilation } else { 1 };
    Sliding { size, kernel, stride, padding: settings.before, dilation, windows }
}

/// Those of each axis of `kernel`, given a sweep's `rules`.
pub(crate) fn settings(rules: &[Rule], kernel: &[usize]) -> Vec<Settings> {
    let along = |(at, &size): (usize, &usize)| rules[(kernel.len() - 1 - at) % rules.len()].settings(size);
    kernel.iter().enumerate().map(along).collect()
}

/// A mean has divided by all taps, but in ceil mode the last window of an axis may have some past the padding.
fn without_overhang(means: Node, slidings: &Slidings, settings: &[Settings]) -> Node {
    let axes = (means.rank() - settings.len()..).zip(slidings.0.iter()).zip(settings);
    axes.fold(means, |means, ((axis, along), settings)| {
        let room = settings.padded(along.size) - (along.windows - 1) * along.stride;
        let taps = room.div_ceil(along.dilation);
        if taps >= along.kernel {
            return means;
        }
        let is_last = means.positions(axis).eq(Node::constant((along.windows - 1) as f64, &[], DType::U32));
        means.except_where(&is_last, means.mul(along.kernel as f64 / taps as f64))
    })
}

fn require_axes(op: &'static str, axes: usize) -> Result<()> {
    if !(1..=Slidings::MAX_AXES).contains(&axes) {
        return fail(op, format_args!("it takes 1 to {} windows, but is given {axes}", Slidings::MAX_AXES));
    }
    Ok(())
}

impl Raw {
    fn slidings(&self, op: &'static str, kernel: &[usize], settings: &[Settings]) -> Result<Slidings> {
        let axes = (-(kernel.len() as isize)..).zip(kernel).zip(settings);
        let along = |((axis, &kernel), &settings): ((isize, &usize), &Settings)| {
            let size = self.size(op, axis)?;
            self.require(op, check::window(Some(size), Some(kernel), settings))?;
            Ok(sliding(size, kernel, settings.windows(size, kernel), settings))
        };
        axes.map(along).collect::<Result<_>>().map(Slidings)
    }

    /// Kernels compute addresses in the padding too, so that must be no larger than a tensor can be.
    fn require_addresses(
        &self,
        op: &'static str,
        slidings: &Slidings,
        settings: &[Settings],
        filters: usize,
    ) -> Result<()> {
        let planes = count(&self.node.shape()[..self.node.rank() - slidings.0.len()]).max(filters);
        let padded = |(along, settings): (&Sliding, &Settings)| {
            settings.padded(along.size).saturating_add(if settings.ceil { settings.stride } else { 0 })
        };
        let bytes = slidings
            .0
            .iter()
            .zip(settings)
            .map(padded)
            .fold(planes.max(1), usize::saturating_mul)
            .saturating_mul(size_of::<f64>());
        let padding = settings.iter().map(|along| along.before.max(along.after)).max().unwrap_or(0);
        let padding =
            settings.iter().filter(|along| along.ceil).fold(padding, |most, along| most.max(along.stride));
        if padding > 0 && bytes > isize::MAX as usize {
            return fail(
                op,
                format_args!("a padding of {padding} makes the shape {self} too large to exist"),
            );
        }
        Ok(())
    }

    /// The channels of these images, which must have the axes for `weight`.
    fn channels_for(&self, op: &'static str, weight: &Self, axes: usize) -> Result<usize> {
        require_axes(op, axes)?;
        if weight.node.rank() != axes + 2 || self.node.rank() <= axes {
            let problem = format_args!(
                "for windows along {axes} of its axes, the input needs at least {} axes, and the weight {}",
                axes + 1,
                axes + 2
            );
            return self.mismatch(op, weight, problem);
        }
        self.size(op, -1 - axes as isize)
    }

    #[track_caller]
    fn convolution(&self, weight: &Self, pass: ConvPass, geometry: Convolution) -> Node {
        let (images, batch) = self.node.as_one_batch(&geometry.slidings);
        images.convolution(&weight.node, pass, &geometry).regroup(0..1, batch)
    }

    #[track_caller]
    pub(crate) fn convolve(
        &self,
        op: &'static str,
        weight: &Self,
        settings: &[Settings],
        groups: usize,
    ) -> Result<Node> {
        let channels = self.channels_for(op, weight, settings.len())?;
        let filters = weight.node.shape();
        if let Some(message) =
            check::conv_groups(Some(channels), Some(filters[1]), Some(filters[0]), Some(groups))
        {
            return self.mismatch(op, weight, message.as_str());
        }
        let slidings = self.slidings(op, &filters[2..], settings)?;
        self.require_addresses(op, &slidings, settings, count(&filters[..2]))?;
        Ok(self.convolution(weight, ConvPass::Forward, Convolution { slidings, groups }))
    }

    /// The gradient of a convolution's input, given these images as that of its result. `extra` adds to each size.
    #[track_caller]
    pub(crate) fn convolve_transposed(
        &self,
        op: &'static str,
        weight: &Self,
        settings: &[Settings],
        extra: &[usize],
        groups: usize,
    ) -> Result<Node> {
        let channels = self.channels_for(op, weight, settings.len())?;
        let filters = weight.node.shape();
        if channels != filters[0] || groups == 0 || !channels.is_multiple_of(groups) {
            let problem = format_args!(
                "the weight's first axis must be the input's channels, and split into {groups} groups"
            );
            return self.mismatch(op, weight, problem);
        }
        if extra.len() != settings.len() {
            return fail(op, "there must be one output padding for each window");
        }
        let along = |at: usize| {
            let windows = self.size(op, at as isize - settings.len() as isize)?;
            let kernel = filters[2 + at];
            self.require(op, check::window(None, Some(kernel), settings[at]))?;
            super::require(op, check::output_padding(extra[at], settings[at]))?;
            let size = settings[at].spread(windows, kernel, extra[at]);
            if size == 0 {
                let Settings { stride, before, .. } = settings[at];
                let problem =
                    format_args!("with {windows} positions, a stride of {stride} and a padding of {before}");
                return self.mismatch(
                    op,
                    weight,
                    format_args!("{problem}, the result has no size that can exist"),
                );
            }
            Ok(sliding(size, kernel, windows, settings[at]))
        };
        let slidings = Slidings((0..settings.len()).map(along).collect::<Result<_>>()?);
        self.require_addresses(op, &slidings, settings, count(&filters[..2]))?;
        Ok(self.convolution(weight, ConvPass::InputGrad, Convolution { slidings, groups }))
    }

    pub(crate) fn pool(
        &self,
        op: &'static str,
        pool: Pool,
        kernel: &[usize],
        settings: &[Settings],
    ) -> Result<Node> {
        require_axes(op, settings.len())?;
        if kernel.len() != settings.len() {
            return fail(op, "there must be one size of the kernel for each window");
        }
        kernel
            .iter()
            .zip(settings)
            .try_for_each(|(&kernel, &settings)| super::require(op, check::pool_padding(kernel, settings)))?;
        let slidings = self.slidings(op, kernel, settings)?;
        self.require_addresses(op, &slidings, settings, 0)?;
        Ok(match pool {
            Pool::Max => self.node.pool(pool, &slidings),
            Pool::Average => {
                self.node.in_wide_type(|x| without_overhang(x.pool(pool, &slidings), &slidings, settings))
            }
        })
    }

    pub(crate) fn pool_to(&self, op: &'static str, pool: Pool, sizes: &[usize]) -> Result<Node> {
        for (axis, &size) in (-(sizes.len() as isize)..).zip(sizes) {
            if size == 0 || self.size(op, axis)? == 0 {
                return fail(op, format_args!("cannot pool the shape {self} to {sizes:?}: no size may be 0"));
            }
        }
        Ok(self.node.pool_to(pool, sizes))
    }
}
