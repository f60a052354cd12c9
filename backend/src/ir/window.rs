//! The geometry of convolution and pooling. Their images are `[batch, channels, positions..]`.

use std::sync::Arc;

use super::{Dims, count};

/// How a window moves along one axis. Tap `t` of window `w` reads position `w * stride + t * dilation - padding`, and
/// whatever lies outside the axis is padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sliding {
    /// That of the axis.
    pub size: usize,
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
    pub windows: usize,
}

impl Sliding {
    /// The padding that the last window needs after the axis.
    pub fn padding_after(&self) -> usize {
        let reach =
            self.windows.saturating_sub(1) * self.stride + self.kernel.saturating_sub(1) * self.dilation;
        (reach + 1).saturating_sub(self.padding + self.size)
    }
}

/// One `Sliding` for each of 1 to `MAX_AXES` axes of positions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slidings(pub Arc<[Sliding]>);

impl Slidings {
    pub const MAX_AXES: usize = 3;

    fn shape(&self, leading: [usize; 2], size: fn(&Sliding) -> usize) -> Dims {
        leading.into_iter().chain(self.0.iter().map(size)).collect()
    }

    pub fn input_shape(&self, batch: usize, channels: usize) -> Dims {
        self.shape([batch, channels], |along| along.size)
    }

    pub fn output_shape(&self, batch: usize, channels: usize) -> Dims {
        self.shape([batch, channels], |along| along.windows)
    }

    pub fn weight_shape(&self, outputs: usize, inputs: usize) -> Dims {
        self.shape([outputs, inputs], |along| along.kernel)
    }

    /// The classes of input positions that the same taps reach: one for each remainder by the strides.
    pub fn phases(&self) -> usize {
        self.0.iter().fold(1, |phases: usize, along| phases.saturating_mul(along.stride.min(along.size)))
    }

    /// The positions in one window.
    pub fn taps(&self) -> usize {
        count(&self.weight_shape(1, 1))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub slidings: Slidings,
    pub groups: usize,
}

/// Each of a convolution's three tensors, from the other two. The gradients of each pass are the other passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    /// `(input, weight)`
    Forward,
    /// `(the output's gradient, weight)`. This is also transposed convolution.
    InputGrad,
    /// `(input, the output's gradient)`
    WeightGrad,
}

impl ConvPass {
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "conv",
            Self::InputGrad => "conv_input_grad",
            Self::WeightGrad => "conv_weight_grad",
        }
    }

    /// Sorts the two operands and the result of this pass into the input, the weight and the output.
    pub fn roles<T>(self, [first, second, result]: [T; 3]) -> [T; 3] {
        match self {
            Self::Forward => [first, second, result],
            Self::InputGrad => [result, second, first],
            Self::WeightGrad => [first, result, second],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pool {
    Max,
    /// It counts the padding, as zeros.
    Average,
}

impl Pool {
    pub fn name(self) -> &'static str {
        if self == Self::Max { "max_pool" } else { "avg_pool" }
    }
}

/// What a max pool keeps of each window for its gradient: a u32 with bit `t` set if tap `t` attains the maximum, and
/// above those bits their number. One position would not do, since ties share the gradient. A larger window
/// keeps none, and is differentiated through its definition.
pub mod winners {
    pub const MAX_TAPS: usize = 27;
    /// What each winner adds, besides its own bit.
    pub const ONE: u32 = 1 << MAX_TAPS;
}
