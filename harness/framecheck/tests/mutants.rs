//! Each broken unwinder is caught by the case that it names, and most by random programs too.

mod support;

use std::fs;

use framecheck::unwinder::{Core, MUTANTS, Mutant, Unwinder};
use framecheck::{Aspect, Job, Outcome, dialects_named, run_case};
use framecheck_recording::Arch;
use framecheck_synth::Case;
use support::{Trials, built_in, is_thorough, run, runner};

/// Nothing in it is inlined, held, patched or deep.
const PLAIN: &str = "fn main frame=16 { work 1; safepoint }";

/// Those that are fuzzed by default: one for each runtime.
const QUICK: [&str; 4] = [
    "mutant:no-pc-minus-one",
    "mutant:ignores-epilogues",
    "mutant:assumes-a-whole-frame",
    "mutant:lists-roots-twice",
];
const LONGEST_SHRUNK: usize = 15;
const HOST_ONLY: &str = "the host's build grades the mutants on every architecture";

/// The core's outcome and the mutant's, on the same stops of the mutant's own cell.
fn grade(mutant: &'static Mutant, case: &Case) -> [Outcome; 2] {
    let catch = mutant.caught_by;
    let dialect = dialects_named(catch.runtime).unwrap()[0];
    let job = Job { name: catch.case, case, arch: catch.arch, dialect, detailed: false };
    let mut unwinders: [Box<dyn Unwinder>; 2] = [Box::new(Core::default()), mutant.make()];
    run_case(job, &mut unwinders, &|| {}).unwrap().outcomes.try_into().unwrap()
}

fn is_caught_by_its_case(mutant: &'static Mutant) {
    let catch = mutant.caught_by;
    let [core, broken] = grade(mutant, &built_in(catch.case));
    assert!(core.passed() && core.frames.exact == core.stops, "the core fails: {:?}", core.failures);
    let found = Vec::from_iter(broken.failures.iter().map(|it| (it.aspect, it.verdict)));
    assert!(!broken.passed() && found.contains(&(catch.aspect, catch.verdict)), "its failures: {found:?}");
    assert!(broken.frames.exact > 0, "it is never right");
    if catch.aspect != Aspect::Frames {
        assert_eq!(broken.frames.exact, broken.stops, "its machine frames are wrong too");
    }
    if catch.aspect == Aspect::Inlined && broken.inlined.exact == 0 {
        let [_, broken] = grade(mutant, &Case::parse("plain", PLAIN).unwrap());
        assert!(broken.inlined.exact > 0, "its inlined frames are never right");
    }
}

/// Whether `fuzz` catches it. If so, the shrunk case must be short, and fail for it alone.
fn is_caught_by_fuzzing(mutant: &Mutant) -> bool {
    let (folder, arch) = (tempfile::tempdir().unwrap(), mutant.caught_by.arch.name());
    let options = ["--arch", arch, "--unwinder", mutant.name, "--out", folder.path().to_str().unwrap()];
    let ran = run([&["fuzz", "--seed", "1", "--programs", "2000"][..], &options].concat());
    if ran.status == 0 {
        println!("{}: not caught", mutant.name);
        return false;
    }
    let report = ran.exits(1).stdout;
    let words = Vec::from_iter(report.split([' ', ',']).take(6));
    let ["program", number, "fails", "on", _, dialect] = words[..] else { panic!("{report}") };
    let shrunk = folder.path().join(format!("fuzz-1-{number}.kdl"));
    let lines = fs::read_to_string(&shrunk).unwrap().lines().count();
    println!("{}: program {number}, {lines} lines", mutant.name);
    assert!(lines <= LONGEST_SHRUNK, "{report}");
    for (unwinder, status) in [(mutant.name, 1), ("core", 0)] {
        run(["run", shrunk.to_str().unwrap(), "--arch", arch, "--runtime", dialect, "--unwinder", unwinder])
            .exits(status);
    }
    true
}

fn fuzzing_catches_a_few() {
    let quick = MUTANTS.iter().filter(|mutant| QUICK.contains(&mutant.name));
    assert_eq!(quick.filter(|mutant| is_caught_by_fuzzing(mutant)).count(), QUICK.len());
}

fn fuzzing_catches_four_in_five() {
    let caught = MUTANTS.iter().filter(|mutant| is_caught_by_fuzzing(mutant)).count();
    assert!(5 * caught >= 4 * MUTANTS.len(), "only {caught} of {}", MUTANTS.len());
}

fn each_can_be_listed_and_chosen() {
    let listed = run(["list", "unwinders"]).exits(0).stdout;
    for mutant in MUTANTS {
        let lines = listed.lines().filter(|line| line.split(' ').next() == Some(mutant.name));
        assert!(
            matches!(Vec::from_iter(lines)[..], [line] if line.ends_with(mutant.summary)),
            "{}",
            mutant.name
        );
    }
    let grade = |case, name| run(["run", case, "--runtime", "llvm", "--unwinder", name]);
    grade("recursion/direct", "mutant:merges-recursion").exits(1);
    grade("frames/leaf", "mutant:merges-recursion").exits(0);
    grade("frames/leaf", "mutant:sound").complains(2, "no such mutant");
}

fn main() {
    let mut trials = Trials::default();
    for mutant in MUTANTS {
        let name = format!("case/{}", mutant.name.trim_start_matches("mutant:"));
        if runner().is_some() {
            trials.skip(name, HOST_ONLY);
        } else {
            trials.add_for(mutant.caught_by.arch, name, &[], || is_caught_by_its_case(mutant));
        }
    }
    if runner().is_some() {
        trials.skip("fuzz", HOST_ONLY);
    } else if is_thorough() {
        trials.add_for(Arch::X86_64, "fuzz", &["qemu-aarch64", "qemu-arm"], fuzzing_catches_four_in_five);
    } else {
        trials.add_for(Arch::X86_64, "fuzz", &[], fuzzing_catches_a_few);
    }
    trials.add("each_can_be_listed_and_chosen", &[], each_can_be_listed_and_chosen);
    trials.run();
}
