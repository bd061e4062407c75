//! Expectation files: the failures that are known, each with room for a reason.
//!
//! A file is TOML. It is edited in place, so its comments and its order stay.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, value};

use crate::{Aspect, Error, Failure, Outcome, Output, Verdict, files};

const FORMAT: u32 = 1;
const LARGEST: u64 = 256 << 20;
const NEW_FILE: &str = "# Failures that framecheck is to expect. Split a group to give its labels different reasons.\nformat = 1\n";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format: u32,
    #[serde(default)]
    known: Vec<Known>,
}

/// Instructions of one result that fail in one way, for one reason.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Known {
    unwinder: String,
    case: String,
    arch: framecheck_recording::Arch,
    dialect: String,
    #[serde(default)]
    aspect: Aspect,
    verdict: Verdict,
    #[serde(default)]
    reason: String,
    labels: Vec<String>,
}

/// What a result is of.
type Key = [String; 4];

fn key(outcome: &Outcome) -> Key {
    [outcome.unwinder.clone(), outcome.case.clone(), outcome.arch.name().into(), outcome.dialect()]
}

/// The failures that a file lists.
#[derive(Clone, Debug)]
pub struct Expectations {
    path: PathBuf,
    text: String,
    known: Vec<Known>,
    /// Indices into `known`.
    by_result: HashMap<Key, Vec<usize>>,
}

