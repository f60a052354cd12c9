//! The lazy, untyped graph: nodes, the ops that build them, and their evaluation.
//!
//! Ops here take shapes that fit, by NumPy's rules, and `Op::infer` holds them to that. The checks that explain a shape error are in `tensor`.

pub(crate) mod attention;
mod beta;
mod bits;
mod cache;
mod capture;
pub(crate) mod composite;
mod ctc;
mod cumulative;
mod custom;
mod donate;
mod einsum;
mod elementwise;
mod eval;
mod expand;
mod fingerprint;
mod for_loop;
mod fourier;
mod gamma;
mod linalg;
mod listing;
mod means;
mod movement;
mod node;
mod overflow;
mod random;
mod recurrent;
mod reduce;
mod replay;
mod resize;
mod rotary;
mod routed;
mod scan;
mod scope;
#[cfg(feature = "onnx")]
mod settle;
mod sources;
mod trigonometry;
mod walk;
mod weights;
mod window;

pub(crate) use beta::sample_beta;
pub(crate) use bits::BitOp;
pub(crate) use einsum::{Term, einsum};
pub(crate) use elementwise::{SELU_ALPHA, SELU_SCALE};
pub(crate) use eval::{evaluate, evaluate_donating};
pub(crate) use fingerprint::fingerprint;
pub(crate) use for_loop::{Carry, Sliced, StepGraph};
pub(crate) use listing::{as_dot, as_text};
pub(crate) use means::divisor_values;
pub(crate) use node::Node;
pub(crate) use random::Key;
pub(crate) use replay::{Interface, Partial, Replay};
pub(crate) use resize::{Filter, Kernel};
pub(crate) use routed::Grouping;
pub(crate) use scope::{Follows, Scope, Scopes};
#[cfg(feature = "onnx")]
pub(crate) use settle::settle;
pub(crate) use walk::{Visit, sites, walk};
pub(crate) use weights::Weights;
