//! `rearrange!`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::{Error, Expr, ExprAssign, Ident, Result};

use crate::operand::{Call, after_ellipsis, axis, nested};

/// One side of the pattern. Each axis is a group of names, and an axis of size 1 is a group of none.
struct Side {
    groups: Vec<Vec<String>>,
    has_rest: bool,
}

impl Side {
    fn parse(call: &Call, text: &str) -> Result<Self> {
        let (rest, has_rest) = after_ellipsis(text);
        let (mut side, mut open) = (Self { groups: Vec::new(), has_rest }, false);
        for word in rest.replace('(', " ( ").replace(')', " ) ").split_whitespace() {
            if !open && word != ")" {
                side.groups.push(Vec::new());
            }
            match word {
                "(" | ")" if open == (word == ")") => open = !open,
                "(" | ")" => {
                    return call.error(format!(
                        "rearrange: the parentheses in `{}` are nested or unbalanced",
                        text.trim()
                    ));
                }
                "1" => {}
                "..." => return call.error("rearrange: `...` may only come first".to_owned()),
                _ if Ident::parse_any.parse_str(word).is_err() => {
                    return call.error(format!("rearrange: `{word}` is not a name"));
                }
                _ if side.names().any(|name| name == word) => {
                    return call.error(format!("rearrange: `{word}` is twice in `{}`", text.trim()));
                }
                _ => side.groups.last_mut().into_iter().for_each(|group| group.push(word.to_owned())),
            }
        }
        if open {
            call.error(format!("rearrange: a parenthesis in `{}` is never closed", text.trim()))
        } else {
            Ok(side)
        }
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.groups.iter().flatten()
    }
}

fn sides(call: &Call) -> Result<[Side; 2]> {
    let pattern = call.pattern.value();
    let Some((from, to)) = pattern.split_once("->") else {
        return call.error("rearrange: the pattern needs a `->`".to_owned());
    };
    let (from, to) = (Side::parse(call, from)?, Side::parse(call, to)?);
    let only_in = |a: &Side, b: &Side| a.names().find(|name| b.names().all(|other| other != *name)).cloned();
    let lopsided = only_in(&from, &to)
        .or_else(|| only_in(&to, &from))
        .or((from.has_rest != to.has_rest).then(|| "...".to_owned()));
    match lopsided {
        Some(name) => call.error(format!("rearrange: `{name}` is on one side of the pattern only")),
        None => Ok([from, to]),
    }
}

/// Each `name = size` after the tensor.
fn given_sizes<'a>(arguments: &'a [Expr], from: &Side) -> Result<Vec<(String, &'a Expr)>> {
    let mut given: Vec<(String, &Expr)> = Vec::new();
    for argument in arguments {
        let Expr::Assign(ExprAssign { left, right, .. }) = argument else {
            return Err(Error::new_spanned(argument, "rearrange: after the tensor, expected `name = size`"));
        };
        let name = quote!(#left).to_string();
        if from.names().all(|known| *known != name) || given.iter().any(|(earlier, _)| *earlier == name) {
            return Err(Error::new_spanned(
                left,
                format!("rearrange: `{name}` must be a name in the pattern, with one size"),
            ));
        }
        given.push((name, right));
    }
    Ok(given)
}

pub fn expand(call: &Call) -> Result<TokenStream> {
    let [from, to] = sides(call)?;
    let Some((tensor, sizes)) = call.arguments.split_first() else {
        return call.error("rearrange: the tensor is missing".to_owned());
    };
    let (library, given) = (&call.library, given_sizes(sizes, &from)?);
    let shape = quote!(#library::shape);
    let product = |dims: Vec<TokenStream>| {
        dims.into_iter().reduce(|a, b| quote!(#shape::Prod<#a, #b>)).unwrap_or(quote!(#shape::One))
    };
    let (dims, values): (Vec<Ident>, Vec<Ident>) =
        (0..given.len()).map(|at| (format_ident!("Given{at}"), format_ident!("size{at}"))).unzip();
    let place = |name: &String| given.iter().position(|(known, _)| known == name);

    let input =
        call.shape_trait(&format_ident!("Input"), from.groups.len(), from.has_rest, "rearrange: the tensor");
    let (mut types, mut checks, mut bounds, mut groups) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (position, group) in from.groups.iter().enumerate() {
        let part = axis(position);
        let whole = quote!(<S as Input>::#part);
        let known: Vec<TokenStream> =
            group.iter().filter_map(place).map(|at| &dims[at]).map(|dim| quote!(#dim)).collect();
        let (unknown, known_product) = (group.len() - known.len(), product(known.clone()));
        if unknown > 1 {
            return call.error(format!(
                "rearrange: to split ({}), give the size of all its parts but one, as in `{} = 2`",
                group.join(" "),
                group[0]
            ));
        } else if unknown == 0 && known.len() <= 1 {
            bounds.push(quote!(#known_product: #library::shape::messages::RearrangedAxis<#whole, #position>));
        }
        if unknown == 0 || !known.is_empty() {
            let one_is_left = unknown == 1;
            checks.push(quote!(#shape::check::parts(<#whole as #shape::Dim>::SIZE, <#known_product as #shape::Dim>::SIZE, #one_is_left)));
        }
        let rest = if known.is_empty() { whole } else { quote!(#shape::Quot<#whole, #known_product>) };
        types.extend(
            group.iter().map(|name| place(name).map(|at| &dims[at]).map_or(rest.clone(), |dim| quote!(#dim))),
        );
        let sizes = group.iter().map(|name| {
            place(name).map(|at| &values[at]).map_or(quote!(None), |size| quote!(Some(#size.get())))
        });
        groups.push(quote!(&[#(#sizes),*]));
    }
    let numbers = |group: &Vec<String>| {
        group.iter().filter_map(|name| from.names().position(|known| known == name)).collect::<Vec<_>>()
    };
    let order: Vec<Vec<usize>> = to.groups.iter().map(numbers).collect();
    let result = nested(
        quote!(<S as Input>::Rest),
        order.iter().map(|group| product(group.iter().map(|&at| types[at].clone()).collect())),
    );
    let (has_rest, axes) = (from.has_rest, (0..from.groups.len()).map(axis));
    let require =
        (!checks.is_empty()).then(|| quote!(const { #library::shape::check::require([#(#checks),*]) };));
    let arguments = given.iter().map(|(_, size)| match size {
        Expr::Lit(number) => quote!(#shape::Size::<#shape::Const<#number>>::fixed()),
        Expr::Block(constant) => quote!(#shape::Size::<#shape::Const<#constant>>::fixed()),
        size => quote!(#library::__private::size(#size)),
    });
    let invocation =
        call.invocation("__rearrange", std::slice::from_ref(tensor), &arguments.collect::<Vec<_>>());
    Ok(quote!({
        #input
        #[diagnostic::do_not_recommend]
        impl Input for #shape::Any {
            type Rest = Self;
            #(type #axes = #shape::Dyn;)*
        }
        #[track_caller]
        #[allow(clippy::too_many_arguments, clippy::type_complexity)]
        fn __rearrange<T: #library::Element, S: Input + #shape::Shape, #(#dims: #shape::Dim),*>(
            (tensor, #(#values,)*): (&#library::Tensor<S, T>, #(#shape::Size<#dims>,)*)
        ) -> #library::Tensor<S::Like<#result>, T>
        where
            #(#bounds),*
        {
            #require
            #library::__private::typed_rearrange(#library::__private::raw_of(tensor), #has_rest, &[#(#groups),*], &[#(&[#(#order),*]),*])
        }
        #invocation
    }))
}
