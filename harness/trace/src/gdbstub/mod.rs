//! Controls a foreign program through the GDB stub of `qemu-user`.

mod emulator;
mod remote;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use framecheck_recording::{Arch, Memory, Registers};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use self::emulator::Emulator;
use self::remote::{Remote, refusal, second_thread};
use crate::debugger::{BUSY_WINDOW, Debugger, Event, Leap, Mapping, entry_in};
use crate::error::Doing;
use crate::fetched::read_process;
use crate::host::entry_offset;
use crate::ptrace::requests;
use crate::{Ending, Error, procfs};

/// GDB's own numbers for two signals.
const GDB_SIGINT: i32 = 2;
const GDB_SIGTRAP: i32 = 5;
/// A thread that has not taken a signal by then is blocking it.
const PATIENCE: Duration = Duration::from_secs(5);
/// The most bytes in one packet.
const CHUNK: usize = 1024;

pub(crate) struct GdbStub {
    arch: Arch,
    remote: RefCell<Remote>,
    emulator: Emulator,
    /// The current thread, as the stub names it.
    thread: String,
    first_thread: (String, u64),
    /// QEMU's address of the guest's address 0.
    base: u64,
    is_guest: RefCell<HashMap<PathBuf, bool>>,
}

impl GdbStub {
    /// Starts `program`, stopped before its first instruction.
    pub fn start(arch: Arch, program: &Path, arguments: &[OsString]) -> Result<Self, Error> {
        let (emulator, stream) = Emulator::start(arch, program, arguments)?;
        let (thread, first_thread, is_guest) = Default::default();
        let mut this = Self {
            arch,
            remote: Remote::new(stream).into(),
            emulator,
            thread,
            first_thread,
            base: 0,
            is_guest,
        };
        this.remote.get_mut().send("?").doing("greet QEMU")?;
        this.await_stop()?;
        this.first_thread = (this.thread.clone(), this.registers()?.general[arch.sp()]);
        let guest = this.entry()?.wrapping_sub(entry_offset(program).doing("read the program")?);
        this.base =
            this.emulator.host_address_of(program).doing("find the program in QEMU")?.wrapping_sub(guest);

        Ok(this)
    }

    fn await_stop(&mut self) -> Result<Event, Error> {
        let reply = self.remote.get_mut().receive().doing("hear from QEMU")?;
        let text = String::from_utf8_lossy(&reply);
        if let Some((_, rest)) = text.split_once("thread:") {
            self.thread = rest.split(';').next().unwrap_or_default().into();
        }
        match (reply.first(), text.get(1..3).and_then(|digits| i32::from_str_radix(digits, 16).ok())) {
            (Some(b'T' | b'S'), Some(GDB_SIGTRAP)) => Ok(Event::Stepped),
            (Some(b'T' | b'S'), Some(signal)) => Ok(Event::Signal(signal)),
            (Some(b'W'), Some(status)) => Ok(Event::Ended(Ending::Exited(status))),
            (Some(b'X'), Some(signal)) => Ok(Event::Ended(Ending::Killed(signal))),
            _ => Err(Error::System("follow the program", refusal("resume", &reply))),
        }
    }

    /// `action` is `s` to step or `c` to continue.
    fn resume(&mut self, action: char, signal: Option<i32>) -> Result<(), Error> {
        let action =
            signal.map_or(action.into(), |signal| format!("{}{signal:02x}", action.to_ascii_uppercase()));
        self.remote.get_mut().send(&format!("vCont;{action}:{}", self.thread)).doing("resume QEMU")
    }

    /// Passes the running program its signals until `deadline`. Returns early if it traps,
    /// ends, or gets the signal `ours`.
    fn run_until(&mut self, deadline: Option<Instant>, ours: i32) -> Result<Option<Event>, Error> {
        loop {
            if let Some(deadline) = deadline {
                let left = deadline.saturating_duration_since(Instant::now());
                if left.is_zero() || !self.remote.get_mut().has_packet(left).doing("hear from QEMU")? {
                    return Ok(None);
                }
            }
            match self.await_stop()? {
                Event::Signal(number) if number != ours => self.resume('c', Some(number))?,
                event => return Ok(Some(event)),
            }
        }
    }

