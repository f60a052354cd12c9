//! The keys of each architecture's `config.json`, as transformers 5 and timm read them.

use super::Keys;
use crate::error::Result;
use crate::io::Config;
use crate::models::fields::Fields;

pub const EVERY_MODEL: Keys = Keys {
    only: r#"{"quantization_config": [], "is_causal": [true], "per_layer_config": [{}], "attention_chunk_size": [],
        "transformers_weights": ["model.safetensors", "model.safetensors.index.json"]}"#,
    ..Keys::NONE
};

pub const LLAMA: Keys = Keys {
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048}"#,
    only: r#"{"use_sliding_window": [false]}"#,
    ..Keys::NONE
};

pub const MISTRAL: Keys = Keys {
    unread: &["attention_bias", "mlp_bias"],
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "sliding_window": 4096}"#,
    ..Keys::NONE
};

pub const QWEN: Keys = Keys {
    unread: &["mlp_bias"],
    defaults: r#"{"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
        "sliding_window": 4096}"#,
    ..Keys::NONE
};

/// Beside those of [`QWEN`].
pub const QWEN3: Keys = Keys { defaults: r#"{"head_dim": 128}"#, ..Keys::NONE };

pub const QWEN3_MOE: Keys = Keys {
    aliases: &[["num_local_experts", "num_experts"]],
    unread: &["mlp_bias"],
    defaults: r#"{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "sliding_window": 4096}"#,
    // It adds a term to the loss.
    only: r#"{"output_router_logits": [false]}"#,
};

pub const SMOLLM3: Keys = Keys {
    defaults: r#"{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
        "tie_word_embeddings": true}"#,
    ..Keys::NONE
};

pub const PHI3: Keys = Keys {
    unread: &["attention_bias", "mlp_bias"],
    defaults: r#"{"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5}"#,
    only: r#"{"hidden_act": ["silu", "swish"]}"#,
    ..Keys::NONE
};

pub const GEMMA: Keys = Keys {
    unread: &["mlp_bias"],
    defaults: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096, "tie_word_embeddings": true}"#,
    only: r#"{"hidden_activation": ["gelu_pytorch_tanh"], "use_bidirectional_attention": [false]}"#,
    ..Keys::NONE
};

/// Beside those of [`GEMMA`].
pub const GEMMA2: Keys = Keys {
    defaults: r#"{"vocab_size": 256000, "max_position_embeddings": 8192, "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30}"#,
    ..Keys::NONE
};

/// Beside those of [`GEMMA`].
pub const GEMMA3: Keys = Keys {
    unread: &["attn_logit_softcapping", "original_max_position_embeddings"],
    defaults: r#"{"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}"#,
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
