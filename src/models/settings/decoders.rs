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
