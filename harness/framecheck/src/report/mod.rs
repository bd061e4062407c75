//! Results as text and as JSON.

mod failures;
mod listing;
mod snapshot;
mod stacks;
mod summary;

use serde::Serialize;

pub use self::failures::{failure, failures};
pub use self::listing::{listing, not_applicable, work_stacks};
pub use self::snapshot::dart_tables;
pub use self::stacks::stacks;
pub use self::summary::{modules, summary};
use crate::Outcome;

/// The JSON document for `results`.
pub fn json(results: &[Outcome]) -> impl Serialize {
    #[derive(Serialize)]
    struct Document<'a> {
        format: u32,
        results: &'a [Outcome],
    }
    Document { format: 1, results }
}

/// `count` with its noun, as in `1 stop` and `2 stops`.
fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The architecture, dialect and unwinder of `outcome`.
fn cell(outcome: &Outcome) -> String {
    let Outcome { arch, runtime, version, unwinder, .. } = outcome;
    if version == "unknown" {
        format!("{arch} {runtime} {unwinder}")
    } else {
        format!("{arch} {runtime}@{version} {unwinder}")
    }
}

/// The width of the widest of `texts`.
fn widest<'a>(texts: impl Iterator<Item = &'a String>) -> usize {
    texts.map(|text| text.chars().count()).max().unwrap_or(0)
}
