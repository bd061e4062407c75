//! `--unwinder exec:`: the examples, and plug-ins that misbehave.

use framecheck_recording::Arch;
use serde_json::{Value, json};

use crate::build::{Build, HOST_BUILD, cc};
use crate::support::{Trials, results, root, run, runner};

/// It keeps frame pointers, so the examples are exact at most of its stops.
const CASE: [&str; 3] = ["frames/frame-pointer", "--runtime", "llvm"];

pub fn add(trials: &mut Trials) {
    let all = [
        ("the-c-example-equals-the-built-in-walker", "c++", c_example as fn()),
        ("a-failure-is-the-verdict-of-its-own-stop", "cc", failures),
        ("a-failure-in-a-real-program-is-too", "cc", failures_in_a_trace),
        ("one-that-never-answers-ends-the-run", "cc", never_answers),
        ("one-behind-a-wrapper-is-ended-too", "sh", wrapped),
        ("only-what-is-claimed-is-judged", "cc", claims),
        ("one-that-cannot-start-is-named", "cc", cannot_start),
        ("the-python-example-equals-the-built-in-walker", "python3", python_example),
    ];
    for (name, tool, test) in all {
        let name = format!("{}::plug-ins::{name}", Arch::HOST);
        if runner().is_some() {
            trials.skip(name, HOST_BUILD);
        } else if tool == "python3" && Arch::HOST != Arch::X86_64 {
            trials.skip(name, "the Python example claims only x86_64");
        } else {
            trials.add(name, &[cc(Arch::HOST), tool], test);
        }
    }
}

fn exec(words: &[&str]) -> String {
    format!("exec:{}", shlex::try_join(words.iter().copied()).unwrap())
}

fn example(name: &str) -> String {
    root().join("plug-ins").join(name).display().to_string()
}

/// Equal verdicts at each instruction show that the plug-in has had the right memory.
fn equals_the_built_in_walker(build: &Build, plug_in: &str) {
    let (both, program) =
        (["--unwinder", "frame-pointer", "--unwinder", plug_in], build.c("frames", &["-O0"]));
    let cases = ["frames/mixed", "frames/large", "recursion/deep", "exceptions/mixed", "tiers/adapters"];
    for (command, rest) in [("run", &cases[..]), ("trace", &["--stops", "3000", "--", &program])] {
        let (results, _) = results(1, command, &[&both, rest].concat());
        for [own, other] in results.as_chunks().0 {
            assert!(
                own["unwinder"] == "frame-pointer"
                    && other["unwinder"].as_str().unwrap().ends_with("-example")
            );
            assert_eq!(
                [&own["frames"], &own["failures"]],
                [&other["frames"], &other["failures"]],
                "{}",
                own["case"]
            );
        }
        assert!(
            results.iter().any(|result| result["frames"]["exact"] != 0 || result["frames"]["truncated"] != 0)
        );
    }
}

fn c_example() {
    let (build, strict) = (Build::new(Arch::HOST), ["-O2", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]);
    let source = example("frame_pointer.c");
    build.make("as-c++", "c++", &[&strict[..], &["-xc++", &source]].concat());
    let program = build.make("with a space", cc(Arch::HOST), &[&strict[..], &["-std=c99", &source]].concat());
    equals_the_built_in_walker(&build, &exec(&[&program]));
}

fn python_example() {
    equals_the_built_in_walker(&Build::new(Arch::HOST), &exec(&["python3", &example("frame_pointer.py")]));
}

/// Grades `cases/real/c/plug_in.c`, and returns its result and what was printed.
fn grade(program: &str, fault: &[&str], status: i32, command: &str, rest: &[&str]) -> (Value, String) {
    let options = ["--timeout", "1", "--all-failures", "--unwinder", &exec(&[&[program], fault].concat())];
    let (mut results, ran) = results(status, command, &[&options, rest].concat());
    assert!(!ran.stdout.contains('\x1b'));
    (results.remove(0), ran.stdout)
}

/// Only the stop `at` may fare otherwise than in `usual`.
fn check_one_stop(usual: &Value, spoiled: &Value, verdict: &str, at: u64) {
    let change =
        |name: &str| spoiled["frames"][name].as_i64().unwrap() - usual["frames"][name].as_i64().unwrap();
    let changes = ["exact", "truncated", "wrong", "crash", "timeout", "unknown"].map(change);
    assert!(
        change(verdict) == 1 && changes.iter().map(|it| it.abs()).sum::<i64>() == 2,
        "{}",
        spoiled["frames"]
    );
    assert!(
        spoiled["failures"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["verdict"] == verdict && it["first_stop"] == at)
    );
}

