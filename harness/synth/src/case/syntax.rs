//! Reads KDL through the `kdl` crate, within bounds.
//!
//! That parser recurses for each level of nesting, each piece of a comment and
//! each error in a document, and it backtracks over blocks that `/-` comments
//! out. So it is given no comments, nesting is limited beforehand, and the text
//! goes to it as the block of a single node.

use kdl::{KdlError, KdlNode};

use super::{CaseError, Source};

/// How deeply blocks may nest.
const DEEPEST: usize = 1200;
/// The same for blocks that are commented out with `/-`.
const DEEPEST_DISABLED: usize = 8;
/// What stands before the text. Spans from the parser include it.
pub(super) const PREFIX: &str = "case {\n";
const NEWLINES: [char; 7] = ['\n', '\r', '\u{b}', '\u{c}', '\u{85}', '\u{2028}', '\u{2029}'];

/// Text that is safe to parse.
pub(super) struct Prepared {
    text: String,
    /// How deeply it nests.
    pub depth: usize,
}

/// Turns comments into spaces, and checks the braces.
pub(super) fn prepare(source: &Source) -> Result<Prepared, CaseError> {
    let fail = |at: usize, message: &str| Err(source.error((PREFIX.len() + at, 1).into(), message));
    let mut prepared = Prepared { text: PREFIX.into(), depth: 0 };
    // For each open block: its place, and how many disabled ones it is within.
    let mut open: Vec<(usize, usize)> = Vec::new();
    // A `/-` counts against the next block, whether or not it is for that one.
    let (mut at, mut disables) = (0, false);
    while let Some(first) = source.text()[at..].chars().next() {
        let rest = &source.text()[at..];
        let (length, is_blank) = match rest.as_bytes() {
            [b'/', b'/', ..] => (rest.find(NEWLINES).unwrap_or(rest.len()), true),
            [b'/', b'*', ..] => match comment_length(rest.as_bytes()) {
                Some(length) => (length, true),
                None => return fail(at, "this comment is never closed"),
            },
            [b'"' | b'#', ..] => (string_length(rest.as_bytes()).min(rest.len()), false),
            _ => (first.len_utf8(), at == 0 && first == '\u{feff}'),
        };
        match first {
            '/' if rest.starts_with("/-") => disables = true,
            '{' => {
                let disabled =
                    open.last().map_or(0, |outer| outer.1) + usize::from(std::mem::take(&mut disables));
                open.push((at, disabled));
                if open.len() > DEEPEST || disabled > DEEPEST_DISABLED {
                    return fail(
                        at,
                        &format!(
                            "blocks may nest only {DEEPEST} deep, and those after `/-` only {DEEPEST_DISABLED}"
                        ),
                    );
                }
            }
            '}' if open.pop().is_none() => return fail(at, "this `}` closes nothing"),
            _ => {}
        }
        prepared.depth = prepared.depth.max(open.len());
        if is_blank {
            prepared.text.extend(std::iter::repeat_n(' ', length))
        } else {
            prepared.text.push_str(&rest[..length])
        }
        at += length;
    }
    prepared.text.push_str("\n}");
    open.pop().map_or(Ok(prepared), |(at, _)| {
        fail(at, "not valid KDL: this block, or a string in it, is never closed")
    })
}

impl Prepared {
    /// One node, whose children are the case's top level.
    pub fn parse(&self, source: &Source) -> Result<KdlNode, CaseError> {
        KdlNode::parse(&self.text).map_err(|KdlError { diagnostics, .. }| {
            let first = diagnostics
                .iter()
                .filter(|found| found.span.offset() >= PREFIX.len())
                .min_by_key(|found| found.span.offset() + found.span.len());
            let detail = first.and_then(|first| first.message.as_deref()).unwrap_or("unexpected text");
            let span = first.map_or((0, 0).into(), |first| first.span);
            let error = source.error(span, format!("not valid KDL: {detail}"));
            match (
                self.text.get(span.offset()..span.offset() + span.len()),
                first.and_then(|first| first.help.clone()),
            ) {
                (Some(word @ ("true" | "false")), _) => error.help(format!("write `#{word}`")),
                (_, Some(help)) => error.help(help),
                _ => error,
            }
        })
    }
}

/// The length of the block comment that `text` starts with. They nest.
fn comment_length(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 {
        match text.get(at..at + 2)? {
            b"/*" => (at, depth) = (at + 2, depth + 1),
            b"*/" => (at, depth) = (at + 2, depth - 1),
            _ => at += 1,
        }
    }
    Some(at)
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
