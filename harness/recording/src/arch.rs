//! The harness's own table of architectures.

use std::fmt;

use serde::Serialize;

/// An instruction set. Registers go by their DWARF numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    /// 64-bit x86.
    X86_64,
}

impl Arch {
    /// Every architecture.
    pub const ALL: [Self; 1] = [Self::X86_64];

    /// The one that this program was built for.
    pub const HOST: Self = Self::X86_64;

    /// Its name on the command line and in results.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
        }
    }

    /// Bytes in a machine word.
    pub fn word(self) -> usize {
        8
    }

    /// How many general registers there are.
    pub fn registers(self) -> usize {
        match self {
            Self::X86_64 => 16,
        }
    }

    /// The stack pointer.
    pub fn sp(self) -> usize {
        match self {
            Self::X86_64 => 7,
        }
    }

    /// The conventional frame pointer.
    pub fn fp(self) -> usize {
        match self {
            Self::X86_64 => 6,
        }
    }

    /// The register that a call writes; `None` if it pushes the return address.
    pub fn link(self) -> Option<usize> {
        match self {
            Self::X86_64 => None,
        }
    }

    /// Bytes below the stack pointer that a function may use.
    pub fn red_zone(self) -> u64 {
        match self {
            Self::X86_64 => 128,
        }
    }

    /// The instruction that raises `SIGTRAP`.
    pub fn trap(self) -> &'static [u8] {
        match self {
            Self::X86_64 => &[0xcc],
        }
    }

    /// How far past that instruction the signal's pc is.
    pub fn pc_after_trap(self) -> u64 {
        match self {
            Self::X86_64 => 1,
        }
    }

    /// The address in a saved return address.
    pub fn strip(self, return_address: u64) -> u64 {
        match self {
            Self::X86_64 => return_address,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
