//! The adapter for HotSpot, the JVM of OpenJDK: compiled methods, the template
//! interpreter, and the stubs and adapters between them.
//!
//! [`HotSpot::attach`] reads the tables that `libjvm.so` exports for debuggers.
//! The JVM needs no flag and no agent. Put the adapter ahead of the native one,
//! which owns the VM's own code.
//!
//! Attaching allocates. Answering a walk and reading names do not.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod adapter;
mod code_cache;
mod continuation;
mod conventions;
mod field;
mod interpreter;
mod method;
mod nmethod;
mod port;
mod scopes;
mod stream;
mod tables;
mod thread;

pub use adapter::HotSpot;
pub use code_cache::{Blob, BlobKind};
pub use interpreter::Codelet;
pub use method::{Method, Text};
pub use nmethod::Nmethod;
pub use tables::AttachError;
