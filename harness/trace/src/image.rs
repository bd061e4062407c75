//! Steps a generated image from its first instruction to its last.

use std::collections::{HashSet, VecDeque};
use std::fs::{File, Permissions};
use std::io::Write;
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;

use framecheck_recording::{Arch, Image, Memory, Process, Regions, Registers, Segment, Stop};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::Decoder;
use crate::debugger::{Debugger, Event};
use crate::error::Doing;
use crate::fetched::Fetched;
use crate::gdbstub::GdbStub;
use crate::host::emulator;
use crate::kernel::Kernel;
use crate::lockstep::Lockstep;
use crate::poison::{self, Reaper};
use crate::ptrace::Ptrace;
use crate::truth::Nested;
use crate::{Error, Handover, Visit, in_process};

/// A way to stop an image at every instruction. All give the same stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stepper {
    /// A forked worker takes a real signal before each instruction.
    InProcess,
    /// The kernel single-steps the image as a process of its own.
    Ptrace,
    /// QEMU runs the image, and its GDB stub steps it.
    GdbStub,
}

impl Stepper {
    /// The fastest that can run code for `arch` on this host.
    ///
    /// # Errors
    /// Names what is missing, if none can.
    pub fn best_for(arch: Arch) -> Result<Self, Error> {
        if arch == Arch::HOST { Ok(Self::InProcess) } else { emulator(arch).map(|_| Self::GdbStub) }
    }
}

/// Takes a stop's registers and memory, and says whether to go on.
pub(crate) type Sink<'a> = dyn FnMut(&Registers, &dyn Memory) -> Result<bool, Error> + 'a;

/// Runs `image` and shows `visit` each stop. Dead stack is poisoned.
///
/// # Errors
/// Fails if the stepper cannot run here, or if the code faults or overruns its
/// budget.
pub fn step_image(image: &Image, stepper: Stepper, visit: &mut Visit<'_>) -> Result<(), Error> {
    if image.signals.is_empty() {
        return step_as_it_is(image, stepper, visit);
    }
    // A handover shows only in hindsight, and the frames of a handler would lie upon either stack.
    // So a run without signals finds the instructions at which none is to arrive.
    let (mut image, mut recent, mut spared) = (image.clone(), VecDeque::new(), HashSet::new());
    let mut signals = std::mem::take(&mut image.signals);
    step_as_it_is(&image, stepper, &mut |seen| {
        let stops = seen.handover.map_or(0, |handover| handover.stops.max(handover.damaged));
        spared.extend(recent.iter().take(stops).copied());
        recent.push_front(seen.stop.registers.pc);
        recent.truncate(Handover::HINDSIGHT);
        ControlFlow::Continue(())
    })?;
    signals.retain(|signal| !spared.contains(&signal.at));
    step_as_it_is(&Image { signals, ..image }, stepper, visit)
}

fn step_as_it_is(image: &Image, stepper: Stepper, visit: &mut Visit<'_>) -> Result<(), Error> {
    let mut truth = Nested::new(image)?;
    let regions = Regions {
        constant: image.text.range(),
        variable: [&image.code, &image.heap, &image.data]
            .map(Segment::range)
            .into_iter()
            .filter(|range| !range.is_empty())
            .collect(),
        stack: image.stack.clone(),
    };
    let process = Arc::new(Process { regions: Some(regions), ..Process::clone(&image.process) });
    let mut stops = 0;
    let mut sink = |registers: &Registers, memory: &dyn Memory| {
        stops += 1;
        if stops > image.budget {
            return Err(Error::Astray(format!("ran past its budget of {} instructions", image.budget)));
        }
        let wish = visit(truth.observe(Stop { process: &process, registers, memory })?);
        Ok(wish.is_continue() && registers.pc != image.last)
    };
    match stepper {
        Stepper::InProcess => in_process::run(image, &mut sink),
        Stepper::GdbStub => {
            let mut file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o700))
                .tempfile()
                .doing("make a file for the image")?;
            file.write_all(&image.executable).doing("write the image")?;
            run_under(&mut GdbStub::start(image.process.arch, file.path(), &[])?, image, &mut sink)
        }
        Stepper::Ptrace => {
            let mut file =
                File::from(memfd_create("image", MFdFlags::MFD_CLOEXEC).doing("make a file for the image")?);
            file.write_all(&image.executable).doing("write the image")?;
            let mut debugger =
                Ptrace::start(&mut Command::new(format!("/proc/self/fd/{}", file.as_raw_fd())))?;
            run_under(&mut debugger, image, &mut sink)
        }
    }
}

fn run_under(debugger: &mut dyn Debugger, image: &Image, sink: &mut Sink<'_>) -> Result<(), Error> {
    let (mut reaper, mut decoder) = (Reaper::new(image), Decoder::new(image.process.arch)?);
    let poison = |debugger: &mut dyn Debugger, dead: std::ops::Range<u64>| {
        let mut bytes = vec![0; (dead.end - dead.start) as usize];
        poison::fill(image, dead.start, &mut bytes);
        debugger.write(dead.start, &bytes)
    };
    poison(debugger, image.stack.clone())?;
    let mut kernel = Kernel::new(image);
    debugger.set_registers(&kernel.start(debugger.registers()?.status))?;
    let mut lockstep = Lockstep::default();
    loop {
        // No image looks at its CPUs, or starts a thread.
        lockstep.prepare(debugger.task(), false);
        let registers = debugger.registers()?;
        let dead = reaper.dead(&registers, debugger);
        poison(debugger, dead)?;
        let memory = Fetched::new(debugger, None);
        if !kernel.has_resumed() && !sink(&registers, &memory)? {
            return Ok(());
        }
        let leap = decoder.leap(&Stop { process: &image.process, registers: &registers, memory: &memory });
        let word = image.process.arch.word();
        let store = &mut |address, value: u64| debugger.write(address, &value.to_le_bytes()[..word]);
        if let Some(next) = kernel.divert(&registers, store)? {
            debugger.set_registers(&next)?;
            continue;
        }
        match debugger.step(None, leap.as_ref())? {
            Event::Stepped => {}
            Event::Signal(signal) => {
                return Err(Error::Astray(format!("raised signal {signal} at {:#x}", registers.pc)));
            }
            Event::Ended(ending) => return Err(Error::Astray(format!("{ending} too early"))),
        }
    }
}
