//! The reasons for which a walk ends early.

use crate::{Address, Reg};

/// Why a walk ended before the outermost frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The target has no readable memory at this address.
    #[error("no readable memory at {0}")]
    Unreadable(Address),
    /// No runtime owns the code at this address.
    #[error("no runtime owns the code at {0}")]
    UnknownCode(Address),
    /// Neither metadata nor the code shows where this instruction's caller is.
    #[error("no return, call site or entry is within reach of {0}")]
    NoLandmark(Address),
    /// The metadata for this address is malformed or contradicts itself.
    #[error("the metadata for {0} is malformed")]
    Metadata(Address),
    /// A rule needs a register that newer frames did not preserve.
    #[error("the value of DWARF register {} is lost", .0.0)]
    LostRegister(Reg),
    /// A rule needs a value that it cannot locate.
    #[error("a value has no known location")]
    NoLocation,
    /// The frame at this stack pointer has no caller above it.
    #[error("the stack does not advance past {0}")]
    NoProgress(Address),
    /// The function at this address has left one coroutine's frames, and the next one's may
    /// not be on the stack yet.
    #[error("the code at {0} is copying another coroutine's frames onto the stack")]
    Switching(Address),
}