    /// Calls `run` with breakpoints at `addresses`. They leave memory alone.
    fn with_breakpoints(
        &mut self,
        addresses: &[u64],
        run: impl FnOnce(&mut Self) -> Result<Event, Error>,
    ) -> Result<Event, Error> {
        let each = |this: &mut Self, order| {
            addresses
                .iter()
                .try_for_each(|address| this.remote.get_mut().order(&format!("{order}0,{address:x},4")))
        };
        each(self, 'Z').doing("set a breakpoint")?;
        let event = run(self)?;
        if !matches!(event, Event::Ended(_)) {
            each(self, 'z').doing("remove a breakpoint")?;
        }
        Ok(event)
    }

    /// The register file as the stub has it: the general registers, the pc, and
    /// last of all a 32-bit status.
    fn register_file(&self) -> Result<Vec<u8>, Error> {
        let file = self.remote.borrow_mut().ask_bytes("g").doing("read the registers")?;
        if file.len() < (self.arch.registers() + 1) * self.arch.word() + 4 {
            return Err(Error::System("read the registers", refusal("g", &file)));
        }
        Ok(file)
    }
}

fn ending(event: Event) -> Option<Ending> {
    if let Event::Ended(ending) = event { Some(ending) } else { None }
}

impl Memory for GdbStub {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        match read_process(self.emulator.pid(), address.wrapping_add(self.base), buffer) {
            // We are under QEMU ourselves, or in a sandbox that forbids the call.
            Err(Errno::ENOSYS | Errno::EPERM) => self.read_through_stub(address, buffer),
            read => read.ok(),
        }
    }
}

impl GdbStub {
    fn read_through_stub(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        buffer.chunks_mut(CHUNK).zip(0..).try_for_each(|(chunk, index)| {
            let request = format!("m{:x},{:x}", address.checked_add(index * CHUNK as u64)?, chunk.len());
            let bytes = self.remote.borrow_mut().ask_bytes(&request).ok()?;
            (bytes.len() == chunk.len()).then(|| chunk.copy_from_slice(&bytes))
        })
    }
}

impl Debugger for GdbStub {
    fn arch(&self) -> Arch {
        self.arch
    }

    /// The stub names a thread by its id, after its process's if it names that.
    fn task(&self) -> Pid {
        let id = self.thread.rsplit('.').next().and_then(|digits| i32::from_str_radix(digits, 16).ok());
        let task = id.map(Pid::from_raw).filter(|_| self.thread != self.first_thread.0);
        task.unwrap_or(self.emulator.pid())
    }

    fn entry(&self) -> Result<u64, Error> {
        let vector =
            self.remote.borrow_mut().ask("qXfer:auxv:read::0,400").doing("read the auxiliary vector")?;
        // The first byte says whether more would follow.
        entry_in(self.arch, vector.get(1..).unwrap_or_default())
    }

    fn origin(&self) -> Option<u64> {
        (self.thread == self.first_thread.0).then_some(self.first_thread.1)
    }

    fn mappings(&self) -> Result<Vec<Mapping>, Error> {
        let mappings = self.emulator.mappings(self.arch, self.base, &mut self.is_guest.borrow_mut());
        mappings.doing("list QEMU's mappings")
    }

