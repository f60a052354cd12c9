//! A model as a folder that transformers loads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::companions::{self, Companions};
use super::fields::Fields;
use super::folder::CONFIG;
use super::{ModelFiles, decoder, gpt2, peft};
use crate::error::{Error, Result};
use crate::io::folder::Folder;
use crate::io::{Config, NamedTensors, files_of_index};
use crate::nn::Lora;
use crate::nn::lora::{Layer, Part};
use crate::shape::Any;
use crate::{DType, DynTensor, Module};

const WEIGHTS: &str = "model.safetensors";

/// The kinds of model that are loaded with a head of one's choice, and how the names of their classes begin.
const CLASSES: [[&str; 2]; 9] = [
    ["bert", "Bert"],
    ["distilbert", "DistilBert"],
    ["roberta", "Roberta"],
    ["xlm-roberta", "XLMRoberta"],
    ["mpnet", "MPNet"],
    ["modernbert", "ModernBert"],
    ["vit", "ViT"],
    ["dinov2", "Dinov2"],
    ["resnet", "ResNet"],
];

/// transformers' `base_model_prefix`, which a file may have before its names or not. For other kinds it is `model.`.
const BASE_PREFIXES: [[&str; 2]; 10] = [
    ["bert", "bert."],
    ["distilbert", "distilbert."],
    ["roberta", "roberta."],
    ["xlm-roberta", "roberta."],
    ["mpnet", "mpnet."],
    ["vit", "vit."],
    ["dinov2", "dinov2."],
    ["resnet", "resnet."],
    ["gpt2", "transformer."],
    ["mamba", "backbone."],
];

pub(super) fn json_file(value: &Value) -> Vec<u8> {
    format!("{value:#}\n").into()
}

/// The class in transformers of a model with these `parts`. It may have another head than `files` have.
pub(super) fn class_of(files: &ModelFiles, parts: &[Part]) -> Option<String> {
    let has = |path: &str| parts.iter().any(|part| part.paths[0] == path);
    let in_files = || files.config().or("architectures", Vec::<String>::new()).ok()?.into_iter().next();
    let Some([kind, start]) = CLASSES.iter().find(|[kind, _]| files.is_of(kind)) else { return in_files() };
    let end = if matches!(*kind, "vit" | "dinov2" | "resnet") {
        if has("classifier.weight") || has("classifier.1.weight") {
            "ForImageClassification"
        } else {
            "Model"
        }
    } else if has("embeddings.word_embeddings.weight") || has("embeddings.tok_embeddings.weight") {
        "Model"
    } else if *kind == "modernbert" {
        // All its heads have the same parts.
        return in_files();
    } else if has("qa_outputs.weight") {
        "ForQuestionAnswering"
    } else if has("bert.pooler.dense.weight")
        || has("pre_classifier.weight")
        || has("classifier.out_proj.weight")
    {
        "ForSequenceClassification"
    } else if has("classifier.weight") {
        "ForTokenClassification"
    } else {
        return in_files();
    };
    Some(format!("{start}{end}"))
}

impl ModelFiles {
    /// Saves a model that was loaded from these files as a folder like theirs, with their config, tokenizer and other
    /// settings. [`open`](Self::open) and transformers both load it. It may be the folder that they came from.
    ///
    /// Adapters are merged into what is written, and the model keeps them. Merged and quantized weights are written as f32.
    /// The tokenizer of a GGUF file is written only with the feature `tokenizers`.
    ///
    /// # Errors
    /// If the folder has files of another model that these would not replace, `model` has theirs only as a field, or a file
    /// cannot be fetched, read or written. The folder is then as it was.
    pub fn save<M: Module + ?Sized>(&self, folder: impl AsRef<Path>, model: &M) -> Result<()> {
        let folder = folder.as_ref();
        let companions = companions::read(self)?;
        refuse_strays(folder, &companions)?;

        let (weights, parts) = (Lora::merged_weights(model), Part::all(model));
        self.refuse_wrapper(&parts, folder)?;
        let dtype = dtype_of(&weights, &parts);
        let mut weights = decoder::layout::as_theirs(weights, self)?;
        if self.is_of("gpt2") {
            weights = weights.renamed(|name| Some(gpt2::their_name(name))).transposed(gpt2::is_transposed);
        }
        let mut config = self.config().without(&["transformers_weights", "quantization_config"]);
        config = set_throughout(set_throughout(config, "dtype", dtype), "torch_dtype", dtype);
        if let Some(class) = class_of(self, &parts) {
            if matches!(
                &class[..],
                "BertModel" | "RobertaModel" | "XLMRobertaModel" | "MPNetModel" | "ViTModel"
            ) {
                weights = self.with_pooler(weights)?;
            }
            config = config.set("architectures", [class]);
        }
        // T5 is untied by its weights alone, and this key would change the scale of its logits.
        let is_untied = |layer: &Layer| layer.is_untied || layer.is_shared && layer.adapter.is_some();
        if !self.is_of("t5") && Layer::all(model).iter().any(is_untied) {
            config = set_throughout(config, "tie_word_embeddings", false);
        }

        let files = Folder {
            config: (CONFIG, json_file(&config.parse()?)),
            weights: (WEIGHTS, weights.with_metadata("format", "pt")),
            others: companions.into_iter().collect(),
            obsolete: files_of_index(folder, WEIGHTS),
        };
        files.save(folder)
    }

