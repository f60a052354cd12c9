//! What the files beside `tokenizer.json` declare: more tokens, in the order in which transformers numbers them, their
//! roles, and a chat template.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokenizers::{AddedToken, Tokenizer};

use super::class::Class;
use super::{failure, read};
use crate::error::{Error, Result, short_name};
use crate::io::InputFile;
use crate::io::limits::check_json;
use crate::models::ModelFiles;

pub(super) const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const MAX_VALUES: usize = 2_000_000;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token, or a table with one under `content`")]
enum Declared {
    Plain(String),
    Described {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        normalized: Option<bool>,
        #[serde(default)]
        special: bool,
    },
}

impl Declared {
    fn content(&self) -> &str {
        let (Self::Plain(content) | Self::Described { content, .. }) = self;
        content
    }

    fn into_token(self, is_special: bool) -> AddedToken {
        match self {
            Self::Plain(content) => AddedToken::from(content, is_special),
            Self::Described { content, single_word, lstrip, rstrip, normalized, special } => {
                let special = special || is_special;
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

/// The fields of a JSON file, in its order.
#[derive(Default)]
pub(super) struct Table {
    path: PathBuf,
    fields: IndexMap<String, Box<RawValue>>,
}

impl Table {
    fn open(file: &InputFile) -> Result<Self> {
        let (path, text) = (file.path(), read(file)?);
        check_json(text.as_bytes(), MAX_VALUES).map_err(|problem| Error::file(path, problem))?;
        let fields = serde_json::from_str(&text).map_err(|error| Error::file(path, error.to_string()))?;
        Ok(Self { path: path.to_owned(), fields })
    }

    /// Whether there is no such file, or it could not be fetched.
    pub fn is_absent(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    /// `None` if it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, field: &str) -> Result<Option<T>> {
        let Some(value) = self.fields.get(field) else { return Ok(None) };
        serde_json::from_str(value.get())
            .map_err(|error| Error::file(&self.path, format!("in `{field}`: {error}")))
    }

    /// The spelling of the token with a role such as `unk_token`.
    pub fn token(&self, role: &str) -> Result<Option<String>> {
        Ok(self.get::<Declared>(role)?.map(|token| token.content().to_owned()))
    }

    /// The refusal of the value that `field` has.
    pub fn not_implemented(&self, field: &str) -> Error {
        let value = short_name(self.fields.get(field).map_or("null", |value| value.get()));
        Error::unsupported(Error::file(&self.path, format!("`{field}` is {value}, which is not implemented")))
    }
}

/// The special tokens that the files name.
struct Specials {
    /// By role: the usual ones first, then those of the model, such as `image_token`.
    named: IndexMap<String, Option<Declared>>,
    others: Vec<Declared>,
}

impl Specials {
    fn of_class(class: Class) -> Self {
        let usual = |token: &str| (!token.is_empty()).then(|| Declared::Plain(token.to_owned()));
        let named = ROLES.map(String::from).into_iter().zip(class.special_tokens().map(usual)).collect();
        Self { named, others: Vec::new() }
    }

    fn spellings(&self) -> Vec<(String, String)> {
        let spelt = |(role, token): (&String, &Option<Declared>)| {
            Some((role.clone(), token.as_ref()?.content().to_owned()))
        };
        self.named.iter().filter_map(spelt).collect()
    }

    /// A later file overrides an earlier one.
    fn read(&mut self, table: &Table) -> Result<()> {
        for role in ROLES {
            let token = self.named.entry(role.to_owned()).or_default();
            if table.fields.contains_key(role) {
                *token = table.get(role)?;
            }
        }
        for field in table.fields.keys().filter(|field| field.ends_with("_token")) {
            // Switches like `add_bos_token` have such names too.
            if let Ok(Some(token)) = table.get(field) {
                self.named.insert(field.clone(), Some(token));
            }
        }
        let extra = match table.get::<IndexMap<String, Option<Declared>>>("extra_special_tokens") {
            Ok(by_role) => {
                self.named.extend(by_role.unwrap_or_default());
                Vec::new()
            }
            Err(_) => table.get("extra_special_tokens")?.unwrap_or_default(),
        };
        self.others.extend(extra);
        if self.others.is_empty() {
            self.others = table.get("additional_special_tokens")?.unwrap_or_default();
        }
        Ok(())
    }

    fn into_tokens(self) -> Vec<AddedToken> {
        self.named.into_values().flatten().chain(self.others).map(|token| token.into_token(true)).collect()
    }
}

const CONFIG: &str = "tokenizer_config.json";
const MAP: &str = "special_tokens_map.json";

/// Empty if there is no such file.
fn table(files: &ModelFiles, name: &str) -> Result<Table> {
    files.optional(name)?.map_or_else(|| Ok(Table::default()), |file| Table::open(&file))
}

pub(super) fn settings(files: &ModelFiles) -> Result<Table> {
    table(files, CONFIG)
}

/// The special tokens by their roles, such as `bos_token`.
pub(in crate::models) fn by_role(files: &ModelFiles) -> Result<Vec<(String, String)>> {
    if let Some(gguf) = files.gguf() {
        let mut tokens = Vec::new();
        for (role, name) in
            [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
        {
            let token = gguf
                .token(role)?
                .and_then(|id| gguf.metadata.items("tokenizer.ggml.tokens").nth(id as usize));
            tokens.extend(token.and_then(|token| Some((name.to_owned(), token.as_str()?.to_owned()))));
        }
        return Ok(tokens);
    }
    let config = settings(files)?;
    let mut specials = Specials::of_class(Class::of(files, &config)?);
    specials.read(&config)?;
    if !config.fields.contains_key("added_tokens_decoder") {
        specials.read(&table(files, MAP)?)?;
    }
    Ok(specials.spellings())
}

/// The one of this name. Nearly all models have only a `default`.
pub(in crate::models) fn chat_template(files: &ModelFiles, name: &str) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }
    let is_default = name == "default";
    if let Some(gguf) = files.gguf() {
        let key = "tokenizer.chat_template";
        return gguf.get(&if is_default { key.to_owned() } else { format!("{key}.{name}") });
    }
    if let Some(file) = files.optional("chat_template.jinja")? {
        let other = format!("additional_chat_templates/{name}.jinja");
        let file = if is_default { Some(file) } else { files.optional(&other)? };
        return file.as_ref().map(read).transpose();
    }
    let config = settings(files)?;
    match config.get::<Vec<Named>>("chat_template") {
        Ok(several) => {
            Ok(several.into_iter().flatten().find(|named| named.name == name).map(|named| named.template))
        }
        Err(_) => Ok(config.get("chat_template")?.filter(|_| is_default)),
    }
}

/// Adds to `tokenizer` what `files` declare, whose settings are `config`. Returns the special tokens by their roles.
pub(super) fn add_to(
    tokenizer: &mut Tokenizer,
    files: &ModelFiles,
    config: &Table,
    class: Class,
) -> Result<BTreeMap<String, String>> {
    let mut specials = Specials::of_class(class);
    specials.read(config)?;
    let numbered: BTreeMap<u32, Declared> = match config.get("added_tokens_decoder")? {
        Some(numbered) => numbered,
        // Older versions of transformers write two more files instead.
        None => {
            specials.read(&table(files, MAP)?)?;
            let added = table(files, "added_tokens.json")?;
            let entry =
                |token: &String| Ok((added.get(token)?.unwrap_or(u32::MAX), Declared::Plain(token.clone())));
            added.fields.keys().map(entry).collect::<Result<_>>()?
        }
    };

    let roles = BTreeMap::from_iter(specials.spellings());
    let specials = specials.into_tokens();
    let special: HashSet<&str> = specials.iter().map(|token| &token.content[..]).collect();
    let numbered = numbered.into_values().map(|token| {
        let is_special = special.contains(token.content());
        token.into_token(is_special)
    });
    tokenizer.add_tokens(numbered).map_err(failure)?;
    // One that is there already keeps its settings.
    let known = tokenizer.get_added_vocabulary().get_vocab();
    let new: Vec<AddedToken> =
        specials.into_iter().filter(|token| !known.contains_key(&token.content)).collect();
    tokenizer.add_special_tokens(new).map_err(failure)?;
    tokenizer.set_encode_special_tokens(config.get("split_special_tokens")?.unwrap_or(false));
    Ok(roles)
}
