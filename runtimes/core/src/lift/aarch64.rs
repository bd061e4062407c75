//! The aarch64 lifter.
//!
//! The encoding is regular, so it matches the instruction classes of the Arm
//! Architecture Reference Manual (DDI 0487, C4.1) directly.

use core::ops::Range;

use super::{Access, Flow, Instruction, Op, Place, bit, bits, signed};
use crate::{Address, Memory, Reg};

const SP: Reg = Reg(31);
const LR: Reg = Reg(30);

/// The register in the five bits from `low`, where 31 is the stack pointer.
fn or_sp(word: u32, low: u32) -> Reg {
    Reg(bits(word, low + 4, low) as u8)
}

/// The same where 31 is the zero register.
fn or_zero(word: u32, low: u32) -> Option<Reg> {
    Some(or_sp(word, low)).filter(|reg| *reg != SP)
}

pub(super) fn lift(bytes: &[u8], at: Place) -> Option<Instruction> {
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    let mut out = Instruction::new(Place { address: at.address.offset(4).ok()?, ..at });
    match bits(word, 28, 25) {
        0b1000 | 0b1001 => immediate(word, &mut out),
        0b1010 | 0b1011 => control(word, at, &mut out),
        0b0101 | 0b1101 => register(word, &mut out),
        0b0111 | 0b1111 => vector(word, &mut out),
        0b0100 | 0b0110 | 0b1100 | 0b1110 => memory(word, &mut out),
        0b0010 => scalable(word, &mut out),
        // Matrix instructions write no general register.
        0b0000 if bit(word, 31) => {}
        _ => return None,
    }
    Some(out)
}

/// `adr`, `sub` and `br` on one register enter an unrolled loop some steps before its end.
/// That is no tail call, and each step has the frame of the end, so the end stands for all.
pub(super) fn follow_computed(
    jump: Instruction,
    memory: &dyn Memory,
    at: Place,
    extent: &Range<Address>,
) -> Instruction {
    let end = || {
        let Flow::JumpIndirect(Some(reg)) = jump.flow else { return None };
        let start = at.address.offset(-8).ok().filter(|start| extent.contains(start))?;
        let words = memory.unsigned(start, 8).ok()?;
        let (adr, sub) = (words as u32, (words >> 32) as u32);
        let registers = [or_sp(adr, 0), or_sp(sub, 0), or_sp(sub, 5)];
        let is_computed = adr & 0x9f00_0000 == 0x1000_0000 && sub >> 24 == 0xcb && registers == [reg; 3];
        let address = start.offset(i64::from(signed(adr, 23, 5)) * 4).ok().filter(|_| is_computed)?;
        Some(Flow::Jump(Place { address, ..at }))
    };
    Instruction { flow: end().unwrap_or(jump.flow), ..jump }
}

fn immediate(word: u32, out: &mut Instruction) {
    let (wide, sets_flags) = (bit(word, 31), bit(word, 29));
    match bits(word, 25, 23) {
        // add, sub
        0b010 => {
            let amount = (bits(word, 21, 10) << (12 * bits(word, 22, 22))).cast_signed();
            let offset = if bit(word, 30) { -amount } else { amount };
            match if sets_flags { or_zero(word, 0) } else { Some(or_sp(word, 0)) } {
                Some(to) if wide => out.push(Op::Set { to, from: or_sp(word, 5), offset }),
                to => out.clobber(to),
            }
            out.flags_if(sets_flags);
        }
        // ands
        0b100 if bits(word, 30, 29) == 0b11 => {
            out.clobber(or_zero(word, 0));
            out.flags_if(true);
        }
        // A move of a rotated run of ones, which is how small negative numbers are made.
        0b100 if word & 0xe040_03e0 == 0xa040_03e0 => {
            let (to, ones) = (or_sp(word, 0), u64::MAX >> (63 - bits(word, 15, 10)));
            out.push(Op::Constant { to, value: ones.rotate_right(bits(word, 21, 16)).cast_signed() });
        }
        // movn
        0b101 if word >> 29 == 0b100 && bits(word, 22, 21) == 0 => {
            if let Some(to) = or_zero(word, 0) {
                out.push(Op::Constant { to, value: !i64::from(bits(word, 20, 5)) });
            }
        }
        // addg, subg, and, orr, eor
        0b011 | 0b100 => out.clobber(Some(or_sp(word, 0))),
        // movz, movk
        0b101 if bit(word, 30) => {
            let Some(to) = or_zero(word, 0) else { return };
            let (shift, half) = (16 * bits(word, 22, 21) as u8, bits(word, 20, 5) as u16);
            out.push(if bit(word, 29) {
                Op::Insert { to, shift, half }
            } else {
                Op::Constant { to, value: i64::from(half) << shift }
            });
        }
        _ => out.clobber(or_zero(word, 0)),
    }
}

