//! `einsum` and `rearrange`. The macros check a pattern at compile time and then call the functions here.

use super::raw::{Raw, fail};
use super::{DynTensor, Tensor};
use crate::error::{Error, Result};
use crate::graph::{self, Node, Term};
use crate::ir::{Dims, Element, Float, count};
use crate::shape::{Shape, check};

/// Einstein summation over typed tensors: `einsum!("bld,bled->ble", &c, &h)`.
///
/// Each letter is an axis. Those that the result lacks are summed over, and one that is repeated in an operand
/// takes a diagonal. A leading `...` stands for any axes, the same wherever it appears. Without `->`, the result
/// has the letters that appear once, in alphabetical order. Nothing broadcasts.
///
/// A malformed pattern, a wrong number of axes and a letter with two sizes are compile errors. The work is
/// done by matrix products, in the order that takes the fewest multiplications.
///
/// ```
/// # use shapewise::prelude::*;
/// let (a, b) = (Tensor::<shape![2, 3]>::ones(), Tensor::<shape![4, 3]>::ones());
/// let product: Tensor<shape![2, 4]> = einsum!("ik,jk->ij", &a, &b);
/// assert_eq!(product.to_vec()?, [3.0; 8]);
/// # Ok::<(), Error>(())
/// ```
#[macro_export]
macro_rules! einsum {
    ($($input:tt)*) => { $crate::__private::einsum!($crate, $($input)*) };
}

/// Reorders, splits and merges axes by name: `rearrange!("b t (h d) -> b h t d", &x, h = 6)`.
///
/// Parentheses group axes, `1` is an axis of size 1, and a leading `...` stands for any axes. To split an axis,
/// give the size of all its parts but one, each as a number, a `{ CONSTANT }` or a [`Size`](crate::shape::Size). The last part is a
/// [`Quot`](crate::shape::Quot), and merged axes are a [`Prod`](crate::shape::Prod).
///
/// ```
/// # use shapewise::prelude::*;
/// let x = Tensor::<shape![2, 5, 12]>::zeros();
/// let _: Tensor<shape![2, 3, 5, 4]> = rearrange!("b t (h d) -> b h t d", &x, h = 3).into();
/// ```
#[macro_export]
macro_rules! rearrange {
    ($($input:tt)*) => { $crate::__private::rearrange!($crate, $($input)*) };
}

/// [`einsum!`](crate::einsum!) with the pattern and the shapes checked at run time.
///
/// As in NumPy, `...` may stand anywhere, and an axis of size 1 broadcasts.
///
/// # Errors
/// If the pattern is malformed, or does not fit the operands.
#[track_caller]
pub fn einsum<T: Float>(pattern: &str, operands: &[&DynTensor<T>]) -> Result<DynTensor<T>> {
    let nodes: Vec<&Node> = operands.iter().map(|operand| operand.node()).collect();
    contract(pattern, &nodes, true).map(Tensor::wrap).map_err(|problem| Error::shape("einsum", problem))
}

#[doc(hidden)]
pub fn borrowed<S, T>(tensor: &Tensor<S, T>) -> &Tensor<S, T> {
    tensor
}

#[doc(hidden)]
pub fn raw_of<S, T>(tensor: &Tensor<S, T>) -> &Raw {
    &tensor.raw
}

#[doc(hidden)]
#[track_caller]
pub fn typed_einsum<S: Shape, T: Float>(pattern: &str, operands: &[&Raw]) -> Tensor<S, T> {
    let nodes: Vec<&Node> = operands.iter().map(|operand| &operand.node).collect();
    Tensor::checked(contract(pattern, &nodes, false).map_err(|problem| Error::shape("einsum", problem)))
}

/// The labels of the axes that `...` stands for count down from here, from the last of them.
const ELLIPSIS: usize = usize::MAX;

/// A term's labels, with `hidden` of them for its `...`, if it has one.
fn labels(term: &str, hidden: impl FnOnce(usize) -> usize) -> Result<Dims, String> {
    let (before, after) =
        term.split_once("...").map_or((term, None), |(before, after)| (before, Some(after)));
    let letters = |text: &str| -> Result<Dims, String> {
        let label = |c: char| {
            if c.is_ascii_alphabetic() {
                Ok(c as usize)
            } else {
                Err(format!("`{c}` in `{term}` is not a letter"))
            }
        };
        text.chars().map(label).collect()
    };
    let before = letters(before)?;
    let after = after.map(letters).transpose()?;
    let Some(after) = after else { return Ok(before) };
    let hidden = (0..hidden(before.len() + after.len())).rev().map(|later| ELLIPSIS - later);
    Ok(before.into_iter().chain(hidden).chain(after).collect())
}

