//! GGUF files that llama.cpp wrote (`tests/fixtures/make_gguf.py`), and damaged ones.

use std::path::PathBuf;

use shapewise::io::TensorFile;
use shapewise::models::*;
use shapewise::prelude::*;
use shapewise::shape::Dyn;

use crate::common::*;
use crate::decoders::{assert_stored, expected, load};
use crate::models::model_fixture;

const INTEGER: [Precision; 13] = {
    use Precision::*;
    [Q8_0, Q4_0, Q4K, Q5K, Q6K, Q4_1, Q5_0, Q5_1, Q2K, Q3K, IQ4NL, IQ4XS, MXFP4]
};

pub fn gguf_fixture(name: &str) -> PathBuf {
    fixture_file("../gguf").join(name)
}

#[test]
fn each_architecture_has_the_logits_of_the_model_that_was_converted() -> Result<()> {
    for name in ["llama", "qwen2", "qwen3", "qwen3_moe", "smollm3", "gemma2", "gemma3", "phi3"] {
        let file = TensorFile::open(model_fixture(&format!("{name}.safetensors")))
            .unwrap_or_else(|_| expected(name));
        let model = load(gguf_fixture(&format!("{name}.gguf")))?;
        assert_stored(&model.forward(&file.get("tokens")?), &file, "logits");
    }
    Ok(())
}

#[test]
fn each_type_decodes_as_in_pythons_package() -> Result<()> {
    let file = TensorFile::open(gguf_fixture("quantized.gguf"))?;
    let wanted = TensorFile::open(gguf_fixture("quantized.safetensors"))?;
    let listing: String = file.entries().iter().map(|entry| format!("{entry}\n")).collect();
    assert_contains(&listing, &[" f32 ", " bf16 ", " q8_0 ", " q4_0 ", " q4_k ", " q5_k ", " q6_k "]);
    for entry in file.entries() {
        let last_rows = values(&wanted.get::<Any, f32>(entry.name())?);
        let all = values(&file.get::<Any, f32>(entry.name())?);
        assert_near(entry.name(), &all[all.len() - last_rows.len()..], &last_rows, 0., 1e-6);
    }
    Ok(())
}

#[test]
fn any_block_of_each_type_decodes_to_the_bits_of_pythons_package() -> Result<()> {
    let file = TensorFile::open(gguf_fixture("types.gguf"))?;
    let wanted = TensorFile::open(gguf_fixture("types.safetensors"))?;
    for precision in INTEGER {
        let name = format!("{precision}.weight");
        let bits = |file: &TensorFile| -> Result<Vec<u32>> {
            Ok(file.get::<shape![2, 512], f32>(&name)?.to_vec()?.into_iter().map(f32::to_bits).collect())
        };
        assert_eq!(bits(&file)?, bits(&wanted)?, "{precision}");
    }
    Ok(())
}

#[test]
fn a_quantized_model_scores_as_transformers_does_on_its_dequantized_weights() -> Result<()> {
    let files = ModelFiles::open(gguf_fixture("quantized.gguf"))?;
    let wanted = TensorFile::open(gguf_fixture("quantized.safetensors"))?;
    let tokens: Tokens = wanted.get("tokens")?;
    assert_stored(&load_language_model(&files, Precision::F32)?.forward(&tokens), &wanted, "logits");
    let mut model = load_language_model(&files, Precision::Stored)?;
    assert_contains(&model.summary(), &["frozen, q4_k", "frozen, q6_k", "frozen, bf16"]);
    for device in cpus() {
        model.to_device(device)?;
        let loss = model.loss(&on(device, &tokens))?;
        assert_near(&device.to_string(), &values(&loss), &values(&wanted.get::<Any, f32>("loss")?), 0.02, 0.);
    }
    Ok(())
}

