//! The tests of the public API, in one binary so that linking stays fast.

mod adapters;
mod as_written;
mod attention;
mod augmentation;
mod autograd;
mod blocks;
mod by_value;
#[path = "../../examples/device_check/catalog.rs"]
mod catalog;
#[cfg(feature = "pretrained")]
mod chat;
mod checkpoints;
#[cfg(feature = "mpi")]
mod cluster;
mod common;
mod convolution;
mod ctc;
mod custom_ops;
mod decoders;
mod devices;
mod distributions;
mod dropout;
mod dry_runs;
mod dynamic;
mod edge_cases;
mod elements;
mod encoder_families;
#[cfg(feature = "pretrained")]
mod encoder_inputs;
mod encoders;
mod examples;
mod experts;
mod families;
mod files;
mod fine_tuning;
mod fourier;
#[cfg(feature = "pretrained")]
mod from_bytes;
mod gguf;
#[cfg(all(feature = "cuda", feature = "hip", target_arch = "x86_64", target_os = "linux"))]
mod gpu;
mod gpu_decoding;
mod gpu_loops;
mod grouped_keys;
#[cfg(feature = "llguidance")]
mod guided;
#[cfg(feature = "pretrained")]
mod hub;
#[cfg(feature = "image")]
mod image_folders;
mod image_layouts;
#[cfg(feature = "image")]
mod image_training;
mod inference;
mod kernels;
mod layers;
mod limits;
#[cfg(feature = "linalg")]
mod linalg;
mod logs;
mod losses;
mod math;
#[cfg(target_os = "linux")]
#[cfg(feature = "pretrained")]
mod media;
mod memory;
mod mixed;
mod model_configs;
#[cfg(feature = "pretrained")]
mod model_inputs;
mod models;
mod modules;
mod narrow_weights;
mod networks;
#[cfg(feature = "onnx")]
mod onnx;
#[cfg(feature = "onnx")]
mod onnx_control;
#[cfg(feature = "onnx")]
mod onnx_quantized;
mod optimizers;
mod own_models;
mod packed;
mod padding;
mod plans;
mod prefetching;
#[cfg(feature = "pretrained")]
mod pretrained;
mod pretraining;
mod printing;
mod products;
mod properties;
mod pytorch;
mod random;
mod recipes;
mod recurrent;
mod released;
#[cfg(feature = "pretrained")]
mod reply_masks;
mod requests;
mod rows;
mod saved_folders;
mod scan;
mod science_cases;
mod scientific_models;
#[cfg(feature = "server")]
mod server;
mod sessions;
mod settings;
#[cfg(feature = "pretrained")]
mod settings_of_inputs;
mod small_models;
#[cfg(feature = "pretrained")]
mod speech;
mod steps;
mod threads;
mod token_files;
#[cfg(feature = "pretrained")]
mod tool_calls;
mod tracing;
mod trainer_hooks;
mod training;
mod transformer;
mod transforms;
mod typed;
