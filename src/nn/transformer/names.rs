//! What the parts of a transformer are called in the paths of its parameters.

/// The paths of the parts of a [`MultiHeadAttention`](super::MultiHeadAttention). A path may have dots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionNames {
    /// The projection of the queries.
    pub query: &'static str,
    /// The projection of the keys.
    pub key: &'static str,
    /// The projection of the values.
    pub value: &'static str,
    /// The fused projection of all three.
    pub qkv: &'static str,
    /// The output projection.
    pub out: &'static str,
    /// The norm of each head's queries.
    pub query_norm: &'static str,
    /// The norm of each head's keys.
    pub key_norm: &'static str,
}

impl AttentionNames {
    /// The names of the fields.
    pub const DEFAULT: Self = Self {
        query: "query",
        key: "key",
        value: "value",
        qkv: "qkv",
        out: "out",
        query_norm: "query_norm",
        key_norm: "key_norm",
    };

    /// Those of Hugging Face's Llama and its relatives, such as `q_proj`.
    pub const LLAMA: Self = Self {
        query: "q_proj",
        key: "k_proj",
        value: "v_proj",
        qkv: "qkv_proj",
        out: "o_proj",
        query_norm: "q_norm",
        key_norm: "k_norm",
    };
}

/// The paths of the parts of an [`Mlp`](super::Mlp). A path may have dots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MlpNames {
    /// The projection that goes through the activation, in a gated MLP.
    pub gate: &'static str,
    /// The projection to the intermediate size.
    pub up: &'static str,
    /// The fused projection of both.
    pub gate_up: &'static str,
    /// The projection back.
    pub down: &'static str,
}

impl MlpNames {
    /// The names of the fields.
    pub const DEFAULT: Self = Self { gate: "gate", up: "up", gate_up: "gate_up", down: "down" };

    /// Those of Hugging Face's Llama and its relatives, such as `gate_proj`.
    pub const LLAMA: Self =
        Self { gate: "gate_proj", up: "up_proj", gate_up: "gate_up_proj", down: "down_proj" };
}

/// The paths of the parts of a [`TransformerBlock`](super::TransformerBlock). An empty path adds no step.
///
/// To match other files, change what differs from a preset:
///
/// ```
/// # use shapewise::nn::{BlockNames, MlpNames};
/// const OPT: BlockNames = BlockNames {
///     attn_norm: "self_attn_layer_norm",
///     mlp_norm: "final_layer_norm",
///     mlp: "",
///     mlp_parts: MlpNames { up: "fc1", down: "fc2", ..MlpNames::DEFAULT },
///     ..BlockNames::LLAMA
/// };
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockNames {
    /// The self-attention.
    pub attn: &'static str,
    /// The paths within the self-attention, and within the cross-attention.
    pub attn_parts: AttentionNames,
    /// The norm of the self-attention.
    pub attn_norm: &'static str,
    /// The sandwich norm after the self-attention.
    pub attn_out_norm: &'static str,
    /// The cross-attention.
    pub cross_attn: &'static str,
    /// The norm of the cross-attention.
    pub cross_attn_norm: &'static str,
    /// The MLP, or the mixture of experts.
    pub mlp: &'static str,
    /// The paths within the MLP.
    pub mlp_parts: MlpNames,
    /// The norm of the MLP.
    pub mlp_norm: &'static str,
    /// The sandwich norm after the MLP.
    pub mlp_out_norm: &'static str,
    /// The layer scale of the self-attention.
    pub attn_scale: &'static str,
    /// The layer scale of the MLP.
    pub mlp_scale: &'static str,
    /// Whether [`parameters`](crate::Module::parameters) lists each norm before its layer, and not after it.
    pub lists_norms_first: bool,
}

impl BlockNames {
    /// The names of the fields, which are those of a [`DecoderBlock`](super::DecoderBlock) too.
    pub const DEFAULT: Self = Self {
        attn: "attn",
        attn_parts: AttentionNames::DEFAULT,
        attn_norm: "attn_norm",
        attn_out_norm: "attn_out_norm",
        cross_attn: "cross_attn",
        cross_attn_norm: "cross_attn_norm",
        mlp: "mlp",
        mlp_parts: MlpNames::DEFAULT,
        mlp_norm: "mlp_norm",
        mlp_out_norm: "mlp_out_norm",
        attn_scale: "attn_scale",
        mlp_scale: "mlp_scale",
        lists_norms_first: true,
    };

    /// Those of Hugging Face's Llama, Mistral, Qwen and Phi-3.
    pub const LLAMA: Self = Self {
        attn: "self_attn",
        attn_parts: AttentionNames::LLAMA,
        attn_norm: "input_layernorm",
        mlp_parts: MlpNames::LLAMA,
        mlp_norm: "post_attention_layernorm",
        ..Self::DEFAULT
    };

    /// Those of Hugging Face's Gemma 2 and 3, which have sandwich norms.
    pub const GEMMA: Self = Self {
        attn_out_norm: "post_attention_layernorm",
        mlp_norm: "pre_feedforward_layernorm",
        mlp_out_norm: "post_feedforward_layernorm",
        ..Self::LLAMA
    };
}
