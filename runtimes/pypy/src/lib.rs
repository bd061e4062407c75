//! The adapter for PyPy's JIT: its codemap, and the shadow stacks that vmprof reads.
//!
//! Attach a [`PyPy`] to the loaded `libpypy`, and give it to the walker last: no table
//! lists PyPy's shared stubs, so it claims all code that no other runtime has.
//! [`PyPy::python_stack`] then turns a walk's frames into Python frames.
//!
//! The library is stripped, so its data is found by searching, and only once it is in
//! use. [`PyPy::find_codemap`] and [`PyPy::find_threads`] do that, and are slow. Machine
//! frames need neither.
//!
//! Only attaching, [`Bridges::new`] and [`Profile::parse`] allocate.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod adapter;
mod block;
mod codemap;
mod inlining;
mod lineage;
mod port;
mod profile;
mod python;
mod search;
mod threads;
mod vmprof;

pub use adapter::PyPy;
pub use block::Block;
pub use lineage::Bridges;
pub use profile::{CodeObject, Profile, ProfileError};
pub use python::{MachineFrame, PythonFrame, Running, Sample, Written};
pub use threads::Thread;
