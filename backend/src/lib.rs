//! The lower layers of `shapewise`: the IR, its compiler, and the backends that run a plan. All of the library's
//! `unsafe` is here. It is a crate of its own so that an edit to a layer or a model builds no kernel again.
//!
//! It is no part of the API, apart from the types that `shapewise` exports. Their hidden methods are no part of it either.

#![deny(unsafe_code)]
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

#[allow(unsafe_code)]
pub mod backend;
mod compile;
pub mod error;
pub mod ir;
pub mod memory;
