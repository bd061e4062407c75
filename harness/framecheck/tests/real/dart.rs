//! `framecheck trace` and `stack` on real Dart programs.

use std::cell::Cell;
use std::process::Command;
use std::rc::Rc;

use framecheck::unwinder::{Answer, Core, UNWINDERS, Unwinder};
use framecheck::{Error, report, run_program};
use framecheck_core::Address;
use framecheck_dart::Snapshot;
use framecheck_recording::{Arch, Stop};
use framecheck_trace::{Launch, Start};
use serde_json::Value;

use crate::build::Build;
use crate::dart_sdk::Sdk;
use crate::stack::Running;
use crate::support::{Trials, is_thorough, results, run};

/// Each program, with the code and events that must be among what was stepped.
const WORKLOADS: [(&str, &[&str]); 8] = [
    ("recursion", &["fibonacci", "isOdd", "Tree"]),
    ("closures", &["compose", "Account.add", "scale"]),
    ("dispatch", &["SwitchableCallMiss", "ICCallThroughCode", "Duck.area", "Ghost.noSuchMethod"]),
    ("collections", &["Sort", "_JsonStringifier", "_BigIntImpl", "WriteBarrier"]),
    ("exceptions", &["throw", "JumpToFrame", "RangeError", "NullCastError"]),
    ("async", &["throw", "Await", "Resume", "YieldAsyncStar", "SyncStar", "ReturnAsync"]),
    ("ffi", &["qsort", "FfiCallback", "byMagnitude"]),
    ("callback", &["throw", "FfiCallback"]),
];

/// Only a nightly trial goes on for longer. One that is cut short must show the first
/// thing in its list.
const BRIEF: u64 = 160_000;

pub fn add(trials: &mut Trials) {
    for sdk in [Sdk::OLD, Sdk::NEW] {
        for (name, shows) in WORKLOADS {
            sdk.add(trials, name, move |sdk| workload(sdk, name, shows));
        }
        sdk.add(trials, "a-snapshot-in-dartaotruntime", in_runtime);
        sdk.add(trials, "a-stripped-snapshot-throws-into-older-frames", stripped);
        sdk.add(trials, "stack-agrees-with-the-programs-own", own_stack);
    }
}

fn control() -> Box<dyn Unwinder> {
    (UNWINDERS.iter().find(|it| it.name == "frame-pointer").unwrap().make)()
}

/// The core, which also counts the stops in Dart's code, and those of them at which the
/// control gives another caller. The control's own verdicts cannot show that, since it
/// always goes astray in the C library at the bottom of the stack.
#[derive(Default)]
struct Counting {
    core: Core,
    snapshots: Vec<Snapshot>,
    counts: Rc<Cell<(u64, u64)>>,
}

impl Unwinder for Counting {
    fn name(&self) -> &str {
        self.core.name()
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        let modules = stop.process.modules.iter();
        self.snapshots = modules.filter_map(|it| Snapshot::parse(&it.file, it.bias).unwrap()).collect();
        self.core.attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let answer = self.core.unwind(stop);
        if self.snapshots.iter().any(|it| it.entry_at(Address(stop.registers.pc)).is_some()) {
            let (stops, differing) = self.counts.get();
            let differs = control().unwind(stop).frames.get(1) != answer.frames.get(1);
            self.counts.set((stops + 1, differing + u64::from(differs)));
        }
        answer
    }
}

