//! The workloads of pretrained models. Time does not depend on the weights' values, so they are random, in the
//! shapes of SmolLM2-135M, Llama-3.2-1B and GPT-2, and nothing is downloaded.

use std::hint::black_box;
use std::sync::Arc;

use rayon::prelude::*;
use shapewise::models::session::{Event, Request, Session, SessionBatch};
use shapewise::models::*;
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::{Run, Setup, steps};

#[allow(dead_code, reason = "it has a `main` of its own")]
#[path = "../../examples/mistral.rs"]
mod mistral;

const SMOLLM2: &str = r#"{
    "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192, "tie_word_embeddings": true,
    "rms_norm_eps": 1e-6
}"#;
const LLAMA_1B: &str = r#"{
    "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "tie_word_embeddings": true,
    "rms_norm_eps": 1e-6
}"#;
const GPT2: &str = r#"{
    "model_type": "gpt2", "vocab_size": 50304, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
    "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0
}"#;
const DECODED: usize = 64;

/// What one run's time is divided by: decoding is reported by the token.
pub fn units(name: &str) -> f64 {
    if name.contains("decode_") || name.contains("sample_") { DECODED as f64 } else { 1.0 }
}

fn is_cpu(device: Device) -> bool {
    device.to_string().starts_with("cpu")
}

/// `q8` and `q4` stand for the fastest precision of that width. GGUF's other names lack their underscore, as in `q4k`.
fn precision(name: &str, device: Device) -> Option<Precision> {
    match name {
        "q8" if is_cpu(device) => Some(Precision::Q8_0),
        "q4" => Some(Precision::Q4_0),
        _ => {
            let with_underscore = |at: usize| format!("{}_{}", name.get(..at)?, name.get(at..)?).parse().ok();
            name.parse().ok().or_else(|| (1..name.len()).find_map(with_underscore))
        }
    }
}

/// `decode_P`, `decode_P_bN`, `decode_P_dN`, `own_decode_P_bN`, `sample_P`, `prompt_N`, `prompt_N_P`, `lora_N`, `gpt2_train_bN` or
/// `read_MB`, for a precision `P`. All but the last two may follow `llama1b_`.
pub fn workload(name: &str, setup: Setup) -> Option<Result<Run>> {
    let device = setup.device;
    let (config, name) = name.strip_prefix("llama1b_").map_or((SMOLLM2, name), |rest| (LLAMA_1B, rest));
    let model = |name| Some(llama(config, precision(name, device)?, device));
    let greedy = |max_tokens| Request::new(max_tokens, Sampling::greedy());
    let generate = |model: Result<Llama>, lengths, request| generate(model?, lengths, request);
    Some(match name.split('_').collect::<Vec<_>>()[..] {
        ["decode", precision] => generate(model(precision)?, [0, 1], greedy(DECODED)),
        ["decode", precision, depth] if depth.starts_with('d') => {
            generate(model(precision)?, [depth[1..].parse().ok()?, 1], greedy(DECODED))
        }
        ["decode", precision, batch] => {
            let batch = batch.strip_prefix('b')?.parse().ok()?;
            model(precision)?.and_then(|model| decode_together(model, batch))
        }
        ["own", "decode", name, batch] => {
            let (precision, batch) = (precision(name, device)?, batch.strip_prefix('b')?.parse().ok()?);
            own_model(config, precision, device).and_then(|model| decode_together(model, batch))
        }
        ["sample", precision] => {
            let sampling = Sampling::temperature(0.8).top_k(40).top_p(0.95);
            generate(model(precision)?, [0, 1], Request::new(DECODED, sampling).seed(0))
        }
        ["prompt", len] => generate(model("f32")?, [0, len.parse().ok()?], greedy(1)),
        ["prompt", len, precision] => generate(model(precision)?, [0, len.parse().ok()?], greedy(1)),
        ["lora", len] => lora(config, len.parse().ok()?, setup),
        ["gpt2", "train", batch] => gpt2(batch.strip_prefix('b')?.parse().ok()?, setup),
        ["read", megabytes] => Ok(read(megabytes.parse().ok()?)),
        _ => return None,
    })
}

fn llama(config: &str, precision: Precision, device: Device) -> Result<Llama> {
    prepared(Llama::new(&Config::from_json(config)?, &mut Rng::new(0))?, precision, device)
}

