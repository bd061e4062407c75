//! One trial for each architecture, dialect and built-in case.
//!
//! The judge goes first, so accepting a snapshot can never hide a failure.

mod support;

use std::collections::BTreeSet;

use framecheck::unwinder::{Answer, Core, UNWINDERS, Unwinder};
use framecheck::{CaseFile, CaseRun, Error, Job, Line, Verdict, built_in_cases, report, run_case};
use framecheck_recording::{Arch, Stop};
use framecheck_synth::{Case, DIALECTS, Dialect};
use support::{Trials, is_reordered, root};

/// The cases whose instructions are listed too: one for each shape of frame.
const SHAPES: [&str; 15] = [
    "boundaries/no-return",
    "control/cold",
    "switching/above",
    "calls/stack-arguments",
    "calls/tail-indirect",
    "control/several-exits",
    "frames/base-pointer",
    "frames/dynamic",
    "frames/frame-pointer",
    "frames/large",
    "frames/leaf",
    "frames/probes-loop",
    "frames/shrink-wrapped",
    "safepoints/patchpoint",
    "stripped/fixed",
];

/// The same for shapes that only one architecture has.
const ARM_SHAPES: [(&str, Arch); 4] = [
    ("arm/signed", Arch::Aarch64),
    ("arm/thumb", Arch::Arm),
    ("arm/interworking", Arch::Arm),
    ("arm/conditional-return", Arch::Arm),
];

/// HotSpot's shapes: a case, how the names start of the code that is listed, and
/// whether the shape differs between versions. If not, only JDK 17's is listed.
const HOTSPOT_SHAPES: [(&str, &[&str], bool); 13] = [
    ("safepoints/return-poll", &["Case.polled", "Case.simple", "SafepointBlob"], true),
    ("tiers/adapters", &["I2C", "method entry", "return", "invokevirtual"], true),
    ("stubs/to-interpreter", &["Case.main", "vtable", "InlineCacheBuffer"], false),
    ("exceptions/native", &["Case.bridge", "StubRoutines", "ExceptionBlob", "_rethrow"], false),
    ("exceptions/baseline", &["Case.middle", "unwind", "handle"], false),
    ("replacement/osr", &["Case.hot", "goto_w"], false),
    ("replacement/lazy", &["Case.victim", "DeoptimizationBlob", "deoptimization"], false),
    ("native/no-wrapper", &["method entry point (kind = native", "native signature", "result"], false),
    ("exceptions/implicit", &["Case.checked", "throw_range", "forward_exception"], false),
    ("stubs/unresolved", &["resolve"], false),
    ("stubs/interpreted-linker", &["MethodHandles", "I2C"], false),
    ("stubs/fill", &["StubRoutines (2)"], false),
    ("exceptions/no-wrapper", &["method entry point (kind = native"], false),
];

/// The same for Dart, where Dart 3 stands for all.
const DART_SHAPES: [(&str, &[&str], bool); 6] = [
    ("boundaries/abutting", &["main", "thrower", "next", "stub"], true),
    ("stubs/dispatch", &["leaf", "stub Switch", "stub Mega"], false),
    ("stubs/frameless-callers", &["setter", "stub Write"], false),
    ("safepoints/return-poll", &["polled", "stub StackOverflow"], false),
    ("native/round-trip", &["main"], false),
    ("suspension/resume", &["generator", "stub Suspend", "stub Re"], false),
];

/// The same for PyPy.
const PYPY_SHAPES: [(&str, &[&str], bool); 4] = [
    ("traces/guard", &["loop main", "stub"], true),
    ("traces/bridge-lazy", &["patch", "bridge"], true),
    ("traces/out-of-line", &["loop callee", "stub"], true),
    ("code/retargeted", &["callback", "patch"], true),
];

/// The core, with every rule found afresh or every rule in its cache.
struct Tempered {
    core: Core,
    warm: bool,
}

impl Unwinder for Tempered {
    fn name(&self) -> &str {
        if self.warm { "warm core" } else { "cold core" }
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        self.core.attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        if self.warm {
            drop(self.core.unwind(stop))
        } else {
            self.core.forget()
        }
        self.core.unwind(stop)
    }
}

