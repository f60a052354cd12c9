//! The LSTM and the GRU, on each way through time that a GPU has.

use shapewise::nn::{Bidirectional, Gru, Lstm};
use shapewise::prelude::*;
use shapewise::shape::Dyn;

use crate::check::{Check, Output, normal};

type Layers = (Lstm<Dyn, Dyn>, Gru<Dyn, Dyn, Bidirectional>);

pub fn all() -> Vec<Check> {
    // The weights fit a block's registers, or need its shared memory too, or do not fit it.
    let sizes = [("small_recurrent", 7), ("recurrent", 128), ("large_recurrent", 203)];
    sizes.map(|(name, hidden)| Check::new(name, move |device| both_cells(hidden, device))).into()
}

/// The outputs and all gradients, with sequences of several lengths, and then the outputs alone, for which no gates are kept.
fn both_cells(hidden: usize, device: Device) -> Result<Vec<Output>> {
    let rng = &mut Rng::new(0);
    let [inputs, hidden] = [3, hidden].map(Dyn::size);
    let mut layers: Layers =
        (Lstm::new_sized(inputs, hidden, 1, rng), Gru::new_sized(inputs, hidden, 1, rng));
    layers.to_device(device)?;
    let x = normal::<f32>(&[5, 4, 3], 1, device)?;
    let lengths = DynTensor::from_vec(vec![4u32, 1, 3, 0, 4], [5])?.to_device(device)?;
    let outputs = |(lstm, gru): &Layers| {
        let (_, first) = lstm.run(&x, None, None);
        let (of_lstm, last) = lstm.run(&x, Some(&first), Some(&lengths));
        [of_lstm, last.cell[0].clone(), gru.run(&x, None, Some(&lengths)).0]
    };
    let weighted = |y: DynTensor| (&y * DynTensor::<f32>::arange_sized(y.sizes()).cos()).sum_all();
    let (loss, mut grads) = value_and_grad(&layers, |layers| {
        let [a, b, c] = outputs(layers).map(weighted);
        a + b + c
    });
    grads.eval()?;
    let mut tensors = vec![loss.into_dyn()];
    tensors.extend(layers.parameters().iter().filter_map(|(_, param)| grads.get(param)));
    tensors.extend(outputs(&layers));
    Output::all(&tensors)
}
