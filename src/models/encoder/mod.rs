//! BERT, DistilBERT, RoBERTa and XLM-R: for embeddings, classes, reranking and token labels.

pub(super) mod batch;
mod embedder;
mod family;
mod heads;

pub use batch::{Limit, TextBatch};
pub use embedder::Embedder;
use family::Family;
pub use heads::{Classifier, TokenClassifier};

use super::dims::{Batch, HiddenSize, Seq, Vocab};
use super::fields::Fields;
use super::loading::load;
use super::transformer::{self, Block, BlockConfig};
use super::{ModelFiles, limits};
use crate::Visitor;
use crate::io::Config;
use crate::nn::Norm;
use crate::prelude::*;
use crate::shape::check;
use crate::tensor::{raw, shape_error};

dim!(Context, Types);

#[derive(Module, Clone, Debug)]
struct Embeddings {
    word_embeddings: Embedding<Vocab, HiddenSize>,
    position_embeddings: LearnedPositions<Context, HiddenSize>,
    token_type_embeddings: Option<Embedding<Types, HiddenSize>>,
    #[module(rename = "LayerNorm")]
    norm: Norm<HiddenSize>,
    dropout: Dropout,
}

/// An encoder without a head, which gives the features of each token. Its parameters have the names of the files'.
#[derive(Clone, Debug)]
pub struct Encoder {
    family: &'static Family,
    embeddings: Embeddings,
    blocks: Vec<Block>,
    hidden_size: Size<HiddenSize>,
    /// RoBERTa leaves the first rows of its table unused.
    first_position: usize,
    context: usize,
}

#[diagnostic::do_not_recommend]
impl Module for Encoder {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child("embeddings", &self.embeddings);
        visitor.child(self.family.blocks, &self.blocks);
    }
}

/// The context of the encoder that `config` describes, and `None` if it describes none.
#[cfg(feature = "tokenizers")]
pub(super) fn context_of(config: &Config) -> Option<usize> {
    let family = Family::of(config).ok()?;
    Some(family.positions(&family.keys.apply(config).ok()?).ok()?.len())
}

impl Encoder {
    /// The model of a `config.json`, with random weights, in evaluation mode.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let family = Family::of(config)?;
        let config = &family.keys.apply(config)?;
        let mut block = BlockConfig::read(config, family.names, family.fields)?;
        block.dropout = family.dropout(config)?;
        let layers = config.layers(family.layers)?;
        let vocabulary = config.size("vocab_size", limits::OUTPUTS)?;
        let positions = family.positions(config)?;
        let types = config.size_or("type_vocab_size", 2, limits::OUTPUTS)?;
        let embeddings = Embeddings {
            dropout: Dropout::new(block.dropout.residual, &mut transformer::dropout_seeds(rng)),
            word_embeddings: Embedding::new_sized(vocabulary, block.hidden_size, rng),
            position_embeddings: LearnedPositions::new_sized(
                Context::size(positions.end),
                block.hidden_size,
                rng,
            ),
            token_type_embeddings: family
                .has_types
                .then(|| Embedding::new_sized(types, block.hidden_size, rng)),
            norm: block.norm.clone(),
        };
        Ok(transformer::evaluating(Self {
            family,
            embeddings,
            blocks: block.build(layers, rng),
            hidden_size: block.hidden_size,
            first_position: positions.start,
            context: positions.len(),
        }))
    }

    /// The encoder in `files`, without whatever head they have.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let family = Family::of(files.config())?;
        let as_ours = |file: TensorFile| file.renamed(|name| family.within_encoder(name));
        load(files, precision, Self::new, as_ours)
    }

    /// The most tokens that a text may have.
    pub fn context(&self) -> usize {
        self.context
    }
}

/// What it gives for the padding means nothing.
///
/// # Panics
/// If the texts are longer than the context. The model's tokenizer makes no such batch.
impl Forward<TextBatch> for Encoder {
    type Output = Tensor<shape![Batch, Seq, HiddenSize]>;

    #[track_caller]
    fn forward(&self, texts: &TextBatch) -> Self::Output {
        let len = texts.tokens.size::<1>().get();
        let fits = check::at_most(Some(len), Some(self.context), "# tokens do not fit a context of #");
        shape_error::report(raw::require("Encoder", fits));
        let Embeddings { word_embeddings, position_embeddings, token_type_embeddings, norm, dropout } =
            &self.embeddings;
        let mut x = word_embeddings.forward(&texts.tokens);
        if let Some(types) = token_type_embeddings {
            x = x + types.forward(&texts.type_ids);
        }
        let x = dropout.forward(&norm.forward(&position_embeddings.forward_from(&x, self.first_position)));
        transformer::encode(&self.blocks, x, &texts.self_attention())
    }
}
