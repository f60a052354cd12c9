//! The filter `tojson`, which in transformers is Python's `json.dumps`.

use minijinja::value::{Kwargs, Rest, Value, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, State};

use super::jinja::failure;
use super::python;

/// The variable with the guard's stand-ins, which are not escaped since the letters that they stand for would not be.
pub(super) const STAND_INS: &str = "guard's stand-ins";
const MAX_INDENT: usize = 64;

pub(super) fn to_json(state: &State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let argument = |position: usize, name: &str| match positional.get(position) {
        Some(given) => Ok(Some(given.clone()).filter(|given| !given.is_none())),
        None => named.get::<Option<Value>>(name),
    };
    let ensure_ascii = argument(0, "ensure_ascii")?.is_some_and(|given| given.is_true());
    let indent = argument(1, "indent")?.map(|given| indentation(&given)).transpose()?;
    let separators = match argument(2, "separators")? {
        Some(given) => separators(&given)?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let sort_keys = argument(3, "sort_keys")?.is_some_and(|given| given.is_true());
    named.assert_all_used()?;

    let stand_ins = state.lookup(STAND_INS).unwrap_or_default().to_string();
    let [item_separator, key_separator] = separators;
    let style = Style { ensure_ascii, indent, item_separator, key_separator, sort_keys, stand_ins };
    let mut json = String::new();
    style.write(state, value, 0, &mut json)?;
    Ok(json)
}

fn indentation(given: &Value) -> Result<String, Error> {
    if let Some(text) = given.as_str() {
        return Ok(text.chars().take(MAX_INDENT).collect());
    }
    let spaces = i64::try_from(given.clone())?;
    Ok(" ".repeat(spaces.clamp(0, MAX_INDENT as i64) as usize))
}

fn separators(given: &Value) -> Result<[String; 2], Error> {
    let texts: Option<Vec<String>> = given.try_iter()?.map(|item| item.as_str().map(String::from)).collect();
    texts.and_then(|texts| texts.try_into().ok()).ok_or_else(|| failure("`separators` must be two strings"))
}

struct Style {
    ensure_ascii: bool,
    /// `None` keeps all on one line.
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    stand_ins: String,
}

impl Style {
    fn write(&self, state: &State, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        python::charge(state, value, depth)?;
        let is_map = value.kind() == ValueKind::Map;
        let [open, close] = match value.kind() {
            ValueKind::Map => ['{', '}'],
            ValueKind::Seq | ValueKind::Iterable => ['[', ']'],
            ValueKind::String => {
                self.write_string(value.as_str().unwrap_or_default(), json);
                return Ok(());
            }
            _ => {
                *json += &scalar(value)?;
                return Ok(());
            }
        };
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        json.push(open);
        for (position, item) in items.iter().enumerate() {
            if position > 0 {
                *json += &self.item_separator;
            }
            self.break_line(depth + 1, json);
            if is_map {
                match item.as_str() {
                    Some(key) => self.write_string(key, json),
                    None => self.write_string(&scalar(item)?, json),
                }
                *json += &self.key_separator;
                self.write(state, &value.get_item(item)?, depth + 1, json)?;
            } else {
                self.write(state, item, depth + 1, json)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth, json);
        }
        json.push(close);
        Ok(())
    }

    fn break_line(&self, depth: usize, json: &mut String) {
        if let Some(indent) = &self.indent {
            json.push('\n');
            *json += &indent.repeat(depth);
        }
    }

    fn write_string(&self, text: &str, json: &mut String) {
        // serde_json escapes what Python always escapes, and in the same way.
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' && !self.stand_ins.contains(letter) {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    *json += &format!("\\u{unit:04x}");
                }
            } else {
                json.push(letter);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match (value.kind(), python::as_float(value)) {
        (_, Some(number)) if number.is_nan() => "NaN".to_owned(),
        (_, Some(number)) => python::float(number).replace("inf", "Infinity"),
        (ValueKind::Number, None) => value.to_string(),
        (ValueKind::Bool, _) => value.is_true().to_string(),
        (ValueKind::None, _) => "null".to_owned(),
        (kind, _) => return Err(failure(format_args!("JSON cannot hold a value of the kind `{kind}`"))),
    })
}
