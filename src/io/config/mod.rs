//! Settings from code, JSON or TOML, that know where they came from.

mod source;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use crate::error::{Error, Result};
use crate::io::InputFile;
use crate::io::limits::MAX_JSON_BYTES;
use source::{Key, Source, Syntax};

const TYPE: &str = "type";

/// A tree of settings: a model's `config.json`, a network, a layer, an optimizer, or a file that holds several.
///
/// A component is a table with its registered name under `type`, or that name alone. Errors give the line and the
/// column in the file.
///
/// ```
/// # use shapewise::network::Config;
/// let in_code = Config::network([784], [Config::of("linear").set("outputs", 10), Config::of("softmax")]);
/// let in_json = r#"{"input": [784], "layers": [{"type": "linear", "outputs": 10}, {"type": "softmax"}]}"#;
/// assert_eq!(in_code, Config::from_json(in_json)?);
/// # Ok::<(), shapewise::Error>(())
/// ```
#[derive(Clone)]
pub struct Config {
    value: Value,
    source: Option<Arc<Source>>,
    /// From the root of the source.
    path: Vec<Key>,
}

impl Config {
    fn in_code(value: Value) -> Self {
        Self { value, source: None, path: Vec::new() }
    }

    /// One that was made from a file of another kind, which errors then name.
    pub(crate) fn named(name: &str, value: Value) -> Self {
        Self { value, source: Source::new(name, "", Syntax::Json).ok().map(Arc::new), path: Vec::new() }
    }

    /// The component that is registered as `name`, with no settings yet.
    pub fn of(name: &str) -> Self {
        Self::in_code(Value::Null).set(TYPE, name)
    }

    /// A [`Network`](crate::network::Network) of `layers`, for examples of the sizes `input`, which leave out the batch.
    pub fn network(input: impl AsRef<[usize]>, layers: impl IntoIterator<Item = Self>) -> Self {
        Self::in_code(Value::Null).set("input", input.as_ref()).set("layers", Vec::from_iter(layers))
    }

    /// With one more field, or another value for one. That may be a `Config`, a `Schedule` or a `ParamGroup` too.
    ///
    /// # Panics
    /// If the value is `None`, a number that is not finite, or anything else that JSON cannot hold.
    #[must_use]
    #[track_caller]
    pub fn set(mut self, field: &str, value: impl Serialize) -> Self {
        let mut fields = self.fields();
        let value = serde_json::to_value(value).ok().filter(|value| !value.is_null());
        fields.insert(
            field.to_owned(),
            value.expect("set: the value is `None`, not finite, or nothing that JSON can hold"),
        );
        self.value = fields.into();
        self
    }

