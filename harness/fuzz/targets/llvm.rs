//! LLVM's stack maps: in a file that is walked or inspected, and as a bare section.

#![no_main]

use std::hint::black_box;
use std::sync::LazyLock;

use framecheck_fuzz::{Subject, sow};
use framecheck_llvm::{Kinds, Printout, load, parse};
use object::{Object, ObjectSection};

const CASES: &[&str] = &[
    "safepoints/locations",
    "safepoints/patchpoint",
    "safepoints/spills",
    "safepoints/stackmap",
    "safepoints/saved-by-callee",
    "inlining/nested",
    "calls/stack-arguments-dynamic",
];

static SUBJECT: LazyLock<Subject> = LazyLock::new(|| Subject::new("llvm", CASES));

fn section(file: &[u8]) -> Option<Vec<u8>> {
    Some(object::File::parse(file).ok()?.section_by_name(".llvm_stackmaps")?.data().ok()?.into())
}

/// As `framecheck inspect` does.
fn inspect(file: &[u8]) {
    black_box(load(file).map(|loaded| Printout::of_file(&loaded, &Kinds::default()).to_string()).ok());
}

libfuzzer_sys::fuzz_target!(init: sow("section", SUBJECT.files().filter_map(section)), |input: &[u8]| {
    match parse(input) {
        Ok(maps) => _ = black_box(Printout::of_section(&maps, &Kinds::default()).to_string()),
        Err(_) => SUBJECT.fuzz(input, inspect, |_, _| {}),
    }
});
