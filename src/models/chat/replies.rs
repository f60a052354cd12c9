//! Which tokens of a conversation the model would have written, for a loss on its replies alone.

use std::ops::Range;

use super::{ADD_PROMPT, ChatTemplate, Fields, Message, jinja};
use crate::error::{Error, Result};
use crate::models::Tokenizer;
use crate::models::text::{Encoded, Guard};

impl ChatTemplate {
    /// The tokens of a whole conversation, and for each whether it is part of a reply: what the model would write after
    /// its prompt, up to and with the token that ends its turn. transformers' `return_assistant_tokens_mask`.
    ///
    /// If the template has `{% generation %}` tags, they say what the replies are, and an end token just after them is added.
    /// Any other template is rendered up to each message of the role `assistant`, to see where that begins.
    ///
    /// # Errors
    /// As for [`encode`](Self::encode), or if there is no reply. Without tags, also if the template writes no end token after
    /// a reply, or writes what comes before one in another way once the conversation goes on.
    #[doc(alias = "return_assistant_tokens_mask", alias = "assistant_only_loss")]
    pub fn encode_with_mask(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
    ) -> Result<(Vec<u32>, Vec<bool>)> {
        let Some(first_reply) = messages.iter().position(Message::is_reply) else {
            return Err(Error::invalid_input(
                "the conversation has no reply: no message has the role `assistant`",
            ));
        };
        let mut template = self.clone();
        template.variables.shift_remove(ADD_PROMPT);
        let mut context = template.context();
        context.insert(ADD_PROMPT.to_owned(), false.into());
        template.encode_then(tokenizer, messages, context, |guard, context, whole| {
            let chat = Chat { template: &template, tokenizer, guard, context, messages, whole };
            let mut replies = chat.tagged_replies(first_reply)?;
            if replies.is_empty() {
                for at in (0..messages.len()).filter(|&at| messages[at].is_reply()) {
                    replies.push(chat.untagged_reply(at)?);
                }
            }
            let mut mask = vec![false; chat.whole.tokens.len()];
            for reply in replies {
                mask[reply].fill(true);
            }
            Ok((chat.whole.tokens, mask))
        })
    }
}

/// A conversation that has been encoded, and what it takes to render parts of it in the same way.
struct Chat<'a> {
    template: &'a ChatTemplate,
    tokenizer: &'a Tokenizer,
    guard: &'a Guard<'a>,
    context: Fields,
    messages: &'a [Message],
    whole: Encoded,
}

/// What a template writes around a reply of plain text.
struct Frame {
    /// From the start of the conversation.
    before: String,
    end_token: Option<u32>,
}

impl Chat<'_> {
    /// The tokens of each `{% generation %}` block.
    fn tagged_replies(&self, first_reply: usize) -> Result<Vec<Range<usize>>> {
        let mark = self.guard.mark;
        let marked = self.render_setting(self.messages, jinja::REPLY_MARK, mark.to_string())?;
        let pieces: Vec<&str> = marked.split(mark).collect();
        if pieces.len().is_multiple_of(2) || pieces.concat() != self.whole.text {
            return Err(Error::chat_template(
                "its replies cannot be found: it changes the text of a `generation` block",
            ));
        }
        if pieces.len() == 1 {
            return Ok(Vec::new());
        }
        // The tags are enough for a template that refuses a made-up reply.
        let end_token = self.frame(first_reply).ok().and_then(|frame| frame.end_token);
        let (mut replies, mut end) = (Vec::new(), 0);
        for pair in pieces.chunks_exact(2) {
            let start = end + pair[0].len();
            end = start + pair[1].len();
            replies.push(self.with_end_token(self.tokens_in(start..end), end_token));
        }
        Ok(replies)
    }

    /// A model that is not trained on its end token never stops, so it is added where the tags leave it just outside.
    fn with_end_token(&self, reply: Range<usize>, end_token: Option<u32>) -> Range<usize> {
        let Encoded { text, tokens, bytes } = &self.whole;
        let is_end = |at: usize| Some(tokens[at]) == end_token;
        let is_blank = |at: usize| text.get(bytes[at].clone()).is_some_and(|text| text.trim().is_empty());
        match (reply.end..tokens.len()).find(|&at| !is_blank(at)) {
            Some(next) if is_end(next) && !reply.clone().any(is_end) => reply.start..next + 1,
            _ => reply,
        }
    }

    /// The tokens of the message `at`, from the end of its prompt to its end token.
    fn untagged_reply(&self, at: usize) -> Result<Range<usize>> {
        let not_found = |cause: &str| {
            Error::chat_template(format_args!(
                "the reply in message {at} cannot be found: {cause}; put `{{% generation %}}` tags around the template's replies"
            ))
        };
        let frame = self.frame(at)?;
        let history = self.render(&self.messages[..at], false)?;
        let mut prompt = self.render(&self.messages[..at], true)?;
        if prompt == history {
            // The template has no prompt for a reply, though it may write a header before one.
            prompt = frame.before;
        }
        // A prompt may end on something that a finished reply lacks, such as an open `<think>`.
        let start = shared_len(&prompt, &self.whole.text);
        if start < shared_len(&prompt, &history) {
            return Err(not_found(
                "the messages before it are written in another way once the conversation goes on",
            ));
        }

        let Some(end_token) = frame.end_token else {
            return Err(not_found("no end token is written after it"));
        };
        // A call of a tool may end on another token than plain text does.
        let through = self.render(&self.messages[..=at], false)?;
        let own_end = self.tokenizer.added_tokens_in(&through[shared_len(&prompt, &through)..])?.pop();
        let candidates = self.tokens_in(start..through.len().max(start));
        let is_end = |&at: &usize| [Some(end_token), own_end].contains(&Some(self.whole.tokens[at]));
        match candidates.clone().find(is_end) {
            Some(last) => Ok(candidates.start..last + 1),
            None => Err(not_found("no end token is written after it")),
        }
    }

    /// For a reply in the place of the message `at`.
    fn frame(&self, at: usize) -> Result<Frame> {
        let mut messages = self.messages[..at].to_vec();
        messages.push(Message::new("assistant", &self.guard.mark.to_string()));
        let text = self.render(&messages, false)?;
        let Some((before, after)) = text.split_once(self.guard.mark) else {
            return Err(Error::chat_template("its replies cannot be found: it leaves out their content"));
        };
        let end_token = self.tokenizer.added_tokens_in(after)?.first().copied();
        Ok(Frame { before: before.to_owned(), end_token })
    }

    /// Those that have any of these bytes.
    fn tokens_in(&self, bytes: Range<usize>) -> Range<usize> {
        let first = self.whole.bytes.partition_point(|token| token.end <= bytes.start);
        first..self.whole.bytes.partition_point(|token| token.start < bytes.end).max(first)
    }

    fn render(&self, messages: &[Message], adds_prompt: bool) -> Result<String> {
        self.render_setting(messages, ADD_PROMPT, adds_prompt)
    }

    fn render_setting(
        &self,
        messages: &[Message],
        variable: &str,
        value: impl Into<minijinja::Value>,
    ) -> Result<String> {
        let mut context = self.context.clone();
        context.insert(variable.to_owned(), value.into());
        self.guard.text(|rewrite| self.template.render_with(messages, context.clone(), rewrite))
    }
}

/// The bytes of the characters that both texts begin with.
fn shared_len(a: &str, b: &str) -> usize {
    a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()
}
