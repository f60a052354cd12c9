//! Models: structs whose parameters can be found by path, differentiated and traced.

mod adapter;
pub(crate) mod base;
mod buffer;
pub(crate) mod complex;
mod containers;
mod conversion;
mod grads;
mod mode;
mod param;
mod path;
mod per_example;
mod precision;
mod recording;
mod sequence;
mod setting;
mod stream;
mod summary;
mod tie;
mod trace;
mod tracer;
mod watch;
pub(crate) mod weights;

use std::fmt::{Display, Write};
use std::path::Path;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use adapter::{Adapter, AdapterSlot, without_adapters};
pub use buffer::Buffer;
pub(crate) use buffer::BufferUpdate;
pub(crate) use conversion::Conversion;
pub use grads::{Grads, value_and_grad, value_and_grad_with};
pub(crate) use grads::{record as record_gradients, try_value_and_grad};
pub use mode::Mode;
pub(crate) use mode::{as_if_evaluating, evaluating};
pub(crate) use param::Slot;
pub use param::{Param, Trainable};
pub(crate) use path::{check_patterns, matches};
pub use per_example::{ExampleGrads, per_example_grads};
pub use precision::Precision;
pub(crate) use recording::{Form, Recordings};
pub(crate) use stream::Stream;
pub use trace::{Traced, trace};

use crate::backend::Device;
use crate::error::Result;
use crate::io::TensorFile;
use crate::shape::Any;

/// A model, or a part of one. Derive it:
///
/// ```
/// # use shapewise::prelude::*;
/// #[derive(Module)]
/// struct Net {
///     layers: Vec<Linear<4, 4>>,
///     #[module(rename = "scale")]
///     gain: Param<shape![4]>,
///     #[module(skip)]
///     name: String,
/// }
/// let net = Net { layers: vec![Linear::new(&mut Rng::new(0))], gain: Param::new(Tensor::ones()), name: "net".into() };
/// let paths: Vec<String> = net.parameters().into_iter().map(|(path, _)| path).collect();
/// assert_eq!(paths, ["layers.0.weight", "layers.0.bias", "scale"]);
/// ```
///
/// The derive takes structs, tuple structs and enums. A field's name or position is one step of the path; an
/// enum's variant, an `Option` and a `Box` add none.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Module`",
    note = "derive `Module` for it, wrap a trainable tensor in `Param`, or mark the field `#[module(skip)]`"
)]
pub trait Module {
    /// Hands each part to `visitor`.
    fn visit(&self, visitor: &mut Visitor<'_>);

    /// Each parameter once, under the first dotted path that leads to it. Setting one changes the model.
    fn parameters(&self) -> Vec<(String, Param<Any>)> {
        slots(self).into_iter().map(|(path, slot)| (path, Param::of_slot(slot))).collect()
    }

    /// The number of elements in its parameters, frozen ones too.
    fn parameter_count(&self) -> usize {
        slots(self).iter().map(|(_, slot)| crate::ir::count(&slot.shape())).sum()
    }

    /// A table of the paths, shapes and sizes of its parameters and buffers, with totals.
    fn summary(&self) -> String {
        summary::table(&named_params(self))
    }

    /// Freezes its parameters, or thaws them. No gradient is built for a frozen one, and no step changes it.
    ///
    /// It is usually called on a part: `model.encoder.set_frozen(true)`. Buffers follow the training mode instead.
    fn set_frozen(&mut self, frozen: bool) {
        slots(self).iter().for_each(|(_, slot)| slot.set_frozen(frozen));
    }

    /// Keeps each matrix that is named `weight`, as in linear layers and embeddings, in `precision`.
    /// In any but f32 they take less memory and time, and are frozen. A part with a
    /// [rule](Self::set_precision_rule) gets the precision that its rule gives.
    ///
    /// Loading converts to the precision that is set, so setting it first spares holding the whole model in f32.
    ///
    /// # Errors
    /// If memory runs out, or a weight is too large for f16. Some matrices may then be converted already.
    fn set_precision(&mut self, precision: Precision) -> Result<()> {
        precision.apply_to(&slots(self))
    }

    /// Makes this part an exception to every later [`set_precision`](Self::set_precision), in its clones too: `rule` maps
    /// the precision that is asked for to the one that its matrices get. Call it where the model is built.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let rng = &mut Rng::new(0);
    /// let mut model = (Linear::<32, 32>::new(rng), Linear::<32, 2>::new(rng));
    /// model.1.set_precision_rule(|_| Precision::F32);
    /// model.set_precision(Precision::Q4_0)?;
    /// assert!(model.0.weight.is_frozen() && !model.1.weight.is_frozen());
    /// # Ok::<(), Error>(())
    /// ```
    fn set_precision_rule(&mut self, rule: fn(Precision) -> Precision) {
        slots(self).iter().for_each(|(_, slot)| slot.precision_notes().rule = Some(rule));
    }

    /// Switches dropout and batch statistics on or off. A new layer is in training mode, and a transformer from `models` in evaluation mode.
    fn set_training(&mut self, training: bool) {
        for_each(self, |_, item| {
            if let Item::Mode(mode) = item {
                mode.set(training);
            }
        });
    }

    /// Where its parameters are, and so where its inputs must be.
    fn device(&self) -> Device {
        device_of(self).unwrap_or_default()
    }

    /// Moves every parameter and buffer to `device`.
    ///
    /// # Errors
    /// As for [`Tensor::to_device`](crate::Tensor::to_device). Then none has moved.
    fn to_device(&mut self, device: Device) -> Result<()> {
        param::move_all(&named_params(self), device)
    }

    /// Saves its parameters and buffers as safetensors, under their paths and in PyTorch's layouts. Quantized
    /// weights are written as f32.
    ///
    /// # Errors
    /// If they cannot be evaluated or written. A file that was there is then as it was.
    fn save_weights(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        weights::for_pytorch(&named_params(self)).with_metadata("format", "pt").save_safetensors(path)
    }

    /// Loads its parameters and buffers from whatever [`TensorFile::open`] takes, a checkpoint too.
    ///
    /// # Errors
    /// As for [`load_weights_from`](Self::load_weights_from), or if the file cannot be opened.
    fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        self.load_weights_from(&TensorFile::open(path)?)
    }

