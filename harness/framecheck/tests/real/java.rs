//! `framecheck trace` on real JVMs.

use std::fs;

use framecheck_recording::Arch;
use serde_json::Value;

use crate::build::Build;
use crate::jdk::{Jdk, classes, library};
use crate::support::{Ran, Trials, framecheck, is_thorough, results};

/// Stops in a nightly trial of JDK 17. Others take only as many as their mechanism needs.
const FULL: u64 = 200_000;
const BRIEF: u64 = 40_000;

struct Workload {
    name: &'static str,
    class: &'static str,
    flags: &'static [&'static str],
    /// Kinds of code, and events, that must be among what was stepped.
    shows: &'static [&'static str],
    stops: u64,
    /// The first JDK that can run it.
    since: u32,
}

const fn workload(name: &'static str, class: &'static str, shows: &'static [&'static str]) -> Workload {
    Workload { name, class, flags: &[], shows, stops: BRIEF, since: 8 }
}

const ADAPTERS: &str = "[I2C/C2I adapters]";

static WORKLOADS: &[Workload] = &[
    workload("virtual-and-interface-calls", "Calls", &["[C2]", "[vtable chunks]"]),
    Workload {
        flags: &["-XX:CompileCommand=exclude,Calls::spread"],
        ..workload("mixed-tiers", "Calls", &[ADAPTERS, "interpreter-call"])
    },
    workload("lambdas-and-method-handles", "Handles", &["[C2]", "[native wrappers]"]),
    workload("exceptions", "Exceptions", &["throw", "[ExceptionBlob]"]),
    workload("reflection-compiled", "Reflection", &["[C2]"]),
    Workload {
        flags: &["-Dsun.reflect.inflationThreshold=2147483647", "-Djdk.reflect.useNativeAccessorOnly=true"],
        stops: 100_000,
        ..workload("reflection-through-the-vm", "Reflection", &["libjava.so", ADAPTERS, "throw"])
    },
    workload("library", "Library", &["[C2]"]),
    Workload {
        flags: &["-XX:TieredStopAtLevel=1"],
        ..workload("c1-calls", "Calls", &["[C1]", "[vtable chunks]"])
    },
    Workload {
        flags: &["-XX:TieredStopAtLevel=1"],
        stops: 100_000,
        ..workload("c1-exceptions", "Exceptions", &["[C1]", "throw"])
    },
    Workload {
        flags: &["-XX:TieredStopAtLevel=1"],
        ..workload("c1-in-an-initialiser", "Initialiser", &["[C1]"])
    },
    Workload {
        flags: &["-Xint"],
        ..workload("interpreter-handles", "Handles", &["[MethodHandles adapters]"])
    },
    Workload {
        flags: &["-Xint"],
        stops: 100_000,
        ..workload("interpreter-exceptions", "Exceptions", &["interpreter-call", "throw"])
    },
    Workload { stops: FULL, ..workload("osr", "Replacement", &["osr"]) },
    Workload {
        stops: FULL,
        ..workload("deoptimization", "Deoptimization", &["patched-return", "[UncommonTrapBlob]"])
    },
    Workload { flags: &["-XX:+PreserveFramePointer"], ..workload("frame-pointers", "Calls", &["[C2]"]) },
    workload("jni", "Native", &["[native wrappers]", "native.so", "throw"]),
    Workload { flags: &["-XX:+UseG1GC"], ..workload("safepoints-g1", "Safepoints", &["[SafepointBlob]"]) },
    Workload {
        flags: &["-XX:+UseParallelGC"],
        ..workload("safepoints-parallel", "Safepoints", &["[SafepointBlob]"])
    },
    Workload {
        flags: &["-XX:+UnlockExperimentalVMOptions", "-XX:+UseZGC"],
        since: 11,
        ..workload("safepoints-z", "Safepoints", &["[SafepointBlob]"])
    },
    Workload { since: 21, ..workload("virtual-threads", "Virtual", &["yield", "thaw"]) },
];

