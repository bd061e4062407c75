//! The raw `ptrace` and `waitpid` calls. nix's wrappers reject real-time
//! signals, which threaded programs use.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use framecheck_recording::{Arch, Registers};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::Ending;

/// A change in a traced task.
pub(super) enum Status {
    Signal(i32),
    /// One of the `PTRACE_EVENT_*`.
    Event(i32),
    Ended(Ending),
}

/// Makes the command's process stop after `exec`, and die with us.
pub(super) fn trace_me(command: &mut Command) -> &mut Command {
    let hook = || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(ptrace::traceme()?)
    };
    // SAFETY: the hook makes two system calls and nothing else.
    unsafe { command.pre_exec(hook) }
}

/// The next change in a child or tracee of this thread, or `None` if there is
/// none yet and `block` is false.
pub(super) fn wait(block: bool) -> io::Result<Option<(Pid, Status)>> {
    let mut status = 0;
    let flags = libc::__WALL | libc::__WNOTHREAD | if block { 0 } else { libc::WNOHANG };
    let task = loop {
        // SAFETY: `status` outlives the call.
        match Errno::result(unsafe { libc::waitpid(-1, &raw mut status, flags) }) {
            Err(Errno::EINTR) => {}
            Ok(0) => return Ok(None),
            result => break Pid::from_raw(result?),
        }
    };
    let status = match status >> 16 {
        _ if libc::WIFEXITED(status) => Status::Ended(Ending::Exited(libc::WEXITSTATUS(status))),
        _ if libc::WIFSIGNALED(status) => Status::Ended(Ending::Killed(libc::WTERMSIG(status))),
        0 => Status::Signal(libc::WSTOPSIG(status)),
        event => Status::Event(event),
    };
    Ok(Some((task, status)))
}

/// The state of `task`, if it has stopped or ended. A stop is not consumed.
pub(super) fn peek(task: Pid) -> io::Result<Option<Status>> {
    // SAFETY: all zeros is a valid `siginfo_t`.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    let mut wait = |flags| {
        let flags = flags | libc::WEXITED | libc::WNOHANG | libc::__WALL;
        // SAFETY: `info` outlives the call.
        Errno::result(unsafe {
            libc::waitid(libc::P_PID, task.as_raw().cast_unsigned(), &raw mut info, flags)
        })?;
        // SAFETY: `waitid` has set this field, or left it zero.
        Ok::<_, Errno>((info.si_code, unsafe { info.si_status() }))
    };
    Ok(match wait(libc::WSTOPPED | libc::WNOWAIT)? {
        (0, _) => None,
        (libc::CLD_TRAPPED | libc::CLD_STOPPED, event @ 256..) => Some(Status::Event(event >> 8)),
        (libc::CLD_TRAPPED | libc::CLD_STOPPED, signal) => Some(Status::Signal(signal)),
        // Its parent hears of its end only once we have.
        _ => Some(Status::Ended(Ending::Exited(wait(0)?.1))),
    })
}

/// Stops tracing a stopped task, which then takes `signal` if it is not 0.
pub(super) fn detach(task: Pid, signal: i32) {
    // SAFETY: the request reads and writes none of our memory. It fails only for a task
    // that has been killed.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, task.as_raw(), 0_usize, signal as usize) };
}

/// Any stop makes `epoll_wait` and a few other calls fail with `EINTR`. This has the
/// kernel start such a call again, unless it goes on to run a handler. On ARM the kernel
/// has settled that before a tracer sees the task.
pub(super) fn restart_interrupted_call(task: Pid) {
    #[cfg(target_arch = "x86_64")]
    if let Ok(mut registers) = ptrace::getregs(task) {
        const ERESTARTNOHAND: i64 = 514;
        // A failed `close` has closed the file all the same.
        let is_call = !matches!(registers.orig_rax.cast_signed(), ..0 | libc::SYS_close);
        if is_call && registers.rax.cast_signed() == -i64::from(libc::EINTR) {
            registers.rax = (-ERESTARTNOHAND).cast_unsigned();
            let _ = ptrace::setregs(task, registers);
        }
    }
    let _ = task;
}