/// The same sizes from public layers. Its head has weights of its own, of which a step reads as many.
fn own_model(config: &str, precision: Precision, device: Device) -> Result<mistral::Mistral> {
    prepared(mistral::Mistral::new(&Config::from_json(config)?, &mut Rng::new(0))?, precision, device)
}

fn prepared<M: Module>(mut model: M, precision: Precision, device: Device) -> Result<M> {
    let rng = &mut Rng::new(0);
    for (_, mut param) in model.parameters() {
        let sizes = param.tensor().sizes();
        param.set(&if sizes.len() == 2 { Init::XavierUniform } else { Init::Ones }.tensor(sizes, rng))?;
    }
    model.set_precision(precision)?;
    model.to_device(device).map(|()| model)
}

fn tokens(len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| at * 181 % 49152).collect()
}

/// With a cache of f16, as llama.cpp has.
fn empty_session(model: Arc<dyn LanguageModel>) -> Result<Session> {
    Session::new(model).cache_in(Precision::F16)
}

/// The first `context` tokens are read beforehand, and a run reads the `prompt` that follows them.
fn generate(model: Llama, [context, prompt]: [usize; 2], request: Request) -> Result<Run> {
    let prompt = tokens(prompt);
    let mut start = empty_session(Arc::new(model))?;
    start.push(&tokens(context))?;
    start.prefill()?;
    Ok(Box::new(move || {
        let mut session = start.fork();
        session.push(&prompt)?;
        session.generate(request.clone()).try_for_each(|token| token.map(drop))
    }))
}

fn decode_together(model: impl LanguageModel + 'static, sequences: usize) -> Result<Run> {
    let model: Arc<dyn LanguageModel> = Arc::new(model);
    let empty = empty_session(model.clone())?;
    let mut batch = SessionBatch::new(model);
    Ok(Box::new(move || {
        for first in tokens(sequences) {
            let mut session = empty.fork();
            session.push(&[first])?;
            batch.join(session, Request::new(DECODED, Sampling::greedy()));
        }
        while !batch.is_empty() {
            for event in batch.step()? {
                if let Event::Finished(_, _, ending) = event {
                    ending?;
                }
            }
        }
        Ok(())
    }))
}

fn lora(config: &str, len: usize, setup: Setup) -> Result<Run> {
    let (mut model, tokens) = (
        llama(config, Precision::F32, setup.device)?,
        Tokens::from_vec(tokens(len + 1), [1, len + 1])?.to_device(setup.device)?,
    );
    Lora::new(8).attach(&mut model, &mut Rng::new(0))?;
    steps(model, setup, AdamW::new(5e-4).clip_norm(1.0), tokens, loss)
}

fn gpt2(batch: usize, setup: Setup) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let model = Gpt2::new(&Config::from_json(GPT2)?, rng)?;
    for (_, mut param) in model.parameters() {
        let sizes = param.tensor().sizes();
        if sizes.len() == 2 {
            param.set(&Init::Normal(0.02).tensor(sizes, rng))?;
        }
    }
    let len = model.context() + 1;
    let tokens = Tokens::from_vec(tokens(batch * len), [batch, len])?.to_device(setup.device)?;
    steps(model, setup, AdamW::new(3e-4).clip_norm(1.0), tokens, loss)
}

fn loss(model: &impl LanguageModel, tokens: &Tokens) -> Tensor<shape![]> {
    model.loss(tokens).expect("the tokens fit")
}

/// Reads memory on all threads, for the bandwidth that decoding is held against.
fn read(megabytes: usize) -> Run {
    let words: Vec<u64> = (0..(megabytes as u64) << 17).collect();
    Box::new(move || {
        // Several streams a thread keep more loads in flight than one.
        let sum = |part: &[u64]| {
            let (lines, mut sums) = (part.as_chunks::<8>().0, [0u64; 8]);
            for at in 0..lines.len() / 4 {
                for line in (0..4).map(|stream| &lines[stream * (lines.len() / 4) + at]) {
                    sums = std::array::from_fn(|lane| sums[lane] ^ line[lane]);
                }
            }
            black_box(sums);
        };
        words.par_chunks(1 << 19).for_each(sum);
        Ok(())
    })
}
