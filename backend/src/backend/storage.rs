//! Memory for tensors and arenas, recycled so that a repeated step asks the system for none.

use std::any::Any;
use std::borrow::Cow;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use super::derived::{self, Derived};
use super::gpu::{Gpu, Memory};
use super::{Bytes, profile};
use crate::error::{Error, Result};
use crate::ir::{DType, Element, Layout};

/// From this size on, memory is mapped directly, in huge pages where the system has them.
const MAPPED_FROM: usize = 1 << 20;
const MAX_SPARE_BLOCKS: usize = 1024;
/// Spare results may take this much, or as much as is in use: enough for a model's gradients.
const SPARE_BYTES: usize = 128 << 20;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static SPARE: Mutex<Spare> = Mutex::new(Spare { blocks: VecDeque::new(), bytes: 0, arenas: Vec::new() });

struct Spare {
    /// Oldest first.
    blocks: VecDeque<Block>,
    bytes: usize,
    /// One for each thread that has evaluated at the same time as the others.
    arenas: Vec<Block>,
}

impl Spare {
    fn remove(&mut self, at: usize) -> Option<Block> {
        let block = self.blocks.remove(at)?;
        self.bytes -= block.bytes;
        Some(block)
    }
}

/// There are 16 sizes to each doubling, so that a tensor which grows a little on each step reuses its blocks.
fn block_size(bytes: usize) -> usize {
    let step = (1usize << bytes.max(1).ilog2() >> 4).max(size_of::<CacheLine>());
    bytes.checked_next_multiple_of(step).unwrap_or(bytes)
}

fn spare() -> MutexGuard<'static, Spare> {
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}

pub(super) fn release_spare() {
    derived::release_all();
    *spare() = Spare { blocks: VecDeque::new(), bytes: 0, arenas: Vec::new() };
}

/// An empty vector with room for `len` elements, or an error where `Vec::with_capacity` would abort.
pub fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    if values.try_reserve_exact(len).is_err() {
        release_spare();
        values
            .try_reserve_exact(len)
            .map_err(|_| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })?;
    }
    Ok(values)
}

/// The same for `collect`.
pub fn try_collect<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = try_with_capacity(values.len())?;
    collected.extend(values);
    Ok(collected)
}

/// The same for `vec![0; len]`.
pub fn try_zeros<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    try_collect(std::iter::repeat_n(T::default(), len))
}

/// Fails unless `bytes` could be had now. For another crate's work, which aborts where they cannot.
pub fn check_room(bytes: usize) -> Result<()> {
    // Unused, the allocation would be optimized away.
    try_with_capacity::<u8>(bytes).map(|room| drop(std::hint::black_box(room)))
}

/// Bytes that count as held for as long as this lives.
pub(super) struct Counted(usize);

