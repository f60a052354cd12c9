//! The vision transformer, and DINOv2.

use super::dinov2;
use crate::Resampling;
use crate::io::Config;
use crate::models::dims::{Batch, HiddenSize, Seq};
use crate::models::fields::Fields;
use crate::models::transformer::{self, Block, BlockConfig, BlockFields, Rates, States, dropout_rate};
use crate::models::{Images, limits};
use crate::nn::{AttentionConfig, AttentionNames, BlockNames, MlpNames, Norm};
use crate::prelude::*;
use crate::tensor::{raw, shape_error};

dim!(Side, Rows, Columns, Pixels);

pub(super) const NAMES: BlockNames = BlockNames {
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
    let mlp = [("mlp.fc1", NAMES.mlp_parts.up), ("mlp.fc2", NAMES.mlp_parts.down)];
    let mut part = stored_attention_name(part);
    for (new, stored) in mlp {
        part = part.replace(new, stored);
    }
    format!("encoder.layer.{layer}.{part}")
}

/// The same for the parts of attention alone.
pub(super) fn stored_attention_name(name: &str) -> String {
    let AttentionNames { query, key, value, out, .. } = NAMES.attn_parts;
    let mut name = name.to_owned();
    for (new, stored) in [("q_proj", query), ("k_proj", key), ("v_proj", value), ("o_proj", out)] {
        name = name.replace(new, stored);
    }
    name
}

/// Describes the blocks of a ViT, or those of DINOv2 apart from their MLPs.
pub(super) fn block(config: &Config, names: BlockNames) -> Result<BlockConfig> {
    let mut block = BlockConfig::read(config, names, BlockFields::BERT)?;
    let heads: usize = config.get(BlockFields::BERT.heads)?.parse()?;
    let head_dim = config.size_or("head_dim", block.hidden_size.get() / heads, limits::HEAD_DIM)?;
    block.attention = AttentionConfig::new(heads, head_dim).biases([config.or("qkv_bias", true)?; 3], true);
    block.is_pre_norm = true;
    block.dropout = Rates {
        attention: dropout_rate(config, "attention_probs_dropout_prob", 0.0)?,
        residual: dropout_rate(config, "hidden_dropout_prob", 0.0)?,
        ..Rates::default()
    };
    Ok(block)
}

#[derive(Module, Clone, Debug)]
pub(super) struct Vit {
    #[module(rename = "embeddings.cls_token")]
    class_token: Param<shape![1, 1, HiddenSize]>,
    /// DINOv2 was trained with it. It is only kept, so that saved files are whole.
    #[module(rename = "embeddings.mask_token")]
    mask_token: Option<Param<shape![1, HiddenSize]>>,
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
    /// The patches along a side of the image that the positions were learned for.
    across: Size<Rows>,
    /// Whether it takes images of other sizes too.
    #[module(skip)]
    interpolates: bool,
}

impl Vit {
    /// With its width.
    pub fn new(config: &Config, is_dinov2: bool, rng: &mut Rng) -> Result<(Self, Size<HiddenSize>)> {
        let block = if is_dinov2 { dinov2::block(config)? } else { block(config, NAMES)? };
        let image: usize = config.number("image_size", Some(224), 1..=limits::IMAGE_SIDE)?;
        let side = if is_dinov2 {
            config.number("patch_size", None, 1..=image)?
        } else {
            config.checked("patch_size", Some(16), "a divisor of `image_size`", |&side| {
                image.is_multiple_of(side)
            })?
        };
        let across = Rows::size(image / side);
        let (side, width) = (Side::size(side), block.hidden_size);
        let layers = config.layers("num_hidden_layers")?;
        let has_mask_token = is_dinov2 && config.or("use_mask_token", true)?;
        let mut vit = Self {
            dropout: Dropout::new(block.dropout.residual, &mut transformer::dropout_seeds(rng)),
            class_token: Param::new(Init::Normal(0.02).tensor(sizes![1, 1, width], rng)),
            mask_token: has_mask_token.then(|| Param::new(Tensor::zeros_sized(sizes![1, width]))),
            positions: Param::new(
                Init::Normal(0.02).tensor(sizes![1, Seq::size(across.get().pow(2) + 1), width], rng),
            ),
            projection: Param::new(Init::Normal(0.02).tensor(sizes![width, 3, side, side], rng)),
            bias: Param::new(Tensor::zeros_sized(sizes![width])),
            blocks: if is_dinov2 {
                dinov2::blocks(config, &block, layers, rng)?
            } else {
                block.build(layers, rng)
            },
            layernorm: block.norm,
            across,
            interpolates: is_dinov2,
        };
        vit.mask_token.set_frozen(true);
        Ok((transformer::evaluating(vit), width))
    }

