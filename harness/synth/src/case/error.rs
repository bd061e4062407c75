//! Mistakes in a case, with their place in its source.

use std::sync::Arc;

use miette::{Diagnostic, NamedSource, SourceSpan};

use super::syntax::PREFIX;

/// A mistake in a case. It prints as `file:line: message`; miette also shows
/// the source.
#[derive(Clone, Debug, Diagnostic, thiserror::Error)]
#[error("{}:{line}: {message}", .text.name())]
pub struct CaseError {
    /// The line of the mistake, from 1.
    pub line: u32,
    /// What is wrong.
    pub message: String,
    #[source_code]
    text: Arc<NamedSource<String>>,
    #[label]
    span: Option<SourceSpan>,
    #[help]
    help: Option<String>,
}

impl CaseError {
    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Suggests the nearest of `known`, or lists them if they are few.
    pub(crate) fn suggest<'a>(self, given: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<_> = known.into_iter().collect();
        let distances = known.iter().map(|word| (strsim::damerau_levenshtein(given, word), word));
        match distances.filter(|_| given.len() < 100).min() {
            Some((distance, word)) if distance <= 2 => self.help(format!("did you mean `{word}`?")),
            _ if (1..=16).contains(&known.len()) => {
                self.help(format!("expected one of: {}", known.join(", ")))
            }
            _ => self,
        }
    }
}

/// A case's text.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    text: Arc<NamedSource<String>>,
    line_starts: Arc<[usize]>,
}

impl Source {
    pub fn new(file: &str, text: &str) -> Self {
        let breaks = text.match_indices(['\n', '\r']).filter(|(at, _)| !text[*at..].starts_with("\r\n"));
        let line_starts = std::iter::once(0).chain(breaks.map(|(at, _)| at + 1)).collect();
        Self { text: Arc::new(NamedSource::new(file, text.to_owned())), line_starts }
    }

    pub fn text(&self) -> &str {
        self.text.inner()
    }

    /// The parser's span as a part of the text.
    fn own(&self, span: SourceSpan) -> SourceSpan {
        let place = |offset: usize| self.text().floor_char_boundary(offset.saturating_sub(PREFIX.len()));
        (place(span.offset())..place(span.offset() + span.len())).into()
    }

    pub fn line(&self, span: SourceSpan) -> u32 {
        self.line_starts.partition_point(|start| *start <= self.own(span).offset()) as u32
    }

    pub fn error(&self, span: SourceSpan, message: impl Into<String>) -> CaseError {
        let (line, span) = (self.line(span), self.own(span));
        // The excerpt goes to a terminal, so it must be short and hold no
        // control character.
        let start = self.line_starts[(line as usize).saturating_sub(2)];
        let end = self.line_starts.partition_point(|start| *start <= span.offset() + span.len());
        let excerpt =
            &self.text()[start..self.line_starts.get(end + 1).copied().unwrap_or(self.text().len())];
        let showable =
            excerpt.len() < 2000 && !excerpt.contains(|c: char| c.is_control() && !c.is_ascii_whitespace());
        let message: String = message.into();
        let message =
            message.chars().map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect();
        CaseError { line, message, text: self.text.clone(), span: showable.then_some(span), help: None }
    }
}
