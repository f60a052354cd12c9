//! The procedural macros of `shapewise`. Use them through that crate, which documents them.

mod einsum;
mod module;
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
