//! The 32-bit arm emitter, for A32 and Thumb-2. dynasm has no back end for
//! either, so only its assembler and relocations are used.

mod encoding;
mod relocation;
#[cfg(test)]
mod tests;

use framecheck_recording::Arch;

use self::encoding::{ALWAYS, Operation};
use super::{Label, Op, Operand, Reg, Test, immediate_steps};
use crate::Role;

type Assembler<'a> = super::Assembler<'a, relocation::Branch>;

/// For operands that fit no immediate. A dialect keeps nothing in it across those.
const TEMPORARY: Reg = 12;
const SP: Reg = 13;
const LR: Reg = 14;
const PC: Reg = 15;
/// As a pair, these bytes are a permanently undefined Thumb instruction.
const PADDING: u8 = 0xde;
const SYS_NANOSLEEP: u32 = 162;
const SYS_EXIT_GROUP: u32 = 248;

fn condition(test: Test) -> u32 {
    match test {
        Test::Equal => 0,
        Test::NotEqual => 1,
        Test::Above => 8,
        Test::AtMost => 9,
    }
}

pub(super) fn encode(a: &mut Assembler<'_>, op: &Op) {
    match *op {
        Op::Sign | Op::Authenticate => {}
        Op::Begin { thumb } => {
            // Thumb functions may start at any halfword, and so abut.
            a.pad(if thumb { 2 } else { 4 }, PADDING);
            a.thumb = thumb;
        }
        Op::Work(seed) => work(a, seed),
        Op::Nop => a.nop(),
        Op::Constant { to, value } => constant(a, to, value),
        Op::AddressOf { to, label } => literal(a, to, code_pointer(a, label)),
        Op::Add { to, from, amount } => add(a, to, from, amount),
        Op::Subtract { to, right } => a.subtract(to, right),
        Op::AlignDown { reg, alignment } => {
            // Thumb cannot mask the stack pointer in place.
            a.mov(TEMPORARY, reg);
            a.clear_low_bits(TEMPORARY, alignment.trailing_zeros());
            a.mov(reg, TEMPORARY);
        }
        Op::Load { to, base, offset } => transfer(a, true, to, base, offset),
        Op::Store { from, base, offset } => transfer(a, false, from, base, offset),
        Op::Push { ref registers, .. } => a.push_or_pop(false, registers),
        Op::Pop { ref registers, .. } => a.push_or_pop(true, registers),
        Op::Compare(left, Operand::Register(right)) => a.compare(left, right),
        Op::Compare(left, Operand::Number(small @ ..256)) => {
            a.with_constant(Operation::Compare, left, left, small)
        }
        Op::Compare(left, Operand::Number(large)) => {
            constant(a, TEMPORARY, large);
            a.compare(left, TEMPORARY);
        }
        Op::Conditionally(test, ref ops) => {
            if a.thumb {
                a.if_then(condition(test), ops.len() as u32);
            }
            a.condition = Some(condition(test));
            ops.iter().for_each(|op| encode(a, op));
            a.condition = None;
        }
        Op::Branch(test, label) => a.branch(condition(test), label),
        Op::Jump(label) if a.is_thumb(label).is_none_or(|thumb| thumb == a.thumb) => a.branch(ALWAYS, label),
        // A plain branch cannot change the instruction set.
        Op::Jump(label) => through_temporary(a, label, false),
        Op::JumpTo(reg) => a.exchange(reg, false),
        Op::Call(label) => a.call(label, a.is_thumb(label) == Some(true)),
        Op::CallTo(reg) => a.exchange(reg, true),
        Op::PatchableCall(label) => {
            // Twelve bytes in both instruction sets.
            if a.thumb {
                a.nop();
            }
            through_temporary(a, label, true);
        }
        Op::Return => a.exchange(LR, false),
        Op::Sleep { timespec } => {
            // The number goes in a preserved register.
            a.mov(TEMPORARY, 7);
            system_call(a, SYS_NANOSLEEP, timespec);
            a.mov(7, TEMPORARY);
        }
        Op::Exit => system_call(a, SYS_EXIT_GROUP, 0),
        _ => encode_for_stubs(a, op),
    }
}

