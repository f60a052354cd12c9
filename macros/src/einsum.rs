//! `einsum!`.

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};
use syn::Result;

use crate::operand::{Call, after_ellipsis, axis, nested};

struct Term {
    text: String,
    letters: Vec<char>,
    has_rest: bool,
}

fn term(call: &Call, text: &str) -> Result<Term> {
    let (letters, has_rest) = after_ellipsis(text);
    match letters.chars().find(|c| !c.is_ascii_alphabetic()) {
        Some('.') => call.error(format!("einsum: in `{text}`, dots may only be a leading `...`")),
        Some(other) => call.error(format!("einsum: `{other}` in `{text}` is not a letter")),
        None => Ok(Term { text: text.to_owned(), letters: letters.chars().collect(), has_rest }),
    }
}

fn parse(call: &Call) -> Result<(Vec<Term>, Term)> {
    let compact: String = call.pattern.value().split_whitespace().collect();
    let (inputs, output) =
        compact.split_once("->").map_or((&compact[..], None), |(inputs, output)| (inputs, Some(output)));
    let terms = inputs.split(',').map(|text| term(call, text)).collect::<Result<Vec<_>>>()?;
    if terms.len() != call.arguments.len() {
        return call.error(format!(
            "einsum: the pattern has {} operands, but {} are given",
            terms.len(),
            call.arguments.len()
        ));
    }
    let has_rest = terms.iter().any(|term| term.has_rest);
    let Some(output) = output else {
        let mut letters: Vec<char> =
            inputs.chars().filter(|&c| c.is_ascii_alphabetic() && inputs.matches(c).count() == 1).collect();
        letters.sort_unstable();
        return Ok((terms, Term { text: String::new(), letters, has_rest }));
    };
    let output = term(call, output)?;
    if output.has_rest && !has_rest {
        return call.error("einsum: the result has `...`, but no operand has".to_owned());
    }
    for (at, letter) in output.letters.iter().enumerate() {
        if !inputs.contains(*letter) {
            return call.error(format!("einsum: `{letter}` is in the result, but in no operand"));
        } else if output.letters[..at].contains(letter) {
            return call.error(format!("einsum: `{letter}` is in the result twice"));
        }
    }
    Ok((terms, output))
}

pub fn expand(call: &Call) -> Result<TokenStream> {
    let (terms, output) = parse(call)?;
    let Call { library, pattern, arguments } = call;
    let names = |prefix: &str| {
        (1..=terms.len()).map(|number| format_ident!("{prefix}{number}")).collect::<Vec<Ident>>()
    };
    let (shapes, traits, tensors) = (names("S"), names("Operand"), names("operand"));
    let shape_module = quote!(#library::shape);
    let (mut items, mut bounds, mut checks) = (Vec::new(), Vec::new(), Vec::new());
    // Each letter, or `.` for the leading axes, with its type and the operand that it was first seen in.
    let mut known: Vec<(char, TokenStream, usize)> = Vec::new();
    for (at, term) in terms.iter().enumerate() {
        let (shape, name, number) = (&shapes[at], &traits[at], at + 1);
        items.push(call.shape_trait(
            name,
            term.letters.len(),
            term.has_rest,
            &format!("einsum: operand {number} (`{}`)", term.text),
        ));
        let rest = term.has_rest.then(|| ('.', format_ident!("Rest")));
        for (letter, part) in rest
            .into_iter()
            .chain(term.letters.iter().enumerate().map(|(position, &letter)| (letter, axis(position))))
        {
            let found = quote!(<#shape as #name>::#part);
            let Some((_, expected, first)) = known.iter().find(|(seen, ..)| *seen == letter) else {
                known.push((letter, found, number));
                continue;
            };
            if letter == '.' {
                bounds.push(quote!(#expected: #library::shape::messages::EinsumRest<#found>));
                let axes = |shape| quote!(<#shape as #shape_module::Shape>::AXES);
                let (expected, found) = (axes(expected), axes(&found));
                checks.push(quote!(#shape_module::check::same_shape(#expected, #found)));
            } else {
                bounds.push(quote!(#expected: #library::shape::messages::EinsumAxis<#found, #letter, #first, #number>));
                let size = |dim| quote!(<#dim as #shape_module::Dim>::SIZE);
                let (expected, found) = (size(expected), size(&found));
                checks.push(quote!(#shape_module::check::same(#expected, #found)));
            }
        }
    }
    let type_of =
        |letter: char| known.iter().find(|(seen, ..)| *seen == letter).map(|(_, found, _)| found.clone());
    let result = nested(
        type_of('.').filter(|_| output.has_rest).unwrap_or(quote!(())),
        output.letters.iter().copied().filter_map(type_of),
    );
    let require =
        (!checks.is_empty()).then(|| quote!(const { #shape_module::check::require([#(#checks),*]) };));
    let invocation = call.invocation("__einsum", arguments, &[]);
    Ok(quote!({
        #(#items)*
        #[track_caller]
        #[allow(clippy::too_many_arguments, clippy::type_complexity)]
        fn __einsum<T: #library::Float, #(#shapes: #traits),*>((#(#tensors,)*): (#(&#library::Tensor<#shapes, T>,)*)) -> #library::Tensor<#result, T>
        where
            #(#bounds),*
        {
            #require
            #library::__private::typed_einsum(#pattern, &[#(#library::__private::raw_of(#tensors)),*])
        }
        #invocation
    }))
}
