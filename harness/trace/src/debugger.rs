//! Control of another process, whatever the means.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use framecheck_recording::{Arch, Memory, Registers, Segment};
use nix::unistd::Pid;

use crate::Error;
use crate::ptrace::Ptrace;

/// How long before the end of a wait CPU time starts to count.
pub(crate) const BUSY_WINDOW: Duration = Duration::from_millis(300);

/// Why there are no more stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The thread or program exited with this status.
    Exited(i32),
    /// This signal killed the program.
    Killed(i32),
    /// The program executed another.
    Replaced,
    /// The requested number of stops was reached.
    Limit,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Killed(signal) => write!(f, "was killed by signal {signal}"),
            Self::Replaced => f.write_str("executed another program"),
            Self::Limit => f.write_str("was ended at the limit of stops"),
        }
    }
}

/// The outcome of a step.
pub(crate) enum Event {
    Stepped,
    /// This signal is about to be delivered.
    Signal(i32),
    Ended(Ending),
}

/// Code that must run without a stop, up to one of its exits.
pub(crate) struct Leap {
    /// It starts with an exclusive load, whose store would fail after any stop.
    /// Otherwise it is a system call, which some debuggers can step.
    pub is_exclusive: bool,
    /// Its instructions after the first.
    pub inside: Range<u64>,
    pub exits: Vec<u64>,
}

/// What a mapping holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Backing {
    File {
        path: PathBuf,
        inode: u64,
        offset: u64,
    },
    /// The start of an ELF file, in which any part may be code.
    FileStart {
        path: PathBuf,
        inode: u64,
    },
    /// Another part of such a file.
    FileRest,
    /// The kernel's own ELF image.
    Vdso,
    Anonymous,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mapping {
    pub range: Range<u64>,
    pub executable: bool,
    pub writable: bool,
    pub backing: Backing,
    /// Where to read its file, if not at its path.
    pub source: Option<PathBuf>,
}

/// A process of ours with one current thread, which is stopped. Dropping it
/// ends the process and all that it started.
pub(crate) trait Debugger: Memory {
    fn arch(&self) -> Arch;
    /// Itself, unless the program is emulated.
    fn native(&mut self) -> Option<&mut Ptrace> {
        None
    }
    /// The task of this machine that runs the current thread.
    fn task(&self) -> Pid;
    /// The address at which the program's own code starts.
    fn entry(&self) -> Result<u64, Error>;
    /// The current thread's first stack pointer.
    fn origin(&self) -> Option<u64>;
    fn mappings(&self) -> Result<Vec<Mapping>, Error>;
    fn registers(&self) -> Result<Registers, Error>;
    fn set_registers(&mut self, registers: &Registers) -> Result<(), Error>;
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error>;
    /// Runs one instruction or `leap`, or enters the handler of `signal`.
    fn step(&mut self, signal: Option<i32>, leap: Option<&Leap>) -> Result<Event, Error>;
    /// Runs until a thread reaches one of `addresses`, and makes it current.
    fn run_to(&mut self, addresses: &[u64]) -> Result<Option<Ending>, Error>;
    /// Runs for `time`, and makes the thread that was busiest at the end current.
    fn run_for(&mut self, time: Duration) -> Result<Option<Ending>, Error>;
}

/// The `AT_ENTRY` of an auxiliary vector.
pub(crate) fn entry_in(arch: Arch, vector: &[u8]) -> Result<u64, Error> {
    let vector = Segment { address: 0, bytes: vector.to_vec() };
    let word = |index: u64| vector.word(arch, index * arch.word() as u64);
    let mut pairs = (0..).map_while(|pair| word(2 * pair).zip(word(2 * pair + 1)));
    let entry = pairs.find(|(key, _)| *key == AT_ENTRY).map(|(_, entry)| arch.strip(entry));
    entry.ok_or_else(|| Error::Unsupported("the program has no entry point".into()))
}

const AT_ENTRY: u64 = 9;
