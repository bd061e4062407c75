//! Exported cores, in the tools that they are for.

use std::fs;
use std::process::Command;

use framecheck::Recording;
use framecheck::unwinder::Core;
use framecheck_recording::{Arch, Memory, Segment};
use framecheck_synth::DIALECTS;
use framecheck_trace::{Stepper, step_image};
use object::{Object, ObjectSegment};
use serde_json::Value;

use crate::support::{Ran, Trials, built_in, is_installed, results, run, runner};
use crate::{Folder, kept};

/// The programs that the printed commands start, as they are installed.
pub fn debuggers() -> [&'static str; 3] {
    ["gdb-multiarch", if is_installed("lldb") { "lldb" } else { "lldb-19" }, "eu-stack"]
}

pub fn add(trials: &mut Trials) {
    for arch in Arch::ALL {
        let name = format!("{arch}::export::opens-in-gdb-lldb-and-eu-stack");
        match runner() {
            Some(_) => trials.skip(name, "the host's build runs these for every architecture"),
            None => trials.add_for(arch, name, &debuggers(), move || opens(arch)),
        }
    }
    trials.add("export::has-all-the-memory-of-the-stop", &[], all_memory);
    trials.add("export::needs-one-run-and-one-of-its-stops", &[], mistakes);
    let name = "export::gives-both-stacks-of-a-handover";
    match runner() {
        Some(_) => trials.skip(name, "it exports every stop of a run, which is slow in an emulator"),
        None => trials.add(name, &[], handover),
    }
}

pub fn expected(folder: &str) -> Value {
    serde_json::from_slice(&fs::read(format!("{folder}/expected.json")).unwrap()).unwrap()
}

fn number(hexadecimal: &str) -> Option<u64> {
    u64::from_str_radix(hexadecimal.strip_prefix("0x")?, 16).ok()
}

/// Exports a stop, runs each command that is printed, and checks the pcs of its backtrace.
/// Returns the expected frames. Without DWARF, `eu-stack` can find only the newest.
pub fn open_in_each(arguments: &[&str], has_dwarf: bool) -> Vec<Value> {
    let folder = Folder::new();
    let out = folder.path("a folder");
    let printed = run([&["export"], arguments, &[&out]].concat()).exits(0).stdout;
    let frames = expected(&out)["frames"].as_array().unwrap().clone();
    let pcs = Vec::from_iter(frames.iter().map(|frame| number(frame["pc"].as_str().unwrap()).unwrap()));
    let commands =
        Vec::from_iter(printed.split_once("Open it with:\n").unwrap().1.lines().filter_map(shlex::split));
    assert_eq!((&commands[0], commands.len()), (&vec!["cd".into(), out.clone()], 4));
    // gdb leaves out the pc of a frame that is at the start of a line.
    let gdb = ["-nx", "-batch", "-iex", "set print frame-info location-and-address"];
    let batch: [&[&str]; 3] = [&gdb, &["--no-lldbinit", "--batch"], &[]];
    for ((debugger, batch), words) in debuggers().into_iter().zip(batch).zip(&commands[1..]) {
        assert!(debugger.starts_with(&words[0]));
        let mut command = Command::new(debugger);
        let ran =
            Ran::of(command.current_dir(&out).env_remove("DEBUGINFOD_URLS").args(batch).args(&words[1..]));
        let backtrace = &ran.stdout[ran.stdout.rfind("#0").unwrap_or(0)..];
        let found = Vec::from_iter(
            backtrace
                .lines()
                .filter_map(|line| number(line.split_whitespace().find(|word| word.starts_with("0x"))?)),
        );
        let wanted = if has_dwarf || debugger != "eu-stack" { &pcs[..] } else { &pcs[..1] };
        assert_eq!(found, wanted, "{debugger}:\n{}\n{}\n{printed}", ran.stdout, ran.stderr);
    }
    frames
}

/// The stop at which `frame-pointer` first fails in `function`.
fn first_failure(cell: &[&str], function: &str) -> String {
    let (results, _) = results(1, "run", &[cell, &["--unwinder", "frame-pointer"]].concat());
    let failures = results[0]["failures"].as_array().unwrap().iter();
    let own = failures.filter(|failure| failure["at"].as_str().unwrap().contains(function));
    own.map(|failure| failure["first_stop"].as_u64().unwrap()).min().unwrap().to_string()
}

fn opens(arch: Arch) {
    for runtime in ["llvm", "hotspot@17"] {
        let cell = ["frames/leaf", "--arch", arch.name(), "--runtime", runtime];
        let frames = open_in_each(&[&cell[..], &["--stop", &first_failure(&cell, "leaf+")]].concat(), true);
        let places = Vec::from_iter(frames.iter().map(|frame| frame["at"].as_str().unwrap()));
        assert!(places[0].contains("leaf+") && places[1].contains("main+"), "{places:?}");
    }
}

fn all_memory() {
    const STOP: u64 = 60;
    let (folder, case) = (Folder::new(), "frames/probes-unrolled");
    run(["export", case, &folder.path(""), "--runtime", "hotspot@17", "--stop", &STOP.to_string()]).exits(0);
    let core = fs::read(folder.path("core")).unwrap();
    let core = object::File::parse(&*core).unwrap();
    let loads = Vec::from_iter(
        core.segments().map(|it| Segment { address: it.address(), bytes: it.data().unwrap().into() }),
    );

    let dialect = DIALECTS.iter().find(|it| it.to_string() == "hotspot@17").unwrap();
    let (image, mut stops) = (dialect.build(&built_in(case), Arch::HOST).unwrap().image, 0);
    let stepped = step_image(&image, Stepper::InProcess, &mut |seen| {
        stops += 1;
        let all = [&image.text, &image.data, &image.heap, &image.code].map(Segment::range);
        for range in all.into_iter().chain([image.stack.clone()]).filter(|it| stops == STOP && !it.is_empty())
        {
            let [mut live, mut saved] = [1, 2].map(|fill| vec![fill; (range.end - range.start) as usize]);
            seen.stop.memory.read(range.start, &mut live).unwrap();
            loads.iter().find_map(|load| load.read(range.start, &mut saved)).unwrap();
            assert!(live == saved, "{range:x?} differs");
        }
        std::ops::ControlFlow::Continue(())
    });
    assert!(stepped.is_ok() && stops >= STOP);
}

fn handover() {
    let (folder, path) = (Folder::new(), kept("rec"));
    let recording = Recording::open(&path, |run| run.runtime == "dart").unwrap();
    let run = &recording.runs()[0];
    let graded = recording.replay(run, &mut [Box::new(Core::default())], &|| {}).unwrap();
    let exported =
        (1..=run.stops).map(|stop| recording.export(run, stop, folder.0.path()).unwrap().expected.unwrap());
    let windows =
        exported.filter(|it| it.handover.as_ref().is_some_and(|after| after[0].pc == it.frames[0].pc));
    assert!(graded[0].handover > 0 && windows.count() as u64 == graded[0].handover);
}

fn mistakes() {
    let (folder, recording) = (Folder::new(), kept("rec").display().to_string());
    let export = |source: &str, more: &[&str]| run([&["export", source, &folder.path("out")], more].concat());
    export(&recording, &["--stop", "1"]).complains(2, "choose by --case, --arch and --runtime");
    export("frames/leaf", &["--stop", "1"]).complains(2, "hotspot@17]");
    export("frames/leaf", &["--stop", "1", "--runtime", "v8"]).complains(2, "has no run with that");
    for stop in ["0", "100000"] {
        export(&recording, &["--stop", stop, "--runtime", "llvm"]).complains(2, "has stops 1 to");
    }
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);
}
