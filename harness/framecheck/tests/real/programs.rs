//! `framecheck trace` on real programs.

use std::path::Path;

use framecheck::run_program;
use framecheck::unwinder::Answer;
use framecheck_recording::Arch;
use framecheck_trace::{Launch, Start};
use serde_json::Value;

use crate::build::{Build, HOST_BUILD, LLC, RUNNABLE, cc, source};
use crate::support::{Ran, Spoiled, Trials, results, run, runner};

const LEVELS: [&str; 2] = ["-O0", "-O2"];

pub fn add(trials: &mut Trials) {
    for (arch, level, modules) in [Arch::X86_64, Arch::Aarch64]
        .into_iter()
        .flat_map(|arch| LEVELS.map(|level| RUNNABLE.map(|modules| (arch, level, modules))))
        .flatten()
    {
        let name = format!("{arch}::llvm::{}{level}", modules[0]);
        match runner() {
            Some(_) => trials.skip(name, HOST_BUILD),
            None => trials.add_for(arch, name, &[LLC, cc(arch)], move || corpus(arch, modules, level)),
        }
    }
    for (arch, set) in [
        (Arch::Aarch64, "-march=armv8-a"),
        (Arch::Aarch64, "-mbranch-protection=standard"),
        (Arch::Arm, "-marm"),
        (Arch::Arm, "-mthumb"),
    ] {
        for (program, level) in [("library", "-O2"), ("signals", "-O0")] {
            let test = move || on_arm(arch, program, &[set, level]);
            trials.add_for(
                arch,
                format!("{arch}::c::{program}{level}{set}"),
                &[cc(arch), &format!("qemu-{arch}")],
                test,
            );
        }
    }
    let stripped = || on_arm(Arch::Aarch64, "library", &["-O0", "-s"]);
    trials.add_for(
        Arch::Aarch64,
        "aarch64::c::library-stripped",
        &[cc(Arch::Aarch64), "qemu-aarch64"],
        stripped,
    );
    if Arch::HOST == Arch::X86_64 {
        add_native(trials)
    } else {
        trials.skip("x86_64::c", "x86_64 code needs an x86_64 host")
    }
}

fn add_native(trials: &mut Trials) {
    let arch = Arch::X86_64;
    for level in LEVELS {
        trials.add(format!("{arch}::c::library{level}"), &[cc(arch)], move || library(arch, &[level]));
        trials.add(format!("{arch}::c::signals{level}"), &[cc(arch)], move || signals(arch, &[level]));
        trials.add(format!("{arch}::c::exceptions{level}"), &["c++"], move || exceptions(level));
    }
    trials.add(format!("{arch}::c::library-without-tables"), &[cc(arch)], move || {
        library(arch, &["-O2", "-fno-asynchronous-unwind-tables"])
    });
    trials.add(format!("{arch}::c::frames"), &[cc(arch)], move || {
        drop(trace_exactly(&Build::new(arch).c("frames", &["-O2"])))
    });
    trials.add(format!("{arch}::c::library-stripped"), &[cc(arch)], move || library(arch, &["-O2", "-s"]));
    trials.add(format!("{arch}::c::library-by-lld"), &["ld.lld-19"], move || {
        library(arch, &["-O2", "-fuse-ld=lld", "-B/usr/lib/llvm-19/bin"])
    });
    let others = [
        ("a-longjmp-into-an-older-frame", longjmp_to_older as fn()),
        ("coroutines", coroutines),
        ("from-a-function-in-another-thread", from_another_thread),
        ("after-a-wait-and-leaving-nothing-behind", after_a_wait),
        ("older-frames-are-judged-in-hindsight", hindsight),
        ("the-control-fails", control),
        ("a-start-that-never-comes", no_start),
        ("a-loop-without-calls-is-not-a-pass", nothing_judged),
    ];
    for (name, test) in others {
        trials.add(format!("{arch}::trace::{name}"), &[cc(arch)], test);
    }
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[track_caller]
fn trace(options: &[&str], program: &str) -> (Value, Ran) {
    let (mut results, ran) = results(0, "trace", &[options, &["--", program]].concat());
    (results.remove(0), ran)
}

/// The counts for the file whose name starts with `name`.
#[track_caller]
fn module<'a>(result: &'a Value, name: &str) -> &'a Value {
    let modules = result["modules"].as_array().unwrap();
    modules
        .iter()
        .find(|counts| counts["module"].as_str().unwrap().starts_with(name))
        .unwrap_or_else(|| panic!("{name} was not stepped"))
}

