//! One trial for each architecture, dialect and built-in case.
//!
//! The judge goes first, so accepting a snapshot can never hide a failure.

mod support;

use framecheck::unwinder::{Answer, Core, UNWINDERS, Unwinder};
use framecheck::{CaseFile, CaseRun, Error, Job, Verdict, built_in_cases, report, run_case};
use framecheck_recording::{Arch, Stop};
use framecheck_synth::{Case, DIALECTS, Dialect};
use support::{Trials, root};

/// The cases whose instructions are listed too: one for each shape of frame.
const SHAPES: [&str; 12] = [
    "calls/stack-arguments",
    "calls/tail-indirect",
    "control/several-exits",
    "frames/base-pointer",
    "frames/dynamic",
    "frames/frame-pointer",
    "frames/large",
    "frames/leaf",
    "frames/probes-loop",
    "frames/shrink-wrapped",
    "safepoints/patchpoint",
    "stripped/fixed",
];

/// The same for shapes that only one architecture has.
const ARM_SHAPES: [(&str, Arch); 4] = [
    ("arm/signed", Arch::Aarch64),
    ("arm/thumb", Arch::Arm),
    ("arm/interworking", Arch::Arm),
    ("arm/conditional-return", Arch::Arm),
];

/// The core, with every rule found afresh or every rule in its cache.
struct Tempered {
    core: Core,
    warm: bool,
}

impl Unwinder for Tempered {
    fn name(&self) -> &str {
        if self.warm { "warm core" } else { "cold core" }
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        self.core.attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        if self.warm {
            drop(self.core.unwind(stop))
        } else {
            self.core.forget()
        }
        self.core.unwind(stop)
    }
}

/// Runs the core three ways, and requires each to be exact everywhere.
fn run_exactly(name: &str, case: &Case, arch: Arch, dialect: &'static Dialect) -> CaseRun {
    let tempered = |warm| Box::new(Tempered { core: Core::default(), warm });
    let mut unwinders: [Box<dyn Unwinder>; 3] = [Box::new(Core::default()), tempered(false), tempered(true)];
    let run = run_case(Job { name, case, arch, dialect, detailed: true }, &mut unwinders, &|| {}).unwrap();
    let again = |_: &_, _: &_| format!("framecheck show {name} --arch {arch} --runtime {dialect}");
    for outcome in &run.outcomes {
        assert!(
            outcome.passed(),
            "{}{:?}",
            report::failures(&run.outcomes, false, &again),
            case.unmet_expects()
        );
        assert_eq!(outcome.frames.exact, outcome.stops);
        assert!(outcome.inlined.exact > 0 && outcome.values.exact > 0, "no safepoint was judged");
    }
    assert!(run.idle_lines.is_empty(), "instructions of lines {:?} never ran", run.idle_lines);
    run
}

fn snapshot(case: &str, suffix: &str, text: String) {
    let (folder, name) = case.split_once('/').unwrap();
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path(root().join("snapshots").join(folder));
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.bind(|| insta::allow_duplicates!(insta::assert_snapshot!(format!("{name}.{suffix}"), text)));
}

fn conform(file: &CaseFile, arch: Arch, dialect: &'static Dialect) {
    let case = file.parse().unwrap();
    let run = run_exactly(&file.name, &case, arch, dialect);
    let mut variants = vec![case.clone().without_unwind_tables()];
    if arch != Arch::X86_64 {
        variants.push(case.clone().with_arm_variants(|_| true));
        variants.push(case.with_arm_variants(|function| function % 2 == 0).without_unwind_tables());
    }
    for variant in variants {
        assert_eq!(run_exactly(&file.name, &variant, arch, dialect).work_stacks, run.work_stacks);
    }
    snapshot(&file.name, dialect.runtime, report::work_stacks(&run.work_stacks).to_string());
    if SHAPES.contains(&file.name.as_str()) || ARM_SHAPES.contains(&(&file.name, arch)) {
        snapshot(&file.name, &format!("{dialect}.{arch}"), report::listing(&run.listing).to_string());
    }
}

/// Even where every function keeps a frame pointer, the control is wrong until
/// the prologue has set it, and again once the epilogue has restored it.
fn control_fails_outside_frame_records(arch: Arch, dialect: &'static Dialect) {
    let (name, case) = ("frames/frame-pointer", support::built_in("frames/frame-pointer"));
    let control = UNWINDERS.iter().find(|unwinder| unwinder.name == "frame-pointer").unwrap();
    let run =
        run_case(Job { name, case: &case, arch, dialect, detailed: true }, &mut [(control.make)()], &|| {})
            .unwrap();
    let middle = run.listing.iter().filter(|line| line.function == "middle");
    let wrong: Vec<_> =
        middle.filter(|line| line.verdict == Some(Verdict::Wrong)).map(|line| line.text.as_str()).collect();
    let expected: &[&str] = match arch {
        Arch::X86_64 => &["push rbp", "mov rbp, rsp", "ret"],
        Arch::Aarch64 => &["stp x29, x30, [sp, #-0x10]!", "mov x29, sp", "ret"],
        Arch::Arm => &["push {fp, lr}", "mov fp, sp"],
    };
    assert_eq!(wrong, expected);
    snapshot(name, &format!("{dialect}.{arch}.control"), report::listing(&run.listing).to_string());
}

fn main() {
    let mut trials = Trials::default();
    let cases = built_in_cases();
    assert!(SHAPES.iter().all(|shape| cases.iter().any(|case| case.name == *shape)));
    for (arch, dialect) in
        Arch::ALL.into_iter().flat_map(|arch| DIALECTS.iter().map(move |dialect| (arch, dialect)))
    {
        for file in cases.clone() {
            trials.add_for(arch, format!("{arch}::{dialect}::{}", file.name), &[], move || {
                conform(&file, arch, dialect)
            });
        }
        trials.add_for(arch, format!("{arch}::{dialect}::control"), &[], move || {
            control_fails_outside_frame_records(arch, dialect)
        });
    }
    trials.run()
}
