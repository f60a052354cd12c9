//! A GPT with rope, grouped keys, QK-norm, ReLU², norms without weights and a soft cap on its logits.

use shapewise::prelude::*;

dim!(pub Batch, pub Seq, pub Vocab);
pub type Ids = Tensor<shape![Batch, Seq], u32>;
type Width = Const<128>;
type HeadDim = Const<32>;

#[derive(Module)]
pub struct Gpt {
    embed: Embedding<Vocab, Width>,
    blocks: Vec<TransformerBlock<Width, HeadDim>>,
    head: Dense<Width, Vocab>,
    norm: WeightlessNorm<Width>,
    rope: Rotary<HeadDim>,
    #[module(skip)]
    bos: u32,
}

impl Gpt {
    pub fn new(vocab: Size<Vocab>, bos: u32, rng: &mut Rng) -> Self {
        let (width, norm) = (Width::size(128), RmsNorm::new().eps(1e-6).without_weights());
        let attention = AttentionConfig::new(4, HeadDim::size(32)).kv_heads(2).causal().without_bias();
        let qk_norm = RmsNorm::new().eps(1e-6).without_weights();
        let mlp = MlpConfig::new(512, Activation::ReluSquared).without_bias();
        let block = |_| {
            TransformerBlock::new(
                norm,
                attention.build(width, rng).head_norms(qk_norm),
                mlp.build(width, rng),
            )
        };
        let blocks = (0..4).map(block).collect();
        let (embed, head) = (Embedding::new_sized(vocab, width, rng), Dense::new_sized(width, vocab, rng));
        Self {
            embed,
            blocks,
            head: head.without_bias(),
            norm,
            rope: Rotary::new(1e4, Pairing::HalfSplit),
            bos,
        }
    }

    pub fn loss(&self, (inputs, targets): &(Ids, Ids)) -> Tensor<shape![]> {
        let packed = AttentionOptions::new().documents(&inputs.eq(self.bos).cast::<u32>().cumsum::<1>());
        let rotation = self.rope.at(0, inputs.size::<1>().get());
        let mut x = self.norm.forward(&self.embed.forward(inputs));
        for block in &self.blocks {
            x = block.forward_with(&x, Some(&rotation), &packed, None);
        }
        cross_entropy(&((self.head.forward(&self.norm.forward(&x)) / 15.0).tanh() * 15.0), targets)
    }
}

/// Muon for the blocks, and AdamW for the embedding and the head.
pub fn optimizer() -> AdamW {
    let blocks = ParamGroup::new(["blocks"]).optimizer(Muon::new(0.02).weight_decay(0.0));
    AdamW::new(0.004).betas(0.8, 0.95).weight_decay(0.0).group(blocks)
}
