//! A profiler that lives in the traced process, and samples when it gets `SIGPROF`.

use std::cell::RefCell;
use std::ffi::OsString;
use std::time::Duration;

use framecheck_recording::Arch;

use crate::debugger::Debugger;
use crate::ptrace::Ptrace;
use crate::{Ending, Error};

/// How long a program may take to exit in good order.
const LONGEST_EXIT: Duration = Duration::from_secs(30);

/// What came of signalling the stepped thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The handler has run and returned.
    Handled,
    /// The program has blocked the signal, so no timer could have interrupted it here.
    Blocked,
    /// No handler is installed.
    Unhandled,
    /// The program ended within the handler.
    Crashed(Ending),
    /// The handler did not return in time, and the program has been ended.
    TimedOut,
}

/// The stepper's view of such a profiler.
pub trait Guest {
    /// Its name, for messages.
    fn name(&self) -> &str;

    /// The variables that make the program start it, with its own timer silent.
    fn environment(&self) -> Vec<(&'static str, OsString)>;

    /// How long its handler may take.
    fn patience(&self) -> Duration;

    /// Whether it finishes its output only when the program exits in good order. The program
    /// then gets `SIGTERM` after the last stop, and time to act on it.
    fn writes_at_exit(&self) -> bool;

    /// Called after each stop has been visited, ahead of the signal to the thread of `process`.
    fn before_signal(&mut self, process: u32);

    /// Called before the thread runs its next instruction.
    fn after_signal(&mut self, delivery: Delivery);
}

/// A guest during a trace.
pub(crate) struct Hosted<'a> {
    guest: &'a RefCell<dyn Guest>,
    /// The stepped thread's process.
    process: u32,
    /// That has a handler, and the thread has made no system call since we looked.
    is_installed: bool,
    was_ever_installed: bool,
}

impl<'a> Hosted<'a> {
    pub fn new(guest: &'a RefCell<dyn Guest>, debugger: &mut dyn Debugger) -> Result<Self, Error> {
        let hosted = Self { guest, process: 0, is_installed: false, was_ever_installed: false };
        hosted.native(debugger)?;
        Ok(hosted)
    }

    fn native<'b>(&self, debugger: &'b mut dyn Debugger) -> Result<&'b mut Ptrace, Error> {
        debugger.native().filter(|_| Arch::HOST == Arch::X86_64).ok_or_else(|| {
            let guest = self.guest.borrow();
            Error::Unsupported(format!("{} is graded only in x86_64 programs", guest.name()))
        })
    }

    /// Signals the thread at its stop. Returns how the program ended, if the handler has ended it.
    pub fn signal(&mut self, debugger: &mut dyn Debugger, is_at_call: bool) -> Result<Option<Ending>, Error> {
        let (ptrace, mut guest) = (self.native(debugger)?, self.guest.borrow_mut());
        if !self.is_installed {
            (self.process, self.is_installed) = ptrace.disposition()?;
            self.was_ever_installed |= self.is_installed;
        }
        guest.before_signal(self.process);
        let delivery =
            if self.is_installed { ptrace.interrupt(guest.patience())? } else { Delivery::Unhandled };
        guest.after_signal(delivery);
        self.is_installed &= !is_at_call;
        Ok(match delivery {
            Delivery::Crashed(ending) => Some(ending),
            Delivery::TimedOut => Some(Ending::Killed(libc::SIGKILL)),
            _ => None,
        })
    }

    /// Takes the end of the trace. `pending` is a signal that the thread is yet to get.
    pub fn finish(self, debugger: &mut dyn Debugger, pending: Option<i32>) -> Result<(), Error> {
        let guest = self.guest.borrow();
        if !self.was_ever_installed {
            return Err(Error::Unsupported(format!(
                "{} was not running at any stop: start the trace later, and let the program keep its {}",
                guest.name(),
                guest.environment().first().map_or("environment", |(name, _)| name)
            )));
        } else if guest.writes_at_exit() {
            self.native(debugger)?.terminate(self.process, pending, LONGEST_EXIT)?;
        }
        Ok(())
    }
}
