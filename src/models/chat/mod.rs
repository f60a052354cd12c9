//! Conversations, in the form that a model was trained on.

mod jinja;

use indexmap::IndexMap;
use minijinja::Environment;
use minijinja::value::{Serde, Value, ValueKind};
use serde::Serialize;

use super::text::{Guard, declared};
use super::{ModelFiles, Tokenizer};
use crate::error::{Error, Result};

type Fields = IndexMap<String, Value>;

/// One turn of a conversation.
#[derive(Clone, Debug)]
pub struct Message(Fields);

impl Message {
    /// The usual roles are `system`, `user`, `assistant` and `tool`.
    pub fn new(role: &str, content: &str) -> Self {
        Self(Fields::new()).with("role", role).with("content", content)
    }

    /// With one more field, such as `tool_calls`.
    #[must_use]
    pub fn with(mut self, field: &str, value: impl Serialize) -> Self {
        self.0.insert(field.to_owned(), Serde(value).into());
        self
    }
}

/// A model's Jinja template, which writes messages as a prompt.
#[derive(Clone)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    /// Such as `bos_token`.
    special_tokens: Fields,
    variables: Fields,
}

crate::opaque::debug_as_name!([] ChatTemplate);

fn failure(error: minijinja::Error) -> Error {
    Error::custom(format_args!("the chat template failed: {error}"))
}

impl ChatTemplate {
    /// That of `chat_template.jinja` or `tokenizer_config.json`, or of a GGUF file.
    ///
    /// # Errors
    /// If the model has none, or it is malformed.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let source = declared::chat_template(files, "default")?
            .ok_or_else(|| files.error("it has no chat template"))?;
        let mut template = Self::new(&source, files)?;
        if let Some(source) = declared::chat_template(files, jinja::FOR_TOOLS)? {
            jinja::add(&mut template.environment, jinja::FOR_TOOLS, &source).map_err(failure)?;
            template.source += &source;
        }
        Ok(template)
    }

    /// A template of one's own, with the special tokens in `files`.
    ///
    /// # Errors
    /// If it is malformed.
    pub fn new(source: &str, files: &ModelFiles) -> Result<Self> {
        Ok(Self {
            environment: jinja::environment(source).map_err(failure)?,
            source: source.to_owned(),
            special_tokens: declared::by_role(files)?
                .into_iter()
                .map(|(role, token)| (role, token.into()))
                .collect(),
            variables: Fields::new(),
        })
    }

    /// With a variable that the template knows, such as `tools` or `enable_thinking`. To write a whole conversation for
    /// training, set `add_generation_prompt` to false.
    #[must_use]
    pub fn with(mut self, variable: &str, value: impl Serialize) -> Self {
        self.variables.insert(variable.to_owned(), Serde(value).into());
        self
    }

    /// The prompt for the next reply, to be looked at. In it, nothing tells the template's special tokens from those that
    /// a message spells out, so get its tokens from [`encode`](Self::encode).
    ///
    /// # Errors
    /// If the template refuses the messages.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        self.render_with(messages, &|text, _| text.to_owned())
    }

    /// The tokens of that prompt. Special tokens in the messages and the variables stay text, and it has only the start
    /// token that the template writes.
    ///
    /// # Errors
    /// As for [`render`](Self::render), or if the tokenizer fails.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        let guard = Guard::new(tokenizer, &self.source, &self.render(messages)?)?;
        guard.encode(&self.render_with(messages, &|text, is_reply| guard.marked(text, is_reply))?)
    }

    /// `change` is given each text, and whether it is the model's own.
    fn render_with(&self, messages: &[Message], change: &dyn Fn(&str, bool) -> String) -> Result<String> {
        let changed = |fields: &Fields, is_reply| -> Vec<(String, Value)> {
            let change = |text: &str| change(text, is_reply);
            fields.iter().map(|(field, value)| (field.clone(), map_texts(value, &change))).collect()
        };
        let message = |Message(fields): &Message| {
            Value::from_pairs(changed(fields, fields["role"].as_str() == Some("assistant")))
        };
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|variable| (variable.to_owned(), Value::from(()))));
        context.insert("add_generation_prompt".to_owned(), true.into());
        context.extend(changed(&self.variables, false));
        context.insert("messages".to_owned(), messages.iter().map(message).collect::<Vec<_>>().into());
        let for_tools =
            self.environment.get_template(jinja::FOR_TOOLS).ok().filter(|_| !context["tools"].is_none());
        let template =
            for_tools.map_or_else(|| self.environment.get_template(jinja::NAME), Ok).map_err(failure)?;
        template.render(Value::from_pairs(context)).map_err(failure)
    }
}

fn map_texts(value: &Value, change: &dyn Fn(&str) -> String) -> Value {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::String => change(value.as_str().unwrap_or_default()).into(),
        ValueKind::Seq | ValueKind::Iterable => {
            items().map(|item| map_texts(&item, change)).collect::<Vec<_>>().into()
        }
        ValueKind::Map => Value::from_pairs(items().map(|key| {
            (map_texts(&key, change), map_texts(&value.get_item(&key).unwrap_or_default(), change))
        })),
        _ => value.clone(),
    }
}
