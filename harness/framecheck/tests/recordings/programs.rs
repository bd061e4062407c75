//! Recordings of real programs.

use std::path::Path;

use framecheck::Recording;
use framecheck::unwinder::{Answer, Stop, Unwinder};
use framecheck_recording::Arch;
use serde_json::Value;

use crate::Folder;
use crate::build::{Build, HOST_BUILD, cc, source};
use crate::export::{debuggers, open_in_each};
use crate::support::{Trials, is_thorough, results, runner};

const STOPS: u64 = 600;
const UNWINDERS: [&str; 4] = ["--unwinder", "core", "--unwinder", "frame-pointer"];

pub fn add(trials: &mut Trials) {
    for arch in Arch::ALL {
        let name = format!("{arch}::trace::replays-alike-and-opens-in-each-debugger");
        let emulator = (arch == Arch::Arm).then_some("qemu-arm");
        let tools = Vec::from_iter(debuggers().into_iter().chain([cc(arch)]).chain(emulator));
        match runner() {
            Some(_) => trials.skip(name, HOST_BUILD),
            None => trials.add_for(arch, name, &tools, move || replays_and_opens(arch)),
        }
    }
    let on_host = [
        ("memory-that-was-not-saved-accuses-nobody", cc(Arch::HOST), unsaved as fn()),
        ("keeps-what-hindsight-has-shown", cc(Arch::HOST), hindsight),
        ("keeps-a-published-call-path", "pypy3", call_path),
    ];
    for (name, tool, test) in on_host {
        match (format!("trace::{name}"), runner()) {
            (name, Some(_)) => trials.skip(name, HOST_BUILD),
            (name, None) if tool == "pypy3" && !is_thorough() => {
                trials.skip(name, "it is slow; set FRAMECHECK_ALL_VERSIONS")
            }
            (name, None) => trials.add(name, &[tool], test),
        }
    }
}

/// Records a trace, drops `build`, and checks the replay. Returns the core's result.
fn record_trace(recording: &str, build: Option<Build>, trace: &[&str]) -> Value {
    let (mut live, _) = results(1, "trace", &[&UNWINDERS[..], &["--record", recording], trace].concat());
    drop(build);
    assert_eq!(results(1, "replay", &[&UNWINDERS[..], &[recording]].concat()).0, live);
    live.remove(0)
}

fn record(arch: Arch, recording: &str) {
    let build = Build::new(arch);
    let program = build.c("library", &["-O1", "-funwind-tables", "-Wl,-z,now"]);
    let trace = ["--from", "qsort", "--stops", &STOPS.to_string(), "--", &program];
    assert_eq!(record_trace(recording, Some(build), &trace)["frames"]["exact"], STOPS);
}

fn hindsight() {
    let (folder, build) = (Folder::new(), Build::new(Arch::HOST));
    let program = build.c("frames", &["-O2", "-DLATE", "-Wl,-z,now"]);
    let trace = ["--from", "escape", "--stops", &STOPS.to_string(), "--", &program];
    let core = record_trace(&folder.path("trace.rec"), Some(build), &trace);
    assert!(core["partial"] != 0 && core["handover"] != 0, "{core}");
}

fn call_path() {
    let [publish, script] = ["pypy/publish.py", "pypy/bridges.py"].map(source);
    let (folder, trace) =
        (Folder::new(), ["--from", "a64l", "--stops", "20000", "--", "pypy3", &publish, &script]);
    assert_ne!(record_trace(&folder.path("trace.rec"), None, &trace)["inlined"]["exact"], 0);
}

fn replays_and_opens(arch: Arch) {
    let folder = Folder::new();
    let recording = folder.path("trace.rec");
    record(arch, &recording);
    let frames = open_in_each(&[&recording, "--stop", "1"], arch != Arch::Arm);
    assert!(frames[0]["at"].as_str().unwrap().starts_with("qsort+"), "{frames:?}");
}

/// Reads the word at an address, and then gives a wrong answer.
struct Prying {
    address: fn(&Stop<'_>) -> u64,
    /// It reads only as it attaches.
    is_early: bool,
}

impl Unwinder for Prying {
    fn name(&self) -> &str {
        "prying"
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), framecheck::Error> {
        self.is_early.then(|| stop.memory.word(stop.process.arch, (self.address)(stop)));
        Ok(())
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        (!self.is_early).then(|| stop.memory.word(stop.process.arch, (self.address)(stop)));
        Answer::default()
    }
}

fn unsaved() {
    let folder = Folder::new();
    let path = folder.path("trace.rec");
    record(Arch::HOST, &path);
    let recording = Recording::open(Path::new(&path), |_| true).unwrap();
    let grade = |address, is_early| {
        let outcomes =
            recording.replay(&recording.runs()[0], &mut [Box::new(Prying { address, is_early })], &|| {});
        let outcome = &outcomes.unwrap()[0];
        assert_eq!(outcome.frames.unknown, outcome.unsaved);
        (outcome.unsaved, outcome.frames.wrong)
    };
    let dead_stack = |stop: &Stop<'_>| stop.frame().sp - 0x8000;
    assert_eq!(grade(dead_stack, false), (STOPS, 0));
    assert_eq!(grade(dead_stack, true), (STOPS, 0));
    // The stack, a file that nobody else has read, and what cannot be mapped are all known.
    assert_eq!(grade(|stop| stop.frame().sp, false), (0, STOPS));
    assert_eq!(grade(|stop| stop.process.modules[0].bias, false), (0, STOPS));
    assert_eq!(grade(|_| 8, false), (0, STOPS));
}
