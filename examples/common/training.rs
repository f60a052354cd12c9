//! What the examples that train for long share: a progress bar, Ctrl-C, and care for earlier results.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use super::Failure;

pub fn step_bar(done: u64, steps: u64) -> Result<ProgressBar, Failure> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {per_sec}, {eta} left")?;
    let bar =
        ProgressBar::new(steps).with_style(style).with_position(done).with_finish(ProgressFinish::AndClear);
    bar.reset_eta();
    Ok(bar)
}

/// While it lives, Ctrl-C and SIGTERM are only noted, so that there is time to save.
#[derive(Default)]
pub struct Interruption {
    has_come: Arc<AtomicBool>,
    is_over: Arc<AtomicBool>,
}

impl Interruption {
    pub const EXIT: u8 = 130;

    pub fn catch() -> Result<Self, Failure> {
        let caught = Self::default();
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, caught.is_over.clone())?;
            flag::register(signal, caught.has_come.clone())?;
        }
        Ok(caught)
    }

    pub fn has_come(&self) -> bool {
        self.has_come.load(Relaxed)
    }
}

impl Drop for Interruption {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
    }
}

/// A new run is about to replace the file at `path`. It may hold a long run.
pub fn keep_earlier(path: &Path) -> Result<(), Failure> {
    if !path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
        return Ok(());
    }
    let mut names = (1..).map(|number| path.with_added_extension(number.to_string()));
    let kept = names.find(|name| !name.exists()).ok_or("no name is free")?;
    let copied = path
        .canonicalize()
        .and_then(|file| std::fs::hard_link(file, &kept))
        .or_else(|_| std::fs::copy(path, &kept).map(drop));
    copied.map_err(|error| {
        format!("cannot keep the earlier {} as {}: {error}", path.display(), kept.display())
    })?;
    eprintln!("starting anew; the earlier {} is kept as {}", path.display(), kept.display());
    Ok(())
}