/// Traces a program to its successful end, exact at every stop and with every
/// frame known.
#[track_caller]
fn trace_exactly(program: &str) -> Value {
    let (result, ran) = trace(&[], program);
    assert!(ran.stdout.contains("exited with status 0"), "{}", ran.stdout);
    assert_eq!((&result["frames"]["exact"], count(&result["partial"])), (&result["stops"], 0));
    result
}

fn corpus(arch: Arch, modules: &[&str], level: &str) {
    let build = Build::new(arch);
    let (result, ran) = trace(&[], &build.corpus(modules, level, &["-no-pie", "-Wl,-z,now"]));
    assert!(ran.stdout.contains("exited with status 0"), "{}", ran.stdout);
    assert_eq!(result["frames"]["exact"], result["stops"]);
    assert_eq!([&result["runtime"], &result["arch"]], ["llvm", arch.name()]);
    assert!(count(&module(&result, "program")["stops"]) > 30);
}

fn library(arch: Arch, flags: &[&str]) {
    let result = trace_exactly(&Build::new(arch).c("library", &[flags, &["-Wl,-z,lazy"]].concat()));
    assert!(count(&module(&result, "libc")["stops"]) > 5000);
    assert!(count(&module(&result, "ld-")["stops"]) > 1000, "no PLT stub was bound");
    assert!((1..64).contains(&count(&result["handover"])), "longjmp: {}", result["handover"]);
}

fn signals(arch: Arch, flags: &[&str]) {
    // The program succeeds only if all three handlers ran.
    assert!(count(&trace_exactly(&Build::new(arch).c("signals", flags))["handover"]) > 0);
}

/// ARM's C libraries are stripped and have few or false tables, so a walk may be
/// truncated there. It must never be wrong.
fn on_arm(arch: Arch, program: &str, flags: &[&str]) {
    let build = Build::new(arch);
    let json = build.path("results.json");
    let ran = run(["trace", "--json", &json, "--", &build.c(program, &[flags, &["-Wl,-z,lazy"]].concat())]);
    assert!(ran.stdout.contains("exited with status 0"), "{}{}", ran.stdout, ran.stderr);
    let result = &serde_json::from_slice::<Value>(&std::fs::read(json).unwrap()).unwrap()["results"][0];
    let (exact, truncated, stops) =
        (count(&result["frames"]["exact"]), count(&result["frames"]["truncated"]), count(&result["stops"]));
    assert!(exact + truncated == stops && exact * 100 >= stops * 99, "{}", ran.stdout);
    assert_eq!(module(result, "program")["frames"]["exact"], module(result, "program")["stops"]);
    assert!(
        result["arch"] == arch.name()
            && count(&result["handover"]) > 0
            && count(&module(result, "libc")["stops"]) > 1000
    );
}

fn exceptions(level: &str) {
    let build = Build::new(Arch::HOST);
    let (result, _) = trace(&[], &build.make("program", "c++", &[level, &source("c/exceptions.cc")]));
    assert!(count(&result["handover"]) > 0 && count(&module(&result, "libgcc_s")["stops"]) > 10_000);
    // Only libgcc's overwriting of its own frame is beyond the truth.
    assert_eq!(result["frames"]["unknown"], module(&result, "libgcc_s")["frames"]["unknown"]);
    assert!(count(&result["frames"]["unknown"]) * 50 < count(&result["stops"]), "{}", result["frames"]);
}

fn coroutines() {
    let (result, _) = trace(&[], &Build::new(Arch::HOST).c("coroutines", &["-O2"]));
    assert!(count(&result["handover"]) >= 6);
    assert!(count(&result["frames"]["unknown"]) < 400, "{}", result["frames"]);
}