fn control(word: u32, at: Place, out: &mut Instruction) {
    let target = |high, low| Place {
        address: Address(at.address.0.wrapping_add_signed(i64::from(signed(word, high, low)) * 4)),
        ..at
    };
    out.flow = match bits(word, 31, 24) {
        0x14..=0x17 => Flow::Jump(target(25, 0)),
        0x94..=0x97 => {
            out.callee = Some(target(25, 0));
            Flow::Call
        }
        0x54 => {
            Flow::Branch { target: target(23, 5), if_equal: (bits(word, 3, 1) == 0).then(|| !bit(word, 0)) }
        }
        0x34 | 0x35 | 0xb4 | 0xb5 => Flow::Branch { target: target(23, 5), if_equal: None },
        0x36 | 0x37 | 0xb6 | 0xb7 => Flow::Branch { target: target(18, 5), if_equal: None },
        // svc
        0xd4 if word & 0x00e0_001f == 1 => {
            out.clobber(Some(Reg(0)));
            Flow::Next
        }
        // Hints and system registers. Signing the link register leaves the
        // address in it.
        0xd5 => {
            out.clobber(or_zero(word, 0).filter(|_| bit(word, 21)));
            out.flags_if(or_zero(word, 0).is_some());
            Flow::Next
        }
        // br, blr, ret, and their authenticating forms
        0xd6 | 0xd7 => match bits(word, 23, 21) {
            0 => Flow::JumpIndirect(Some(Reg(bits(word, 9, 5) as u8))),
            1 => {
                out.callee_in = or_zero(word, 5);
                Flow::Call
            }
            2 => Flow::Return(or_zero(word, 5).unwrap_or(LR)),
            _ => Flow::Stop,
        },
        _ => Flow::Stop,
    };
}

fn register(word: u32, out: &mut Instruction) {
    let (sets_flags, subtract) = (bit(word, 29), bit(word, 30));
    let is_extended_sum = word & 0x1f20_0000 == 0x0b20_0000;
    let to = if is_extended_sum && !sets_flags { Some(or_sp(word, 0)) } else { or_zero(word, 0) };
    let left = if is_extended_sum { Some(or_sp(word, 5)) } else { or_zero(word, 5) };
    // A sum of whole registers, with no shift.
    let is_plain_sum = word & 0x9fe0_fc00 == 0x8b00_0000 || word & 0x9fe0_fc00 == 0x8b20_6000;
    match (to, left, or_zero(word, 16)) {
        (Some(to), _, Some(from)) if word & 0xffe0_ffe0 == 0xaa00_03e0 => {
            return out.push(Op::Set { to, from, offset: 0 });
        }
        (None, Some(SP), sp_against) if is_plain_sum && subtract => {
            return out.push(Op::Flags { sp_against });
        }
        (Some(to), Some(left), Some(right)) if is_plain_sum => {
            out.push(Op::Combine { to, left, right, subtract })
        }
        // pacia, autia, xpaci and their kin
        _ if word & 0xffff_0000 == 0xdac1_0000 => return,
        // ccmp, ccmn
        _ if word & 0x1fe0_0000 == 0x1a40_0000 => {}
        // irg
        _ if word & 0xffe0_fc00 == 0x9ac0_1000 => out.clobber(Some(or_sp(word, 0))),
        _ => out.clobber(to),
    }
    out.flags_if(true);
}

fn vector(word: u32, out: &mut Instruction) {
    let is_conversion = word & 0x5f00_0000 == 0x1e00_0000 && (!bit(word, 21) || bits(word, 15, 10) == 0);
    // scvtf, ucvtf and one fmov go the other way.
    let to_general = is_conversion && !matches!(bits(word, 18, 16), 2 | 3 | 7);
    let is_lane_move = word & 0xbfe0_ec00 == 0x0e00_2c00;
    out.clobber(or_zero(word, 0).filter(|_| to_general || is_lane_move));
    out.flags_if(true);
}

/// SVE, of which a few groups write a general register.
fn scalable(word: u32, out: &mut Instruction) {
    match (bits(word, 31, 24), bits(word, 15, 13)) {
        // addvl, addpl
        (0x04, 0b010) if bit(word, 21) && bit(word, 12) => out.clobber(Some(or_sp(word, 0))),
        (0x04, 0b111) | (0x05, 0b101) | (0x25, 0b100 | 0b101) => out.clobber(or_zero(word, 0)),
        _ => {}
    }
    out.flags_if(true);
}

