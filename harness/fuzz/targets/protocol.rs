//! The plug-in protocol, in both directions. The answers that decode also go to the judge.

#![no_main]

use std::collections::VecDeque;
use std::hint::black_box;
use std::sync::LazyLock;

use framecheck::unwinder::{Answer, Called, Core, End, Logical, Scope, Stop, Unwinder};
use framecheck_fuzz::{record_on_host, replay, sow};
use framecheck_recording::file::{Archive, StopReader};
use framecheck_recording::protocol::{self, Features, Pages, Parsed, Reply, Request, receive};
use framecheck_recording::{Arch, Memory, Module, Registers};
use framecheck_synth::Case;
use tempfile::NamedTempFile;

static RECORDING: LazyLock<NamedTempFile> = LazyLock::new(|| {
    record_on_host("llvm", &Case::parse("seed", "fn main { inline a { call f } }\nfn f { work 1 }").unwrap())
});

/// Gives each stop the next of these answers.
struct Scripted(VecDeque<Answer>);

impl Unwinder for Scripted {
    fn name(&self) -> &str {
        "scripted"
    }

    fn unwind(&mut self, _stop: &Stop<'_>) -> Answer {
        self.0.pop_front().unwrap_or(Answer { end: End::Unclaimed(String::new()), ..Answer::default() })
    }
}

fn as_framecheck(mut input: &[u8]) {
    let mut answers = VecDeque::new();
    while let Ok(Some(reply)) = Reply::decode(&mut input) {
        let Reply::Answer { frames, scopes, stopped, .. } = reply else { continue };
        let scope =
            |it: &protocol::Scope| Some((it.frame?, Scope { function: it.function, position: it.position }));
        let logical = Some(Logical {
            scopes: scopes.iter().filter_map(scope).collect(),
            path: Some(scopes.iter().map(|it| Called { function: it.function, frame: it.frame }).collect()),
            ..Logical::default()
        });
        answers.push_back(Answer { frames, end: stopped.map_or(End::Outermost, End::Stopped), logical });
    }
    if !answers.is_empty() {
        replay(RECORDING.path(), Scripted(answers)).unwrap();
    }
}

fn as_a_plug_in(mut input: &[u8]) {
    let (mut body, mut parsed, mut pages) = (Vec::new(), Parsed::default(), Pages::default());
    while let Ok(Some(request)) = receive(&mut input, &mut body, &mut parsed) {
        match request {
            Request::Memory { address, bytes } => pages.write(address, bytes),
            Request::Stop { registers, .. } => {
                black_box((pages.read(registers.pc, &mut [0; 16]), pages.last_run(), pages.ranges()));
            }
            _ => {}
        }
    }
}

/// Each kind of reply, and the core's answers to the recording.
fn replies() -> [Vec<u8>; 2] {
    let features = Features { every_instruction: true, caller_sp: true, inlined: true, tables: false };
    let (mut kinds, mut answers, mut core) = (Vec::new(), Vec::new(), Core::default());
    let claims = Reply::Claims { name: "seed".into(), arches: Arch::ALL.into(), features };
    for reply in [claims, Reply::Read(4096), Reply::Unclaimed { number: 1, why: "none".into() }] {
        reply.send(&mut kinds).unwrap();
    }
    let (mut archive, runs) = Archive::open(RECORDING.path()).unwrap();
    let mut stops = StopReader::new(&mut archive, 0, Arch::HOST).unwrap();
    for number in 1..=runs[0].stops {
        stops.advance().unwrap();
        core.attach(&stops.stop()).unwrap();
        let Answer { frames, logical, .. } = core.unwind(&stops.stop());
        let scope = |(frame, Scope { function, position })| protocol::Scope {
            frame: Some(frame),
            function,
            position,
        };
        let scopes = logical.unwrap().scopes.into_iter().map(scope).collect();
        Reply::Answer { number, frames, scopes, stopped: None }.send(&mut answers).unwrap();
    }
    [kinds, answers]
}

fn requests() -> Vec<u8> {
    let (module, mut bytes) = (Module { name: "a".into(), file: [0; 4].into(), bias: 0 }, Vec::new());
    let requests = [
        Request::Hello,
        Request::Target(Arch::Arm),
        Request::Hint("llvm-record 1 stackmap"),
        Request::Module(&module),
        Request::Memory { address: 4096, bytes: &[1; 8] },
        Request::Stop {
            number: 1,
            may_read: true,
            registers: &Registers { pc: 4096, ..Registers::default() },
        },
        Request::Done,
        Request::Forget,
        Request::Unload { bias: 0, name: "a" },
    ];
    requests.into_iter().for_each(|request| request.encode(&mut bytes));
    bytes
}

libfuzzer_sys::fuzz_target!(init: sow("messages", replies().into_iter().chain([requests()])), |input: &[u8]| {
    as_framecheck(input);
    as_a_plug_in(input);
});