impl Expectations {
    /// Reads the file at `path`.
    ///
    /// # Errors
    /// Names the line of the first mistake.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(path, files::read_text(path, LARGEST)?)
    }

    /// As [`Expectations::read`], but a file that does not exist yet expects nothing.
    ///
    /// # Errors
    /// As [`Expectations::read`].
    pub fn read_or_begin(path: &Path) -> Result<Self, Error> {
        if path.exists() { Self::read(path) } else { Self::parse(path, NEW_FILE.into()) }
    }

    fn parse(path: &Path, text: String) -> Result<Self, Error> {
        let bad = |span: Option<Range<usize>>, why: &str| {
            let line = span
                .map_or(1, |span| text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1);
            Error::Input(format!("{}:{line}: {why}", path.display()))
        };
        let file: File =
            toml_edit::de::from_str(&text).map_err(|error| bad(error.span(), error.message()))?;
        if file.format != FORMAT {
            return Err(bad(
                None,
                &format!("its format is {}, and this release reads only {FORMAT}", file.format),
            ));
        }
        let mut by_result = HashMap::<_, Vec<_>>::new();
        for (index, it) in file.known.iter().enumerate() {
            let key = [it.unwinder.clone(), it.case.clone(), it.arch.name().into(), it.dialect.clone()];
            by_result.entry(key).or_default().push(index);
        }
        Ok(Self { path: path.into(), text, known: file.known, by_result })
    }

    fn groups(&self, outcome: &Outcome) -> impl Iterator<Item = (usize, &Known)> + use<'_> {
        self.by_result.get(&key(outcome)).into_iter().flatten().map(|index| (*index, &self.known[*index]))
    }

    /// The labels of each group that no longer fail as it says. A real program need not
    /// run the same code each time, so there only those that were stepped count.
    fn passes(&self, outcome: &Outcome) -> Vec<(usize, &str)> {
        let failed: HashSet<_> =
            outcome.failures.iter().map(|it| (it.aspect, it.verdict, it.label())).collect();
        let labels = self
            .groups(outcome)
            .flat_map(|(index, known)| known.labels.iter().map(move |label| (index, known, label)));
        let passes = labels.filter(|(_, known, label)| {
            !failed.contains(&(known.aspect, known.verdict, label.as_str()))
                && (!outcome.traced || outcome.stepped.contains(*label))
        });
        passes.map(|(index, _, label)| (index, label.as_str())).collect()
    }

    /// Marks the failures of `outcome` that are known, and notes the known ones that it lacks.
    pub fn apply(&self, outcome: &mut Outcome) {
        let groups = self.groups(outcome).map(|(_, known)| known);
        let reasons: HashMap<_, _> = groups
            .flat_map(|it| {
                it.labels.iter().map(move |label| ((it.aspect, it.verdict, label.as_str()), &it.reason))
            })
            .collect();
        for failure in &mut outcome.failures {
            failure.expected = reasons
                .get(&(failure.aspect, failure.verdict, failure.label()))
                .map(|reason| (*reason).clone());
        }
        let passes = self.passes(outcome).into_iter().map(|(index, label)| {
            let Known { aspect, verdict, .. } = self.known[index];
            format!("{} at {label}", aspect.qualify(verdict))
        });
        outcome.unexpected_passes = passes.collect();
    }

    /// Rewrites the file to expect just what `outcomes` have, and leaves its other results alone.
    /// A label that fails in another way now keeps its reason.
    ///
    /// # Errors
    /// Fails if the file cannot be written, or has its groups in an inline array.
    pub fn update(&self, outcomes: &[Outcome]) -> Result<Self, Error> {
        // Other trials or shards may be updating it too. The file itself is replaced, so its folder is locked.
        let lock = || {
            let folder = fs::File::open(std::path::absolute(&self.path)?.parent().unwrap_or(&self.path))?;
            folder.lock().map(|()| folder)
        };
        let _held = lock().map_err(|error| Error::file("lock the folder of", &self.path, &error))?;
        Self::read_or_begin(&self.path)?.rewrite(outcomes)
    }

    fn rewrite(&self, outcomes: &[Outcome]) -> Result<Self, Error> {
        let unusable = |why: &str| Error::Input(format!("cannot update {}: {why}", self.path.display()));
        let mut document: DocumentMut =
            self.text.parse().map_err(|error: toml_edit::TomlError| unusable(error.message()))?;
        let tables = document.entry("known").or_insert(Item::ArrayOfTables(ArrayOfTables::new()));
        let tables =
            tables.as_array_of_tables_mut().ok_or_else(|| unusable("write each group under [[known]]"))?;
        for outcome in outcomes {
            let passes = self.passes(outcome);
            for group in passes.chunk_by(|a, b| a.0 == b.0) {
                let gone: HashSet<_> = group.iter().map(|(_, label)| Some(*label)).collect();
                let labels = tables.get_mut(group[0].0).and_then(|table| table["labels"].as_array_mut());
                labels.into_iter().for_each(|labels| labels.retain(|label| !gone.contains(&label.as_str())));
            }
            tables.extend(self.new_groups(outcome, &passes));
        }
        tables.retain(|table| table["labels"].as_array().is_some_and(|labels| !labels.is_empty()));
        let newline = if self.text.contains("\r\n") { "\r\n" } else { "\n" };
        let text: String = document.to_string().lines().flat_map(|line| [line, newline]).collect();
        Output::replace(&self.path, &text)?;
        Self::parse(&self.path, text)
    }

    fn new_groups(&self, outcome: &Outcome, passes: &[(usize, &str)]) -> Vec<Table> {
        let mut marked = outcome.clone();
        self.apply(&mut marked);
        let reasons: HashMap<_, _> =
            passes.iter().map(|(index, label)| (*label, self.known[*index].reason.as_str())).collect();
        let row = |it: &'_ Failure| {
            (
                it.aspect,
                it.verdict,
                reasons.get(it.label()).copied().unwrap_or_default(),
                it.label().to_owned(),
            )
        };
        let mut rows: Vec<_> = marked.failures.iter().filter(|it| it.expected.is_none()).map(row).collect();
        // A shorter offset is a smaller one.
        rows.sort_by_cached_key(|(aspect, verdict, reason, label)| {
            (
                *aspect,
                *verdict,
                *reason,
                label.rsplit_once('+').map(|(name, _)| name.to_owned()),
                label.len(),
                label.clone(),
            )
        });
        rows.dedup();
        let groups = rows.chunk_by(|a, b| (a.0, a.1, a.2) == (b.0, b.1, b.2)).map(|group| {
            let (aspect, verdict, reason, _) = group[0];
            let mut table: Table =
                ["unwinder", "case", "arch", "dialect"].into_iter().zip(key(outcome)).collect();
            table.extend((aspect != Aspect::Frames).then(|| ("aspect", aspect.to_string())));
            table.extend([("verdict", verdict.to_string()), ("reason", reason.into())]);
            table["labels"] = value(group.iter().map(|row| &row.3).collect::<Array>());
            table
        });
        groups.collect()
    }
}
