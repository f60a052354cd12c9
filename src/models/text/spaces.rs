//! transformers' `clean_up_tokenization_spaces`: no space before punctuation, or within an English contraction.

/// In this order.
const JOINED: [[&str; 2]; 10] = [
    [" .", "."],
    [" ?", "?"],
    [" !", "!"],
    [" ,", ","],
    [" ' ", "'"],
    [" n't", "n't"],
    [" 'm", "'m"],
    [" 's", "'s"],
    [" 've", "'ve"],
    [" 're", "'re"],
];

pub(super) fn cleaned(text: &str) -> String {
    let mut text = text.to_owned();
    for [apart, joined] in JOINED {
        text = text.replace(apart, joined);
    }
    text
}

/// Takes from `pending` the start that no later text can change, and cleans it.
pub(super) fn take_settled(pending: &mut String) -> String {
    // Each pattern begins with a space and has at most four bytes, so none spans a cut without a space just before it.
    let is_safe = |&cut: &usize| {
        pending.is_char_boundary(cut) && !pending.as_bytes()[cut.saturating_sub(3)..cut].contains(&b' ')
    };
    let cut = (0..=pending.len()).rev().take(64).find(is_safe).unwrap_or(0);
    let settled = cleaned(&pending[..cut]);
    pending.replace_range(..cut, "");
    settled
}
