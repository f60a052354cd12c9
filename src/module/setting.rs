//! What a graph depends on besides tensors: a layer's mode, its adapter, and that its parameters are still its own.
//!
//! A trace notes each setting that it reads, and so can tell when its graph no longer stands for the model.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{adapter, tracer};

/// The value of a setting whose owner has been dropped.
const DROPPED: u64 = u64::MAX;

/// What has happened to a model if a setting has another value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Change {
    Mode,
    Adapter,
    AdaptersSwitched,
    Frozen,
    Replaced,
}

impl Change {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Mode => "`set_training` has switched a layer's mode",
            Self::Adapter => "an adapter has been attached, loaded or merged",
            Self::AdaptersSwitched => "`Lora::disabled` has switched the adapters off, or has ended",
            Self::Frozen => "a parameter has been frozen or thawed",
            Self::Replaced => "a layer or a parameter has been replaced or dropped",
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Setting(Arc<AtomicU64>);

impl Setting {
    pub fn new(value: u64) -> Self {
        Self(Arc::new(value.into()))
    }

    /// The value, which open traces note. `change` is what another value would mean.
    pub fn read(&self, change: Change) -> u64 {
        let value = self.0.load(Relaxed);
        tracer::note_setting(|| Reading { setting: self.0.clone(), value, change });
        value
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Gives it a value that it has never had.
    pub fn advance(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        self.set(DROPPED);
    }
}

/// A setting as a trace has found it.
pub(super) struct Reading {
    setting: Arc<AtomicU64>,
    value: u64,
    change: Change,
}

impl Reading {
    fn now(&self) -> u64 {
        self.setting.load(Relaxed)
    }
}

/// The settings that one graph was built under.
pub(super) struct Settings {
    readings: Vec<Reading>,
    are_adapters_disabled: bool,
}

impl Settings {
    /// Without those of the traced function's own temporary layers.
    pub fn new(mut readings: Vec<Reading>) -> Self {
        readings.retain(|reading| reading.now() != DROPPED);
        // A function may switch a mode back and forth itself, so what counts is how it has left it.
        for reading in &mut readings {
            reading.value = reading.now();
        }
        readings.sort_by_key(|reading| Arc::as_ptr(&reading.setting));
        readings.dedup_by_key(|reading| Arc::as_ptr(&reading.setting));
        Self { readings, are_adapters_disabled: adapter::are_disabled() }
    }

    /// What has changed since, if anything has.
    pub fn change(&self) -> Option<Change> {
        if self.are_adapters_disabled != adapter::are_disabled() && !self.all_are_dropped() {
            return Some(Change::AdaptersSwitched);
        }
        let changed = self.readings.iter().find(|reading| reading.now() != reading.value)?;
        Some(if changed.now() == DROPPED { Change::Replaced } else { changed.change })
    }

    pub fn any_is_dropped(&self) -> bool {
        self.readings.iter().any(|reading| reading.now() == DROPPED)
    }

    /// Whether every layer has been dropped. Whether weights are frozen is kept with them, and so lives on in a trace.
    pub fn all_are_dropped(&self) -> bool {
        self.readings.iter().all(|reading| reading.now() == DROPPED || reading.change == Change::Frozen)
    }
}
