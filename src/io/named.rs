//! Tensors with names, to be saved together.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use super::limits::{MAX_TENSORS, check_axes, check_name, check_tensors};
use super::replace::{Partial, require_values, stage};
use super::{OwnFormat, Parsed, replace, safetensors};
use crate::backend::Array;
use crate::error::{Error, Result};
use crate::graph::{self, Node};
use crate::ir::{DType, Element};
use crate::shape::Shape;
use crate::tensor::Tensor;

/// Tensors of any shapes and element types, to be saved in one file. Views are saved as their values.
///
/// Its methods put a model's weights into another program's layout, as those of [`TensorFile`](super::TensorFile) read
/// them from one. None of them computes or copies anything.
///
/// ```
/// # use shapewise::prelude::*;
/// let model = [Linear::<4, 6>::new(&mut Rng::new(0))];
/// let for_keras = Lora::merged_weights(&model)
///     .transposed(|name| name.ends_with(".weight"))
///     .renamed(|name| Some(name.replace("weight", "kernel")));
/// assert_eq!(for_keras.list().next(), Some(("0.kernel", &[4, 6][..], shapewise::DType::F32)));
/// ```
#[derive(Clone, Default)]
pub struct NamedTensors {
    tensors: Vec<(String, Node)>,
    metadata: BTreeMap<String, String>,
    /// For this library's own formats, whose files get the lowest version that can hold them.
    needs_version_2: bool,
}

crate::opaque::debug_as_name!([] NamedTensors);

impl NamedTensors {
    /// With none.
    pub fn new() -> Self {
        Self::default()
    }

    /// With one more.
    #[must_use]
    pub fn with<S: Shape, T: Element>(mut self, name: impl Into<String>, tensor: &Tensor<S, T>) -> Self {
        self.push(name.into(), tensor.node().clone());
        self
    }

    /// With a line of text for the header of a safetensors file.
    #[must_use]
    pub fn with_metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// The name, the sizes and the element type of each, in the order in which they were added.
    pub fn list(&self) -> impl Iterator<Item = (&str, &[usize], DType)> {
        self.tensors.iter().map(|(name, node)| (&name[..], node.shape(), node.dtype()))
    }

    /// One of them, [cast](Tensor::cast) to `T`.
    ///
    /// # Errors
    /// If there is none of this name, or its sizes do not fit `S`.
    pub fn get<S: Shape, T: Element>(&self, name: &str) -> Result<Tensor<S, T>> {
        let Some((_, node)) = self.tensors.iter().find(|(own, _)| own == name) else {
            return Err(Error::invalid_input(format_args!("there is no tensor `{name}`")));
        };
        S::AXES
            .admit(node.shape())
            .map_err(|problem| Error::shape("get", format!("the tensor `{name}` does not fit: {problem}")))?;
        Ok(Tensor::wrap(node.cast(T::DTYPE)))
    }

    /// With each tensor under the name that `rename` gives it, and without those that get `None`.
    #[must_use]
    pub fn renamed(self, mut rename: impl FnMut(&str) -> Option<String>) -> Self {
        let tensors = self.tensors.into_iter().filter_map(|(name, node)| Some((rename(&name)?, node)));
        Self { tensors: tensors.collect(), ..self }
    }

    /// With the axes reversed in each tensor whose name is chosen.
    #[must_use]
    pub fn transposed(mut self, mut is_chosen: impl FnMut(&str) -> bool) -> Self {
        for (name, node) in &mut self.tensors {
            if is_chosen(name) {
                *node = node.permute(&(0..node.rank()).rev().collect::<Vec<_>>());
            }
        }
        self
    }

