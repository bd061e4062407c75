//! A case's instructions and stacks, as `show` and the snapshots have them.
//! Neither varies between runs.

use std::fmt::{self, Display};

use super::{counted, widest};
use crate::{Job, Line, printable};

/// A long list of stacks is cut in the middle, to this many.
const MOST_STACKS: usize = 120;

/// Each instruction beside its verdict, its rule and its inlined frames.
pub fn listing(lines: &[Line]) -> impl Display {
    fmt::from_fn(move |f| {
        for function in lines.chunk_by(|a, b| a.function == b.function) {
            writeln!(f, "{}:", function[0].function)?;
            let width = widest(function.iter().filter(|line| line.verdict.is_some()).map(|line| &line.text));
            for Line { offset, text, rule, scopes, verdict, .. } in function {
                let verdict = verdict.map(|verdict| verdict.to_string()).unwrap_or_default();
                let scopes = if scopes.is_empty() { String::new() } else { format!("  ; {scopes}") };
                writeln!(
                    f,
                    "{}",
                    format!("  {offset:<+#6x} {text:width$}  {verdict:9} {rule}{scopes}").trim_end()
                )?;
            }
        }
        Ok(())
    })
}

/// The cases among `jobs` that their dialects cannot express, with the reasons.
/// Dialects with the same list share it.
pub fn not_applicable(jobs: &[Job<'_>]) -> impl Display + use<> {
    let mut groups: Vec<(Vec<String>, Vec<_>)> = Vec::new();
    for cell in jobs.chunk_by(|a, b| a.arch == b.arch && std::ptr::eq(a.dialect, b.dialect)) {
        let dialect = cell[0].dialect.to_string();
        if groups.iter().any(|(dialects, _)| dialects.contains(&dialect)) {
            continue;
        }
        let cases: Vec<_> =
            cell.iter().filter_map(|job| Some((printable(job.name), job.obstacle()?))).collect();
        match groups.iter_mut().find(|(_, others)| *others == cases) {
            Some((dialects, _)) => dialects.push(dialect),
            None => groups.push((vec![dialect], cases)),
        }
    }
    fmt::from_fn(move |f| {
        for (dialects, cases) in groups.iter().filter(|(_, cases)| !cases.is_empty()) {
            writeln!(
                f,
                "not applicable to {}: {}",
                dialects.join(", "),
                counted(cases.len() as u64, "case")
            )?;
            let width = widest(cases.iter().map(|(name, _)| name));
            cases.iter().try_for_each(|(name, reason)| writeln!(f, "  {name:width$}  {reason}"))?;
        }
        Ok(())
    })
}

/// The stacks at `work` statements. Bars part the machine frames.
pub fn work_stacks(stacks: &[(String, u64)]) -> impl Display {
    fmt::from_fn(move |f| {
        let cut = MOST_STACKS / 2..stacks.len().saturating_sub(MOST_STACKS / 2);
        for (index, (stack, count)) in stacks.iter().enumerate() {
            if !cut.contains(&index) {
                writeln!(f, "{count:>4}x {stack}")?;
            } else if index == cut.start {
                writeln!(f, "      ... {} more", cut.len())?;
            }
        }
        Ok(())
    })
}