#[test]
fn lora_trains_beside_four_bits() -> Result<()> {
    let files = ModelFiles::open(gguf_fixture("quantized.gguf"))?;
    let tokens: Tokens = TensorFile::open(gguf_fixture("quantized.safetensors"))?.get("tokens")?;
    for precision in [Precision::Stored, Precision::Q4_0] {
        let (mut model, mut optimizer) = (load_language_model(&files, precision)?, AdamW::new(0.01));
        let before = model.loss(&tokens)?.item()?;
        Lora::new(2).attach(&mut model, &mut Rng::new(0))?;
        for _ in 0..5 {
            let (_, grads) = value_and_grad(&model, |model| model.loss(&tokens).unwrap());
            optimizer.step(&mut model, grads)?;
        }
        assert!(model.loss(&tokens)?.item()? < before - 1.);
    }
    Ok(())
}

#[test]
fn quantizing_loses_no_more_than_llama_cpps_formats_should() -> Result<()> {
    let exact = normal(&[16, 512], &mut Rng::new(0));
    // A uniform grid of b bits over about 4.2 standard deviations errs by 4.2 / 2^b / sqrt(12) of one.
    // MXFP4's levels are not evenly spaced, and its scale is a power of two: its error is known to be 0.11.
    let bits = [8., 4., 4., 5., 6., 4., 5., 5., 2., 3., 4., 4., 3.5];
    for (precision, bits) in INTEGER.into_iter().zip(bits) {
        let mut table = Embedding::new_sized(Dyn::size(16), Dyn::size(512), &mut Rng::new(0));
        table.set_precision(precision)?;
        table.weight.set(&exact.fit())?;
        let error = (table.weight.tensor().into_dyn() - &exact).square().mean_all().sqrt().item()?;
        let expected = 4.2 / 2f32.powf(bits) / 12f32.sqrt();
        assert!(error < 1.25 * expected && error > 0.5 * expected, "{precision} errs by {error}");
        assert_contains(&table.summary(), &[&format!("frozen, {precision}")]);
    }
    Ok(())
}

