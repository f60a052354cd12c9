//! Convolution and pooling. Each of the last axes has its settings: a stride, a padding and a dilation.

use super::{Raw, fail};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{ConvPass, Convolution, Pool, Sliding, Slidings, count};
use crate::shape::check;
use crate::shape::describe::Operator;

/// What cannot matter is 1, so that kernels need not expect absurd steps.
fn sliding(size: usize, kernel: usize, windows: usize, [stride, padding, dilation]: [usize; 3]) -> Sliding {
    let stride = if windows > 1 { stride } else { 1 };
    let dilation = if kernel > 1 { dilation } else { 1 };
    Sliding { size, kernel, stride, padding, dilation, windows }
}

fn require_axes(op: &'static str, axes: usize) -> Result<()> {
    if !(1..=Slidings::MAX_AXES).contains(&axes) {
        return fail(op, format_args!("it takes 1 to {} windows, but is given {axes}", Slidings::MAX_AXES));
    }
    Ok(())
}

impl Raw {
    fn slidings(&self, op: &'static str, kernel: &[usize], settings: &[[usize; 3]]) -> Result<Slidings> {
        let axes = (-(kernel.len() as isize)..).zip(kernel).zip(settings);
        let along = |((axis, &kernel), &settings): ((isize, &usize), &[usize; 3])| {
            let size = self.size(op, axis)?;
            self.require(op, check::window(Some(size), Some(kernel), settings))?;
            let [stride, padding, dilation] = settings;
            Ok(sliding(
                size,
                kernel,
                Operator::Windows { stride, padding, dilation }.apply(size, kernel),
                settings,
            ))
        };
        axes.map(along).collect::<Result<_>>().map(Slidings)
    }

    /// Kernels compute addresses in the padding too, so that must be no larger than a tensor can be.
    fn require_addresses(&self, op: &'static str, slidings: &Slidings, filters: usize) -> Result<()> {
        let planes = count(&self.node.shape()[..self.node.rank() - slidings.0.len()]).max(filters);
        let padded = |along: &Sliding| along.padding.saturating_mul(2).saturating_add(along.size);
        let bytes = slidings
            .0
            .iter()
            .map(padded)
            .fold(planes.max(1), usize::saturating_mul)
            .saturating_mul(size_of::<f64>());
        let padding = slidings.0.iter().map(|along| along.padding).max().unwrap_or(0);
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
            return self.misfit(op, weight, problem);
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
        settings: &[[usize; 3]],
        groups: usize,
    ) -> Result<Node> {
        let channels = self.channels_for(op, weight, settings.len())?;
        let filters = weight.node.shape();
        if let Some(message) =
            check::conv_groups(Some(channels), Some(filters[1]), Some(filters[0]), Some(groups))
        {
            return self.misfit(op, weight, message.as_str());
        }
        let slidings = self.slidings(op, &filters[2..], settings)?;
        self.require_addresses(op, &slidings, count(&filters[..2]))?;
        Ok(self.convolution(weight, ConvPass::Forward, Convolution { slidings, groups }))
    }

    /// The gradient of a convolution's input, given these images as that of its result. `extra` adds to each size.
    #[track_caller]
    pub(crate) fn convolve_transposed(
        &self,
        op: &'static str,
        weight: &Self,
        settings: &[[usize; 3]],
        extra: &[usize],
        groups: usize,
    ) -> Result<Node> {
        let channels = self.channels_for(op, weight, settings.len())?;
        let filters = weight.node.shape();
        if channels != filters[0] || groups == 0 || !channels.is_multiple_of(groups) {
            let problem = format_args!(
                "the weight's first axis must be the input's channels, and split into {groups} groups"
            );
            return self.misfit(op, weight, problem);
        }
        if extra.len() != settings.len() {
            return fail(op, "there must be one output padding for each window");
        }
        let along = |at: usize| {
            let windows = self.size(op, at as isize - settings.len() as isize)?;
            let kernel = filters[2 + at];
            let [stride, padding, dilation] = settings[at];
            self.require(op, check::window(None, Some(kernel), settings[at]))?;
            if extra[at] >= stride.max(dilation) {
                return fail(
                    op,
                    format_args!(
                        "an output padding of {} must be below the stride or the dilation",
                        extra[at]
                    ),
                );
            }
            let reach = |steps: usize, step: usize| steps.checked_sub(1)?.checked_mul(step);
            let size = || {
                let padded = reach(windows, stride)?
                    .checked_add(reach(kernel, dilation)?)?
                    .checked_add(extra[at] + 1)?;
                padded
                    .checked_sub(padding.checked_mul(2)?)
                    .filter(|&size| size > 0 && padded <= isize::MAX as usize)
            };
            let problem =
                format_args!("with {windows} positions, a stride of {stride} and a padding of {padding}");
            match size() {
                Some(size) => Ok(sliding(size, kernel, windows, settings[at])),
                None => {
                    self.misfit(op, weight, format_args!("{problem}, the result has no size that can exist"))
                }
            }
        };
        let slidings = Slidings((0..settings.len()).map(along).collect::<Result<_>>()?);
        self.require_addresses(op, &slidings, count(&filters[..2]))?;
        Ok(self.convolution(weight, ConvPass::InputGrad, Convolution { slidings, groups }))
    }

    pub(crate) fn pool(
        &self,
        op: &'static str,
        pool: Pool,
        kernel: &[usize],
        settings: &[[usize; 3]],
    ) -> Result<Node> {
        require_axes(op, settings.len())?;
        if kernel.len() != settings.len() {
            return fail(op, "there must be one size of the kernel for each window");
        }
        kernel.iter().zip(settings).try_for_each(|(&kernel, settings)| {
            super::require(op, check::pool_padding(kernel, settings[1]))
        })?;
        let slidings = self.slidings(op, kernel, settings)?;
        self.require_addresses(op, &slidings, 0)?;
        Ok(self.node.pool(pool, &slidings))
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
