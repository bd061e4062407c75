//! Runs a profiler's signal handler at a stop, and leaves the thread as it was.

use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use framecheck_recording::{Arch, Memory};
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Ptrace, requests};
use crate::debugger::{Debugger, Event};
use crate::error::Doing;
use crate::{Delivery, Error, procfs};

const SIGNAL: Signal = Signal::SIGPROF;
/// A handler may raise these and recover. The kernel would end a thread that had them blocked.
const FAULTS: [i32; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];
/// Uninitialised slots of later frames are to hold the program's leftovers and not the
/// handler's, so this much beneath the stack pointer is put back.
const DEAD_STACK: u64 = 16 << 10;

const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Ends a process whose handler is overdue, since a wait for it cannot time out.
#[derive(Default)]
pub(super) struct Watchdog(Option<Arc<Watch>>);

/// The thread that is in a handler, and its deadline. The watchdog empties it when it strikes.
type Watch = Mutex<Option<(Pid, Instant)>>;

impl Watchdog {
    const PERIOD: Duration = Duration::from_millis(100);

    /// Returns what was being watched.
    fn set(&mut self, watched: Option<(Pid, Instant)>) -> Option<(Pid, Instant)> {
        let watch = self.0.get_or_insert_with(|| {
            let watch = Arc::default();
            let weak = Arc::downgrade(&watch);
            thread::spawn(move || Self::patrol(&weak));
            watch
        });
        std::mem::replace(&mut *watch.lock().ok()?, watched)
    }

    fn patrol(watch: &Weak<Watch>) {
        while let Some(watch) = watch.upgrade() {
            if let Ok(mut watched) = watch.lock()
                && let Some((task, _)) = watched.take_if(|(_, deadline)| *deadline < Instant::now())
            {
                let _ = kill(task, Signal::SIGKILL);
            }
            thread::sleep(Self::PERIOD);
        }
    }
}

impl Ptrace {
    /// The id of the current thread's process, and whether that has a handler for the signal.
    pub fn disposition(&self) -> Result<(u32, bool), Error> {
        let status = procfs::status(self.current).doing("read the thread's status")?;
        Ok((status.tgid.cast_unsigned(), status.sigcgt & bit(SIGNAL as i32) != 0))
    }

    /// Has the current thread run the handler, which must be installed, at full speed.
    pub fn interrupt(&mut self, patience: Duration) -> Result<Delivery, Error> {
        let task = self.current;
        let mask = requests::signal_mask(task).doing("read the signal mask")?;
        if mask & bit(SIGNAL as i32) != 0 {
            return Ok(Delivery::Blocked);
        }
        let state = requests::State::of(task).doing("read the registers")?;
        // This stop may be that of a signal which the program is yet to get.
        let cause = ptrace::getsiginfo(task).doing("read the cause of the stop")?;
        let (start, dead) = self.dead_stack(self.registers()?.general[Arch::HOST.sp()]);
        // The program's own signals wait, so that their handlers are stepped.
        let open = FAULTS.into_iter().fold(bit(SIGNAL as i32), |open, fault| open | bit(fault));
        requests::set_signal_mask(task, mask | !open).doing("set the signal mask")?;

        self.watchdog.set(Some((task, Instant::now() + patience)));
        // The first signal stops the thread where it is. The second is blocked while the handler
        // of the first runs, and so stops the thread as that returns.
        let mut event = self.resume_to_signal(0);
        if matches!(event, Ok(Event::Signal(_))) {
            event = self.resume_to_signal(SIGNAL as i32);
        }
        let is_late = self.watchdog.set(None).is_none();
        match event? {
            _ if is_late => return Ok(Delivery::TimedOut),
            Event::Ended(ending) => return Ok(Delivery::Crashed(ending)),
            _ => {}
        }

        // Running a handler also settles whether an interrupted system call is restarted.
        state.restore(task).doing("restore the registers")?;
        requests::set_signal_mask(task, mask).doing("restore the signal mask")?;
        ptrace::setsiginfo(task, &cause).doing("restore the cause of the stop")?;
        self.write(start, &dead)?;
        Ok(Delivery::Handled)
    }

    /// Queues the signal, resumes the thread with `first`, and waits until it is to get the queued one.
    fn resume_to_signal(&mut self, mut first: i32) -> Result<Event, Error> {
        requests::signal(self.current, SIGNAL).doing("signal the thread")?;
        loop {
            requests::resume(self.current, false, first).doing("resume the thread")?;
            match self.await_current(false)? {
                Event::Signal(fault) if fault != SIGNAL as i32 => first = fault,
                event => return Ok(event),
            }
        }
    }

    /// The bytes beneath `sp`, as far as they are mapped, and their address.
    fn dead_stack(&self, sp: u64) -> (u64, Vec<u8>) {
        let mut lengths = std::iter::successors(Some(DEAD_STACK.min(sp)), |length| Some(length / 2));
        let read = |length: u64| {
            let mut bytes = vec![0; length as usize];
            (length == 0 || self.read(sp - length, &mut bytes).is_some()).then_some((sp - length, bytes))
        };
        lengths.find_map(read).unwrap_or_default()
    }

    /// Lets `process` go with `SIGTERM`, and waits up to `patience` for its end. The current
    /// thread takes `pending` first.
    pub fn terminate(&mut self, process: u32, pending: Option<i32>, patience: Duration) -> Result<(), Error> {
        let (process, deadline) = (Pid::from_raw(process.cast_signed()), Instant::now() + patience);
        if self.tasks.contains_key(&process) {
            kill(process, Signal::SIGTERM).doing("ask the program to exit")?;
            requests::resume(self.current, false, pending.unwrap_or(0)).doing("resume the thread")?;
        }
        while self.tasks.contains_key(&process) && Instant::now() < deadline {
            self.run(Some(Instant::now() + Duration::from_millis(10)))?;
        }
        Ok(())
    }
}
