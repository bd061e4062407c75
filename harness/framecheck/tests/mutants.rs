//! Each broken unwinder is caught by the case that it names, and only where its fault is.

mod support;

use framecheck::unwinder::{Core, MUTANTS, Mutant, Unwinder};
use framecheck::{Aspect, Job, Outcome, dialects_named, run_case};
use framecheck_synth::Case;
use support::{Trials, built_in, run, runner};

/// Nothing in it is inlined, held, patched or deep.
const PLAIN: &str = "fn main frame=16 { work 1; safepoint }";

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
            trials.skip(name, "the host's build grades the mutants on every architecture");
        } else {
            trials.add_for(mutant.caught_by.arch, name, &[], || is_caught_by_its_case(mutant));
        }
    }
    trials.add("each_can_be_listed_and_chosen", &[], each_can_be_listed_and_chosen);
    trials.run();
}
