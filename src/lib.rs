//! Deep learning in which a wrong shape does not compile.
//!
//! A [`Tensor`] carries its shape in its type. `#[derive(Module)]` makes a struct a model. Underneath, one lazy
//! graph is differentiated, fused and run on SIMD kernels or a GPU.
//!
//! ```
//! use shapewise::prelude::*;
//!
//! dim!(Batch); // a named size, known only at run time
//!
//! #[derive(Module)]
//! struct Mlp {
//!     hidden: Linear<784, 128>,
//!     output: Linear<128, 10>,
//! }
//!
//! impl Mlp {
//!     fn forward(&self, x: &Tensor<shape![Batch, 784]>) -> Tensor<shape![Batch, 10]> {
//!         self.output.forward(&self.hidden.forward(x).relu())
//!     }
//! }
//!
//! fn train(images: &Tensor<shape![Batch, 784]>, labels: &Tensor<shape![Batch], u32>) -> Result<Mlp> {
//!     let mut rng = Rng::new(0);
//!     let mut model = Mlp { hidden: Linear::new(&mut rng), output: Linear::new(&mut rng) };
//!     let mut optimizer = AdamW::new(1e-3);
//!     for _ in 0..100 {
//!         let (loss, grads) = value_and_grad(&model, |m| cross_entropy(&m.forward(images), labels));
//!         optimizer.step(&mut model, grads)?;
//!         println!("{}", loss.item()?);
//!     }
//!     Ok(model)
//! }
//! # let images = Tensor::uniform_sized(sizes![Batch::size(4), 784], &mut Rng::new(1));
//! # let model = train(&images, &Tensor::from_vec(vec![3, 1, 4, 1], [4])?)?;
//! # assert_eq!(model.forward(&images).argmax::<-1>().to_vec()?, [3, 1, 4, 1]);
//! # Ok::<(), Error>(())
//! ```
//!
//! | Feature | What it adds |
//! |---|---|
//! | `cuda`, `hip` | [`Device::cuda`] and [`Device::hip`] |
//! | `image` | `ImageFolder`, a dataset of pictures |
//! | `mpi` | several ranks in a [`Cluster`](train::Cluster) |
//! | `pretrained` | the Hugging Face hub, tokenizers and image files, for [`models`] |
//! | `linalg` | `cholesky`, `solve`, `qr`, `eigh`, `svd` and their like |
//! | `ndarray` | conversions to and from its arrays |
//! | `blas` | f32 products by OpenBLAS or MKL |
//!
//! Whatever these pages hide is no part of the API, and a trait that requires hidden items is not for others to implement.

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

// Only the example `serve` uses these, and a dev-dependency cannot be optional.
#[cfg(feature = "server")]
use {axum as _, subtle as _, tokio as _, tokio_stream as _};

// The derive names this crate as users do.
extern crate self as shapewise;

mod autodiff;
mod batching;
mod decoding;
pub mod distributions;
mod graph;
pub mod io;
mod memory;
pub mod models;
mod module;
pub mod network;
pub mod nn;
#[cfg(feature = "onnx")]
pub mod onnx;
mod opaque;
pub mod optim;
pub mod shape;
mod tensor;
pub mod train;

pub use backend::profile::{KernelProfile, Profile};
pub use backend::{Device, InstructionSet};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use ir::{DType, Element, Float, Index, Number};
pub use module::complex::ComplexParam;
pub use module::{
    Buffer, ExampleGrads, Forward, Grads, Mode, Module, Param, Precision, Traced, Trainable, Visitor,
    per_example_grads, trace, value_and_grad, value_and_grad_with,
};

// The compiler's messages use the shortest path to a type, and are full of this one.
#[doc(hidden)]
pub use shape::Const;
use shapewise_backend::{backend, error, ir};
pub use shapewise_macros::Module;
#[cfg(feature = "onnx")]
pub use shapewise_macros::onnx;
pub use tensor::Complex;
pub use tensor::augment::{Border, ImageShape};
pub use tensor::{
    AttentionOptions, Bitwise, CustomOp, DynTensor, Examples, Logical, MergeAxes, Nested, Operand, Prefixed,
    Resampling, Rng, Tensor, TensorOf, Tensors, einsum, eval, grad, gradcheck, hvp, jacobian, jvp, recompute,
    vmap,
};
pub use tensor::{Steps, scan};

