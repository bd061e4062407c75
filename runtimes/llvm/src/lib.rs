//! The adapter for LLVM stack maps, version 3.
//!
//! - [`parse`] reads a bare `.llvm_stackmaps` section, and [`load`] reads one
//!   from an ELF file with its relocations applied.
//! - [`CallSites`] finds a record by program counter, and splits it into deopt
//!   operands and GC roots.
//! - [`Llvm`] is the runtime for a walk. It reports inlined frames.
//!
//! A stack map has no function lengths, record kinds or saved registers, and
//! its frame size is wrong at calls with pushed arguments. So bounds come from
//! ELF symbols, kinds from the caller, and rules from `.eh_frame` or the code.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod adapter;
mod call_sites;
mod elf;
mod inlining;
mod map;
mod parse;
mod printout;

pub use adapter::Llvm;
pub use call_sites::{CallSite, CallSites, Kind, Kinds, Operands};
pub use elf::{LoadError, Loaded, load};
pub use map::{Function, LiveOut, Location, Place, Record, StackMap};
pub use parse::{Fault, ParseError, parse};
pub use printout::Printout;
