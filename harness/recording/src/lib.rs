//! The data that framecheck's emitters, steppers and judge exchange.
//!
//! Nothing here is shared with the unwinder core. Register numbers and the like
//! are stated again on purpose, so that each side checks the other.

#![forbid(unsafe_code)]

mod arch;
mod core_file;
pub mod file;
mod image;
mod latest;
mod link_map;
mod path;
pub mod protocol;
mod signal;
mod stop;

pub use arch::Arch;
pub use core_file::{CoreError, core_file};
pub use image::{Image, Instruction, Rewrite, Segment};
pub use latest::Latest;
pub use link_map::{linked_program, with_link_map};
pub use path::{Activation, CallPath};
pub use signal::{Signal, SignalFrame};
pub use stop::{DartCache, Frame, Memory, Module, Process, RecordKind, Regions, Registers, Stop};
