//! Refuses deep nesting before the KDL parser, which is recursive, meets it.

use super::{CaseError, Source};

/// How deeply blocks and comments may nest.
pub(super) const DEEPEST: usize = 1200;

/// Counts open braces and comments, outside strings and comments.
pub(super) fn check(source: &Source) -> Result<usize, CaseError> {
    let text = source.text().as_bytes();
    let (mut at, mut blocks, mut comments, mut deepest) = (0, 0_usize, 0, 0);
    while at < text.len() {
        let mut length = 1;
        match &text[at..] {
            [b'/', b'*', ..] => (comments, length) = (comments + 1, 2),
            [b'*', b'/', ..] if comments > 0 => (comments, length) = (comments - 1, 2),
            _ if comments > 0 => {}
            rest @ [b'/', b'/', ..] => {
                length = rest.iter().position(|byte| b"\r\n".contains(byte)).unwrap_or(rest.len())
            }
            rest @ [b'"' | b'#', ..] => length = string_length(rest),
            [b'{', ..] => blocks += 1,
            [b'}', ..] => blocks = blocks.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(blocks + comments);
        if deepest > DEEPEST {
            return Err(
                source.error((at, 1).into(), format!("blocks and comments may nest only {DEEPEST} deep"))
            );
        }
        at += length;
    }
    Ok(deepest)
}

/// The length of the string that `text` starts with, or of its `#`s if it is a
/// keyword.
fn string_length(text: &[u8]) -> usize {
    let hashes = text.iter().take_while(|byte| **byte == b'#').count();
    let quotes = match &text[hashes..] {
        [b'"', b'"', b'"', ..] => 3,
        [b'"', ..] => 1,
        _ => return hashes,
    };
    let closing: Vec<u8> = text[..hashes + quotes].iter().rev().copied().collect();
    let mut at = closing.len();
    while at < text.len() && !text[at..].starts_with(&closing) {
        at += if hashes == 0 && text[at] == b'\\' { 2 } else { 1 };
    }
    at + closing.len()
}
