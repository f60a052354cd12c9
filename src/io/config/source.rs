//! The text of a config, and where in it a value stands.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess};
use serde_json::Value;
use serde_json::value::RawValue;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result};
use crate::io::limits::check_json;

/// The largest real configs list a name for each of some 20,000 classes, or a shard for each tensor.
const MAX_JSON_VALUES: usize = 2_000_000;
/// Parsing TOML takes about a hundred times its size.
const MAX_TOML_BYTES: usize = 4_000_000;

/// One step from a table or a list to what it holds.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Key {
    Field(String),
    Position(usize),
}

#[derive(Clone, Copy)]
pub(super) enum Syntax {
    Json,
    Toml,
}

pub(super) struct Source {
    name: String,
    text: String,
    syntax: Syntax,
}

impl Source {
    pub fn new(name: &str, text: &str, syntax: Syntax) -> Result<Self> {
        let checked = match syntax {
            Syntax::Json => check_json(text.as_bytes(), MAX_JSON_VALUES),
            Syntax::Toml if text.len() > MAX_TOML_BYTES => {
                Err(format!("it has {} bytes, and the limit for TOML is {MAX_TOML_BYTES}", text.len()))
            }
            Syntax::Toml => Ok(()),
        };
        checked.map_err(|problem| Error::config(name.to_owned(), problem))?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        Ok(Self { name: name.to_owned(), text, syntax })
    }

    pub fn parse(&self) -> Result<Value> {
        let (place, problem) = match self.syntax {
            Syntax::Json => match serde_json::from_str(&self.text)
                .and_then(|UniqueFields| serde_json::from_str(&self.text))
            {
                Ok(value) => return Ok(value),
                Err(error) => {
                    let (line, column) = (error.line(), error.column());
                    let problem = error.to_string().replace(&format!(" at line {line} column {column}"), "");
                    (
                        format!("{}, line {line}, column {column}", self.name),
                        format!("it is not valid JSON: {problem}"),
                    )
                }
            },
            Syntax::Toml => match toml::from_str(&self.text) {
                Ok(value) => return Ok(value),
                Err(error) => {
                    let offset = error.span().map_or(0, |span| span.start);
                    (self.place(offset), format!("it is not valid TOML: {}", error.message()))
                }
            },
        };
        Err(Error::config(place, problem))
    }

    /// Where the value at `path` stands, or as much of the path as there is.
    pub fn locate(&self, path: &[Key]) -> String {
        // One that was made from another kind of file has no lines.
        if self.text.is_empty() && matches!(self.syntax, Syntax::Json) {
            return self.name.clone();
        }
        self.place(match self.syntax {
            Syntax::Json => in_json(&self.text, path),
            Syntax::Toml => in_toml(&self.text, path),
        })
    }

    fn place(&self, offset: usize) -> String {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let column = before.chars().rev().take_while(|&letter| letter != '\n').count() + 1;
        format!("{}, line {}, column {column}", self.name, before.matches('\n').count() + 1)
    }
}

fn in_json(text: &str, path: &[Key]) -> usize {
    fn inner<'a>(text: &'a str, key: &Key) -> Option<&'a RawValue> {
        match key {
            Key::Field(name) => serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok()?.remove(name),
            Key::Position(at) => serde_json::from_str::<Vec<&RawValue>>(text).ok()?.get(*at).copied(),
        }
    }
    let (mut value, mut offset) = (text, 0);
    for key in path {
        let Some(found) = inner(value, key) else { break };
        value = found.get();
        offset = value.as_ptr().addr() - text.as_ptr().addr();
        if let Key::Field(name) = key {
            // As in TOML, a field stands where its name does.
            let before = text[..offset].trim_end().trim_end_matches(':').trim_end();
            offset = before.strip_suffix(&format!("\"{name}\"")).map_or(offset, str::len);
        }
    }
    offset
}

fn in_toml(text: &str, path: &[Key]) -> usize {
    let root = DeValue::Table(DeTable::parse_recoverable(text).0.into_inner());
    let (mut value, mut offset) = (&root, 0);
    for key in path {
        let found = match (key, value) {
            (Key::Field(name), DeValue::Table(table)) => {
                table.iter().find(|(key, _)| key.get_ref() == name).map(|(key, value)| (key.span(), value))
            }
            (&Key::Position(at), DeValue::Array(list)) => list.get(at).map(|value| (value.span(), value)),
            _ => None,
        };
        let Some((span, inner)) = found else { break };
        (value, offset) = (inner.get_ref(), span.start);
    }
    offset
}

/// Any JSON in which no field is given twice. Otherwise the last would win in silence.
struct UniqueFields;

impl<'de> Deserialize<'de> for UniqueFields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($type:ty)?))*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> de::Visitor<'de> for UniqueFields {
    type Value = Self;

    accept!(visit_unit() visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str));

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Self) = items.next_element()? {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self, A::Error> {
        let mut names = BTreeSet::<String>::new();
        while let Some(name) = fields.next_key::<String>()? {
            if names.contains(&name) {
                return Err(de::Error::custom(format_args!("the field `{name}` is given twice")));
            }
            names.insert(name);
            fields.next_value::<Self>()?;
        }
        Ok(self)
    }
}
