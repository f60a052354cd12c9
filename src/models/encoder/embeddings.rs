//! From tokens to what an encoder's first block is given.

use super::TextBatch;
use super::family::{Family, Kind};
use crate::Visitor;
use crate::io::Config;
use crate::models::dims::{HiddenSize, Vocab};
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::transformer::{BlockConfig, States, dropout_seeds};
use crate::nn::Norm;
use crate::prelude::*;

dim!(Context, Types);

#[derive(Clone, Debug)]
pub(super) struct Embeddings {
    family: &'static Family,
    tokens: Embedding<Vocab, HiddenSize>,
    /// ModernBERT has ropes instead.
    positions: Option<LearnedPositions<Context, HiddenSize>>,
    /// RoBERTa leaves the first rows of its table unused.
    first_position: usize,
    types: Option<Embedding<Types, HiddenSize>>,
    norm: Norm<HiddenSize>,
    dropout: Dropout,
}

#[diagnostic::do_not_recommend]
impl Module for Embeddings {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let [tokens, norm] = self.family.embeddings;
        visitor.child(tokens, &self.tokens);
        visitor.child("position_embeddings", &self.positions);
        visitor.child("token_type_embeddings", &self.types);
        visitor.child(norm, &self.norm);
        visitor.child("dropout", &self.dropout);
    }
}

impl Embeddings {
    pub fn new(config: &Config, family: &'static Family, block: &BlockConfig, rng: &mut Rng) -> Result<Self> {
        let vocabulary = config.size("vocab_size", limits::OUTPUTS)?;
        let positions = family.positions(config)?;
        let types = config.size_or("type_vocab_size", 2, limits::OUTPUTS)?;
        let has_positions = family.kind != Kind::ModernBert;
        Ok(Self {
            family,
            dropout: Dropout::new(family.embedding_dropout(config)?, &mut dropout_seeds(rng)),
            tokens: Embedding::new_sized(vocabulary, block.hidden_size, rng),
            positions: has_positions
                .then(|| LearnedPositions::new_sized(Context::size(positions.end), block.hidden_size, rng)),
            first_position: positions.start,
            types: family.has_types.then(|| Embedding::new_sized(types, block.hidden_size, rng)),
            norm: block.norm.clone(),
        })
    }

    #[track_caller]
    pub fn forward(&self, texts: &TextBatch) -> States {
        let mut x = self.tokens.forward(&texts.tokens);
        if let Some(types) = &self.types {
            x = x + types.forward(&texts.type_ids);
        }
        if let Some(positions) = &self.positions {
            x = positions.forward_from(&x, self.first_position);
        }
        self.dropout.forward(&self.norm.forward(&x))
    }
}
