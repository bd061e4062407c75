//! Stops a program at every instruction, and takes the true stack from what it
//! executes.
//!
//! [`step_image`] runs generated code and [`step_program`] a real program.
//! Both hand each stop to a visitor, beside the truth. The truth reads no
//! unwind metadata and shares no code with any unwinder.
//!
//! [`Attached`] gives one stop in each thread of a process that is already running.

mod dart;
mod debugger;
mod decode;
mod error;
mod fetched;
mod gdbstub;
mod guest;
mod host;
mod image;
mod in_process;
mod kernel;
mod loaded;
mod lockstep;
mod poison;
mod procfs;
mod program;
mod ptrace;
mod truth;

pub use debugger::Ending;
pub use decode::Decoder;
pub use error::Error;
pub use guest::{Delivery, Guest};
pub use image::{Stepper, step_image};
pub use in_process::{Sample, Walker, sample_image};
pub use program::{Launch, Start, step_hosting, step_program};
pub use ptrace::{Attached, Thread};
pub use truth::{Base, Confirmed, Era, Event, Handover, JavaFrame, JavaFrames, Origin, Seen, Stack, Visit};
