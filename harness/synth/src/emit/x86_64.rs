//! The x86_64 emitter.

// dynasm converts every run-time register number, whatever its type.
#![allow(clippy::useless_conversion)]

use dynasmrt::x64::X64Relocation;
use dynasmrt::{DynasmApi, DynasmLabelApi, dynasm};

use super::{Op, Operand, Reg, Test};

type Assembler<'a> = super::Assembler<'a, X64Relocation>;

/// Emits one instruction.
macro_rules! one {
    ($a:ident; $($instruction:tt)*) => {{
        dynasm!($a.ops; .arch x64; $($instruction)*);
        $a.end_instruction();
    }};
}

/// Emits one instruction, with the base register named statically if it is a
/// usual one. dynasm gives a run-time base a longer form than compilers do.
macro_rules! based {
    ($a:ident; $base:ident, $offset:ident; [$($before:tt)*] [$($after:tt)*]) => {
        match ($base, i8::try_from($offset)) {
            (RSP, Ok(small)) => one!($a; $($before)* [BYTE rsp + small] $($after)*),
            (RSP, _) => one!($a; $($before)* [rsp + $offset] $($after)*),
            (RBP, Ok(small)) => one!($a; $($before)* [BYTE rbp + small] $($after)*),
            (RBP, _) => one!($a; $($before)* [rbp + $offset] $($after)*),
            (RBX, _) => one!($a; $($before)* [rbx + $offset] $($after)*),
            (RCX, _) => one!($a; $($before)* [rcx + $offset] $($after)*),
            _ => one!($a; $($before)* [Rq(r($base)) + $offset] $($after)*),
        }
    };
}

const RCX: Reg = 2;
const RBX: Reg = 3;
const RBP: Reg = 6;
const RSP: Reg = 7;
const REX_B: u8 = 0x41;
const INT3: u8 = 0xcc;
const SYS_NANOSLEEP: i32 = 35;
const SYS_EXIT_GROUP: i32 = 231;

/// A register's number in the instruction encoding.
fn r(dwarf: Reg) -> u8 {
    [0, 2, 1, 3, 6, 7, 5, 4].get(usize::from(dwarf)).copied().unwrap_or(dwarf)
}

/// dynasm would give `push rbp` a needless prefix, and many unwinders know only
/// the compilers' one-byte form.
fn push_or_pop(a: &mut Assembler<'_>, opcode: u8, registers: &[Reg], bytes: u32) {
    assert_eq!((registers.len(), bytes), (1, 8), "x86_64 pushes one word at a time");
    let number = r(registers[0]);
    a.ops.extend((number >= 8).then_some(REX_B).into_iter().chain([opcode | (number % 8)]));
    a.end_instruction();
}

pub(super) fn encode(a: &mut Assembler<'_>, op: &Op) {
    match *op {
        Op::Label(_) | Op::Sign | Op::Authenticate => {}
        Op::Begin { .. } => a.pad(16, INT3),
        Op::Work(seed) => work(a, seed),
        Op::Nop => {
            a.ops.extend([0x0f, 0x1f, 0x44, 0x00, 0x08]);
            a.end_instruction();
        }
        Op::Constant { to, value } => one!(a; mov Rd(r(to)), value.cast_signed()),
        Op::AddressOf { to, label } => {
            let label = a.label(label);
            one!(a; lea Rq(r(to)), [=>label]);
        }
        Op::Add { to, from, amount } => add(a, to, from, amount),
        Op::Subtract { to, right } => one!(a; sub Rq(r(to)), Rq(r(right))),
        Op::AlignDown { reg, alignment } => one!(a; and Rq(r(reg)), -alignment.cast_signed()),
        Op::Load { to, base, offset } => based!(a; base, offset; [mov Rq(r(to)),] []),
        Op::Store { from, base, offset } => based!(a; base, offset; [mov] [, Rq(r(from))]),
        Op::Push { ref registers, bytes, .. } => push_or_pop(a, 0x50, registers, bytes),
        Op::Pop { ref registers, bytes, .. } => push_or_pop(a, 0x58, registers, bytes),
        Op::Compare(left, Operand::Register(right)) => one!(a; cmp Rq(r(left)), Rq(r(right))),
        Op::Compare(left, Operand::Number(right)) => one!(a; cmp Rq(r(left)), right.cast_signed()),
        Op::Branch(test, label) => match (test, a.label(label)) {
            (Test::NotEqual, label) => one!(a; jne =>label),
            (Test::Equal, label) => one!(a; je =>label),
            (Test::Above, label) => one!(a; ja =>label),
            (Test::AtMost, label) => one!(a; jbe =>label),
        },
        Op::Jump(label) => {
            let label = a.label(label);
            one!(a; jmp =>label);
        }
        Op::JumpTo(reg) => one!(a; jmp Rq(r(reg))),
        Op::Call(label) => {
            let label = a.label(label);
            one!(a; call =>label);
        }
        Op::CallTo(reg) => one!(a; call Rq(r(reg))),
        Op::PatchableCall(label) => {
            let address = a.address(label).cast_signed();
            one!(a; mov r11, QWORD address);
            one!(a; call r11);
        }
        Op::Return => one!(a; ret),
        Op::Conditionally(..) => unreachable!("only arm has conditional instructions"),
        Op::Sleep { timespec } => {
            one!(a; mov eax, SYS_NANOSLEEP);
            one!(a; mov edi, timespec.cast_signed());
            one!(a; xor esi, esi);
            one!(a; syscall);
        }
        Op::Exit => {
            one!(a; mov eax, SYS_EXIT_GROUP);
            one!(a; xor edi, edi);
            one!(a; syscall);
        }
    }
}

fn add(a: &mut Assembler<'_>, to: Reg, from: Reg, amount: i32) {
    match (to == from, amount, i8::try_from(amount.abs())) {
        (false, 0, _) => one!(a; mov Rq(r(to)), Rq(r(from))),
        (false, ..) => based!(a; from, amount; [lea Rq(r(to)),] []),
        (true, ..0, Ok(small)) if to == RSP => one!(a; sub rsp, BYTE small),
        (true, 0.., Ok(small)) if to == RSP => one!(a; add rsp, BYTE small),
        (true, ..0, _) => one!(a; sub Rq(r(to)), -amount),
        (true, 0.., _) => one!(a; add Rq(r(to)), amount),
    }
}

/// Some of these hold the bytes of `ret`, `push rbp` and `pop rbp`, which
/// mislead an unwinder that decodes from the wrong place.
fn work(a: &mut Assembler<'_>, seed: u32) {
    match seed % 6 {
        0 => one!(a; add rdx, rsi),
        1 => one!(a; mov esi, 0x55c3_5dc3),
        2 => one!(a; lea rdi, [rsp + 24]),
        3 => one!(a; imul r8, rdx),
        4 => one!(a; xor r9d, 0x5de5_8948),
        _ => one!(a; rol r10, 7),
    }
}
