//! What kernels derive from an input and keep with its storage, such as a convolution's packed weights, or a GPU's
//! weights in bf16.
//!
//! It is kept from the second time that it is asked for, so weights that change after each use cost nothing. It goes
//! with the storage, when that is donated, and on `release_memory`.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use super::Storage;
use super::gpu::Gpu;

/// A few layouts of the same weights are enough for any pass and image size. Past this many, the oldest goes.
const MAX_FORMS: usize = 8;

/// Those of all storages, for `release_all`.
static ALL: Mutex<Vec<Weak<Forms>>> = Mutex::new(Vec::new());

/// Those of the forms in the host's memory.
static BYTES: AtomicUsize = AtomicUsize::new(0);
static NEXT_VERSION: AtomicU64 = AtomicU64::new(0);

type Forms = Mutex<FormsOfStorage>;

struct FormsOfStorage {
    place: Option<Gpu>,
    known: Vec<Form>,
}

struct Form {
    /// Where in the storage it is derived from.
    offset: isize,
    /// All else that decides it.
    key: Arc<[usize]>,
    /// If it is derived from other storages too: the version of each, and where in it.
    others: Vec<(u64, isize)>,
    /// `None` until it is asked for again.
    kept: Option<Arc<Storage>>,
}

impl Drop for Form {
    fn drop(&mut self) {
        BYTES.fetch_sub(self.kept.as_deref().map_or(0, host_bytes), Relaxed);
    }
}

fn host_bytes(storage: &Storage) -> usize {
    if storage.place().is_none() { storage.bytes() } else { 0 }
}

/// Memory for a new form, unless all that is kept would then take more than `limit`.
pub(super) fn storage_within(limit: usize, bytes: usize) -> Option<Storage> {
    if BYTES.load(Relaxed).saturating_add(bytes) > limit {
        return None;
    }
    Storage::for_derived(bytes).ok()
}

#[derive(Default)]
pub(super) struct Derived {
    forms: OnceLock<Arc<Forms>>,
    version: OnceLock<u64>,
}

/// Names a form within its storage. The fields are those of `Form`.
#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    pub offset: isize,
    pub key: &'a Arc<[usize]>,
    pub others: &'a [(u64, isize)],
}

pub(super) enum Found {
    Kept(Arc<Storage>),
    /// It has been asked for before, and so is worth keeping.
    Due,
    New,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn register(place: Option<Gpu>) -> Arc<Forms> {
    let forms = Arc::new(Mutex::new(FormsOfStorage { place, known: Vec::new() }));
    let mut all = lock(&ALL);
    if all.len() == all.capacity() {
        all.retain(|forms| forms.strong_count() > 0);
        let alive = all.len();
        all.reserve(alive);
    }
    all.push(Arc::downgrade(&forms));
    forms
}

/// Gives up the forms that lie on a GPU, or with `None` on the host.
pub(super) fn release_all(place: Option<Gpu>) {
    let all: Vec<Arc<Forms>> = lock(&ALL).iter().filter_map(Weak::upgrade).collect();
    for forms in all {
        let mut forms = lock(&forms);
        if forms.place == place {
            forms.known.clear();
        }
    }
}

impl Derived {
    pub fn clear(&mut self) {
        self.version.take();
        self.forms.get().into_iter().for_each(|forms| lock(forms).known.clear());
    }

    /// A number that no other storage has, and that this one loses when its elements change.
    pub fn version(&self) -> u64 {
        *self.version.get_or_init(|| NEXT_VERSION.fetch_add(1, Relaxed))
    }

    /// Notes that the form is asked for. `place` is that of the storage.
    pub fn find(&self, name: Name, place: Option<Gpu>) -> Found {
        let known = &mut lock(self.forms.get_or_init(|| register(place))).known;
        if let Some(at) = known.iter().position(|form| form.offset == name.offset && form.key == *name.key) {
            if known[at].others == name.others {
                return known[at].kept.clone().map_or(Found::Due, Found::Kept);
            }
            known.remove(at);
        }
        if known.len() == MAX_FORMS {
            known.remove(0);
        }
        known.push(Form {
            offset: name.offset,
            key: name.key.clone(),
            others: name.others.to_vec(),
            kept: None,
        });
        Found::New
    }

    /// Keeps a form that is due, unless it has been given up meanwhile.
    pub fn keep(&self, name: Name, derived: &Arc<Storage>) {
        let Some(forms) = self.forms.get() else { return };
        let is_due = |form: &&mut Form| {
            form.offset == name.offset
                && form.key == *name.key
                && form.others == name.others
                && form.kept.is_none()
        };
        if let Some(form) = lock(forms).known.iter_mut().find(is_due) {
            BYTES.fetch_add(host_bytes(derived), Relaxed);
            form.kept = Some(derived.clone());
        }
    }

    /// On the host: the form that is kept, which `derive` makes if it is due. With `None`, the caller must do without.
    pub fn get(
        &self,
        offset: isize,
        key: &Arc<[usize]>,
        derive: impl FnOnce() -> Option<Storage>,
    ) -> Option<Arc<Storage>> {
        let name = Name { offset, key, others: &[] };
        match self.find(name, None) {
            Found::Kept(kept) => Some(kept),
            Found::New => None,
            // Not under the lock: it may release memory, and other threads need not wait for it.
            Found::Due => derive().map(Arc::new).inspect(|derived| self.keep(name, derived)),
        }
    }
}
