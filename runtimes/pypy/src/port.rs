//! What differs between PyPy's backends (`rpython/jit/backend/*/registers.py` and
//! `regloc.py`, 7.3).

use framecheck_core::{Abi, Address, Arch, Error, Memory, Reg, RegSet};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Port {
    pub abi: &'static Abi,
    /// Holds a constant that is too wide for an instruction.
    pub scratch: Reg,
}

/// The frame pointer's register holds the jitframe, which is in the heap.
const fn without_frame_pointer(arch: Arch) -> Abi {
    Abi { frame_pointers: RegSet(0), ..*arch.abi() }
}

static X86_64: Abi = without_frame_pointer(Arch::X86_64);
static AARCH64: Abi = without_frame_pointer(Arch::Aarch64);
static ARM: Abi = without_frame_pointer(Arch::Arm);

impl Port {
    pub fn new(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => Self { abi: &X86_64, scratch: Reg(11) },
            Arch::Aarch64 => Self { abi: &AARCH64, scratch: Reg(16) },
            Arch::Arm => Self { abi: &ARM, scratch: Reg(12) },
        }
    }

    pub fn word(self) -> u64 {
        self.abi.word.into()
    }

    /// The word that is `index` words past `base`.
    pub fn read(self, memory: &dyn Memory, base: Address, index: u64) -> Result<u64, Error> {
        let address = index.checked_mul(self.word()).and_then(|offset| base.0.checked_add(offset));
        memory.word(self.abi.arch, Address(address.ok_or(Error::Unreadable(base))?))
    }

    /// As [`Port::read`], for a pointer that may be null.
    pub fn link(self, memory: &dyn Memory, base: Address, index: u64) -> Result<Option<Address>, Error> {
        self.read(memory, base, index).map(|link| (link != 0).then_some(Address(link)))
    }

    /// The `N` words from `base` on, in one read.
    pub fn words<const N: usize>(self, memory: &dyn Memory, base: Address) -> Result<[u64; N], Error> {
        let mut buffer = [[0; 8]; N];
        let bytes = &mut buffer.as_flattened_mut()[..N * usize::from(self.abi.word)];
        memory.read(base, bytes)?;
        let mut words = self.words_in(bytes);
        Ok(core::array::from_fn(|_| words.next().unwrap_or_default()))
    }

    pub fn words_in(self, bytes: &[u8]) -> impl Iterator<Item = u64> {
        let words = bytes.chunks_exact(self.abi.word.into());
        words.map(|word| word.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    }
}
