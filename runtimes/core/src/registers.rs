//! General registers, by their DWARF numbers.

use crate::{Error, Pc};

/// A general register, by its DWARF number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Reg(pub u8);

/// No architecture has more general registers than this.
pub(crate) const COUNT: usize = 32;

/// A set of general registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegSet(pub u32);

impl RegSet {
    /// The set of these DWARF numbers.
    pub const fn of(mut numbers: &[u8]) -> Self {
        let mut set = Self(0);
        while let [number, rest @ ..] = numbers {
            set = set.with(Reg(*number));
            numbers = rest;
        }
        set
    }

    const fn bit(reg: Reg) -> u32 {
        if (reg.0 as usize) < COUNT { 1 << reg.0 } else { 0 }
    }

    /// This set and `reg`.
    #[must_use]
    pub const fn with(self, reg: Reg) -> Self {
        Self(self.0 | Self::bit(reg))
    }

    /// This set less `reg`.
    #[must_use]
    pub const fn without(self, reg: Reg) -> Self {
        Self(self.0 & !Self::bit(reg))
    }

    /// Whether `reg` is a member.
    pub const fn contains(self, reg: Reg) -> bool {
        self.0 & Self::bit(reg) != 0
    }

    /// The members, in ascending order.
    pub fn iter(mut self) -> impl Iterator<Item = Reg> {
        core::iter::from_fn(move || {
            let reg = (self.0 != 0).then(|| Reg(self.0.trailing_zeros() as u8))?;
            self = self.without(reg);
            Some(reg)
        })
    }
}

/// A frame's general registers. Those that a callee was free to overwrite are
/// unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    values: [u64; COUNT],
    known: RegSet,
}

impl Registers {
    /// The value of `reg`.
    ///
    /// # Errors
    /// Fails if the value is unknown in this frame.
    pub fn get(&self, reg: Reg) -> Result<u64, Error> {
        let value = self.values.get(usize::from(reg.0)).copied();
        value.filter(|_| self.known.contains(reg)).ok_or(Error::LostRegister(reg))
    }

    /// Makes `reg` known. A number that names no general register is ignored.
    pub fn set(&mut self, reg: Reg, value: u64) {
        if let Some(slot) = self.values.get_mut(usize::from(reg.0)) {
            *slot = value;
            self.known = self.known.with(reg);
        }
    }

    /// Forgets every register outside `kept`.
    pub fn retain(&mut self, kept: RegSet) {
        self.known.0 &= kept.0;
    }
}

/// Registers 0, 1, 2 and so on.
impl FromIterator<u64> for Registers {
    fn from_iter<I: IntoIterator<Item = u64>>(values: I) -> Self {
        let mut registers = Self::default();
        for (reg, value) in RegSet(u32::MAX).iter().zip(values) {
            registers.set(reg, value);
        }
        registers
    }
}

/// All that a walk needs to start from a frame.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    /// Where the frame is.
    pub pc: Pc,
    /// Its registers, the stack pointer among them.
    pub registers: Registers,
}
