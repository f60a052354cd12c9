//! `#[derive(Module)]`.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{
    Attribute, Data, DeriveInput, Error, Fields, GenericArgument, Ident, LitStr, Member, PathArguments,
    Result, Type, TypePath, parse_quote,
};

/// A field that is not skipped.
struct Visited<'a> {
    member: Member,
    name: String,
    ty: &'a Type,
}

/// The library, under the name that the user's manifest gives it.
pub fn library() -> TokenStream {
    let name = match crate_name("shapewise") {
        Ok(FoundCrate::Name(name)) => name,
        Ok(FoundCrate::Itself) | Err(_) => "shapewise".to_owned(),
    };
    let name = Ident::new(&name, Span::call_site());
    quote!(::#name)
}

pub fn derive(input: &DeriveInput) -> TokenStream {
    // After a mistake the impl is still made, empty, so that each use of the type does not report another.
    let (variants, error) = match variants(input) {
        Ok(variants) => (variants, None),
        Err(error) => (Vec::new(), Some(error.into_compile_error())),
    };
    let library = library();
    let mut generics = input.generics.clone();
    let parameters: Vec<&Ident> = input.generics.type_params().map(|parameter| &parameter.ident).collect();
    let parts = variants
        .iter()
        .flat_map(|(_, fields)| fields)
        .flat_map(|field| apart_from_itself(field.ty, &input.ident));
    for ty in parts.filter(|ty| mentions(ty.to_token_stream(), &parameters)) {
        generics.make_where_clause().predicates.push(parse_quote!(#ty: #library::Module));
    }
    let visitor = Ident::new("visitor", Span::mixed_site());
    let visits = variants.iter().map(|(path, fields)| {
        let binding = |at: usize| format_ident!("field_{at}", span = Span::mixed_site());
        let patterns = fields.iter().enumerate().map(|(at, Visited { member, .. })| {
            let binding = binding(at);
            quote!(#member: #binding)
        });
        let calls = fields.iter().enumerate().map(|(at, Visited { name, ty, .. })| {
            let binding = binding(at);
            quote_spanned!(ty.span()=> #visitor.child::<#ty>(#name, #binding);)
        });
        quote!(if let #path { #(#patterns,)* .. } = self { #(#calls)* })
    });
    let (name, (impl_generics, type_generics, where_clause)) = (&input.ident, generics.split_for_impl());
    quote! {
        #error
        #[automatically_derived]
        #[diagnostic::do_not_recommend]
        impl #impl_generics #library::Module for #name #type_generics #where_clause {
            #[allow(irrefutable_let_patterns, unused_variables)]
            fn visit(&self, #visitor: &mut #library::Visitor<'_>) {
                #(#visits)*
            }
        }
    }
}

/// `ty`, or if it holds the type `own`, what else it holds: a bound on a recursive type would never be decided.
fn apart_from_itself<'a>(ty: &'a Type, own: &Ident) -> Vec<&'a Type> {
    let inner: Vec<&Type> = match ty {
        Type::Path(TypePath { path, .. })
            if path.segments.len() == 1 && (path.segments[0].ident == *own || path.is_ident("Self")) =>
        {
            return Vec::new();
        }
        Type::Path(TypePath { path, .. }) => match path.segments.last().map(|segment| &segment.arguments) {
            Some(PathArguments::AngleBracketed(list)) => list
                .args
                .iter()
                .filter_map(|argument| if let GenericArgument::Type(ty) = argument { Some(ty) } else { None })
                .collect(),
            _ => Vec::new(),
        },
        Type::Tuple(tuple) => tuple.elems.iter().collect(),
        Type::Array(array) => vec![&array.elem],
        Type::Slice(slice) => vec![&slice.elem],
        _ => Vec::new(),
    };
    let parts: Vec<&Type> = inner.iter().flat_map(|ty| apart_from_itself(ty, own)).collect();
    let is_whole =
        parts.len() == inner.len() && parts.iter().zip(&inner).all(|(part, ty)| std::ptr::eq(*part, *ty));
    if is_whole { vec![ty] } else { parts }
}

fn mentions(tokens: TokenStream, names: &[&Ident]) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => names.contains(&&ident),
        TokenTree::Group(group) => mentions(group.stream(), names),
        _ => false,
    })
}

/// The path and the fields of each variant. A struct is its own only variant.
fn variants(input: &DeriveInput) -> Result<Vec<(TokenStream, Vec<Visited<'_>>)>> {
    refuse_options(&input.attrs)?;
    match &input.data {
        Data::Struct(data) => Ok(vec![(quote!(Self), visited(&data.fields)?)]),
        Data::Enum(data) => data
            .variants
            .iter()
            .map(|variant| {
                refuse_options(&variant.attrs)?;
                let name = &variant.ident;
                Ok((quote!(Self::#name), visited(&variant.fields)?))
            })
            .collect(),
        Data::Union(data) => {
            Err(Error::new_spanned(data.union_token, "`Module` cannot be derived for a union: use an enum"))
        }
    }
}

fn ours(attributes: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("module"))
}

fn refuse_options(attributes: &[Attribute]) -> Result<()> {
    ours(attributes)
        .next()
        .map_or(Ok(()), |misplaced| Err(Error::new_spanned(misplaced, "`#[module(..)]` belongs on a field")))
}

fn visited(fields: &Fields) -> Result<Vec<Visited<'_>>> {
    let mut visited: Vec<Visited> = Vec::new();
    for (field, member) in fields.iter().zip(fields.members()) {
        let (name, span) = match (option(&field.attrs)?, &member) {
            (Some(FieldOption::Skip), _) => continue,
            (Some(FieldOption::Rename(name)), _) => (name.value(), name.span()),
            (None, Member::Named(name)) => (name.unraw().to_string(), name.span()),
            (None, Member::Unnamed(position)) => (position.index.to_string(), field.ty.span()),
        };
        if visited.iter().any(|earlier| earlier.name == name) {
            return Err(Error::new(
                span,
                format!("two fields have the name `{name}`, so their parameters would share paths"),
            ));
        }
        visited.push(Visited { member, name, ty: &field.ty });
    }
    Ok(visited)
}

enum FieldOption {
    Skip,
    Rename(LitStr),
}

fn option(attributes: &[Attribute]) -> Result<Option<FieldOption>> {
    const USAGE: &str = "expected `#[module(skip)]` or `#[module(rename = \"name\")]`";
    let mut found = None;
    for attribute in ours(attributes) {
        if !attribute.meta.require_list().is_ok_and(|list| !list.tokens.is_empty()) {
            return Err(Error::new_spanned(attribute, USAGE));
        }
        attribute.parse_nested_meta(|meta| {
            let option =
                if meta.path.is_ident("skip") && (meta.input.is_empty() || meta.input.peek(syn::Token![,])) {
                    FieldOption::Skip
                } else if meta.path.is_ident("rename") {
                    let name: LitStr = meta
                        .value()
                        .and_then(|value| value.parse())
                        .map_err(|error| Error::new(error.span(), USAGE))?;
                    if name.value().split('.').any(str::is_empty) {
                        return Err(Error::new(
                            name.span(),
                            "a name cannot be empty, nor can a part of it between dots",
                        ));
                    }
                    FieldOption::Rename(name)
                } else {
                    return Err(meta.error(USAGE));
                };
            found
                .replace(option)
                .map_or(Ok(()), |_| Err(meta.error("a field takes only one of `skip` and `rename`, once")))
        })?;
    }
    Ok(found)
}
