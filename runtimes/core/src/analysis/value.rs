//! Symbolic values: what a register holds, in terms of the state at which an
//! analysis began.

use arrayvec::ArrayVec;

use crate::Reg;

/// Something fixed at the start of the analysis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symbol {
    /// This number, shifted left by 32. With an offset it makes any 48-bit address.
    High(u16),
    /// What a register held.
    Register(Reg),
    /// What memory held at an address in [`Loads`].
    Loaded(u8),
    /// The stack pointer when the instruction with these low address bits last ran.
    Renamed(u16),
}

/// A symbol plus a constant. An unknown value is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Value {
    pub symbol: Symbol,
    pub offset: i32,
}

impl Value {
    pub fn initial(reg: Reg) -> Self {
        Self { symbol: Symbol::Register(reg), offset: 0 }
    }

    pub fn number(value: i64) -> Option<Self> {
        let offset = value as i32;
        let high = value.checked_sub(offset.into())? >> 32;
        Some(Self { symbol: Symbol::High(u16::try_from(high).ok()?), offset })
    }

    pub fn as_number(self) -> Option<i64> {
        let Symbol::High(high) = self.symbol else { return None };
        Some((i64::from(high) << 32) + i64::from(self.offset))
    }

    pub fn plus(self, amount: i32) -> Option<Self> {
        Some(Self { offset: self.offset.checked_add(amount)?, ..self })
    }

    /// `self - other`, if that is a constant.
    pub fn minus(self, other: Self) -> Option<i32> {
        self.offset.checked_sub(other.offset).filter(|_| self.symbol == other.symbol)
    }
}

/// The addresses whose initial contents have been given a symbol.
#[derive(Default)]
pub(super) struct Loads(ArrayVec<Value, 255>);

impl Loads {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn has_room_to_spare(&self) -> bool {
        self.0.len() < self.0.capacity() / 4
    }

    /// The initial contents of `address`.
    pub fn contents(&mut self, address: Value) -> Option<Value> {
        let index = match self.0.iter().position(|known| *known == address) {
            Some(index) => index,
            None => {
                self.0.try_push(address).ok()?;
                self.0.len() - 1
            }
        };
        Some(Value { symbol: Symbol::Loaded(index as u8), offset: 0 })
    }

    /// The address that `symbol` was loaded from.
    pub fn address(&self, symbol: Symbol) -> Option<Value> {
        match symbol {
            Symbol::Loaded(index) => self.0.get(usize::from(index)).copied(),
            _ => None,
        }
    }
}