    fn registers(&self) -> Result<Registers, Error> {
        let file = self.register_file()?;
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte));
        let mut registers = Registers { status: number(&file[file.len() - 4..]), ..Registers::default() };
        for (value, bytes) in registers.general[..self.arch.registers()]
            .iter_mut()
            .chain([&mut registers.pc])
            .zip(file.chunks(self.arch.word()))
        {
            *value = number(bytes);
        }
        Ok(registers)
    }

    fn set_registers(&mut self, registers: &Registers) -> Result<(), Error> {
        let (mut file, word) = (self.register_file()?, self.arch.word());
        for (value, bytes) in registers.general[..self.arch.registers()]
            .iter()
            .chain([&registers.pc])
            .zip(file.chunks_mut(word))
        {
            bytes.copy_from_slice(&value.to_le_bytes()[..word]);
        }
        let status = file.len() - 4;
        file[status..].copy_from_slice(&registers.status.to_le_bytes()[..4]);
        self.remote.get_mut().order(&format!("G{}", hex::encode(file))).doing("set the registers")
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        let mut chunks = bytes.chunks(CHUNK).zip((address..).step_by(CHUNK));
        chunks
            .try_for_each(|(chunk, start)| {
                self.remote.get_mut().order(&format!("M{start:x},{:x}:{}", chunk.len(), hex::encode(chunk)))
            })
            .doing("write to the program")
    }

    /// A step over a system call would run the next instruction too, so that is
    /// a leap as well. But a breakpoint is for all threads, and many wait in the same few
    /// calls. So in any thread but the first, that next instruction goes without a stop.
    fn step(&mut self, signal: Option<i32>, leap: Option<&Leap>) -> Result<Event, Error> {
        let (thread, is_plain_call) =
            (self.thread.clone(), |leap: &Leap| !leap.is_exclusive && leap.exits.len() == 1);
        let leap =
            leap.filter(|leap| signal.is_none() && (thread == self.first_thread.0 || !is_plain_call(leap)));
        let go = |this: &mut Self, action| {
            this.resume(action, signal)?;
            let event = this.await_stop()?;
            if this.thread == thread { Ok(event) } else { Err(Error::System("step", second_thread())) }
        };
        match leap {
            None => go(self, 's'),
            // On arm QEMU keeps an exclusive load's claim over a stop, so no other thread need meet a breakpoint.
            Some(leap) if leap.is_exclusive && self.arch == Arch::Arm => loop {
                match go(self, 's')? {
                    Event::Stepped if leap.inside.contains(&self.registers()?.pc) => {}
                    event => break Ok(event),
                }
            },
            Some(leap) => self.with_breakpoints(&leap.exits, |this| go(this, 'c')),
        }
    }

    fn run_to(&mut self, addresses: &[u64]) -> Result<Option<Ending>, Error> {
        let pass_signals_on = |this: &mut Self| {
            this.resume('c', None)?;
            Ok(this.run_until(None, GDB_SIGTRAP)?.unwrap_or(Event::Stepped))
        };
        self.with_breakpoints(addresses, pass_signals_on).map(ending)
    }

    /// The stub takes up whichever thread gets a signal.
    fn run_for(&mut self, time: Duration) -> Result<Option<Ending>, Error> {
        let (start, emulator) = (Instant::now(), self.emulator.pid());
        self.resume('c', None)?;
        if let Some(event) = self.run_until(Some(start + time.saturating_sub(BUSY_WINDOW)), GDB_SIGTRAP)? {
            return Ok(ending(event));
        }
        let before = procfs::cpu_times(procfs::live_tasks(emulator).iter());
        if let Some(event) = self.run_until(Some(start + time), GDB_SIGTRAP)? {
            return Ok(ending(event));
        }
        let busiest = procfs::busiest(procfs::live_tasks(emulator).iter(), &before);
        let _ = busiest.map(|task| requests::signal(task, Signal::SIGTRAP));
        if let Some(event) = self.run_until(Some(Instant::now() + PATIENCE), GDB_SIGTRAP)? {
            return Ok(ending(event));
        }
        kill(emulator, Signal::SIGINT).doing("interrupt QEMU")?;
        Ok(self.run_until(None, GDB_SIGINT)?.and_then(ending))
    }
}
