//! Dart's snapshots with their DWARF, and the tables that a VM of 2018 builds in memory.

#![no_main]

use std::hint::black_box;
use std::sync::LazyLock;

use framecheck::report;
use framecheck_dart::{Snapshot, appended_snapshot};
use framecheck_fuzz::Subject;
use framecheck_native::Symbols;

const CASES: &[&str] =
    &["inlining/nested", "native/round-trip", "exceptions/compiled", "suspension/resume", "stubs/dispatch"];

static SUBJECT: LazyLock<Subject> = LazyLock::new(|| Subject::new("dart", CASES));

/// As `framecheck inspect` does.
fn inspect(input: &[u8]) -> Option<String> {
    let file = appended_snapshot(input).unwrap_or(input);
    let snapshot = Snapshot::parse(file, 0).ok()??;
    Some(report::dart_tables(&snapshot, &Symbols::read(&object::File::parse(file).ok()?, 0)).to_string())
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&SUBJECT); }, |input: &[u8]| {
    SUBJECT.fuzz(input, |file| drop(black_box(inspect(file))), |_, _| {});
});
