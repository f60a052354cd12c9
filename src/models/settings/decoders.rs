//! The keys of the `config.json` of each family of `CausalLm`, as transformers 5 reads them.

use super::Keys;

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

pub const MIXTRAL: Keys = Keys {
    aliases: &[["num_experts", "num_local_experts"]],
    unread: &["attention_bias", "mlp_bias"],
    defaults: r#"{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2}"#,
    // One adds a term to the loss, and the other noise in training.
    only: r#"{"output_router_logits": [false], "router_jitter_noise": [0]}"#,
};

pub const GPT_OSS: Keys = Keys {
    aliases: &[["num_experts", "num_local_experts"]],
    unread: &["mlp_bias"],
    defaults: r#"{"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
        "rope_theta": 150000, "rms_norm_eps": 1e-5, "sliding_window": 128, "attention_bias": true,
        "num_local_experts": 128, "num_experts_per_tok": 4}"#,
    only: r#"{"output_router_logits": [false]}"#,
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
        "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}"#,
    // It adds a term to the loss.
    only: r#"{"output_router_logits": [false]}"#,
};

pub const QWEN3_5: Keys = Keys {
    unread: &["mlp_bias"],
    defaults: r#"{"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25}"#,
    ..Keys::NONE
};

/// Before those of [`QWEN3_5`].
pub const QWEN3_5_MOE: Keys = Keys {
    defaults: r#"{"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}"#,
    only: r#"{"output_router_logits": [false]}"#,
    ..Keys::NONE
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

pub const GEMMA4: Keys = Keys {
    unread: &["mlp_bias"],
    defaults: r#"{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
        "sliding_window": 512, "tie_word_embeddings": true, "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256}"#,
    // With `vision`, only the tokens of an image see later ones.
    only: r#"{"hidden_activation": ["gelu_pytorch_tanh"], "use_bidirectional_attention": ["vision", false]}"#,
    ..Keys::NONE
};

/// Before those of [`GEMMA4`].
pub const GEMMA4_UNIFIED: Keys = Keys {
    unread: &["enable_moe_block"],
    defaults: r#"{"max_position_embeddings": 262144, "sliding_window": 1024}"#,
    ..Keys::NONE
};

/// The keys that are refused for every other kind of model, and that this one reads.
pub fn own_keys(model_type: &str) -> &'static [&'static str] {
    match model_type {
        "gpt_oss" => &["quantization_config"],
        "gemma4_text" | "gemma4_unified_text" => &["per_layer_config"],
        _ => &[],
    }
}