fn from_another_thread() {
    let (result, _) = trace(&["--from", "fibonacci"], &Build::new(Arch::HOST).c("threads", &["-O1"]));
    assert!(count(&module(&result, "program")["frames"]["exact"]) > 500);
    assert!(count(&result["partial"]) > 500, "the thread's first frames never return");
}

/// `setjmp` was called before the trace began, just above its first frames.
fn longjmp_to_older() {
    let (result, _) = trace(&["--from", "escape"], &Build::new(Arch::HOST).c("frames", &["-O2", "-DLATE"]));
    assert!(count(&result["partial"]) > 0 && count(&result["handover"]) > 0);
}

fn after_a_wait() {
    let build = Build::new(Arch::HOST);
    let (results, ran) = results(
        0,
        "trace",
        &["--after", "0.4", "--stops", "3000", "--", &build.c("threads", &["-O1"]), "forever"],
    );
    assert_eq!(module(&results[0], "program")["stops"], 3000);
    // The thread's own loop never returns, so its few stops have no known caller.
    assert!(count(&results[0]["frames"]["exact"]) > 2900, "{}", results[0]["frames"]);
    let pids = ran.stdout.lines().find_map(|line| line.strip_prefix("pids ")).unwrap();
    for pid in pids.split(' ') {
        let status = std::fs::read_to_string(Path::new("/proc").join(pid).join("status")).unwrap_or_default();
        assert!(status.is_empty() || status.contains("(zombie)"), "{pid} lives on");
    }
}

/// Frames from before the trace are checked too, though only afterwards.
fn hindsight() {
    let build = Build::new(Arch::HOST);
    let program = build.c("threads", &["-O1"]).into();
    let launch = Launch {
        program,
        arguments: Vec::new(),
        start: Start::Function("fibonacci".into()),
        stops: u64::MAX,
        record_kinds: Vec::new(),
    };
    let mut calls = 0;
    let sometimes = move |answer: &mut Answer| {
        calls += 1;
        answer.frames.last_mut().unwrap().pc += u64::from(calls % 10 == 0);
    };
    let without_the_last = |answer: &mut Answer| answer.frames.truncate(answer.frames.len() - 1);
    let with_a_false_older_caller =
        |answer: &mut Answer| answer.frames.iter_mut().rev().nth(1).unwrap().sp += 16;
    let unwinders = &mut [
        Box::new(Spoiled::new(sometimes)) as _,
        Box::new(Spoiled::new(without_the_last)) as _,
        Box::new(Spoiled::new(with_a_false_older_caller)) as _,
    ];
    let (_, outcomes) = run_program(&launch, unwinders, &|| {}).unwrap();
    assert_eq!(outcomes[0].frames.wrong, outcomes[0].stops / 10);
    assert_eq!(outcomes[1].frames.wrong, outcomes[1].stops);
    assert_eq!(outcomes[2].frames.wrong, outcomes[2].stops);
}

fn control() {
    let build = Build::new(Arch::HOST);
    let (results, ran) = results(
        1,
        "trace",
        &["--unwinder", "frame-pointer", "--stops", "2000", "--", &build.c("library", &["-O2"])],
    );
    assert!(count(&results[0]["frames"]["exact"]) < 1000);
    assert!(ran.stdout.contains("again: framecheck trace --unwinder frame-pointer --stops 2000 -- "));
}

fn no_start() {
    let build = Build::new(Arch::HOST);
    let program = build.c("library", &["-O2"]);
    run(["trace", "--from", "nowhere", "--", &program]).complains(2, "`nowhere`");
    run(["trace", "--from", "strfry", "--", &program])
        .complains(3, "exited with status 0 before it reached `strfry`");
    run(["trace", "--after", "30", "--", &program]).complains(3, "before the wait was over");
}

fn nothing_judged() {
    let build = Build::new(Arch::HOST);
    std::fs::write(build.path("spin.c"), "int main(void) { for (volatile unsigned i = 0;; i++); }").unwrap();
    let program = build.make("program", cc(Arch::HOST), &[&build.path("spin.c")]);
    let (results, _) = results(3, "trace", &["--after", "0.3", "--stops", "100", "--", &program]);
    assert_eq!(results[0]["frames"]["unknown"], 100);
}
