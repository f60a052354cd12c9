//! The Llama family.

use super::decoder::{CausalLm, Families};
use super::fields::Fields;
use super::packed::Packed;
use super::{Batch, Decode, LanguageModel, Logits, ModelFiles, Seq};
use crate::TensorOf;
use crate::Visitor;
use crate::network::Config;
use crate::prelude::*;

/// A [`CausalLm`] of the families `llama`, `mistral` and `qwen2`.
///
/// Its parameters have the names that they have in the files.
#[derive(Clone, Debug)]
pub struct Llama(CausalLm);

#[diagnostic::do_not_recommend]
impl Module for Llama {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.visit(visitor);
    }
}

impl Llama {
    const KINDS: [&str; 3] = ["llama", "mistral", "qwen2"];

    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        config.kind("model_type", &Self::KINDS)?;
        CausalLm::new(&Families::new().architecture(config)?, rng).map(Self)
    }

    /// The model in `files`.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        files.config().kind("model_type", &Self::KINDS)?;
        CausalLm::load(files, precision).map(Self)
    }
}

impl<X: TensorOf<shape![Batch, Seq], u32>> Forward<X> for Llama {
    type Output = Logits;

    fn forward(&self, tokens: &X) -> Logits {
        self.0.forward(tokens)
    }
}

impl LanguageModel for Llama {
    fn decode(&self, capacity: usize) -> Decode<'_> {
        self.0.decode(capacity)
    }

    fn context(&self) -> usize {
        self.0.context()
    }

    fn vocabulary(&self) -> Option<usize> {
        self.0.vocabulary()
    }

    fn packed(&self) -> Option<&dyn Packed> {
        self.0.packed()
    }
}
