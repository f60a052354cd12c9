//! How large a network a config may ask for. `docs/plugins.md` lists the limits.

use crate::error::{Error, Result};
use crate::io::limits::MAX_AXES;

pub(super) const MAX_LAYERS: usize = 10_000;
/// Within one decoder, LSTM or GRU.
pub(super) const MAX_STACKED_LAYERS: usize = 2000;
/// Parameters and buffers. It bounds what layers hold that have layers of their own.
pub(super) const MAX_PARAMETERS: usize = 50_000;

pub(super) fn check_layers(layers: usize, limit: usize) -> Result<()> {
    if layers > limit {
        return Err(Error::unsupported(format!("there are {layers} layers, and the limit is {limit}")));
    }
    Ok(())
}

/// `sizes` are those of one example, so the batch takes one more axis.
pub(super) fn check_example(sizes: &[usize]) -> Result<()> {
    if sizes.len() >= MAX_AXES {
        let problem = format!("an example has {} axes, and the limit is {}", sizes.len(), MAX_AXES - 1);
        return Err(Error::unsupported(problem));
    }
    Ok(())
}
