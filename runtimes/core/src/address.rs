//! Addresses in the target, which need not have the host's word size.

use core::fmt;

use crate::{Arch, Error};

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

/// Processor state that changes what an instruction's bytes mean. Only 32-bit
/// arm has any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mode {
    thumb: bool,
    /// What is left of a Thumb IT block.
    pub(crate) it: u8,
    /// One bit for each value that arm's NZCV flags are known not to have. Half
    /// way through a conditional epilogue, the frame depends on them.
    pub(crate) impossible_flags: u16,
}

/// arm's CPSR: the Thumb bit, and the two parts of the IT state.
const THUMB_BIT: u64 = 1 << 5;
const IT_BITS: u64 = 0x0600_fc00;

impl Mode {
    /// The start of arm code in the Thumb or the A32 instruction set.
    pub fn arm(thumb: bool) -> Self {
        Self { thumb, ..Self::default() }
    }

    /// The mode of a thread whose status register holds `status`.
    pub fn of_status(arch: Arch, status: u64) -> Self {
        if arch != Arch::Arm {
            return Self::default();
        }
        let it = (status >> 8 & 0xfc | status >> 25 & 3) as u8;
        Self { thumb: status & THUMB_BIT != 0, it, impossible_flags: !(1 << (status >> 28 & 15)) }
    }

    /// `status`, changed so that the thread decodes in this mode.
    pub fn in_status(self, arch: Arch, status: u64) -> u64 {
        if arch != Arch::Arm {
            return status;
        }
        let it = u64::from(self.it);
        status & !(THUMB_BIT | IT_BITS)
            | if self.thumb { THUMB_BIT } else { 0 }
            | (it & 0xfc) << 8
            | (it & 3) << 25
    }

    /// Whether this is arm's Thumb instruction set.
    pub fn is_thumb(self) -> bool {
        self.thumb
    }
}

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
