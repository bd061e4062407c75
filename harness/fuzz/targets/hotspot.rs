//! HotSpot's tables, code cache, scopes and names.

#![no_main]

use std::hint::black_box;
use std::sync::LazyLock;

use framecheck::unwinder::{Answer, Core, Target};
use framecheck_core::Address;
use framecheck_fuzz::{Subject, View};

const CASES: &[&str] = &[
    "inlining/nested",
    "tiers/adapters",
    "native/interpreted",
    "exceptions/mixed",
    "replacement/lazy",
    "replacement/osr",
    "stubs/method-handle",
];

static SUBJECT: LazyLock<Subject> = LazyLock::new(|| Subject::new("hotspot", CASES));

/// Reads what a profiler would name the newest frames by.
fn name(view: &View<'_>, answer: &Answer) {
    let Ok(Some(jvm)) = Core::hotspot(&view.stop()) else { return };
    let (memory, mut texts) = (Target(view), Vec::new());
    for pc in answer.frames.iter().take(16).map(|frame| Address(frame.pc)) {
        if let Ok(Some(blob)) = jvm.blob_at(&memory, pc) {
            black_box(jvm.nmethod(&memory, &blob).ok());
            texts.push(blob.name);
        }
        texts.extend(jvm.codelet_at(&memory, pc).map(|codelet| codelet.description));
    }
    for (_, scope) in answer.logical.iter().flat_map(|logical| &logical.scopes).take(16) {
        if let Ok(method) = jvm.method(&memory, scope.function) {
            texts.extend([method.class, method.name, method.signature].into_iter().chain(method.file));
        }
    }
    for text in texts {
        black_box(text.read(&memory, &mut [0; 64]).ok());
    }
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&SUBJECT); }, |input: &[u8]| {
    SUBJECT.fuzz(input, |_| {}, name);
});