fn name(label: usize) -> String {
    u8::try_from(label)
        .map_or_else(|_| "an axis of `...`".to_owned(), |letter| format!("`{}`", char::from(letter)))
}

#[track_caller]
pub(crate) fn contract(pattern: &str, operands: &[&Node], broadcast: bool) -> Result<Node, String> {
    let compact: String = pattern.split_whitespace().collect();
    let (inputs, output) =
        compact.split_once("->").map_or((&compact[..], None), |(inputs, output)| (inputs, Some(output)));
    if inputs.split(',').count() != operands.len() {
        return Err(format!(
            "`{pattern}` has {} operands, but {} are given",
            inputs.split(',').count(),
            operands.len()
        ));
    }
    let mut terms = Vec::new();
    // Each label with its size, and the number of the operand that it was first seen in.
    let mut sizes: Vec<(usize, usize, usize)> = Vec::new();
    for (number, (term, &node)) in (1..).zip(inputs.split(',').zip(operands)) {
        let labels = labels(term, |named| node.rank().saturating_sub(named))?;
        if labels.len() != node.rank() {
            return Err(format!(
                "`{term}` names {} axes, but operand {number} has the shape {:?}",
                labels.len(),
                node.shape()
            ));
        }
        for (&label, &size) in labels.iter().zip(node.shape()) {
            match sizes.iter_mut().find(|(known, ..)| *known == label) {
                None => sizes.push((label, size, number)),
                Some(&mut (_, known, first))
                    if known == size || (broadcast && size == 1 && first != number) => {}
                Some(entry) if broadcast && entry.1 == 1 && entry.2 != number => {
                    *entry = (label, size, number)
                }
                Some((_, known, first)) => {
                    return Err(format!(
                        "{} is {known} in operand {first}, but {size} in operand {number}",
                        name(label)
                    ));
                }
            }
        }
        terms.push(Term { node: node.clone(), labels });
    }
    let size = |label: &usize| sizes.iter().find(|(known, ..)| known == label).map(|&(_, size, _)| size);
    for term in &mut terms {
        term.node = term.node.expand(&term.labels.iter().filter_map(size).collect::<Dims>());
    }
    let hidden = sizes.iter().filter(|(label, ..)| u8::try_from(*label).is_err()).count();
    let mut once: Vec<char> =
        inputs.chars().filter(|&c| c.is_ascii_alphabetic() && inputs.matches(c).count() == 1).collect();
    once.sort_unstable();
    let output = labels(output.unwrap_or(&format!("...{}", String::from_iter(once))), |_| hidden)?;
    for (at, label) in output.iter().enumerate() {
        if size(label).is_none() || output[..at].contains(label) {
            return Err(format!(
                "{} must appear once in the result of `{pattern}`, and in some operand",
                name(*label)
            ));
        }
    }
    Ok(graph::einsum(terms, &output))
}

/// The last axes of `tensor` are the groups of `from`, which hold each part's size if it was given. `to` lists
/// for each new axis the numbers of its parts.
#[doc(hidden)]
#[track_caller]
pub fn typed_rearrange<S: Shape, T: Element>(
    tensor: &Raw,
    has_rest: bool,
    from: &[&[Option<usize>]],
    to: &[&[usize]],
) -> Tensor<S, T> {
    Tensor::checked(rearranged(tensor, has_rest, from, to))
}

#[track_caller]
fn rearranged(tensor: &Raw, has_rest: bool, from: &[&[Option<usize>]], to: &[&[usize]]) -> Result<Node> {
    let node = &tensor.node;
    let Some(leading) = node.rank().checked_sub(from.len()).filter(|&leading| has_rest || leading == 0)
    else {
        return fail(
            "rearrange",
            format_args!("the pattern names {} axes, but the shape is {tensor}", from.len()),
        );
    };
    let mut parts = Dims::new();
    for (group, &size) in from.iter().zip(&node.shape()[leading..]) {
        let given = count(&group.iter().flatten().copied().collect::<Dims>());
        tensor.require("rearrange", check::parts(Some(size), Some(given), group.contains(&None)))?;
        parts.extend(group.iter().map(|part| part.unwrap_or_else(|| size / given)));
    }
    let order: Dims =
        (0..leading).chain(to.iter().flat_map(|group| *group).map(|part| leading + part)).collect();
    let merged: Dims =
        to.iter().map(|group| count(&group.iter().map(|&part| parts[part]).collect::<Dims>())).collect();
    Ok(node.regroup(leading..node.rank(), &parts).permute(&order).regroup(leading..order.len(), &merged))
}
