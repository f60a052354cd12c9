//! What transformers calls each of GGUF's tensors.

/// The name of a tensor in a GGUF file, such as `blk.0.attn_q.weight`.
#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    pub layer: Option<usize>,
    pub part: &'a str,
    /// The first files of Mixtral have a tensor for each expert.
    pub expert: Option<&'a str>,
    /// `weight`, `bias`, `scale`, or nothing.
    pub role: &'a str,
}

impl<'a> Name<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (layer, part, expert, role) = match name.split('.').collect::<Vec<_>>()[..] {
            ["blk", layer, part] => (Some(layer), part, None, ""),
            ["blk", layer, part, role] => (Some(layer), part, None, role),
            ["blk", layer, part, expert, role] => (Some(layer), part, Some(expert), role),
            [part, role] => (None, part, None, role),
            _ => return None,
        };
        Some(Self { layer: layer.map(str::parse).transpose().ok()?, part, expert, role })
    }

    /// That in transformers, for a file of this `architecture`.
    pub fn theirs(&self, architecture: &str) -> Option<String> {
        let Self { part, role, .. } = *self;
        let layer = self.layer.map(|layer| format!("model.layers.{layer}.")).unwrap_or_default();
        if let Some(expert) = self.expert {
            let matrix = common_module(part)?.strip_prefix("mlp.")?;
            return Some(format!("{layer}mlp.experts.{expert}.{matrix}.{role}"));
        }
        if let Some(parameter) = parameter(architecture, part, role) {
            return Some(format!("{layer}{parameter}"));
        }
        let module = own_module(architecture, part).or(common_module(part))?;
        Some(format!("{layer}{module}.{role}"))
    }
}

/// Those that are no module's weight or bias there.
fn parameter(architecture: &str, part: &str, role: &str) -> Option<&'static str> {
    Some(match (architecture, part, role) {
        ("gpt-oss", "attn_sinks", "weight") => "self_attn.sinks",
        ("qwen35" | "qwen35moe", "ssm_a", "") => "linear_attn.A_log",
        ("qwen35" | "qwen35moe", "ssm_dt", "bias") => "linear_attn.dt_bias",
        ("gemma4", "layer_output_scale", "weight") => "layer_scalar",
        ("gemma4", "ffn_gate_inp", "scale") => "router.scale",
        ("gemma4", "ffn_down_exps", "scale") => "router.per_expert_scale",
        _ => return None,
    })
}

/// Where an architecture differs from the others.
fn own_module(architecture: &str, part: &str) -> Option<&'static str> {
    Some(match (architecture, part) {
        ("gemma2" | "gemma3" | "gemma4", "ffn_norm") => "pre_feedforward_layernorm",
        ("gemma4", "ffn_gate_inp") => "router.proj",
        ("gemma4", "ffn_gate_exps") => "experts.gate_proj",
        ("gemma4", "ffn_up_exps") => "experts.up_proj",
        ("gemma4", "ffn_down_exps") => "experts.down_proj",
        ("gemma4", "pre_ffw_norm_2") => "pre_feedforward_layernorm_2",
        ("gemma4", "post_ffw_norm_1") => "post_feedforward_layernorm_1",
        ("gemma4", "post_ffw_norm_2") => "post_feedforward_layernorm_2",
        ("gemma4", "per_layer_token_embd") => "model.embed_tokens_per_layer",
        ("gemma4", "per_layer_model_proj") => "model.per_layer_model_projection",
        ("gemma4", "per_layer_proj_norm") => "model.per_layer_projection_norm",
        ("gemma4", "inp_gate") => "per_layer_input_gate",
        ("gemma4", "proj") => "per_layer_projection",
        ("gemma4", "post_norm") => "post_per_layer_input_norm",
        ("gpt-oss", "ffn_gate_inp") => "mlp.router",
        ("phi3", "ffn_up") => "mlp.gate_up_proj",
        ("qwen35" | "qwen35moe", "attn_qkv") => "linear_attn.in_proj_qkv",
        ("qwen35" | "qwen35moe", "attn_gate") => "linear_attn.in_proj_z",
        ("qwen35" | "qwen35moe", "ssm_beta") => "linear_attn.in_proj_b",
        ("qwen35" | "qwen35moe", "ssm_alpha") => "linear_attn.in_proj_a",
        ("qwen35" | "qwen35moe", "ssm_conv1d") => "linear_attn.conv1d",
        ("qwen35" | "qwen35moe", "ssm_norm") => "linear_attn.norm",
        ("qwen35" | "qwen35moe", "ssm_out") => "linear_attn.out_proj",
        _ => return None,
    })
}

fn common_module(part: &str) -> Option<&'static str> {
    Some(match part {
        "token_embd" => "model.embed_tokens",
        "output_norm" => "model.norm",
        "output" => "lm_head",
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_qkv" => "self_attn.qkv_proj",
        "attn_output" => "self_attn.o_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "ffn_norm" | "post_attention_norm" => "post_attention_layernorm",
        "post_ffw_norm" => "post_feedforward_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        "ffn_gate_inp" => "mlp.gate",
        "ffn_gate_exps" => "mlp.experts.gate_proj",
        "ffn_up_exps" => "mlp.experts.up_proj",
        "ffn_down_exps" => "mlp.experts.down_proj",
        "ffn_gate_inp_shexp" => "mlp.shared_expert_gate",
        "ffn_gate_shexp" => "mlp.shared_expert.gate_proj",
        "ffn_up_shexp" => "mlp.shared_expert.up_proj",
        "ffn_down_shexp" => "mlp.shared_expert.down_proj",
        _ => return None,
    })
}
