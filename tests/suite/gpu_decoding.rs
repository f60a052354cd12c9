//! The launches of decoding under `+mixed`, in a dry run.

use std::sync::Arc;

use shapewise::KernelProfile;
use shapewise::io::Config;
use shapewise::models::{LanguageModel, Llama, Tokens};
use shapewise::prelude::*;

fn device() -> Device {
    Device::dry("h200").unwrap().with_mixed_precision()
}

fn llama(layers: usize, precision: Precision) -> Result<Arc<dyn LanguageModel>> {
    let config = format!(
        r#"{{"model_type": "llama", "vocab_size": 64, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": {layers},
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}}"#
    );
    let mut model = Llama::new(&Config::from_json(&config)?, &mut Rng::new(0))?;
    model.set_precision(precision)?;
    model.to_device(device())?;
    Ok(Arc::new(model))
}

fn launches_of_a_step(model: &dyn LanguageModel, sequences: usize) -> Result<Vec<KernelProfile>> {
    let (mut decode, tokens) =
        (model.decode(4096), Tokens::on_any_device(vec![1; sequences], [sequences, 1])?);
    decode.step(&tokens).and_then(|_| decode.step(&tokens))?;
    let (logits, profile) = Profile::record(|| decode.step(&tokens));
    logits.map(|_| profile.estimated_launches().to_vec())
}

#[test]
fn a_layer_takes_five_launches_with_no_tail_for_any_format_and_up_to_64_sequences() -> Result<()> {
    for precision in [Precision::BF16, Precision::F16, Precision::Q8, Precision::Q4_0, Precision::Q6K] {
        let model = llama(3, precision)?;
        for sequences in [1, 16, 64] {
            let launches = launches_of_a_step(&*model, sequences)?;
            // From the attention of one layer to that of the next. Only queries, keys and values share a launch.
            let mut layers =
                launches.split(|launch| launch.name.starts_with("paged") && !launch.name.contains("among"));
            let jobs = layers
                .nth(1)
                .unwrap()
                .iter()
                .map(|launch| launch.name.split_once("among ").map(|(_, jobs)| jobs));
            assert_eq!(
                Vec::from_iter(jobs),
                [None, None, None, Some("3 jobs")],
                "{precision}, {sequences}: {launches:#?}"
            );
        }
    }
    Ok(())
}

#[test]
fn more_rows_multiply_decoded_weights_in_the_library() -> Result<()> {
    let launches = launches_of_a_step(&*llama(1, Precision::Q4_0)?, 65)?;
    assert_eq!(
        launches.iter().filter(|launch| launch.library == Some("cuBLASLt")).count(),
        8,
        "{launches:#?}"
    );
    Ok(())
}

#[test]
fn a_token_reads_only_the_experts_that_it_has_chosen() -> Result<()> {
    let mut layer = MixtureOfExperts::<Const<256>, Const<128>, Const<64>>::new(2, &mut Rng::new(0));
    layer.set_precision(Precision::BF16)?;
    layer.to_device(device())?;
    let x = Tensor::<shape![1, 256]>::ones().to_device(device())?;
    let (outcome, profile) = Profile::record(|| layer.forward(&x).eval());
    let bytes: f64 = profile.estimated_launches().iter().map(|launch| launch.bytes).sum();
    // Three matrices of each, and the router in f32.
    let needed = (2 * 3 * 256 * 128 * 2 + 256 * 64 * 4) as f64;
    assert!((needed..1.2 * needed).contains(&bytes), "{bytes} of {needed}");
    outcome
}
