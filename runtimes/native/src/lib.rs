//! The adapter for ordinary ELF code: symbols, `.eh_frame`, `.ARM.exidx` and
//! signal frames.
//!
//! Parse each loaded file into a [`Module`], and give the walker a [`Native`]
//! that holds them all. Attaching allocates; answering a walk does not.
//! In a signal handler, a [`SignalContext`] gives the frame to start from.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod eh_frame;
mod exidx;
mod expression;
mod module;
mod modules;
mod pieces;
mod signal_context;
mod symbols;
mod trampoline;

pub use module::{AttachError, Module, arch_of};
pub use modules::Native;
pub use signal_context::{SignalContext, is_system_call, signal_context_size};
pub use symbols::{Symbol, Symbols, code_address};