/// Lets a stopped task go on, with `signal` if it is not 0. One that has been
/// killed meanwhile is no error, since `wait` reports it.
pub(super) fn resume(task: Pid, step: bool, signal: i32) -> io::Result<()> {
    let request = if step { libc::PTRACE_SINGLESTEP } else { libc::PTRACE_CONT };
    // SAFETY: these requests read and write none of our memory.
    match Errno::result(unsafe { libc::ptrace(request, task.as_raw(), 0_usize, signal as usize) }) {
        Ok(_) | Err(Errno::ESRCH) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Sends a signal to one thread of a process that we have started.
pub(crate) fn signal(task: Pid, signal: Signal) -> io::Result<()> {
    // SAFETY: `tkill` takes two numbers.
    Errno::result(unsafe { libc::syscall(libc::SYS_tkill, task.as_raw(), signal as i32) })?;
    Ok(())
}

fn transfer_mask(task: Pid, mut mask: u64, write: bool) -> io::Result<u64> {
    // libc has these two for only some targets.
    const PTRACE_GETSIGMASK: u16 = 0x420a;
    const PTRACE_SETSIGMASK: u16 = 0x420b;
    let request = if write { PTRACE_SETSIGMASK } else { PTRACE_GETSIGMASK };
    // SAFETY: the kernel touches no more of `mask` than its size.
    Errno::result(unsafe { libc::ptrace(request.into(), task.as_raw(), size_of::<u64>(), &raw mut mask) })?;
    Ok(mask)
}

/// The signals that `task` blocks. Bit 0 is signal 1.
pub(super) fn signal_mask(task: Pid) -> io::Result<u64> {
    transfer_mask(task, 0, false)
}

pub(super) fn set_signal_mask(task: Pid, mask: u64) -> io::Result<()> {
    transfer_mask(task, mask, true).map(drop)
}

/// The kernel's `NT_PRSTATUS` register set, which is at most this long.
type Words = [usize; 34];

fn transfer(task: Pid, words: &mut Words, write: bool) -> io::Result<usize> {
    let request = if write { libc::PTRACE_SETREGSET } else { libc::PTRACE_GETREGSET };
    let mut vector =
        libc::iovec { iov_base: words.as_mut_ptr().cast::<c_void>(), iov_len: size_of::<Words>() };
    // SAFETY: the kernel touches at most `iov_len` bytes of `words`.
    Errno::result(unsafe {
        libc::ptrace(request, task.as_raw(), libc::NT_PRSTATUS as usize, &raw mut vector)
    })?;
    Ok(vector.iov_len / size_of::<usize>())
}

/// A whole register set, which on x86_64 includes the system call that is under way.
pub(super) struct State(Words);

impl State {
    pub fn of(task: Pid) -> io::Result<Self> {
        let mut words = [0; _];
        transfer(task, &mut words, false).map(|_| Self(words))
    }

    /// Returning from a handler has made the kernel forget what was left of an interrupted sleep,
    /// so that starts again.
    pub fn restore(mut self, task: Pid) -> io::Result<()> {
        const ERESTART_RESTARTBLOCK: isize = 516;
        const ERESTARTNOHAND: isize = 514;
        let (result, number) = (10, 15);
        let is_call = Arch::HOST == Arch::X86_64 && self.0[number].cast_signed() >= 0;
        if is_call && self.0[result].cast_signed() == -ERESTART_RESTARTBLOCK {
            self.0[result] = (-ERESTARTNOHAND).cast_unsigned();
        }
        transfer(task, &mut self.0, true).map(drop)
    }
}

/// Where the register set has the pc, the status and each general register, and
/// how long it is.
fn layout() -> (usize, usize, impl Iterator<Item = usize>, usize) {
    let (pc, status, order, length): (_, _, &[usize], _) = match Arch::HOST {
        Arch::X86_64 => (16, 18, &[10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0], 27),
        Arch::Aarch64 => (32, 33, &[], 34),
        Arch::Arm => (15, 16, &[], 18),
    };
    (
        pc,
        status,
        (0..Arch::HOST.registers()).map(|number| order.get(number).copied().unwrap_or(number)),
        length,
    )
}

pub(super) fn registers(task: Pid) -> io::Result<Registers> {
    let mut words = [0; _];
    let (pc, status, general, length) = layout();
    if transfer(task, &mut words, false)? != length {
        return Err(io::Error::other(format!("it is not an {} program", Arch::HOST)));
    }
    let mut registers =
        Registers { pc: words[pc] as u64, status: words[status] as u64, ..Registers::default() };
    for (value, index) in registers.general.iter_mut().zip(general) {
        *value = words[index] as u64;
    }
    Ok(registers)
}

pub(super) fn set_registers(task: Pid, registers: &Registers) -> io::Result<()> {
    let mut words = [0; _];
    transfer(task, &mut words, false)?;
    let (pc, status, general, _) = layout();
    for (index, value) in
        general.zip(registers.general).chain([(pc, registers.pc), (status, registers.status)])
    {
        words[index] = value as usize;
    }
    transfer(task, &mut words, true).map(drop)
}
