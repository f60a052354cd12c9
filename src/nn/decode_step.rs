//! A decoding step that is built once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::cache::LengthUses;
use super::decode_state::{Part, for_each_cache, for_each_node, for_each_part};
use super::{DecodeState, KvCache};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::{self, Interface, Node, Replay, Scopes};
use crate::module::{Form, Recordings};
use crate::tensor::tensors::{map_nodes, nodes};
use crate::tensor::{Tensors, shape_error};

const READS_LENGTH: &str =
    "asks a `KvCache` for its `len`, which would stay as it is now; use its `position`";

/// A function that updates a decoder's state `S` from inputs `X`, built once and called for each new token.
///
/// It gives the bits that calling the function gives, and writes the caches in place. Each set of sizes gets a graph of its
/// own, for which the closure runs twice, and now and then as a check; positions are no part of it.
///
/// ```
/// use shapewise::{nn::DecodeStep, prelude::*};
///
/// type Features = Tensor<shape![1, 8]>;
/// let rng = &mut Rng::new(0);
/// let positions = LearnedPositions::<Const<16>, Const<8>>::new(rng);
/// let attention = CausalSelfAttention::<Const<8>, Const<2>>::new(rng);
/// let mut step = DecodeStep::new(|cache: &mut KvCache, x: &Features| {
///     let x = positions.forward_at(x, &cache.position());
///     attention.forward_cached(&x, Some(cache))
/// });
/// let (mut cache, mut x) = (KvCache::new(16), Features::ones());
/// for _ in 0..16 {
///     x = step.call(&mut cache, &x)?;
/// }
/// assert_eq!(cache.len(), 16);
/// # Ok::<(), Error>(())
/// ```
///
/// The closure is held to the rules of a [`TrainStep`](crate::train::TrainStep)'s.
pub struct DecodeStep<'a, S, X, Y> {
    function: Box<dyn Fn(&mut S, &X) -> Y + Send + Sync + 'a>,
    graphs: Recordings<Y, Details>,
}

