//! `framecheck trace` with profilers that live in the process.

use std::env;

use framecheck_recording::Arch;
use serde_json::Value;

use crate::build::{Build, source};
use crate::jdk::{Jdk, classes};
use crate::pypy::PyPy;
use crate::support::{Trials, results, run};

/// Names a `libasyncProfiler.so`, which `ci/setup` does not install.
const LIBRARY: &str = "FRAMECHECK_ASYNC_PROFILER";

pub fn add(trials: &mut Trials) {
    if Arch::HOST != Arch::X86_64 {
        return trials.skip("profilers", "profilers are graded only on x86_64");
    }
    PyPy::DEBIAN.add(trials, "profilers::vmprof-is-right-in-the-interpreter", interpreted);
    PyPy::DEBIAN.add(trials, "profilers::vmprof-is-wrong-in-a-running-trace", jitted);
    PyPy::DEBIAN.add(trials, "profilers::a-handler-that-cannot-answer", handlers);
    PyPy::DEBIAN.add(trials, "profilers::the-signal-cuts-no-sleep-short", sleeping);
    PyPy::DEBIAN.add(trials, "profilers::misuse-exits-2", misuse);
    for jdk in [17, 25].map(|version| Jdk { version, arch: Arch::HOST }) {
        let name = "profilers::async-profiler";
        match env::var(LIBRARY) {
            Ok(library) => jdk.add(trials, name, move || async_profiler(jdk, &library)),
            Err(_) => trials.skip(
                format!("{}::jdk{}::{name}", jdk.arch, jdk.version),
                "async-profiler is graded only if FRAMECHECK_ASYNC_PROFILER names its library",
            ),
        }
    }
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// The results of the core and of `profiler`, on the same stops.
#[track_caller]
fn beside_core(status: i32, profiler: &str, options: &[&str], command: &[&str]) -> [Value; 2] {
    let arguments = [&["--unwinder", "core", "--unwinder", profiler], options, &["--"], command].concat();
    results(status, "trace", &arguments).0.try_into().unwrap()
}

#[track_caller]
fn published(status: i32, pypy: PyPy, jit: &str, stops: &str) -> [Value; 2] {
    let (path, scripts) = (pypy.path(), ["pypy/publish.py", "pypy/inlined.py"].map(source));
    let command = [path.to_str().unwrap(), "--jit", jit, "-B", &scripts[0], &scripts[1]];
    beside_core(status, "vmprof", &["--from", "a64l", "--stops", stops], &command)
}

fn interpreted(pypy: PyPy) {
    let [core, vmprof] = published(0, pypy, "off", "12000");
    assert_eq!([&core["frames"]["exact"], &vmprof["frames"]["unclaimed"]], [12_000; 2]);
    assert!(vmprof["inlined"] == core["inlined"] && count(&vmprof["inlined"]["exact"]) > 8000, "{vmprof}");
    assert!(vmprof["about"]["version"].as_str().unwrap().contains(core["version"].as_str().unwrap()));
}

/// It takes a JIT frame's pc from the return address of that frame's latest call.
fn jitted(pypy: PyPy) {
    let [core, vmprof] = published(1, pypy, "default", "25000");
    assert_eq!([&core["frames"]["exact"], &core["inlined"]["wrong"]], [25_000, 0]);
    assert_eq!(vmprof["frames"]["unclaimed"], 25_000, "a sample is missing");
    let [exact, wrong] = ["exact", "wrong"].map(|name| count(&vmprof["inlined"][name]));
    assert!(exact > 10_000 && wrong > 1000, "{}", vmprof["inlined"]);
    for failure in vmprof["failures"].as_array().unwrap() {
        assert!(failure["at"].as_str().unwrap().starts_with("trace of"), "{failure}");
    }
}

fn handlers(pypy: PyPy) {
    let scripts = [
        ("pass", 0, "unclaimed", 100),
        ("_vmprof.stop_sampling()", 1, "truncated", 100),
        (
            "_vmprof.stop_sampling(); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])",
            0,
            "unclaimed",
            100,
        ),
        ("c.signal(signal.SIGPROF, c._exit)", 1, "crash", 1),
        ("c.signal(signal.SIGPROF, c.pause)", 1, "timeout", 1),
    ];
    for (line, status, verdict, stops) in scripts {
        let script = format!(
            "import ctypes, signal, _vmprof\nc = ctypes.CDLL(None)\n{line}\n\
             while True: c.usleep(20_000)"
        );
        let (path, options) = (pypy.path(), ["--timeout", "1", "--after", "2", "--stops", "100"]);
        let [_, vmprof] = beside_core(status, "vmprof", &options, &[path.to_str().unwrap(), "-c", &script]);
        assert_eq!([&vmprof["stops"], &vmprof["frames"][verdict]], [stops; 2], "{line}");
        assert_eq!(vmprof["inlined"]["unjudged"], stops, "nothing is published");
    }
}

/// The program exits with the result of the sleep that the trace starts in.
fn sleeping(pypy: PyPy) {
    let script = "import _cffi_backend as b
int = b.new_primitive_type('int')
find = lambda name: b.load_library(None).load_function(b.new_function_type((int,), int), name)
find('_exit')(find('usleep')(2_000_000))";
    let (path, options) =
        (pypy.path(), ["--unwinder", "core", "--unwinder", "vmprof", "--after", "1.5", "--"]);
    let (_, ran) = results(0, "trace", &[&options[..], &[path.to_str().unwrap(), "-c", script]].concat());
    assert!(ran.stdout.contains("exited with status 0"), "{}", ran.stdout);
}

fn misuse(pypy: PyPy) {
    let path = pypy.path();
    let (pypy, other) = (path.to_str().unwrap(), format!("async-profiler={}", path.display()));
    let asleep = ["--after", "0.5", "--stops", "5", "--", pypy, "-E", "-c", "import time; time.sleep(1)"];
    let refuses = |unwinder, rest: &[&str], message| {
        run([&["trace", "--unwinder", unwinder], rest].concat()).complains(2, message);
    };
    run(["run", "frames/leaf", "--unwinder", "vmprof"]).complains(2, "only `trace` can grade it");
    refuses("vmprof", &["--after", "0.1", "--", "sleep", "2"], "vmprof needs PyPy");
    refuses("vmprof", &asleep, "vmprof was not running at any stop");
    refuses("vmprof", &["--unwinder", "vmprof=native", "--", pypy], "only one profiler");
    refuses("async-profiler=missing.so", &["--", pypy], "cannot read async-profiler's library missing.so");
    refuses(&other, &["--", pypy], "is no libasyncProfiler.so");
}

/// Whatever its release gets wrong elsewhere, it has a rule for every instruction of the vtable stubs.
fn async_profiler(jdk: Jdk, library: &str) {
    let (build, profiler) = (Build::new(jdk.arch), format!("async-profiler={library}"));
    let (java, classes) = (jdk.tool("java").display().to_string(), classes(&build, &["Calls"]));
    let command = [&java, "-XX:CompileCommand=exclude,Calls::spread", "-cp", &classes, "Calls"];
    let [core, graded] = beside_core(1, &profiler, &["--after", "4", "--stops", "10000"], &command);
    assert_eq!(core["frames"]["exact"], 10_000);
    assert_eq!([&graded["frames"]["unknown"], &graded["frames"]["unclaimed"]], [0, 0]);
    assert!(count(&graded["frames"]["exact"]) > 8000, "{}", graded["frames"]);
    assert_ne!(graded["about"]["version"], "unknown");
    let within =
        |module| graded["modules"].as_array().unwrap().iter().find(|it| it["module"] == module).unwrap();
    assert_eq!(within("[vtable chunks]")["frames"]["exact"], within("[vtable chunks]")["stops"]);
    // It has none for the adapters.
    assert!(count(&within("[I2C/C2I adapters]")["frames"]["wrong"]) > 0);

    run(["run", "frames/leaf", "--unwinder", &profiler]).complains(2, "only `trace` can grade it");
    run(["trace", "--unwinder", &profiler, "--after", "0.1", "--", "sleep", "2"])
        .complains(2, "needs a HotSpot JVM");
}