    /// Loads its parameters and buffers by path from an open file, whose tensors may have been
    /// [renamed](TensorFile::renamed). They are converted and copied, except that those
    /// of a GGUF file stay mapped where they need no conversion. Tied weights may have any of their paths.
    ///
    /// Weights that a model of this one's precision saved are never rounded: a layer that cannot hold them becomes f32.
    ///
    /// # Errors
    /// If tensors are missing, unexpected or misshapen, all of which it lists. After any error nothing has changed.
    fn load_weights_from(&mut self, file: &TensorFile) -> Result<()> {
        weights::load(named_params(self), file)
    }

    /// A copy with parameters of its own, in which those that are tied here are tied too. Unlike a `clone`, it never
    /// joins the copy of another part; see [`Param::tie`].
    fn duplicate(&self) -> Self
    where
        Self: Clone,
    {
        join_ties(self);
        tie::keeping_ties(|| self.clone())
    }
}

/// A layer: something that maps an `Input` to an output.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot take an input of type `{Input}`")]
pub trait Forward<Input: ?Sized> {
    /// What it gives.
    type Output;

    /// Builds the output.
    fn forward(&self, input: &Input) -> Self::Output;
}

/// What a model is made of in the end.
pub(crate) enum Item<'a> {
    Param(&'a Arc<Slot>),
    Buffer(&'a Arc<Slot>),
    Stream(&'a Stream),
    Mode(&'a Mode),
    /// A linear layer, by its weights and its room for an adapter.
    Linear(&'a Arc<Slot>, &'a AdapterSlot),
}

/// Walks a model, and keeps track of the path. A hand-written [`Module`] calls [`child`](Self::child) on each part.
pub struct Visitor<'a> {
    path: String,
    /// `None` on the walk that only joins ties.
    on_item: Option<&'a mut dyn FnMut(&str, Item)>,
    /// What that walk has found so far: clones of tied parameters.
    clones: Vec<Arc<Slot>>,
}

crate::opaque::debug_as_name!([] Visitor<'_>);

impl Visitor<'_> {
    /// Visits `module` with `name` added to the path.
    pub fn child<M: Module + ?Sized>(&mut self, name: impl Display, module: &M) {
        if self.on_item.is_none() {
            // From the inside out, so that a clone joins the nearest of its relatives.
            let first = self.clones.len();
            module.visit(self);
            return tie::join_relatives(&self.clones[first..]);
        }
        let parent = self.path.len();
        // Writing to a string cannot fail.
        let _ = write!(self.path, "{}{name}", if parent == 0 { "" } else { "." });
        module.visit(self);
        self.path.truncate(parent);
    }

    pub(crate) fn item(&mut self, item: Item) {
        match (&mut self.on_item, item) {
            (Some(on_item), item) => on_item(&self.path, item),
            (None, Item::Param(slot)) if slot.has_relatives() => self.clones.push(slot.clone()),
            (None, _) => {}
        }
    }
}

/// Ties the clones of tied parameters that `model` holds together.
fn join_ties<M: Module + ?Sized>(model: &M) {
    Visitor { path: String::new(), on_item: None, clones: Vec::new() }.child("", model);
}

pub(crate) fn for_each<M: Module + ?Sized>(model: &M, mut on_item: impl FnMut(&str, Item)) {
    join_ties(model);
    model.visit(&mut Visitor { path: String::new(), on_item: Some(&mut on_item), clones: Vec::new() });
}

/// Each parameter once, with its first path.
pub(crate) fn slots<M: Module + ?Sized>(model: &M) -> Vec<(String, Arc<Slot>)> {
    let mut slots = Vec::new();
    let mut seen = FxHashSet::default();
    for_each(model, |path, item| {
        if let Item::Param(slot) = item
            && seen.insert(slot.id)
        {
            slots.push((path.to_owned(), slot.clone()));
        }
    });
    slots
}

/// `None` while its parameters are made from nothing, and so would go with any input.
pub(crate) fn device_of<M: Module + ?Sized>(model: &M) -> Option<Device> {
    named_params(model).iter().find_map(|named| named.slot.node().device())
}

/// A parameter or a buffer, with every path that leads to it.
#[derive(Clone)]
pub(crate) struct NamedParam {
    pub paths: Vec<String>,
    pub slot: Arc<Slot>,
    pub is_buffer: bool,
}

/// Each parameter and buffer once.
pub(crate) fn named_params<M: Module + ?Sized>(model: &M) -> Vec<NamedParam> {
    let mut named = Vec::<NamedParam>::new();
    let mut positions = FxHashMap::default();
    for_each(model, |path, item| {
        if let Item::Param(slot) | Item::Buffer(slot) = item {
            let position = *positions.entry(slot.id).or_insert_with(|| {
                named.push(NamedParam {
                    paths: Vec::new(),
                    slot: slot.clone(),
                    is_buffer: matches!(item, Item::Buffer(_)),
                });
                named.len() - 1
            });
            named[position].paths.push(path.to_owned());
        }
    });
    named
}
