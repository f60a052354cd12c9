//! What a training loop shows and writes as it goes.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::History;
use crate::error::{Escaped, Result};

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
    table: Option<Table>,
    /// The epochs that the chart shows.
    drawn: Option<usize>,
}

impl Log {
    pub fn silent() -> Self {
        Self { verbosity: Verbosity::Silent, ..Self::default() }
    }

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
            let _ = writeln!(io::stdout(), "{}", Escaped(line));
        }
    }

    pub fn announce(&self, epoch: usize, measures: &[(&str, f64)], bar: &ProgressBar) {
        let show = |&(name, value): &(&str, f64)| match value.abs() {
            1e-3.. | 0.0 => format!(" {name} {value:.6}"),
            _ => format!(" {name} {value:.3e}"),
        };
        bar.suspend(|| self.say(&format!("epoch {epoch}{}", measures.iter().map(show).collect::<String>())));
    }

    /// At the start, and after each epoch. Over a run, the work is linear in the epochs.
    pub fn write(&mut self, history: &History) -> Result<()> {
        if let Some(path) = &self.csv
            && !self.table.as_mut().is_some_and(|table| table.append(path, history).unwrap_or(false))
        {
            history.save_csv(path)?;
            self.table = Table::of(path, history);
        }
        // A chart can only be drawn whole, so a long one waits until it has grown by a twentieth.
        let is_due = self.drawn.is_none_or(|drawn| drawn < 100 || history.len() >= drawn + drawn / 20);
        if is_due { self.draw(history) } else { Ok(()) }
    }

    /// Brings the chart up to date.
    pub fn draw(&mut self, history: &History) -> Result<()> {
        if let Some(path) = self.svg.as_ref().filter(|_| self.drawn != Some(history.len())) {
            history.save_svg(path)?;
            self.drawn = Some(history.len());
        }
        Ok(())
    }
}

/// What the CSV file holds.
struct Table {
    names: Vec<String>,
    bytes: u64,
}

impl Table {
    /// Of a file that has just been saved.
    fn of(path: &Path, history: &History) -> Option<Self> {
        let names = history.names().into_iter().map(String::from).collect();
        Some(Self { names, bytes: path.metadata().ok()?.len() })
    }

    /// Adds the last epoch. Unless that gives `Ok(true)`, the file has to be saved whole: it lacks a column, or
    /// something else has changed it.
    fn append(&mut self, path: &Path, history: &History) -> io::Result<bool> {
        let Some(measures) = history.epochs.last() else { return Ok(false) };
        let mut file = File::options().append(true).open(path)?;
        let metadata = file.metadata()?;
        let is_as_left = metadata.len() == self.bytes && !metadata.permissions().readonly();
        if !is_as_left || !measures.iter().all(|(name, _)| self.names.contains(name)) {
            return Ok(false);
        }
        // The cells are numbers, which need no quotes.
        let line = history.csv_row(history.len() - 1, &self.names).join(",") + "\n";
        // A full disk must not leave half a number.
        file.write_all(line.as_bytes()).inspect_err(|_| _ = file.set_len(self.bytes))?;
        self.bytes += line.len() as u64;
        Ok(true)
    }
}
