//! The x86_64 lifter, on yaxpeax's decoder.

use arrayvec::ArrayVec;
use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Instruction as Decoded, Opcode, Operand, RegSpec, register_class};

use super::{Flow, Instruction, Op, Place, TEMPORARY};
use crate::{Address, Arch, Reg, RegSet};

const RBP: Reg = Reg(6);
const RSP: Reg = Reg(7);
/// DWARF numbers, in the order of the instruction encoding.
const DWARF: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

pub(super) fn lift(bytes: &[u8], at: Place) -> Option<Instruction> {
    let decode = |bytes: &[u8]| InstDecoder::default().decode_slice(bytes).ok();
    let decoded = decode(bytes).or_else(|| decode(&stand_in_for_mask(bytes)?))?;
    let address = Address(at.address.0.checked_add(decoded.len().to_const())?);
    let mut out = Instruction::new(Place { address, ..at });
    let is_last = decoded.len().to_const() == bytes.len() as u64;
    if control(&decoded, is_last, &mut out).is_none() && data(&decoded, &mut out).is_none() {
        opaque(&decoded, &mut out);
    }
    Some(out)
}

/// The decoder lacks AVX-512's instructions on mask registers. This turns one into an
/// AVX instruction of the same length that writes the same general register, or at
/// least the same memory.
fn stand_in_for_mask(bytes: &[u8]) -> Option<ArrayVec<u8, 15>> {
    let mut bytes = ArrayVec::try_from(bytes).ok()?;
    // The last byte of the VEX prefix, and the opcode map.
    let (last, map) = match bytes[..] {
        [0xc5, _, _, ..] => (1, 1),
        [0xc4, selector, _, _, ..] => (2, selector & 31),
        _ => return None,
    };
    let (opcode, prefix) = match (map, bytes[last + 1]) {
        // kmov to memory and to a general register: vmovlpd and vmovmskps.
        (1, 0x91) => (0x13, 1),
        (1, 0x93) => (0x50, 0),
        // The other moves, logic and tests: vucomiss.
        (1, 0x41..=0x4b | 0x90 | 0x92 | 0x98 | 0x99) => (0x2e, 0),
        // The shifts: vroundps.
        (3, 0x30..=0x33) => (0x08, 1),
        _ => return None,
    };
    // Only the short prefix has a register bit here. No second source is named.
    bytes[last] = if last == 1 { bytes[last] & 0x80 } else { 0 } | 0x78 | prefix;
    bytes[last + 1] = opcode;
    Some(bytes)
}

/// Lifts a transfer of control, or returns `None` for anything else.
fn control(decoded: &Decoded, is_last: bool, out: &mut Instruction) -> Option<()> {
    let next = out.next;
    let relative = |offset: i32| Address(next.address.0.wrapping_add_signed(offset.into()));
    let target = || Some(Place { address: relative(immediate(&decoded.operand(0))?), ..next });
    let branch = |if_equal| Some(Flow::Branch { target: target()?, if_equal });
    out.flow = match decoded.opcode() {
        // Code that calls its own next instruction only wants its address.
        Opcode::CALL if target() == Some(next) && !is_last => {
            push(out, None);
            Flow::Next
        }
        Opcode::CALL => {
            (out.callee, out.callee_in) = (target(), whole(&decoded.operand(0)));
            Flow::Call
        }
        // The caller's stack pointer is the one from before its call, so the
        // operand of `ret n` does not count.
        Opcode::RETURN => {
            pop(out, TEMPORARY);
            if let Operand::ImmediateU16 { imm } = decoded.operand(0) {
                out.released = imm;
            }
            Flow::Return(TEMPORARY)
        }
        Opcode::JMP => match decoded.operand(0) {
            Operand::Disp { base, disp } if base == RegSpec::rip() => Flow::JumpThrough(relative(disp)),
            other => target().map_or(Flow::JumpIndirect(whole(&other)), Flow::Jump),
        },
        Opcode::JZ => branch(Some(true))?,
        Opcode::JNZ => branch(Some(false))?,
        Opcode::LOOP | Opcode::LOOPZ | Opcode::LOOPNZ | Opcode::JRCXZ | Opcode::JECXZ | Opcode::XBEGIN => {
            out.push(Op::ClobberAll(RegSet::of(&[0, 2])));
            branch(None)?
        }
        opcode if opcode.is_jcc() => branch(None)?,
        Opcode::UD0 | Opcode::UD1 | Opcode::UD2 | Opcode::INT | Opcode::HLT => Flow::Stop,
        Opcode::JMPF | Opcode::CALLF | Opcode::RETF | Opcode::IRET | Opcode::IRETD | Opcode::IRETQ => {
            Flow::Stop
        }
        _ => return None,
    };
    Some(())
}

