//! Text from a file or a user, made fit to print.

use std::fmt::{self, Write};

/// Prints text with its control characters spelt out, as in `\n` and `\u{1b}`, so that it cannot steer a terminal,
/// pass for another line, or break XML.
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for letter in self.0.chars() {
            // Line separators, changes of direction, and the two code points that XML forbids.
            let is_special =
                matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
            if letter.is_control() || is_special {
                write!(f, "{}", letter.escape_default())?;
            } else {
                f.write_char(letter)?;
            }
        }
        Ok(())
    }
}

/// Escaped, and with no more than `most` of its bytes. The middle goes, since a cause often comes last.
fn shortened(text: &str, most: usize) -> String {
    if text.len() <= most {
        return Escaped(text).to_string();
    }
    let head = &text[..text.floor_char_boundary(most / 2)];
    let tail = &text[text.ceil_char_boundary(text.len() - most / 2)..];
    let left_out = text.len() - head.len() - tail.len();
    format!("{}[{left_out} bytes left out]{}", Escaped(head), Escaped(tail))
}

/// A name within a message.
pub fn short_name(name: &str) -> String {
    shortened(name, 200)
}

/// One line of a message.
pub(super) fn line(text: &str) -> String {
    shortened(text, 1200)
}

/// A message that has lines of its own, such as a compiler's log.
pub(super) fn lines(text: &str) -> String {
    const MOST: usize = 40;
    let mut shown: Vec<String> = text.lines().take(MOST).map(line).collect();
    let left_out = text.lines().count() - shown.len();
    if left_out > 0 {
        shown.push(format!("[{left_out} lines left out]"));
    }
    shown.join("\n")
}
