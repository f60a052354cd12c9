//! One vector for a text, as sentence-transformers makes it.

use serde_json::json;

use super::{Encoder, TextBatch};
use crate::Visitor;
use crate::io::Config;
use crate::models::ModelFiles;
use crate::models::dims::{Batch, HiddenSize};
use crate::models::fields::Fields;
use crate::models::settings::sentence::{self, SentenceFiles};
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
        for (pooling, name, _) in POOLINGS {
            if config
                .optional("pooling_mode")?
                .is_some_and(|mode| [json!(name), json!([name])].contains(&mode))
            {
                return Ok(pooling);
            }
        }
        for other in ["pooling_mode", "pooling_mode_weightedmean_tokens", "pooling_mode_lasttoken"] {
            config.only(other, &[false.into()])?;
        }
        let mut chosen = Vec::new();
        for (pooling, _, switch) in POOLINGS {
            if config.or(switch, false)? {
                chosen.push(pooling);
            }
        }
        match chosen[..] {
            [] => Ok(Self::Mean),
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
    /// A vector keeps at most this many features.
    truncate_dim: usize,
    context: usize,
}

#[diagnostic::do_not_recommend]
impl Module for Embedder {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.encoder.visit(visitor);
    }
}

impl Embedder {
    /// The model of a `config.json`, with random weights, in evaluation mode. It takes the mean of a text's features,
    /// with a length of 1.
    ///
    /// # Errors
    /// As for [`Encoder::new`].
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let encoder = Encoder::new(config, rng)?;
        Ok(Self {
            pooling: Pooling::Mean,
            is_normalized: true,
            truncate_dim: usize::MAX,
            context: encoder.context,
            encoder,
        })
    }

    /// The model in `files`, which pools, normalizes and truncates its vectors as sentence-transformers does. Without a
    /// `modules.json` it takes the mean.
    ///
    /// # Errors
    /// As for [`Encoder::load`], or if it has a module or a setting that is not implemented.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let (mut pooling, mut is_normalized, mut truncate_dim) = (Pooling::Mean, false, usize::MAX);
        // Not as an optional file: a guess would give other vectors.
        let modules = files.find_for_certain(sentence::MODULES)?;
        let settings = modules.map(|modules| SentenceFiles::open(&modules, files)).transpose()?;
        if let Some(settings) = &settings {
            is_normalized = settings.check_embedder(files)?;
            pooling = settings.pooling.as_ref().map_or(Ok(pooling), Pooling::of)?;
            truncate_dim = settings.model.number("truncate_dim", Some(truncate_dim), 1..=usize::MAX)?;
        }
        let context = sentence::max_seq_length(files, settings.as_ref())?;
        let encoder = Encoder::load(files, precision)?;
        Ok(Self { pooling, is_normalized, truncate_dim, context: context.min(encoder.context), encoder })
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
        let (sum, count) = texts.sums(&x);
        let mut pooled = match self.pooling {
            Pooling::First => x.at::<1>(0),
            Pooling::Max => texts.mask().unsqueeze::<2>().select(&x, f32::MIN).max::<1>(),
            Pooling::Mean => sum / count,
            Pooling::RootMean => sum / count.sqrt(),
        };
        if self.is_normalized {
            let length = pooled.square().sum::<1>().clamp(1e-24, f32::INFINITY).sqrt();
            pooled = pooled / length.unsqueeze::<1>();
        }
        // As in sentence-transformers, what is left is not normalized again.
        if self.truncate_dim < pooled.size::<1>().get() {
            pooled = pooled.narrow_sized::<1, _>(0, HiddenSize::size(self.truncate_dim));
        }
        pooled
    }
}
