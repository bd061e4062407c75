//! The tables of a Dart snapshot.

use std::fmt::{self, Display};

use framecheck_dart::Snapshot;
use framecheck_native::Symbols;

use crate::printable;

/// Each table's header, and a line for each function or stub. Names come from `symbols`.
pub fn dart_tables(snapshot: &Snapshot, symbols: &Symbols) -> impl Display {
    fmt::from_fn(move |f| {
        for (index, table) in snapshot.tables().iter().enumerate() {
            let (gap, entries) = (if index > 0 { "\n" } else { "" }, table.entries());
            writeln!(
                f,
                "{gap}InstructionsTable {} of {}: {} entries",
                index + 1,
                snapshot.tables().len(),
                entries.len()
            )?;
            if let Some(header) = table.header() {
                writeln!(f, "version   {}\nfeatures  {}", header.version, header.features)?;
            }
            writeln!(f, "{:<10}  {:>7}  {:>15}  name", "start", "bytes", "first safepoint")?;
            for entry in entries {
                let (start, length) = (entry.code.start.0, entry.code.end.0 - entry.code.start.0);
                let safepoint =
                    entry.first_safepoint.map_or("-".into(), |it| format!("+{:#x}", it.0 - start));
                let name = symbols.at(entry.code.start).map_or("-".into(), |symbol| printable(&symbol.name));
                writeln!(f, "{start:#010x}  {length:>7}  {safepoint:>15}  {name}")?;
            }
        }
        Ok(())
    })
}
