//! `framecheck trace` on C programs whose coroutines copy the stack, or switch as the trace starts.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use framecheck::unwinder::{Answer, Core, End, Unwinder};
use framecheck::{Error, Outcome, report, run_program};
use framecheck_recording::{Arch, Stop};
use framecheck_trace::{Launch, Start};

use crate::build::{Build, cc};
use crate::support::{Spoiled, Trials, is_thorough};

/// How often `copying.c` changes coroutine.
const SWITCHES: u64 = 15;

pub fn add(trials: &mut Trials) {
    for (arch, set) in [(Arch::Aarch64, "-march=armv8-a"), (Arch::Arm, "-marm"), (Arch::Arm, "-mthumb")] {
        let name = format!("{arch}::coroutines::copying{set}");
        if is_thorough() {
            trials.add_for(arch, name, &[cc(arch), &format!("qemu-{arch}")], move || copying(arch, &[set]));
        } else {
            trials.skip(name, "copied stacks are traced on ARM only if FRAMECHECK_ALL_VERSIONS is set");
        }
    }
    if Arch::HOST != Arch::X86_64 {
        return trials.skip("x86_64::coroutines", "x86_64 code needs an x86_64 host");
    }
    let native = [
        ("copying", (|| copying(Arch::HOST, &[])) as fn()),
        ("a-start-amid-copied-stacks", start_amid_copying),
        ("a-copy-ahead-of-a-longjmp", copy_and_jump),
        ("a-start-in-swapcontext", start_in_swapcontext),
    ];
    for (name, test) in native {
        trials.add(format!("x86_64::coroutines::{name}"), &[cc(Arch::X86_64)], test);
    }
}

pub fn stops_at_switch(answer: &Answer) -> bool {
    matches!(&answer.end, End::Stopped(why) if why.contains("copying another coroutine's frames"))
}

/// The core, which also counts the stops at which it says that a copy is in progress.
struct Counting(Core, Rc<Cell<u64>>);

impl Unwinder for Counting {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        self.0.attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let answer = self.0.unwind(stop);
        self.1.set(self.1.get() + u64::from(stops_at_switch(&answer)));
        answer
    }
}

fn build_copying(build: &Build, flags: &[&str]) -> String {
    build.c("copying", &[&["-O2", "-Wl,-z,now"], flags].concat())
}

/// The outcomes of the core and then of `others`, and the core's count.
fn trace(program: &str, start: Start, stops: u64, others: Vec<Box<dyn Unwinder>>) -> (Vec<Outcome>, u64) {
    let launch =
        Launch { program: program.into(), arguments: Vec::new(), start, stops, record_kinds: Vec::new() };
    let count = Rc::new(Cell::new(0));
    let mut unwinders: Vec<Box<dyn Unwinder>> = vec![Box::new(Counting(Core::default(), count.clone()))];
    unwinders.extend(others);
    (run_program(&launch, &mut unwinders, &|| {}).unwrap().1, count.get())
}

fn explain(outcome: &Outcome) -> String {
    let failures = report::failures(std::slice::from_ref(outcome), false, &|_, _| String::new()).to_string();
    format!("{failures}{:?}", outcome.frames)
}

/// A stop is unknown only where the core says that it cannot know. The truth has each resumed stack
/// to its end, so an unwinder that errs only there is never right.
fn copying(arch: Arch, flags: &[&str]) {
    let build = Build::new(arch);
    let false_end = Spoiled::new(|answer: &mut Answer| answer.frames.last_mut().unwrap().pc += 4);
    let (outcomes, copying) =
        trace(&build_copying(&build, flags), Start::Main, u64::MAX, vec![Box::new(false_end)]);
    let (core, frames) = (&outcomes[0], outcomes[0].frames);
    assert_eq!((core.events["stack-copy"], core.handover), (SWITCHES, 0));
    // A veneer in arm's C library has no rule.
    let truncated = if arch == Arch::Arm { 8 } else { 0 };
    assert!(
        frames.wrong == 0 && frames.truncated <= truncated && frames.unknown == copying,
        "{}",
        explain(core)
    );
    let spoiled = outcomes[1].frames;
    assert!(spoiled.exact == 0 && spoiled.wrong * 100 >= frames.exact * 99, "{spoiled:?}");
}

/// In a coroutine, with and without a switch to follow, and in both halves of a switch.
fn start_amid_copying() {
    let build = Build::new(Arch::HOST);
    let program = build_copying(&build, &["-DLATE"]);
    for (start, stops) in [("deep", 40), ("deep", 1000), ("save", 1000), ("restore", 1000)] {
        let (outcomes, copying) = trace(&program, Start::Function(start.into()), stops, Vec::new());
        let frames = outcomes[0].frames;
        assert!(frames.failed() == 0 && frames.unknown == copying, "{start}: {}", explain(&outcomes[0]));
    }
}

/// Nothing warns the core here, so it walks overwritten frames until the jump.
fn copy_and_jump() {
    let build = Build::new(Arch::HOST);
    let (outcomes, _) = trace(&build_copying(&build, &["-DJUMP"]), Start::Main, u64::MAX, Vec::new());
    let core = &outcomes[0];
    assert_eq!(core.events["non-local-jump"], SWITCHES);
    assert!(core.frames.failed() == 0 && core.frames.unknown * 3 < core.stops, "{}", explain(core));
}

/// The wait mostly ends in a switch's system call. The first return is then to another stack, and says
/// nothing of the frames from before the trace.
fn start_in_swapcontext() {
    const STOPS: u64 = 400;
    let build = Build::new(Arch::HOST);
    let program = build.c("coroutines", &["-O2", "-DFOREVER"]);
    for _ in 0..4 {
        let (outcomes, _) = trace(&program, Start::After(Duration::from_millis(50)), STOPS, Vec::new());
        let core = &outcomes[0];
        // A handover shows only at its end, which the last may not reach.
        assert!(core.failures.iter().all(|failure| failure.first_stop > STOPS - 64), "{}", explain(core));
        assert!(core.events["non-local-jump"] > 2);
    }
}
