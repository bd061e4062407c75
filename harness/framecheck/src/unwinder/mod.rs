//! The unwinders under test.

mod arm_heuristic;
mod core;
mod frame_pointer;
mod mutants;
mod peers;
mod plug_in;
mod profilers;
mod transcript;

pub use framecheck_recording::{Arch, Frame, Memory, Module, Process, Registers, Stop};
pub use framecheck_trace::JavaFrame;
use serde::{Deserialize, Serialize};

use self::arm_heuristic::ArmHeuristic;
pub use self::core::{Core, Target};
use self::frame_pointer::FramePointer;

pub use self::mutants::{Catch, MUTANTS, Mutant};
pub use self::peers::{PEERS, Peer};
pub use self::plug_in::PlugIn;
pub use self::profilers::{Hosting, Profiler};
use crate::Error;

/// No answer needs more frames than this. An unwinder that finds more is in a
/// cycle.
pub(crate) const MOST_FRAMES: usize = 1 << 20;

/// Something that turns a stop into a stack.
pub trait Unwinder {
    /// Its name in results.
    fn name(&self) -> &str;

    /// What results should say of it, besides its name.
    fn about(&self) -> Option<About> {
        None
    }

    /// What it is to be judged on. By default, that is everything.
    fn claims(&self) -> Claims {
        Claims::default()
    }

    /// What a trace must do for it, if it is a [`Profiler`].
    fn hosting(&self) -> Option<Hosting> {
        None
    }

    /// Called ahead of the first stop, and of each at which the loaded files have changed.
    ///
    /// # Errors
    /// Fails if a file's metadata is unusable.
    fn attach(&mut self, _stop: &Stop<'_>) -> Result<(), Error> {
        Ok(())
    }

    /// Says that only machine frames will be judged, so that it may leave out the rest.
    fn frames_only(&mut self) {}

    /// The stack at `stop`.
    fn unwind(&mut self, stop: &Stop<'_>) -> Answer;

    /// As [`Unwinder::unwind`], but it may return `None`, and answer by [`Unwinder::collect`].
    ///
    /// # Errors
    /// Fails if it can take no more stops, which ends the run.
    fn submit(&mut self, stop: &Stop<'_>) -> Result<Option<Answer>, Error> {
        Ok(Some(self.unwind(stop)))
    }

    /// The oldest answer that it has put off.
    ///
    /// # Errors
    /// As [`Unwinder::submit`].
    fn collect(&mut self) -> Result<Answer, Error> {
        Err(Error::Harness(format!("{} has put off an answer that it cannot give", self.name())))
    }

    /// The rule by which it finds the caller at `stop`, for people to read.
    fn explain(&mut self, _stop: &Stop<'_>) -> String {
        String::new()
    }
}

/// Which release of an unwinder was graded, and on what terms.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct About {
    /// Its version.
    pub version: String,
    /// What it was told of the code and of each stop, and by which interface.
    pub given: String,
}

/// What an unwinder says that it can do. Any other stop is `unclaimed`, and it is not asked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claims {
    /// The instruction sets.
    pub arches: Vec<Arch>,
    /// If not, it claims only call sites: the stops at which a call has just returned.
    pub every_instruction: bool,
    /// If not, only its pcs are compared.
    pub caller_sp: bool,
    /// If not, its logical frames are unjudged.
    pub inlined: bool,
    /// The same for recorded values.
    pub values: bool,
    /// It knows DWARF, and not the runtimes' formats. A case's module is then a file with an exact
    /// `.eh_frame` and symbols, and it is not asked where no such table can give the true stack.
    pub tables: bool,
    /// If not, it follows only the stack pointer, the frame pointer and the link register. It is not
    /// asked where those tables read another.
    pub all_registers: bool,
}

impl Default for Claims {
    fn default() -> Self {
        Self {
            arches: Arch::ALL.into(),
            every_instruction: true,
            caller_sp: true,
            inlined: true,
            values: true,
            tables: false,
            all_registers: true,
        }
    }
}

/// How a walk ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum End {
    /// The unwinder says that the stack is whole.
    #[default]
    Outermost,
    /// It says that it stopped early, and why.
    Stopped(String),
    /// Its interface cannot express this stop, for this reason.
    Unclaimed(String),
    /// It crashed.
    Crashed(String),
    /// It gave no answer in time.
    TimedOut,
}

/// A logical frame, as the runtime's metadata identifies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    /// The function.
    pub function: u64,
    /// The position in it.
    pub position: Option<i64>,
}

/// What metadata says beyond machine frames. Each item comes with the index of
/// its machine frame, in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Logical {
    /// Logical frames, the most deeply inlined first.
    pub scopes: Vec<(usize, Scope)>,
    /// The values at a safepoint, or `None` for one that could not be read.
    pub values: Vec<(usize, Option<u64>)>,
    /// The whole logical stack, newest first, from a runtime whose interpreted functions
    /// belong to no known machine frame. It then stands in for `scopes`.
    pub path: Option<Vec<Called>>,
    /// The metadata may have left some of those out.
    pub is_path_in_doubt: bool,
    /// Equal neighbours among those are to be read as one, so the depth of a recursion is not judged.
    pub is_path_merged: bool,
    /// From a profiler that gives no addresses: the Java method of each machine frame that has one,
    /// newest first. It then stands in for [`Answer::frames`].
    pub java: Option<Vec<Option<JavaFrame>>>,
}

/// One function of a [`Logical::path`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Called {
    /// The number by which the metadata identifies it.
    pub function: u64,
    /// The index of the machine frame that runs it, unless it is interpreted.
    pub frame: Option<usize>,
}

/// An unwinder's stack for one stop.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    /// Newest first, beginning with the stop's own.
    pub frames: Vec<Frame>,
    /// Whether that is all.
    pub end: End,
    /// `None` if the unwinder reads no such metadata.
    pub logical: Option<Logical>,
}

/// An unwinder that can be chosen by name.
pub struct Registered {
    /// Its name.
    pub name: &'static str,
    /// What it is.
    pub summary: &'static str,
    /// Makes one.
    pub make: fn() -> Box<dyn Unwinder>,
}

/// Every unwinder that can be chosen by name.
pub static UNWINDERS: &[Registered] = &[
    Registered {
        name: Core::NAME,
        summary: "framecheck's own walker, with every adapter",
        make: || Box::new(Core::default()),
    },
    Registered {
        name: FramePointer::NAME,
        summary: "follows the chain of frame pointers; the control, which must fail",
        make: || Box::new(FramePointer),
    },
    Registered {
        name: ArmHeuristic::NAME,
        summary: "async-profiler's guesses on arm in HotSpot's stubs and incomplete frames",
        make: || Box::new(ArmHeuristic::default()),
    },
];