fn workload(sdk: Sdk, name: &str, shows: &[&str]) {
    let build = Build::new(Arch::HOST);
    let launch = Launch {
        program: sdk.compile(&build, "exe", name).into(),
        arguments: Vec::new(),
        start: Start::Function("workload".into()),
        stops: if is_thorough() { u64::MAX } else { BRIEF },
        record_kinds: Vec::new(),
    };
    let counting = Counting::default();
    let counts = counting.counts.clone();
    let (_, outcomes) = run_program(&launch, &mut [Box::new(counting), control()], &|| {}).unwrap();
    let ([core, control], (in_dart, differing)) = (outcomes.as_array().unwrap(), counts.get());
    assert_eq!(
        core.frames.exact,
        core.stops,
        "{}",
        report::failures(&outcomes[..1], false, &|_, _| name.into())
    );
    assert!(core.handover * 1000 < core.stops && differing * 20 > in_dart && differing * 2 < in_dart);
    // The control fails throughout, so its failures name all that ran.
    for wanted in &shows[..if core.stops == BRIEF { 1 } else { shows.len() }] {
        let is_shown =
            core.events.contains_key(*wanted) || control.failures.iter().any(|it| it.at.contains(wanted));
        assert!(is_shown, "{wanted} was not stepped");
    }
    println!(
        "dart{} {name}: {} stops at {} instructions, {} in handovers, {in_dart} in Dart; frame-pointer exact at {}, with a wrong caller at {differing} in Dart",
        sdk.0, core.stops, core.instructions.exact, core.handover, control.frames.exact
    );
}

/// Traces with the core, which must be exact at every stop.
fn trace(sdk: Sdk, arguments: &[&str]) -> Value {
    let result = results(0, "trace", arguments).0.remove(0);
    assert_eq!(result["frames"]["exact"], result["stops"]);
    assert_eq!([&result["runtime"], &result["version"]], ["dart", sdk.0]);
    result
}

fn in_runtime(sdk: Sdk) {
    let build = Build::new(Arch::HOST);
    let (runtime, snapshot) = (sdk.tool("dartaotruntime"), sdk.compile(&build, "aot-snapshot", "recursion"));
    let result = trace(sdk, &["--stops", "10000", "--", &runtime, &snapshot]);
    assert!(result["modules"].as_array().unwrap().iter().any(|counts| counts["module"] == "recursion"));
    run(["trace", "--from", "absent", "--", &runtime, &snapshot]).complains(2, "has a function `absent`");
}

fn stripped(sdk: Sdk) {
    let build = Build::new(Arch::HOST);
    let (runtime, snapshot) =
        (sdk.tool("dartaotruntime"), sdk.snapshot_with(&build, "endless", &["--strip"]));
    run(["trace", "--", &runtime, &snapshot]).complains(2, "if the snapshot is stripped, use --after");
    // A throw takes Dart 2 twice as many instructions.
    let stops = if sdk == Sdk::OLD { "200000" } else { "100000" };
    let result = trace(sdk, &["--after", "1", "--stops", stops, "--", &runtime, &snapshot]);
    assert!(result["events"]["throw"].as_u64() >= Some(2), "{}", result["events"]);
}

/// `#3      workload (file:///folder/inlining.dart:27:11)` as `workload inlining.dart 27`.
fn logical_frame(line: &str) -> Option<String> {
    let (name, place) = line.split_once(' ')?.1.trim().strip_suffix(')')?.rsplit_once(" (")?;
    let mut parts = place.rsplit('/').next()?.split(':');
    Some(format!("{name} {} {}", parts.next()?, parts.next()?))
}

fn own_stack(sdk: Sdk) {
    let build = Build::new(Arch::HOST);
    let program = Running::start(&mut Command::new(sdk.compile(&build, "exe", "inlining")));
    let threads = program.threads();
    assert!(threads.iter().all(|thread| thread["truncated"].is_null()), "{threads:#?}");
    let text = run(["stack", &program.pid()]).exits(0).stdout;
    assert!(text.contains("inner(inlining.dart:14)  [inlined]"), "{text}");

    let frames = threads.iter().flat_map(|thread| thread["frames"].as_array().unwrap());
    let methods = frames.flat_map(|frame| frame["methods"].as_array().unwrap());
    let ours = methods.map(|it| format!("{} {} {}", it["name"], it["file"], it["line"]).replace('"', ""));
    let own = program.finish();
    // `report` has moved on by the time it looks, and beneath `main` the VM hides some frames.
    let is_compared = |frame: &String| frame.contains(" inlining.dart ") && !frame.starts_with("report ");
    let own = Vec::from_iter(own.lines().filter_map(logical_frame).filter(is_compared));
    assert_eq!(
        own[..3],
        ["inner inlining.dart 14", "Layer.outer inlining.dart 20", "workload inlining.dart 27"]
    );
    assert_eq!(Vec::from_iter(ours.filter(is_compared))[..own.len()], own);
}