crate::opaque::debug_as_name!([S, X, Y] DecodeStep<'_, S, X, Y>);

/// How a graph treats the state.
struct Details {
    outline: Outline,
    /// For each cache, what a step does with its length. `None` if the step changes the outline.
    caches: Option<Vec<Advance>>,
}

/// All of a state that a graph is built for.
struct Outline {
    counts: Vec<usize>,
    forms: Vec<Form>,
}

/// Counted from the length of a cache before the step.
struct Advance {
    /// Each of the numbers that follow those of the earlier caches.
    numbers: Vec<usize>,
    end: usize,
}

fn for_each_count(state: &mut impl DecodeState, mut visit: impl FnMut(usize)) {
    for_each_part(state, |part| match part {
        Part::Tensor(_) => {}
        Part::Cache(cache) => {
            visit(cache.capacity);
            visit((cache.len == 0).into());
            visit(cache.stores.is_some().into());
        }
        Part::Count(count) => visit(count),
    });
}

impl Outline {
    fn of(state: &mut impl DecodeState) -> Self {
        let mut outline = Self { counts: Vec::new(), forms: Vec::new() };
        for_each_count(state, |count| outline.counts.push(count));
        for_each_node(state, |node| outline.forms.push(Form::of(node)));
        outline
    }

    fn admits(&self, state: &mut impl DecodeState, device: Device) -> bool {
        let (mut counts, mut forms) = (self.counts.iter(), self.forms.iter());
        let mut fits = true;
        for_each_count(state, |count| fits &= counts.next() == Some(&count));
        for_each_node(state, |node| fits &= forms.next().is_some_and(|form| form.admits(node, device)));
        fits
    }
}

impl<'a, S: DecodeState, X: Tensors<Owned = X>, Y: Tensors<Owned = Y>> DecodeStep<'a, S, X, Y> {
    /// It borrows its model, and serves any number of states.
    pub fn new(function: impl Fn(&mut S, &X) -> Y + Send + Sync + 'a) -> Self {
        Self { function: Box::new(function), graphs: Recordings::default() }
    }

    /// Calls the function itself, which builds its graph and evaluates nothing.
    pub(crate) fn build(&self, state: &mut S, inputs: &X) -> Y {
        (self.function)(state, inputs)
    }

    /// Evaluates one step. One that changes the sizes in the state, as the first with a cache does, is built anew.
    ///
    /// # Errors
    /// [`Error::ModelFailed`] if the closure panics, as for sizes that do not fit, and [`Error::CacheFull`] if a cache has no room;
    /// if the closure cannot be compiled; or as for [`Tensor::eval`](crate::Tensor::eval). The state is then as it was.
    pub fn call(&mut self, state: &mut S, inputs: impl Tensors<Owned = X>) -> Result<Y> {
        let is_known = self.graphs.choose(&inputs, |details, device| details.outline.admits(state, device));
        let mut build = |inputs: &X, scopes: &Scopes| record(&*self.function, state.clone(), inputs, scopes);
        if !is_known {
            self.graphs.record(&inputs, &mut build)?;
        }
        if self.graphs.details().caches.is_none() {
            return self.evaluate(state, &map_nodes(&inputs, Node::clone));
        }
        self.graphs.check(&inputs, &mut build)?;
        self.graphs.call(&inputs, |replay, details| {
            run(replay, state, details.caches.as_deref().unwrap_or_default())
        })
    }

    fn evaluate(&self, state: &mut S, inputs: &X) -> Result<Y> {
        let mut new = state.clone();
        let results = try_build(&*self.function, &mut new, inputs)?;
        let mut outputs = nodes(&results);
        for_each_node(&mut new, |node| outputs.push(node.clone()));
        graph::evaluate(&outputs.iter().collect::<Vec<_>>())?;
        *state = new;
        Ok(results)
    }
}

/// Calls the closure, whose panics and shape errors become errors.
fn try_build<S, X, Y>(function: &dyn Fn(&mut S, &X) -> Y, state: &mut S, inputs: &X) -> Result<Y> {
    shape_error::attempt(|| function(state, inputs)).map_err(|error| match error {
        Error::CacheFull { .. } => error,
        other => Error::model_failed(other),
    })
}

/// Builds the graph of one step, on stand-ins for the parts of `state`.
fn record<S: DecodeState, X, Y: Tensors>(
    function: &dyn Fn(&mut S, &X) -> Y,
    mut state: S,
    inputs: &X,
    scopes: &Scopes,
) -> Result<(Interface, Y, Details)> {
    let outline = Outline::of(&mut state);
    let mut interface = Interface::default();
    let lengths = replace_parts(&mut state, &mut interface, scopes);
    let results = try_build(function, &mut state, inputs)?;
    if lengths.iter().any(|(uses, _)| uses.was_read.load(Relaxed)) {
        return Err(Error::not_compilable(READS_LENGTH));
    }
    interface.outputs = nodes(&results);
    let device = interface.outputs.iter().find_map(Node::device).unwrap_or_default();
    let is_steady = outline.admits(&mut state, device);
    let caches = add_state(&mut state, &lengths, &mut interface).filter(|_| is_steady);
    Ok((interface, results, Details { outline, caches }))
}

/// Makes each tensor an input, and gives what each cache notes of its length, with that length.
fn replace_parts(
    state: &mut impl DecodeState,
    interface: &mut Interface,
    scopes: &Scopes,
) -> Vec<(Arc<LengthUses>, usize)> {
    for_each_node(state, |node| {
        *node = node.placeholder_in(scopes.clone());
        interface.inputs.push(node.clone());
    });
    let mut lengths = Vec::new();
    for_each_cache(state, |cache| lengths.push((cache.uses.insert(Arc::default()).clone(), cache.len)));
    lengths
}

/// Adds the state after a step to the outputs. `None` if a cache is no longer the one that was in its place.
fn add_state(
    state: &mut impl DecodeState,
    lengths: &[(Arc<LengthUses>, usize)],
    interface: &mut Interface,
) -> Option<Vec<Advance>> {
    let mut input = 0;
    for_each_node(state, |node| {
        if input < interface.inputs.len() {
            interface.replace(input, node.clone());
        } else {
            // The state has grown, so this graph is never replayed.
            interface.outputs.push(node.clone());
        }
        input += 1;
    });
    let mut lengths = lengths.iter();
    let mut advances = Vec::new();
    for_each_cache(state, |cache| {
        let is_own = |uses: &Arc<LengthUses>| cache.uses.as_ref().is_some_and(|own| Arc::ptr_eq(own, uses));
        let Some((uses, start)) = lengths.next().filter(|(uses, _)| is_own(uses)) else {
            return advances.push(None);
        };
        let mut numbers = Vec::new();
        for (node, len) in uses.take_nodes() {
            interface.numbers.push(node);
            numbers.push(len - start);
        }
        advances.push(Some(Advance { numbers, end: cache.len - start }));
    });
    advances.into_iter().collect()
}

/// Sets the lengths of the caches, and updates the state.
fn run(replay: &mut Replay, state: &mut impl DecodeState, caches: &[Advance]) -> Result<()> {
    let mut outcome = Ok(());
    let mut number = 0;
    with_advances(state, caches, |cache, advance| {
        for &more in &advance.numbers {
            match cache.length_with(more) {
                Ok(len) => replay.set_number(number, len as u64),
                Err(_) => outcome = Err(Error::cache_full(cache.len + more, cache.capacity)),
            }
            number += 1;
        }
    });
    outcome?;
    replay.update(&mut |visit| for_each_node(state, visit))?;
    with_advances(state, caches, |cache, advance| cache.len += advance.end);
    Ok(())
}

fn with_advances(
    state: &mut impl DecodeState,
    caches: &[Advance],
    mut visit: impl FnMut(&mut KvCache, &Advance),
) {
    let mut caches = caches.iter();
    for_each_cache(state, |cache| visit(cache, caches.next().expect("the state has the graph's outline")));
}
