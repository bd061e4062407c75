//! Steps one thread of a real program.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::ControlFlow;
use std::process::Command;
use std::time::Duration;

use framecheck_recording::{Arch, Frame, Process, RecordKind, Registers, Stop};

use crate::debugger::{Debugger, Event, Leap};
use crate::decode::Kind;
use crate::fetched::Fetched;
use crate::gdbstub::GdbStub;
use crate::guest::Hosted;
use crate::host::arch_of_file;
use crate::loaded::Loaded;
use crate::lockstep::Lockstep;
use crate::ptrace::Ptrace;
use crate::truth::{Origin, Truth};
use crate::{Ending, Era, Error, Guest, Visit, dart};

/// The truth follows a program from its entry for this many instructions. If
/// the trace starts within them, it knows every frame.
const LEAD_IN: u32 = 30_000;

/// The vDSO reads the clock again if the kernel has updated it meanwhile. At the pace of
/// judging that can go on for ever, so the rounds after this many are not stops.
const ROUNDS_IN_VDSO: u32 = 8;
/// If even this many such instructions do not get past, they are stops again.
const MOST_HURRIED: u32 = 1_000_000;

/// Where a trace starts.
#[derive(Clone, Debug)]
pub enum Start {
    /// At `main`, or at the entry point of a stripped program.
    Main,
    /// In the first thread to reach this function.
    Function(String),
    /// After this long, in the thread that is busiest then.
    After(Duration),
}

/// What to trace.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The program.
    pub program: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// Where to start.
    pub start: Start,
    /// The most stops to take.
    pub stops: u64,
    /// See [`Process::record_kinds`].
    pub record_kinds: Vec<(u64, RecordKind)>,
}

/// Starts a program, shows `visit` each stop of one thread, and ends the program
/// and all that it started.
///
/// Returns why the trace ended, and what it learned of older frames.
///
/// # Errors
/// Fails if the program cannot be started or never gets to the start.
pub fn step_program(launch: &Launch, visit: &mut Visit<'_>) -> Result<(Ending, Vec<Era>), Error> {
    step_hosting(launch, None, visit)
}

/// As [`step_program`]. The program starts `guest`, which gets its signal after each stop's visit.
///
/// # Errors
/// Also fails if the program is not native x86_64 code, or had no handler for the signal at any stop.
pub fn step_hosting(
    launch: &Launch,
    guest: Option<&RefCell<dyn Guest>>,
    visit: &mut Visit<'_>,
) -> Result<(Ending, Vec<Era>), Error> {
    let mut debugger = start(launch, guest.map(|guest| guest.borrow().environment()).unwrap_or_default())?;
    let mut hosted = guest.map(|guest| Hosted::new(guest, &mut *debugger)).transpose()?;
    let arch = debugger.arch();
    let process = Process { record_kinds: launch.record_kinds.clone(), ..Process::new(arch) };
    let mut session = Session {
        registers: debugger.registers()?,
        debugger,
        loaded: Loaded::new(process),
        truth: Truth::new(arch)?,
        signalled: false,
        pending: None,
        leap: None,
        vdso_visits: HashMap::new(),
    };
    session.go_to(&launch.start)?;
    let (mut ending, mut lockstep) = (None, Lockstep::default());
    for taken in 1..=launch.stops {
        if session.observe(visit)?.is_break() {
            return Ok((Ending::Limit, session.truth.into_eras()));
        }
        if let Some(hosted) = &mut hosted {
            ending = hosted.signal(&mut *session.debugger, session.truth.next_kind() == Kind::SystemCall)?;
        }
        if ending.is_none() && taken < launch.stops {
            lockstep.prepare(session.debugger.task(), session.truth.next_kind() == Kind::SystemCall);
            ending = session.step_to_stop()?;
        }
        if ending.is_some() {
            break;
        }
    }
    drop(lockstep);
    hosted.map_or(Ok(()), |hosted| hosted.finish(&mut *session.debugger, session.pending))?;
    Ok((ending.unwrap_or(Ending::Limit), session.truth.into_eras()))
}

