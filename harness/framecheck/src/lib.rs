//! Checks stack unwinders at every instruction of JIT code.
//!
//! [`run_case`] compiles a case, steps it and grades unwinders on each stop.
//! [`run_program`] does the same for a real program. The `framecheck` command
//! is a thin layer over the two, and over [`stacks_of`], which walks a live process.
//! A [`Fuzzer`] makes random cases.
//! A [`Recorder`] saves runs, and a [`Recording`] grades them again.
//! [`Trials`] grades your own [`Unwinder`](unwinder::Unwinder) in `cargo test`.

#![forbid(unsafe_code)]

mod adapters;
mod error;
mod expectations;
mod files;
mod fuzz;
mod judge;
mod live;
mod names;
mod recordings;
pub mod report;
mod results;
mod stacks;
mod suite;
mod synthetic;
mod tables;
mod trials;
pub mod unwinder;

pub use error::Error;
pub use expectations::Expectations;
pub use files::Output;
pub use fuzz::{Fuzzer, Unwinders};
pub use judge::{Aspect, Failure, FrameCounts, LogicalCounts, Outcome, Verdict};
pub use live::{record_program, run_program};
pub use names::printable;
pub use recordings::{Expected, ExpectedFrame, Exported, RecordedRun, Recorder, Recording, Track};
pub use results::{Results, Shard};
pub use stacks::{ProcessStacks, PythonCall, PythonStack, SourceFrame, StackFrame, ThreadStack, stacks_of};
pub use suite::{CaseFile, built_in_cases, find_cases};
pub use synthetic::{CaseRun, Job, Line, record_case, run_case};

pub use trials::{Trials, dialects_named};

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = concat!(include_str!("../../../docs/library.md"), include_str!("../../../docs/hotspot.md"), include_str!("../../../docs/dart.md"), include_str!("../../../docs/pypy.md"), include_str!("../../../docs/plug-ins.md"))]
struct Manual;
