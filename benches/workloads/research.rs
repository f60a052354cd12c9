//! The workloads of a recurrent network, of per-example gradients and of `examples/pretrain`.

#[path = "../../examples/pretrain/model.rs"]
mod nanochat;

use shapewise::nn::Lstm;
use shapewise::per_example_grads;
use shapewise::prelude::*;

use crate::{Run, Setup, steps};

dim!(Batch, Length);

const VOCABULARY: usize = 100;
const LENGTH: usize = 200;

/// `lstm_train_bN`, `lstm_new_length_bN`, `per_example_bN` or `nanochat_train_bN`.
pub fn workload(name: &str, setup: Setup) -> Option<Result<Run>> {
    let (kind, batch) = name.rsplit_once("_b")?;
    let batch = Batch::size(batch.parse().ok()?);
    let device = setup.device;
    Some(match kind {
        "lstm_train" => lstm(batch, setup),
        "lstm_new_length" => lstm_at_new_lengths(batch, device),
        "per_example" => per_example(batch, device),
        "nanochat_train" => pretraining(batch.get(), setup),
        _ => return None,
    })
}

/// The steps in one run.
pub fn units(name: &str) -> f64 {
    if name.starts_with("lstm_new_length") { 2.0 } else { 1.0 }
}

type Model = (Embedding<Const<VOCABULARY>, Const<64>>, Lstm<Const<64>, Const<128>>, Linear<128, VOCABULARY>);
type Text = Tensor<shape![Batch, Length], u32>;

fn model_and_text(batch: Size<Batch>, device: Device) -> Result<(Model, Text)> {
    let rng = &mut Rng::new(0);
    let mut model = (Embedding::new(rng), Lstm::new(1, rng), Linear::new(rng));
    model.to_device(device)?;
    let text = Tensor::randint_sized(sizes![batch, Length::size(2 * LENGTH)], 0, VOCABULARY as u32, rng);
    Ok((model, text.to_device(device)?))
}

fn optimizer() -> AdamW {
    AdamW::new(1e-3).clip_norm(1.0)
}

fn loss(model: &Model, text: &Text, length: usize) -> Tensor<shape![]> {
    let [ids, next] = [0, 1].map(|start| text.narrow_sized::<1, _>(start, Length::size(length)));
    cross_entropy(&model.forward(&ids), &next)
}

fn lstm(batch: Size<Batch>, setup: Setup) -> Result<Run> {
    let (model, text) = model_and_text(batch, setup.device)?;
    steps(model, setup, optimizer(), text, |model, text| loss(model, text, LENGTH))
}

/// A run takes two steps of the ordinary loop, with the usual length as their mean. None comes again while its plan is kept.
fn lstm_at_new_lengths(batch: Size<Batch>, device: Device) -> Result<Run> {
    let (mut model, text) = model_and_text(batch, device)?;
    let (mut optimizer, mut distances) = (optimizer(), (1..LENGTH).cycle());
    Ok(Box::new(move || {
        distances.next().into_iter().flat_map(|by| [LENGTH + by, LENGTH - by]).try_for_each(|length| {
            let (loss, grads) = value_and_grad(&model, |model| loss(model, &text, length));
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

fn pretraining(batch: usize, setup: Setup) -> Result<Run> {
    use nanochat::{Batch, Gpt, Seq, Vocab};
    let rng = &mut Rng::new(0);
    let mut tokens = || {
        Tensor::randint_sized(sizes![Batch::size(batch), Seq::size(256)], 0, 1024, rng)
            .to_device(setup.device)
    };
    let batch = (tokens()?, tokens()?);
    steps(Gpt::new(Vocab::size(1024), 0, rng), setup, nanochat::optimizer(), batch, Gpt::loss)
}
