//! A replay of cases gives what their run gave.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use framecheck_recording::Arch;
use serde_json::Value;

use crate::support::{Ran, Trials, beside, framecheck, results, root, run, runner};
use crate::{Folder, kept};

/// Between them they have values, a call path, handovers, and code that is replaced.
const MECHANISMS: &str = "safepoints/spills exceptions/retry code/reuse \
    --runtime llvm --runtime pypy --runtime dart@3 --runtime hotspot@17";
const ONE_CASE: &str = "frames/leaf --runtime llvm";

pub fn add(trials: &mut Trials) {
    for arch in Arch::ALL {
        let cases = if runner().is_some() { ONE_CASE } else { MECHANISMS };
        let built_in = move || compare(arch, cases, &["core", "frame-pointer", "framehop"], &[]);
        trials.add_for(arch, format!("{arch}::replay::built-in-unwinders"), &[], built_in);
        let name = format!("{arch}::replay::a-plug-in-and-peers");
        match runner() {
            Some(_) => trials.skip(name, "the host's build runs these for every architecture"),
            None => {
                trials.add_for(arch, name, &["python3", "gdb-multiarch", "eu-stack"], move || others(arch))
            }
        }
    }
    trials.add("replay::format-1-still-opens", &[], format_1);
    trials.add("replay::takes-the-options-of-run", &[], options);
    trials.add("record::a-failed-run-leaves-the-old-file", &[], failed_run);
}

fn others(arch: Arch) {
    let script = root().join("plug-ins/frame_pointer.py");
    let python = Ran::of(Command::new("python3").args(["-c", "import sys; print(sys.executable)"])).exits(0);
    let plug_in =
        format!("exec:{}", shlex::try_join([python.stdout.trim(), script.to_str().unwrap()]).unwrap());
    compare(arch, ONE_CASE, &[&plug_in, "libdw", "gdb", "frame-pointer"], &["gdb-multiarch"]);
}

/// Grades `unwinders` live and in a replay, which has only `tools` on its `PATH`.
fn compare(arch: Arch, cases: &str, unwinders: &[&str], tools: &[&str]) {
    let folder = Folder::new();
    let [recording, live, replayed] = ["run.rec", "live.json", "replayed.json"].map(|name| folder.path(name));
    let cases = Vec::from_iter(cases.split_whitespace().chain(["--arch", arch.name()]));
    let unwinders = Vec::from_iter(unwinders.iter().flat_map(|name| ["--unwinder", name]));
    run([&["run", "--json", &live, "--record", &recording], &cases[..], &unwinders].concat()).exits(1);
    if !tools.is_empty() {
        // What a recording holds must not depend on who was graded.
        run([&["run", "--record", &recording], &cases[..]].concat()).exits(0);
    }

    let mut replay = framecheck();
    if runner().is_none() {
        tools.iter().for_each(|tool| symlink(beside(tool, tool), folder.path(tool)).unwrap());
        replay.env("PATH", folder.path(""));
    }
    Ran::of(replay.args(["replay", &recording, "--json", &replayed]).args(unwinders)).exits(1);
    assert_eq!(fs::read_to_string(replayed).unwrap(), fs::read_to_string(live).unwrap());
}

fn format_1() {
    let then: Value = serde_json::from_slice(&fs::read(kept("json")).unwrap()).unwrap();
    let (now, _) = results(0, "replay", &[kept("rec").to_str().unwrap()]);
    assert_eq!(now.len(), then["results"].as_array().unwrap().len());
    for (now, then) in now.iter().zip(then["results"].as_array().unwrap()) {
        // Results may gain fields.
        then.as_object().unwrap().iter().for_each(|(field, value)| assert_eq!(now[field], *value, "{field}"));
    }
    let (peers, _) =
        results(0, "replay", &[kept("rec").to_str().unwrap(), "--unwinder", "framehop", "--runtime", "llvm"]);
    assert!(peers.iter().any(|result| result["frames"]["exact"] == result["stops"]), "{peers:?}");
}

fn options() {
    let (folder, recording) = (Folder::new(), kept("rec").display().to_string());
    let [known, junit] = ["known.toml", "junit.xml"].map(|name| folder.path(name));
    let replay = |more: &[&str]| {
        run([&["replay", &recording, "--runtime", "llvm", "--unwinder", "frame-pointer", "-j", "2"], more]
            .concat())
    };
    let failed = replay(&["--junit", &junit]).exits(1);
    assert!(fs::read_to_string(&junit).unwrap().contains("<failure"));
    let again = failed.stdout.lines().find_map(|line| line.strip_prefix("  again: framecheck ")).unwrap();
    assert_eq!(
        run(shlex::split(again).unwrap()).exits(1).stdout.lines().next(),
        failed.stdout.lines().next()
    );
    replay(&["--expect", &known, "--update"]).exits(0);
    replay(&["--expect", &known]).exits(0);
    replay(&["--case", "no/such"]).complains(2, "no recorded run");

    let (twice, _) = results(0, "replay", &[&recording, &recording, "--runtime", "llvm", "--arch", "x86_64"]);
    assert!(twice.len() == 2 && twice[0] == twice[1]);
    fs::copy(&recording, &junit).unwrap();
    run(["replay", &junit, "--json", &junit]).complains(2, "both as a recording and for results");
}

fn failed_run() {
    let folder = Folder::new();
    let recording = folder.path("run.rec");
    fs::write(&recording, "old").unwrap();
    run(["run", "frames/leaf", "--record", &recording, "--unwinder", "exec:/no/such"])
        .complains(2, "cannot start");
    assert_eq!(fs::read_to_string(&recording).unwrap(), "old");
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 1);
    run(["run", "frames/leaf", "--record", &folder.path("no/such")]).complains(2, "cannot write");
}
