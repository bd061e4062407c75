//! The 32-bit arm lifter: what A32 and Thumb share.
//!
//! Both match the instruction classes of the ARMv7-A Architecture Reference
//! Manual (DDI 0406C, A5 and A6) directly.

mod a32;
mod thumb;

use super::{Access, Flow, Instruction, Op, Place, TEMPORARY, bit, bits};
use crate::{Address, Mode, Reg};

const SP: u32 = 13;
const LR: u32 = 14;
const PC: u32 = 15;

pub(super) fn lift(bytes: &[u8], at: Place) -> Option<Instruction> {
    if at.mode.is_thumb() { thumb::lift(bytes, at) } else { a32::lift(bytes, at) }
}

/// The values of NZCV at which `condition` holds, one bit for each; `None` if it
/// always does.
fn flags_for(condition: u32) -> Option<u16> {
    const N: u16 = 0xff00;
    const Z: u16 = 0xf0f0;
    const C: u16 = 0xcccc;
    const V: u16 = 0xaaaa;
    let holds = *[Z, C, N, V, C & !Z, !(N ^ V), !Z & !(N ^ V)].get(condition as usize >> 1)?;
    Some(if bit(condition, 0) { !holds } else { holds })
}

fn reg(number: u32) -> Reg {
    Reg(number as u8)
}

/// Builds one instruction. Registers are numbers here, since the pc is one.
struct Lifter {
    out: Instruction,
    /// What the instruction reads from the pc.
    pc: u32,
    condition: u32,
}

impl Lifter {
    fn new(at: Place, length: u32, next: Mode, condition: u32) -> Option<Self> {
        let address = u32::try_from(at.address.0).ok()?;
        let out =
            Instruction::new(Place { address: Address(address.checked_add(length)?.into()), mode: next });
        Some(Self { out, pc: address.wrapping_add(if at.mode.is_thumb() { 4 } else { 8 }), condition })
    }

    fn finish(self) -> Instruction {
        Instruction { condition: flags_for(self.condition), ..self.out }
    }

    fn relative(&self, offset: i32) -> Place {
        Place { address: Address(self.pc.wrapping_add_signed(offset).into()), mode: self.out.next.mode }
    }

    fn branch(&mut self, offset: i32) {
        let target = self.relative(offset);
        self.out.flow = match self.condition {
            14.. => Flow::Jump(target),
            condition => Flow::Branch { target, if_equal: (condition < 2).then_some(condition == 0) },
        };
    }

    /// `bl`, or `blx` with a constant target.
    fn call(&mut self, offset: i32, thumb: bool) {
        let Address(target) = self.relative(offset).address;
        self.out.callee = Some(Place {
            address: Address(if thumb { target } else { target & !3 }),
            mode: Mode::arm(thumb),
        });
        self.out.flow = Flow::Call;
    }

    /// `blx` with a register.
    fn call_in(&mut self, callee: u32) {
        (self.out.flow, self.out.callee_in) = (Flow::Call, Some(reg(callee)));
    }

    /// `bx`.
    fn exchange(&mut self, to: u32) {
        self.out.flow = match to {
            LR => Flow::Return(reg(LR)),
            // A veneer from Thumb into the A32 code that follows it.
            PC => Flow::Jump(Place { address: Address((self.pc & !3).into()), mode: Mode::default() }),
            other => Flow::JumpIndirect(Some(reg(other))),
        };
    }

    /// An unknown value in the pc is a jump that cannot be followed.
    fn clobber(&mut self, to: u32) {
        if to == PC { self.out.flow = Flow::Stop } else { self.out.clobber(Some(reg(to))) }
    }

    /// For a field in which 15 means that there is no register.
    fn clobber_unless_absent(&mut self, to: u32) {
        self.out.clobber((to != PC).then(|| reg(to)));
    }

    fn set(&mut self, to: u32, from: u32, offset: i32) {
        match (to, from) {
            // It skips one instruction, in whose place a constant may stand.
            (PC, PC) => self.out.flow = Flow::Jump(self.relative(offset)),
            (PC, _) if offset == 0 => self.exchange(from),
            (PC, _) | (_, PC) => self.clobber(to),
            _ => self.out.push(Op::Set { to: reg(to), from: reg(from), offset }),
        }
    }

    fn add(&mut self, to: u32, from: u32, amount: u32, subtract: bool) {
        self.set(to, from, if subtract { amount.wrapping_neg() } else { amount }.cast_signed());
    }

    fn constant(&mut self, to: u32, value: u32) {
        if to == PC {
            self.clobber(to)
        } else {
            self.out.push(Op::Constant { to: reg(to), value: value.cast_signed().into() })
        }
    }

    /// `movw` or `movt`.
    fn move_half(&mut self, to: u32, half: u32, top: bool) {
        if top && to != PC {
            self.out.push(Op::Insert { to: reg(to), shift: 16, half: half as u16 })
        } else {
            self.constant(to, half)
        }
    }

