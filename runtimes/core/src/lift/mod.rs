//! Lifts an instruction to the few operations that matter for unwinding.
//!
//! This is all that the analysis knows of an architecture. A lifter may say
//! that a value is unknown, but it must name every general register written.

mod x86_64;

use core::ops::Range;

use arrayvec::ArrayVec;

use crate::{Address, Arch, Error, Memory, Mode, Reg, RegSet};

/// A scratch register that no architecture has, for values in transit.
pub(crate) const TEMPORARY: Reg = Reg(32);

/// One effect of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    /// `to = from + offset`.
    Set { to: Reg, from: Reg, offset: i32 },
    /// `to = value`.
    Constant { to: Reg, value: i32 },
    /// `to = left + right`, or `left - right`.
    Combine { to: Reg, left: Reg, right: Reg, subtract: bool },
    /// Loads the word at `base + offset`.
    Load { to: Reg, base: Reg, offset: i32 },
    /// Stores the word in `from` at `base + offset`.
    Store { from: Reg, base: Reg, offset: i32 },
    /// Stores `size` unknown bytes at `base + offset`.
    Overwrite { base: Reg, offset: i32, size: u16 },
    /// Gives registers unknown values.
    Clobber(RegSet),
    /// Writes the flags, perhaps by comparing the stack pointer with a register.
    Flags { sp_against: Option<Reg> },
}

/// Where an instruction continues, after its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Next,
    /// Goes to `target` or to the next instruction. `if_equal` says whether
    /// equality takes the branch, if that is what it tests.
    Branch {
        target: Place,
        if_equal: Option<bool>,
    },
    Jump(Place),
    /// Jumps to the address stored in this word.
    JumpThrough(Address),
    /// Calls something. The operations leave out the link and its push.
    Call,
    /// Returns to the address in a register, with the caller's stack pointer.
    Return(Reg),
    /// A trap, or a jump that cannot be followed.
    Stop,
}

/// Where and how to decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub address: Address,
    pub mode: Mode,
}

/// A lifted instruction.
#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub next: Place,
    pub ops: ArrayVec<Op, 20>,
    pub flow: Flow,
}

impl Instruction {
    fn new(next: Place) -> Self {
        Self { next, ops: ArrayVec::new(), flow: Flow::Next }
    }

    fn push(&mut self, op: Op) {
        if self.ops.try_push(op).is_err() {
            self.ops[0] = Op::Clobber(RegSet(u32::MAX));
            self.ops.truncate(1);
        }
    }
}

/// Lifts the instruction at `at`, reading nothing outside `extent`. Bytes that
/// are no instruction give [`Flow::Stop`].
pub(crate) fn lift(
    arch: Arch,
    memory: &dyn Memory,
    at: Place,
    extent: &Range<Address>,
) -> Result<Instruction, Error> {
    let mut buffer = [0; 15];
    let length = extent.end.0.saturating_sub(at.address.0).min(15);
    let bytes = &mut buffer[..length as usize];
    memory.read(at.address, bytes)?;
    let lifted = match arch {
        Arch::X86_64 => x86_64::lift(bytes, at),
    };
    Ok(lifted.unwrap_or_else(|| {
        let next = Place { address: Address(at.address.0 + length), ..at };
        Instruction { flow: Flow::Stop, ..Instruction::new(next) }
    }))
}