#[test]
fn integer_products_are_exact_for_inputs_that_eight_bits_hold() -> Result<()> {
    let rng = &mut Rng::new(0);
    let sizes =
        [[1, 256, 37], [2, 512, 5], [4, 256, 64], [5, 768, 1], [23, 256, 70], [270, 256, 33], [3, 96, 40]];
    for ([rows, inputs, outputs], precision) in
        sizes.into_iter().flat_map(|sizes| INTEGER.map(|p| (sizes, p)))
    {
        let mut layer = Dense::new_sized(Dyn::size(inputs), Dyn::size(outputs), rng);
        layer.set_precision(precision)?;
        // Each 32 have a scale of their own, and one value of 127 times that beside a 0.
        let value = |at: usize| {
            let steps = [127., 0.].get(at % 32).copied().unwrap_or_else(|| rng.below(127) as f32 - 63.);
            steps / [128., 1024., 32.][at / 32 % 3]
        };
        let x = tensor(&(0..rows * inputs).map(value).collect::<Vec<_>>(), &[rows, inputs]);
        let weights = layer.weight.tensor().into_dyn().cast::<f64>().transpose::<0, 1>();
        let wanted =
            values(&(x.cast().matmul(&weights) + layer.bias.as_ref().unwrap().tensor().cast::<f64>()).relu());
        for device in devices().into_iter().filter(|&device| device != Device::reference() || rows < 10) {
            layer.to_device(device)?;
            let name = format!("{rows}x{inputs}x{outputs} in {precision} on {device}");
            assert_near(&name, &values(&layer.forward(&on(device, &x)).relu()), &wanted, 2e-5, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn integer_products_of_any_input_are_close_and_the_same_for_any_number_of_rows() -> Result<()> {
    let rng = &mut Rng::new(0);
    // The largest weights and inputs throughout, which would overflow a sum of 16 bits, and then random ones.
    let x = Tensor::cat_all::<0, Dyn>(&[tensor(&[1f32; 256], &[1, 256]), normal(&[18, 256], rng)]);
    let exact = Tensor::cat_all::<0, Dyn>(&[tensor(&[1f32; 256], &[1, 256]), normal(&[40, 256], rng)]);
    for (precision, device) in
        INTEGER.into_iter().flat_map(|p| cpus().into_iter().map(move |device| (p, device)))
    {
        let mut layer = Dense::new_sized(Dyn::size(256), Dyn::size(41), rng).without_bias();
        layer.set_precision(precision)?;
        layer.weight.set(&exact.fit())?;
        let wanted =
            x.cast::<f64>().matmul(&layer.weight.tensor().into_dyn().cast::<f64>().transpose::<0, 1>());
        layer.to_device(device)?;
        let product = |x: &DynTensor| values(&layer.forward(&on(device, x)));
        assert!(relative_error(&product(&x), &values(&wanted)) < 0.01, "{precision} on {device}");
        let singly: Vec<f64> =
            (0..19).flat_map(|row| product(&x.narrow_sized::<0, _>(row, Dyn::size(1)))).collect();
        assert_eq!(singly, product(&x), "{precision} on {device}");
        assert!(
            product(&tensor(&[[0.; 255].as_slice(), &[f32::NAN]].concat(), &[1, 256]))
                .iter()
                .all(|y| y.is_nan())
        );
    }
    Ok(())
}

/// The fixture with bytes written over those that lie `skip` after the end of `landmark`.
fn patched(name: &str, landmark: &str, skip: usize, new: &[u8]) -> PathBuf {
    let mut bytes = std::fs::read(gguf_fixture(name)).unwrap();
    let at = bytes.windows(landmark.len()).position(|window| window == landmark.as_bytes()).unwrap();
    bytes[at + landmark.len() + skip..][..new.len()].copy_from_slice(new);
    let path = folder("patched_gguf").join("model.gguf");
    std::fs::write(&path, bytes).map(|()| path).unwrap()
}

#[test]
fn what_a_header_claims_is_checked_and_what_is_not_implemented_is_named() {
    let huge = (1u64 << 60).to_le_bytes();
    let cases: [(&str, usize, &[u8], &str); 11] = [
        ("GGUF", 0, &[1], "GGUF version 1"),
        ("GGUF", 0, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 4, &huge, "truncated or damaged"),
        ("GGUF", 12, &huge, "truncated or damaged"),
        ("tokenizer.ggml.tokens", 8, &huge, "truncated or damaged"),
        ("general.architecture", 12, b"bloom", "the architecture `bloom` is not supported"),
        ("attn_q.weight", 0, &[9], "9 axes"),
        ("attn_q.weight", 4, &[1], "no whole blocks of q4_k"),
        ("attn_q.weight", 12, &(1u64 << 40).to_le_bytes(), "reaches past its end"),
        ("attn_q.weight", 20, &[16], "`blk.0.attn_q.weight` has the type IQ2_XXS, which is not implemented"),
        ("llama.attention.head_count", 4, &[0], "`num_attention_heads` must be"),
    ];
    for (landmark, skip, new, cause) in cases {
        assert_contains(
            &error_message(load(patched("quantized.gguf", landmark, skip, new))),
            &["model.gguf", cause],
        );
    }
    let not_gguf = model_fixture("llama.safetensors");
    assert_contains(
        &error_message(ModelFiles::open(not_gguf)),
        &["neither a model's folder nor a GGUF file"],
    );
}

#[test]
fn no_damage_to_a_header_panics() {
    let (whole, rng) = (std::fs::read(gguf_fixture("qwen3_moe.gguf")).unwrap(), &mut Rng::new(0));
    let mut refused = 0;
    for round in 0..300 {
        let mut bytes = whole.clone();
        match round % 10 {
            0 => bytes.truncate(rng.below(whole.len() - 32)),
            _ => bytes[rng.below(2500)] = pick(&[0, 1, 2, 8, 12, 255], rng),
        }
        // A new file each time, since a model may still have the last one mapped.
        let path = folder("damaged_gguf").join("model.gguf");
        std::fs::write(&path, bytes).unwrap();
        let outcome = ModelFiles::open(path).and_then(|files| load_language_model(&files, Precision::Stored));
        assert!(outcome.is_err() || round % 10 != 0);
        refused += usize::from(outcome.is_err());
    }
    assert!(refused > 150, "{refused}");
}