    fn combine(&mut self, to: u32, left: u32, right: u32, subtract: bool) {
        if [to, left, right].contains(&PC) {
            self.out.adds_pc = (to != PC && !subtract).then(|| (reg(left.min(right)), self.pc));
            self.clobber(to);
        } else {
            self.out.push(Op::Combine { to: reg(to), left: reg(left), right: reg(right), subtract });
        }
    }

    fn compare(&mut self, left: u32, right: u32) {
        let sp_against = match (left, right) {
            (SP, other) | (other, SP) if other != PC => Some(reg(other)),
            _ => None,
        };
        self.out.push(Op::Flags { sp_against });
    }

    /// Loads or stores one or two registers of `size` bytes each.
    fn access(
        &mut self,
        load: bool,
        (registers, size): (&[u32], u16),
        base: u32,
        offset: Option<i32>,
        (before, writeback): (bool, bool),
    ) {
        if base == PC {
            let literal = offset
                .filter(|_| size == 4)
                .map(|offset| Address((self.pc & !3).wrapping_add_signed(offset).into()));
            match (registers, literal) {
                _ if !load => {}
                ([PC], Some(address)) => self.out.flow = Flow::JumpThrough(address),
                ([to], Some(address)) => self.out.push(Op::Literal { to: reg(*to), address }),
                _ => registers.iter().for_each(|to| self.clobber(*to)),
            }
            return;
        }
        let general = |index| {
            registers
                .get(index)
                .and_then(|number| if *number == PC { load.then_some(TEMPORARY) } else { Some(reg(*number)) })
        };
        let access =
            Access { load, registers: &[general(0), general(1)][..registers.len()], size, base: reg(base) };
        self.out.access(4, &access, offset, before, writeback);
        if load && registers.contains(&PC) {
            self.out.flow = if base == SP { Flow::Return(TEMPORARY) } else { Flow::JumpIndirect(None) };
        }
    }

    /// `ldm` and `stm`, which include `pop` and `push`.
    fn multiple(&mut self, load: bool, list: u32, base: u32, (up, before): (bool, bool), writeback: bool) {
        if base == PC {
            return self.clobber(PC);
        }
        let size = 4 * list.count_ones().cast_signed();
        let lowest = if up { 4 * i32::from(before) } else { 4 * i32::from(!before) - size };
        let offset = |number: u32| lowest + 4 * (list & !(u32::MAX << number)).count_ones().cast_signed();
        // The base is loaded last, and the stack pointer just before it.
        let order = (0..16)
            .filter(|number| ![SP, base].contains(number))
            .chain((base != SP).then_some(SP))
            .chain([base]);
        for number in order.filter(|number| bit(list, *number)) {
            let (base, offset) = (reg(base), offset(number));
            self.out.push(match (load, number) {
                (true, PC) => Op::Load { to: TEMPORARY, base, offset },
                (true, _) => Op::Load { to: reg(number), base, offset },
                (false, PC) => Op::Overwrite { base, offset, size: 4 },
                (false, _) => Op::Store { from: reg(number), base, offset },
            });
        }
        if writeback && !(load && bit(list, base)) {
            self.set(base, base, if up { size } else { -size });
        }
        if load && bit(list, PC) {
            self.out.flow = if base == SP || bit(list, SP) { Flow::Return(TEMPORARY) } else { Flow::Stop };
        }
    }

    /// Floating point and other coprocessors. Bits 25 to 0 are the same in both
    /// instruction sets.
    fn coprocessor(&mut self, word: u32) {
        let (load, base, first) = (bit(word, 20), bits(word, 19, 16), bits(word, 15, 12));
        match bits(word, 25, 21) {
            // mrrc, and vmov to two registers
            0b00010 if load => [first, base].into_iter().for_each(|to| self.clobber_unless_absent(to)),
            0b00010 => {}
            // vldr, vstr, vldm, vstm, vpush, vpop
            0b00000..=0b01111 if base != PC => {
                let (amount, before, writeback) = (4 * bits(word, 7, 0) as u16, bit(word, 24), bit(word, 21));
                let offset = if bit(word, 23) { i32::from(amount) } else { -i32::from(amount) };
                let size = if before && !writeback { 4 << bits(word, 8, 8) } else { amount };
                self.out.access(
                    4,
                    &Access { load, registers: &[None], size, base: reg(base) },
                    Some(offset),
                    before,
                    writeback,
                );
            }
            // mrc, vmrs, and vmov to one register
            0b10000..=0b10111 if load && bit(word, 4) => {
                self.clobber_unless_absent(first);
                self.out.flags_if(first == PC);
            }
            _ => {}
        }
    }

    /// Advanced SIMD loads and stores, which may step their base.
    fn vector_access(&mut self, word: u32) {
        if bits(word, 3, 0) != PC {
            self.clobber_unless_absent(bits(word, 19, 16));
        }
    }
}