/// Runs the core three ways, and requires each to be exact everywhere.
fn run_exactly(name: &str, case: &Case, arch: Arch, dialect: &'static Dialect) -> CaseRun {
    let tempered = |warm| Box::new(Tempered { core: Core::default(), warm });
    let mut unwinders: [Box<dyn Unwinder>; 3] = [Box::new(Core::default()), tempered(false), tempered(true)];
    let run = run_case(Job { name, case, arch, dialect, detailed: true }, &mut unwinders, &|| {}).unwrap();
    let again = |_: &_, _: &_| format!("framecheck show {name} --arch {arch} --runtime {dialect}");
    for outcome in &run.outcomes {
        assert!(
            outcome.passed(),
            "{}{:?}",
            report::failures(&run.outcomes, false, &again),
            case.unmet_expects()
        );
        assert_eq!(outcome.frames.exact, outcome.stops);
        // Dart records nothing at the return address of a call to C, and this case has no other.
        let has_safepoint = (dialect.runtime, name) != ("dart", "native/round-trip");
        assert_eq!(outcome.inlined.exact > 0, has_safepoint, "whether a safepoint was judged");
        let has_values = outcome.values.exact > 0;
        assert!(
            has_values == (dialect.runtime == "llvm") || (has_values && case.has_libraries()),
            "only stack maps carry values"
        );
        assert_eq!(outcome.events.contains_key("signal"), name.starts_with("signals/"));
    }
    assert!(run.idle_lines.is_empty(), "instructions of lines {:?} never ran", run.idle_lines);
    run
}

fn snapshot(case: &str, suffix: &str, text: String) {
    let (folder, name) = case.split_once('/').unwrap();
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path(root().join("snapshots").join(folder));
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.bind(|| insta::allow_duplicates!(insta::assert_snapshot!(format!("{name}.{suffix}"), text)));
}

/// The listing of the code whose name starts with one of `starts`.
fn listing_of(run: &CaseRun, starts: &[&str]) -> String {
    let named = |start: &&str, line: &Line| line.function.starts_with(*start);
    assert!(starts.iter().any(|start| run.listing.iter().any(|line| named(start, line))));
    let lines = run.listing.iter().filter(|line| starts.iter().any(|start| named(start, line)));
    report::listing(&lines.cloned().collect::<Vec<_>>()).to_string()
}

/// What to list of a case, if anything.
fn shape(name: &str, arch: Arch, dialect: &Dialect) -> Option<&'static [&'static str]> {
    if dialect.runtime == "llvm" {
        return (SHAPES.contains(&name) || ARM_SHAPES.contains(&(name, arch))).then_some(&[""]);
    }
    let (shapes, usual) = match dialect.runtime {
        "dart" => (&DART_SHAPES[..], "3"),
        "pypy" => (&PYPY_SHAPES[..], "7.3"),
        _ => (&HOTSPOT_SHAPES[..], "17"),
    };
    let (_, starts, varies) = shapes.iter().find(|(case, ..)| *case == name)?;
    (*varies || dialect.version == usual).then_some(starts)
}

/// The case with other hints, which must not change its stacks.
fn variants(case: &Case, arch: Arch, dialect: &Dialect) -> Vec<Case> {
    let all = || case.clone().with_arm_variants(|_| true);
    match (dialect.runtime, arch) {
        ("llvm", Arch::X86_64) => vec![case.clone().without_unwind_tables()],
        ("llvm", _) => vec![
            case.clone().without_unwind_tables(),
            all(),
            case.clone().with_arm_variants(|function| function % 2 == 0).without_unwind_tables(),
        ],
        (_, Arch::Aarch64) if dialect.version == "25" => vec![all()],
        _ => Vec::new(),
    }
}

