//! The flags that choose a language model.

use std::path::{Path, PathBuf};

use clap::Args;
use shapewise::models::{LanguageModel, ModelFiles, load_language_model, peft};
use shapewise::prelude::*;

#[derive(Args)]
pub struct Model {
    /// A name on the Hugging Face hub, such as HuggingFaceTB/SmolLM2-135M-Instruct, a folder, or a GGUF file
    #[arg(long, value_name = "NAME_OR_PATH")]
    model: PathBuf,
    /// How the weights are kept: f32, bf16, f16, q8, q4, or a type of GGUF such as q8_0 or q4_k [default: f32, or as in the GGUF file]
    #[arg(long, value_parser = weights)]
    weights: Option<Precision>,
    /// LoRA adapters: a file from the example `finetune`, or PEFT's folder
    #[arg(long, value_name = "PATH")]
    adapter: Option<PathBuf>,
    #[command(flatten)]
    pub on: super::On,
}

/// `q4` stands for the fastest precision of 4 bits.
pub fn weights(name: &str) -> Result<Precision> {
    if name.eq_ignore_ascii_case("q4") { Ok(Precision::Q4_0) } else { name.parse() }
}

/// What was chosen, or else the default for that model.
pub fn precision(chosen: Option<Precision>, model: &Path) -> Precision {
    let is_gguf = model.is_file() || !model.is_dir() && model.to_string_lossy().contains(".gguf");
    chosen.unwrap_or(if is_gguf { Precision::Stored } else { Precision::F32 })
}

impl Model {
    /// As the command line has it.
    pub fn name(&self) -> String {
        self.model.display().to_string()
    }

    pub fn open(&self) -> Result<ModelFiles> {
        ModelFiles::open(&self.model)
    }

    pub fn load(&self, files: &ModelFiles) -> Result<Box<dyn LanguageModel>> {
        let precision = precision(self.weights, &self.model);
        let mut model = load_language_model(files, precision)?;
        if let Some(path) = &self.adapter {
            if path.join("adapter_config.json").exists() {
                peft::load(path, &mut model, files)?;
            } else {
                Lora::load(path, &mut model)?;
            }
            // Merging would widen weights of fewer bits to f32.
            if precision == Precision::F32 {
                Lora::merge(&mut model)?;
            }
        }
        model.to_device(self.on.device).map(|()| model)
    }
}
