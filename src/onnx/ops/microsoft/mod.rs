//! ONNX Runtime's own operators, by their names within the domain `com.microsoft`. Its optimizer and its quantizers
//! write them.

mod attention;
mod blocked;
mod grouped;
mod norm;
mod products;
mod qlinear;

pub(in crate::onnx) use blocked::BlockedMatrix;

use super::checked::{beside, one};
use super::elementwise::real;
use super::{Operator, Outputs, operators, quantize};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Binary, Composite};
use crate::onnx::call::Call;

const ATTENTION: &str =
    "num_heads scale unidirectional mask_filter_value qkv_hidden_sizes do_rotary past_present_share_buffer";

operators! { call:
    "Gelu" => real(call, Node::gelu),
    "BiasGelu" => one(with_bias(call, call.real(0)?, 1)?.in_wide_type(Node::gelu)),
    "FastGelu" => one(with_bias(call, call.real(0)?, 1)?.in_wide_type(|x| x.composite(Composite::GeluTanh))),
    "QuickGelu" ["alpha"] => quick_gelu(call),

    "SkipLayerNormalization" ["epsilon"] => norm::skip(call, norm::Kind::Layer),
    "SkipSimplifiedLayerNormalization" ["epsilon"] => norm::skip(call, norm::Kind::Rms),
    "EmbedLayerNormalization" ["epsilon mask_index_type"] => norm::embed(call),

    "Attention" [ATTENTION] => attention::projected(call),
    "QAttention" [ATTENTION] => attention::quantized(call),
    "MultiHeadAttention" ["num_heads scale unidirectional mask_filter_value"] => attention::multi_head(call),
    "GroupQueryAttention" [
        "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved smooth_softmax"
    ] => grouped::attention(call),
    "RotaryEmbedding" ["interleaved num_heads rotary_embedding_dim is_packed_batching scale"] => grouped::rotary(call),

    "FusedMatMul" ["alpha transA transB transBatchA transBatchB"] => products::fused(call),
    "DynamicQuantizeMatMul" => products::dynamic(call),
    "MatMulIntegerToFloat" => products::to_float(call),
    "MatMulNBits" ["K N bits block_size accuracy_level"] => blocked::matmul(call),
    "GatherBlockQuantized" ["bits block_size gather_axis quantize_axis"] => blocked::gather(call),
    "QuantizeLinear" ["axis"] => quantize::quantize(call),
    "DequantizeLinear" ["axis"] => quantize::dequantize(call),

    "QLinearAdd" => qlinear::binary(call, Binary::Add),
    "QLinearMul" => qlinear::binary(call, Binary::Mul),
    "QLinearSigmoid" => qlinear::unary(call, |x| Ok(x.composite(Composite::Sigmoid))),
    "QLinearLeakyRelu" ["alpha"] => qlinear::unary(call, |x| Ok(x.leaky_relu(&x.number(call.number("alpha", 0.01)?)))),
    "QLinearSoftmax" ["axis opset"] => qlinear::softmax(call),
    "QLinearConcat" ["axis"] => qlinear::join(call),
    "QLinearGlobalAveragePool" ["channels_last"] => qlinear::global_pool(call),
    "QLinearAveragePool" ["auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"] => qlinear::average_pool(call),
    "QGemm" ["alpha transA transB"] => qlinear::gemm(call),
}

/// `x` plus the input at `at`, if there is one.
fn with_bias(call: &Call, x: &Node, at: usize) -> Result<Node> {
    call.optional(at).map_or_else(|| Ok(x.clone()), |bias| Ok(x.add(beside(bias, x)?)))
}

fn quick_gelu(call: &Call) -> Result<Outputs> {
    let alpha = call.number("alpha", 1.702)?;
    real(call, |x| x.mul(x.mul(alpha).composite(Composite::Sigmoid)))
}

/// Refuses an attribute that is set, and inputs from `first_unknown` on.
fn refuse(call: &Call, attributes: &[&str], first_unknown: usize) -> Result<()> {
    use super::checked::require;
    for attribute in attributes {
        require(call.int(attribute)?.unwrap_or(0) <= 0, format_args!("`{attribute}` is not implemented"))?;
    }
    (first_unknown..call.edges.len()).try_for_each(|at| {
        require(call.optional(at).is_none(), format_args!("its input {at} is not implemented"))
    })
}