fn conform(file: &CaseFile, arch: Arch, dialect: &'static Dialect) {
    let case = file.parse().unwrap();
    let run = run_exactly(&file.name, &case, arch, dialect);
    // Those of one order of runtimes stand for all.
    let is_repeat = is_reordered(&file.name) && !support::is_thorough();
    for variant in variants(&case, arch, dialect).into_iter().filter(|_| !is_repeat) {
        assert_eq!(run_exactly(&file.name, &variant, arch, dialect).work_stacks, run.work_stacks);
    }
    // The blob that holds HotSpot's call stub has had several names, as has its native entry.
    let stacks = report::work_stacks(&run.work_stacks).to_string().replace("native method", "method");
    snapshot(&file.name, dialect.runtime, stacks.replace(" (1)", "").replace(" (initialstubs)", ""));
    if let Some(starts) = shape(&file.name, arch, dialect) {
        snapshot(&file.name, &format!("{dialect}.{arch}"), listing_of(&run, starts));
    }
}

/// No case leaves the suite unnoticed, and each runs in some dialect.
fn not_applicable(files: &[CaseFile]) {
    let cases: Vec<_> = files.iter().map(|file| (&*file.name, file.parse().unwrap())).collect();
    let in_dialect = |dialect| {
        cases.iter().map(move |(name, case)| Job { name, case, arch: Arch::HOST, dialect, detailed: false })
    };
    let jobs: Vec<_> = DIALECTS.iter().flat_map(in_dialect).collect();
    assert!(cases.iter().all(|(_, case)| DIALECTS.iter().any(|dialect| dialect.obstacle(case).is_none())));
    snapshot("/not-applicable", "all", report::not_applicable(&jobs).to_string());
}

/// These cases call their files in order, and their `expect` lines say so.
fn every_order(files: &[CaseFile]) {
    let mut orders = BTreeSet::new();
    for file in files.iter().filter(|file| file.name.starts_with("mixed/order")) {
        for dialect in DIALECTS.chunk_by(|a, b| a.runtime == b.runtime).map(|versions| &versions[0]) {
            let image = dialect.build(&file.parse().unwrap(), Arch::HOST).unwrap().image;
            let marks = [".llvm_stackmaps", "gHotSpotVMStructs", "_kDartVmSnapshot", "rpython_startup_code"];
            let has = |file: &[u8], mark: &str| file.windows(mark.len()).any(|it| it == mark.as_bytes());
            let runtimes = image
                .process
                .modules
                .iter()
                .map(|module| marks.iter().position(|mark| has(&module.file, mark)).unwrap());
            orders.insert(Vec::from_iter(runtimes));
        }
    }
    assert!(
        orders.len() == 24 && orders.iter().all(|order| BTreeSet::from_iter(order).len() == 4),
        "{orders:?}"
    );
}

fn run_with(unwinder: &str, name: &str, arch: Arch, dialect: &'static Dialect) -> CaseRun {
    let (case, unwinder) =
        (support::built_in(name), UNWINDERS.iter().find(|it| it.name == unwinder).unwrap());
    run_case(Job { name, case: &case, arch, dialect, detailed: true }, &mut [(unwinder.make)()], &|| {})
        .unwrap()
}

/// The instructions of `function` that got `verdict`.
fn judged<'a>(run: &'a CaseRun, function: &str, verdict: Verdict) -> Vec<&'a str> {
    let lines = run.listing.iter().filter(|line| line.function == function && line.verdict == Some(verdict));
    lines.map(|line| line.text.as_str()).collect()
}

/// C2 uses the frame pointer for other things, and C1 leaves an older frame's in it.
fn control_fails_in_compiled_java(arch: Arch, dialect: &'static Dialect) {
    for (case, function) in [("frames/leaf", "Case.leaf"), ("tiers/baseline", "Case.first")] {
        let run = run_with("frame-pointer", case, arch, dialect);
        assert!(
            judged(&run, function, Verdict::Exact).is_empty()
                && judged(&run, function, Verdict::Wrong).len() > 5
        );
    }
}

