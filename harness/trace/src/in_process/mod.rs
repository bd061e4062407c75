//! Runs an image in a forked copy of this process.

mod child;
mod context;
mod sampler;
mod stepper;
mod wire;

use std::fs;
use std::io::{BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use framecheck_recording::{Frame, Image, Memory, Registers, Segment};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use self::child::Handler;
pub use self::sampler::{Sample, Walker, sample_image};
pub(crate) use self::stepper::run;
use self::wire::Message;
use crate::error::Doing;
use crate::{Error, poison};

/// A worker that is silent for this long is stuck.
const PATIENCE: Duration = Duration::from_secs(120);

/// An image's memory, as of the latest report.
struct Mirror<'a> {
    text: &'a Segment,
    /// The stack, the data, the heap and the code that may change, which is their order from the top.
    writable: [Segment; 4],
}

impl<'a> Mirror<'a> {
    fn new(image: &'a Image) -> Self {
        let mut stack = Segment {
            address: image.stack.start,
            bytes: vec![0; (image.stack.end - image.stack.start) as usize],
        };
        poison::fill(image, stack.address, &mut stack.bytes);
        Self {
            text: &image.text,
            writable: [stack, image.data.clone(), image.heap.clone(), image.code.clone()],
        }
    }

    fn writable(&mut self, address: u64, length: usize) -> Option<&mut [u8]> {
        self.writable.iter_mut().find_map(|segment| segment.slice_mut(address, length))
    }
}

impl Memory for Mirror<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let [stack, data, heap, code] = &self.writable;
        let segment = match address {
            _ if address >= stack.address => stack,
            _ if address >= data.address => data,
            _ if address >= heap.address => heap,
            _ if address >= code.address => code,
            _ => self.text,
        };
        segment.read(address, buffer)
    }
}

/// The parent's end of a child. Dropping it ends the child.
struct Worker {
    pid: Pid,
    reports: BufReader<UnixStream>,
}

impl Worker {
    fn start(image: &Image, handler: &mut Handler<'_>) -> Result<Self, Error> {
        let (ours, theirs) = UnixStream::pair().doing("make a socket for the worker")?;
        ours.set_read_timeout(Some(PATIENCE)).doing("set the worker's time limit")?;
        let pid = child::fork(image, theirs, &mut |child, signal, context| handler(child, signal, context))?;
        Ok(Self { pid, reports: BufReader::with_capacity(wire::BUFFER, ours) })
    }

    /// The registers of the next stop, with `mirror` brought up to date.
    fn next_stop(&mut self, mirror: &mut Mirror<'_>) -> Result<Registers, Error> {
        match wire::receive(&mut self.reports, mirror) {
            Ok(Message::Stop(registers)) => Ok(registers),
            Ok(Message::Fault { signal, pc }) => {
                Err(Error::Astray(format!("raised signal {signal} at {pc:#x}")))
            }
            Ok(Message::SetUpFailed(errno)) => Err(Error::System("set up the worker", errno.into())),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let state =
                    |name| fs::read_to_string(format!("/proc/{}/{name}", self.pid)).unwrap_or_default();
                let (call, wait) = (state("syscall"), state("wchan"));
                Err(Error::Astray(format!("is stuck; the kernel says `{}` and `{wait}`", call.trim_end())))
            }
            Err(error) => Err(Error::System("hear from the worker", error)),
        }
    }

    fn next_frames(&mut self) -> Result<Vec<Frame>, Error> {
        wire::receive_frames(&mut self.reports).doing("hear from the worker")
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // It may have exited already, but stays ours until it is waited for.
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = waitpid(self.pid, None);
    }
}
