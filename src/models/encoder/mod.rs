//! BERT, DistilBERT, RoBERTa, XLM-R, MPNet and ModernBERT: for embeddings, classes, reranking, token labels and questions.

#[cfg(feature = "tokenizers")]
mod answer;
pub(super) mod batch;
mod classifier;
mod embedder;
mod embeddings;
mod family;
mod heads;
mod modern_bert;
pub(super) mod relative;
mod token_heads;

#[cfg(feature = "tokenizers")]
pub use answer::Answer;
pub use batch::{Limit, Offset, TextBatch};
pub use classifier::Classifier;
pub use embedder::Embedder;
use embeddings::Embeddings;
use family::{Family, Kind, RELATIVE_BIASES};
use modern_bert::ModernBert;
use relative::RelativeBiases;
pub use token_heads::{QuestionAnswerer, TokenClassifier};

use super::ModelFiles;
use super::dims::{Batch, HiddenSize, Seq};
use super::fields::Fields;
use super::loading::load;
use super::transformer::{self, Block};
use crate::Visitor;
use crate::io::Config;
use crate::nn::Positions;
use crate::prelude::*;
use crate::shape::check;
use crate::tensor::{raw, shape_error};

/// What follows the embeddings.
#[derive(Clone, Debug)]
enum Stack {
    Bert { blocks: Vec<Block>, biases: Option<RelativeBiases> },
    Modern(Box<ModernBert>),
}

/// An encoder without a head, which gives the features of each token. Its parameters have the names of the files'.
#[derive(Clone, Debug)]
pub struct Encoder {
    family: &'static Family,
    embeddings: Embeddings,
    stack: Stack,
    hidden_size: Size<HiddenSize>,
    context: usize,
}

#[diagnostic::do_not_recommend]
impl Module for Encoder {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child("embeddings", &self.embeddings);
        match &self.stack {
            Stack::Bert { blocks, biases } => {
                visitor.child(self.family.blocks, blocks);
                visitor.child(RELATIVE_BIASES, biases);
            }
            Stack::Modern(stack) => stack.visit(visitor),
        }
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
        let block = family.block(config)?;
        let layers = config.layers(family.layers)?;
        let context = family.positions(config)?.len();
        let embeddings = Embeddings::new(config, family, &block, rng)?;
        let stack = if family.kind == Kind::ModernBert {
            Stack::Modern(ModernBert::new(config, &block, rng)?.into())
        } else {
            let heads = config.get(family.fields.heads)?.parse()?;
            let blocks = block.build(layers, rng);
            // MPNet's 32 buckets and its furthest distance are not settings.
            let biases = family.has_relative_biases.then(|| RelativeBiases::new(heads, 32, 128, false, rng));
            Stack::Bert { blocks, biases }
        };
        Ok(transformer::evaluating(Self {
            family,
            embeddings,
            stack,
            hidden_size: block.hidden_size,
            context,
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
        let x = self.embeddings.forward(texts);
        match &self.stack {
            Stack::Bert { blocks, biases } => {
                let mut options = texts.self_attention();
                if let Some(biases) = biases {
                    options = biases.add_to(options, &Positions::new(len), Seq::size(len), len);
                }
                transformer::encode(blocks, x, &options)
            }
            Stack::Modern(stack) => stack.encode(x, texts),
        }
    }
}
