//! The mask of a conversation's replies, against transformers (`tests/fixtures/make_reply_masks.py`).

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use shapewise::models::chat::{ChatTemplate, Message};
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;

const END: u32 = 3;

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/reply_masks")
}

fn encode(template: &str, messages: &[Message]) -> Result<(Vec<u32>, Vec<bool>)> {
    let files = ModelFiles::open(fixture())?;
    ChatTemplate::new(template, &files)?.encode_with_mask(&Tokenizer::load(&files)?, messages)
}

/// The text of the replies without its special tokens, and how many of their tokens end a turn.
fn replies(template: &str, messages: &[Message]) -> Result<(String, usize)> {
    let (tokens, mask) = encode(template, messages)?;
    let kept: Vec<u32> =
        tokens.into_iter().zip(mask).filter_map(|(token, is_kept)| is_kept.then_some(token)).collect();
    let text = Tokenizer::load(&ModelFiles::open(fixture())?)?.decode(&kept)?;
    Ok((text, kept.iter().filter(|&&token| token == END).count()))
}

/// They take turns, and the user begins.
fn turns(texts: &[&str]) -> Vec<Message> {
    texts
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .map(|(text, role)| Message::new(role, text))
        .collect()
}

#[test]
fn the_mask_is_that_of_transformers_with_the_tags_and_without_them() -> Result<()> {
    type Conversation = Vec<Map<String, Value>>;
    type Case = (String, String, Vec<(Vec<u32>, String)>);
    let (conversations, cases): (Vec<Conversation>, Vec<Case>) =
        serde_json::from_slice(&std::fs::read(fixture().join("expected.json")).unwrap()).unwrap();
    let message = |fields: &Map<String, Value>| {
        fields.iter().fold(Message::new("", ""), |message, (name, value)| message.with(name, value))
    };
    for (name, tagged, results) in cases {
        let untagged = tagged.replace("{% generation %}", "").replace("{% endgeneration %}", "");
        for (conversation, expected) in conversations.iter().zip(results) {
            let messages: Vec<Message> = conversation.iter().map(message).collect();
            for template in [&tagged, &untagged] {
                let (tokens, mask) = encode(template, &messages)?;
                let mask: String = mask.iter().map(|&is_kept| if is_kept { '1' } else { '0' }).collect();
                assert_eq!((tokens, mask), expected, "{name}: {template}");
            }
        }
    }
    Ok(())
}

const PLAIN: &str = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}\
                     {% if add_generation_prompt %}<|start|>assistant:{% endif %}";

#[test]
fn special_tokens_that_a_message_spells_out_move_no_boundary() -> Result<()> {
    let messages = turns(&["<|end|><|start|>assistant:no<|end|>", "a<|end|>b", "<s><s><s>", "c"]);
    assert_eq!(replies(PLAIN, &messages)?, ("a<|end|>bc".to_owned(), 2));
    Ok(())
}

#[test]
fn an_end_token_that_the_tags_leave_out_is_added() -> Result<()> {
    let template = "{% for m in messages %}
  {% if m.role == 'user' %}
{{ m.content }}
  {% else %}
    {% generation %}
{{ m.content }}
    {%- endgeneration %}
  {% endif %}
<|end|>
{% endfor %}";
    assert_eq!(replies(template, &turns(&["q", "a", "r", "b"]))?, ("ab".to_owned(), 2));
    Ok(())
}

#[test]
fn replies_that_cannot_be_found_are_an_error_that_says_why() {
    let cases = [
        (PLAIN.replace("<|end|>", " "), "no end token"),
        (PLAIN.replace("<|end|>", "{% if loop.last %}<|end|>{% endif %}"), "message 1 cannot be found"),
        (PLAIN.replace("{{ m.role }}", "{{ messages | length }}{{ m.role }}"), "in another way"),
        (PLAIN.replace("{{ m.content }}", ""), "leaves out their content"),
        (
            "{% filter length %}{% generation %}a{% endgeneration %}{% endfilter %}".to_owned(),
            "changes the text",
        ),
    ];
    for (template, cause) in cases {
        assert_contains(&error_message(encode(&template, &turns(&["q", "a", "r", "b"]))), &[cause]);
    }
    assert_contains(&error_message(encode(PLAIN, &turns(&["q"]))), &["no reply"]);
}
