//! Layers, and the training of a small decoder.

use shapewise::Trainable;
use shapewise::models::encoder::{Encoder, TextBatch};
use shapewise::models::{Generation, LanguageModel, Llama, Sampling, Tokens};
use shapewise::network::Config;
use shapewise::nn::MixtureOfExperts;
use shapewise::prelude::*;
use shapewise::train::TrainStep;

use crate::check::{Check, Output, normal, with_gradients};

dim!(Batch, Seq);

pub fn all() -> Vec<Check> {
    vec![
        Check::new("narrow_weights", narrow_weights),
        Check::new("gguf_weights", gguf_weights),
        Check::new("experts", experts),
        Check::new("padded_encoder", |device| padded_encoder(device, 1e-4)),
        Check::new("mixed_padded_encoder", |device| padded_encoder(device.with_mixed_precision(), 3e-2)),
        Check::new("state_space", state_space),
        Check::new("refused_step", refused_step),
        Check::new("training", |device| training(device, 20)?.iter().map(Output::of).collect()),
        Check::new("muon", |device| muon::<f32>(device, 1e-4)),
        Check::new("mixed_muon", |device| muon::<f32>(device.with_mixed_precision(), 3e-2)),
        Check::new("muon_in_f64", |device| muon::<f64>(device, 1e-4)),
        Check::new("mixed_layers", mixed_layers),
        Check::new("compiled_training", compiled_training),
        Check::new("generation", generation),
        // The last bit of an f32 can decide how it rounds, so results agree only as bf16 does.
        Check::new("mixed_training", |device| {
            training(device.with_mixed_precision(), 2)?
                .iter()
                .map(|tensor| Ok(Output::of(tensor)?.within(4e-3)))
                .collect()
        }),
    ]
}

fn narrow_weights(device: Device) -> Result<Vec<Output>> {
    let mut tensors = Vec::new();
    for precision in [Precision::BF16, Precision::F16, Precision::Q8] {
        let mut layer = Linear::<64, 37>::new(&mut Rng::new(0));
        layer.set_precision(precision)?;
        layer.to_device(device)?;
        for rows in [1, 20] {
            tensors.extend(with_gradients([normal(&[rows, 64], 1, device)?], |[x]| layer.forward(x)));
        }
    }
    Output::all(&tensors)
}

fn gguf_weights(device: Device) -> Result<Vec<Output>> {
    use Precision::*;
    let mut tensors = Vec::new();
    for precision in [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, IQ4NL, IQ4XS, MXFP4] {
        let mut layer = Linear::<256, 19>::new(&mut Rng::new(0));
        layer.set_precision(precision)?;
        layer.to_device(device)?;
        for rows in [1, 9] {
            // A CPU rounds the input to 8 bits, which hold 0 and 1 exactly as long as no two neighbours are 1.
            let is_even = (Tensor::<shape![256], u32>::arange() % 2).eq(0);
            let x = (normal::<f32>(&[rows, 256], 1, device)?.gt(0.0) & is_even).cast();
            tensors.extend(with_gradients([x], |[x]| layer.forward(x)));
        }
    }
    Output::all(&tensors)
}

fn experts(device: Device) -> Result<Vec<Output>> {
    let mut layer = MixtureOfExperts::<Const<16>, Const<12>, Const<5>>::new(2, &mut Rng::new(0));
    layer.to_device(device)?;
    Output::all(&with_gradients([normal(&[7, 16], 1, device)?], |[x]| layer.forward(x)))
}

/// The features and the gradients of texts that end within a tile of attention, and before whole ones.
fn padded_encoder(device: Device, allowed: f64) -> Result<Vec<Output>> {
    let config = Config::from_json(
        r#"{"model_type": "bert", "vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1,
            "num_attention_heads": 2, "max_position_embeddings": 200}"#,
    )?;
    let mut model = Encoder::new(&config, &mut Rng::new(0))?;
    model.to_device(device)?;
    let texts =
        TextBatch::from_tokens(&[200, 70, 3].map(|len| Vec::from_iter((0..len).map(|at| at * 7 % 50))), 0)?;
    let (_, grads) = value_and_grad(&model, |model| model.forward(&texts).sin().sum_all());
    let gradients =
        model.parameters().into_iter().filter(|(path, _)| path.ends_with(".weight") && path.contains("self"));
    let all = gradients.filter_map(|(_, param)| grads.get(&param)).chain([model.forward(&texts).into_dyn()]);
    all.map(|tensor| Ok(Output::of(&tensor)?.within(allowed))).collect()
}

