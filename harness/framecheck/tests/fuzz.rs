//! `framecheck fuzz`.

mod support;

use std::fs;

use framecheck_recording::Arch;
use support::{Trials, is_thorough, results, run, runner};

/// Without an emulator, and with one.
const PROGRAMS: [[u64; 2]; 2] = [[200, 24], [100_000, 10_000]];

fn the_core_is_exact(arch: Arch) {
    let (folder, is_emulated) = (tempfile::tempdir().unwrap(), arch != Arch::HOST || runner().is_some());
    let programs = PROGRAMS[usize::from(is_thorough())][usize::from(is_emulated)];
    let options = [
        "--arch",
        arch.name(),
        "--programs",
        &programs.to_string(),
        "--out",
        folder.path().to_str().unwrap(),
    ];
    let (results, _) = results(0, "fuzz", &options);
    assert_eq!(results.len() as u64, programs);
    assert!(results.iter().all(|result| result["frames"]["exact"] == result["stops"]));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn a_failure_shrinks_to_a_case_that_run_accepts() {
    let folder = tempfile::tempdir().unwrap();
    let (out, cell) = (folder.path().join("größe 1"), ["--runtime", "llvm", "--unwinder", "frame-pointer"]);
    let fuzz = |jobs| {
        results(
            1,
            "fuzz",
            &[&cell[..], &["--failures", "2", "-j", jobs, "--out", out.to_str().unwrap()]].concat(),
        )
    };
    let (first, ran) = fuzz("1");
    assert_eq!((first.len(), &first), (2, &fuzz("3").0));
    assert_eq!(fs::read_dir(&out).unwrap().count(), 2);

    let path = out.join("fuzz-0-1.kdl");
    assert_eq!(fs::read_to_string(&path).unwrap(), "fn main { }\n");
    run([&["run", path.to_str().unwrap()], &cell[..]].concat()).exits(1);
    let again = ran.stdout.lines().find_map(|line| line.strip_prefix("  again: framecheck ")).unwrap();
    run(shlex::split(again).unwrap()).exits(1);

    fs::write(&path, "mine").unwrap();
    assert!(fuzz("1").1.stdout.contains("fuzz-0-1-2.kdl"));
    assert_eq!(fs::read_to_string(&path).unwrap(), "mine");
}

fn known_failures_do_not_stop_it() {
    let folder = tempfile::tempdir().unwrap();
    let [known, out] = ["known.toml", ""].map(|name| folder.path().join(name).display().to_string());
    let options =
        ["--runtime", "llvm", "--unwinder", "frame-pointer", "--expect", &known, "--out", &out, "--programs"];
    results(0, "fuzz", &[&options[..], &["3", "--update"]].concat());
    assert_eq!(results(1, "fuzz", &[&options[..], &["9"]].concat()).0.len(), 4);
    run(["fuzz", "--programs", "0"]).complains(2, "1..=1000000");
    run(["fuzz", "--out", &known]).complains(2, "cannot make");
    run(["fuzz", "--unwinder", "exec:/no/such", "--out", &out]).complains(2, "cannot start");
}

fn main() {
    let mut trials = Trials::default();
    for arch in Arch::ALL {
        trials
            .add_for(arch, format!("{arch}::fuzz::the-core-is-exact"), &[], move || the_core_is_exact(arch));
    }
    trials.add(
        "fuzz::a-failure-shrinks-to-a-case-that-run-accepts",
        &[],
        a_failure_shrinks_to_a_case_that_run_accepts,
    );
    trials.add("fuzz::known-failures-do-not-stop-it", &[], known_failures_do_not_stop_it);
    trials.run()
}