/// What most programs need: `use shapewise::prelude::*;`.
///
/// A release may add names. A program's own definitions and its imports by name shadow them. Words that many programs
/// define, such as `Config`, `Mlp` and `Norm`, stay in their modules, and so do the pretrained [`models`].
pub mod prelude {
    // Its methods, under no name that could clash.
    pub use crate::Border;
    pub use crate::MergeAxes as _;
    pub use crate::io::{NamedTensors, TensorFile, TokenType};
    pub use crate::nn::{
        Activation, AttentionConfig, AvgPool, AvgPool1d, AvgPool2d, BatchNorm, Bidirectional, BlockNames,
        Cache, CausalConv1d, CausalSelfAttention, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d,
        ConvTranspose3d, Convolution, Convolution1d, Convolution2d, CrossAttention, CrossEntropy, DecodeStep,
        Decoder, DecoderBlock, Dense, DownConv2d, Dropout, DynWindow, Elu, Embedding, EncoderBlock,
        FeedForward, Flatten, Gelu, GeluTanh, GlobalAvgPool2d, GroupNorm, GroupedConv1d, GroupedConv2d,
        GroupedConv3d, GroupedQueryAttention, Gru, Hardsigmoid, Hardswish, Init, InstanceNorm, KvCache,
        LayerNorm, LeakyRelu, LearnedPositions, Linear, LogSoftmax, Lora, Lstm, MaxPool, MaxPool1d,
        MaxPool2d, Mish, MixtureOfExperts, MlpConfig, MultiHeadAttention, PRelu, Pairing, Positions, Relu,
        Relu6, RmsNorm, RopeScaling, Rotary, Rotation, SameConv1d, SameConv2d, SelectiveScan, SelfAttention,
        Selu, Sigmoid, Silu, Softmax, Softplus, SwiGlu, Tanh, TransformerBlock, UpConv2d, Upsample2d,
        WeightlessNorm, binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, huber_loss,
        kl_div_loss, l1_loss, mse_loss, nll_loss, weighted_binary_cross_entropy_with_logits,
    };
    pub use crate::nn::{Ctc, ctc_loss};
    pub use crate::nn::{Routing, soft_cross_entropy};
    pub use crate::optim::{
        Adam, AdamRule, AdamW, Ema, Lbfgs, Muon, MuonRule, Optimizer, ParamGroup, RmsProp, RmsPropRule,
        Schedule, Sgd, SgdRule, Step, UpdateRule,
    };
    pub use crate::scan;
    pub use crate::shape::{
        Any, Ceil, Const, Dim, Dyn, Half, Idx, One, Padded, Prod, Quot, Ranked, SamePadding, Shape, Size,
        Sizes, Sum, Twice, Window,
    };
    #[cfg(feature = "image")]
    pub use crate::train::ImageFolder;
    pub use crate::train::{
        Batches, Checkpoint, Cluster, Dataset, History, Progress, TokenFile, TrainStep, Trainer, Verbosity,
    };
    pub use crate::{
        AttentionOptions, Buffer, CustomOp, DType, Device, DynTensor, Error, Forward, Grads, Mode, Module,
        Param, Precision, Profile, Resampling, Result, Rng, Tensor, axes, bf16, dim, einsum, eval, f16, grad,
        gradcheck, hvp, jacobian, jvp, per_example_grads, rearrange, recompute, shape, sizes, trace,
        value_and_grad, value_and_grad_with, vmap,
    };
    pub use crate::{Complex, ComplexParam};
}

/// What the macros expand to. It is no part of the API.
#[doc(hidden)]
pub mod __private {
    pub use shapewise_macros::{einsum, rearrange};
    pub use typenum::B0;

    pub use crate::shape::simplify::Kind;
    pub use crate::shape::sizes::size;
    pub use crate::tensor::pattern::{borrowed, raw_of, typed_einsum, typed_rearrange};

    pub type Itself<T> = T;

    pub mod class {
        pub use crate::shape::class::{Formula, Nameless, Plain};
    }
}

/// Compiles and runs the Rust in the README and the docs.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($(#[$condition:meta])? $name:ident $path:literal)*) => {$(
            $(#[$condition])?
            #[doc = include_str!($path)]
            struct $name;
        )*};
    }
    pages! {
        Readme "../README.md"
        Contributing "../CONTRIBUTING.md"
        Tensors "../docs/tensors.md"
        Shapes "../docs/shapes.md"
        Autograd "../docs/autograd.md"
        Science "../docs/science.md"
        Training "../docs/training.md"
        Decoder "../docs/decoder.md"
        Devices "../docs/devices.md"
        Distributed "../docs/distributed.md"
        Files "../docs/files.md"
        Models "../docs/models.md"
        Serving "../docs/serving.md"
        #[cfg(feature = "tokenizers")]
        Server "../docs/server.md"
        Encoders "../docs/encoders.md"
        Onnx "../docs/onnx.md"
        Plugins "../docs/plugins.md"
        FromPytorch "../docs/from-pytorch.md"
        Performance "../docs/performance.md"
        Architecture "../docs/architecture.md"
    }
    #[cfg(feature = "image")]
    pages! { Data "../docs/data.md" }
}
