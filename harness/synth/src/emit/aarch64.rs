//! The aarch64 emitter.

// dynasm converts and masks every run-time operand, whatever its type.
#![allow(clippy::useless_conversion, clippy::unnecessary_cast)]

use dynasmrt::aarch64::Aarch64Relocation;
use dynasmrt::{DynasmApi, DynasmLabelApi, dynasm};
use framecheck_recording::Arch;

use super::{Op, Operand, Reg, Test, Width, immediate_steps};

type Assembler<'a> = super::Assembler<'a, Aarch64Relocation>;

/// Emits one instruction.
macro_rules! one {
    ($a:ident; $($instruction:tt)*) => {{
        dynasm!($a.ops; .arch aarch64; $($instruction)*);
        $a.end_instruction();
    }};
}

/// For operands that fit no immediate. No dialect uses it.
const TEMPORARY: Reg = 17;
const SYS_EXIT_GROUP: u32 = 94;
const SYS_NANOSLEEP: u32 = 101;

pub(super) fn encode(a: &mut Assembler<'_>, op: &Op) {
    match *op {
        Op::Begin { .. } => a.pad(16, 0),
        Op::Work(seed) => work(a, seed),
        Op::Nop => one!(a; nop),
        Op::Constant { to, value } => constant(a, to, value),
        Op::AddressOf { to, label } => both_halves(a, to, a.address(label) as u32),
        Op::Add { to, from, amount } => add(a, to, from, amount),
        Op::Subtract { to, right } => one!(a; sub X(to), X(to), X(right)),
        Op::AlignDown { reg, alignment } => {
            // `and` can write the stack pointer, but not read it.
            let mask = u64::from(alignment).wrapping_neg();
            one!(a; add XSP(TEMPORARY), XSP(reg), 0);
            one!(a; and XSP(reg), X(TEMPORARY), mask);
        }
        Op::Load { to, base, offset } => match reach(a, base, offset) {
            (base, offset @ ..0) => one!(a; ldur X(to), [XSP(base), offset]),
            (base, offset) => one!(a; ldr X(to), [XSP(base), offset as u32]),
        },
        Op::Store { from, base, offset } => match reach(a, base, offset) {
            (base, offset @ ..0) => one!(a; stur X(from), [XSP(base), offset]),
            (base, offset) => one!(a; str X(from), [XSP(base), offset as u32]),
        },
        Op::Push { ref registers, bytes, offset } => push(a, registers, bytes.cast_signed(), offset),
        Op::Pop { ref registers, bytes, offset } => pop(a, registers, bytes.cast_signed(), offset),
        Op::Compare(left, Operand::Register(right)) => one!(a; cmp XSP(left), X(right), UXTX),
        Op::Compare(left, Operand::Number(small @ ..4096)) => one!(a; cmp XSP(left), small),
        Op::Compare(left, Operand::Number(large)) => {
            constant(a, TEMPORARY, large);
            one!(a; cmp X(left), X(TEMPORARY));
        }
        Op::Branch(test, label) => match (test, a.label(label)) {
            (Test::NotEqual, label) => one!(a; b.ne =>label),
            (Test::Equal, label) => one!(a; b.eq =>label),
            (Test::Above, label) => one!(a; b.hi =>label),
            (Test::AtMost, label) => one!(a; b.ls =>label),
        },
        Op::Jump(label) => {
            let label = a.label(label);
            one!(a; b =>label);
        }
        Op::JumpTo(reg) => one!(a; br X(reg)),
        Op::Call(label) => {
            let label = a.label(label);
            one!(a; bl =>label);
        }
        Op::CallTo(reg) => one!(a; blr X(reg)),
        Op::PatchableCall(label) => {
            let address = a.address(label) as u32;
            one!(a; movz x16, 0, LSL 32);
            one!(a; movk x16, address >> 16, LSL 16);
            one!(a; movk x16, address & 0xffff);
            one!(a; blr x16);
        }
        Op::Return => one!(a; ret),
        Op::Sign => one!(a; paciasp),
        Op::Authenticate => one!(a; autiasp),
        Op::Sleep { timespec } => system_call(a, SYS_NANOSLEEP, timespec),
        Op::Exit => system_call(a, SYS_EXIT_GROUP, 0),
        _ => encode_for_stubs(a, op),
    }
}

