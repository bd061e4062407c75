//! Controls a native program with ptrace.
//!
//! Every thread and descendant is traced, so that none outlives us. Only the
//! current one is ever held; the others get their signals and run on.

mod attach;
mod interrupt;
pub(crate) mod requests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use framecheck_recording::{Arch, Memory, Registers};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub use self::attach::{Attached, Thread};
use self::interrupt::Watchdog;
use self::requests::Status;
use crate::debugger::{BUSY_WINDOW, Debugger, Event, Leap, Mapping, entry_in};
use crate::error::Doing;
use crate::fetched::read_process;
use crate::{Ending, Error, procfs};

/// A process of ours. It reaps every child of the thread that makes it.
pub(crate) struct Ptrace {
    leader: Pid,
    current: Pid,
    memory: File,
    /// Each live task, with the stack pointer at which it was born.
    tasks: HashMap<Pid, u64>,
    /// Addresses that had a trap, with their own bytes. A process that was
    /// forked meanwhile may have it still.
    traps: HashMap<u64, Vec<u8>>,
    /// The traps that are being waited for.
    wanted: Vec<u64>,
    /// Other threads that have met them during a leap.
    held: Vec<Pid>,
    watchdog: Watchdog,
}

impl Ptrace {
    /// Starts `command`, stopped before its first instruction.
    pub fn start(command: &mut Command) -> Result<Self, Error> {
        let name = command.get_program().display().to_string();
        let failed = |error| Error::Start(name.clone(), error);
        let leader = Pid::from_raw(requests::trace_me(command).spawn().map_err(failed)?.id().cast_signed());
        requests::wait(true).map_err(failed)?;
        let memory = procfs::memory(leader).map_err(|error| {
            let _ = kill(leader, Signal::SIGKILL);
            failed(error)
        })?;
        let this = Self {
            leader,
            current: leader,
            memory,
            tasks: HashMap::from([(leader, 0)]),
            traps: HashMap::new(),
            wanted: Vec::new(),
            held: Vec::new(),
            watchdog: Watchdog::default(),
        };
        let follow = Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_TRACEVFORK
            | Options::PTRACE_O_TRACEEXEC;
        ptrace::setoptions(leader, follow | Options::PTRACE_O_EXITKILL)
            .doing("follow the program's threads")?;
        requests::registers(leader).map_err(failed)?;
        Ok(this)
    }

    fn select(&mut self, task: Pid) -> Result<(), Error> {
        self.memory = procfs::memory(task).doing("open the program's memory")?;
        self.current = task;
        Ok(())
    }

    /// The next change in any task. New tasks are noted and sent on their way.
    fn wait(&mut self, block: bool) -> Result<Option<(Pid, Status)>, Error> {
        while let Some((task, status)) = requests::wait(block).doing("wait for the program")? {
            if matches!(status, Status::Ended(_)) {
                self.tasks.remove(&task);
            } else if let Some(former) = former_id(task, &status).filter(|former| *former != task) {
                self.tasks.remove(&former);
            } else if let Entry::Vacant(new) = self.tasks.entry(task) {
                new.insert(
                    requests::registers(task).map_or(0, |registers| registers.general[Arch::HOST.sp()]),
                );
                // The kernel starts it with a SIGSTOP, which is not the program's.
                if matches!(status, Status::Signal(libc::SIGSTOP)) {
                    requests::resume(task, false, 0).doing("start a new thread")?;
                    continue;
                }
            }
            return Ok(Some((task, status)));
        }
        Ok(None)
    }

    /// If `task` has just hit one of our traps: removes it, moves the task back
    /// to it, and returns its address.
    fn undo_trap(&self, task: Pid) -> Option<u64> {
        ptrace::getsiginfo(task).ok().filter(|info| info.si_code > 0)?;
        let mut registers = requests::registers(task).ok()?;
        registers.pc = registers.pc.checked_sub(Arch::HOST.pc_after_trap())?;
        procfs::memory(task).ok()?.write_all_at(self.traps.get(&registers.pc)?, registers.pc).ok()?;
        requests::set_registers(task, &registers).ok()?;
        Some(registers.pc)
    }

