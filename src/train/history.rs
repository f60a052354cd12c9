//! What each epoch of a run measured, as numbers, CSV and SVG.

use std::io::{self, Write};
use std::path::Path;

use plotters::prelude::*;

use crate::error::{Escaped, Result};
use crate::io::replace;

/// Named measures of each epoch. A [`Trainer`](super::Trainer) gives `loss`, `learning_rate`, `validation_loss` and
/// its metrics, and a loop of one's own can [`push`](Self::push) any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub(super) epochs: Vec<Vec<(String, f64)>>,
}

impl History {
    /// With no epochs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an epoch.
    pub fn push(&mut self, measures: impl IntoIterator<Item = (impl Into<String>, f64)>) {
        self.epochs.push(measures.into_iter().map(|(name, value)| (name.into(), value)).collect());
    }

    /// The number of epochs.
    pub fn len(&self) -> usize {
        self.epochs.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.epochs.is_empty()
    }

    /// The names of the measures, in the order in which they first came up.
    pub fn names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for (name, _) in self.epochs.iter().flatten() {
            names.extend((!names.contains(&&name[..])).then_some(&name[..]));
        }
        names
    }

    /// One measure for each epoch, with NaN where an epoch lacks it. `None` if all do.
    pub fn get(&self, name: &str) -> Option<Vec<f64>> {
        let values = || self.epochs.iter().map(|epoch| measure(epoch, name));
        values()
            .any(|value| value.is_some())
            .then(|| values().map(|value| value.unwrap_or(f64::NAN)).collect())
    }

    /// Saves a header and a line for each epoch, counted from 1. A name that a spreadsheet would take for a formula
    /// gets a `'` before it, and control characters are spelt out.
    ///
    /// # Errors
    /// If the file cannot be written. One that was there is then as it was.
    pub fn save_csv(&self, path: impl AsRef<Path>) -> Result<()> {
        let names = self.names();
        replace(path.as_ref(), &mut |file| {
            let mut table = csv::Writer::from_writer(file);
            table.write_record(["epoch"].iter().chain(&names).map(|name| as_text_cell(name)))?;
            (0..self.len()).try_for_each(|epoch| table.write_record(self.csv_row(epoch, &names)))?;
            table.flush()
        })
    }

    /// The cells of one epoch, under the columns `names`.
    pub(super) fn csv_row(&self, epoch: usize, names: &[impl AsRef<str>]) -> Vec<String> {
        let values = names.iter().map(|name| measure(&self.epochs[epoch], name.as_ref()));
        let cells = values.map(|value| value.map_or_else(String::new, |value| value.to_string()));
        [(epoch + 1).to_string()].into_iter().chain(cells).collect()
    }

    /// Saves a chart of the measures whose names end in `loss`.
    ///
    /// # Errors
    /// As for [`save_csv`](Self::save_csv).
    pub fn save_svg(&self, path: impl AsRef<Path>) -> Result<()> {
        replace(path.as_ref(), &mut |file| {
            let mut svg = String::new();
            self.draw(&mut svg).map_err(io::Error::other)?;
            file.write_all(svg.as_bytes())
        })
    }

    fn draw(&self, svg: &mut String) -> Result<(), DrawingAreaErrorKind<io::Error>> {
        /// Told apart with any kind of colour vision.
        const COLORS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];
        let points = |name: &str| -> Vec<(usize, f64)> {
            // A run that has diverged must still be drawn.
            (1..)
                .zip(self.get(name).unwrap_or_default())
                .filter(|(_, loss)| (*loss as f32).is_finite())
                .collect()
        };
        let curves: Vec<_> = self
            .names()
            .into_iter()
            .filter(|name| name.ends_with("loss"))
            .map(|name| (name, points(name)))
            .collect();
        let losses = || curves.iter().flat_map(|(_, points)| points).map(|&(_, loss)| loss);
        let (low, high) = (losses().fold(0.0, f64::min), losses().fold(0.0, f64::max));
        let high = high + (high - low).max(1e-9) / 20.0;

        let area = SVGBackend::with_string(svg, (720, 420)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(1..self.len().max(2), low..high)?;
        let font = ("sans-serif", 16);
        chart
            .configure_mesh()
            .max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .label_style(font)
            .x_desc("epoch")
            .y_desc("loss")
            .draw()?;
        for ((name, points), color) in curves.into_iter().zip(COLORS.into_iter().cycle()) {
            let (style, dot) = (color.filled().stroke_width(2), if points.len() <= 50 { 3 } else { 0 });
            chart
                .draw_series(LineSeries::new(points, style).point_size(dot))?
                .label(Escaped(name).to_string())
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let corner = SeriesLabelPosition::UpperRight;
        chart.configure_series_labels().position(corner).label_font(font).background_style(WHITE).draw()?;
        area.present()
    }
}

fn as_text_cell(name: &str) -> String {
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, Escaped(name))
}

fn measure(epoch: &[(String, f64)], name: &str) -> Option<f64> {
    epoch.iter().find(|(own, _)| own == name).map(|&(_, value)| value)
}