fn state_space(device: Device) -> Result<Vec<Output>> {
    type Features<D> = Tensor<shape![2, 19, D]>;
    let mut layers = (
        CausalConv1d::<Const<6>, Const<4>>::new(&mut Rng::new(0)),
        SelectiveScan::<Const<6>, Const<3>>::new(),
    );
    layers.to_device(device)?;
    let inputs = [normal(&[2, 19, 6], 1, device)?, normal(&[2, 19, 3], 2, device)?];
    Output::all(&with_gradients(inputs, |[x, b]| {
        let x: Features<Const<6>> = x.typed().expect("it was made with these sizes");
        let b: Features<Const<3>> = b.typed().expect("it was made with these sizes");
        let x = layers.0.forward_cached(&x, &mut None);
        layers.1.forward_cached(&x, &x.softplus(), [&b, &b.sin()], &mut None).into_dyn()
    }))
}

/// Gradients that are not finite must leave the weights alone.
fn refused_step(device: Device) -> Result<Vec<Output>> {
    let (mut weights, mut optimizer, mut outputs) =
        (Param::new(normal(&[5], 0, device)?), Sgd::new(0.1), Vec::new());
    for factor in [1.0, 1.0, f32::NAN, 1.0] {
        let (_, grads) = value_and_grad(&weights, |weights| (weights.tensor() * factor).square().sum_all());
        outputs.push(Output::text(&format!("{:?}", optimizer.step(&mut weights, grads))));
        outputs.push(Output::of(&weights.tensor())?);
    }
    Ok(outputs)
}

/// Two compiled steps on matrices that are stacked, beside AdamW.
fn muon<T: Trainable>(device: Device, tolerance: f64) -> Result<Vec<Output>> {
    let sizes: [&[usize]; 5] = [&[16, 40], &[16, 40], &[48, 24], &[48, 24], &[5]];
    let mut weights = Vec::new();
    for (seed, sizes) in (0..).zip(sizes) {
        weights.push(Param::from(normal::<f32>(sizes, seed, device)?.cast::<T>()));
    }
    let mut optimizer = AdamW::new(0.1).group(ParamGroup::new(["*"]).matrices().optimizer(Muon::new(0.5)));
    let mut step = TrainStep::new(&mut weights, &mut optimizer, |weights, scale: &Tensor<shape![]>| {
        weights.iter().fold(Tensor::zeros(), |sum, w| sum + w.tensor().sin().sum_all().cast::<f32>() * scale)
    });
    step.call(Tensor::ones())?;
    step.call(Tensor::ones())?;
    let norm = optimizer.gradient_norm().expect("a step has been taken").into_dyn();
    let all = weights.iter().map(|w| w.tensor().cast::<f32>()).chain([norm]);
    all.map(|tensor| Ok(Output::of(&tensor)?.within(tolerance))).collect()
}

#[derive(Module)]
struct Gpt {
    tokens: Embedding<Const<11>, Const<16>>,
    positions: LearnedPositions<Const<12>, Const<16>>,
    decoder: Decoder<Const<16>, Const<2>, Const<24>>,
    head: Linear<16, 11>,
}

/// The loss of each step with dropout, clipping and AdamW, and the head that they leave.
fn training(device: Device, steps: usize) -> Result<Vec<DynTensor>> {
    let rng = &mut Rng::new(0);
    let (tokens, positions) = (Embedding::new(rng), LearnedPositions::new(rng));
    let mut model = Gpt { tokens, positions, decoder: Decoder::new(2, 0.1, rng), head: Linear::new(rng) };
    model.to_device(device)?;
    let (mut optimizer, mut outputs) = (AdamW::new(3e-3).clip_norm(1.0), Vec::new());
    for _ in 0..steps {
        let text: Vec<u32> = (0..2 * 12).map(|_| rng.below(11) as u32).collect();
        let text = Tensor::<shape![Batch, Seq], u32>::from_vec(text, [2, 12])?.to_device(device)?;
        let (loss, grads) = value_and_grad(&model, |model| {
            let x = model.positions.forward(&model.tokens.forward(&text));
            cross_entropy(&model.head.forward(&model.decoder.forward(&x)), &(&text / 2))
        });
        optimizer.step(&mut model, grads)?;
        outputs.push(loss.into_dyn());
    }
    outputs.push(model.head.weight.tensor().into_dyn());
    Ok(outputs)
}