    /// With each tensor for which `parts` gives names cut along its first axis into as many equal parts: for a fused
    /// projection, or a stack of experts.
    ///
    /// # Errors
    /// If a tensor does not divide into its parts.
    pub fn chunked(self, mut parts: impl FnMut(&str) -> Option<Vec<String>>) -> Result<Self> {
        let mut tensors = Vec::new();
        for (name, node) in self.tensors {
            let Some(names) = parts(&name) else {
                tensors.push((name, node));
                continue;
            };
            let (shape, count) = (node.shape(), names.len());
            let Some(rows) = shape.first().filter(|rows| count > 0 && rows.is_multiple_of(count)) else {
                let problem =
                    format!("the tensor `{name}` of the shape {shape:?} does not divide into {count} parts");
                return Err(Error::shape("chunked", problem));
            };
            let len = rows / count;
            for (at, name) in names.into_iter().enumerate() {
                tensors.push((name, node.narrow(0, at * len, len)));
            }
        }
        Ok(Self { tensors, ..self })
    }

    pub(crate) fn push(&mut self, name: String, node: Node) {
        self.tensors.push((name, node));
    }

    pub(crate) fn require_version_2(&mut self) {
        self.needs_version_2 = true;
    }

    /// Saves them as safetensors: to a temporary file, which is synced and then renamed.
    ///
    /// # Errors
    /// If two have one name, they are beyond the limits of reading, or they cannot be evaluated or written. A file
    /// that was there is then as it was.
    pub fn save_safetensors(&self, path: impl AsRef<Path>) -> Result<()> {
        self.stage_safetensors(path.as_ref(), false)?.commit()
    }

    pub(crate) fn save_as(self, format: OwnFormat, path: &Path) -> Result<()> {
        let version = if self.needs_version_2 { "2" } else { "1" };
        self.with_metadata(format.key, version).stage_safetensors(path, true)?.commit()
    }

    pub(super) fn stage_safetensors(&self, path: &Path, with_checksum: bool) -> Result<Partial> {
        let arrays = self.arrays(path, Node::clone, with_checksum)?;
        // A claim that was copied from another file's metadata would be false here.
        let mut metadata = self.metadata.clone();
        metadata.remove(safetensors::CHECKSUM);
        stage(path, &mut |file| safetensors::write(&arrays, &metadata, with_checksum, file))
    }

    /// Saves them as npz, for `numpy.load`, without the metadata. `bf16` is saved as `f32`.
    ///
    /// # Errors
    /// As for [`save_safetensors`](Self::save_safetensors).
    pub fn save_npz(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_narrowed_npz(path.as_ref(), &HashMap::new())
    }

    /// The same, where `codes` has NumPy's narrower integer types, such as `i1`, for some tensors of i32.
    pub(crate) fn save_narrowed_npz(&self, path: &Path, codes: &HashMap<String, &str>) -> Result<()> {
        let arrays = self.arrays(path, super::npy::storable, false)?;
        replace(path, &mut |file| super::npz::write(&arrays, codes, file))
    }

    /// Fails if the file could not be read back.
    fn check(&self, with_checksum: bool) -> Parsed<()> {
        check_tensors(self.tensors.len() + usize::from(with_checksum))?;
        if self.metadata.len() + usize::from(with_checksum) > MAX_TENSORS {
            return Err(format!("its metadata has more than {MAX_TENSORS} entries, which is the limit"));
        }
        let mut names = BTreeSet::from([safetensors::METADATA]);
        for (name, node) in &self.tensors {
            check_name(name)?;
            check_axes(node.rank())?;
            if !names.insert(name) {
                return Err(format!("the name `{name}` is taken"));
            }
        }
        Ok(())
    }

    fn arrays(
        &self,
        path: &Path,
        storable: fn(&Node) -> Node,
        with_checksum: bool,
    ) -> Result<Vec<(&str, Array)>> {
        self.check(with_checksum)
            .map_err(|problem| Error::file(path, format!("it was not written: {problem}")))?;
        self.tensors.iter().try_for_each(|(_, node)| require_values(node, path))?;
        let nodes: Vec<Node> = self.tensors.iter().map(|(_, node)| storable(node)).collect();
        graph::evaluate(&nodes.iter().collect::<Vec<_>>())?;
        self.tensors.iter().zip(&nodes).map(|((name, _), node)| Ok((&name[..], node.array()?))).collect()
    }
}