/// Lifts a move or sum of whole words, or returns `None` for anything else.
fn data(decoded: &Decoded, out: &mut Instruction) -> Option<()> {
    let (first, second) = (decoded.operand(0), decoded.operand(1));
    let place = |index| address(decoded, index);
    match decoded.opcode() {
        Opcode::NOP | Opcode::ENDBR64 | Opcode::VZEROUPPER => {}
        // A 16-bit push or pop moves the stack pointer by two.
        Opcode::PUSH | Opcode::POP | Opcode::PUSHF | Opcode::POPF | Opcode::LEAVE
            if decoded.prefixes.operand_size() =>
        {
            out.push(Op::ClobberAll(RegSet(u32::MAX)));
        }
        Opcode::PUSH | Opcode::PUSHF => match place(0) {
            Some((base, offset)) => {
                out.push(Op::Load { to: TEMPORARY, base, offset });
                push(out, Some(TEMPORARY));
            }
            None => push(out, whole(&first)),
        },
        Opcode::POP | Opcode::POPF => {
            pop(out, whole(&first).unwrap_or(TEMPORARY));
            out.push(Op::Flags { sp_against: None });
            if let Some((base, offset)) = place(0) {
                out.push(Op::Store { from: TEMPORARY, base, offset });
            }
        }
        Opcode::LEAVE => {
            out.push(Op::Set { to: RSP, from: RBP, offset: 0 });
            pop(out, RBP);
        }
        Opcode::LEA => {
            let (from, offset) = place(1)?;
            out.push(Op::Set { to: whole(&first)?, from, offset });
        }
        Opcode::MOV => out.push(match (whole(&first), whole(&second), wide_immediate(&second)) {
            (Some(to), Some(from), _) => Op::Set { to, from, offset: 0 },
            (Some(to), _, Some(value)) => Op::Constant { to, value },
            (Some(to), ..) => place(1).map(|(base, offset)| Op::Load { to, base, offset })?,
            (None, Some(from), _) => place(0).map(|(base, offset)| Op::Store { from, base, offset })?,
            (None, None, value) => Op::Constant { to: low_half(&first)?, value: (value? as u32).into() },
        }),
        opcode @ (Opcode::ADD | Opcode::SUB) => {
            let (to, subtract) = (whole(&first)?, opcode == Opcode::SUB);
            out.push(match immediate(&second) {
                Some(amount) => {
                    Op::Set { to, from: to, offset: if subtract { amount.checked_neg()? } else { amount } }
                }
                None => Op::Combine { to, left: to, right: whole(&second)?, subtract },
            });
            out.push(Op::Flags { sp_against: None });
        }
        // A fence or a stack probe, which changes nothing in memory.
        Opcode::OR if first.is_memory() && immediate(&second) == Some(0) => {
            out.push(Op::Flags { sp_against: None })
        }
        Opcode::CMP => {
            let sp_against = match (whole(&first), whole(&second)) {
                (Some(RSP), other) | (other, Some(RSP)) => other,
                _ => None,
            };
            out.push(Op::Flags { sp_against });
        }
        _ => return None,
    }
    Some(())
}

