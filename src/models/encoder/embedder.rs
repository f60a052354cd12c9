//! One vector for a text, as sentence-transformers makes it.

use serde_json::Value;

use super::{Encoder, TextBatch};
use crate::Visitor;
use crate::models::ModelFiles;
use crate::models::dims::{Batch, HiddenSize};
use crate::models::fields::Fields;
use crate::network::Config;
use crate::prelude::*;

#[derive(Clone, Copy, Debug)]
enum Pooling {
    First,
    Max,
    Mean,
    /// The sum over the root of the length.
    RootMean,
}

/// Each with its name in `pooling_mode`, and its switch in older files.
const POOLINGS: [(Pooling, &str, &str); 4] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
];

impl Pooling {
    fn of(config: &Config) -> Result<Self> {
        config.only("pooling_mode_weightedmean_tokens", &[false.into()])?;
        config.only("pooling_mode_lasttoken", &[false.into()])?;
        config.only("pooling_mode", &POOLINGS.map(|(_, name, _)| name.into()))?;
        let named: Option<String> = config.optional("pooling_mode")?;
        let mut chosen = Vec::new();
        for (pooling, name, switch) in POOLINGS {
            let is_on = named.as_ref().map_or_else(|| config.or(switch, false), |named| Ok(named == name))?;
            chosen.extend(is_on.then_some(pooling));
        }
        match chosen[..] {
            [only] => Ok(only),
            _ => {
                Err(config.error(format_args!("it has {} ways of pooling, and must have one", chosen.len())))
            }
        }
    }
}

/// Gives each text one vector, for search and similarity. Its parameters are the encoder's.
#[derive(Clone, Debug)]
pub struct Embedder {
    encoder: Encoder,
    pooling: Pooling,
    is_normalized: bool,
    context: usize,
}

#[diagnostic::do_not_recommend]
impl Module for Embedder {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.encoder.visit(visitor);
    }
}

impl Embedder {
    /// The model of a `config.json`, with random weights. It takes the mean of a text's features, with a length of 1.
    ///
    /// # Errors
    /// As for [`Encoder::new`].
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let encoder = Encoder::new(config, rng)?;
        Ok(Self { pooling: Pooling::Mean, is_normalized: true, context: encoder.context, encoder })
    }

    /// The model in `files`, which pools and normalizes as their `modules.json` says. Without that it takes the mean.
    ///
    /// # Errors
    /// As for [`Encoder::load`], or if it has a module that is not implemented.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let mut pooling = Pooling::Mean;
        let mut is_normalized = false;
        let mut context = usize::MAX;
        // Not as an optional file: a guess would give other vectors.
        if let Some(path) = files.first_of(&["modules.json"])? {
            let modules = Config::open(path)?;
            for module in modules.parse::<Vec<Value>>()? {
                let [kind, path] = ["type", "path"].map(|field| module[field].as_str().unwrap_or_default());
                match kind.rsplit('.').next().unwrap_or(kind) {
                    "Transformer" if path.is_empty() => {}
                    "Pooling" if path == "1_Pooling" => {
                        pooling = Pooling::of(&Config::open(files.path("1_Pooling/config.json")?)?)?
                    }
                    "Normalize" => is_normalized = true,
                    _ => {
                        return Err(
                            modules.error(format_args!("the module `{kind}` in `{path}` is not implemented"))
                        );
                    }
                }
            }
            // Newer versions of sentence-transformers keep their limit here alone.
            if let Some(path) = files.first_of(&["tokenizer_config.json"])? {
                context = Config::open(path)?.or("model_max_length", f64::INFINITY)? as usize;
            }
            if let Some(path) = files.first_of(&["sentence_bert_config.json"])? {
                let settings = Config::open(path)?;
                settings.only("do_lower_case", &[false.into()])?;
                context = settings.number("max_seq_length", Some(context), 1..=usize::MAX)?;
            }
        }
        let encoder = Encoder::load(files, precision)?;
        Ok(Self { pooling, is_normalized, context: context.min(encoder.context), encoder })
    }

    /// The most tokens that the model is meant for, to which sentence-transformers truncates.
    pub fn context(&self) -> usize {
        self.context
    }
}

impl Forward<TextBatch> for Embedder {
    type Output = Tensor<shape![Batch, HiddenSize]>;

    #[track_caller]
    fn forward(&self, texts: &TextBatch) -> Self::Output {
        let x = self.encoder.forward(texts);
        let is_real = texts.mask().unsqueeze::<2>();
        let count = texts.lengths.cast::<f32>().clamp(1.0, f32::INFINITY).unsqueeze::<1>();
        let pooled = match self.pooling {
            Pooling::First => x.at::<1>(0),
            Pooling::Max => is_real.select(&x, f32::MIN).max::<1>(),
            Pooling::Mean => is_real.select(&x, 0.0).sum::<1>() / count,
            Pooling::RootMean => is_real.select(&x, 0.0).sum::<1>() / count.sqrt(),
        };
        if !self.is_normalized {
            return pooled;
        }
        let length = pooled.square().sum::<1>().clamp(1e-24, f32::INFINITY).sqrt();
        pooled / length.unsqueeze::<1>()
    }
}
