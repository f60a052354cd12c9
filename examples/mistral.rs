//! Mistral from public layers: `cargo run --release --example mistral -- tests/fixtures/decoders/mistral_window`.

use std::sync::Arc;

use shapewise::models::dims::{HiddenSize, Vocab};
use shapewise::models::session::{Event, Request, Session, SessionBatch};
use shapewise::models::{HiddenStates, LanguageModel, Logits, ModelFiles, Sampling, Tokens};
use shapewise::{io::Config, prelude::*};

dim!(HeadDim);

/// Its parameters have the paths of Hugging Face's files.
#[derive(Module)]
pub struct Mistral {
    #[module(rename = "model.embed_tokens")]
    embedding: Embedding<Vocab, HiddenSize>,
    #[module(rename = "model.layers")]
    blocks: Vec<TransformerBlock<HiddenSize, HeadDim>>,
    #[module(rename = "model.norm")]
    norm: RmsNorm<HiddenSize>,
    lm_head: Dense<HiddenSize, Vocab>,
    rotary: Rotary<HeadDim>,
    #[module(skip)]
    context: usize,
}

impl Mistral {
    /// The model of a `config.json`, with random weights.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let size = |field: &str| config.get(field)?.parse::<usize>();
        let optional = |field: &str| config.get(field).map_or(Ok(None), |value| value.parse());
        let (vocab, hidden) = (Vocab::size(size("vocab_size")?), HiddenSize::size(size("hidden_size")?));
        let (heads, kv_heads) = (size("num_attention_heads")?, size("num_key_value_heads")?);
        let head_dim = HeadDim::size(optional("head_dim")?.unwrap_or(hidden.get() / heads.max(1)));
        let norm = RmsNorm::new_sized(hidden).eps(config.get("rms_norm_eps")?.parse()?);
        let attention = AttentionConfig::new(heads, head_dim).kv_heads(kv_heads).without_bias();
        let attention = attention.causal().window(optional("sliding_window")?);
        let mlp = MlpConfig::new(size("intermediate_size")?, Activation::Silu).gated().without_bias();
        let mut blocks = Vec::new();
        for _ in 0..size("num_hidden_layers")? {
            let (attention, mlp) = (attention.build(hidden, rng), mlp.build(hidden, rng));
            blocks.push(TransformerBlock::new(norm.clone(), attention, mlp).named(BlockNames::LLAMA));
        }
        let embedding = Embedding::new_sized(vocab, hidden, rng);
        let lm_head = Dense::new_sized(hidden, vocab, rng).without_bias();
        let (rotary, context) = (Rotary::from_config(config, head_dim)?, size("max_position_embeddings")?);
        Ok(Self { embedding, blocks, norm, lm_head, rotary, context })
    }
}

impl LanguageModel for Mistral {
    fn backbone(&self, tokens: &Tokens, positions: &Positions, cache: &mut Cache) -> HiddenStates {
        let rotation = self.rotary.at_positions(positions);
        let mut x = self.embedding.forward(tokens);
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.forward_cached(&x, Some(&rotation), cache.layer(layer));
        }
        self.norm.forward(&x)
    }

    fn head(&self, hidden: &HiddenStates) -> Logits {
        self.lm_head.forward(hidden)
    }

    fn context(&self) -> usize {
        self.context
    }
}

impl Forward<Tokens> for Mistral {
    type Output = Logits;

    fn forward(&self, tokens: &Tokens) -> Logits {
        self.head(&self.hidden_states(tokens))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let files = ModelFiles::open(std::env::args().nth(1).ok_or("usage: mistral FOLDER")?)?;
    let mut model = Mistral::new(files.config(), &mut Rng::new(0))?;
    model.load_weights_from(&files.weights()?)?;
    let model: Arc<dyn LanguageModel> = Arc::new(model);
    let mut batch = SessionBatch::new(model.clone());
    for prompt in [&[1, 5, 9][..], &[1, 2], &[1, 20, 7, 7]] {
        let mut session = Session::new(model.clone());
        session.push(prompt)?;
        batch.join(session, Request::new(16, Sampling::greedy()));
    }
    while !batch.is_empty() {
        for event in batch.step()? {
            if let Event::Finished(_, session, ending) = event {
                println!("{:?}", ending.map(|_| session.tokens())?);
            }
        }
    }
    Ok(())
}
