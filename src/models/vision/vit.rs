//! The vision transformer.

use crate::AttentionOptions;
use crate::models::dims::{Batch, HiddenSize, Seq};
use crate::models::fields::Fields;
use crate::models::transformer::{self, Activation, AttentionNames, Block, Names, Norm, Style};
use crate::models::{Images, limits};
use crate::network::Config;
use crate::prelude::*;
use crate::tensor::{misfit, raw};

dim!(Side, Across, Pixels);

const NAMES: Names = Names {
    attention: AttentionNames {
        query_key_value: [
            "attention.attention.query",
            "attention.attention.key",
            "attention.attention.value",
        ],
        out: "attention.output.dense",
        norm: "layernorm_before",
    },
    cross_attention: None,
    gate: None,
    up: "intermediate.dense",
    down: "output.dense",
    mlp_norm: "layernorm_after",
};

/// transformers 5 has other names for a block's parts in memory, and saves those if it is asked to.
pub(super) fn stored_name(name: &str) -> String {
    let Some((layer, part)) = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) else {
        return name.to_owned();
    };
    let [query, key, value] = NAMES.attention.query_key_value;
    let parts = [
        ("attention.q_proj", query),
        ("attention.k_proj", key),
        ("attention.v_proj", value),
        ("attention.o_proj", NAMES.attention.out),
        ("mlp.fc1", NAMES.up),
        ("mlp.fc2", NAMES.down),
    ];
    let part = parts.iter().fold(part.to_owned(), |part, (new, stored)| part.replace(new, stored));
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
    layernorm: Norm,
    /// The patches along a side of the image.
    across: Size<Across>,
}

impl Vit {
    /// With its width.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<(Self, Size<HiddenSize>)> {
        let style = Style {
            activation: Activation::of(config, "hidden_act")?,
            is_norm_first: true,
            query_key_value_biases: [config.or("qkv_bias", true)?; 3],
            ..Style::of(config, &NAMES, ["hidden_size", "num_attention_heads", "intermediate_size"])?
        };
        let head_width = config.size_or("head_dim", style.head_width.get(), limits::HEAD_WIDTH)?;
        let style = Style { head_width, ..style };
        let image: usize = config.number("image_size", Some(224), 1..=limits::IMAGE_SIDE)?;
        let side = config.checked("patch_size", Some(16), "a divisor of `image_size`", |&side| {
            image.is_multiple_of(side)
        })?;
        let across = Across::size(image / side);
        let (side, width) = (Side::size(side), style.width);
        let vit = Self {
            class_token: Param::new(Init::Normal(0.02).tensor(sizes![1, 1, width], rng)),
            positions: Param::new(
                Init::Normal(0.02).tensor(sizes![1, Seq::size(across.get().pow(2) + 1), width], rng),
            ),
            projection: Param::new(Init::Normal(0.02).tensor(sizes![width, 3, side, side], rng)),
            bias: Param::new(Tensor::zeros_sized(sizes![width])),
            blocks: style.blocks(config.layers("num_hidden_layers")?, rng),
            layernorm: style.norm(),
            across,
        };
        Ok((vit, width))
    }

    #[track_caller]
    pub fn forward(&self, images: &Images) -> Tensor<shape![Batch, HiddenSize]> {
        let projection = self.projection.tensor();
        let (width, side, across) = (projection.size::<0>(), projection.size::<2>(), self.across);
        let needed = across.get() * side.get();
        if images.sizes()[2..] != [needed; 2] {
            let problem = format_args!(
                "it takes images of {needed} x {needed}, but is given {:?}",
                &images.sizes()[2..]
            );
            misfit::report::<()>(raw::fail("ViT", problem));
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
        let x = transformer::encode(&self.blocks, x, &AttentionOptions::new().into_dyn());
        self.layernorm.forward(&x.narrow_sized::<1, _>(0, Seq::size(1))).at::<1>(0)
    }
}
