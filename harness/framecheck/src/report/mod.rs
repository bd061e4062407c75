//! Results as text and as XML.

mod failures;
mod junit;
mod listing;
mod snapshot;
mod stacks;
mod summary;

pub use self::failures::{failure, failures, problems};
pub use self::junit::junit;
pub use self::listing::{listing, not_applicable, work_stacks};
pub use self::snapshot::dart_tables;
pub use self::stacks::stacks;
pub use self::summary::{modules, summary};
use crate::Outcome;

/// `count` with its noun, as in `1 stop` and `2 stops`.
fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The outcomes of each architecture, dialect and unwinder, in order of appearance.
fn by_cell(outcomes: &[Outcome]) -> Vec<(String, Vec<&Outcome>)> {
    let mut cells: Vec<(String, Vec<&Outcome>)> = Vec::new();
    for outcome in outcomes {
        let name = outcome.cell();
        match cells.iter_mut().find(|(other, _)| *other == name) {
            Some((_, members)) => members.push(outcome),
            None => cells.push((name, vec![outcome])),
        }
    }
    cells
}

/// The width of the widest of `texts`.
fn widest<'a>(texts: impl Iterator<Item = &'a String>) -> usize {
    texts.map(|text| text.chars().count()).max().unwrap_or(0)
}