    /// Sends on a task that we are not stepping. Returns true instead if it has
    /// hit a wanted trap.
    fn pass_on(&self, task: Pid, status: &Status) -> Result<bool, Error> {
        let signal = match *status {
            Status::Ended(_) => return Ok(false),
            Status::Event(_) => 0,
            Status::Signal(libc::SIGTRAP) => match self.undo_trap(task) {
                Some(address) if self.wanted.contains(&address) => return Ok(true),
                Some(_) => 0,
                None => libc::SIGTRAP,
            },
            Status::Signal(signal) => signal,
        };
        requests::resume(task, false, signal).doing("resume a thread")?;
        Ok(false)
    }

    /// Passes on every change until `deadline`, or until a task hits a wanted
    /// trap. Returns how the program ended, if it did.
    fn run(&mut self, deadline: Option<Instant>) -> Result<Option<Ending>, Error> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            match self.wait(deadline.is_none())? {
                None => thread::sleep(Duration::from_micros(500)),
                Some((task, Status::Ended(ending))) if task == self.leader => return Ok(Some(ending)),
                Some((task, Status::Event(libc::PTRACE_EVENT_EXEC)))
                    if task == self.leader && deadline.is_none() =>
                {
                    return Ok(Some(Ending::Replaced));
                }
                Some((task, status)) if self.pass_on(task, &status)? => {
                    return self.select(task).map(|()| None);
                }
                Some(_) => {}
            }
        }
        Ok(None)
    }

    fn set_traps(&mut self, addresses: &[u64]) -> Result<(), Error> {
        let trap = Arch::HOST.trap(false);
        for &address in addresses {
            let mut original = trap.to_vec();
            self.memory.read_exact_at(&mut original, address).doing("read the code at a breakpoint")?;
            self.traps.insert(address, original);
            self.write(address, trap)?;
        }
        self.wanted = addresses.to_vec();
        Ok(())
    }

    fn remove_traps(&mut self) -> Result<(), Error> {
        for address in std::mem::take(&mut self.wanted) {
            self.write(address, &self.traps[&address].clone())?;
        }
        self.held.drain(..).try_for_each(|task| requests::resume(task, false, 0)).doing("resume a thread")
    }

    /// Waits until the current thread stops for a signal or ends.
    fn await_current(&mut self, stepping: bool) -> Result<Event, Error> {
        loop {
            let Some((task, status)) = self.wait(true)? else { continue };
            match status {
                _ if former_id(task, &status)
                    .is_some_and(|former| [former, task].contains(&self.current)) =>
                {
                    return Ok(Event::Ended(Ending::Replaced));
                }
                _ if task != self.current => {
                    // The trap is for the current thread. Another that meets it waits.
                    if self.pass_on(task, &status)? {
                        self.held.push(task);
                        let trap = Arch::HOST.trap(false);
                        self.wanted.clone().into_iter().try_for_each(|address| self.write(address, trap))?;
                    }
                }
                Status::Ended(ending) => return Ok(Event::Ended(ending)),
                Status::Event(_) => requests::resume(task, stepping, 0).doing("resume the thread")?,
                Status::Signal(signal) => return Ok(Event::Signal(signal)),
            }
        }
    }
}

/// The id that `task` had, if it has just executed a program. Any thread that
/// does takes its leader's id.
fn former_id(task: Pid, status: &Status) -> Option<Pid> {
    matches!(status, Status::Event(libc::PTRACE_EVENT_EXEC))
        .then(|| ptrace::getevent(task).map_or(task, |id| Pid::from_raw(id as _)))
}