/// Makes everything that the instruction writes unknown.
fn opaque(decoded: &Decoded, out: &mut Instruction) {
    let behavior = decoded.behavior();
    for index in 0..decoded.operand_count() {
        let written = behavior.operand_access(index).is_some_and(|access| access.is_write());
        if let Some((base, offset)) = address(decoded, index).filter(|_| written) {
            // `xsave` and its kin have no fixed size; 512 bytes is their least.
            let size = decoded.mem_size().and_then(|size| size.bytes_size()).map_or(512, u16::from);
            out.push(Op::Overwrite { base, offset, size });
        }
    }
    let mut written = RegSet(0);
    let mut note = |operand| {
        if let Operand::Register { reg } = operand
            && let Some(reg) = containing(reg)
        {
            written = written.with(reg);
        }
    };
    match behavior.all_operands() {
        Ok(operands) => {
            operands.iter().filter(|(_, access)| access.is_write()).for_each(|(operand, _)| note(operand))
        }
        // String and system instructions. Their implicit results go to
        // registers that a callee may overwrite.
        Err(_) => {
            note(decoded.operand(0));
            written.0 |= implicit_results(decoded.opcode()).0;
        }
    }
    out.push(Op::ClobberAll(written));
    if decoded.opcode() != Opcode::MOV {
        out.push(Op::Flags { sp_against: None });
    }
}

fn implicit_results(opcode: Opcode) -> RegSet {
    match opcode {
        // rax, rcx and r11. `vfork` holds its return address in rdi meanwhile.
        Opcode::SYSCALL => RegSet::of(&[0, 2, 11]),
        _ => RegSet(!Arch::X86_64.abi().preserved.with(RSP).0),
    }
}

fn push(out: &mut Instruction, value: Option<Reg>) {
    out.push(match value {
        Some(from) => Op::Store { from, base: RSP, offset: -8 },
        None => Op::Overwrite { base: RSP, offset: -8, size: 8 },
    });
    out.push(Op::Set { to: RSP, from: RSP, offset: -8 });
}

fn pop(out: &mut Instruction, to: Reg) {
    out.push(Op::Load { to, base: RSP, offset: 0 });
    if to != RSP {
        out.push(Op::Set { to: RSP, from: RSP, offset: 8 });
    }
}

/// The general register that `spec` is the whole or a part of.
fn containing(spec: RegSpec) -> Option<Reg> {
    let number = match spec.class() {
        register_class::Q | register_class::D | register_class::W | register_class::RB => spec.num(),
        // Without a REX prefix, 4 to 7 are ah, ch, dh and bh.
        register_class::B => spec.num() % 4,
        _ => return None,
    };
    DWARF.get(usize::from(number)).copied().map(Reg)
}

fn whole(operand: &Operand) -> Option<Reg> {
    match *operand {
        Operand::Register { reg } if reg.class() == register_class::Q => containing(reg),
        _ => None,
    }
}

/// A 32-bit register. Writing it clears the upper half.
fn low_half(operand: &Operand) -> Option<Reg> {
    match *operand {
        Operand::Register { reg } if reg.class() == register_class::D => containing(reg),
        _ => None,
    }
}

fn immediate(operand: &Operand) -> Option<i32> {
    wide_immediate(operand)?.try_into().ok()
}

fn wide_immediate(operand: &Operand) -> Option<i64> {
    match *operand {
        Operand::ImmediateI8 { imm } => Some(imm.into()),
        Operand::ImmediateI32 { imm } => Some(imm.into()),
        Operand::ImmediateI64 { imm } => Some(imm),
        _ => None,
    }
}

/// A memory operand of the form register + constant.
fn address(decoded: &Decoded, index: u8) -> Option<(Reg, i32)> {
    if decoded.prefixes.fs() || decoded.prefixes.gs() {
        return None;
    }
    let (reg, offset) = match decoded.operand(index) {
        Operand::MemDeref { base } | Operand::MemDerefMasked { base, .. } => (base, 0),
        Operand::Disp { base, disp } | Operand::DispMasked { base, disp, .. } => (base, disp),
        _ => return None,
    };
    Some((whole(&Operand::Register { reg })?, offset))
}
