//! The harness's own table of architectures.

use std::fmt;

use object::elf;
use serde::{Deserialize, Serialize};

/// An instruction set. Registers go by their DWARF numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    /// 64-bit x86.
    X86_64,
    /// 64-bit Arm.
    Aarch64,
    /// 32-bit Arm, in A32 and Thumb.
    Arm,
}

impl Arch {
    /// Every architecture.
    pub const ALL: [Self; 3] = [Self::X86_64, Self::Aarch64, Self::Arm];

    /// The one that this program was built for.
    pub const HOST: Self = cfg_select! {
        target_arch = "x86_64" => Self::X86_64,
        target_arch = "aarch64" => Self::Aarch64,
        target_arch = "arm" => Self::Arm,
    };

    /// Picks this architecture's entry from x86_64's, aarch64's and arm's.
    const fn pick<T: Copy>(self, table: [T; 3]) -> T {
        table[self as usize]
    }

    /// Its name on the command line, in results and in QEMU.
    pub fn name(self) -> &'static str {
        self.pick(["x86_64", "aarch64", "arm"])
    }

    /// Its name in Debian's cross compilers and their folders.
    pub fn gnu_triple(self) -> &'static str {
        self.pick(["x86_64-linux-gnu", "aarch64-linux-gnu", "arm-linux-gnueabihf"])
    }

    /// Its number in an ELF header.
    pub fn elf_machine(self) -> elf::Machine {
        self.pick([elf::EM_X86_64, elf::EM_AARCH64, elf::EM_ARM])
    }

    /// Bytes in a machine word.
    pub fn word(self) -> usize {
        self.pick([8, 8, 4])
    }

    /// How many general registers there are, without the pc.
    pub fn registers(self) -> usize {
        self.pick([16, 32, 15])
    }

    /// The stack pointer.
    pub fn sp(self) -> usize {
        self.pick([7, 31, 13])
    }

    /// The conventional frame pointer.
    pub fn fp(self) -> usize {
        self.pick([6, 29, 11])
    }

    /// The register that a call writes; `None` if it pushes the return address.
    pub fn link(self) -> Option<usize> {
        self.pick([None, Some(30), Some(14)])
    }

    /// The register that holds a system call's number.
    pub fn system_call_register(self) -> usize {
        self.pick([0, 8, 7])
    }

    /// Bytes below the stack pointer that a function may use.
    pub fn red_zone(self) -> u64 {
        self.pick([128, 0, 0])
    }

    /// The instruction that raises `SIGTRAP`. Thumb's is `bkpt`, which an IT
    /// block cannot skip.
    pub fn trap(self, thumb: bool) -> &'static [u8] {
        self.pick([
            &[0xcc],
            &[0x00, 0x00, 0x20, 0xd4],
            if thumb { &[0x00, 0xbe] } else { &[0xf0, 0x01, 0xf0, 0xe7] },
        ])
    }

    /// How far past that instruction the signal's pc is.
    pub fn pc_after_trap(self) -> u64 {
        self.pick([1, 0, 0])
    }

    /// The status register's bit for the Thumb instruction set, or 0.
    pub fn thumb_bit(self) -> u64 {
        self.pick([0, 0, 1 << 5])
    }

    /// The address in a saved return address, without authentication or Thumb
    /// bits.
    pub fn strip(self, return_address: u64) -> u64 {
        return_address & self.pick([u64::MAX, 0xffff_ffff_ffff, !1])
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