impl Drop for Ptrace {
    fn drop(&mut self) {
        // A task is ours until it is waited for, so its id cannot be reused.
        for task in self.tasks.keys() {
            let _ = kill(*task, Signal::SIGKILL);
        }
        while let Ok(Some((task, status))) = requests::wait(!self.tasks.is_empty()) {
            if matches!(status, Status::Ended(_)) {
                self.tasks.remove(&task);
            } else {
                self.tasks.insert(task, 0);
                let _ = kill(task, Signal::SIGKILL);
            }
        }
    }
}

impl Memory for Ptrace {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        read_process(self.current, address, buffer).ok()
    }
}

impl Debugger for Ptrace {
    fn arch(&self) -> Arch {
        Arch::HOST
    }

    fn native(&mut self) -> Option<&mut Ptrace> {
        Some(self)
    }

    fn task(&self) -> Pid {
        self.current
    }

    fn entry(&self) -> Result<u64, Error> {
        entry_in(Arch::HOST, &procfs::auxiliary_vector(self.current).doing("read the auxiliary vector")?)
    }

    fn origin(&self) -> Option<u64> {
        procfs::leader_origin(self.current).or(self.tasks.get(&self.current).copied())
    }

    fn mappings(&self) -> Result<Vec<Mapping>, Error> {
        procfs::mappings(self.current).doing("list the program's mappings")
    }

    fn registers(&self) -> Result<Registers, Error> {
        requests::registers(self.current).doing("read the registers")
    }

    fn set_registers(&mut self, registers: &Registers) -> Result<(), Error> {
        requests::set_registers(self.current, registers).doing("set the registers")
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        self.memory.write_all_at(bytes, address).doing("write to the program")
    }

    fn step(&mut self, signal: Option<i32>, leap: Option<&Leap>) -> Result<Event, Error> {
        let exclusive = leap.filter(|leap| leap.is_exclusive && signal.is_none());
        self.set_traps(exclusive.map_or(&[], |leap| &leap.exits))?;
        requests::resume(self.current, exclusive.is_none(), signal.unwrap_or(0)).doing("step the thread")?;
        let event = self.await_current(exclusive.is_none())?;
        if !matches!(event, Event::Ended(_)) {
            self.remove_traps()?;
        }
        // The program's own traps come from `kill` (a code below 1) or `int3`.
        let is_step = |info: libc::siginfo_t| info.si_code > 0 && info.si_code != libc::SI_KERNEL;
        Ok(match event {
            Event::Signal(libc::SIGTRAP) if ptrace::getsiginfo(self.current).is_ok_and(is_step) => {
                Event::Stepped
            }
            event => event,
        })
    }

    fn run_to(&mut self, addresses: &[u64]) -> Result<Option<Ending>, Error> {
        self.set_traps(addresses)?;
        requests::resume(self.current, false, 0).doing("resume the program")?;
        let ending = self.run(None)?;
        if ending.is_none() {
            self.remove_traps()?;
        }
        Ok(ending)
    }

    fn run_for(&mut self, time: Duration) -> Result<Option<Ending>, Error> {
        let start = Instant::now();
        requests::resume(self.current, false, 0).doing("resume the program")?;
        if let Some(ending) = self.run(Some(start + time.saturating_sub(BUSY_WINDOW)))? {
            return Ok(Some(ending));
        }
        let before = procfs::cpu_times(self.tasks.keys());
        if let Some(ending) = self.run(Some(start + time))? {
            return Ok(Some(ending));
        }
        self.current = procfs::busiest(self.tasks.keys(), &before).unwrap_or(self.leader);
        requests::signal(self.current, Signal::SIGSTOP).doing("stop the busiest thread")?;
        loop {
            match self.await_current(false)? {
                Event::Ended(ending) => return Ok(Some(ending)),
                Event::Signal(libc::SIGSTOP) | Event::Stepped => {
                    return self.select(self.current).map(|()| None);
                }
                Event::Signal(signal) => {
                    requests::resume(self.current, false, signal).doing("resume the thread")?
                }
            }
        }
    }
}
