//! The HotSpot adapter's scopes against what the JVM tells a JVMTI agent.

use std::fs;
use std::ops::ControlFlow;

use framecheck::unwinder::{Core, Target};
use framecheck_core::{Address, Cache, Context, Pc, Precision, Runtime, Walk};
use framecheck_hotspot::{HotSpot, Text};
use framecheck_recording::Stop;
use framecheck_trace::{Launch, Start, step_program};

use crate::build::Build;
use crate::jdk::{Jdk, classes, library};
use crate::support::Trials;

const WORKLOADS: [&str; 4] = ["Calls", "Handles", "Exceptions", "Library"];

pub fn add(trials: &mut Trials) {
    for jdk in Jdk::native() {
        jdk.add(trials, "scopes-equal-jvmti", move || compare(jdk));
    }
}

/// A class's name without the number that tells one hidden class from another, which
/// JVMTI spells in its own way.
fn plain(class: &str) -> &str {
    let class = class.split(['.', '+']).next().unwrap();
    class
        .rsplit_once('/')
        .filter(|(_, last)| last.starts_with(|c: char| c.is_ascii_digit()))
        .map_or(class, |(name, _)| name)
}

/// The frames at `pc`, as the agent writes them.
fn decode(jvm: &HotSpot, stop: &Stop<'_>, cache: &mut Cache, pc: u64) -> Vec<String> {
    let (memory, (arch, top), runtimes) = (Target(stop.memory), Core::context(stop), [jvm as &dyn Runtime]);
    let mut walk =
        Walk::new(arch, &runtimes, &memory, cache, Context { pc: Pc::returned(Address(pc)), ..top });
    let text = |text: Text| String::from_utf8_lossy(text.read(&memory, &mut [0; 4096]).unwrap()).into_owned();
    let mut frames = Vec::new();
    let precision = jvm.scopes(&memory, walk.next_frame().unwrap().unwrap(), &mut |scope| {
        let (method, bci) = (jvm.method(&memory, scope.function).unwrap(), scope.position.unwrap());
        let line = jvm.line(&memory, scope.function, bci).unwrap().map_or(-1, i64::from);
        let [class, name, signature] = [method.class, method.name, method.signature].map(text);
        frames.push(format!("{} {name} {signature} {bci} {line}", plain(&class)));
    });
    assert_eq!(precision, Ok(Precision::Exact), "at {pc:#x}");
    frames
}

fn compare(jdk: Jdk) {
    let build = Build::new(jdk.arch);
    let (records, classes) =
        (build.path("records"), classes(&build, &[&["Briefly"], &WORKLOADS[..]].concat()));
    let agent = format!("-agentpath:{}={records}", library(&build, jdk.arch, "inline_records"));
    // Other threads run on, and must not free what the agent has listed.
    let arguments = [&agent, "-XX:-MethodFlushing", "-cp", &classes, "Briefly"].into_iter().chain(WORKLOADS);
    let launch = Launch {
        program: jdk.tool("java").into(),
        arguments: arguments.map(Into::into).collect(),
        start: Start::Function("strfry".into()),
        stops: 1,
        record_kinds: Vec::new(),
    };
    let (mut compared, mut deepest) = (0, 0);
    step_program(&launch, &mut |seen| {
        let (jvm, mut cache) = (Core::hotspot(&seen.stop).unwrap().unwrap(), Cache::new());
        for line in String::from_utf8_lossy(&fs::read(&records).unwrap()).lines() {
            let (pc, frames) = line.split_once('\t').unwrap();
            let expected = frames.split('\t').map(|frame| {
                let (class, rest) = frame.strip_prefix('L').and_then(|frame| frame.split_once("; ")).unwrap();
                format!("{} {rest}", plain(class))
            });
            let decoded = decode(&jvm, &seen.stop, &mut cache, u64::from_str_radix(pc, 16).unwrap());
            assert_eq!(decoded, expected.collect::<Vec<_>>(), "at {pc}");
            (compared, deepest) = (compared + 1, deepest.max(decoded.len()));
        }
        ControlFlow::Break(())
    })
    .unwrap();
    assert!(compared > 2000 && deepest > 3, "{compared} records, the deepest of {deepest} frames");
    println!("jdk{}: {compared} records agree, the deepest of {deepest} frames", jdk.version);
}
