//! The A32 and Thumb-2 encodings of the few instructions that we emit, from the
//! ARMv7-A Architecture Reference Manual (DDI 0406C, A8.8).

use dynasmrt::DynasmLabelApi;

use super::relocation::Branch;
use super::{Assembler, LR, PC, SP};
use crate::emit::{Label, Reg, Width};

pub(super) const ALWAYS: u32 = 14;

/// One instruction. An A32 word leaves out its condition.
enum Encoding {
    A32(u32),
    Narrow(u32),
    Wide(u32),
}
use Encoding::{A32, Narrow, Wide};

/// A register in the field that starts at bit `low`.
fn at(reg: Reg, low: u32) -> u32 {
    u32::from(reg) << low
}

/// A data-processing operation with a constant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Add,
    Subtract,
    Compare,
}

impl Assembler<'_> {
    fn put(&mut self, encoding: Encoding) {
        match encoding {
            A32(word) => self.ops.extend((self.condition.unwrap_or(ALWAYS) << 28 | word).to_le_bytes()),
            Narrow(half) => self.ops.extend((half as u16).to_le_bytes()),
            Wide(word) => self.ops.extend(word.rotate_left(16).to_le_bytes()),
        }
        self.end_instruction();
    }

    fn either(&mut self, a32: u32, thumb: Encoding) {
        self.put(if self.thumb { thumb } else { A32(a32) });
    }

    pub(super) fn nop(&mut self) {
        self.either(0x0320_f000, Narrow(0xbf00));
    }

    /// `it`, for `count` instructions with one condition.
    pub(super) fn if_then(&mut self, condition: u32, count: u32) {
        let last = 1 << (4 - count);
        let same = if condition & 1 == 1 { 16 - 2 * last } else { 0 };
        self.put(Narrow(0xbf00 | condition << 4 | same | last));
    }

    pub(super) fn mov(&mut self, to: Reg, from: Reg) {
        self.either(
            0x01a0_0000 | at(to, 12) | at(from, 0),
            Narrow(0x4600 | at(to >> 3, 7) | at(from, 3) | at(to & 7, 0)),
        );
    }

    /// `movw`, or `movt` for the `top` half.
    pub(super) fn move_half(&mut self, to: Reg, half: u32, top: bool) {
        let (high, low, top) = (half >> 12 << 16, half & 0xfff, u32::from(top));
        self.either(
            0x0300_0000 | top << 22 | high | at(to, 12) | low,
            Wide(0xf240_0000 | top << 23 | high | at(to, 8) | scatter(low)),
        );
    }

    /// `constant` must be eight bits at an even position.
    pub(super) fn with_constant(&mut self, operation: Operation, to: Reg, from: Reg, constant: u32) {
        let shift = if constant < 256 { 0 } else { constant.trailing_zeros() & !1 };
        let rotated = ((32 - shift) / 2 % 16) << 8 | constant >> shift;
        let modified = match constant.leading_zeros() {
            24.. => constant,
            zeros => (zeros + 8) << 7 | (constant >> (24 - zeros)) & 0x7f,
        };
        let (a32, thumb) = match operation {
            Operation::Add => (0x0280_0000 | at(to, 12), 0xf100_0000 | at(to, 8)),
            Operation::Subtract => (0x0240_0000 | at(to, 12), 0xf1a0_0000 | at(to, 8)),
            Operation::Compare => (0x0350_0000, 0xf1b0_0f00),
        };
        let thumb = match (operation, to, from) {
            (Operation::Add | Operation::Subtract, SP, SP) if constant < 512 => {
                Narrow(0xb000 | u32::from(operation == Operation::Subtract) << 7 | constant >> 2)
            }
            _ => Wide(thumb | at(from, 16) | scatter(modified)),
        };
        self.either(a32 | at(from, 16) | rotated, thumb);
    }

    pub(super) fn subtract(&mut self, to: Reg, right: Reg) {
        let operands = at(to, 16) | at(right, 0);
        self.either(0x0040_0000 | at(to, 12) | operands, Wide(0xeba0_0000 | at(to, 8) | operands));
    }

    pub(super) fn compare(&mut self, left: Reg, right: Reg) {
        let thumb = if left < 8 && right < 8 { 0x4280 } else { 0x4500 | at(left >> 3, 7) };
        self.either(
            0x0150_0000 | at(left, 16) | at(right, 0),
            Narrow(thumb | at(right, 3) | at(left & 7, 0)),
        );
    }

    /// `bfc` of the lowest `count` bits.
    pub(super) fn clear_low_bits(&mut self, reg: Reg, count: u32) {
        self.either(
            0x07c0_001f | (count - 1) << 16 | at(reg, 12),
            Wide(0xf36f_0000 | at(reg, 8) | (count - 1)),
        );
    }

    /// `ldr` or `str`, with an offset from -255 to 4095.
    pub(super) fn transfer(&mut self, load: bool, reg: Reg, base: Reg, offset: i32) {
        let operands = u32::from(load) << 20 | at(base, 16) | at(reg, 12) | offset.unsigned_abs();
        let thumb = if offset < 0 { 0xf840_0c00 } else { 0xf8c0_0000 };
        self.either(0x0500_0000 | u32::from(offset >= 0) << 23 | operands, Wide(thumb | operands));
    }

    pub(super) fn push_or_pop(&mut self, pop: bool, registers: &[Reg]) {
        let list: u32 = registers.iter().map(|reg| 1 << reg).sum();
        let extra = 1 << if pop { PC } else { LR };
        let (a32, wide) = match (registers, pop) {
            (&[only], false) => (0x052d_0004 | at(only, 12), 0xf84d_0d04 | at(only, 12)),
            (&[only], true) => (0x049d_0004 | at(only, 12), 0xf85d_0b04 | at(only, 12)),
            (_, false) => (0x092d_0000 | list, 0xe92d_0000 | list),
            (_, true) => (0x08bd_0000 | list, 0xe8bd_0000 | list),
        };
        let narrow = 0xb400 | u32::from(pop) << 11 | u32::from(list & extra != 0) << 8 | list & 0xff;
        self.either(a32, if list & !extra < 256 { Narrow(narrow) } else { Wide(wide) });
    }

    /// `bx`, or `blx` to `link`.
    pub(super) fn exchange(&mut self, to: Reg, link: bool) {
        self.either(
            0x012f_ff10 | u32::from(link) << 5 | at(to, 0),
            Narrow(0x4700 | u32::from(link) << 7 | at(to, 3)),
        );
    }

    fn put_branch(&mut self, encoding: Encoding, label: Label, field: Branch, adjustment: isize) {
        self.put(encoding);
        self.ops.dynamic_relocation(self.label(label), adjustment, 4, 4, field);
    }

    pub(super) fn branch(&mut self, condition: u32, label: Label) {
        let outer = self.condition.replace(condition);
        match (self.thumb, condition) {
            (false, _) => self.put_branch(A32(0x0a00_0000), label, Branch::A32, 0),
            (true, ALWAYS) => self.put_branch(Wide(0xf000_9000), label, Branch::Thumb, 0),
            (true, _) => {
                self.put_branch(Wide(0xf000_8000 | condition << 22), label, Branch::ThumbConditional, 0)
            }
        }
        self.condition = outer;
    }

    /// `bl`, or `blx` into the other instruction set.
    pub(super) fn call(&mut self, label: Label, to_thumb: bool) {
        match (self.thumb, to_thumb) {
            (false, false) => self.put_branch(A32(0x0b00_0000), label, Branch::A32, 0),
            (false, true) => self.put_branch(A32(0xfa00_0000), label, Branch::A32Exchange, 0),
            (true, true) => self.put_branch(Wide(0xf000_d000), label, Branch::Thumb, 0),
            // This counts from the pc rounded down to a word.
            (true, false) => {
                self.put_branch(Wide(0xf000_c000), label, Branch::Thumb, (self.here() & 2) as isize)
            }
        }
    }

    /// A branch over the next `bytes` bytes.
    pub(super) fn skip(&mut self, bytes: u32) {
        self.either(0x0a00_0000 | (bytes / 4).saturating_sub(1), Narrow(0xe000 | (bytes / 2 - 1)));
    }

    pub(super) fn supervisor_call(&mut self) {
        self.either(0x0f00_0000, Narrow(0xdf00));
    }
}

