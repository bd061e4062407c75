//! ELF files: symbols, `.eh_frame`, `.ARM.exidx`, and signal frames.

#![no_main]

use std::hint::black_box;
use std::sync::LazyLock;

use framecheck_core::{Address, Pc, Region, Runtime};
use framecheck_fuzz::Subject;
use framecheck_native::Module;

const CASES: &[&str] = &[
    "frames/mixed",
    "frames/realigned",
    "frames/saved-registers",
    "frames/dynamic",
    "frames/probes-loop",
    "control/cold",
    "calls/tail-indirect",
    "arm/signed",
    "stripped/exits",
    "stripped/variable",
    "signals/nested",
    "switching/above",
];

static SUBJECT: LazyLock<Subject> = LazyLock::new(|| Subject::new("llvm", CASES));

/// Reads the tables all over the file, wherever it says that its code is.
fn sweep(file: &[u8]) {
    let Ok(module) = Module::parse(file, 0) else { return };
    let (extent, memory) = (module.extent(), Region { start: module.extent().start, bytes: file });
    for address in (extent.start.0..extent.end.0).step_by(12).take(128).map(Address) {
        let pc = Pc::returned(address);
        black_box((module.symbols().at(address), module.code_at(&memory, pc).ok()));
        black_box(module.landmark(&memory, pc).ok());
    }
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&SUBJECT); }, |input: &[u8]| {
    SUBJECT.fuzz(input, sweep, |_, _| {});
});
