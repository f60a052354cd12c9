//! Decoding under `+mixed`: products that stream their weights, with the work that they take along, and attention to pages.

use shapewise::models::session::Session;
use shapewise::models::{LanguageModel, Llama, Tokens};
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::check::{Check, Output, normal};

/// Each operand is rounded to bf16 up to twice.
const ALLOWED: f64 = 1e-2;
/// For two layers of such products.
const ALLOWED_IN_A_MODEL: f64 = 2e-2;

pub fn all() -> Vec<Check> {
    use Precision::*;
    let mut checks = Vec::new();
    // `[tokens, depth, columns]`: rows that are aligned or not, a last turn that is short, and more turns than are held.
    let shapes: [(Precision, &[[usize; 3]]); 16] = [
        (BF16, &[[1, 96, 40], [9, 4352, 17], [64, 64, 32]]),
        (F16, &[[3, 320, 24], [70, 32, 16]]),
        (Q8, &[[2, 288, 20]]),
        (Q8_0, &[[1, 4352, 16], [17, 96, 33]]),
        (Q4_0, &[[1, 512, 70], [5, 608, 19], [1, 8448, 16], [70, 64, 24]]),
        (Q4K, &[[8, 512, 18]]),
        (Q5K, &[[1, 256, 16]]),
        (Q6K, &[[4, 768, 17]]),
        (Q4_1, &[[2, 288, 17]]),
        (Q5_0, &[[1, 288, 17]]),
        (Q5_1, &[[3, 256, 16]]),
        (Q2K, &[[1, 512, 17]]),
        (Q3K, &[[2, 768, 17]]),
        (IQ4NL, &[[1, 288, 17]]),
        (IQ4XS, &[[2, 768, 17]]),
        (MXFP4, &[[2, 288, 19]]),
    ];
    for (precision, shapes) in shapes {
        checks.push(Check::new(&format!("streamed_{precision}"), move |device| {
            shapes.iter().map(|&sizes| layer(precision, sizes, device.with_mixed_precision())).collect()
        }));
    }
    checks.extend([
        Check::new("streamed_head", |device| {
            Ok(vec![layer(BF16, [9, 32, 16_390], device.with_mixed_precision())?])
        }),
        Check::new("streamed_decoder", |device| decoder(device.with_mixed_precision())),
        Check::new("streamed_rope", |device| ropes(device.with_mixed_precision())),
        // With any other encoding, a CPU rounds the input to 8 bits.
        Check::new("routed_experts", |device| experts(Q8, device, 3e-5)),
        Check::new("streamed_experts", |device| experts(Q4_0, device.with_mixed_precision(), ALLOWED)),
        Check::new("pages_on_cores", |device| pages(device.with_mixed_precision())),
    ]);
    checks
}

fn dense(precision: Precision, [depth, cols]: [usize; 2], device: Device) -> Result<Dense<Dyn, Dyn>> {
    let mut layer = Dense::new_sized(Dyn::size(depth), Dyn::size(cols), &mut Rng::new(0));
    layer.set_precision(precision)?;
    layer.to_device(device).map(|()| layer)
}

fn layer(precision: Precision, [tokens, depth, cols]: [usize; 3], device: Device) -> Result<Output> {
    let x = normal::<f32>(&[tokens, depth], 1, device)?;
    Ok(Output::of(&dense(precision, [depth, cols], device)?.forward(&x))?.within(ALLOWED))
}

/// Pairs that lie in one strip, and in its two halves.
fn ropes(device: Device) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for (pairing, head_dim) in [
        (Pairing::Interleaved, 8),
        (Pairing::HalfSplit, 8),
        (Pairing::HalfSplit, 24),
        (Pairing::HalfSplit, 48),
    ] {
        let rotation = Rotary::new_sized(Dyn::size(head_dim), 100.0, pairing).at(3, 2);
        let x = normal::<f32>(&[2, 32], 1, device)?;
        let heads = dense(Precision::BF16, [32, 2 * head_dim], device)?
            .forward(&x)
            .reshape_sized(Sizes::any([2, 2, head_dim]));
        outputs.push(Output::of(&rotation.along::<0, _>(&heads))?.within(ALLOWED));
    }
    Ok(outputs)
}

/// Norms that are split, a gate, ropes and writes to pages, in a session and in a batch of 20.
fn decoder(device: Device) -> Result<Vec<Output>> {
    let config = Config::from_json(
        r#"{"model_type": "qwen2", "vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
            "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 100}"#,
    )?;
    let mut outputs = Vec::new();
    for precision in [Precision::BF16, Precision::Q4_0] {
        let mut model = Llama::new(&config, &mut Rng::new(0))?;
        model.set_precision(precision)?;
        model.to_device(device)?;
        let mut decode = model.decode(2);
        for first in [0, 20] {
            outputs.push(Output::of(
                &decode.step(&Tokens::on_any_device((first..first + 20).collect(), [20, 1])?)?,
            )?);
        }
        drop(decode);
        let mut session = Session::new(std::sync::Arc::new(model)).cache_in(Precision::F16)?;
        for tokens in [&[1, 2, 3][..], &[4], &[5]] {
            session.push(tokens)?;
            outputs.push(Output::of(&DynTensor::from_vec(session.scores()?, [50])?)?);
        }
    }
    Ok(outputs.into_iter().map(|output| output.within(ALLOWED_IN_A_MODEL)).collect())
}

/// A token alone, and so many that an expert's run is cut. The router stays in f32, since it has few outputs.
fn experts(quantized: Precision, device: Device, allowed: f64) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for (precision, tokens) in [(quantized, 1), (Precision::BF16, 9), (Precision::F32, 30), (quantized, 75)] {
        let mut layer = MixtureOfExperts::<Const<32>, Const<64>, Const<3>>::new(2, &mut Rng::new(0));
        layer.set_precision(precision)?;
        layer.to_device(device)?;
        outputs.push(Output::of(&layer.forward(&normal::<f32>(&[tokens, 32], 1, device)?))?.within(allowed));
    }
    Ok(outputs)
}

/// For `[heads, key heads, their width, that of the values]`, with enough keys for several splits.
fn pages(device: Device) -> Result<Vec<Output>> {
    const CAPACITY: usize = 600;
    let mut outputs = Vec::new();
    for (case, [heads, kv_heads, width, value_width]) in
        [[8, 1, 16, 64], [3, 1, 48, 16], [2, 2, 32, 96]].into_iter().enumerate()
    {
        let mut cache = KvCache::new(CAPACITY);
        for (seed, [queries, keys]) in (0..).step_by(4).zip([[1, 5], [2, 540]]) {
            let q = normal::<f32>(&[heads, queries, width], seed, device)?;
            let k = normal::<f32>(&[kv_heads, keys, width], seed + 1, device)?;
            let v = normal::<f32>(&[kv_heads, keys, value_width], seed + 2, device)?;
            let options = match case {
                0 => AttentionOptions::new().into_dyn(),
                1 => AttentionOptions::new().window(300).soft_cap(2.0).into_dyn(),
                _ => AttentionOptions::new()
                    .bias(&normal::<f32>(&[heads, queries, CAPACITY], seed + 3, device)?)
                    .into_dyn(),
            };
            outputs.push(Output::of(&cache.attend_with(&q, &k, &v, &options))?.within(ALLOWED));
        }
    }
    Ok(outputs)
}
