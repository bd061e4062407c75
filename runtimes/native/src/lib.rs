//! The adapter for ordinary ELF code: symbols and `.eh_frame`.
//!
//! Parse each loaded file into a [`Module`], and give the walker a [`Native`]
//! that holds them all. Attaching allocates; answering a walk does not.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod eh_frame;
mod expression;
mod module;
mod modules;
mod pieces;
mod symbols;

pub use module::{AttachError, Module, arch_of};
pub use modules::Native;
pub use symbols::{Symbol, Symbols};