impl Counted {
    pub fn new(bytes: usize) -> Self {
        let live = LIVE_BYTES.fetch_add(bytes, Relaxed) + bytes;
        profile::note(|profile| profile.peak_bytes = profile.peak_bytes.max(live));
        Self(bytes)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE_BYTES.fetch_sub(self.0, Relaxed);
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct CacheLine(pub [u32; 16]);

struct Block {
    start: *mut u8,
    bytes: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: `start` points into `_owner`, which is `Send + Sync`, and is written only by whoever holds the block alone.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn empty() -> Self {
        Self { start: std::ptr::null_mut(), bytes: 0, _owner: Box::new(()) }
    }

    fn new(bytes: usize) -> Result<Self> {
        profile::note(|profile| profile.allocations += 1);
        Self::ask_system(bytes)
            .or_else(|| {
                release_spare();
                Self::ask_system(bytes)
            })
            .ok_or(Error::OutOfMemory { bytes })
    }

    fn ask_system(bytes: usize) -> Option<Self> {
        if bytes < MAPPED_FROM {
            let mut lines = Vec::<MaybeUninit<CacheLine>>::new();
            lines.try_reserve_exact(bytes.div_ceil(size_of::<CacheLine>())).ok()?;
            return Some(Self { start: lines.as_mut_ptr().cast(), bytes, _owner: Box::new(lines) });
        }
        let mut map = memmap2::MmapMut::map_anon(bytes).ok()?;
        // Only a hint: small pages work too.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Some(Self { start: map.as_mut_ptr(), bytes, _owner: Box::new(map) })
    }
}

enum Origin {
    User,
    /// A part of a file, which must never be written.
    File,
    Result,
    Arena,
    /// The block is then empty.
    Gpu(Memory),
}

/// Memory that holds elements of one type. It changes only while its holder is the only one.
pub struct Storage {
    block: Block,
    origin: Origin,
    /// What was asked for. The block may be larger.
    bytes: Counted,
    /// Whoever changes the elements must clear it.
    pub(super) derived: Derived,
}

impl Storage {
    fn new(block: Block, bytes: usize, origin: Origin) -> Self {
        Self { block, origin, bytes: Counted::new(bytes), derived: Derived::default() }
    }

    /// Not initialized: it becomes part of an `Array` only after a kernel has filled it.
    pub(super) fn for_result(bytes: usize) -> Result<Self> {
        let size = block_size(bytes);
        let mut spare = spare();
        let fitting = spare.blocks.iter().rposition(|block| block.bytes == size);
        if let Some(block) = fitting.and_then(|at| spare.remove(at)) {
            return Ok(Self::new(block, bytes, Origin::Result));
        }
        // A block that is a little smaller has probably been outgrown, as by a cache of keys, and would stay for ever.
        let outgrown = spare.blocks.iter().position(|block| (size / 4 * 3 + 1..size).contains(&block.bytes));
        let outgrown = outgrown.and_then(|at| spare.remove(at));
        drop(spare);
        drop(outgrown);
        Ok(Self::new(Block::new(size)?, bytes, Origin::Result))
    }

    /// At least `bytes`, not initialized.
    pub(super) fn for_arena(bytes: usize) -> Result<Self> {
        let spare = spare().arenas.pop();
        let block = match spare {
            Some(block) if block.bytes >= bytes => block,
            // Sizes that have grown often go on growing, and pages that are never touched cost nothing.
            Some(outgrown) => {
                drop(outgrown);
                Block::new(bytes.saturating_add(bytes / 4)).or_else(|_| Block::new(bytes))?
            }
            None => Block::new(bytes)?,
        };
        Ok(Self::new(block, bytes, Origin::Arena))
    }

    /// Not initialized, for what is `derived`. It goes back to the system.
    pub(super) fn for_derived(bytes: usize) -> Result<Self> {
        Ok(Self::new(Block::new(bytes)?, bytes, Origin::User))
    }

    pub(super) fn on_gpu(memory: Memory, bytes: usize) -> Self {
        Self::new(Block::empty(), bytes, Origin::Gpu(memory))
    }

    /// The memory of `bytes` itself.
    pub(super) fn borrowing(bytes: Bytes) -> Self {
        let block =
            Block { start: bytes.as_ptr().cast_mut(), bytes: bytes.len(), _owner: Box::new(bytes.clone()) };
        Self::new(block, bytes.len(), Origin::File)
    }

    /// A copy of `bytes`, which `adjust` may change.
    pub(super) fn copying(bytes: &[u8], adjust: impl FnOnce(&mut [u8])) -> Result<Self> {
        let block = Block::new(bytes.len())?;
        // SAFETY: the block is new, so it overlaps nothing, and it is as long as `bytes`, which fill it.
        adjust(unsafe {
            block.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            std::slice::from_raw_parts_mut(block.start, bytes.len())
        });
        Ok(Self::new(block, bytes.len(), Origin::User))
    }

    /// Whether a result of `bytes` may take its place, once nothing else holds it.
    pub(super) fn can_hold(&self, bytes: usize) -> bool {
        self.bytes() == bytes && !matches!(self.origin, Origin::File)
    }

    pub(super) fn memory(&self) -> Option<&Memory> {
        if let Origin::Gpu(memory) = &self.origin { Some(memory) } else { None }
    }

    /// `None` for the host.
    pub(super) fn place(&self) -> Option<Gpu> {
        self.memory().map(Memory::gpu)
    }

    pub(super) fn start(&self) -> *mut u8 {
        assert!(self.memory().is_none(), "the host cannot reach a GPU's memory");
        self.block.start
    }

    /// For storage that is part of an array.
    pub(super) fn as_slice(&self) -> &[u8] {
        // SAFETY: an array's storage is filled, and not written while it is held.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes()) }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.0
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let block = std::mem::replace(&mut self.block, Block::empty());
        let most_spare = (live_bytes() - self.bytes()).max(SPARE_BYTES);
        match self.origin {
            Origin::Arena => spare().arenas.push(block),
            Origin::Result if block.bytes <= most_spare => {
                let mut spare = spare();
                spare.bytes += block.bytes;
                spare.blocks.push_back(block);
                while spare.bytes > most_spare || spare.blocks.len() > MAX_SPARE_BLOCKS {
                    spare.remove(0);
                }
            }
            _ => {}
        }
    }
}

/// An evaluated tensor: a view of initialized storage. Its elements can be read only [`on_host`](Self::on_host).
#[derive(Clone)]
pub struct Array {
    pub(super) storage: Arc<Storage>,
    pub(super) layout: Layout,
    pub(super) dtype: DType,
}

impl Array {
    pub fn from_vec<T: Element>(mut values: Vec<T>, shape: &[usize]) -> Self {
        let layout = Layout::dense(shape);
        assert_eq!(values.len(), layout.len());
        let bytes = size_of_val(&values[..]);
        let block = Block { start: values.as_mut_ptr().cast(), bytes, _owner: Box::new(values) };
        Self { storage: Arc::new(Storage::new(block, bytes, Origin::User)), layout, dtype: T::DTYPE }
    }

    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    /// Leaves one of no elements in its place.
    pub fn take(&mut self) -> Self {
        static EMPTY: LazyLock<Array> = LazyLock::new(|| Array::from_vec(Vec::<u8>::new(), &[0]));
        std::mem::replace(self, EMPTY.clone())
    }

    /// Lets go of the storage.
    pub fn vacate(self) -> Vacated {
        Vacated { storage: Arc::as_ptr(&self.storage).addr(), layout: self.layout, dtype: self.dtype }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub(super) fn elements<T: Element>(&self) -> &[T] {
        assert_eq!(self.dtype, T::DTYPE);
        // SAFETY: an array's storage is filled with elements of its dtype, and not written while `self` holds it.
        unsafe {
            std::slice::from_raw_parts(self.storage.start().cast(), self.storage.bytes() / size_of::<T>())
        }
    }

    /// The `index`-th element in row-major order.
    pub fn get<T: Element>(&self, index: usize) -> T {
        self.elements()[self.layout.address(index) as usize]
    }

    /// The elements in row-major order, copied only if they do not lie so.
    pub fn dense<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        match self.layout.len() {
            len @ 1.. if self.layout.is_contiguous() => {
                Ok(self.elements()[self.layout.offset as usize..][..len].into())
            }
            _ => self.to_vec().map(Cow::Owned),
        }
    }

    /// The elements in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let elements = self.elements::<T>();
        let len = self.layout.len();
        let mut values = try_with_capacity(len)?;
        self.layout.coalesced().for_each_run(0, len, |start, stride, length| match stride {
            1 => values.extend_from_slice(&elements[start as usize..][..length]),
            _ => values.extend((0..length as isize).map(|i| elements[(start + i * stride) as usize])),
        });
        Ok(values)
    }
}

/// An array without its hold on its storage.
#[derive(Clone)]
pub struct Vacated {
    /// Its address.
    storage: usize,
    layout: Layout,
    dtype: DType,
}

impl Vacated {
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The array again, from the same storage.
    pub fn refill(self, storage: Arc<Storage>) -> Array {
        assert_eq!(Arc::as_ptr(&storage).addr(), self.storage);
        Array { storage, layout: self.layout, dtype: self.dtype }
    }
}
