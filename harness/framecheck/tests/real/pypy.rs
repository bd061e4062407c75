//! `framecheck trace` on real PyPys, with workloads that publish their call paths.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{Sender, channel};

use framecheck::unwinder::{Answer, Called, Core, Unwinder};
use framecheck::{Error, Outcome, report, run_program};
use framecheck_pypy::Profile;
use framecheck_recording::{Arch, Stop};
use framecheck_trace::{Launch, Start};

use crate::build::{Build, HOST_BUILD, source};
use crate::coroutines::stops_at_switch;
use crate::support::{Spoiled, Trials, beside, is_thorough, results, runner};

/// Stops in a nightly trial without an emulator. Others take only as many as their mechanism needs.
const FULL: u64 = 100_000;

/// A PyPy, which is on the `PATH` as `pypy-NAME`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PyPy {
    name: &'static str,
    arch: Arch,
}

impl PyPy {
    pub const DEBIAN: Self = Self { name: "debian", arch: Arch::HOST };
    pub const CONDA: Self = Self { name: "conda", arch: Arch::X86_64 };
    const EMULATED: Self = Self { name: "debian-aarch64", arch: Arch::Aarch64 };

    fn command(self) -> String {
        format!("pypy-{}", self.name)
    }

    pub fn path(self) -> PathBuf {
        beside(&self.command(), "pypy3").canonicalize().unwrap()
    }

    fn title(self, name: &str) -> String {
        format!("{}::{}::{name}", self.arch, self.command())
    }

    /// Adds a trial that needs this PyPy.
    pub fn add(self, trials: &mut Trials, name: &str, test: impl FnOnce(Self) + Send + 'static) {
        let name = self.title(name);
        if runner().is_some() {
            trials.skip(name, HOST_BUILD);
        } else if self != Self::DEBIAN && Arch::HOST != Arch::X86_64 {
            trials.skip(name, "ci/setup installs other PyPys than the host's only on x86_64");
        } else if self == Self::DEBIAN || is_thorough() {
            trials.add_for(self.arch, name, &[&self.command()], move || test(self));
        } else {
            trials.skip(name, "other PyPys than Debian's run only if FRAMECHECK_ALL_VERSIONS is set");
        }
    }
}

struct Workload {
    name: &'static str,
    stops: u64,
    /// Parts of Python stacks that must be among those seen, as [`spell`] has them. Only
    /// x86_64's codemap has the inlined functions that they need.
    stacks: &'static [&'static str],
    /// Files, kinds of code and events that must be among what was stepped.
    shows: &'static [&'static str],
    /// Functions of different greenlets, so that no stack may have two.
    apart: &'static [&'static str],
}

