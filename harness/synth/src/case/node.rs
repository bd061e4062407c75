//! Typed access to one KDL node. Whatever is left unread is an error.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use kdl::{KdlEntry, KdlNode};
use miette::SourceSpan;

use super::{CaseError, Source};

pub(super) struct Node<'a> {
    source: &'a Source,
    node: &'a KdlNode,
    arguments: VecDeque<&'a KdlEntry>,
    properties: Vec<&'static str>,
    block_read: bool,
}

impl<'a> Node<'a> {
    pub fn new(source: &'a Source, node: &'a KdlNode) -> Self {
        let arguments = node.entries().iter().filter(|entry| entry.name().is_none()).collect();
        Self { source, node, arguments, properties: Vec::new(), block_read: false }
    }

    pub fn keyword(&self) -> &'a str {
        self.node.name().value()
    }

    /// The keyword's place.
    pub fn span(&self) -> SourceSpan {
        self.node.name().span()
    }

    pub fn error(&self, message: impl Into<String>) -> CaseError {
        self.source.error(self.span(), message)
    }

    /// The next argument, if any is left.
    pub fn next_argument(&mut self) -> Option<&'a KdlEntry> {
        self.arguments.pop_front()
    }

    /// The next argument, which is `what`.
    pub fn argument(&mut self, what: &str) -> Result<&'a KdlEntry, CaseError> {
        self.next_argument().ok_or_else(|| self.error(format!("`{}` needs {what}", self.keyword())))
    }

    pub fn property(&mut self, key: &'static str) -> Option<&'a KdlEntry> {
        self.properties.push(key);
        self.node.entry(key)
    }

    pub fn name(&self, entry: &'a KdlEntry) -> Result<&'a str, CaseError> {
        match entry.value().as_string() {
            Some(name) if !name.is_empty() && !name.contains(char::is_control) => Ok(name),
            _ => Err(self.source.error(entry.span(), "expected a name")),
        }
    }

    pub fn number(&self, entry: &KdlEntry, range: RangeInclusive<u32>) -> Result<u32, CaseError> {
        let number = entry.value().as_integer().and_then(|number| number.try_into().ok());
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            let what = entry.name().map_or(self.keyword(), |name| name.value());
            self.source.error(
                entry.span(),
                format!("`{what}` takes a whole number from {} to {}", range.start(), range.end()),
            )
        })
    }

    pub fn number_argument(&mut self, range: RangeInclusive<u32>) -> Result<u32, CaseError> {
        let entry = self.argument("a number")?;
        self.number(entry, range)
    }

    pub fn number_property(
        &mut self,
        key: &'static str,
        range: RangeInclusive<u32>,
    ) -> Result<Option<u32>, CaseError> {
        self.property(key).map(|entry| self.number(entry, range)).transpose()
    }

    /// A property whose value is one of `choices`.
    pub fn choice<T: Copy>(
        &mut self,
        key: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, CaseError> {
        let Some(entry) = self.property(key) else { return Ok(None) };
        let word = entry.value().as_string().unwrap_or_default();
        let chosen = choices.iter().find(|(name, _)| *name == word).map(|(_, value)| Some(*value));
        chosen.ok_or_else(|| {
            let error = self.source.error(entry.span(), format!("`{key}` cannot have this value"));
            error.suggest(word, choices.iter().map(|(name, _)| *name))
        })
    }

    pub fn boolean(&self, entry: &KdlEntry) -> Result<bool, CaseError> {
        entry.value().as_bool().ok_or_else(|| self.source.error(entry.span(), "expected `#true` or `#false`"))
    }

    pub fn flag(&mut self, key: &'static str, default: bool) -> Result<bool, CaseError> {
        self.property(key).map_or(Ok(default), |entry| self.boolean(entry))
    }

    pub fn block(&mut self) -> &'a [KdlNode] {
        self.block_read = true;
        self.node.children().map_or(&[], |children| children.nodes())
    }

    /// Fails if the node has anything that was not asked for.
    pub fn finish(&self) -> Result<(), CaseError> {
        let keyword = self.keyword();
        if let Some(extra) = self.arguments.front() {
            let error = self.source.error(extra.span(), format!("`{keyword}` takes no further argument"));
            return Err(error.help("put each statement on its own line, or `;` between them"));
        }
        let mut seen = Vec::new();
        for (entry, key) in
            self.node.entries().iter().filter_map(|entry| Some((entry, entry.name()?.value())))
        {
            if !self.properties.contains(&key) {
                let error = self.source.error(entry.span(), format!("`{keyword}` has no property `{key}`"));
                return Err(error.suggest(key, self.properties.iter().copied()));
            }
            if seen.contains(&key) {
                return Err(self.source.error(entry.span(), format!("`{key}` is given twice")));
            }
            seen.push(key);
        }
        if self.node.children().is_some() && !self.block_read {
            return Err(self.error(format!("`{keyword}` takes no block")));
        }
        if self.node.ty().is_some() || self.node.entries().iter().any(|entry| entry.ty().is_some()) {
            return Err(self.error("cases use no type annotations"));
        }
        Ok(())
    }
}