/// The control is right in the body of a function that has a frame. It is wrong throughout
/// one that has none, and in the stubs beneath that.
fn control_fails_in_frameless_dart(arch: Arch, dialect: &'static Dialect) {
    let run = run_with("frame-pointer", "stubs/frameless-callers", arch, dialect);
    for function in ["setter", "stub WriteBarrierWrappers", "stub WriteBarrier"] {
        assert!(judged(&run, function, Verdict::Exact).is_empty());
        assert!(judged(&run, function, Verdict::Wrong).len() > 3);
    }
    let run = run_with("frame-pointer", "frames/frame-pointer", arch, dialect);
    assert!(
        [Verdict::Exact, Verdict::Wrong].iter().all(|verdict| judged(&run, "middle", *verdict).len() > 1)
    );
}

/// A trace keeps a heap address in the frame pointer. Ahead of the instruction that puts it there
/// and after the one that takes it out, the control skips the trace's caller.
fn control_fails_in_traces(arch: Arch, dialect: &'static Dialect) {
    let run = run_with("frame-pointer", "traces/entered", arch, dialect);
    let (wrong, lost) =
        (judged(&run, "hot loop hot", Verdict::Wrong), judged(&run, "hot loop hot", Verdict::Truncated));
    let (first, takes_jitframe, last) = match arch {
        Arch::X86_64 => ("sub rsp, 0xb8", "mov rbp, rdi", "ret"),
        Arch::Aarch64 => ("stp x30, x29, [sp, #-0x50]!", "mov x29, x0", "ret"),
        Arch::Arm => ("push {r1, r4, r5, r6, r7, r8, sb, sl, fp, lr}", "mov fp, r0", "mov fp, r0"),
    };
    assert!(judged(&run, "hot loop hot", Verdict::Exact).is_empty() && lost.len() > 30);
    assert_eq!((wrong[0], wrong[wrong.len() - 1]), (first, last));
    assert!(wrong.contains(&takes_jitframe));
    assert!(judged(&run, "dispatch_main", Verdict::Exact).len() > 5);
}

/// vmprof keeps only the oldest 384 functions of a block, and has room for 509 in all.
fn inlines_deeply(levels: usize, arch: Arch, dialect: &'static Dialect) {
    let names = Vec::from_iter((1..levels).map(|level| format!("f{level}")));
    let opening = String::from_iter(names.iter().map(|name| format!("inline {name} {{ ")));
    let text = format!(
        "fn main {{ {opening} work 1; call leaf {} }}\nfn leaf {{ work 1 }}",
        "}".repeat(names.len())
    );
    let run = run_exactly("deep", &Case::parse("deep", &text).unwrap(), arch, dialect);
    let path = Vec::from_iter(names.into_iter().rev()).join(" ");
    assert!(run.work_stacks[0].0.contains(&format!("[{path} main]")), "{}", run.work_stacks[0].0);
    assert!(run.work_stacks[1].0.contains(&format!("[leaf {path} main]")), "{}", run.work_stacks[1].0);
}

/// The guesses fit small frames, and stubs that have none. They are wrong where a frame
/// pointer is set, where the size of a frame needs a rotated constant, and where an
/// exception's return address is not in the link register.
fn arm_heuristic(dialect: &'static Dialect) {
    let shapes: [(_, &[_], _, &[_]); 3] = [
        ("stubs/dispatch", &["Case", "vtable", "InlineCacheBuffer"], "Case.main", &[]),
        ("tiers/baseline", &["Case", "I2C"], "Case.second", &["mov fp, sp", "sub sp, sp, #0x260"]),
        ("exceptions/native", &["Case.bridge", "ExceptionBlob"], "ExceptionBlob", &["mov lr, r5"]),
    ];
    for (case, starts, function, wrong) in shapes {
        let run = run_with("arm-heuristic", case, Arch::Arm, dialect);
        assert_eq!(judged(&run, function, Verdict::Wrong), wrong);
        snapshot(case, &format!("{dialect}.arm.arm-heuristic"), listing_of(&run, starts));
    }
}

