//! What a training loop shows and writes as it goes.

use std::io::{self, Write};
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::History;
use crate::error::Result;

/// What a [`Trainer`](super::Trainer) shows as it goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verbosity {
    /// Nothing.
    Silent,
    /// A line on stdout after each epoch.
    Epochs,
    /// Those lines, and where stderr is a terminal, a bar with the rate and the time left.
    #[default]
    Bar,
}

#[derive(Default)]
pub(super) struct Log {
    pub verbosity: Verbosity,
    pub csv: Option<PathBuf>,
    pub svg: Option<PathBuf>,
}

impl Log {
    pub fn bar(&self, batches: usize, done: usize) -> ProgressBar {
        if self.verbosity != Verbosity::Bar {
            return ProgressBar::hidden();
        }
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} batches, {per_sec:0}, {eta} left");
        let bar = ProgressBar::new(batches as u64)
            .with_style(style.expect("the template is valid"))
            .with_position(done as u64)
            .with_finish(ProgressFinish::AndClear);
        bar.reset_eta();
        bar
    }

    pub fn say(&self, line: &str) {
        if self.verbosity != Verbosity::Silent {
            // A reader that has gone away is no reason to lose the run.
            let _ = writeln!(io::stdout(), "{line}");
        }
    }

    pub fn announce(&self, epoch: usize, measures: &[(&str, f64)], bar: &ProgressBar) {
        let show = |&(name, value): &(&str, f64)| match value.abs() {
            1e-3.. | 0.0 => format!(" {name} {value:.6}"),
            _ => format!(" {name} {value:.3e}"),
        };
        bar.suspend(|| self.say(&format!("epoch {epoch}{}", measures.iter().map(show).collect::<String>())));
    }

    pub fn write(&self, history: &History) -> Result<()> {
        self.csv.iter().try_for_each(|path| history.save_csv(path))?;
        self.svg.iter().try_for_each(|path| history.save_svg(path))
    }
}