/// Uses ptrace where it can step the program, and QEMU elsewhere.
fn start(launch: &Launch, environment: Vec<(&str, OsString)>) -> Result<Box<dyn Debugger>, Error> {
    let path = which::which(&launch.program).ok();
    let arch = path.as_deref().and_then(arch_of_file);
    let emulated =
        || Some(GdbStub::start(arch?, path.as_deref()?, &launch.arguments).map(|stub| Box::new(stub) as _));
    // Linux cannot single-step 32-bit arm.
    if let Some(debugger) = (arch != Some(Arch::HOST) || Arch::HOST == Arch::Arm).then(emulated).flatten() {
        return debugger;
    }
    match Ptrace::start(Command::new(&launch.program).args(&launch.arguments).envs(environment)) {
        // We are under QEMU ourselves, which has no ptrace.
        Err(Error::Start(name, error)) if error.raw_os_error() == Some(libc::ENOSYS) => {
            emulated().unwrap_or(Err(Error::Start(name, error)))
        }
        started => Ok(Box::new(started?)),
    }
}

struct Session {
    debugger: Box<dyn Debugger>,
    loaded: Loaded,
    truth: Truth,
    registers: Registers,
    /// A signal was delivered on the way to this stop.
    signalled: bool,
    /// One is to be delivered on the way to the next.
    pending: Option<i32>,
    leap: Option<Leap>,
    /// How often each instruction has run since the thread entered the vDSO.
    vdso_visits: HashMap<u64, u32>,
}

impl Session {
    fn frame(&self) -> Frame {
        Frame { pc: self.registers.pc, sp: self.registers.general[self.debugger.arch().sp()] }
    }

    fn go_to(&mut self, start: &Start) -> Result<(), Error> {
        match start {
            Start::After(time) => match self.debugger.run_for(*time)? {
                Some(ending) => Err(Error::EndedEarly(ending, "the wait was over".into())),
                None => self.resynchronise(),
            },
            Start::Main => self.reach(None),
            Start::Function(name) => self.reach(Some(name)),
        }
    }

    fn observe(&mut self, visit: &mut Visit<'_>) -> Result<ControlFlow<()>, Error> {
        let memory = Fetched::new(&*self.debugger, Some(&self.loaded.constant));
        let stop = Stop { process: &self.loaded.process, registers: &self.registers, memory: &memory };
        self.leap = self.truth.decoder.leap(&stop);
        self.truth.observe(stop, self.signalled).map(visit)
    }

    /// Goes to the next instruction that is to be judged.
    fn step_to_stop(&mut self) -> Result<Option<Ending>, Error> {
        for _ in 0..MOST_HURRIED {
            if let Some(ending) = self.step()? {
                return Ok(Some(ending));
            } else if !self.loaded.is_vdso(self.registers.pc) {
                self.vdso_visits.clear();
                return Ok(None);
            }
            let visits = self.vdso_visits.entry(self.registers.pc).or_default();
            *visits = visits.saturating_add(1);
            if *visits <= ROUNDS_IN_VDSO {
                return Ok(None);
            }
            let _ = self.observe(&mut |_| ControlFlow::Continue(()))?;
        }
        self.step()
    }

    /// Runs one instruction.
    fn step(&mut self) -> Result<Option<Ending>, Error> {
        let before = self.frame();
        self.signalled = false;
        loop {
            self.signalled |= self.pending.is_some();
            match self.debugger.step(self.pending.take(), self.leap.as_ref())? {
                Event::Stepped => {}
                Event::Signal(number) => self.pending = Some(number),
                Event::Ended(ending) => return Ok(Some(ending)),
            }
            self.registers = self.debugger.registers()?;
            // A signal may be reported before the instruction has run, or after.
            if self.pending.is_none() || self.frame() != before {
                break;
            }
        }
        // Another thread may have loaded the code that this one runs now.
        if self.truth.next_kind() == Kind::SystemCall || !self.loaded.covers(self.registers.pc) {
            self.refresh()?;
        }
        Ok(None)
    }

