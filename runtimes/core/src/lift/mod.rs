//! Lifts an instruction to the few operations that matter for unwinding.
//!
//! This is all that the analysis knows of an architecture. A lifter may say
//! that a value is unknown, but it must name every general register written.

mod aarch64;
mod arm;
#[cfg(test)]
mod tests;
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
    Constant { to: Reg, value: i64 },
    /// Replaces 16 bits of `to`.
    Insert { to: Reg, shift: u8, half: u16 },
    /// Loads a word that lies among the code.
    Literal { to: Reg, address: Address },
    /// `to = left + right`, or `left - right`.
    Combine { to: Reg, left: Reg, right: Reg, subtract: bool },
    /// Loads the word at `base + offset`.
    Load { to: Reg, base: Reg, offset: i32 },
    /// Stores the word in `from` at `base + offset`.
    Store { from: Reg, base: Reg, offset: i32 },
    /// Stores `size` unknown bytes at `base + offset`.
    Overwrite { base: Reg, offset: i32, size: u16 },
    /// Gives a register an unknown value.
    Clobber(Reg),
    /// Gives several registers unknown values.
    ClobberAll(RegSet),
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
    /// Thumb's `tbb` and `tbh`: jumps by an entry, of this many bytes, of the table
    /// that follows.
    Table(u8),
    /// Jumps to a computed address, in this register if it is in one: a tail call, a
    /// return or an arm of a switch.
    JumpIndirect(Option<Reg>),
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
    /// The bytes of arguments that a return removes.
    pub released: u16,
    /// The target of a direct call.
    pub callee: Option<Place>,
    /// The register that holds the target of any other.
    pub callee_in: Option<Reg>,
    /// On arm, a register that is added to the pc, and what the pc reads as.
    pub adds_pc: Option<(Reg, u32)>,
    /// On arm, the values of NZCV at which it runs, one bit for each.
    pub condition: Option<u16>,
}

/// A load or store of adjacent registers.
struct Access<'a> {
    load: bool,
    /// `None` stands for one that is not a general register.
    registers: &'a [Option<Reg>],
    /// Of each, in bytes.
    size: u16,
    base: Reg,
}

impl Instruction {
    fn new(next: Place) -> Self {
        Self {
            next,
            ops: ArrayVec::new(),
            flow: Flow::Next,
            released: 0,
            callee: None,
            callee_in: None,
            adds_pc: None,
            condition: None,
        }
    }

    fn push(&mut self, op: Op) {
        if self.ops.try_push(op).is_err() {
            self.ops[0] = Op::ClobberAll(RegSet(u32::MAX));
            self.ops.truncate(1);
        }
    }

    fn clobber(&mut self, reg: Option<Reg>) {
        if let Some(reg) = reg {
            self.push(Op::Clobber(reg));
        }
    }

    fn flags_if(&mut self, written: bool) {
        if written {
            self.push(Op::Flags { sp_against: None });
        }
    }

    /// Adds `access`. Its `offset`, if constant, applies `before` or after it,
    /// and with `writeback` stays in the base.
    fn access(&mut self, word: u16, access: &Access<'_>, offset: Option<i32>, before: bool, writeback: bool) {
        let &Access { load, registers, size, base } = access;
        let first = if before { offset } else { Some(0) };
        // A base that is also loaded goes last.
        let reversed = usize::from(registers.len() == 2 && registers[0] == Some(base));
        for index in (0..registers.len()).map(|index| index ^ reversed) {
            let at = first.map(|first| first + i32::from(size) * index as i32);
            match (load, registers[index].filter(|_| size == word), at) {
                (true, Some(to), Some(offset)) => self.push(Op::Load { to, base, offset }),
                (true, ..) => self.clobber(registers[index]),
                (false, Some(from), Some(offset)) => self.push(Op::Store { from, base, offset }),
                (false, None, Some(offset)) => self.push(Op::Overwrite { base, offset, size }),
                (false, _, None) => {}
            }
        }
        match offset {
            Some(offset) if writeback => self.push(Op::Set { to: base, from: base, offset }),
            _ => self.clobber(writeback.then_some(base)),
        }
    }

    /// Whether it pushes `reg`, as a prologue does.
    pub fn pushes(&self, reg: Reg, sp: Reg) -> bool {
        self.writes(sp) && self.stores(reg)
    }

    pub fn stores(&self, reg: Reg) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Store { from, .. } if *from == reg))
    }

    /// Whether it may give `reg` a new value.
    pub fn writes(&self, reg: Reg) -> bool {
        self.ops.iter().any(|op| match *op {
            Op::Set { to, .. } | Op::Constant { to, .. } | Op::Insert { to, .. } | Op::Literal { to, .. } => {
                to == reg
            }
            Op::Combine { to, .. } | Op::Load { to, .. } | Op::Clobber(to) => to == reg,
            Op::ClobberAll(registers) => registers.contains(reg),
            Op::Store { .. } | Op::Overwrite { .. } | Op::Flags { .. } => false,
        })
    }
}

fn bits(word: u32, high: u32, low: u32) -> u32 {
    word << (31 - high) >> (31 - high + low)
}

fn signed(word: u32, high: u32, low: u32) -> i32 {
    word.cast_signed() << (31 - high) >> (31 - high + low)
}

fn bit(word: u32, index: u32) -> bool {
    word >> index & 1 == 1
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
    let length = extent.end.0.saturating_sub(at.address.0).min(if arch == Arch::X86_64 { 15 } else { 4 });
    let bytes = &mut buffer[..length as usize];
    memory.read(at.address, bytes)?;
    let lifted = match arch {
        Arch::X86_64 => x86_64::lift(bytes, at),
        Arch::Aarch64 => aarch64::lift(bytes, at).map(|it| aarch64::follow_computed(it, memory, at, extent)),
        Arch::Arm => arm::lift(bytes, at),
    };
    Ok(lifted.unwrap_or_else(|| {
        let next = Place { address: Address(at.address.0 + length), ..at };
        Instruction { flow: Flow::Stop, ..Instruction::new(next) }
    }))
}
