//! A model as a folder that transformers loads.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::Value;

use super::folder::CONFIG;
use super::{ModelFiles, decoder, gpt2};
use crate::Module;
use crate::error::{Error, Result};
use crate::io::{NamedTensors, replace};
use crate::ir::DType;
use crate::nn::Lora;

/// What goes with a model as it is.
const COMPANIONS: [&str; 17] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "normalizer.json",
    "preprocessor_config.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];

pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, &mut |file| file.write_all(bytes))
}

pub(super) fn write_json(path: &Path, value: &Value) -> Result<()> {
    write(path, format!("{value:#}\n").as_bytes())
}

impl ModelFiles {
    /// Saves a model that was loaded from these files as a folder like theirs, with their config and tokenizer.
    /// [`open`](Self::open) and transformers both load it.
    ///
    /// Adapters are merged into what is written, and the model keeps them. Merged and quantized weights are written as f32.
    /// The tokenizer of a GGUF file is written only with the feature `pretrained`.
    ///
    /// # Errors
    /// If the folder has files of another model that these would not replace, or a file cannot be fetched, read or
    /// written. Each is replaced whole or not at all.
    pub fn save<M: Module + ?Sized>(&self, folder: impl AsRef<Path>, model: &M) -> Result<()> {
        let folder = folder.as_ref();
        let mut weights = decoder::layout::as_theirs(Lora::merged_weights(model));
        if self.is_of("gpt2") {
            weights = weights.into_iter().map(gpt2::as_theirs).collect();
        }
        // transformers converts the weights to the type that the config names.
        let mut types = weights.iter().filter(|(_, node)| node.rank() > 1).map(|(_, node)| node.dtype());
        let dtype = match types.next().filter(|&first| types.all(|other| other == first)) {
            Some(DType::BF16) => "bfloat16",
            Some(DType::F16) => "float16",
            _ => "float32",
        };
        let config = self.config().clone().set("dtype", dtype).set("torch_dtype", dtype).parse()?;

        let companions = self.companions()?;
        let is_stray =
            |name: &&str| companions.iter().all(|(own, _)| own != name) && folder.join(name).exists();
        if let Some(stray) = COMPANIONS.into_iter().find(is_stray) {
            return Err(Error::file(
                folder,
                format!("nothing was written: its {stray} belongs to another model"),
            ));
        }
        let mut tensors = NamedTensors::new().with_metadata("format", "pt");
        weights.into_iter().for_each(|(name, node)| tensors.push(name, node));
        tensors.save_safetensors(folder.join("model.safetensors"))?;
        companions.iter().try_for_each(|(name, bytes)| write(&folder.join(name), bytes))?;
        write_json(&folder.join(CONFIG), &config)
    }

    /// The names and the contents of its other files.
    fn companions(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        #[cfg(feature = "pretrained")]
        if self.gguf().is_some_and(|gguf| gguf.metadata.items("tokenizer.ggml.tokens").len() > 0) {
            return super::text::as_files(self);
        }
        let mut companions = Vec::new();
        for name in COMPANIONS {
            if let Some(path) = self.optional(name)? {
                companions.push((name, fs::read(&path).map_err(Error::io("read", &path))?));
            }
        }
        Ok(companions)
    }
}
