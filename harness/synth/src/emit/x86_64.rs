//! The x86_64 emitter.

// dynasm converts every run-time register number, whatever its type.
#![allow(clippy::useless_conversion)]

use dynasmrt::x64::X64Relocation;
use dynasmrt::{DynasmApi, DynasmLabelApi, dynasm};

use super::{Op, Operand, Reg, Test, Width};

type Assembler<'a> = super::Assembler<'a, X64Relocation>;

/// Emits one instruction.
macro_rules! one {
    ($a:ident; $($instruction:tt)*) => {{
        dynasm!($a.ops; .arch x64; $($instruction)*);
        $a.end_instruction();
    }};
}

/// Emits one instruction, with the base register named statically. dynasm gives
/// a run-time base a longer form than compilers do.
macro_rules! based {
    ($a:ident; $base:ident, $offset:ident; $before:tt $after:tt) => {
        based!($a; $base, $offset; $before $after;
            0 rax 1 rdx 2 rcx 3 rbx 4 rsi 5 rdi 6 rbp 7 rsp 8 r8 9 r9 10 r10 11 r11 12 r12 13 r13 14 r14 15 r15)
    };
    ($a:ident; $base:ident, $offset:ident; $before:tt $after:tt; $($number:literal $name:ident)*) => {
        match $base {
            $($number => based!($a; @$name, $offset; $before $after),)*
            _ => unreachable!("x86_64 has 16 registers"),
        }
    };
    ($a:ident; @$name:ident, $offset:ident; [$($before:tt)*] [$($after:tt)*]) => {
        match i8::try_from($offset) {
            Ok(small) => one!($a; $($before)* [BYTE $name + small] $($after)*),
            Err(_) => one!($a; $($before)* [$name + $offset] $($after)*),
        }
    };
}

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
        Op::Sign | Op::Authenticate => {}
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
        _ => encode_for_stubs(a, op),
    }
}

/// The operations that only interpreters and runtime stubs need.
fn encode_for_stubs(a: &mut Assembler<'_>, op: &Op) {
    match *op {
        Op::Compare(left, Operand::Memory(base, offset)) => based!(a; base, offset; [cmp Rq(r(left)),] []),
        Op::Index { to, base, index, shift, down } => match (to == base, shift, down) {
            (true, 0, false) => one!(a; add Rq(r(to)), Rq(r(index))),
            (true, 0, true) => one!(a; sub Rq(r(to)), Rq(r(index))),
            (_, 3, false) => one!(a; lea Rq(r(to)), [Rq(r(base)) + Rq(r(index)) * 8]),
            _ => {
                one!(a; imul Rq(r(index)), Rq(r(index)), if down { -1 << shift } else { 1 << shift });
                one!(a; lea Rq(r(to)), [Rq(r(base)) + Rq(r(index))]);
            }
        },
        Op::ShiftRight(reg, bits) => one!(a; sar Rq(r(reg)), bits as i8),
        Op::Mask { to, from, alignment } if to == from => one!(a; and Rq(r(to)), BYTE -(alignment as i8)),
        Op::LoadPart { to, base, offset, width } => match (width, i32::from(offset)) {
            (Width::Byte, offset) => based!(a; base, offset; [movzx Rd(r(to)), BYTE] []),
            (Width::SignedByte, offset) => based!(a; base, offset; [movsx Rq(r(to)), BYTE] []),
            (Width::Half, offset) => based!(a; base, offset; [movzx Rd(r(to)), WORD] []),
        },
        Op::Select { test, to, from } => match test {
            Test::Equal => one!(a; cmove Rq(r(to)), Rq(r(from))),
            Test::NotEqual => one!(a; cmovne Rq(r(to)), Rq(r(from))),
            Test::Above => one!(a; cmova Rq(r(to)), Rq(r(from))),
            Test::AtMost => one!(a; cmovbe Rq(r(to)), Rq(r(from))),
        },
        Op::JumpVia(base, offset) => based!(a; base, offset; [jmp QWORD] []),
        Op::JumpByTable(table, index) => one!(a; jmp QWORD [Rq(r(table)) + Rq(r(index)) * 8]),
        _ => unreachable!("{op:?} has no encoding here"),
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
