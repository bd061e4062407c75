//! The adapter for Dart's ahead-of-time snapshots, whose code is "bare
//! instructions": functions and stubs end to end, with a table of their bounds.
//!
//! Parse each loaded file into a [`Snapshot`], and give the walker a [`Dart`] that
//! holds them all. Put it ahead of the native adapter: a snapshot's `.eh_frame`
//! claims that every instruction has a frame, and must not be asked. Put
//! [`Dart::trampolines`] last.
//!
//! Attaching allocates. Answering a walk and reading names do not.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod adapter;
mod conventions;
mod debug_info;
mod error;
mod instructions_table;
mod reverse_pc_lookup;
mod snapshot;
mod table;
mod trampolines;

pub use adapter::Dart;
pub use debug_info::Function;
pub use error::AttachError;
pub use instructions_table::Header;
pub use reverse_pc_lookup::ReversePcLookupCache;
pub use snapshot::{Snapshot, appended_snapshot};
pub use table::{Entry, Table};
pub use trampolines::Trampolines;
