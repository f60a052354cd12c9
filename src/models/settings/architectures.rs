//! The keys of the other architectures' `config.json`, as transformers 5 and timm read them.

use super::Keys;
use crate::error::Result;
use crate::io::Config;
use crate::models::fields::Fields;

pub const EVERY_MODEL: Keys = Keys {
    only: r#"{"quantization_config": [], "is_causal": [true], "per_layer_config": [{}], "attention_chunk_size": [],
        "transformers_weights": ["model.safetensors", "model.safetensors.index.json"]}"#,
    ..Keys::NONE
};

pub const GPT2: Keys = Keys {
    aliases: &[
        ["hidden_size", "n_embd"],
        ["max_position_embeddings", "n_positions"],
        ["num_attention_heads", "n_head"],
        ["num_hidden_layers", "n_layer"],
    ],
    defaults: r#"{"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}"#,
    only: r#"{"activation_function": ["gelu_new", "gelu_pytorch_tanh"], "scale_attn_weights": [true],
        "scale_attn_by_inverse_layer_idx": [false], "add_cross_attention": [false]}"#,
    ..Keys::NONE
};

pub const MAMBA: Keys = Keys {
    defaults: r#"{"vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 32}"#,
    only: r#"{"hidden_act": ["silu"], "use_bias": [false], "use_conv_bias": [true]}"#,
    ..Keys::NONE
};

/// XLM-R's are the same.
pub const BERT: Keys = Keys {
    defaults: r#"{"vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "max_position_embeddings": 512}"#,
    only: r#"{"position_embedding_type": ["absolute"], "is_decoder": [false], "add_cross_attention": [false]}"#,
    ..Keys::NONE
};

pub const ROBERTA: Keys = Keys {
    defaults: r#"{"vocab_size": 50265, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "max_position_embeddings": 512}"#,
    ..BERT
};

pub const DISTILBERT: Keys = Keys {
    aliases: &[["hidden_size", "dim"], ["num_attention_heads", "n_heads"], ["num_hidden_layers", "n_layers"]],
    unread: &["layer_norm_eps"],
    defaults: r#"{"vocab_size": 30522, "dim": 768, "hidden_dim": 3072, "n_layers": 6, "n_heads": 12,
        "max_position_embeddings": 512}"#,
    ..BERT
};

/// transformers' MPNet always has 32 buckets, and always pads with token 1.
pub const MPNET: Keys = Keys {
    unread: &["pad_token_id", "classifier_dropout"],
    defaults: r#"{"vocab_size": 30527, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "max_position_embeddings": 512}"#,
    only: r#"{"relative_attention_num_buckets": [32], "is_decoder": [false]}"#,
    ..Keys::NONE
};

pub const MODERN_BERT: Keys = Keys {
    unread: &["layer_norm_eps", "partial_rotary_factor"],
    defaults: r#"{"vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22,
        "num_attention_heads": 12, "max_position_embeddings": 8192}"#,
    only: r#"{"classifier_pooling": ["cls", "mean"], "is_decoder": [false]}"#,
    ..Keys::NONE
};

pub const T5: Keys = Keys {
    aliases: &[
        ["hidden_size", "d_model"],
        ["num_attention_heads", "num_heads"],
        ["num_hidden_layers", "num_layers"],
        ["head_dim", "d_kv"],
    ],
    defaults: r#"{"vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_heads": 8}"#,
    ..Keys::NONE
};

pub const WHISPER: Keys = Keys {
    aliases: &[
        ["hidden_size", "d_model"],
        ["num_key_value_heads", "encoder_attention_heads"],
        ["num_attention_heads", "encoder_attention_heads"],
        ["num_hidden_layers", "encoder_layers"],
    ],
    unread: &["layer_norm_eps"],
    defaults: r#"{"vocab_size": 51865, "d_model": 384, "encoder_layers": 4, "decoder_layers": 4,
        "encoder_attention_heads": 6, "decoder_attention_heads": 6, "encoder_ffn_dim": 1536, "decoder_ffn_dim": 1536,
        "max_source_positions": 1500, "max_target_positions": 448}"#,
    only: r#"{"scale_embedding": [false]}"#,
};

pub const VIT: Keys = Keys {
    defaults: r#"{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}"#,
    only: r#"{"num_channels": [3]}"#,
    ..Keys::NONE
};

pub const DINOV2: Keys = Keys {
    defaults: r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "patch_size": 14,
        "layer_norm_eps": 1e-6}"#,
    ..VIT
};

pub const RESNET: Keys = Keys {
    defaults: r#"{"hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3], "layer_type": "bottleneck"}"#,
    only: r#"{"num_channels": [3], "hidden_act": ["relu"], "downsample_in_first_stage": [false],
        "downsample_in_bottleneck": [false]}"#,
    ..Keys::NONE
};

const TIMM: Keys = Keys { only: r#"{"global_pool": ["avg"], "model_args": [{}]}"#, ..Keys::NONE };

/// A config of timm, which may leave the number of classes to its `pretrained_cfg`.
pub fn timm(config: &Config) -> Result<Config> {
    TIMM.check(config)?;
    if config.get("num_classes").is_ok() {
        return Ok(config.clone());
    }
    let classes: usize =
        config.get("pretrained_cfg").map_or(Ok(1000), |inner| inner.or("num_classes", 1000))?;
    Ok(config.clone().set("num_classes", classes))
}
