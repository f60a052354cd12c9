//! The vision transformer.

use super::{Body, ImageClassifier};
use crate::TensorOf;
use crate::io::Config;
use crate::models::dims::{Batch, Height, HiddenSize, Seq, Width};
use crate::models::fields::Fields;
use crate::models::transformer::{self, Block, BlockConfig, BlockFields, Rates, States, dropout_rate};
use crate::models::{Images, limits};
use crate::nn::{AttentionConfig, AttentionNames, BlockNames, MlpNames, Norm};
use crate::prelude::*;
use crate::tensor::{raw, shape_error};

dim!(Side, Across, Pixels);

const NAMES: BlockNames = BlockNames {
    attn: "attention",
    attn_parts: AttentionNames {
        query: "attention.query",
        key: "attention.key",
        value: "attention.value",
        out: "output.dense",
        ..AttentionNames::DEFAULT
    },
    attn_norm: "layernorm_before",
    mlp: "",
    mlp_parts: MlpNames { up: "intermediate.dense", down: "output.dense", ..MlpNames::DEFAULT },
    mlp_norm: "layernorm_after",
    lists_norms_first: false,
    ..BlockNames::DEFAULT
};

/// transformers 5 has other names for a block's parts in memory, and saves those if it is asked to.
pub(super) fn stored_name(name: &str) -> String {
    let Some((layer, part)) = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) else {
        return name.to_owned();
    };
    let AttentionNames { query, key, value, out, .. } = NAMES.attn_parts;
    let parts = [
        ("q_proj", query),
        ("k_proj", key),
        ("v_proj", value),
        ("o_proj", out),
        ("mlp.fc1", NAMES.mlp_parts.up),
        ("mlp.fc2", NAMES.mlp_parts.down),
    ];
    let mut part = part.to_owned();
    for (new, stored) in parts {
        part = part.replace(new, stored);
    }
    format!("encoder.layer.{layer}.{part}")
}

#[derive(Module, Clone, Debug)]
pub(super) struct Vit {
    #[module(rename = "embeddings.cls_token")]
    class_token: Param<shape![1, 1, HiddenSize]>,
    #[module(rename = "embeddings.position_embeddings")]
    positions: Param<shape![1, Seq, HiddenSize]>,
    #[module(rename = "embeddings.patch_embeddings.projection.weight")]
    projection: Param<shape![HiddenSize, 3, Side, Side]>,
    #[module(rename = "embeddings.patch_embeddings.projection.bias")]
    bias: Param<shape![HiddenSize]>,
    #[module(rename = "encoder.layer")]
    blocks: Vec<Block>,
    layernorm: Norm<HiddenSize>,
    /// On the embeddings.
    dropout: Dropout,
    /// The patches along a side of the image.
    across: Size<Across>,
}

impl ImageClassifier {
    /// A ViT's hidden states after its final norm: those of the class token, and then of the patches, row by row.
    /// A ResNet has no tokens, and gives `None`.
    ///
    /// # Panics
    /// As [`features`](Self::features).
    #[track_caller]
    pub fn hidden_states(
        &self,
        images: &impl TensorOf<shape![Batch, 3, Height, Width]>,
    ) -> Option<Tensor<shape![Batch, Seq, HiddenSize]>> {
        let Body::Vit(vit) = &self.body else { return None };
        Some(vit.layernorm.forward(&vit.encode(images.tensor())))
    }
}

impl Vit {
    /// With its width.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<(Self, Size<HiddenSize>)> {
        let mut block = BlockConfig::read(config, NAMES, BlockFields::BERT)?;
        let heads: usize = config.get(BlockFields::BERT.heads)?.parse()?;
        let head_dim = config.size_or("head_dim", block.hidden_size.get() / heads, limits::HEAD_DIM)?;
        block.attention =
            AttentionConfig::new(heads, head_dim).biases([config.or("qkv_bias", true)?; 3], true);
        block.is_pre_norm = true;
        block.dropout = Rates {
            attention: dropout_rate(config, "attention_probs_dropout_prob", 0.0)?,
            residual: dropout_rate(config, "hidden_dropout_prob", 0.0)?,
            ..Rates::default()
        };
        let image: usize = config.number("image_size", Some(224), 1..=limits::IMAGE_SIDE)?;
        let side = config.checked("patch_size", Some(16), "a divisor of `image_size`", |&side| {
            image.is_multiple_of(side)
        })?;
        let across = Across::size(image / side);
        let (side, width) = (Side::size(side), block.hidden_size);
        let vit = Self {
            dropout: Dropout::new(block.dropout.residual, &mut transformer::dropout_seeds(rng)),
            class_token: Param::new(Init::Normal(0.02).tensor(sizes![1, 1, width], rng)),
            positions: Param::new(
                Init::Normal(0.02).tensor(sizes![1, Seq::size(across.get().pow(2) + 1), width], rng),
            ),
            projection: Param::new(Init::Normal(0.02).tensor(sizes![width, 3, side, side], rng)),
            bias: Param::new(Tensor::zeros_sized(sizes![width])),
            blocks: block.build(config.layers("num_hidden_layers")?, rng),
            layernorm: block.norm,
            across,
        };
        Ok((transformer::evaluating(vit), width))
    }

    /// The hidden state of the class token.
    #[track_caller]
    pub fn forward(&self, images: &Images) -> Tensor<shape![Batch, HiddenSize]> {
        self.layernorm.forward(&self.encode(images).narrow_sized::<1, _>(0, Seq::size(1))).at::<1>(0)
    }

    /// What the last block gives.
    #[track_caller]
    fn encode(&self, images: &Images) -> States {
        let projection = self.projection.tensor();
        let (width, side, across) = (projection.size::<0>(), projection.size::<2>(), self.across);
        let needed = across.get() * side.get();
        if images.sizes()[2..] != [needed; 2] {
            let problem = format_args!(
                "it takes images of {needed} x {needed}, but is given {:?}",
                &images.sizes()[2..]
            );
            shape_error::report::<()>(raw::fail("ViT", problem));
        }
        let batch = images.size::<0>();
        let count = Seq::size(across.get().pow(2));
        let pixels = Pixels::size(3 * side.get().pow(2));
        let patches = images
            .reshape_sized(sizes![batch, 3, across, side, across, side])
            .permute::<axes![0, 2, 4, 1, 3, 5]>();
        let patches = patches.reshape_sized(sizes![batch, count, pixels]);
        let patches =
            patches.matmul(&projection.reshape_sized(sizes![width, pixels]).t()) + self.bias.tensor();
        let class_token = self.class_token.tensor().reshape_sized(sizes![width]).expand_sized(sizes![
            batch,
            Seq::size(1),
            width
        ]);
        let x = Tensor::cat_all::<1, Seq>(&[class_token, patches]) + self.positions.tensor().at::<0>(0);
        transformer::encode(&self.blocks, self.dropout.forward(&x), &AttentionOptions::new().into_dyn())
    }
}
