//! Failures, grouped by instruction, on one screen.

use std::fmt::{self, Display};

use super::{cell, counted, widest};
use crate::judge::Comparison;
use crate::{Failure, Outcome, printable};

/// Failures that get a line each, after the one that is shown in full.
const LISTED: usize = 5;

/// Gives the command that shows a failure again.
pub type Again<'a> = &'a dyn Fn(&Outcome, &Failure) -> String;

fn verdict(failure: &Failure) -> String {
    match failure.aspect {
        "frames" => failure.verdict.to_string(),
        aspect => format!("{} ({aspect})", failure.verdict),
    }
}

/// One failure in full: its instruction, both stacks, and how to see it again.
pub fn failure<'a>(outcome: &'a Outcome, failure: &'a Failure, again: Again<'a>) -> impl Display {
    fmt::from_fn(move |f| {
        let (case, stops) = (printable(&outcome.case), counted(failure.stops, "stop"));
        writeln!(f, "{case} [{}]: {} at {}, {stops}", cell(outcome), verdict(failure), failure.at)?;
        let width = widest(failure.context.iter().map(|(place, _)| place));
        for (place, text) in &failure.context {
            writeln!(f, "  {} {place:width$}  {text}", if *place == failure.at { '>' } else { ' ' })?;
        }
        side_by_side(f, &failure.comparison)?;
        writeln!(f, "  again: {}", again(outcome, failure))
    })
}

fn side_by_side(f: &mut fmt::Formatter<'_>, comparison: &Comparison) -> fmt::Result {
    let Comparison { skipped, expected, actual, differs_at } = comparison;
    let width = widest(expected.iter()).max(12);
    writeln!(f, "        {:width$}   actual", "expected")?;
    for row in 0..expected.len().max(actual.len()) {
        let [left, right] = [expected, actual].map(|side| side.get(row).map_or("", String::as_str));
        let line = format!(
            "  {} {:>3} {left:width$}   {right}",
            if row == *differs_at { '!' } else { ' ' },
            skipped + row
        );
        writeln!(f, "{}", line.trim_end())?;
    }
    Ok(())
}

/// The worst failure in full and a few more in brief, or `all` of them in full.
pub fn failures<'a>(outcomes: &'a [Outcome], all: bool, again: Again<'a>) -> impl Display {
    let mut found: Vec<_> =
        outcomes.iter().flat_map(|outcome| outcome.failures.iter().map(move |it| (outcome, it))).collect();
    found.sort_by_key(|(_, failure)| std::cmp::Reverse(failure.verdict));
    fmt::from_fn(move |f| {
        let (full, brief) = found.split_at(if all { found.len() } else { found.len().min(1) });
        for (outcome, it) in full {
            writeln!(f, "{}", failure(outcome, it, again))?;
        }
        for (outcome, it) in brief.iter().take(LISTED) {
            let (case, stops) = (printable(&outcome.case), counted(it.stops, "stop"));
            writeln!(
                f,
                "{case} [{}]: {} at {} ({}), {stops}",
                cell(outcome),
                verdict(it),
                it.at,
                it.instruction
            )?;
        }
        if brief.len() > LISTED {
            writeln!(f, "... and {} more; --all-failures shows each in full", brief.len() - LISTED)?;
        }
        if brief.is_empty() { Ok(()) } else { writeln!(f) }
    })
}
