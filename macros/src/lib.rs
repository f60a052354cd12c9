//! The procedural macros of `shapewise`. Use them through that crate, which documents them.

mod einsum;
mod module;
#[cfg(feature = "onnx")]
mod onnx;
mod operand;
mod rearrange;

use proc_macro::TokenStream;
use syn::{DeriveInput, parse_macro_input};

/// Implements `Module` by visiting each field. A field takes `#[module(skip)]` or `#[module(rename = "name")]`.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    module::derive(&parse_macro_input!(input as DeriveInput)).into()
}

#[doc(hidden)]
#[proc_macro]
pub fn einsum(input: TokenStream) -> TokenStream {
    einsum::expand(&parse_macro_input!(input as operand::Call))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

#[doc(hidden)]
#[proc_macro]
pub fn rearrange(input: TokenStream) -> TokenStream {
    rearrange::expand(&parse_macro_input!(input as operand::Call))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

/// Makes a module for an ONNX file, with a `Model` whose `forward` has the types of the file's signature.
///
/// `onnx!("models/net.onnx")` names it `net`, and `onnx!(pub mod name = "..")` as you choose. The path starts at the
/// crate's folder. Each symbolic size becomes a dim of that module, such as `net::BatchSize`, and the outputs are the
/// fields of `net::Outputs`. The weights are read when the program runs, by `net::Model::open`.
#[cfg(feature = "onnx")]
#[proc_macro]
pub fn onnx(input: TokenStream) -> TokenStream {
    onnx::expand(&parse_macro_input!(input as onnx::Call))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}
