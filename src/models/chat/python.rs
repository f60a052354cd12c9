//! Values as Python prints them, which is what the models were trained on.

use minijinja::value::{Value, ValueKind};
use minijinja::{Error, State};

use super::jinja::failure;

/// A template can put a namespace into itself.
const MAX_DEPTH: usize = 200;

/// Counts a value that is being written against the limits of a rendering.
pub(super) fn charge(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(failure(format_args!("a value is nested more than {MAX_DEPTH} deep")));
    }
    state.consume_fuel(1 + value.as_str().map_or(0, |text| text.len() as u64 / 64))
}

pub(super) fn as_float(value: &Value) -> Option<f64> {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    f64::try_from(value.clone()).ok().filter(|_| is_float)
}

/// Rust switches to an exponent where Python does, but Python gives it a sign and two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e') {
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(exponent) => format!("{digits}e-{exponent:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
        None => text,
    }
}

/// Python's `str`.
pub(super) fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        ValueKind::Undefined => Ok("".into()),
        _ => repr(state, value, 0).map(Value::from),
    }
}

fn repr(state: &State, value: &Value, depth: usize) -> Result<String, Error> {
    charge(state, value, depth)?;
    let inner = |item: &Value| repr(state, item, depth + 1);
    Ok(match value.kind() {
        ValueKind::Map => {
            let entry = |key: Value| Ok(format!("{}: {}", inner(&key)?, inner(&value.get_item(&key)?)?));
            format!("{{{}}}", value.try_iter()?.map(entry).collect::<Result<Vec<_>, Error>>()?.join(", "))
        }
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(|item| inner(&item)).collect::<Result<Vec<_>, _>>()?;
            match &items[..] {
                [only] if value.is_tuple() => format!("({only},)"),
                _ if value.is_tuple() => format!("({})", items.join(", ")),
                _ => format!("[{}]", items.join(", ")),
            }
        }
        ValueKind::String => format!("{value:?}"),
        _ => as_float(value).map_or_else(|| value.to_string(), float),
    })
}