pub fn add(trials: &mut Trials) {
    for (jdk, workload) in Jdk::native().into_iter().chain(Jdk::emulated()).flat_map(|jdk| {
        // QEMU cannot map the Z collector's heap, and 32-bit arm has no such collector.
        let runs = move |it: &&Workload| {
            // Debian's armhf server JVM compiles with C2 whatever tier is asked for.
            let has_compiler = jdk.arch != Arch::Arm || !it.shows.contains(&"[C1]");
            it.since <= jdk.version && has_compiler && (jdk.arch == Arch::HOST || it.name != "safepoints-z")
        };
        WORKLOADS.iter().filter(runs).map(move |workload| (jdk, workload))
    }) {
        jdk.add(trials, workload.name, move || meets_the_bar(jdk, workload));
    }
    let jdk = Jdk { version: 17, arch: Arch::HOST };
    jdk.add(trials, "the-control-fails", move || control(jdk));
    jdk.add(trials, "a-missing-field-is-named", move || missing_field(jdk));
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

fn has_shown(result: &Value, wanted: &str) -> bool {
    let modules = result["modules"].as_array().unwrap();
    result["events"].get(wanted).is_some() || modules.iter().any(|counts| counts["module"] == wanted)
}

/// A busy machine may not have compiled the workload in time, or may be stepping the
/// compiler, and QEMU may lose its thread. So it may be traced again after a longer wait, and each trace must pass.
fn meets_the_bar(jdk: Jdk, workload: &Workload) {
    let (build, is_native) = (Build::new(jdk.arch), jdk.arch == Arch::HOST);
    let (json, classes) = (build.path("results.json"), classes(&build, &[workload.class]));
    let argument = (workload.class == "Native").then(|| library(&build, jdk.arch, "native"));
    let stops = match workload.stops {
        _ if is_thorough() && is_native && jdk.version == 17 => FULL,
        // A step under QEMU takes ten times as long.
        stops @ ..FULL if !is_native => stops * 2 / 5,
        stops => stops,
    };
    let mut last = String::new();
    for wait in if is_native { ["3", "6", "12", "24"] } else { ["10", "20", "40", "80"] } {
        let mut command = framecheck();
        command.args(["trace", "--json", &json, "--after", wait, "--stops", &stops.to_string(), "--"]);
        command.arg(jdk.tool("java"));
        if !is_native {
            // At each step QEMU visits every page that the program has reserved.
            command.args(["-Xmx32m", "-XX:MaxMetaspaceSize=32m"]).env("MALLOC_ARENA_MAX", "1");
        }
        command.args(workload.flags).args(["-cp", &classes, workload.class]).args(&argument);
        let ran = Ran::of(&mut command);
        if ran.stderr.contains("a second thread has stopped") {
            last = ran.stderr;
            continue;
        }
        assert!(ran.status < 2, "{}{}", ran.stdout, ran.stderr);
        let result = &serde_json::from_slice::<Value>(&fs::read(&json).unwrap()).unwrap()["results"][0];
        let [exact, truncated, unknown] =
            ["exact", "truncated", "unknown"].map(|name| count(&result["frames"][name]));
        let allowed = if is_native { 1 } else { 10 };
        assert!(
            exact + truncated + unknown == stops
                && truncated * 1000 <= (exact + truncated) * allowed
                && unknown * 100 <= stops,
            "{}",
            ran.stdout
        );
        assert_eq!([&result["runtime"], &result["version"]], ["hotspot", &jdk.version.to_string()]);
        if workload.shows.iter().all(|wanted| has_shown(result, wanted)) {
            let distinct: u64 = result["instructions"].as_object().unwrap().values().map(count).sum();
            let (Jdk { arch, version }, name, handover) = (jdk, workload.name, &result["handover"]);
            let counts =
                format!("{exact} exact, {truncated} truncated, {unknown} unknown, {handover} in handovers");
            return println!("{arch} jdk{version} {name}: {counts}, {distinct} distinct");
        }
        last = format!("{}{}", ran.stdout, result["events"]);
    }
    panic!("not all of {:?} was stepped:\n{last}", workload.shows);
}

fn control(jdk: Jdk) {
    let build = Build::new(jdk.arch);
    let (java, classes) = (jdk.tool("java").display().to_string(), classes(&build, &["Calls"]));
    let options = ["--unwinder", "frame-pointer", "--after", "1", "--stops", "5000", "--"];
    let (results, _) =
        results(1, "trace", &[&options[..], &[&java, "-Xint", "-cp", &classes, "Calls"]].concat());
    assert!(count(&results[0]["frames"]["wrong"]) > 1000, "{}", results[0]["frames"]);
}

/// A copy of the JVM in whose tables one field has another name.
fn missing_field(jdk: Jdk) {
    let build = Build::new(jdk.arch);
    let (mut library, name) =
        (fs::read(jdk.tool("../lib/server/libjvm.so")).unwrap(), b"\0_orig_pc_offset\0");
    let at = library.windows(name.len()).position(|bytes| bytes == name).unwrap();
    library[at + 2] = b'X';
    let folder = build.path("server");
    fs::create_dir(&folder).unwrap();
    fs::write(format!("{folder}/libjvm.so"), library).unwrap();
    let mut command = framecheck();
    command.args(["trace", "--after", "1", "--stops", "100", "--"]).arg(jdk.tool("java"));
    command
        .args([&format!("-XXaltjvm={folder}"), "-Dsun.java.launcher.is_altjvm=true"])
        .env("JAVA_HOME", jdk.tool(".."));
    let ran = Ran::of(command.args(["-cp", &classes(&build, &["Calls"]), "Calls"]));
    assert!(
        !ran.complains(2, "libjvm.so: the JVM's vmStructs tables lack nmethod::_orig_pc_offset")
            .stdout
            .contains("exact")
    );
}
