//! The contents of a stack map.

use alloc::string::String;
use alloc::vec::Vec;

use framecheck_core::{Address, Error, Memory, Reg, Registers};

/// The stack map of one compiled module. A linked section holds several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StackMap {
    /// The functions that have records, in no particular order.
    pub functions: Vec<Function>,
    /// The constants that do not fit 32 bits.
    pub constants: Vec<u64>,
}

impl StackMap {
    /// Moves the map with its code, which was at `compiled_at` and now is at
    /// `loaded_at`.
    pub fn relocate(&mut self, compiled_at: Address, loaded_at: Address) {
        for function in &mut self.functions {
            function.address.0 = function.address.0.wrapping_sub(compiled_at.0).wrapping_add(loaded_at.0);
        }
    }
}

/// A function and its records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Its first byte. In an object file, that counts from its section's start.
    pub address: Address,
    /// The size of its frame, or `None` if that is dynamic or realigned. On
    /// x86_64 it leaves out the return address and any pushed arguments.
    pub stack_size: Option<u64>,
    /// Its records.
    pub records: Vec<Record>,
    /// The name of its ELF symbol. A bare section has none.
    pub name: Option<String>,
    /// The size of its ELF symbol.
    pub length: Option<u64>,
}

/// Where values live at one instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Chosen by the producer. It need not be unique.
    pub id: u64,
    /// Counts from the function's first byte.
    pub offset: u32,
    /// The values.
    pub locations: Vec<Location>,
    /// The registers that are live after a patchpoint.
    pub live_outs: Vec<LiveOut>,
}

/// A register that a patchpoint must preserve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiveOut {
    /// Its DWARF number.
    pub register: u16,
    /// The bytes of it that are live.
    pub size: u8,
}

/// One value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// Where it is.
    pub place: Place,
    /// Its size in bytes.
    pub size: u16,
}

/// The five kinds of location. Registers are DWARF numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In a register, from this bit upwards.
    Register(u16, i32),
    /// The value is register + offset: the address of an alloca.
    Direct(u16, i32),
    /// In memory at register + offset.
    Indirect(u16, i32),
    /// A sign-extended constant.
    Constant(i32),
    /// An index into the map's constants, and the constant there.
    ConstantIndex(u32, u64),
}

impl Location {
    /// The value, if it needs no frame.
    pub fn constant(&self) -> Option<i64> {
        match self.place {
            Place::Constant(value) => Some(value.into()),
            Place::ConstantIndex(_, value) => Some(value.cast_signed()),
            _ => None,
        }
    }

    /// The address of the stack slot that holds the value, or of the alloca.
    ///
    /// # Errors
    /// Fails if the value is not on the stack, or its base register is lost.
    pub fn address(&self, registers: &Registers) -> Result<Address, Error> {
        match self.place {
            Place::Direct(base, offset) | Place::Indirect(base, offset) => {
                Address(general(registers, base)?).offset(offset.into())
            }
            _ => Err(Error::NoLocation),
        }
    }

    /// The value in the frame that has `registers`.
    ///
    /// # Errors
    /// Fails if the value is unreadable, in a vector register, or wider than
    /// eight bytes; for the last, read from [`Location::address`].
    pub fn read(&self, memory: &dyn Memory, registers: &Registers) -> Result<u64, Error> {
        let unused_bits = 64_u32.checked_sub(8 * u32::from(self.size)).ok_or(Error::NoLocation)?;
        match self.place {
            Place::Constant(value) => Ok(i64::from(value).cast_unsigned()),
            Place::ConstantIndex(_, value) => Ok(value),
            Place::Direct(..) => Ok(self.address(registers)?.0),
            Place::Indirect(..) => memory.unsigned(self.address(registers)?, self.size.into()),
            Place::Register(register, bit) => {
                let value = general(registers, register)?
                    .checked_shr(bit.cast_unsigned())
                    .ok_or(Error::NoLocation)?;
                Ok(value & u64::MAX.unbounded_shr(unused_bits))
            }
        }
    }
}

fn general(registers: &Registers, number: u16) -> Result<u64, Error> {
    registers.get(Reg(number.try_into().map_err(|_| Error::NoLocation)?))
}
