//! The tests of the public API, in one binary so that linking stays fast.

mod autograd;
mod catalog;
mod common;
mod dynamic;
mod edge_cases;
mod elements;
mod examples;
mod kernels;
mod layers;
mod math;
mod modules;
mod optimizers;
mod plans;
mod printing;
mod properties;
mod pytorch;
mod random;
mod tracing;
mod typed;
