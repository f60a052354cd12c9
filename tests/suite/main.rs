//! The tests of the public API, in one binary so that linking stays fast.

mod autograd;
mod catalog;
mod checkpoints;
mod common;
mod custom_ops;
mod dynamic;
mod edge_cases;
mod elements;
mod examples;
mod files;
mod inference;
mod kernels;
mod layers;
mod losses;
mod math;
mod models;
mod modules;
mod networks;
mod optimizers;
mod plans;
#[cfg(feature = "pretrained")]
mod pretrained;
mod printing;
mod properties;
mod pytorch;
mod random;
mod tracing;
mod training;
mod typed;
