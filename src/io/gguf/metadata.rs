//! The keys and values of a GGUF header. Lists stay in the file until they are asked for.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Reader;
use crate::backend::Bytes;
use crate::error::short_name;
use crate::io::Parsed;

const MAX_KEYS: usize = 65_536;
/// Of one list. The largest vocabularies have half a million merges.
const MAX_ITEMS: usize = 1 << 22;
/// A key without a name, and a value of one byte.
const LEAST_FIELD_BYTES: usize = 13;
const STRING: u32 = 8;
const LIST: u32 = 9;

#[derive(Clone)]
struct List {
    kind: u32,
    len: usize,
    bytes: Bytes,
}

#[derive(Clone, Default)]
pub(crate) struct Metadata {
    values: BTreeMap<String, Value>,
    lists: BTreeMap<String, List>,
}

crate::opaque::debug_as_name!([] Metadata);

/// The bytes of a value, and for a string those of its length.
fn least_bytes(kind: u32) -> Parsed<usize> {
    match kind {
        0 | 1 | 7 => Ok(1),
        2 | 3 => Ok(2),
        4..=6 => Ok(4),
        STRING | 10..=12 => Ok(8),
        LIST => Err("its GGUF header has a list of lists, which cannot be read".to_owned()),
        _ => Err(format!("it is damaged: its GGUF header has a value of the unknown type {kind}")),
    }
}

fn value(reader: &mut Reader, kind: u32) -> Parsed<Value> {
    least_bytes(kind)?;
    Ok(match kind {
        0 => u8::from_le_bytes(reader.array()?).into(),
        1 => i8::from_le_bytes(reader.array()?).into(),
        2 => u16::from_le_bytes(reader.array()?).into(),
        3 => i16::from_le_bytes(reader.array()?).into(),
        4 => u32::from_le_bytes(reader.array()?).into(),
        5 => i32::from_le_bytes(reader.array()?).into(),
        6 => f32::from_le_bytes(reader.array()?).into(),
        7 => (reader.array()? != [0]).into(),
        STRING => String::from_utf8_lossy(reader.string()?).into(),
        10 => u64::from_le_bytes(reader.array()?).into(),
        11 => i64::from_le_bytes(reader.array()?).into(),
        _ => f64::from_le_bytes(reader.array()?).into(),
    })
}

fn list(reader: &mut Reader, file: &Bytes) -> Parsed<List> {
    let kind = reader.u32()?;
    let len = reader.count(least_bytes(kind)?)?;
    if len > MAX_ITEMS {
        return Err(format!("its GGUF header has a list of {len} items, and the limit is {MAX_ITEMS}"));
    }
    let start = reader.position();
    if kind == STRING {
        (0..len).try_for_each(|_| reader.string().map(drop))?;
    } else {
        reader.take(len * least_bytes(kind)?)?;
    }
    Ok(List { kind, len, bytes: file.part(start, reader.position() - start).expect("they have been read") })
}

impl Metadata {
    /// `reader` is at the number of keys in `file`.
    pub(super) fn read(reader: &mut Reader, file: &Bytes) -> Parsed<Self> {
        let keys = reader.count(LEAST_FIELD_BYTES)?;
        if keys > MAX_KEYS {
            return Err(format!("its GGUF header has {keys} keys, and the limit is {MAX_KEYS}"));
        }
        let mut metadata = Self::default();
        for _ in 0..keys {
            let key = String::from_utf8_lossy(reader.string()?).into_owned();
            if metadata.values.contains_key(&key) || metadata.lists.contains_key(&key) {
                return Err(format!(
                    "it is damaged: its GGUF header has the key `{}` twice",
                    short_name(&key)
                ));
            }
            match reader.u32()? {
                LIST => _ = metadata.lists.insert(key, list(reader, file)?),
                kind => _ = metadata.values.insert(key, value(reader, kind)?),
            }
        }
        Ok(metadata)
    }

    /// A value that is no list. A number that is not finite is null.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    /// The items of a list, and none if there is no such list.
    pub fn items(&self, key: &str) -> impl ExactSizeIterator<Item = Value> {
        let (kind, len, bytes) =
            self.lists.get(key).map_or((0, 0, &[][..]), |list| (list.kind, list.len, &list.bytes));
        let mut reader = Reader::new(bytes);
        (0..len).map(move |_| value(&mut reader, kind).expect("the list has been checked"))
    }

    /// All but the lists.
    pub(super) fn as_text(&self) -> BTreeMap<String, String> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        self.values.iter().map(|(key, value)| (key.clone(), text(value))).collect()
    }
}
