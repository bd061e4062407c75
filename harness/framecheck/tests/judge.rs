//! The judge can fail: each kind of bad answer gets its verdict.

mod support;

use framecheck::unwinder::{Answer, Core, End, Unwinder};
use framecheck::{Aspect, Error, FrameCounts, Job, Outcome, run_case};
use framecheck_recording::{Arch, Stop};
use framecheck_synth::DIALECTS;
use support::{Spoiled, built_in, run_on_host};

/// The outcome when every answer of two or more frames is spoiled.
fn spoil(case: &str, spoil: fn(&mut Answer)) -> Outcome {
    run_on_host(&built_in(case), Spoiled::new(spoil)).outcomes.remove(0)
}

/// Only the stops in the start-up code have a single frame.
#[track_caller]
fn assert_all(outcome: &Outcome, count: fn(&FrameCounts) -> u64) {
    assert!(outcome.frames.exact <= 8 && outcome.stops > 20, "{:?}", outcome.frames);
    assert_eq!(count(&outcome.frames), outcome.stops - outcome.frames.exact, "{:?}", outcome.frames);
    assert!(!outcome.passed());
}

#[test]
fn a_short_stack_is_wrong_if_called_whole_and_truncated_if_not() {
    assert_all(&spoil("frames/leaf", |answer| answer.frames.truncate(1)), |counts| counts.wrong);
    let honest = |answer: &mut Answer| {
        answer.frames.truncate(1);
        answer.end = End::Stopped("tired".into());
    };
    assert_all(&spoil("frames/leaf", honest), |counts| counts.truncated);
}

#[test]
fn an_extra_frame_is_wrong_even_if_the_walk_then_stops() {
    let invent = |answer: &mut Answer| {
        answer.frames.push(answer.frames[1]);
        answer.end = End::Stopped("lost".into());
    };
    assert_all(&spoil("frames/leaf", invent), |counts| counts.wrong);
}

#[test]
fn the_right_pc_with_another_sp_is_wrong() {
    assert_all(&spoil("recursion/direct", |answer| answer.frames.last_mut().unwrap().sp += 4), |counts| {
        counts.wrong
    });
}

#[test]
fn a_panic_is_a_crash_at_that_stop() {
    assert_all(&spoil("frames/leaf", |_| std::panic::resume_unwind(Box::new("oops"))), |counts| counts.crash);
}

#[test]
fn inlined_frames_are_judged_apart_from_machine_frames() {
    let outcome = spoil("inlining/recursive", |answer| {
        answer.logical.as_mut().unwrap().scopes.dedup_by_key(|(frame, scope)| (*frame, scope.function));
    });
    assert_eq!(outcome.frames.exact, outcome.stops);
    assert!(outcome.inlined.wrong > 0 && outcome.values.wrong == 0 && !outcome.passed());
    assert_eq!(outcome.failures[0].aspect, Aspect::Inlined);
}

/// The oracle knows an interpreter's position from execution, in the newest frame and
/// in older ones, and in those that a deoptimisation has made.
#[test]
fn the_lines_of_interpreter_frames_are_judged() {
    fn misplace<const FRAME: usize>(answer: &mut Answer) {
        let scopes = answer.logical.as_mut().unwrap().scopes.iter_mut();
        scopes.filter(|(frame, _)| *frame == FRAME).for_each(|(_, scope)| scope.position = Some(0));
    }
    let dialect = DIALECTS.iter().find(|dialect| dialect.to_string() == "hotspot@17").unwrap();
    let spoilers: [(_, fn(&mut Answer), _); 3] = [
        ("tiers/interpreted", misplace::<0>, "nop+"),
        ("tiers/interpreted", misplace::<2>, "nop+"),
        ("replacement/uncommon-trap", misplace::<3>, "UncommonTrapBlob+"),
    ];
    for (name, spoil, place) in spoilers {
        let job = Job { name, case: &built_in(name), arch: Arch::HOST, dialect, detailed: false };
        let outcome = run_case(job, &mut [Box::new(Spoiled::new(spoil))], &|| {}).unwrap().outcomes.remove(0);
        assert_eq!(outcome.frames.exact, outcome.stops);
        assert!(
            outcome.failures.iter().any(|it| it.aspect == Aspect::Inlined && it.at.starts_with(place)),
            "{name}"
        );
    }
}

/// The core, with its preserved registers frozen at the newest frame's values.
struct NoRestores(Core);

impl Unwinder for NoRestores {
    fn name(&self) -> &str {
        "no-restores"
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        self.0.attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let mut answer = self.0.unwind(stop);
        // The last value of `main`'s safepoint is held in a register.
        if let Some((1.., value)) = answer.logical.as_mut().unwrap().values.last_mut()
            && !stop.registers.general.iter().any(|current| Some(*current) == *value)
        {
            *value = Some(0);
        }
        answer
    }
}

#[test]
fn a_value_that_a_callee_has_moved_to_the_stack_is_checked() {
    let outcome =
        run_on_host(&built_in("safepoints/saved-by-callee"), NoRestores(Core::default())).outcomes.remove(0);
    assert_eq!((outcome.frames.exact, outcome.inlined.wrong), (outcome.stops, 0));
    assert!(outcome.values.wrong > 0 && outcome.values.exact > 0, "{:?}", outcome.values);
}
