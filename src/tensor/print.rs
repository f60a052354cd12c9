//! Prints tensors as NumPy does: nested brackets, aligned columns, and the middle of a large one left out.

use std::fmt;

use super::Tensor;
use crate::backend::Array;
use crate::ir::{DType, Element, Scalar, with_element};
use crate::shape::Shape;

/// Above this many elements, each axis shows only `EDGE` at either end.
const MOST_SHOWN: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
const DEFAULT_DIGITS: usize = 8;

/// Evaluates the tensor, and prints the error if that fails. `{:.3}` limits the digits after the point.
impl<S: Shape, T: Element> fmt::Display for Tensor<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.node().array() {
            Ok(array) => f.write_str(&render(&array, f.precision().unwrap_or(DEFAULT_DIGITS))),
            Err(error) => write!(f, "<{error}>"),
        }
    }
}

/// The element type and the shape, then the values.
impl<S: Shape, T: Element> fmt::Debug for Tensor<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Tensor {} {}", T::DTYPE, self.raw)?;
        fmt::Display::fmt(self, f)
    }
}

/// The positions that an axis shows, with `None` for the gap.
fn shown(size: usize, elide: bool) -> Vec<Option<usize>> {
    if elide && size > 2 * EDGE {
        (0..EDGE).map(Some).chain([None]).chain((size - EDGE..size).map(Some)).collect()
    } else {
        (0..size).map(Some).collect()
    }
}

fn render(array: &Array, digits: usize) -> String {
    let shape = &array.layout().shape;
    let len = array.layout().len();
    if len == 0 {
        return "[]".to_owned();
    }
    let axes: Vec<_> = shape.iter().map(|&size| shown(size, len > MOST_SHOWN)).collect();
    let mut indices = vec![0];
    for (axis, &size) in axes.iter().zip(shape) {
        indices =
            indices.iter().flat_map(|index| axis.iter().flatten().map(move |i| index * size + i)).collect();
    }
    let values: Vec<Scalar> = indices
        .into_iter()
        .map(|index| with_element!(array.dtype(), T => array.get::<T>(index).to_scalar()))
        .collect();
    let cells = match array.dtype() {
        DType::Bool => values.iter().map(|value| (value.to_int() != 0).to_string()).collect(),
        dtype if dtype.is_float() => {
            floats(&values.iter().map(|value| value.to_f64()).collect::<Vec<_>>(), dtype, digits)
        }
        _ => values.iter().map(|value| value.to_int().to_string()).collect::<Vec<_>>(),
    };
    let width = cells.iter().map(String::len).max().unwrap_or(0);
    let mut text = String::new();
    nest(&mut text, &axes, 1, &mut cells.iter().map(|cell| format!("{cell:>width$}")));
    text
}

/// With the points in one column, and no more digits than tell each value from its neighbours in `dtype`.
fn floats(values: &[f64], dtype: DType, digits: usize) -> Vec<String> {
    let sizes = || values.iter().map(|x| x.abs()).filter(|size| size.is_normal());
    let smallest = sizes().fold(f64::INFINITY, f64::min);
    let largest = sizes().fold(0.0, f64::max);
    let scientific = largest >= 1e8 || smallest < 1e-4 || largest / smallest > 1e3;
    let spell =
        |x: f64, digits: usize| if scientific { format!("{x:.digits$e}") } else { format!("{x:.digits$}") };
    let needed = |x: f64| {
        let reads_back = |&digits: &usize| {
            spell(x, digits).parse().is_ok_and(|read| Scalar::Float(read).cast(dtype).to_f64() == x)
        };
        let digits = (0..digits).find(reads_back).unwrap_or(digits);
        let text = spell(x, digits);
        let fraction = text.split('e').next().and_then(|mantissa| mantissa.split_once('.'));
        fraction.map_or(0, |(_, fraction)| fraction.trim_end_matches('0').len())
    };
    let most = values.iter().filter(|x| x.is_finite()).map(|&x| needed(x)).max().unwrap_or(0);
    let cell = |&x: &f64| {
        if !x.is_finite() {
            return x.to_string().to_lowercase();
        }
        let own = needed(x);
        let text = spell(x, needed(x));
        let point = if own == 0 { "." } else { "" };
        match text.split_once('e') {
            Some((mantissa, exponent)) => {
                format!("{mantissa}{point}{}e{:+03}", "0".repeat(most - own), exponent.parse().unwrap_or(0))
            }
            None => format!("{text}{point}{}", " ".repeat(most - own)),
        }
    };
    values.iter().map(cell).collect()
}

fn nest(
    text: &mut String,
    axes: &[Vec<Option<usize>>],
    indent: usize,
    cells: &mut impl Iterator<Item = String>,
) {
    let Some((axis, inner)) = axes.split_first() else { return text.extend(cells.next()) };
    let new_line = |text: &mut String, lines: usize| {
        text.truncate(text.trim_end().len());
        *text += &("\n".repeat(lines) + &" ".repeat(indent));
    };
    text.push('[');
    for (at, position) in axis.iter().enumerate() {
        let cell = position
            .map_or_else(|| Some("...".to_owned()), |_| if inner.is_empty() { cells.next() } else { None });
        let column = text.len() - text.rfind('\n').map_or(0, |end| end + 1);
        match &cell {
            _ if at == 0 => {}
            Some(cell) if inner.is_empty() && column + 1 + cell.len() + indent <= LINE_WIDTH => {
                text.push(' ')
            }
            _ => new_line(text, inner.len().max(1)),
        }
        match cell {
            Some(cell) => *text += &cell,
            None => nest(text, inner, indent + 1, cells),
        }
    }
    text.push(']');
}