const fn workload(name: &'static str, stops: u64, stacks: &'static [&'static str]) -> Workload {
    Workload { name, stops, stacks, shows: &[], apart: &[] }
}

static WORKLOADS: &[Workload] = &[
    workload("inlined", 25_000, &["[leaf middle outer run]"]),
    workload("bridges", 25_000, &["[even step run]", "[odd step run]"]),
    Workload {
        shows: &["libm.so.6", "[stubs]"],
        ..workload("c_calls", 70_000, &["[on_the_stack run]", "[compare] [sort run]"])
    },
    workload("call_assembler", 25_000, &["[term row] [table] [run]"]),
    workload(
        "recursion",
        40_000,
        &["fibonacci] [fibonacci", "down down] [down", "is_odd is_even", "tree] [tree"],
    ),
    workload("generators", 50_000, &["square squares", "running_total"]),
    workload("exceptions", 50_000, &["[check scan] [run]", "[look_up run]"]),
    workload("threads", 40_000, &["[pause work run]"]),
    workload("library", 50_000, &["__new__", "_siftdown"]),
    Workload { shows: &["[stubs]"], ..workload("slow_paths", 40_000, &["[keep run]", "[replace run]"]) },
    Workload {
        shows: &["[stubs]"],
        ..workload("failing_guards", 50_000, &["[leaf middle run]", "rare leaf middle run"])
    },
    Workload { shows: &["abandoned-call"], ..workload("overflow", 70_000, &["down] [down"]) },
    Workload {
        shows: &["stack-copy"],
        apart: &["produce", "consume", "run"],
        ..workload("greenlets", 35_000, &["[square produce]", "pause produce", "pause relay consume"])
    },
];

/// The workloads that are left to the nightly jobs, for time.
const NIGHTLY: [&str; 6] = ["generators", "exceptions", "threads", "library", "slow_paths", "overflow"];
const NIGHTLY_ONLY: &str = "this PyPy workload runs only if FRAMECHECK_ALL_VERSIONS is set";

pub fn add(trials: &mut Trials) {
    for pypy in [PyPy::DEBIAN, PyPy::CONDA, PyPy::EMULATED] {
        for workload in WORKLOADS {
            if is_thorough() || !NIGHTLY.contains(&workload.name) {
                pypy.add(trials, workload.name, move |pypy| meets_the_bar(pypy, workload));
            } else {
                trials.skip(pypy.title(workload.name), NIGHTLY_ONLY);
            }
        }
    }
    PyPy::DEBIAN.add(trials, "an-unmodified-script", unmodified);
    PyPy::DEBIAN.add(trials, "merging-equal-neighbours-is-wrong", merging);
    let name = "a-call-that-overflows-before-its-first-mark";
    if is_thorough() {
        PyPy::DEBIAN.add(trials, name, overflow_unannounced);
    } else {
        trials.skip(PyPy::DEBIAN.title(name), NIGHTLY_ONLY);
    }
}

/// The core, which also sends out each Python stack that it gives, and whether it has stopped at a switch.
struct Telling(Core, Sender<(Vec<Called>, bool)>);

impl Unwinder for Telling {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        self.0.attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let answer = self.0.unwind(stop);
        let path = answer.logical.as_ref().unwrap().path.clone().unwrap();
        self.1.send((path, stops_at_switch(&answer))).unwrap();
        answer
    }
}

/// Newest first, with each machine frame's functions in square brackets.
fn spell(path: &[Called], profile: &Profile) -> String {
    let groups = path.chunk_by(|a, b| a.frame == b.frame).map(|group| {
        let names: Vec<_> =
            group.iter().map(|it| profile.get(it.function).map_or("?", |code| &code.name)).collect();
        if group[0].frame.is_some() { format!("[{}]", names.join(" ")) } else { names.join(" ") }
    });
    groups.collect::<Vec<_>>().join(" ")
}

fn trace(pypy: PyPy, name: &str, stops: u64, unwinder: impl Unwinder + 'static) -> (Outcome, Profile) {
    let build = Build::new(pypy.arch);
    let (profile, script) = (build.path("profile"), source(&format!("pypy/{name}.py")));
    let launch = Launch {
        program: pypy.path().into(),
        arguments: ["-B", &source("pypy/publish.py"), &script, &profile].map(Into::into).into(),
        start: Start::Function("a64l".into()),
        stops,
        record_kinds: Vec::new(),
    };
    let (_, mut outcomes) = run_program(&launch, &mut [Box::new(unwinder)], &|| {}).unwrap();
    (outcomes.remove(0), Profile::parse(&fs::read(profile).unwrap()).unwrap())
}