    /// The hidden state of the class token.
    #[track_caller]
    pub fn forward(&self, images: &Images) -> Tensor<shape![Batch, HiddenSize]> {
        self.layernorm.forward(&self.encode(images).narrow_sized::<1, _>(0, Seq::size(1))).at::<1>(0)
    }

    /// Those of the class token, and then of the patches.
    #[track_caller]
    pub fn hidden_states(&self, images: &Images) -> States {
        self.layernorm.forward(&self.encode(images))
    }

    /// What the last block gives.
    #[track_caller]
    fn encode(&self, images: &Images) -> States {
        let projection = self.projection.tensor();
        let (width, side) = (projection.size::<0>(), projection.size::<2>());
        let (rows, columns) = self.patches_in(images, side.get());
        // What is left over at the edges fills no patch.
        let images = images
            .narrow_sized::<2, _>(0, Dyn::size(rows.get() * side.get()))
            .narrow_sized::<3, _>(0, Dyn::size(columns.get() * side.get()));
        let batch = images.size::<0>();
        let count = Seq::size(rows.get() * columns.get());
        let pixels = Pixels::size(3 * side.get().pow(2));
        let patches = images
            .reshape_sized(sizes![batch, 3, rows, side, columns, side])
            .permute::<axes![0, 2, 4, 1, 3, 5]>();
        let patches = patches.reshape_sized(sizes![batch, count, pixels]);
        let patches =
            patches.matmul(&projection.reshape_sized(sizes![width, pixels]).t()) + self.bias.tensor();
        let class_token = self.class_token.tensor().reshape_sized(sizes![width]).expand_sized(sizes![
            batch,
            Seq::size(1),
            width
        ]);
        let x = Tensor::cat_all::<1, Seq>(&[class_token, patches]) + self.positions_for(rows, columns);
        transformer::encode(&self.blocks, self.dropout.forward(&x), &AttentionOptions::new().into_dyn())
    }

    /// The rows and the columns of patches, of which each has `side` pixels along a side.
    #[track_caller]
    fn patches_in(&self, images: &Images, side: usize) -> (Size<Rows>, Size<Columns>) {
        let (height, width) = (images.size::<2>().get(), images.size::<3>().get());
        let needed = self.across.get() * side;
        if !self.interpolates && [height, width] != [needed; 2] {
            let problem =
                format_args!("it takes images of {needed} x {needed}, but is given [{height}, {width}]");
            shape_error::report::<()>(raw::fail("ViT", problem));
        } else if height.min(width) < side {
            let problem =
                format_args!("it takes images of at least {side} x {side}, but is given [{height}, {width}]");
            shape_error::report::<()>(raw::fail("DINOv2", problem));
        }
        (Rows::size(height / side), Columns::size(width / side))
    }

    /// The class token's position, and then the patches', which are resized like an image.
    #[track_caller]
    fn positions_for(&self, rows: Size<Rows>, columns: Size<Columns>) -> Tensor<shape![Seq, HiddenSize]> {
        let (learned, across) = (self.positions.tensor().at::<0>(0), self.across);
        if [rows.get(), columns.get()] == [across.get(); 2] {
            return learned;
        }
        let width = learned.size::<1>();
        let grid = learned.narrow_sized::<0, _>(1, Seq::size(across.get().pow(2))).t();
        let grid = grid.reshape_sized(sizes![width, across, across]).resize2d_sized(
            rows,
            columns,
            Resampling::Bicubic,
        );
        let of_patches = grid.reshape_sized(sizes![width, Seq::size(rows.get() * columns.get())]).t();
        Tensor::cat_all::<0, Seq>(&[learned.narrow_sized::<0, _>(0, Seq::size(1)), of_patches])
    }
}
