//! Pads the few channels of a first layer, and the borders of its images.
//!
//! Tensor cores want whole vectors, which 3 channels do not make. With the zeros written out, a row of a window is one aligned
//! run that needs no checks. One copy serves the forward pass and the filters' gradient, and it also casts and transposes.

use super::Lowering;
use crate::compile::value::Kind;
use crate::ir::plan::{Access, Routine};
use crate::ir::{ConvPass, Convolution, DType, Dims, Elementwise, Sliding, Slidings};

/// The channels become a multiple of this.
const MULTIPLE: usize = 4;
/// The elements of bf16 in 16 bytes. Fewer inputs are padded, if there are at least as many outputs to make the copy pay.
const VECTOR: usize = 8;

/// A convolution with the same sums, on operands that are padded.
pub(super) struct Padded {
    pub geometry: Convolution,
    pub inputs: [Access; 2],
    /// That of its result. For the filters' gradient, it has the channels that were added.
    pub shape: Dims,
}

impl Lowering {
    /// `None` if this convolution of bf16 is no first layer.
    pub(super) fn padded_first_layer(
        &mut self,
        pass: ConvPass,
        geometry: &Convolution,
        inputs: &[Access],
        shape: &[usize],
    ) -> Option<Padded> {
        let [x, w, _] = pass.roles([&inputs[0].layout.shape[..], &inputs[1].layout.shape, shape]);
        let axes = &geometry.slidings.0;
        let is_modest = |along: &Sliding| along.padding.max(along.padding_after()) <= along.size;
        let is_first_layer = geometry.groups == 1 && x[1] < VECTOR && w[0] >= VECTOR;
        if pass == ConvPass::InputGrad || !is_first_layer || !axes.iter().all(is_modest) {
            return None;
        }
        let channels = x[1].next_multiple_of(MULTIPLE);
        let slidings = Slidings(axes.iter().map(without_padding).collect());
        let before = axes.iter().map(|along| along.padding).collect();
        let images = self.padded(&inputs[0], before, &slidings.input_shape(x[0], channels));
        let filters = slidings.weight_shape(w[0], channels);
        let (second, shape) = match pass {
            ConvPass::Forward => {
                (self.padded(&inputs[1], Dims::from_elem(0, axes.len()), &filters), shape.into())
            }
            _ => (inputs[1].clone(), filters),
        };
        Some(Padded { geometry: Convolution { slidings, groups: 1 }, inputs: [images, second], shape })
    }

    fn padded(&mut self, images: &Access, before: Dims, shape: &[usize]) -> Access {
        let key = (images.clone(), before.clone(), Dims::from_slice(shape));
        if let Some(known) = self.padded_images.get(&key) {
            return known.clone();
        }
        let result = (self.image_layout(shape), DType::BF16);
        let padded =
            self.call_into(Routine::PadImages { before }, &[self.uncast(images)], [result]).remove(0);
        self.padded_images.insert(key, padded.clone());
        padded
    }

    /// The same elements of the program's input of f32, if they are a cast of one.
    fn uncast(&self, images: &Access) -> Access {
        if let Kind::Map(Some(Elementwise::Cast), sources) = &self.lowered.values[images.buffer].kind
            && matches!(self.lowered.values[sources[0].buffer].kind, Kind::Input(_))
            && self.dtype(&sources[0]) == DType::F32
            && self.lowered.is_aligned(&sources[0])
        {
            return Access { buffer: sources[0].buffer, ..images.clone() };
        }
        images.clone()
    }
}

/// The same windows over the padded axis, which ends where a further window could not yet fit.
fn without_padding(along: &Sliding) -> Sliding {
    let reach = (along.windows - 1) * along.stride + (along.kernel - 1) * along.dilation + 1;
    // With an even stride, an even size lets every window start at a whole vector.
    let size = if along.stride.is_multiple_of(2) { reach.next_multiple_of(2) } else { reach };
    Sliding { size, padding: 0, ..*along }
}