fn meets_the_bar(pypy: PyPy, workload: &Workload) {
    let (is_native, (sender, receiver)) = (pypy.arch == Arch::HOST, channel());
    let stops = if is_thorough() && is_native { FULL } else { workload.stops };
    let (outcome, profile) = trace(pypy, workload.name, stops, Telling(Core::default(), sender));
    let (frames, python) = (outcome.frames, outcome.inlined);
    let (paths, at_switch): (Vec<_>, Vec<_>) = receiver.try_iter().unzip();
    // While a greenlet's frames are copied, nobody can know the stack, and the core must say so.
    let copying = at_switch.into_iter().filter(|it| *it).count() as u64;
    let failures =
        report::failures(std::slice::from_ref(&outcome), false, &|_, _| workload.name.into()).to_string();
    assert!(
        frames.exact + frames.truncated + frames.unknown == stops
            && frames.truncated * 1000 <= stops * if is_native { 1 } else { 10 }
            && if copying > 0 {
                frames.unknown == copying && copying * 30 <= stops
            } else {
                frames.unknown * 100 <= stops
            }
            && python.wrong == 0,
        "{failures}{frames:?} {python:?}"
    );
    assert!(outcome.runtime == "pypy" && outcome.version.starts_with("7.3.") && python.exact > 5000);
    let stops_in = |module| outcome.modules.iter().find(|it| it.module == module).map(|it| it.stops);
    for wanted in workload.shows.iter().chain(&["[traces]"]) {
        assert!(
            stops_in(*wanted).is_some() || outcome.events.contains_key(*wanted),
            "{wanted} was not stepped"
        );
    }
    let paths: HashSet<_> = paths.iter().map(|path| spell(path, &profile)).collect();
    for path in &paths {
        let has = |name: &&&str| path.split([' ', '[', ']']).any(|word| word == **name);
        assert!(workload.apart.iter().filter(has).count() < 2, "`{path}` mixes greenlets");
    }
    for wanted in workload.stacks.iter().filter(|_| pypy.arch == Arch::X86_64) {
        assert!(paths.iter().any(|path| path.contains(wanted)), "no `{wanted}` in {paths:#?}");
    }
    let distinct: u64 = outcome.instructions.named().iter().map(|(_, count)| count).sum();
    println!(
        "{} {}: {} exact, {} truncated, {} unknown, {} in handovers, {distinct} distinct, {} in traces; Python {} exact, {} short",
        pypy.name,
        workload.name,
        frames.exact,
        frames.truncated,
        frames.unknown,
        outcome.handover,
        stops_in("[traces]").unwrap(),
        python.exact,
        python.unjudged
    );
}

/// It publishes nothing, so only its machine frames are judged. The control fails in JIT code,
/// whose frame pointer is in the heap.
fn unmodified(pypy: PyPy) {
    let script = "import json\nwhile True: json.dumps([i * i for i in range(50)])";
    let options =
        ["--unwinder", "core", "--unwinder", "frame-pointer", "--after", "1", "--stops", "10000", "--"];
    let (results, _) =
        results(1, "trace", &[&options[..], &[pypy.path().to_str().unwrap(), "-c", script]].concat());
    assert_eq!([&results[0]["frames"]["exact"], &results[0]["inlined"]["unjudged"]], [10_000; 2]);
    let traces =
        results[1]["modules"].as_array().unwrap().iter().find(|it| it["module"] == "[traces]").unwrap();
    assert_eq!(traces["frames"]["exact"], 0);
}

fn merging(pypy: PyPy) {
    let merge = |answer: &mut Answer| {
        answer.logical.as_mut().unwrap().path.as_mut().unwrap().dedup_by_key(|it| it.function)
    };
    let (outcome, _) = trace(pypy, "recursion", 12_000, Spoiled::new(merge));
    assert!(outcome.frames.failed() == 0 && outcome.inlined.wrong > 500, "{:?}", outcome.inlined);
}

/// In mutual recursion, the function that finds the stack full is not the one that marks next.
fn overflow_unannounced(pypy: PyPy) {
    let (outcome, _) = trace(pypy, "mutual_overflow", 60_000, Core::default());
    let (frames, python) = (outcome.frames, outcome.inlined);
    assert!(frames.exact == 60_000 && python.wrong == 0 && python.unjudged > 0, "{frames:?} {python:?}");
}
