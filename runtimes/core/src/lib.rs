//! A stack walker that is right at every instruction, prologues and epilogues
//! included.
//!
//! A [`Runtime`] says where its code is and what its metadata vouches for. A
//! [`Walk`] asks any number of them, and reads the machine code wherever the
//! metadata is silent or may be false.
//!
//! # What the caller provides
//! - A [`Memory`] whose reads fail rather than fault.
//! - A [`Cache`] per thread, made before any signal handler needs it.
//!
//! # Signal safety
//! Only [`Cache::new`], [`Workspace::new`] and [`discover_entries`] allocate.
//! Nothing locks, target data cannot cause a panic, and every loop has a bound.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod address;
mod analysis;
mod arch;
mod cache;
mod convention;
mod discover;
mod error;
mod lift;
mod memory;
mod registers;
mod resolve;
mod rule;
mod runtime;
mod spans;
mod walk;

pub use address::{Address, Mode, Pc, PcKind};
pub use analysis::{Line, Workspace, frame_pointer_delta, stack_switch, straight_line};
pub use arch::{Abi, Arch};
pub use cache::Cache;
pub use convention::{Arrivals, Bounded, Convention, Stated};
pub use discover::discover_entries;
pub use error::Error;
pub use memory::{Memory, Region, Watched};
pub use registers::{Context, Reg, RegSet, Registers};
pub use rule::{Base, Found, Layout, Rule, Source};
pub use runtime::{Code, Precision, Runtime, Scope};
pub use walk::{Frame, Walk};
