//! What kernels derive from an input and keep with its storage, such as a convolution's packed weights.
//!
//! It is kept from the second time that it is asked for, so weights that change after each use cost nothing. It goes
//! with the storage, when that is donated, and on `release_memory`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use super::Storage;

/// A few layouts of the same weights are enough for any pass and image size. Past this many, the oldest goes.
const MAX_FORMS: usize = 8;

/// Those of all storages, for `release_all`.
static ALL: Mutex<Vec<Weak<Forms>>> = Mutex::new(Vec::new());

static BYTES: AtomicUsize = AtomicUsize::new(0);

type Forms = Mutex<Vec<Form>>;

struct Form {
    /// Where in the storage it is derived from.
    offset: isize,
    /// All else that decides it.
    key: Arc<[usize]>,
    /// `None` until it is asked for again.
    kept: Option<Arc<Storage>>,
}

impl Drop for Form {
    fn drop(&mut self) {
        BYTES.fetch_sub(self.kept.as_ref().map_or(0, |kept| kept.bytes()), Relaxed);
    }
}

/// Memory for a new form, unless all that is kept would then take more than `limit`.
pub(super) fn storage_within(limit: usize, bytes: usize) -> Option<Storage> {
    if BYTES.load(Relaxed).saturating_add(bytes) > limit {
        return None;
    }
    Storage::for_derived(bytes).ok()
}

#[derive(Default)]
pub(super) struct Derived(OnceLock<Arc<Forms>>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn register() -> Arc<Forms> {
    let forms = Arc::default();
    let mut all = lock(&ALL);
    if all.len() == all.capacity() {
        all.retain(|forms| forms.strong_count() > 0);
        let alive = all.len();
        all.reserve(alive);
    }
    all.push(Arc::downgrade(&forms));
    forms
}

pub(super) fn release_all() {
    let all: Vec<Arc<Forms>> = lock(&ALL).iter().filter_map(Weak::upgrade).collect();
    all.iter().for_each(|forms| lock(forms).clear());
}

impl Derived {
    pub fn clear(&mut self) {
        self.0.get().into_iter().for_each(|forms| lock(forms).clear());
    }

    /// The form that is kept, which `derive` makes if it is due. With `None`, the caller must do without.
    pub fn get(
        &self,
        offset: isize,
        key: &Arc<[usize]>,
        derive: impl FnOnce() -> Option<Storage>,
    ) -> Option<Arc<Storage>> {
        let forms = self.0.get_or_init(register);
        let is_wanted = |form: &&mut Form| form.offset == offset && form.key == *key;
        let mut known = lock(forms);
        let Some(form) = known.iter_mut().find(is_wanted) else {
            if known.len() == MAX_FORMS {
                known.remove(0);
            }
            known.push(Form { offset, key: key.clone(), kept: None });
            return None;
        };
        if form.kept.is_some() {
            return form.kept.clone();
        }
        // Not under the lock: it may release memory, and other threads need not wait for it.
        drop(known);
        let derived = Arc::new(derive()?);
        if let Some(form) = lock(forms).iter_mut().find(is_wanted).filter(|form| form.kept.is_none()) {
            BYTES.fetch_add(derived.bytes(), Relaxed);
            form.kept = Some(derived.clone());
        }
        Some(derived)
    }
}