/// Even where every function keeps a frame pointer, the control is wrong until
/// the prologue has set it, and again once the epilogue has restored it.
fn control_fails_outside_frame_records(arch: Arch, dialect: &'static Dialect) {
    let name = "frames/frame-pointer";
    let run = run_with("frame-pointer", name, arch, dialect);
    let expected: &[&str] = match arch {
        Arch::X86_64 => &["push rbp", "mov rbp, rsp", "ret"],
        Arch::Aarch64 => &["stp x29, x30, [sp, #-0x10]!", "mov x29, sp", "ret"],
        Arch::Arm => &["push {fp, lr}", "mov fp, sp"],
    };
    assert_eq!(judged(&run, "middle", Verdict::Wrong), expected);
    snapshot(name, &format!("{dialect}.{arch}.control"), report::listing(&run.listing).to_string());
}

fn add_cell(trials: &mut Trials, cases: &[CaseFile], arch: Arch, dialect: &'static Dialect) {
    let is_emulated = arch != Arch::HOST || support::runner().is_some();
    let is_newest = matches!(
        (dialect.runtime, dialect.version),
        ("llvm" | "pypy", _) | ("hotspot", "25") | ("dart", "3")
    );
    // A cross build emulates the whole harness, which makes each trial several times as slow.
    let is_slow = support::runner().is_some() && dialect.runtime != "llvm";
    let is_optional = is_slow || (is_emulated && !is_newest);
    let is_thorough = support::is_thorough();
    let skips = is_optional && !is_thorough;
    for file in cases.iter().filter(|file| dialect.obstacle(&file.parse().unwrap()).is_none()).cloned() {
        let name = format!("{arch}::{dialect}::{}", file.name);
        // A host build runs each trial with a listing, so that no snapshot goes unchecked.
        if skips && (shape(&file.name, arch, dialect).is_none() || (is_slow && !is_newest)) {
            trials.skip(
                name,
                "this version runs every case under an emulator only if FRAMECHECK_ALL_VERSIONS is set",
            );
        } else if is_emulated
            && !is_thorough
            && dialect.runtime == "pypy"
            && !["traces/", "code/", "inlining/"].iter().any(|own| file.name.starts_with(own))
        {
            // Its long prologues make it the slowest dialect.
            trials.skip(
                name,
                "PyPy's other cases run under an emulator only if FRAMECHECK_ALL_VERSIONS is set",
            );
        } else if is_emulated && !is_thorough && is_reordered(&file.name) {
            trials.skip(
                name,
                "the other orders of runtimes run under an emulator only if FRAMECHECK_ALL_VERSIONS is set",
            );
        } else {
            trials.add_for(arch, name, &[], move || conform(&file, arch, dialect));
        }
    }
    let control = match dialect.runtime {
        "llvm" => control_fails_outside_frame_records,
        "dart" => control_fails_in_frameless_dart,
        "pypy" => control_fails_in_traces,
        _ => control_fails_in_compiled_java,
    };
    for levels in [383, 384, 385, 1000].into_iter().filter(|_| dialect.runtime == "pypy") {
        let name = format!("{arch}::{dialect}::{levels}-levels-of-inlining");
        trials.add_for(arch, name, &[], move || inlines_deeply(levels, arch, dialect));
    }
    trials.add_for(arch, format!("{arch}::{dialect}::control"), &[], move || control(arch, dialect));
    if (arch, dialect.runtime, dialect.version) == (Arch::Arm, "hotspot", "17") {
        trials
            .add_for(arch, format!("{arch}::{dialect}::arm-heuristic"), &[], move || arm_heuristic(dialect));
    }
}

fn main() {
    let (mut trials, cases) = (Trials::default(), built_in_cases());
    let mut shapes = SHAPES
        .into_iter()
        .chain(HOTSPOT_SHAPES.iter().chain(&DART_SHAPES).chain(&PYPY_SHAPES).map(|(case, ..)| *case));
    assert!(shapes.all(|shape| cases.iter().any(|case| case.name == shape)));
    for arch in Arch::ALL {
        DIALECTS.iter().for_each(|dialect| add_cell(&mut trials, &cases, arch, dialect));
    }
    trials.add("every-order-of-runtimes", &[], || every_order(&built_in_cases()));
    trials.add("not-applicable", &[], move || not_applicable(&cases));
    trials.run()
}
