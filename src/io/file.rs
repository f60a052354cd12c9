//! A file of tensors, opened for reading.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::detect::{self, Format};
use super::entry::Contents;
use super::{Entry, GgufMetadata, InputFile, OwnFormat, Parsed, gguf, idx, safetensors, shards};
use crate::backend::Bytes;
use crate::error::{Error, Escaped, Result, short_name};
use crate::ir::Element;
use crate::shape::Shape;
use crate::tensor::Tensor;

/// An open file of tensors: safetensors, the index of sharded safetensors, npy, npz, GGUF, or IDX, gzipped or not.
///
/// Opening checks the header against the file's length, and reads no values unless the file is gzipped.
///
/// The file is memory-mapped, and a tensor from a safetensors or GGUF file uses the mapping if it is aligned and needs no
/// conversion. While either is in use, no other program may change the file in place. Deleting it or renaming
/// another over it, as all saving here does, is safe. A model's weights are copied, except from GGUF.
#[derive(Clone)]
pub struct TensorFile {
    path: Arc<Path>,
    entries: Vec<Entry>,
    positions: FxHashMap<String, usize>,
    metadata: BTreeMap<String, String>,
    sealed: Option<Arc<safetensors::Sealed>>,
}

impl TensorFile {
    /// Opens a file, or the safetensors file or shards of the model in a folder.
    ///
    /// # Errors
    /// If it cannot be read, is truncated or damaged, or is some other kind of file. The message says which.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_path(path.as_ref())
    }

    fn open_path(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { shards::find_in(path)? } else { path.to_owned() };
        Self::read(&InputFile::on_disk(&path), &|shard| Ok(InputFile::on_disk(path.with_file_name(shard))))
    }

    /// If it is an index, `shard` finds the files that it lists.
    pub(crate) fn read(file: &InputFile, shard: &dyn Fn(&Path) -> Result<InputFile>) -> Result<Self> {
        let path = file.path();
        let bytes = file.map().map_err(Error::io("read", path))?;
        if detect::format(&bytes) == Ok(Format::ShardIndex) {
            return Self::new(shards::read(&bytes, path, shard)?, path.into());
        }
        Self::parse(&bytes, path.into())
    }

    /// With the metadata in its own types.
    pub(crate) fn read_gguf(file: &InputFile) -> Result<(Self, GgufMetadata)> {
        let path = file.path();
        let bytes = file.map().map_err(Error::io("read", path))?;
        let contents = detect::format(&bytes).and_then(|format| match format {
            Format::Gguf => gguf::read(&bytes, &path.into()),
            _ => Err("it is neither a model's folder nor a GGUF file".to_owned()),
        });
        let (contents, metadata) = contents.map_err(|problem| Error::file(path, problem))?;
        Ok((Self::new(contents, path.into())?, metadata))
    }

    /// A file that is in memory, as from `include_bytes!`. `name` stands for its path in messages. Tensors use the
    /// bytes as they would a mapping.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn from_bytes(name: &str, bytes: impl Into<Cow<'static, [u8]>>) -> Result<Self> {
        Self::parse(&Bytes::new(bytes), Path::new(name).into())
    }

    fn parse(bytes: &Bytes, path: Arc<Path>) -> Result<Self> {
        Self::new(contents(bytes, &path).map_err(|problem| Error::file(&path, problem))?, path)
    }

    fn new(Contents { entries, metadata, sealed }: Contents, path: Arc<Path>) -> Result<Self> {
        let mut positions = FxHashMap::default();
        for (position, entry) in entries.iter().enumerate() {
            if positions.insert(entry.name.clone(), position).is_some() {
                return Err(Error::file(&path, format!("two of its tensors have the name `{}`", entry.name)));
            }
        }
        Ok(Self { path, entries, positions, metadata, sealed })
    }

    /// Where it was read from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its tensors, in the order in which they are stored.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The tensor of this name, if there is one.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.positions.get(name).map(|&position| &self.entries[position])
    }

    /// The text that a safetensors header holds beside the tensors, or all but the lists of a GGUF header.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Reads one tensor, converted to `T`. Floats may be rounded, but no value may wrap, overflow or lose a fraction.
    ///
    /// # Errors
    /// If there is none of this name, its sizes do not fit `S`, or a value does not fit `T`; or as for [`verify`](Self::verify).
    pub fn get<S: Shape, T: Element>(&self, name: &str) -> Result<Tensor<S, T>> {
        self.verify()?;
        let entry = self.required(name)?;
        S::AXES
            .admit(entry.sizes())
            .map_err(|problem| entry.error(format_args!("does not fit: {problem}")))?;
        entry.read(T::DTYPE, true).map(Tensor::wrap)
    }

    /// [`get`](Self::get) for a file of one tensor, such as npy or IDX.
    ///
    /// # Errors
    /// As for `get`, or if there is not just one.
    pub fn only<S: Shape, T: Element>(&self) -> Result<Tensor<S, T>> {
        match &self.entries[..] {
            [entry] => self.get(&entry.name),
            _ => Err(Error::file(
                &self.path,
                format!("one tensor is expected, but it holds {}", self.listed()),
            )),
        }
    }

    /// The same file with each tensor under the name that `rename` gives it, and without those that get `None`.
    ///
    /// # Errors
    /// If two get one name.
    pub fn renamed(&self, mut rename: impl FnMut(&str) -> Option<String>) -> Result<Self> {
        self.edited(|entry| Some(Entry { name: rename(&entry.name)?, ..entry.clone() }))
    }

    /// The same file with the axes reversed in each tensor whose name is chosen: for linear weights that are
    /// stored `[in, out]`, as in Keras, Flax and GPT-2.
    #[must_use]
    pub fn transposed(&self, mut is_chosen: impl FnMut(&str) -> bool) -> Self {
        let mut file = self.clone();
        for entry in file.entries.iter_mut().filter(|entry| is_chosen(&entry.name)) {
            entry.shape.reverse();
            entry.is_column_major ^= true;
        }
        file
    }

    fn edited(&self, edit: impl FnMut(&Entry) -> Option<Entry>) -> Result<Self> {
        self.with_entries(self.entries.iter().filter_map(edit).collect())
    }

    /// The same file with other tensors: its own or another file's, which [`Entry`]'s methods may have rearranged.
    ///
    /// # Errors
    /// If two have one name.
    pub fn with_entries(&self, entries: Vec<Entry>) -> Result<Self> {
        let contents = Contents { entries, metadata: self.metadata.clone(), sealed: self.sealed.clone() };
        Self::new(contents, self.path.clone())
    }

    pub(crate) fn required(&self, name: &str) -> Result<&Entry> {
        self.entry(name).ok_or_else(|| {
            Error::file(&self.path, format!("it has no tensor `{name}`; it holds {}", self.listed()))
        })
    }

    /// Whether it is in one of this library's own formats.
    pub(crate) fn is(&self, format: OwnFormat) -> bool {
        format.version_in(&self.metadata).is_some() && self.sealed.is_some()
    }

    /// That of its format, if it is in one of this library's own.
    pub(crate) fn own_version(&self) -> Option<u64> {
        OwnFormat::ALL.into_iter().find_map(|format| format.version_in(&self.metadata))
    }

    /// Checks the version and the checksum of a file in one of this library's own formats, such as a checkpoint.
    /// Whatever reads values from it does so too. Only the first check reads the whole file.
    ///
    /// # Errors
    /// If the format is newer than this release, or the file is damaged.
    pub fn verify(&self) -> Result<()> {
        // First, since a later format may be checked in another way.
        OwnFormat::refuse_newer(&self.metadata, &self.path)?;
        match &self.sealed {
            Some(sealed) => sealed.verify().map_err(|problem| Error::file(&self.path, problem)),
            None => Ok(()),
        }
    }

    fn listed(&self) -> String {
        const SHOWN: usize = 8;
        let names: Vec<String> =
            self.entries.iter().take(SHOWN).map(|entry| format!("`{}`", short_name(&entry.name))).collect();
        match self.entries.len() {
            0 => "none".to_owned(),
            1..=SHOWN => names.join(", "),
            len => format!("{} and {} more", names.join(", "), len - SHOWN),
        }
    }
}

fn contents(bytes: &Bytes, path: &Arc<Path>) -> Parsed<Contents> {
    Ok(match detect::format(bytes)? {
        Format::Safetensors => safetensors::read(bytes, path)?,
        Format::Gguf => gguf::read(bytes, path)?.0,
        Format::Idx => vec![idx::read(bytes, path)?].into(),
        Format::Gzip => vec![idx::read_gzipped(bytes, path)?].into(),
        Format::Npy => vec![super::npy::read(bytes, path)?].into(),
        Format::Zip => super::npz::read(bytes, path)?.into(),
        Format::ShardIndex => {
            return Err("it is JSON, and an index of shards must be opened by its path".to_owned());
        }
    })
}

impl fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", Escaped(&self.path.to_string_lossy()), self.entries)
    }
}
