//! A byte-level GPT. Change any size here so that two layers disagree, and it no longer compiles.

use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub const CONTEXT: usize = 128;
type Vocab = Const<256>;
type Width = Const<192>;
type Heads = Const<6>;
type Hidden = Const<768>;

pub type Bytes = Tensor<shape![Batch, Seq], u8>;

#[derive(Module)]
pub struct Gpt {
    tokens: Embedding<Vocab, Width>,
    positions: LearnedPositions<Const<CONTEXT>, Width>,
    decoder: Decoder<Width, Heads, Hidden>,
    head: Dense<Width, Vocab>,
}

impl Gpt {
    pub fn new(dropout: f64, rng: &mut Rng) -> Result<Self> {
        let model = Self {
            tokens: Embedding::new(rng),
            positions: LearnedPositions::new(rng),
            decoder: Decoder::new(4, dropout, rng),
            head: Dense::new(rng),
        };
        for (path, mut param) in model.parameters() {
            let sizes = param.tensor().sizes();
            if path == "positions.weight" {
                param.set(&(sinusoids() * 0.4).into_dyn())?;
            } else if path == "tokens.weight" {
                param.set(&Init::Normal(0.3).tensor(sizes, rng))?;
            } else if sizes.len() == 2 {
                param.set(&Init::Normal(0.05).tensor(sizes, rng))?;
            } else if path.ends_with("bias") {
                param.set(&Tensor::zeros_sized(sizes))?;
            }
        }
        Ok(model)
    }

    /// The logits of the byte that follows each position.
    pub fn forward(&self, text: &Bytes) -> Tensor<shape![Batch, Seq, Vocab]> {
        let x = self.positions.forward(&self.tokens.forward(text));
        self.head.forward(&self.decoder.forward(&x))
    }

    pub fn loss(&self, text: &Bytes, next: &Bytes) -> Tensor<shape![]> {
        cross_entropy(&self.forward(text), next)
    }
}

/// The positions of the first transformer. From random ones, attention takes thousands of steps to learn which bytes
/// are neighbours.
fn sinusoids() -> Tensor<shape![Const<CONTEXT>, Width]> {
    let frequencies = (Tensor::<shape![96]>::linspace(0., 1.) * -100f32.ln()).exp();
    let angles = Tensor::<shape![Const<CONTEXT>]>::arange().unsqueeze::<1>() * frequencies;
    angles.sin().cat::<1, _>(&angles.cos()).into()
}
