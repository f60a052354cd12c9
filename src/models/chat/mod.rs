//! Conversations, in the form that a model was trained on.

mod jinja;
mod json;
mod python;
mod replies;
mod tools;

use std::collections::BTreeSet;

use indexmap::IndexMap;
use minijinja::Environment;
use minijinja::value::{Serde, Value, ValueKind};
use serde::Serialize;
pub use tools::{ReplyPart, ToolCall, ToolFormat, ToolParser};

use super::text::{Encoded, Guard, Rewrite, declared};
use super::{ModelFiles, Tokenizer};
use crate::error::{Error, Result};

type Fields = IndexMap<String, Value>;

/// The variable that makes a template end on the start of a reply.
const ADD_PROMPT: &str = "add_generation_prompt";

/// One turn of a conversation.
#[derive(Clone, Debug)]
pub struct Message(Fields);

impl Message {
    /// The usual roles are `system`, `user`, `assistant` and `tool`.
    pub fn new(role: &str, content: &str) -> Self {
        Self(Fields::new()).with("role", role).with("content", content)
    }

    /// With one more field, such as `tool_calls`. As in transformers, a field that is null counts as absent, and a template
    /// finds `reasoning`, `thinking` or `reasoning_content` under the last two names.
    #[must_use]
    pub fn with(mut self, field: &str, value: impl Serialize) -> Self {
        self.0.insert(field.to_owned(), Serde(value).into());
        self
    }

    fn is_reply(&self) -> bool {
        self.0.get("role").and_then(Value::as_str) == Some("assistant")
    }

    /// As transformers hands it to a template.
    fn prepared(&self) -> Fields {
        let mut fields = self.0.clone();
        fields.retain(|_, value| !value.is_none());
        let names = ["reasoning_content", "thinking", "reasoning"];
        if let Some(reasoning) = names.iter().find_map(|&name| fields.get(name)).cloned() {
            let thinking = fields.get("thinking").unwrap_or(&reasoning).clone();
            fields.shift_insert(0, "thinking".to_owned(), thinking);
            fields.insert("reasoning_content".to_owned(), reasoning);
        }
        fields
    }

    /// For the template, with its texts rewritten.
    fn to_value(&self, rewrite: Rewrite) -> Value {
        let mut fields = self.prepared();
        let is_reply = self.is_reply();
        for (name, value) in &mut fields {
            // A role such as `user` is the program's word, even where the tokenizer has a special token for it.
            let is_word = value.as_str().is_some_and(|text| text.chars().all(char::is_alphabetic));
            if name != "role" || !is_word {
                *value = map_texts(value, &mut |text| rewrite(text, is_reply));
            }
        }
        Value::from_pairs(fields)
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
    Error::chat_template(error)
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

    /// With a variable that the template knows, such as `tools` or `enable_thinking`. To write a whole conversation,
    /// and no prompt for a further reply, set `add_generation_prompt` to false.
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
        self.render_with(messages, self.context(), &mut |text, _| text.to_owned())
    }

    /// The tokens of that prompt. Special tokens in the messages and the variables stay text, and it has only the start
    /// token that the template writes.
    ///
    /// # Errors
    /// As for [`render`](Self::render), or if the tokenizer fails.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_then(tokenizer, messages, self.context(), |_, _, encoded| Ok(encoded.tokens))
    }

    /// Encodes the messages, and hands the result to `finish` with the guard and the context that it was made with.
    fn encode_then<R>(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        mut context: Fields,
        finish: impl FnOnce(&Guard, Fields, Encoded) -> Result<R>,
    ) -> Result<R> {
        let mut texts = BTreeSet::new();
        let rendered = self.render_with(messages, context.clone(), &mut |text, is_reply| {
            texts.insert((text.to_owned(), is_reply));
            text.to_owned()
        })?;
        let guard = Guard::new(tokenizer, &self.source, &rendered)?;
        context.insert(json::STAND_INS.to_owned(), guard.stand_ins().into());
        let encoded = guard.encode(&texts, |rewrite| self.render_with(messages, context.clone(), rewrite))?;
        finish(&guard, context, encoded)
    }

    /// What a template is given beside the user's variables and messages.
    fn context(&self) -> Fields {
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|variable| (variable.to_owned(), Value::from(()))));
        context.insert(ADD_PROMPT.to_owned(), true.into());
        context.insert(jinja::REPLY_MARK.to_owned(), "".into());
        context.insert("strftime_now".to_owned(), jinja::clock());
        context
    }

    fn render_with(&self, messages: &[Message], mut context: Fields, rewrite: Rewrite) -> Result<String> {
        for (name, value) in &self.variables {
            context.insert(name.clone(), map_texts(value, &mut |text| rewrite(text, false)));
        }
        context.insert(
            "messages".to_owned(),
            messages.iter().map(|message| message.to_value(rewrite)).collect(),
        );
        let for_tools =
            self.environment.get_template(jinja::FOR_TOOLS).ok().filter(|_| !context["tools"].is_none());
        let template =
            for_tools.map_or_else(|| self.environment.get_template(jinja::NAME), Ok).map_err(failure)?;
        template.render(Value::from_pairs(context)).map_err(failure)
    }
}

fn map_texts(value: &Value, change: &mut dyn FnMut(&str) -> String) -> Value {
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
