//! Totals.

use std::fmt::{self, Display};

use super::{by_cell, counted, widest};
use crate::unwinder::About;
use crate::{Outcome, printable};

/// Adds up named counts and lists them. Only `exact` is listed when it is zero.
fn totals<const N: usize>(each: impl Iterator<Item = [(&'static str, u64); N]>) -> String {
    let sum = each.reduce(|a, b| std::array::from_fn(|index| (a[index].0, a[index].1 + b[index].1)));
    let listed = sum.into_iter().flatten().filter(|(name, count)| *count > 0 || *name == "exact");
    listed.map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
}

/// A few lines for each architecture, dialect and unwinder.
pub fn summary(outcomes: &[Outcome]) -> impl Display {
    let cells = by_cell(outcomes);
    fmt::from_fn(move |f| cells.iter().try_for_each(|(name, members)| write_cell(f, name, members)))
}

fn write_cell(f: &mut fmt::Formatter<'_>, name: &str, outcomes: &[&Outcome]) -> fmt::Result {
    let sum = |count: fn(&Outcome) -> u64| outcomes.iter().map(|outcome| count(outcome)).sum::<u64>();
    let (passed, stops) =
        (sum(|it| u64::from(it.passed() && it.judged_any())), counted(sum(|it| it.stops), "stop"));
    match outcomes.len() {
        1 if outcomes[0].passed() && passed == 0 => writeln!(f, "{name}: not judged, {stops}")?,
        1 => writeln!(f, "{name}: {}, {stops}", if passed == 1 { "passed" } else { "failed" })?,
        cases => writeln!(f, "{name}: {passed} of {cases} cases passed, {stops}")?,
    }
    if let Some(About { version, given }) = &outcomes[0].about {
        writeln!(f, "  version  {}\n  given    {}", printable(version), printable(given))?;
    }
    let frames = totals(outcomes.iter().map(|it| it.frames.named()));
    writeln!(
        f,
        "  frames   {frames}  (distinct instructions: {})",
        totals(outcomes.iter().map(|it| it.instructions.named()))
    )?;
    if sum(|it| it.inlined.exact + it.inlined.wrong) > 0 {
        writeln!(f, "  inlined  {}", totals(outcomes.iter().map(|it| it.inlined.named())))?;
        writeln!(f, "  values   {}", totals(outcomes.iter().map(|it| it.values.named())))?;
    }
    let notes = [
        (
            sum(|it| it.failures.iter().filter(|it| it.expected.is_some()).map(|it| it.stops).sum()),
            "failed as expected",
        ),
        (
            sum(|it| it.frames.unknown.saturating_sub(it.unsaved)),
            "unknown: execution showed nothing to compare with",
        ),
        (sum(|it| it.unsaved), "unknown: the unwinder read memory that the recording lacks"),
        (sum(|it| it.partial), "judged in part: the oldest frames never returned"),
        (sum(|it| it.handover), "in handovers, where two stacks are right"),
    ];
    notes
        .iter()
        .filter(|(stops, _)| *stops > 0)
        .try_for_each(|(stops, note)| writeln!(f, "  {} {note}", counted(*stops, "stop")))
}

/// A line for each file that had stops.
pub fn modules(outcome: &Outcome) -> impl Display {
    fmt::from_fn(move |f| {
        let width = widest(outcome.modules.iter().map(|counts| &counts.module));
        (outcome.modules.iter()).try_for_each(|counts| {
            writeln!(
                f,
                "  in {:width$}  {}",
                printable(&counts.module),
                totals([counts.frames.named()].into_iter())
            )
        })
    })
}
