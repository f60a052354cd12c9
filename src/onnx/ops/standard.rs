//! The table of ONNX's own operators on tensors.

use super::checked::{beside, one};
use super::elementwise::{arithmetic, combined, compare, logical, numeric, real};
use super::movement::{reshaped, squeezed, unsqueezed};
use super::recurrent::{Kind, recurrent};
use super::reduce::{extreme, reduce, reduce_real};
use super::*;
use crate::graph::{BitOp, Node, SELU_ALPHA, SELU_SCALE};
use crate::ir::{Binary, Composite, Reduction, Unary};

const REDUCE: &str = "axes keepdims noop_with_empty_axes";
const CONV: &str = "auto_pad dilations group kernel_shape pads strides";

operators! { call:
    "Abs" => numeric(call, Node::abs),
    "Neg" => numeric(call, Node::neg),
    "Sign" => numeric(call, Node::sign),
    "Relu" => numeric(call, |x| if x.dtype().is_float() { x.composite(Composite::Relu) } else { x.max(0.0) }),
    "Reciprocal" => real(call, Node::recip),
    "Sqrt" => real(call, Node::sqrt),
    "Exp" => real(call, Node::exp),
    "Expm1" => real(call, |x| x.composite(Composite::Expm1)),
    "Log" => real(call, Node::log),
    "Log1p" => real(call, Node::log1p),
    "Erf" => real(call, Node::erf),
    "Floor" => real(call, |x| x.unary(Unary::Floor)),
    "Ceil" => real(call, Node::ceil),
    "Round" => real(call, |x| x.unary(Unary::Round)),
    "Sin" => real(call, Node::sin),
    "Cos" => real(call, Node::cos),
    "Tan" => real(call, Node::tan),
    "Asin" => real(call, Node::asin),
    "Acos" => real(call, Node::acos),
    "Atan" => real(call, Node::atan),
    "Sinh" => real(call, Node::sinh),
    "Cosh" => real(call, Node::cosh),
    "Tanh" => real(call, |x| x.unary(Unary::Tanh)),
    "Asinh" => real(call, Node::asinh),
    "Acosh" => real(call, Node::acosh),
    "Atanh" => real(call, Node::atanh),
    "IsNaN" => elementwise::is_nan(call),
    "IsInf" ["detect_negative detect_positive"] => elementwise::is_inf(call),
    "Cast" ["to saturate round_mode"] => elementwise::cast(call),
    "CastLike" ["saturate round_mode"] => elementwise::cast(call),
    "BitCast" ["to"] => bits::reinterpret(call),
    "Clip" ["min max"] => elementwise::clip(call),

    "Sigmoid" => real(call, |x| x.composite(Composite::Sigmoid)),
    "Softplus" => real(call, |x| x.composite(Composite::Softplus)),
    "Softsign" => real(call, Node::softsign),
    "Mish" => real(call, Node::mish),
    "Gelu" ["approximate"] => one(elementwise::gelu(call, &call.real(0)?.widened())?.cast(call.node(0)?.dtype())),
    "Swish" ["alpha"] => one(elementwise::swish(call, &call.real(0)?.widened())?.cast(call.node(0)?.dtype())),
    "GeGLU" ["approximate"] => elementwise::gated(call, elementwise::gelu),
    "SwiGLU" ["alpha"] => elementwise::gated(call, elementwise::swish),
    "Elu" ["alpha"] => call.number("alpha", 1.0).and_then(|alpha| real(call, |x| x.elu(alpha, 1.0))),
    "Celu" ["alpha"] => call.number("alpha", 1.0).and_then(|alpha| real(call, |x| x.celu(alpha))),
    "Selu" ["alpha gamma"] => {
        let (alpha, gamma) = (call.number("alpha", SELU_ALPHA)?, call.number("gamma", SELU_SCALE)?);
        real(call, |x| x.selu(alpha, gamma))
    },
    "LeakyRelu" ["alpha"] => {
        call.number("alpha", 0.01).and_then(|slope| real(call, |x| x.leaky_relu(&Node::constant(slope, &[], x.dtype()))))
    },
    "PRelu" => one(call.real(0)?.leaky_relu(&beside(call.node(1)?, call.node(0)?)?)),
    "ThresholdedRelu" ["alpha"] => call.number("alpha", 1.0).and_then(|least| real(call, |x| x.only_where(&x.gt(least), 0.0))),
    "HardSigmoid" ["alpha beta"] => {
        let (slope, offset) = (call.number("alpha", 0.2)?, call.number("beta", 0.5)?);
        real(call, |x| elementwise::hard_sigmoid(x, slope, offset))
    },
    "HardSwish" => real(call, Node::hardswish),
    "Shrink" ["bias lambd"] since 9 => elementwise::shrink(call),

    "Add" => arithmetic(call, Binary::Add),
    "Sub" => arithmetic(call, Binary::Sub),
    "Mul" => arithmetic(call, Binary::Mul),
    "Div" => arithmetic(call, Binary::Div),
    "Pow" => elementwise::power(call),
    "Mod" ["fmod"] => elementwise::modulo(call),
    "Max" => one(combined(call, Binary::Max)?),
    "Min" => one(combined(call, Binary::Min)?),
    "Sum" => one(combined(call, Binary::Add)?),
    "Mean" => one(combined(call, Binary::Add)?.div(call.edges.len() as f64)),
    "Equal" => compare(call, Binary::Eq, false),
    "Less" => compare(call, Binary::Lt, false),
    "LessOrEqual" => compare(call, Binary::Le, false),
    "Greater" => compare(call, Binary::Lt, true),
    "GreaterOrEqual" => compare(call, Binary::Le, true),
    "Not" since 1 => one(call.node(0)?.not()),
    "And" since 7 => logical(call, Binary::Min),
    "Or" since 7 => logical(call, Binary::Max),
    "Xor" since 7 => logical(call, Binary::Ne),
    "Where" => elementwise::select(call),
    "BitwiseNot" => bits::not(call),
    "BitwiseAnd" => bits::bitwise(call, BitOp::And),
    "BitwiseOr" => bits::bitwise(call, BitOp::Or),
    "BitwiseXor" => bits::bitwise(call, BitOp::Xor),
    "BitShift" ["direction"] => bits::shift(call),
    "Pack" ["axis bits group_size radix output_type"] => packing::pack(call),
    "Unpack" ["axis bits group_size radix"] => packing::unpack(call),

    "Constant" ["value value_float value_floats value_int value_ints"] => create::constant(call),
    "ConstantOfShape" ["value"] => create::constant_of_shape(call),
    "Shape" ["start end"] => create::shape(call),
    "Size" => create::size(call),
    "Range" ["stash_type"] => create::range(call),
    "EyeLike" ["dtype k"] => create::eye_like(call),
    "OneHot" ["axis"] => create::one_hot(call),
    "HannWindow" ["periodic output_datatype"] => create::window(call, &[0.5, 0.5]),
    "BlackmanWindow" ["periodic output_datatype"] => create::window(call, &[0.42, 0.5, 0.08]),
    "HammingWindow" ["periodic output_datatype alpha beta"] => {
        let alpha = if call.opset < 29 { 25.0 / 46.0 } else { 0.54 };
        create::window(call, &[call.number("alpha", alpha)?, call.number("beta", 1.0 - alpha)?])
    },

    "RandomNormal" ["dtype mean scale seed shape"] => random::normal(call),
    "RandomNormalLike" ["dtype mean scale seed"] => random::normal(call),
    "RandomUniform" ["dtype high low seed shape"] => random::uniform(call),
    "RandomUniformLike" ["dtype high low seed"] => random::uniform(call),
    "Bernoulli" ["dtype seed"] => random::bernoulli(call),
    "Multinomial" ["dtype sample_size seed"] => random::multinomial(call),
    "Dropout" ["ratio seed"] => random::dropout(call),

    "DFT" ["axis inverse onesided"] => signal::dft(call),
    "STFT" ["onesided"] => signal::stft(call),
    "MelWeightMatrix" ["output_datatype"] => signal::mel_weights(call),

    "Reshape" ["allowzero"] => one(call.node(0)?.reshape(&reshaped(call)?)),
    "Squeeze" ["axes"] => one(call.node(0)?.reshape(&squeezed(call)?)),
    "Unsqueeze" ["axes"] => one(call.node(0)?.reshape(&unsqueezed(call)?)),
    "Flatten" ["axis"] => movement::flatten(call),
    "Transpose" ["perm"] => movement::transpose(call),
    "Expand" => movement::broadcast(call),
    "Concat" ["axis"] => movement::join(call),
    "Split" ["axis split num_outputs"] => movement::split(call),
    "Slice" ["starts ends axes"] => movement::slice(call),
    "Tile" => movement::tile(call),
    "Pad" ["mode pads value"] => movement::pad(call),
    "CenterCropPad" ["axes"] => movement::center_crop_pad(call),
    "DepthToSpace" ["blocksize mode"] => movement::depth_to_space(call),
    "SpaceToDepth" ["blocksize mode"] => movement::space_to_depth(call),
    "Trilu" ["upper"] => movement::triangle(call),

    "Gather" ["axis"] => indexing::gather(call),
    "GatherElements" ["axis"] => indexing::gather_elements(call),
    "GatherND" ["batch_dims"] => indexing::gather_nd(call),
    "Scatter" ["axis"] since 9 => indexing::scatter_elements(call),
    "ScatterElements" ["axis reduction"] => indexing::scatter_elements(call),
    "ScatterND" ["reduction"] => indexing::scatter_nd(call),
    "TensorScatter" ["axis mode"] => indexing::tensor_scatter(call),
    "ReverseSequence" ["batch_axis time_axis"] since 10 => indexing::reverse_sequence(call),
    "NonZero" => indexing::nonzero(call),
    "Compress" ["axis"] => indexing::compress(call),
    "TopK" ["axis k largest sorted"] => indexing::top_k(call),
    "Unique" ["axis sorted"] => selection::unique(call),
    "NonMaxSuppression" ["center_point_box"] => selection::non_max_suppression(call),

    "ReduceSum" [REDUCE] => reduce(call, Node::sum),
    "ReduceProd" [REDUCE] => reduce(call, |x, axes| x.reduce(Reduction::Prod, axes)),
    "ReduceMax" [REDUCE] => reduce(call, |x, axes| extreme(x, axes, Reduction::Max)),
    "ReduceMin" [REDUCE] => reduce(call, |x, axes| extreme(x, axes, Reduction::Min)),
    "ReduceL1" [REDUCE] => reduce(call, |x, axes| x.abs().sum(axes)),
    "ReduceSumSquare" [REDUCE] => reduce(call, |x, axes| x.square().sum(axes)),
    "ReduceMean" [REDUCE] => reduce_real(call, Node::mean),
    "ReduceL2" [REDUCE] => reduce_real(call, |x, axes| x.norm(axes, 2.0)),
    "ReduceLogSum" [REDUCE] => reduce_real(call, |x, axes| x.sum(axes).log()),
    "ReduceLogSumExp" [REDUCE] => reduce_real(call, Node::logsumexp),
    "ArgMax" ["axis keepdims select_last_index"] => reduce::position_of(call, Reduction::Max),
    "ArgMin" ["axis keepdims select_last_index"] => reduce::position_of(call, Reduction::Min),
    "Softmax" ["axis"] => reduce::softmax(call, false),
    "LogSoftmax" ["axis"] => reduce::softmax(call, true),
    "Hardmax" ["axis"] => reduce::hardmax(call),
    "CumSum" ["exclusive reverse"] => reduce::cumulative(call, Binary::Add),
    "CumProd" ["exclusive reverse"] => reduce::cumulative(call, Binary::Mul),
    "LogCumSumExp" ["axis"] => reduce::log_cum_sum_exp(call),

    "Det" => determinant::determinant(call),
    "MatMul" => linear::matmul(call),
    "Gemm" ["alpha beta transA transB"] => linear::gemm(call),
    "Einsum" ["equation"] => linear::einsum(call),
    "GroupedMatMul" ["transB"] => linear::grouped_matmul(call),
    "MatMulInteger" since 10 => quantize::matmul_integer(call),
    "QuantizeLinear" ["axis block_size output_dtype precision saturate"] => quantize::quantize(call),
    "DequantizeLinear" ["axis block_size output_dtype"] => quantize::dequantize(call),
    "DynamicQuantizeLinear" => quantize::quantize_dynamically(call),
    "QLinearMatMul" => quantize::matmul(call),
    "QLinearConv" [CONV] => quantize::conv(call),

    "LayerNormalization" ["axis epsilon stash_type"] => norm::layer(call),
    "RMSNormalization" ["axis epsilon stash_type"] => norm::rms(call),
    // ONNX Runtime has it in ONNX's own domain.
    "SimplifiedLayerNormalization" ["axis epsilon stash_type"] => norm::rms(call),
    "BatchNormalization" ["epsilon momentum spatial training_mode"] => norm::batch(call),
    "InstanceNormalization" ["epsilon"] => norm::group(call, None),
    "GroupNormalization" ["epsilon num_groups stash_type"] => norm::group(call, Some(call.count("num_groups", None)?)),
    "LpNormalization" ["axis p"] => norm::lp(call),
    "MeanVarianceNormalization" ["axes epsilon"] => norm::mean_variance(call),
    "LRN" ["alpha beta bias size"] => norm::local_response(call),

    "Conv" [CONV] => window::conv(call),
    "ConvInteger" [CONV] since 10 => quantize::conv_integer(call),
    "ConvTranspose" ["auto_pad dilations group kernel_shape pads strides output_padding output_shape"] => window::conv_transpose(call),
    "CausalConvWithState" ["activation dilation"] => window::causal_conv(call),
    "MaxPool" ["auto_pad ceil_mode dilations kernel_shape pads strides storage_order"] => window::max_pool(call),
    "AveragePool" ["auto_pad ceil_mode dilations kernel_shape pads strides count_include_pad"] => window::average_pool(call),
    "LpPool" ["auto_pad ceil_mode dilations kernel_shape pads strides p"] => window::lp_pool(call),
    "GlobalAveragePool" => window::global_pool(call, Node::mean),
    "GlobalMaxPool" => window::global_pool(call, |x, axes| extreme(x, axes, Reduction::Max)),
    "GlobalLpPool" ["p"] => call.count("p", Some(2)).and_then(|p| window::global_pool(call, |x, axes| x.norm(axes, p as f64))),
    "Resize" [
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
         keep_aspect_ratio_policy mode nearest_mode"
    ] => resize::resize(call),
    "Upsample" ["mode scales"] => resize::resize(call),
    "MaxUnpool" ["kernel_shape pads strides"] => unpool::max_unpool(call),
    "Col2Im" ["dilations pads strides"] => unpool::columns_to_image(call),
    "GridSample" ["align_corners mode padding_mode"] => sampling::grid_sample(call),
    "AffineGrid" ["align_corners"] => sampling::affine_grid(call),
    "RoiAlign" [
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale"
    ] => sampling::roi_align(call),
    "DeformConv" ["dilations group kernel_shape offset_group pads strides"] => sampling::deform_conv(call),

    "Attention" [
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap \
         softmax_precision"
    ] => attention::attention(call),
    "LinearAttention" [
        "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads"
    ] => linear_attention::linear_attention(call),
    "RotaryEmbedding" ["interleaved num_heads rotary_embedding_dim"] => attention::rotary(call),
    "RNN" ["activations direction hidden_size layout"] => recurrent(call, Kind::Rnn),
    "GRU" ["activations direction hidden_size layout linear_before_reset"] => recurrent(call, Kind::Gru),
    "LSTM" ["activations direction hidden_size layout input_forget"] => recurrent(call, Kind::Lstm),
    "NegativeLogLikelihoodLoss" ["ignore_index reduction"] => loss::loss(call, false),
    "SoftmaxCrossEntropyLoss" ["ignore_index reduction"] => loss::loss(call, true),
}
