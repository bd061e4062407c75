//! A case's instructions and stacks, as `show` and the snapshots have them.
//! Neither varies between runs.

use std::fmt::{self, Display};

use super::widest;
use crate::Line;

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