fn failures() {
    let build = Build::new(Arch::HOST);
    let program = build.c("plug_in", &[]);
    let (usual, _) = grade(&program, &["none"], 1, "run", &CASE);
    let has_failed = |stop| usual["failures"].as_array().unwrap().iter().any(|it| it["first_stop"] == stop);
    let at = (12..).find(|stop| !has_failed(*stop)).unwrap();
    for (fault, verdict, why) in [
        ("crash", "crash", "SIGABRT"),
        ("exit", "crash", "exit status: 0"),
        ("hang", "timeout", "no answer in time"),
        ("close", "timeout", "no answer in time"),
        ("flood", "crash", "`debuggin` starts no message"),
        ("flood-reads", "crash", "asks for memory"),
        ("huge", "crash", "over the limit"),
        ("count", "crash", "too short"),
        ("number", "crash", "it answers stop"),
        ("lie", "wrong", "(outermost)"),
    ] {
        let (spoiled, text) = grade(&program, &[fault, &at.to_string()], 1, "run", &CASE);
        check_one_stop(&usual, &spoiled, verdict, at);
        assert!(text.contains(why) && text.contains(&format!("{program} {fault}")), "{text}");
    }
}

fn failures_in_a_trace() {
    let builds = [(); 2].map(|()| Build::new(Arch::HOST));
    let (program, traced) = (builds[0].c("plug_in", &[]), builds[1].c("frames", &["-O0"]));
    let rest = ["--stops", "500", "--", &traced];
    let (usual, _) = grade(&program, &["none"], 1, "trace", &rest);
    for (fault, verdict) in [("crash", "crash"), ("hang", "timeout"), ("flood-reads", "timeout")] {
        check_one_stop(&usual, &grade(&program, &[fault, "100"], 1, "trace", &rest).0, verdict, 100);
    }
}

fn never_answers() {
    let build = Build::new(Arch::HOST);
    let hangs = exec(&[&build.c("plug_in", &[]), "hang"]);
    run([&["run", "--timeout", "0.05", "--unwinder", &hangs][..], &CASE].concat())
        .complains(2, "has failed at every stop");
}

/// An orphan would keep the pipe for standard error open, and this would wait for ever.
fn wrapped() {
    let build = Build::new(Arch::HOST);
    let wrapper = exec(&["sh", "-c", "\"$0\" hang 12; echo ended $? >&2", &build.c("plug_in", &[])]);
    run([&["run", "--timeout", "1", "--unwinder", &wrapper][..], &CASE].concat()).complains(1, "ended 0");
}

fn claims() {
    let build = Build::new(Arch::HOST);
    let program = build.c("plug_in", &[]);
    let frames = |fault, status| grade(&program, &[fault], status, "run", &CASE).0["frames"].clone();
    let usual = frames("none", 1);
    assert!(usual["exact"] != 0 && frames("wrong-sp", 1)["exact"] == 0);
    assert!(frames("no-sp", 1)["exact"].as_u64() >= usual["exact"].as_u64());
    let at_calls = frames("calls", 0);
    assert!(
        at_calls["exact"] != 0 && at_calls["unclaimed"].as_u64() > at_calls["exact"].as_u64(),
        "{at_calls}"
    );
    let (foreign, _) = grade(&program, &["arm"], 3, "run", &CASE);
    assert_eq!(foreign["frames"]["unclaimed"], foreign["stops"]);
    let inlined = |fault| grade(&program, &[fault], 1, "run", &CASE).0["inlined"].clone();
    assert!(inlined("inlined")["wrong"] != 0 && inlined("none")["wrong"] == json!(0));
}

fn cannot_start() {
    let build = Build::new(Arch::HOST);
    let program = build.c("plug_in", &[]);
    for (command, why) in [
        ("exec:", "is no command"),
        ("exec:'open", "a quote is not closed"),
        ("exec:/no/such/program", "cannot start the plug-in `/no/such/program`: No such file"),
        ("exec:true", "it ended with exit status: 0"),
        ("exec:yes", "starts no message"),
        (&exec(&[&program, "version"]), "it speaks version 2"),
        ("cor", "expected one of: core"),
    ] {
        run([&["run", "--unwinder", command][..], &CASE].concat()).complains(2, why);
    }
    let twins = ["none", "lie"].map(|fault| exec(&[&program, fault]));
    run([&["run", "--unwinder", &twins[0], "--unwinder", &twins[1]][..], &CASE].concat())
        .complains(2, "are both named");
}
