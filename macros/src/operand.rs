//! What `einsum!` and `rearrange!` share: their arguments, and the traits that take an operand's shape apart.
//!
//! Each macro expands to a local generic function whose bounds are the pattern. Those on an operand's
//! rank are local traits, so that their messages can quote it.

use proc_macro2::{TokenStream, TokenTree};
use quote::{format_ident, quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, LitStr, Result, Token};

pub struct Call {
    /// The library's `$crate`, which finds it under any name.
    pub library: TokenTree,
    pub pattern: LitStr,
    pub arguments: Vec<Expr>,
}

impl Parse for Call {
    fn parse(input: ParseStream) -> Result<Self> {
        let (library, _, pattern) = (input.parse()?, input.parse::<Token![,]>()?, input.parse()?);
        if !input.is_empty() {
            input.parse::<Token![,]>()?;
        }
        Ok(Self {
            library,
            pattern,
            arguments: Punctuated::<Expr, Token![,]>::parse_terminated(input)?.into_iter().collect(),
        })
    }
}

impl Call {
    pub fn error<T>(&self, message: String) -> Result<T> {
        Err(Error::new(self.pattern.span(), message))
    }

    /// Calls `function` on one tuple. Given the arguments one by one, the compiler would infer later shapes from
    /// the bounds, and report a bare type mismatch in place of our message.
    pub fn invocation(&self, function: &str, tensors: &[Expr], others: &[TokenStream]) -> TokenStream {
        let (library, span) = (&self.library, self.pattern.span());
        let (function, operands) = (Ident::new(function, span), Ident::new("__operands", span));
        let call = quote_spanned!(span=> #function(#operands));
        quote!(match (#(#library::__private::borrowed(#tensors),)* #(#others,)*) { #operands => #call })
    }

    /// A trait `name` for shapes of `rank` axes, behind any others if `has_rest`. It gives them as `Rest` and
    /// `Axis0`, `Axis1` and so on.
    pub fn shape_trait(&self, name: &Ident, rank: usize, has_rest: bool, subject: &str) -> TokenStream {
        let library = &self.library;
        let least = if has_rest { "at least " } else { "" };
        let message = format!(
            "{subject} needs {least}{rank} {}, but has the shape `{{Self}}`",
            if rank == 1 { "axis" } else { "axes" }
        );
        let axes: Vec<Ident> = (0..rank).map(axis).collect();
        let (rest, parameter) = if has_rest {
            (quote!(Rest), quote!(Rest: #library::shape::Shape,))
        } else {
            (quote!(()), quote!())
        };
        let shape = nested(rest.clone(), axes.iter().map(|axis| quote!(#axis)));
        quote! {
            #[diagnostic::on_unimplemented(message = #message)]
            trait #name {
                type Rest: #library::shape::Shape;
                #(type #axes: #library::shape::Dim;)*
            }
            #[diagnostic::do_not_recommend]
            impl<#parameter #(#axes: #library::shape::Dim),*> #name for #shape {
                type Rest = #rest;
                #(type #axes = #axes;)*
            }
        }
    }
}

pub fn axis(position: usize) -> Ident {
    format_ident!("Axis{position}")
}

/// The shape of `rest` followed by `dims`.
pub fn nested(rest: TokenStream, dims: impl IntoIterator<Item = TokenStream>) -> TokenStream {
    dims.into_iter().fold(rest, |shape, dim| quote!((#shape, #dim)))
}

/// The text after a leading `...`, and whether there was one.
pub fn after_ellipsis(text: &str) -> (&str, bool) {
    text.trim().strip_prefix("...").map_or((text.trim(), false), |rest| (rest, true))
}
