//! The JSON document of a run, and merging those of its shards.

use std::collections::HashSet;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Outcome, files};

const FORMAT: u32 = 1;
/// The whole suite, with every stop of six unwinders wrong, takes about a tenth of this.
const LARGEST: u64 = 2 << 30;

/// One of several equal parts of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// From 1.
    pub index: usize,
    /// How many there are.
    pub count: usize,
    /// A hash of all that the run holds, which its other shards have too.
    pub run: u32,
}

impl Shard {
    /// The same part of the run that has all of `members`.
    #[must_use]
    pub fn of_run(self, members: impl Iterator<Item = String>) -> Self {
        let mut hasher = DefaultHasher::new();
        members.for_each(|member| member.hash(&mut hasher));
        Self { run: hasher.finish() as u32, ..self }
    }
    /// Its part of `all`. Neighbours take about as long, so they are dealt out in turn.
    pub fn of<T>(self, all: Vec<T>) -> Vec<T> {
        all.into_iter().skip(self.index.saturating_sub(1)).step_by(self.count.max(1)).collect()
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        let shard = numbers.map(|(index, count)| Self { index, count, run: 0 });
        shard.filter(|it| (1..=it.count).contains(&it.index)).ok_or("expected I/N, with I from 1 to N")
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// What a command has found, as `--json` writes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Results {
    format: u32,
    /// The part of the run that these are, unless they are all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    /// One for each case, architecture, dialect and unwinder.
    pub results: Vec<Outcome>,
}

impl Results {
    /// In the current format.
    pub fn new(results: Vec<Outcome>, shard: Option<Shard>) -> Self {
        Self { format: FORMAT, shard, results }
    }

    /// Reads a file that `--json` has written.
    ///
    /// # Errors
    /// Names the place at which it is anything else.
    pub fn read(path: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Opening {
            format: u32,
        }
        let text = files::read_text(path, LARGEST)?;
        let bad =
            |why: &dyn fmt::Display| Error::Input(format!("{} holds no results: {why}", path.display()));
        match serde_json::from_str(&text).map_err(|error| bad(&error))? {
            Opening { format: FORMAT } => serde_json::from_str(&text).map_err(|error| bad(&error)),
            Opening { format } => {
                Err(bad(&format_args!("its format is {format}, and this release reads only {FORMAT}")))
            }
        }
    }

    /// The results in all of `paths`, in the order of their cells and cases.
    ///
    /// # Errors
    /// Fails if a result is there twice, or if a shard is missing, whose failures would go unseen.
    pub fn merge(paths: &[PathBuf]) -> Result<Self, Error> {
        let (mut all, mut seen, mut shards) = (Vec::new(), HashSet::new(), Vec::new());
        for path in paths {
            let Self { shard, results, .. } = Self::read(path)?;
            if let Some(again) = results.iter().find(|outcome| !seen.insert(outcome.title())) {
                return Err(Error::Input(format!(
                    "{} repeats the result for {}",
                    path.display(),
                    again.title()
                )));
            }
            shards.extend(shard);
            all.extend(results);
        }
        // Several runs may be merged at once, such as one for each architecture.
        let copies = |shard: Shard| shards.iter().filter(|other| **other == shard).count();
        for &shard in &shards {
            let mut siblings = (1..=shard.count).map(|index| Shard { index, ..shard });
            if let Some(missing) = siblings.find(|sibling| copies(*sibling) < copies(shard)) {
                return Err(Error::Input(format!(
                    "the results of shard {missing} are missing, or are those of another run"
                )));
            }
        }
        all.sort_by_cached_key(|it| (it.arch.name(), it.dialect(), it.case.clone()));
        Ok(Self::new(all, None))
    }
}
