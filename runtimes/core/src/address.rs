//! Addresses in the target, which need not have the host's word size.

use core::fmt;

use crate::Error;

/// An address in the target.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

impl Address {
    /// The address `bytes` further on.
    ///
    /// # Errors
    /// Fails if the sum leaves the address space.
    pub fn offset(self, bytes: i64) -> Result<Self, Error> {
        self.0.checked_add_signed(bytes).map(Self).ok_or(Error::Unreadable(self))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// How execution came to rest at a program counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PcKind {
    /// The instruction at this address is about to run.
    Interrupted,
    /// The instruction that ends at this address is a call in progress.
    Returned,
}

/// Processor state that changes what an instruction's bytes mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mode {}

/// A frame's program counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pc {
    /// Where execution goes on, without authentication or Thumb bits.
    pub address: Address,
    /// Whether that is a return address.
    pub kind: PcKind,
    /// How to decode from there.
    pub mode: Mode,
}

impl Pc {
    /// The instruction at `address` is about to run.
    pub fn interrupted(address: Address) -> Self {
        Self { address, kind: PcKind::Interrupted, mode: Mode::default() }
    }

    /// A call returns to `address`.
    pub fn returned(address: Address) -> Self {
        Self { address, kind: PcKind::Returned, mode: Mode::default() }
    }

    /// An address inside the instruction that this frame is running.
    ///
    /// A call that never returns may be its function's last instruction, so
    /// its return address can belong to the next function.
    pub fn inside(self) -> Address {
        match self.kind {
            PcKind::Interrupted => self.address,
            PcKind::Returned => Address(self.address.0.saturating_sub(1)),
        }
    }
}