/// A32 only.
impl Assembler<'_> {
    /// `add`, or `sub` if `down`, of a register that is shifted left.
    pub(super) fn with_shifted(&mut self, down: bool, to: Reg, base: Reg, index: Reg, shift: u32) {
        let operation = if down { 0x0040_0000 } else { 0x0080_0000 };
        self.put(A32(operation | at(base, 16) | at(to, 12) | shift << 7 | at(index, 0)));
    }

    /// `asr`.
    pub(super) fn shift_right(&mut self, reg: Reg, bits: u32) {
        self.put(A32(0x01a0_0040 | at(reg, 12) | bits << 7 | at(reg, 0)));
    }

    /// `bic`, with a mask of up to eight bits.
    pub(super) fn clear_bits(&mut self, to: Reg, from: Reg, mask: u32) {
        self.put(A32(0x03c0_0000 | at(from, 16) | at(to, 12) | mask));
    }

    /// `ldrb`, `ldrsb` or `ldrh`, with an offset of up to 255.
    pub(super) fn load_part(&mut self, width: Width, to: Reg, base: Reg, offset: u32) {
        let split = (offset >> 4) << 8 | offset & 15;
        let operation = match width {
            Width::Byte => 0x05d0_0000 | offset,
            Width::SignedByte => 0x01d0_00d0 | split,
            Width::Half => 0x01d0_00b0 | split,
        };
        self.put(A32(operation | at(base, 16) | at(to, 12)));
    }

    /// `ldr` from a table of words.
    pub(super) fn load_indexed(&mut self, to: Reg, table: Reg, index: Reg) {
        self.put(A32(0x0790_0100 | at(table, 16) | at(to, 12) | at(index, 0)));
    }
}

/// Spreads twelve bits over the fields of a wide Thumb instruction.
fn scatter(bits: u32) -> u32 {
    (bits >> 11) << 26 | (bits >> 8 & 7) << 12 | bits & 0xff
}