/// The operations that only interpreters and runtime stubs need.
fn encode_for_stubs(a: &mut Assembler<'_>, op: &Op) {
    match *op {
        _ if a.thumb => unreachable!("{op:?} has no Thumb encoding"),
        Op::Index { to, base, index, shift, down } => a.with_shifted(down, to, base, index, shift),
        Op::ShiftRight(reg, bits) => a.shift_right(reg, bits),
        Op::Mask { to, from, alignment } => a.clear_bits(to, from, alignment - 1),
        Op::LoadPart { to, base, offset, width } => a.load_part(width, to, base, offset.into()),
        Op::Select { test, to, from } => {
            encode(a, &Op::Conditionally(test, vec![Op::Add { to, from, amount: 0 }]))
        }
        Op::JumpVia(base, offset) => a.transfer(true, PC, base, offset),
        Op::JumpByTable(table, index) => a.load_indexed(PC, table, index),
        _ => unreachable!("{op:?} has no encoding here"),
    }
}

fn code_pointer(a: &Assembler<'_>, label: Label) -> u32 {
    a.address(label) as u32 | u32::from(a.is_thumb(label) == Some(true))
}

fn through_temporary(a: &mut Assembler<'_>, label: Label, link: bool) {
    let pointer = code_pointer(a, label);
    a.move_half(TEMPORARY, pointer & 0xffff, false);
    a.move_half(TEMPORARY, pointer >> 16, true);
    a.exchange(TEMPORARY, link);
}

fn system_call(a: &mut Assembler<'_>, number: u32, argument: u32) {
    for (to, value) in [(0, argument), (1, 0), (7, number)] {
        constant(a, to, value);
    }
    a.supervisor_call();
}

fn constant(a: &mut Assembler<'_>, to: Reg, value: u32) {
    a.move_half(to, value & 0xffff, false);
    if value > 0xffff {
        a.move_half(to, value >> 16, true);
    }
}

/// Loads `value` from a pool in the middle of the code. Before it lies a word
/// that reads as `pop {r4, pc}`, to catch an unwinder that decodes past a branch.
fn literal(a: &mut Assembler<'_>, to: Reg, value: u32) {
    let (pc, pool) = if a.thumb { ((a.here() + 4) & !3, a.here() + 6) } else { (a.here() + 8, a.here() + 8) };
    let word = (pool + 4).next_multiple_of(4);
    a.transfer(true, to, PC, (word - pc) as i32);
    a.skip((word + 4 - pool) as u32);
    let decoy: &[u8] = if a.thumb { &[0x10, 0xbd] } else { &[0x10, 0x80, 0xbd, 0xe8] };
    a.ops.extend(decoy.iter().cycle().take((word - pool) as usize).copied().chain(value.to_le_bytes()));
    a.end(Role::Data);
}

fn add(a: &mut Assembler<'_>, to: Reg, mut from: Reg, amount: i32) {
    if amount == 0 {
        return a.mov(to, from);
    }
    // Thumb can compute the stack pointer only from itself.
    let sum = if a.thumb && to == SP && from != SP { TEMPORARY } else { to };
    for step in immediate_steps(Arch::Arm, amount.unsigned_abs()) {
        a.with_constant(if amount < 0 { Operation::Subtract } else { Operation::Add }, sum, from, step);
        from = sum;
    }
    if sum != to {
        a.mov(to, sum);
    }
}

fn transfer(a: &mut Assembler<'_>, load: bool, reg: Reg, base: Reg, offset: i32) {
    if (-255..4096).contains(&offset) {
        return a.transfer(load, reg, base, offset);
    }
    add(a, TEMPORARY, base, offset);
    a.transfer(load, reg, TEMPORARY, 0);
}

fn work(a: &mut Assembler<'_>, seed: u32) {
    match seed % 5 {
        0 => a.with_constant(Operation::Add, 3, 3, 0x3f00),
        1 => a.mov(3, LR),
        2 => a.with_constant(Operation::Add, 3, SP, 24),
        3 => a.subtract(3, 11),
        _ => a.move_half(3, 0xbd10, true),
    }
}
