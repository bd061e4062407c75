//! Turns cases into programs.
//!
//! A [`Case`] states intent. A [`Dialect`] lowers it with one runtime's real
//! prologues and epilogues, an emitter encodes it, and the dialect writes that
//! runtime's metadata. The result is an image, and a [`Witness`] that only the
//! judge sees.

#![forbid(unsafe_code)]

mod case;
mod companion;
mod dart;
mod dialect;
mod eh_frame;
mod elf;
mod emit;
mod exidx;
mod flow;
mod hotspot;
mod linked;
mod llvm;
mod native;
mod pypy;
pub mod random;
mod witness;

pub use case::{Case, CaseError, Interpreter, LogicalFrame, Name};
pub use companion::{Cfa, Described, Place, Row, companion};
pub use dialect::{Built, DIALECTS, Dialect};
pub use witness::{Bytecode, Change, Expected, Note, Part, Placement, Position, Role, Safepoint, Witness};
