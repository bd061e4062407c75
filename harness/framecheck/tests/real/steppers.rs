//! The steppers share nothing but the image, so each checks the others.

use std::ops::ControlFlow;
use std::process::Command;

use framecheck::built_in_cases;
use framecheck_recording::{Arch, Image};
use framecheck_synth::{DIALECTS, Dialect};
use framecheck_trace::{Seen, Stepper, step_image};

use crate::build::{Build, HOST_BUILD, cc};
use crate::support::{Ran, Trials, is_reordered, is_thorough, run, runner};

pub fn add(trials: &mut Trials) {
    // A runtime's older versions add no kind of instruction to its newest.
    for dialect in DIALECTS.chunk_by(|a, b| a.runtime == b.runtime).filter_map(<[_]>::last) {
        add_dialect(trials, dialect);
    }
    let name = format!("{}::steppers::a-program-cannot-tell-that-it-is-pinned", Arch::HOST);
    if runner().is_some() {
        trials.skip(name, HOST_BUILD);
    } else {
        trials.add(name, &[cc(Arch::HOST)], pinning_is_unseen);
    }
}

fn pinning_is_unseen() {
    let build = Build::new(Arch::HOST);
    let program = build.c("affinity", &["-O2"]);
    let alone = Ran::of(&mut Command::new(&program)).exits(0).stdout;
    assert!(alone.ends_with("CPUs\n") && run(["trace", "--", &program]).exits(0).stdout.starts_with(&alone));
}

fn add_dialect(trials: &mut Trials, dialect: &'static Dialect) {
    let host = Arch::HOST;
    let name = format!("{host}::steppers::in-process-and-ptrace-agree::{dialect}");
    if runner().is_some() || host == Arch::Arm {
        trials.skip(name, "neither QEMU nor arm Linux can single-step by ptrace");
    } else {
        trials.add(name, &[], move || agree(dialect, Stepper::Ptrace));
    }
    let name = format!("{host}::steppers::in-process-and-gdbstub-agree::{dialect}");
    if host == Arch::X86_64 {
        trials.skip(name, "this needs a build for an ARM target; ci/qemu makes one");
    } else {
        trials.add(name, &[&format!("qemu-{host}")], move || agree(dialect, Stepper::GdbStub));
    }
}

/// For each stop: the pc, the registers, the stack from somewhat under its
/// pointer, the code that may change, and the true callers. Authentication codes differ by process.
fn stops(image: &Image, stepper: Stepper) -> Vec<Vec<u64>> {
    let (arch, mut stops) = (image.process.arch, Vec::new());
    let mut visit = |Seen { stop, stack, .. }: Seen<'_>| {
        let sp = image.stack_pointer(stop.registers);
        let addresses = ((sp - 192).max(image.stack.start)..image.stack.end).step_by(arch.word()).take(128);
        let addresses = addresses.chain(image.code.range().step_by(arch.word()));
        let memory = addresses.map(|address| stop.memory.word(arch, address).unwrap());
        // x86_64's `syscall` copies the flags, with ptrace's trap flag, to r11.
        let registers =
            stop.registers.general.into_iter().enumerate().map(|(number, value)| match (arch, number) {
                (Arch::X86_64, 11) => value | 0x100,
                (Arch::Aarch64, _) => arch.strip(value),
                _ => value,
            });
        let memory = memory.map(|value| if arch == Arch::Aarch64 { arch.strip(value) } else { value });
        let callers = stack.callers().flat_map(|frame| [frame.pc, frame.sp]);
        stops.push(
            [stop.registers.pc, stop.is_thumb().into()]
                .into_iter()
                .chain(registers)
                .chain(memory)
                .chain(callers)
                .collect(),
        );
        ControlFlow::Continue(())
    };
    step_image(image, stepper, &mut visit).unwrap();
    stops
}

fn agree(dialect: &'static Dialect, other: Stepper) {
    // A cross build emulates both steppers.
    let step = if runner().is_some() && !is_thorough() { 4 } else { 1 };
    for file in built_in_cases().into_iter().step_by(step) {
        let case = file.parse().unwrap();
        if dialect.obstacle(&case).is_some() || is_reordered(&file.name) {
            continue;
        }
        let image = dialect.build(&case, Arch::HOST).unwrap().image;
        let (ours, theirs) = (stops(&image, Stepper::InProcess), stops(&image, other));
        for (number, (ours, theirs)) in ours.iter().zip(&theirs).enumerate() {
            assert_eq!(ours, theirs, "stop {number} of {} in {dialect}", file.name);
        }
        assert!(ours.len() == theirs.len() && ours.len() > 10, "{}", file.name);
    }
}
