//! An embedding model in the shapes of all-MiniLM-L6-v2, with random weights.

use shapewise::models::encoder::{Embedder, TextBatch};
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::{Run, Setup};

const MINILM: &str = r#"{
    "model_type": "bert", "vocab_size": 30522, "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6,
    "num_attention_heads": 12, "max_position_embeddings": 512
}"#;

/// `minilm_BxL`. With `_onnx` after it, the file that `SHAPEWISE_MINILM_ONNX` names runs instead.
pub fn workload(name: &str, setup: Setup) -> Option<Result<Run>> {
    let name = name.strip_prefix("minilm_")?;
    let (sizes, options) = name.split_once('_').unwrap_or((name, ""));
    let (batch, len) = sizes.split_once('x')?;
    let (batch, len) = (batch.parse().ok()?, len.parse().ok()?);
    let model = match options {
        "" => written(setup.device),
        #[cfg(feature = "onnx")]
        "onnx" => imported(setup.device),
        _ => return None,
    };
    Some(model.and_then(|model| texts(batch, len).map(|texts| Box::new(move || model(&texts)) as Run)))
}

type Model = Box<dyn Fn(&TextBatch) -> Result<()>>;

fn texts(batch: usize, len: usize) -> Result<TextBatch> {
    let text = |row: usize| (0..len).map(|at| ((row * len + at) * 181 % 30522) as u32).collect();
    TextBatch::from_tokens(&(0..batch).map(text).collect::<Vec<Vec<u32>>>(), 0)
}

fn written(device: Device) -> Result<Model> {
    let mut model = Embedder::new(&Config::from_json(MINILM)?, &mut Rng::new(0))?;
    model.to_device(device)?;
    Ok(Box::new(move |texts| model.forward(texts).eval()))
}

#[cfg(feature = "onnx")]
fn imported(device: Device) -> Result<Model> {
    let path = std::env::var_os("SHAPEWISE_MINILM_ONNX")
        .ok_or_else(|| Error::custom("SHAPEWISE_MINILM_ONNX is not set"))?;
    let mut model = shapewise::onnx::Model::open(path)?;
    model.to_device(device)?;
    Ok(Box::new(move |texts| {
        let inputs = [texts.tokens.cast::<i64>(), texts.mask().cast(), texts.type_ids.cast()].map(Into::into);
        model.forward(&inputs)?[0].typed::<Any, f32>()?.eval()
    }))
}
