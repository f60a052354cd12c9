//! A `config.json` has many fields that do not matter here, so they are read one by one.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::limits;
use super::settings::architectures::EVERY_MODEL;
use super::settings::decoders::own_keys;
use crate::error::{Error, Result};
use crate::io::Config;
use crate::shape::{Dim, Size};

pub(super) trait Fields {
    /// `None` if it is absent or null.
    fn optional<T: DeserializeOwned>(&self, field: &str) -> Result<Option<T>>;

    /// Its value or else `default`, which must be valid too, since it may follow from other fields.
    fn checked<T: DeserializeOwned + Debug>(
        &self,
        field: &str,
        default: Option<T>,
        expected: &str,
        is_valid: impl Fn(&T) -> bool,
    ) -> Result<T>;

    /// Refuses an option that would change the results, unless it is absent or has a value that is implemented.
    fn only(&self, field: &str, implemented: &[Value]) -> Result<()>;

    /// The refusal of the value that `field` has.
    fn not_implemented(&self, field: &str) -> Error;

    /// Refuses all but some kinds of model, and the options that change any kind. Returns the kind.
    fn kind(&self, field: &str, known: &[&str]) -> Result<String>;

    /// What `table` has for the kind that `field` names.
    fn row<T: Copy>(&self, field: &str, table: &[(&str, T)]) -> Result<T> {
        let kind = self.kind(field, &table.iter().map(|&(kind, _)| kind).collect::<Vec<_>>())?;
        Ok(table.iter().find(|(known, _)| *known == kind).expect("it is one of them").1)
    }

    fn or<T: DeserializeOwned>(&self, field: &str, default: T) -> Result<T> {
        Ok(self.optional(field)?.unwrap_or(default))
    }

    fn number<T>(&self, field: &str, default: Option<T>, range: RangeInclusive<T>) -> Result<T>
    where
        T: DeserializeOwned + Debug + PartialOrd,
    {
        let expected = format!("from {:?} to {:?}", range.start(), range.end());
        self.checked(field, default, &expected, |value| range.contains(value))
    }

    fn optional_number<T>(&self, field: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + Debug + PartialOrd,
    {
        self.optional::<T>(field)?.map(|_| self.number(field, None, range)).transpose()
    }

    fn size<D: Dim>(&self, field: &str, limit: usize) -> Result<Size<D>> {
        self.number(field, None, 1..=limit).map(D::size)
    }

    fn size_or<D: Dim>(&self, field: &str, default: usize, limit: usize) -> Result<Size<D>> {
        self.number(field, Some(default), 1..=limit).map(D::size)
    }

    fn layers(&self, field: &str) -> Result<usize> {
        self.number(field, None, 0..=limits::LAYERS)
    }

    /// What a norm adds to a variance.
    fn eps(&self, field: &str, default: f64) -> Result<f64> {
        self.number(field, Some(default), 0.0..=1e30)
    }
}

impl Fields for Config {
    fn optional<T: DeserializeOwned>(&self, field: &str) -> Result<Option<T>> {
        self.get(field).map_or(Ok(None), |value| value.parse())
    }

    fn checked<T: DeserializeOwned + Debug>(
        &self,
        field: &str,
        default: Option<T>,
        expected: &str,
        is_valid: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let Some(value) = self.optional(field)?.or(default) else {
            return Err(self.error(format_args!("missing field `{field}`")));
        };
        if !is_valid(&value) {
            let problem = format!("`{field}` must be {expected}, but is {value:?}");
            return Err(self.get(field).as_ref().unwrap_or(self).error(problem));
        }
        Ok(value)
    }

    fn only(&self, field: &str, implemented: &[Value]) -> Result<()> {
        let Some(value) = self.optional::<Value>(field)? else { return Ok(()) };
        // 1 and 1.0 are the same to Python.
        let is_same =
            |other: &Value| *other == value || value.is_number() && other.as_f64() == value.as_f64();
        if implemented.iter().any(is_same) { Ok(()) } else { Err(self.not_implemented(field)) }
    }

    fn not_implemented(&self, field: &str) -> Error {
        match self.get(field) {
            Ok(value) => Error::unsupported(
                value.error(format_args!("`{field}` is {}, which is not implemented", json!(value))),
            ),
            Err(missing) => missing,
        }
    }

    fn kind(&self, field: &str, known: &[&str]) -> Result<String> {
        let value = self.get(field)?;
        let kind: String = value.parse()?;
        if !known.contains(&&kind[..]) {
            let kinds = known.join("`, `");
            let problem = format!("the architecture `{kind}` is not supported here, only `{kinds}`");
            return Err(Error::unsupported(value.error(problem)));
        }
        EVERY_MODEL.check(&self.without(own_keys(&kind)))?;
        Ok(kind)
    }
}
