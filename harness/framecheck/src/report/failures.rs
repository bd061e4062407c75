//! Failures, grouped by instruction, on one screen.

use std::fmt::{self, Display};

use super::{counted, widest};
use crate::judge::Comparison;
use crate::{Failure, Outcome, printable};

/// Failures that get a line each, after the one that is shown in full.
const LISTED: usize = 5;

/// Gives the command that shows a failure again.
pub type Again<'a> = &'a dyn Fn(&Outcome, &Failure) -> String;

/// One failure in a line.
fn brief(failure: &Failure) -> String {
    let Failure { at, instruction, aspect, verdict, stops, .. } = failure;
    printable(&format!("{} at {at} ({instruction}), {}", aspect.qualify(*verdict), counted(*stops, "stop")))
}

/// A line for each thing that keeps `outcome` from passing.
pub fn problems(outcome: &Outcome) -> impl Display {
    fmt::from_fn(move |f| {
        outcome.new_failures().try_for_each(|failure| writeln!(f, "{}", brief(failure)))?;
        outcome.unexpected_passes.iter().try_for_each(|pass| writeln!(f, "no longer {}", printable(pass)))?;
        outcome
            .unmet_expects
            .iter()
            .try_for_each(|line| writeln!(f, "the `expect` on line {line} does not hold"))
    })
}

/// One failure in full: its instruction, both stacks, and how to see it again.
pub fn failure<'a>(outcome: &'a Outcome, failure: &'a Failure, again: Again<'a>) -> impl Display {
    fmt::from_fn(move |f| {
        let (verdict, stops) = (failure.aspect.qualify(failure.verdict), counted(failure.stops, "stop"));
        writeln!(f, "{}: {verdict} at {}, {stops}", outcome.title(), failure.at)?;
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

/// The worst new failure in full and a few more in brief, or `all` of them in full. Then the
/// expected failures that did not happen.
pub fn failures<'a>(outcomes: &'a [Outcome], all: bool, again: Again<'a>) -> impl Display {
    let mut found: Vec<_> =
        outcomes.iter().flat_map(|outcome| outcome.new_failures().map(move |it| (outcome, it))).collect();
    found.sort_by_key(|(_, failure)| std::cmp::Reverse(failure.verdict));
    fmt::from_fn(move |f| {
        // A saved result has no stacks to show.
        let in_full =
            found.iter().take(if all { usize::MAX } else { 1 }).take_while(|(_, it)| !it.context.is_empty());
        let (full, rest) = found.split_at(in_full.count());
        full.iter().try_for_each(|(outcome, it)| writeln!(f, "{}", failure(outcome, it, again)))?;
        list(f, all, rest.iter().map(|(outcome, it)| format!("{}: {}", outcome.title(), brief(it))))?;
        let passes =
            outcomes.iter().flat_map(|outcome| outcome.unexpected_passes.iter().map(move |it| (outcome, it)));
        list(
            f,
            all,
            passes.map(|(outcome, pass)| {
                format!("{}: no longer {}; --update drops it", outcome.title(), printable(pass))
            }),
        )
    })
}

fn list(f: &mut fmt::Formatter<'_>, all: bool, mut lines: impl Iterator<Item = String>) -> fmt::Result {
    let shown: Vec<_> = lines.by_ref().take(if all { usize::MAX } else { LISTED }).collect();
    shown.iter().try_for_each(|line| writeln!(f, "{line}"))?;
    match lines.count() {
        0 if shown.is_empty() => Ok(()),
        0 => writeln!(f),
        more => writeln!(f, "... and {more} more; --all-failures shows each in full\n"),
    }
}
