//! `framecheck stack` on a real PyPy.

use std::fs;
use std::process::Command;

use framecheck_recording::Arch;
use serde_json::Value;

use crate::build::{Build, source};
use crate::pypy::PyPy;
use crate::stack::Running;
use crate::support::{Trials, is_thorough, run};

pub fn add(trials: &mut Trials) {
    for pypy in [PyPy::DEBIAN, PyPy::CONDA] {
        pypy.add(trials, "stack-agrees-with-the-programs-own", agrees);
        pypy.add(trials, "stack-corrects-the-records-of-bridges", branching);
    }
    PyPy::DEBIAN.add(trials, "stack-prints-ids-without-a-profile", without_a_profile);
}

fn start(pypy: PyPy, arguments: &[&str]) -> Running {
    Running::start(Command::new(pypy.path()).args(["-B", &source("pypy/parked.py")]).args(arguments))
}

fn python_frames(thread: &Value) -> &[Value] {
    thread["python"]["frames"].as_array().unwrap()
}

/// The program keeps its profile open, and prints what `sys._current_frames` says.
fn agrees(pypy: PyPy) {
    let build = Build::new(Arch::HOST);
    let program = start(pypy, &[&build.path("größe.prof"), "keep"]);
    let (threads, text) = (program.threads(), run(["stack", &program.pid()]).exits(0).stdout);
    let own = program.finish();
    assert_eq!(own.lines().count(), 4);
    for (id, expected) in own.lines().filter_map(|line| line.split_once(' ')) {
        let thread = threads.iter().find(|thread| thread["id"].as_u64() == id.parse().ok()).unwrap();
        let frames = python_frames(thread).iter().filter(|frame| frame["file"] == "parked.py");
        let actual: Vec<_> =
            frames.map(|it| format!("{}:{}", it["name"].as_str().unwrap(), it["line"])).collect();
        assert_eq!(actual.join(" "), expected, "{text}");
    }
    assert!(threads.iter().all(|thread| thread["truncated"].is_null()), "{text}");
    assert!(
        text.contains("größe(parked.py:") && text.contains("[jitted, in #") && text.contains("[interpreted]"),
        "{text}"
    );
}

fn without_a_profile(pypy: PyPy) {
    let build = Build::new(Arch::HOST);
    let (profile, damaged) = (build.path("profile"), build.path("damaged"));
    let program = start(pypy, &[&profile]);
    let (threads, pid) = (program.threads(), program.pid());
    let mut frames = threads.iter().flat_map(python_frames).peekable();
    assert!(frames.peek().is_some() && frames.all(|frame| frame["name"] == format!("#{}", frame["id"])));
    let with = |path: &str| run(["stack", &pid, "--vmprof", path]);
    assert!(with(&profile).exits(0).stdout.contains("größe(parked.py:"));

    let bytes = fs::read(&profile).unwrap();
    fs::write(&damaged, &bytes[..bytes.len() / 2]).unwrap();
    with(&damaged).exits(0);
    fs::write(&damaged, [&bytes[..40], &[99]].concat()).unwrap();
    with(&damaged).complains(2, "damaged: the vmprof profile has an unknown record, 99, at byte 40");
    with(&source("pypy/parked.py")).complains(2, "parked.py: not a vmprof profile");
    with(&build.path("absent")).complains(2, "cannot read");
    program.finish();
}

/// Most of its stops are in bridges whose records are out of step. Not all of those can be corrected.
fn branching(pypy: PyPy) {
    let (mut exact, mut all) = (0, 0);
    for seed in 0..if is_thorough() { 40 } else { 3 } {
        let (build, script) = (Build::new(Arch::HOST), source("pypy/branching.py"));
        let arguments = ["-B", &script, &build.path("profile"), &seed.to_string()];
        let mut program = Running::start(Command::new(pypy.path()).args(arguments));
        for _ in 0..12 {
            program.await_input();
            let threads = program.threads();
            let names: Vec<_> =
                python_frames(&threads[0]).iter().map(|it| it["name"].as_str().unwrap()).collect();
            let [ours, own] =
                [names.join(" "), program.ask()].map(|all| all.split(" main").next().unwrap().to_owned());
            if ours != own {
                println!("seed {seed}: {ours}, not {own}");
            }
            (exact, all) = (exact + u32::from(ours == own), all + 1);
        }
    }
    println!("{exact} of {all} stacks were exact");
    assert!(exact * 20 >= all * 19);
}