    fn refresh(&mut self) -> Result<(), Error> {
        self.loaded.refresh(self.debugger.mappings()?, &*self.debugger);
        Ok(())
    }

    /// Takes up a thread that has run unseen.
    fn resynchronise(&mut self) -> Result<(), Error> {
        self.registers = self.debugger.registers()?;
        (self.signalled, self.pending) = (false, None);
        self.refresh()?;
        let sp = self.frame().sp;
        let stack = self.debugger.mappings()?.into_iter().find(|mapping| mapping.range.contains(&sp));
        // QEMU does not say where a later thread began. It is taken to be on its own stack.
        let origin = stack.and_then(|stack| match self.debugger.origin() {
            Some(first) => {
                (sp..=stack.range.end).contains(&first).then_some(Origin { lowest: first, highest: first })
            }
            None => Some(Origin { lowest: sp, highest: stack.range.end }),
        });
        self.truth.restart(origin);
        Ok(())
    }

    /// Goes to the first instruction of the function `name`, or of `main`.
    fn reach(&mut self, name: Option<&str>) -> Result<(), Error> {
        let early = |ending| Error::EndedEarly(ending, format!("it reached `{}`", name.unwrap_or("main")));
        let entry = self.debugger.entry()?;
        if self.registers.pc != entry {
            self.debugger.run_to(&[entry])?.map_or(Ok(()), |ending| Err(early(ending)))?;
            self.registers = self.debugger.registers()?;
        }
        self.refresh()?;
        let targets = self.loaded.functions(name.unwrap_or("main"), entry);
        if targets.is_empty() {
            return match (self.loaded.functions(dart::INITIALIZE, entry), name) {
                (vm, _) if !vm.is_empty() => self.reach_in_snapshot(&vm, name.unwrap_or("main"), &early),
                (_, Some(name)) => Err(Error::NoSymbol(name.into())),
                (_, None) => Ok(()),
            };
        }
        for _ in 0..LEAD_IN {
            if targets.contains(&self.registers.pc) {
                return Ok(());
            }
            let _ = self.observe(&mut |_| ControlFlow::Continue(()))?;
            // A new thread could reach the function unseen.
            if self.truth.next_kind() == Kind::SystemCall
                && starts_task(self.debugger.arch(), &self.registers)
            {
                break;
            }
            self.step()?.map_or(Ok(()), |ending| Err(early(ending)))?;
        }
        self.run_to_function(&targets, &early)
    }

    /// A Dart runtime has loaded its snapshot by the time it gets to `vm`.
    fn reach_in_snapshot(
        &mut self,
        vm: &[u64],
        name: &str,
        early: &dyn Fn(Ending) -> Error,
    ) -> Result<(), Error> {
        self.run_to_function(vm, early)?;
        let targets = self.loaded.functions(name, self.registers.pc);
        if targets.is_empty() {
            return Err(Error::Unsupported(format!(
                "neither the Dart runtime nor a snapshot has a function `{}`; if the snapshot is stripped, use --after",
                name.escape_debug()
            )));
        }
        self.run_to_function(&targets, early)
    }

    fn run_to_function(&mut self, targets: &[u64], early: &dyn Fn(Ending) -> Error) -> Result<(), Error> {
        self.debugger.run_to(targets)?.map_or(Ok(()), |ending| Err(early(ending)))?;
        self.resynchronise()?;
        self.truth.enter(&Stop {
            process: &self.loaded.process,
            registers: &self.registers,
            memory: &*self.debugger,
        });
        Ok(())
    }
}

/// Whether the system call is `clone`, `fork`, `vfork` or `clone3`.
fn starts_task(arch: Arch, registers: &Registers) -> bool {
    let numbers: &[u64] = match arch {
        Arch::X86_64 => &[56, 57, 58, 435],
        Arch::Aarch64 => &[220, 435],
        Arch::Arm => &[120, 2, 190, 435],
    };
    numbers.contains(&registers.general[arch.system_call_register()])
}
