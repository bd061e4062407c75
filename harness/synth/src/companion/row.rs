//! One row of an unwind table, and the instructions that lead from one row to the next.

use std::collections::BTreeMap;

use framecheck_recording::Arch;
use gimli::write::{CallFrameInstruction as Cfi, Expression};

use crate::eh_frame::return_address_column;

/// How to find the caller's stack pointer. Registers go by their DWARF numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cfa {
    /// It is a register plus an offset.
    Sum(u8, i32),
    /// It is stored at that address.
    Stored(u8, i32),
}

/// Where one of the caller's registers is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// In the same register.
    Same,
    /// At this offset from the caller's stack pointer.
    Slot(i32),
    /// It equals the caller's stack pointer.
    Cfa,
    /// At an offset from a register.
    Stored(u8, i32),
    /// In another register.
    Register(u8),
    /// Nowhere.
    Lost,
}

/// What a table says of one instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// The caller's stack pointer.
    pub cfa: Cfa,
    /// It is [`Place::Lost`] in the outermost frame. [`Place::Same`] is the link register.
    pub return_address: Place,
    /// The return address has authentication bits.
    pub is_signed: bool,
    /// The registers that older frames' rows may need, unless they are [`Place::Same`].
    pub saved: BTreeMap<u8, Place>,
}

impl Row {
    /// The row at a function's first instruction.
    pub fn at_entry(arch: Arch) -> Self {
        let pushed = if arch.link().is_none() { arch.word() as i32 } else { 0 };
        Self {
            cfa: Cfa::Sum(arch.sp() as u8, pushed),
            return_address: if pushed > 0 { Place::Slot(-pushed) } else { Place::Same },
            is_signed: false,
            saved: BTreeMap::new(),
        }
    }

    /// Where the caller's `register` is.
    pub fn place(&self, register: u8) -> Place {
        self.saved.get(&register).copied().unwrap_or(Place::Same)
    }

    /// What turns this row into `next`, in the forms that a compiler would choose.
    pub(super) fn changes(&self, next: &Self, arch: Arch) -> Vec<Cfi> {
        let mut changes = Vec::new();
        if next.cfa != self.cfa {
            changes.push(match (self.cfa, next.cfa) {
                (Cfa::Sum(old, _), Cfa::Sum(new, offset)) if old == new => Cfi::CfaOffset(offset),
                (Cfa::Sum(_, old), Cfa::Sum(base, new)) if old == new => Cfi::CfaRegister(column(base)),
                (_, Cfa::Sum(base, offset)) => Cfi::Cfa(column(base), offset),
                (_, Cfa::Stored(base, offset)) => {
                    let mut expression = address(base, offset);
                    expression.op_deref();
                    Cfi::CfaExpression(expression)
                }
            });
        }
        let mut registers = Vec::from_iter(self.saved.keys().chain(next.saved.keys()).copied());
        registers.sort_unstable();
        registers.dedup();
        let moved = registers.into_iter().filter(|register| self.place(*register) != next.place(*register));
        changes.extend(moved.map(|register| rule(column(register), next.place(register))));
        if next.return_address != self.return_address {
            changes.push(rule(return_address_column(arch), next.return_address));
        }
        changes.extend((next.is_signed != self.is_signed).then_some(Cfi::NegateRaState));
        changes
    }
}

fn column(register: u8) -> gimli::Register {
    gimli::Register(register.into())
}

fn address(base: u8, offset: i32) -> Expression {
    let mut expression = Expression::new();
    expression.op_breg(column(base), offset.into());
    expression
}

fn rule(register: gimli::Register, place: Place) -> Cfi {
    match place {
        Place::Same => Cfi::Restore(register),
        Place::Slot(offset) => Cfi::Offset(register, offset),
        Place::Cfa => Cfi::ValOffset(register, 0),
        Place::Stored(base, offset) => Cfi::Expression(register, address(base, offset)),
        Place::Register(other) => Cfi::Register(register, column(other)),
        Place::Lost => Cfi::Undefined(register),
    }
}
