//! The sizes of a convolution, and the choice of the route that computes it.

use super::winograd::{POINTS, Tiling};
use crate::backend::cpu::Isa;
use crate::backend::cpu::chunk::{even_size, tasks_for};
use crate::backend::cpu::matmul::{HasKernels, Kernels};
use crate::backend::cpu::window_walk::{Pixels, WindowWalk};
use crate::ir::Convolution;

/// In multiply-adds: what it costs to bring one packed weight from memory, and to transform one point of one channel.
const WEIGHT_COST: f64 = 30.0;
const TRANSFORM_COST: f64 = 8.0;
/// With fewer channels, the transforms' vectors are partly empty.
const FEWEST_WINOGRAD_CHANNELS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::backend::cpu) enum Route {
    /// A matrix product of the images as they lie.
    Pointwise,
    /// A matrix product whose left operand is gathered a block at a time.
    Implicit,
    Winograd,
    /// Along the channels, for groups of one, or of so few that a vector holds several.
    Depthwise,
}

impl Route {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pointwise => "pointwise",
            Self::Implicit => "implicit GEMM",
            Self::Winograd => "Winograd",
            Self::Depthwise => "depthwise",
        }
    }
}

/// Each of the target's `pixels` has `cols` channels in each of `groups`, made from `channels` of the source at each tap.
///
/// A depthwise convolution counts as one group, whose `channels` each column reads from its own place.
pub(super) struct Problem {
    pub walks: Vec<WindowWalk>,
    pub pixels: usize,
    pub groups: usize,
    pub channels: usize,
    pub cols: usize,
    /// Those of the whole kernel.
    pub taps: usize,
    is_depthwise: bool,
    pub isa: Isa,
    pub kernels: Kernels<f32>,
}

impl Problem {
    pub fn new(
        walks: Vec<WindowWalk>,
        [source, target]: [&Pixels; 2],
        geometry: &Convolution,
        isa: Isa,
    ) -> Self {
        let kernels = f32::kernels(isa);
        let channels = source.channels() / geometry.groups;
        let shares_vectors = geometry.groups > 1 && channels.is_power_of_two() && channels < kernels.lanes;
        let is_depthwise = source.channels() == target.channels() && (channels == 1 || shares_vectors);
        let groups = if is_depthwise { 1 } else { geometry.groups };
        Self {
            walks,
            pixels: target.count(),
            groups,
            channels,
            cols: target.channels() / groups,
            taps: geometry.slidings.taps(),
            is_depthwise,
            isa,
            kernels,
        }
    }

    /// As many as the work is worth. `cost` is that of each of its multiply-adds.
    pub fn tasks(&self, cost: usize) -> usize {
        let per_pixel = self.groups * self.channels * self.cols * self.taps.div_ceil(self.walks.len());
        tasks_for(self.pixels.saturating_mul(per_pixel).saturating_mul(cost))
    }

    pub fn route(&self, allows_winograd: bool) -> Route {
        match &self.walks[..] {
            _ if self.is_depthwise => Route::Depthwise,
            [walk] if walk.is_pointwise() => Route::Pointwise,
            [walk] if allows_winograd && Tiling::of(walk).is_some_and(|tiling| self.gains_from(&tiling)) => {
                Route::Winograd
            }
            _ => Route::Implicit,
        }
    }

    /// The columns of a panel of packed weights. Two of three vectors are quicker than one of four and one of two.
    pub fn panel_width(&self, route: Route) -> usize {
        let Kernels { panel, lanes, .. } = self.kernels;
        match route {
            Route::Pointwise | Route::Implicit => even_size(self.cols, panel, lanes),
            Route::Winograd => self.cols.next_multiple_of(lanes).min(panel),
            Route::Depthwise => self.cols.next_multiple_of(lanes),
        }
    }

    /// Winograd's transform multiplies a quarter as often, but has four times the weights, and pads images to whole tiles.
    fn gains_from(&self, tiling: &Tiling) -> bool {
        let pairs = self.channels as f64 * self.cols as f64;
        let transforms = TRANSFORM_COST * (self.channels + self.cols) as f64;
        let plain = self.taps as f64 * pairs * (self.pixels as f64 + WEIGHT_COST);
        let transformed =
            POINTS as f64 * (tiling.count() as f64 * (pairs + transforms) + pairs * WEIGHT_COST);
        self.groups == 1 && self.channels.min(self.cols) >= FEWEST_WINOGRAD_CHANNELS && transformed < plain
    }
}
