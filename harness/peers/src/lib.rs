//! Other people's unwinders, unmodified, behind the plug-in protocol.
//!
//! Each needs a process of its own: they export the same symbols, some abort on bad tables, and
//! some walk only a live thread. The libraries are loaded at run time, so none is needed to build.

mod debugger;
mod libdw;
mod library;
mod libunwind;
#[cfg(target_arch = "x86_64")]
mod live;
mod serve;
mod target;

use std::error::Error;

use framecheck_recording::{Arch, Frame, Registers};

pub use self::serve::serve;
use self::target::Target;

/// Why a peer cannot go on.
pub type Failure = Box<dyn Error>;

/// A walk that finds more frames than this is in a cycle.
const MOST_FRAMES: usize = 1 << 18;

/// A peer's answer.
#[derive(Default)]
struct Walk {
    frames: Vec<Frame>,
    /// The reason, if it says that it stopped early.
    stopped: Option<String>,
    /// The reason, if its interface cannot express the stop.
    unclaimed: Option<&'static str>,
}

impl Walk {
    /// Adds a frame, and says whether there is room for more.
    fn push(&mut self, frame: Frame) -> bool {
        self.frames.push(frame);
        self.stopped = (self.frames.len() >= MOST_FRAMES).then(|| "too many frames".into());
        self.stopped.is_none()
    }
}

/// What a peer has to do.
trait Walker {
    fn version(&self) -> String;

    fn arches(&self) -> &'static [Arch];

    fn gives_sp(&self) -> bool {
        true
    }

    /// Called whenever the files have changed.
    fn load(&mut self, target: &Target) -> Result<(), Failure>;

    /// Called for each change to memory.
    fn write(&mut self, _address: u64, _bytes: &[u8]) -> Result<(), Failure> {
        Ok(())
    }

    fn walk(&mut self, target: &Target, registers: &Registers) -> Result<Walk, Failure>;
}

fn open(name: &str) -> Result<Box<dyn Walker>, Failure> {
    Ok(match name {
        "libdw" => Box::new(libdw::Libdw::open()?),
        "libunwind" => Box::new(libunwind::Remote::open()?),
        #[cfg(target_arch = "x86_64")]
        "libunwind-backtrace" => Box::new(live::Live::new(live::Backtrace::open()?)?),
        #[cfg(target_arch = "x86_64")]
        "libgcc" => Box::new(live::Live::new(live::Libgcc::open()?)?),
        "gdb" => Box::new(debugger::Debugger::gdb()?),
        "lldb" => Box::new(debugger::Debugger::lldb()?),
        _ => return Err(format!("no peer is named {name} on this kind of host").into()),
    })
}
