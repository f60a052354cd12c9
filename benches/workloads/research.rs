//! The workloads of a recurrent network and of per-example gradients.

use shapewise::nn::Lstm;
use shapewise::per_example_grads;
use shapewise::prelude::*;

use crate::Run;

dim!(Batch, Length);

const VOCABULARY: usize = 100;
const LENGTH: usize = 200;

/// `lstm_train_bN`, `lstm_new_length_bN` or `per_example_bN`.
pub fn workload(name: &str, device: Device) -> Option<Result<Run>> {
    let (kind, batch) = name.rsplit_once("_b")?;
    let batch = Batch::size(batch.parse().ok()?);
    Some(match kind {
        "lstm_train" => lstm(batch, device, || vec![LENGTH]),
        "lstm_new_length" => {
            // Two steps with the usual length as their mean. None comes again while its plan is kept.
            let mut distances = (1..LENGTH).cycle();
            lstm(batch, device, move || {
                distances.next().into_iter().flat_map(|by| [LENGTH + by, LENGTH - by]).collect()
            })
        }
        "per_example" => per_example(batch, device),
        _ => return None,
    })
}

/// The steps in one run.
pub fn units(name: &str) -> f64 {
    if name.starts_with("lstm_new_length") { 2.0 } else { 1.0 }
}

/// A run takes a step at each of `lengths`.
fn lstm(
    batch: Size<Batch>,
    device: Device,
    mut lengths: impl FnMut() -> Vec<usize> + 'static,
) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let mut model = (
        Embedding::<Const<VOCABULARY>, Const<64>>::new(rng),
        Lstm::<Const<64>, Const<128>>::new(1, rng),
        Linear::<128, VOCABULARY>::new(rng),
    );
    model.to_device(device)?;
    let mut optimizer = AdamW::new(1e-3).clip_norm(1.0);
    let text = Tensor::randint_sized(sizes![batch, Length::size(2 * LENGTH)], 0, VOCABULARY as u32, rng)
        .to_device(device)?;
    Ok(Box::new(move || {
        lengths().into_iter().try_for_each(|length| {
            let [ids, next] = [0, 1].map(|start| text.narrow_sized::<1, _>(start, Length::size(length)));
            let (loss, grads) = value_and_grad(&model, |model| cross_entropy(&model.forward(&ids), &next));
            optimizer.step(&mut model, grads)?;
            loss.item().map(drop)
        })
    }))
}

fn per_example(batch: Size<Batch>, device: Device) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let mut model = (Linear::<64, 128>::new(rng), Relu, Linear::<128, 10>::new(rng));
    model.to_device(device)?;
    let inputs = Tensor::<_>::normal_sized(sizes![batch, 64], rng).to_device(device)?;
    let labels = Tensor::randint_sized(sizes![batch], 0, 10u32, rng).to_device(device)?;
    Ok(Box::new(move || {
        per_example_grads(&model, (&inputs, &labels), |model, (x, label)| {
            cross_entropy(&model.forward(x), label)
        })
        .1
        .eval()
    }))
}
