//! What a model keeps of a sequence, learnt from the graph of one token, which is never evaluated.

use super::{LanguageModel, Tokens};
use crate::error::{Error, Result};
use crate::graph::{Visit, walk};
use crate::ir::{Composite, Dims, Op};
use crate::module::as_if_evaluating;
use crate::nn::{Cache, LayerShape, LengthDependence, Positions, State};
use crate::tensor::{on_no_device, shape_error};

pub(super) struct Probe {
    /// `None` for a number that no attention layer has.
    pub layers: Vec<Option<LayerShape>>,
    /// Each state's number in the model, and its shape for one sequence.
    pub states: Vec<(usize, Dims)>,
    /// The tokens that have a logit.
    pub vocabulary: usize,
    pub rope: LengthDependence,
    /// Whether a step calls a function of the user's, as a `CustomOp::host` does.
    pub has_host_ops: bool,
}

impl Probe {
    pub fn of(model: &dyn LanguageModel) -> Result<Self> {
        let (mut cache, positions) = (Cache::for_probe(), Positions::new(1));
        let token: Tokens = on_no_device(vec![0], &[1, 1]);
        let build = || model.head(&model.backbone(&token, &positions, &mut cache));
        let logits = shape_error::attempt(|| as_if_evaluating(build)).map_err(Error::model_failed)?;

        let (mut states, mut roots) = (Vec::new(), vec![logits.node()]);
        for (index, state) in cache.states.iter().enumerate() {
            let Some(State(state)) = state else { continue };
            if state.shape()[0] != 1 {
                return Err(Error::model_failed(format_args!(
                    "the first axis of state {index} must be the batch, but for one sequence it has the shape {:?}",
                    state.shape()
                )));
            }
            states.push((index, state.shape().into()));
            roots.push(state);
        }
        let (visits, _) = walk(&roots, |_, _| true);
        if visits.iter().any(|visit| is_uncached_attention(visit, &visits)) {
            return Err(Error::model_failed(
                "a causal attention does not go through `cache.layer(i)`, and so would not see the earlier tokens",
            ));
        }
        Ok(Self {
            layers: cache.layers.iter().map(|layer| layer.probed_shape()).collect(),
            states,
            vocabulary: logits.size::<2>().get(),
            rope: positions.length_dependence().clone(),
            has_host_ops: visits.iter().any(|visit| visit.node.has_host_kernel()),
        })
    }
}

/// Causal attention of the one token to itself alone.
fn is_uncached_attention(visit: &Visit, visits: &[Visit]) -> bool {
    let Op::Composite(Composite::Attention(options)) = visit.node.op() else { return false };
    let Some(&keys) = visit.inputs.get(1) else { return false };
    options.causal && matches!(visits[keys as usize].node.shape()[..], [.., 1, _])
}
