//! Who holds which page of a KV cache. Pages are counted, so forks share them, and the last holder frees one.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::ir::PAGE;

/// So many positions are kept behind a window, so that a short rewind need not read the sequence again.
pub(super) const REWIND_MARGIN: usize = 256;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Hands out page numbers, the lowest first, so that the memory in use stays together.
#[derive(Clone, Default)]
pub(super) struct Allocator(Arc<Mutex<FreePages>>);

#[derive(Default)]
struct FreePages {
    released: BinaryHeap<Reverse<u32>>,
    /// No page from this one on has been handed out yet.
    untouched: u32,
}

impl Allocator {
    pub fn in_use(&self) -> usize {
        let free = lock(&self.0);
        free.untouched as usize - free.released.len()
    }

    /// Its number is at most the count of those in use, or below that of an earlier page.
    pub fn allocate(&self) -> Arc<Page> {
        let mut free = lock(&self.0);
        let index = match free.released.pop() {
            Some(Reverse(index)) => index,
            None => {
                free.untouched += 1;
                free.untouched - 1
            }
        };
        Arc::new(Page { index, allocator: self.clone(), copy: Mutex::default() })
    }
}

/// One page in each of the layers that share an allocator.
pub(super) struct Page {
    pub index: u32,
    allocator: Allocator,
    /// Its copy in another cache, so that forks which move there still share it.
    copy: Mutex<Weak<Self>>,
}

impl Page {
    pub fn copy_among(&self, allocator: &Allocator) -> Option<Arc<Self>> {
        lock(&self.copy).upgrade().filter(|copy| Arc::ptr_eq(&copy.allocator.0, &allocator.0))
    }

    pub fn note_copy(&self, copy: &Arc<Self>) {
        *lock(&self.copy) = Arc::downgrade(copy);
    }

    /// Whether nothing else can reach it. It may then be written, and so forgets its copy.
    pub fn claim(page: &mut Arc<Self>) -> bool {
        let Some(page) = Arc::get_mut(page) else { return false };
        page.copy = Mutex::default();
        true
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        lock(&self.allocator.0).released.push(Reverse(self.index));
    }
}

/// One sequence's pages in the layers of one window.
#[derive(Clone)]
pub(super) struct BlockTable {
    window: Option<usize>,
    /// The pages that have been freed behind the window.
    freed: usize,
    pub pages: VecDeque<Arc<Page>>,
}

impl BlockTable {
    pub fn new(window: Option<usize>) -> Self {
        Self { window, freed: 0, pages: VecDeque::new() }
    }

    /// The position of the first key in its pages.
    pub fn start(&self) -> usize {
        self.freed * PAGE
    }

    /// How many more pages it needs for `len` positions.
    pub fn missing_for(&self, len: usize) -> usize {
        len.div_ceil(PAGE).saturating_sub(self.freed + self.pages.len())
    }

    /// Where in `pages` that of `position` is.
    pub fn entry_of(&self, position: usize) -> usize {
        position / PAGE - self.freed
    }

    /// The page of the positions from `index * PAGE` on, unless it has been freed.
    pub fn page(&self, index: usize) -> Option<&Arc<Page>> {
        self.pages.get(index.checked_sub(self.freed)?)
    }

    pub fn slot(&self, position: usize) -> u32 {
        self.pages[self.entry_of(position)].index * PAGE as u32 + (position % PAGE) as u32
    }

    /// The first key that a query at `position` sees.
    fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// Whether it still has all that a query at `position` would read of the earlier ones.
    pub fn serves(&self, position: usize) -> bool {
        self.start() <= self.first_seen(position)
    }

    /// Keeps the pages of the first `len` positions.
    pub fn truncate(&mut self, len: usize) {
        self.pages.truncate(len.div_ceil(PAGE).saturating_sub(self.freed));
    }

    /// Frees the pages that lie well behind the window of a query at `position`.
    pub fn slide_to(&mut self, position: usize) {
        let needless =
            (self.first_seen(position).saturating_sub(REWIND_MARGIN) / PAGE).saturating_sub(self.freed);
        self.pages.drain(..needless);
        self.freed += needless;
    }
}