    /// Reads a file of JSON or TOML, as its extension says, or else its first character.
    ///
    /// # Errors
    /// If it cannot be read, is malformed, or is beyond the limits in `docs/plugins.md`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(&InputFile::on_disk(path.as_ref()))
    }

    pub(crate) fn read(file: &InputFile) -> Result<Self> {
        let path = file.path();
        let Some(bytes) = file.read(MAX_JSON_BYTES)? else {
            let problem = format!("it has more than {MAX_JSON_BYTES} bytes, which is the limit for a config");
            return Err(Error::file(path, problem));
        };
        let text = str::from_utf8(&bytes)
            .map_err(|_| Error::file(path, "it is not text in UTF-8; save it as that"))?;
        let is_json = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "json" || extension == "toml" => extension == "json",
            _ => text.trim_start_matches('\u{feff}').trim_start().starts_with('{'),
        };
        Self::from_source(
            &path.display().to_string(),
            text,
            if is_json { Syntax::Json } else { Syntax::Toml },
        )
    }

    /// From JSON.
    ///
    /// # Errors
    /// If it is malformed.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::from_named_json("config", text)
    }

    /// From JSON that errors call `name`.
    pub(crate) fn from_named_json(name: &str, text: &str) -> Result<Self> {
        Self::from_source(name, text, Syntax::Json)
    }

    /// From TOML.
    ///
    /// # Errors
    /// If it is malformed.
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::from_source("config", text, Syntax::Toml)
    }

    fn from_source(name: &str, text: &str, syntax: Syntax) -> Result<Self> {
        let source = Source::new(name, text, syntax)?;
        let config = Self { value: source.parse()?, source: Some(Arc::new(source)), path: Vec::new() };
        // TOML has no null, so that is what has become of `nan` or `inf`, and it would pass for an absent setting.
        match find_null(&config.value).filter(|_| matches!(syntax, Syntax::Toml)) {
            Some(path) => Err(config.error_at(&path, "a number must be finite")),
            None => Ok(config),
        }
    }

    /// One of its fields.
    ///
    /// # Errors
    /// If it has none of this name.
    pub fn get(&self, field: &str) -> Result<Self> {
        match self.value.get(field) {
            Some(value) => Ok(self.inner(Key::Field(field.to_owned()), value.clone())),
            None => Err(self.error(format_args!("missing field `{field}`"))),
        }
    }

    /// Its value as a type of one's own. A field that the type does not have is an error, and `()` has none.
    ///
    /// # Errors
    /// If a field is unknown, missing or of the wrong type.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let mut unknown = None;
        let mut note = |path: serde_ignored::Path| _ = unknown.get_or_insert_with(|| keys(&path));
        let parsed =
            serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&self.value, &mut note));
        let parsed = match (parsed, self.value.as_object(), T::deserialize(&Value::Null)) {
            (Err(error), Some(fields), Ok(nothing)) if error.path().iter().len() == 0 => {
                unknown = fields.keys().next().map(|field| vec![Key::Field(field.clone())]);
                Ok(nothing)
            }
            (parsed, ..) => parsed,
        };
        // It comes first, since a misspelt field is often a missing one too.
        if let Some(path) = unknown {
            let field = if let Some(Key::Field(field)) = path.last() { field } else { "" };
            return Err(self.error_at(&path, format_args!("unknown field `{field}`")));
        }
        parsed.map_err(|error| {
            let key = |segment: &Segment| match segment {
                Segment::Seq { index } => Some(Key::Position(*index)),
                Segment::Map { key } | Segment::Enum { variant: key } => Some(Key::Field(key.clone())),
                Segment::Unknown => None,
            };
            let (mut path, problem): (Vec<Key>, _) =
                (error.path().iter().map_while(key).collect(), error.inner().to_string());
            // Within a tagged enum, the path stops short of the field.
            let named = problem.strip_prefix("unknown field `").and_then(|rest| rest.split('`').next());
            let missing =
                named.map(|field| Key::Field(field.to_owned())).filter(|field| path.last() != Some(field));
            path.extend(missing);
            self.error_at(&path, problem)
        })
    }

    /// The items of a list, and nothing for anything else.
    pub(crate) fn items(&self) -> impl Iterator<Item = Self> {
        let items = self.value.as_array().into_iter().flatten().enumerate();
        items.map(|(at, item)| self.inner(Key::Position(at), item.clone()))
    }

    /// The name of a component, and its settings.
    pub(crate) fn component(&self) -> Result<(String, Self)> {
        let mut fields = self.fields();
        match fields.remove(TYPE) {
            Some(Value::String(name)) => Ok((name, Self { value: fields.into(), ..self.clone() })),
            _ => Err(self
                .error(format_args!("expected a name, or a table with one under `type`, but found {self}"))),
        }
    }

    /// Those of its fields that are listed, and the others.
    pub(crate) fn split(&self, listed: &[&str]) -> [Self; 2] {
        let (ours, others): (Map<_, _>, _) =
            self.fields().into_iter().partition(|(field, _)| listed.contains(&&field[..]));
        [ours, others].map(|fields| Self { value: fields.into(), ..self.clone() })
    }

    pub(crate) fn without(&self, fields: &[&str]) -> Self {
        let [_, others] = self.split(fields);
        others
    }

    /// Equal configs are written alike, even if serde_json's feature `preserve_order` is on.
    fn sorted(&self) -> Value {
        let mut value = self.value.clone();
        value.sort_all_objects();
        value
    }

    fn fields(&self) -> Map<String, Value> {
        match &self.value {
            Value::Object(fields) => fields.clone(),
            name @ Value::String(_) => Map::from_iter([(TYPE.to_owned(), name.clone())]),
            _ => Map::new(),
        }
    }

    fn inner(&self, key: Key, value: Value) -> Self {
        Self { value, source: self.source.clone(), path: [&self.path[..], &[key]].concat() }
    }

    pub(crate) fn error(&self, problem: impl fmt::Display) -> Error {
        self.error_at(&[], problem)
    }

    /// `error` about this config: with its place, unless it has a closer one, and after `subject`.
    pub(crate) fn blame(&self, subject: impl fmt::Display, error: Error) -> Error {
        match error {
            Error::Config { place, problem, .. } => Error::config(place, format!("{subject}: {problem}")),
            other => self.error(format_args!("{subject}: {other}")),
        }
    }

    fn error_at(&self, inner: &[Key], problem: impl fmt::Display) -> Error {
        let path = [&self.path, inner].concat();
        let step = |key: &Key| match key {
            Key::Field(field) => format!(".{field}"),
            Key::Position(at) => format!("[{at}]"),
        };
        let mut place =
            self.source.as_ref().map_or_else(|| "config".to_owned(), |source| source.locate(&path));
        if !path.is_empty() {
            place += &format!(", at `{}`", path.iter().map(step).collect::<String>().trim_start_matches('.'));
        }
        Error::config(place, problem.to_string())
    }
}

/// The path of the first null.
fn find_null(value: &Value) -> Option<Vec<Key>> {
    let within = |(key, inner): (Key, &Value)| find_null(inner).map(|rest| [vec![key], rest].concat());
    match value {
        Value::Null => Some(Vec::new()),
        Value::Array(items) => (0..).map(Key::Position).zip(items).find_map(within),
        Value::Object(fields) => {
            fields.iter().map(|(name, inner)| (Key::Field(name.clone()), inner)).find_map(within)
        }
        _ => None,
    }
}

fn keys(path: &serde_ignored::Path) -> Vec<Key> {
    use serde_ignored::Path::{Map, NewtypeStruct, NewtypeVariant, Root, Seq, Some};
    match path {
        Root => Vec::new(),
        Seq { parent, index } => [keys(parent), vec![Key::Position(*index)]].concat(),
        Map { parent, key } => [keys(parent), vec![Key::Field(key.clone())]].concat(),
        Some { parent } | NewtypeStruct { parent } | NewtypeVariant { parent } => keys(parent),
    }
}

/// As [`Config::of`].
impl From<&str> for Config {
    fn from(name: &str) -> Self {
        Self::of(name)
    }
}

/// Where they came from does not count.
impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl Serialize for Config {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.sorted().serialize(serializer)
    }
}

/// As JSON.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sorted().fmt(f)
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