/// Under mixed precision: convolutions with a norm and a pool, and linear layers with a side that is padded.
fn mixed_layers(device: Device) -> Result<Vec<Output>> {
    let (device, rng) = (device.with_mixed_precision(), &mut Rng::new(0));
    let mut images = (
        Conv2d::<3, 16, 3>::new(rng),
        BatchNorm::<Const<16>>::new(),
        Tanh,
        AvgPool2d::<2>,
        Conv2d::<16, 8, 2>::new(rng),
    );
    let mut rows = (Linear::<24, 1027>::new(rng), Sigmoid, Linear::<1027, 16>::new(rng));
    images.to_device(device).and_then(|()| rows.to_device(device))?;
    let x: Tensor<shape![4, 3, 10, 10]> = normal(&[4, 3, 10, 10], 1, device)?.typed()?;
    let y: Tensor<shape![2, 10, 24]> = normal(&[2, 10, 24], 2, device)?.typed()?;
    let (of_images, mut image_grads) =
        value_and_grad(&images, |model| model.forward(&x).square().mean_all() * 8.0);
    let (of_rows, mut row_grads) =
        value_and_grad(&rows, |model| model.forward(&y).square().mean_all() * 64.0);
    image_grads.eval().and_then(|()| row_grads.eval())?;
    let gradients = |model: &dyn Module, grads: &Grads| {
        Vec::from_iter(model.parameters().iter().filter_map(|(_, param)| grads.get(param)))
    };
    let all = [
        vec![of_images.into_dyn(), of_rows.into_dyn()],
        gradients(&images, &image_grads),
        gradients(&rows, &row_grads),
    ];
    all.concat().iter().map(|tensor| Ok(Output::of(tensor)?.within(2e-2))).collect()
}

/// Steps that write in place, one of which is refused and must change nothing.
fn compiled_training(device: Device) -> Result<Vec<Output>> {
    let rng = &mut Rng::new(0);
    let mut model =
        (Linear::<8, 64>::new(rng), LayerNorm::<Const<64>>::new(), Tanh, Linear::<64, 4>::new(rng));
    model.to_device(device)?;
    let mut optimizer = Sgd::new(0.1).momentum(0.9).clip_norm(1.0);
    let mut step = TrainStep::new(&mut model, &mut optimizer, |model, x: &Tensor<shape![20, 8]>| {
        model.forward(x).square().mean_all()
    });
    let mut outputs = Vec::new();
    for (seed, factor) in (0..).zip([1.0, 1.0, 1.0, f32::NAN, 1.0]) {
        let loss = step.call((normal::<f32>(&[20, 8], seed, device)? * factor).typed::<shape![20, 8]>()?);
        outputs
            .push(loss.map_or_else(|error| Ok(Output::text(&error.to_string())), |loss| Output::of(&loss))?);
        outputs.push(Output::of(&step.model().0.weight.tensor())?);
    }
    Ok(outputs)
}

/// The scores of a small Llama's compiled steps, and its greedy choices.
fn generation(device: Device) -> Result<Vec<Output>> {
    let config = Config::from_json(
        r#"{"model_type": "llama", "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 100}"#,
    )?;
    let mut model = Llama::new(&config, &mut Rng::new(0))?;
    model.set_precision(Precision::BF16)?;
    model.to_device(device)?;
    let mut decode = model.decode(80);
    let mut outputs = Vec::new();
    for len in [62, 1, 1, 1, 1] {
        let tokens = Tokens::from_vec((0..2 * len as u32).map(|at| at * 7 % 50).collect(), [2, len])?;
        outputs.push(Output::of(&decode.step(&tokens.to_device(device)?)?)?);
    }
    let tokens = Generation::new(&model, &[3, 1, 4], 5, Sampling::greedy())?.collect::<Result<Vec<u32>>>()?;
    outputs.push(Output::text(&format!("{tokens:?}")));
    Ok(outputs)
}
