//! Steps an image in a forked worker, with a real signal at each instruction.
//!
//! The worker only reports: registers, and the memory that changed. This side
//! keeps a copy of the memory, so an unwinder cannot harm the run and never sees
//! the traps.

mod context;
mod wire;
mod worker;

use std::io::{BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use framecheck_recording::{Image, Memory, Segment};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use self::wire::Message;
use crate::error::Doing;
use crate::image::Sink;
use crate::{Error, poison};

/// A worker that is silent for this long is stuck.
const PATIENCE: Duration = Duration::from_secs(120);

/// An image's memory, as of the latest report.
struct Mirror<'a> {
    text: &'a Segment,
    /// The stack, then the data.
    writable: [Segment; 2],
}

impl<'a> Mirror<'a> {
    fn new(image: &'a Image) -> Self {
        let mut stack = Segment {
            address: image.stack.start,
            bytes: vec![0; (image.stack.end - image.stack.start) as usize],
        };
        poison::fill(image, stack.address, &mut stack.bytes);
        Self { text: &image.text, writable: [stack, image.data.clone()] }
    }

    fn writable(&mut self, address: u64, length: usize) -> Option<&mut [u8]> {
        self.writable.iter_mut().find_map(|segment| segment.slice_mut(address, length))
    }
}

impl Memory for Mirror<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.writable.iter().chain([self.text]).find_map(|segment| segment.read(address, buffer))
    }
}

/// Ends the worker when dropped.
struct Child(Pid);

impl Drop for Child {
    fn drop(&mut self) {
        // It may have exited already, but stays ours until it is waited for.
        let _ = kill(self.0, Signal::SIGKILL);
        let _ = waitpid(self.0, None);
    }
}

pub(crate) fn run(image: &Image, sink: &mut Sink<'_>) -> Result<(), Error> {
    let mut mirror = Mirror::new(image);
    let (ours, theirs) = UnixStream::pair().doing("make a socket for the worker")?;
    ours.set_read_timeout(Some(PATIENCE)).doing("set the worker's time limit")?;
    let _child = Child(worker::fork(image, &mut mirror, theirs)?);
    let mut reports = BufReader::with_capacity(wire::BUFFER, ours);
    loop {
        match wire::receive(&mut reports, &mut mirror) {
            Ok(Message::Stop(registers)) if sink(&registers, &mirror)? => {}
            Ok(Message::Stop(_)) => return Ok(()),
            Ok(Message::Fault { signal, pc }) => {
                return Err(Error::Astray(format!("raised signal {signal} at {pc:#x}")));
            }
            Ok(Message::SetUpFailed(errno)) => {
                return Err(Error::System("map the image in the worker", errno.into()));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(Error::Astray("is stuck in one instruction".into()));
            }
            Err(error) => return Err(Error::System("hear from the worker", error)),
        }
    }
}
