//! PyPy's codemap and shadow stacks, and vmprof's profiles.

#![no_main]

#[path = "../../framecheck/src/unwinder/profilers/vmprof_file.rs"]
mod vmprof_file;

use std::hint::black_box;
use std::sync::LazyLock;

use framecheck::unwinder::{Answer, Target};
use framecheck_core::{Address, Pc};
use framecheck_fuzz::{Subject, View, sow};
use framecheck_pypy::{Bridges, MachineFrame, Profile, PyPy, Sample};

const CASES: &[&str] = &[
    "inlining/nested",
    "traces/bridge",
    "traces/bridge-out-of-step",
    "traces/call-assembler",
    "traces/callback",
    "traces/arguments",
    "traces/generator",
    "code/insertion",
];

static SUBJECT: LazyLock<Subject> = LazyLock::new(|| Subject::new("pypy", CASES));

/// A profile with a record of each kind.
fn profile() -> Vec<u8> {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let text = |text: &str| [words(&[text.len() as u64]), text.into()].concat();
    let records = [
        (5, b"\0\x06\0\x04pypy".into()),
        (6, words(&[0; 3])),
        (7, [text("os"), text("linux")].concat()),
        (1, words(&[1, 4, 3, 8, 1, 12, 0])),
        (2, [words(&[8]), text("py:f:1:a.py")].concat()),
        (3, words(&[0; 3])),
    ];
    let records = records.into_iter().flat_map(|(marker, body)| [vec![marker], body].concat());
    words(&[0, 3, 0, 1000, 0]).into_iter().chain(records).collect()
}

/// Asks for the same stack in vmprof's form, in a buffer that may be too small.
fn in_vmprofs_form(view: &View<'_>, answer: &Answer) {
    let Ok(Some(mut pypy)) = PyPy::attach(&view.process.modules[0].file, 0) else { return };
    let frames = Vec::from_iter(answer.frames.iter().enumerate().map(|(index, frame)| MachineFrame {
        pc: if index == 0 { Pc::interrupted(Address(frame.pc)) } else { Pc::returned(Address(frame.pc)) },
        sp: Address(frame.sp),
    }));
    let memory = &Target(view);
    pypy.find_codemap(memory);
    pypy.find_threads(memory);
    if let Some(Ok(Some(block))) = frames.first().map(|frame| pypy.block_at(memory, frame.pc.address)) {
        black_box(block.first_id(memory).ok());
    }
    if let Some(thread) = pypy.thread_of(memory, &frames) {
        let sample = Sample { memory, thread, frames: &frames };
        black_box(pypy.vmprof_stack(sample, &mut Bridges::new(), &mut [0; 13]).ok());
    }
}

libfuzzer_sys::fuzz_target!(
    init: {
        LazyLock::force(&SUBJECT);
        sow("profile", [profile()]);
    },
    |input: &[u8]| {
        if Profile::is_opening(input) {
            let mut records = vmprof_file::Records::default();
            black_box((Profile::parse(input).ok(), input.chunks(50).all(|part| records.read(part).is_ok())));
        } else {
            SUBJECT.fuzz(input, |_| {}, in_vmprofs_form);
        }
    }
);