/// The operations that only interpreters and runtime stubs need.
fn encode_for_stubs(a: &mut Assembler<'_>, op: &Op) {
    match *op {
        // An extended register can be shifted by four at most, and only it goes with the stack pointer.
        Op::Index { to, base, index, shift, down } => match (shift, down) {
            (..=4, false) => one!(a; add XSP(to), XSP(base), X(index), UXTX shift),
            (..=4, true) => one!(a; sub XSP(to), XSP(base), X(index), UXTX shift),
            (_, false) => one!(a; add X(to), X(base), X(index), LSL shift),
            (_, true) => one!(a; sub X(to), X(base), X(index), LSL shift),
        },
        Op::ShiftRight(reg, bits) => one!(a; asr X(reg), X(reg), bits),
        Op::Mask { to, from, alignment } => {
            one!(a; and XSP(to), X(from), u64::from(alignment).wrapping_neg())
        }
        Op::LoadPart { to, base, offset, width } => match (width, i32::from(offset)) {
            (Width::Byte, offset) => one!(a; ldurb W(to), [XSP(base), offset]),
            (Width::SignedByte, offset) => one!(a; ldursb X(to), [XSP(base), offset]),
            (Width::Half, offset) => one!(a; ldurh W(to), [XSP(base), offset]),
        },
        Op::Select { test, to, from } => match test {
            Test::Equal => one!(a; csel X(to), X(from), X(to), eq),
            Test::NotEqual => one!(a; csel X(to), X(from), X(to), ne),
            Test::Above => one!(a; csel X(to), X(from), X(to), hi),
            Test::AtMost => one!(a; csel X(to), X(from), X(to), ls),
        },
        Op::JumpVia(base, offset) => {
            one!(a; ldr x8, [XSP(base), offset as u32]);
            one!(a; br x8);
        }
        Op::JumpByTable(table, index) => {
            one!(a; ldr x9, [XSP(table), W(index), UXTW 3]);
            one!(a; br x9);
        }
        _ => unreachable!("{op:?} has no encoding here"),
    }
}

fn system_call(a: &mut Assembler<'_>, number: u32, argument: u32) {
    for (to, value) in [(0, argument), (1, 0), (8, number)] {
        constant(a, to, value);
    }
    one!(a; svc 0);
}

fn constant(a: &mut Assembler<'_>, to: Reg, value: u32) {
    if value > 0xffff { both_halves(a, to, value) } else { one!(a; movz X(to), value) }
}

fn both_halves(a: &mut Assembler<'_>, to: Reg, value: u32) {
    one!(a; movz X(to), value & 0xffff);
    one!(a; movk X(to), value >> 16, LSL 16);
}

fn add(a: &mut Assembler<'_>, to: Reg, mut from: Reg, amount: i32) {
    for step in immediate_steps(Arch::Aarch64, amount.unsigned_abs()) {
        match (amount < 0, step < 4096) {
            (false, true) => one!(a; add XSP(to), XSP(from), step),
            (false, false) => one!(a; add XSP(to), XSP(from), step >> 12, LSL 12),
            (true, true) => one!(a; sub XSP(to), XSP(from), step),
            (true, false) => one!(a; sub XSP(to), XSP(from), step >> 12, LSL 12),
        }
        from = to;
    }
}

/// A base and offset that one load or store can encode.
fn reach(a: &mut Assembler<'_>, base: Reg, offset: i32) -> (Reg, i32) {
    if (-256..32768).contains(&offset) {
        return (base, offset);
    }
    add(a, TEMPORARY, base, offset);
    (TEMPORARY, 0)
}

fn push(a: &mut Assembler<'_>, registers: &[Reg], bytes: i32, offset: u32) {
    match (registers, bytes) {
        (&[only], 0) => one!(a; str X(only), [sp, offset]),
        (&[only], _) => one!(a; str X(only), [sp, -bytes]!),
        (&[low, high], 0) => one!(a; stp X(low), X(high), [sp, offset as i32]),
        (&[low, high], _) => one!(a; stp X(low), X(high), [sp, -bytes]!),
        _ => one!(a; sub sp, sp, bytes as u32),
    }
}

fn pop(a: &mut Assembler<'_>, registers: &[Reg], bytes: i32, offset: u32) {
    match (registers, bytes) {
        (&[only], 0) => one!(a; ldr X(only), [sp, offset]),
        (&[only], _) => one!(a; ldr X(only), [sp], bytes),
        (&[low, high], 0) => one!(a; ldp X(low), X(high), [sp, offset as i32]),
        (&[low, high], _) => one!(a; ldp X(low), X(high), [sp], bytes),
        _ => one!(a; add sp, sp, bytes as u32),
    }
}

fn work(a: &mut Assembler<'_>, seed: u32) {
    match seed % 6 {
        0 => one!(a; add x2, x2, x3),
        1 => one!(a; mov x3, x30),
        2 => one!(a; add x4, sp, 24),
        3 => one!(a; mul x5, x5, x2),
        4 => one!(a; eor x6, x6, x29),
        _ => one!(a; ror x7, x7, 7),
    }
}