    /// Fails if the model of these files is only a field of the one with `parts`, since no reader would find its weights.
    pub(super) fn refuse_wrapper(&self, parts: &[Part], folder: &Path) -> Result<()> {
        let Ok(file) = self.weights() else { return Ok(()) };
        let prefix =
            BASE_PREFIXES.iter().find(|[kind, _]| self.is_of(kind)).map_or("model.", |[_, prefix]| prefix);
        let bare = |name: &str| name.strip_prefix(prefix).unwrap_or(name).to_owned();
        let ours = |name: &str| if self.is_of("gpt2") { gpt2::our_name(&bare(name)) } else { bare(name) };
        let known: BTreeSet<String> = file.entries().iter().map(|entry| ours(entry.name())).collect();
        let paths: Vec<&String> = parts.iter().flat_map(|part| &part.paths).collect();
        let is_known = |path: &str| known.contains(&bare(path));
        // How many of the files' names each field has.
        let mut fields = BTreeMap::<&str, usize>::new();
        for path in paths.iter().filter(|path| !is_known(path)) {
            if let Some((dot, _)) = path.match_indices('.').find(|(dot, _)| is_known(&path[dot + 1..])) {
                *fields.entry(&path[..dot]).or_default() += 1;
            }
        }
        // A few match by chance, as a block's `norm.weight` does.
        let Some((field, _)) = fields.iter().find(|&(_, &count)| 4 * count > paths.len()) else {
            return Ok(());
        };
        let problem = format!(
            "the weights of these files lie under `{field}`, where no reader would find them; save that field, or the whole with `save_weights`"
        );
        Err(Error::file(folder, problem))
    }

    /// An encoder here has no pooler, and transformers would make up a random one.
    fn with_pooler(&self, mut weights: NamedTensors) -> Result<NamedTensors> {
        // A model that was built from the config alone may have no weights to take one from.
        let Ok(file) = self.weights() else { return Ok(weights) };
        for name in ["pooler.dense.weight", "pooler.dense.bias"] {
            if weights.list().all(|(own, ..)| own != name)
                && let Some(entry) = file.entries().iter().find(|entry| entry.name().ends_with(name))
            {
                // A copy, since the file may be replaced while this is saved.
                let values = file.get::<Any, f32>(entry.name())?.to_vec()?;
                weights = weights.with(name, &DynTensor::from_vec(values, entry.sizes())?);
            }
        }
        Ok(weights)
    }
}

/// transformers may load a text model by its `text_config` alone, so that gets the value too.
fn set_throughout(mut config: Config, field: &str, value: impl Serialize) -> Config {
    if let Ok(text) = config.get("text_config") {
        config = config.set("text_config", text.set(field, &value));
    }
    config.set(field, value)
}

/// transformers converts all weights to the type that the config names, so that must hold whatever has been trained.
fn dtype_of(weights: &NamedTensors, parts: &[Part]) -> &'static str {
    let changed: BTreeSet<&str> = parts
        .iter()
        .filter(|part| part.is_changed)
        .flat_map(|part| &part.paths)
        .map(String::as_str)
        .collect();
    let deciding = weights.list().filter(|(name, sizes, _)| sizes.len() > 1 || changed.contains(name));
    let types: Vec<DType> = deciding.map(|(.., dtype)| dtype).collect();
    match types.first().filter(|&first| types.iter().all(|other| other == first)) {
        Some(DType::BF16) => "bfloat16",
        Some(DType::F16) => "float16",
        _ => "float32",
    }
}

/// They are not deleted, since nothing tells that they are of no more use.
fn refuse_strays(folder: &Path, companions: &Companions) -> Result<()> {
    if folder.join(peft::CONFIG).exists() {
        let problem = format!(
            "nothing was written: transformers would add the adapters of its {} to the model",
            peft::CONFIG
        );
        return Err(Error::file(folder, problem));
    }
    match companions::settings_in(folder).into_iter().find(|name| !companions.contains_key(name)) {
        Some(stray) => {
            Err(Error::file(folder, format!("nothing was written: its {stray} belongs to another model")))
        }
        None => Ok(()),
    }
}