fn memory(word: u32, out: &mut Instruction) {
    let (base, is_vector) = (or_sp(word, 5), bit(word, 26));
    let general = |low| or_zero(word, low).filter(|_| !is_vector);
    match bits(word, 29, 28) {
        // ldp, stp
        0b10 => {
            let size = if is_vector { 4 << bits(word, 31, 30) } else { 4 << bits(word, 31, 31) };
            // stgp counts in tag granules.
            let unit = if word & 0xc440_0000 == 0x4000_0000 { 16 } else { size };
            let access = Access {
                load: bit(word, 22),
                registers: &[general(0), general(10)],
                size: size as u16,
                base,
            };
            out.access(
                8,
                &access,
                Some(signed(word, 21, 15) * unit),
                bits(word, 24, 23) != 0b01,
                bit(word, 23),
            );
        }
        0b11 => single(word, out),
        // Up to four whole vectors, with a step of their size or of a register.
        0b00 if is_vector && bits(word, 24, 23) == 0b01 => {
            let count = [4, 0, 4, 0, 3, 0, 3, 1, 2, 0, 2].get(bits(word, 15, 12) as usize).unwrap_or(&0);
            out.push(match or_zero(word, 16) {
                Some(right) => Op::Combine { to: base, left: base, right, subtract: false },
                None => Op::Set { to: base, from: base, offset: count << (3 + bits(word, 30, 30)) },
            });
        }
        // Other vector structures, which may step their base.
        0b00 if is_vector => out.clobber(Some(base).filter(|_| bit(word, 23))),
        // Exclusive, ordered and compare-and-swap forms.
        0b00 => {
            let is_swap = bit(word, 21) && (bit(word, 23) || !bit(word, 31));
            let is_pair = bit(word, 21) && !bit(word, 23);
            match (is_swap, bit(word, 22)) {
                (true, _) => [or_zero(word, 16), or_zero(word | 1 << 16, 16).filter(|_| is_pair)],
                (_, true) => [or_zero(word, 0), or_zero(word, 10).filter(|_| is_pair)],
                _ => [or_zero(word, 16).filter(|_| !bit(word, 23)), None],
            }
            .into_iter()
            .for_each(|reg| out.clobber(reg));
        }
        // A literal load of a whole register.
        _ if word >> 24 == 0x58
            && let Some(to) = general(0) =>
        {
            let address = out.next.address.0.wrapping_add_signed(i64::from(signed(word, 23, 5) - 1) * 4);
            out.push(Op::Literal { to, address: Address(address) });
        }
        // Other literal loads, and prefetches.
        _ if !bit(word, 24) => out.clobber(general(0).filter(|_| bits(word, 31, 30) != 3)),
        // Unscaled ordered forms, and stores of tags that leave their base alone.
        _ if !bit(word, 10) => out.clobber(general(0).filter(|_| bits(word, 23, 22) != 0)),
        // Stores of tags that step their base, and memory copies.
        _ if bit(word, 21) => out.clobber(Some(base)),
        _ => [0, 5, 16].into_iter().for_each(|low| out.clobber(or_zero(word, low))),
    }
}

/// Loads and stores of one register.
fn single(word: u32, out: &mut Instruction) {
    let (base, is_vector, scale) = (or_sp(word, 5), bit(word, 26), bits(word, 31, 30));
    let scale = if is_vector && bit(word, 23) { 4 } else { scale };
    let load = if is_vector { bit(word, 22) } else { bits(word, 23, 22) != 0 };
    let is_prefetch = scale == 3 && bit(word, 23);
    let access = Access {
        load,
        registers: &[or_zero(word, 0).filter(|_| !is_vector && !is_prefetch)],
        size: 1 << scale,
        base,
    };
    match (bit(word, 24), bit(word, 21), bits(word, 11, 10)) {
        (true, ..) => out.access(8, &access, Some((bits(word, 21, 10) << scale).cast_signed()), true, false),
        (_, false, form) => out.access(8, &access, Some(signed(word, 20, 12)), form != 0b01, bit(word, 10)),
        (_, _, 0b10) => out.access(8, &access, None, true, false),
        // Atomics, and authenticating loads.
        (_, _, form) => {
            out.clobber(or_zero(word, 0));
            out.clobber(Some(base).filter(|_| form == 0b11));
        }
    }
}
