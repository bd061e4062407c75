//! Looks at the threads of a process that is not ours, and leaves it as it was.
//!
//! Each thread is stopped alone, and only while it is looked at. It is seized, so no
//! signal is sent, and if we die the kernel lets it go on. Nothing is written to the
//! process's memory.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use framecheck_recording::{Arch, Memory, Process, Registers, Stop};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use super::requests::{self, Status};
use crate::fetched::Fetched;
use crate::loaded::Loaded;
use crate::{Error, procfs};

/// A thread that has not stopped by then is in an uninterruptible wait.
const PATIENCE: Duration = Duration::from_secs(2);

/// A thread of another process.
#[derive(Clone, Debug)]
pub struct Thread {
    /// The kernel's id for it.
    pub id: i32,
    /// The kernel's name for it, which has at most 15 bytes.
    pub name: String,
}

/// A running process that we may look at.
pub struct Attached {
    pid: Pid,
    memory: File,
    loaded: Loaded,
}

impl Memory for Attached {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.memory.read_exact_at(buffer, address).ok()
    }
}

/// A stopped thread, and the signal that it was about to take. Dropping it lets it go.
struct Held {
    task: Pid,
    signal: i32,
}

impl Drop for Held {
    fn drop(&mut self) {
        requests::detach(self.task, self.signal);
    }
}

impl Attached {
    /// Opens the process `pid`, or the one that has such a thread, and reads its files.
    ///
    /// # Errors
    /// Fails if there is none, or if we may not trace it.
    pub fn open(pid: i32) -> Result<Self, Error> {
        let missing = |_| Error::Unsupported(format!("there is no process {pid}"));
        let pid = Pid::from_raw(procfs::status(Pid::from_raw(pid)).map_err(missing)?.tgid);
        // The first thread may have ended before the others.
        let task = procfs::live_tasks(pid).into_iter().next().ok_or_else(|| exited(pid))?;
        let mappings = procfs::mappings(task).map_err(|error| refusal(pid, task, &error))?;
        if mappings.is_empty() && !procfs::live_tasks(pid).is_empty() {
            return Err(Error::Unsupported(format!(
                "process {pid} has no memory: it is the kernel's, or is exiting"
            )));
        }
        let memory = File::open(format!("/proc/{task}/mem")).map_err(|error| refusal(pid, task, &error))?;
        let empty = || Loaded::new(Process::new(Arch::HOST));
        let (mut this, mut loaded) = (Self { pid, memory, loaded: empty() }, empty());
        loaded.refresh(procfs::with_sources(task, mappings), &this);
        this.loaded = loaded;
        Ok(this)
    }

    /// The id of the process.
    pub fn pid(&self) -> i32 {
        self.pid.as_raw()
    }

    /// Paths to the regular files that it has open.
    pub fn open_files(&self) -> Vec<PathBuf> {
        procfs::live_tasks(self.pid).first().map(|task| procfs::open_files(*task)).unwrap_or_default()
    }

    /// Lets `look` see the process while it runs. The stop has no registers.
    ///
    /// # Errors
    /// Fails if the process has exited, whatever `look` has made of that.
    pub fn while_running<T>(&self, look: impl FnOnce(&Stop<'_>) -> T) -> Result<T, Error> {
        let seen = self.show(&Registers::default(), look);
        self.check_alive().map(|()| seen)
    }

    fn show<T>(&self, registers: &Registers, look: impl FnOnce(&Stop<'_>) -> T) -> T {
        look(&Stop {
            process: &self.loaded.process,
            registers,
            memory: &Fetched::new(self, Some(&self.loaded.constant)),
        })
    }

    /// Its memory is gone once it has exited or has executed another program.
    fn check_alive(&self) -> Result<(), Error> {
        let is_gone =
            matches!(self.memory.read_at(&mut [0], 0), Ok(0)) || procfs::live_tasks(self.pid).is_empty();
        if is_gone { Err(exited(self.pid)) } else { Ok(()) }
    }

    /// Stops each thread in turn for `look`. One that ends meanwhile is left out, and
    /// one that will not stop gets `None`; that one stays traced until the calling
    /// thread ends.
    ///
    /// # Errors
    /// Fails if a thread may not be traced, or if the process exits.
    pub fn each_thread<T>(
        &self,
        mut look: impl FnMut(&Stop<'_>) -> T,
    ) -> Result<Vec<(Thread, Option<T>)>, Error> {
        let (mut threads, mut slow) = (Vec::new(), Vec::new());
        for task in procfs::live_tasks(self.pid) {
            let thread = Thread { id: task.as_raw(), name: procfs::name(task) };
            let seen = hold(task, &mut slow).and_then(|held| {
                held.map(|held| Ok(self.show(&requests::registers(held.task)?, &mut look))).transpose()
            });
            match seen {
                Ok(seen) => threads.push((thread, seen)),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => {
                    let refusal = refusal(self.pid, task, &error);
                    if procfs::is_live(task) {
                        return Err(refusal);
                    }
                }
            }
        }
        release(&mut slow);
        self.check_alive().map(|()| threads)
    }
}

fn exited(pid: Pid) -> Error {
    Error::Unsupported(format!(
        "process {pid} exited, or executed another program, before its stacks were read"
    ))
}

fn refusal(pid: Pid, task: Pid, error: &io::Error) -> Error {
    Error::Unsupported(match procfs::status(task).map(|status| status.tracerpid) {
        _ if !procfs::is_live(task) => return exited(pid),
        Ok(tracer @ 1..) => format!("process {pid} is already being traced, by process {tracer}"),
        _ if error.kind() == ErrorKind::PermissionDenied => format!(
            "no permission to trace process {pid}: run as its owner with kernel.yama.ptrace_scope=0, or with CAP_SYS_PTRACE"
        ),
        _ => format!("cannot read process {pid}: {error}"),
    })
}

/// Takes `task` if it has stopped. The stop is left unreaped, so that the kernel would
/// still deliver its signal if we died.
fn take(task: Pid) -> io::Result<Option<Held>> {
    Ok(match requests::peek(task)? {
        None => None,
        Some(Status::Ended(_)) => return Err(Errno::ESRCH.into()),
        Some(Status::Signal(signal)) => Some(Held { task, signal }),
        Some(Status::Event(_)) => {
            requests::restart_interrupted_call(task);
            Some(Held { task, signal: 0 })
        }
    })
}

/// Lets go of those of `slow` that have stopped at last.
fn release(slow: &mut Vec<Pid>) {
    slow.retain(|task| matches!(take(*task), Ok(None)));
}

fn hold(task: Pid, slow: &mut Vec<Pid>) -> io::Result<Option<Held>> {
    ptrace::seize(task, Options::empty())?;
    ptrace::interrupt(task)?;
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(held) = take(task)? {
            return Ok(Some(held));
        }
        release(slow);
        thread::sleep(start.elapsed().min(Duration::from_millis(4)) / 4);
    }
    slow.push(task);
    Ok(None)
}
