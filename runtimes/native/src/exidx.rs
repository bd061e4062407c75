//! Reads `.ARM.exidx` and `.ARM.extab`, as the Exception Handling ABI for the
//! Arm Architecture defines them (sections 6, 7 and 10).
//!
//! An entry describes a function's body only, so it holds at return addresses
//! and is not offered anywhere else.

use alloc::vec::Vec;

use framecheck_core::{Address, Arch, Base, Error, Layout, Memory, Pc, PcKind, Reg, Region, Source};

const CANNOT_UNWIND: u32 = 1;
const SP: Reg = Reg(13);
const LR: Reg = Reg(14);

/// A copy of a section, at its loaded address.
#[derive(Default, Hash)]
pub(crate) struct Section {
    pub start: Address,
    pub bytes: Vec<u8>,
}

impl Section {
    fn word(&self, address: u64) -> Option<u32> {
        Region { start: self.start, bytes: &self.bytes }
            .unsigned(Address(address), 4)
            .ok()
            .map(|word| word as u32)
    }

    /// Follows the 31-bit relative offset at `address`.
    fn target(&self, address: u64) -> Option<u64> {
        address.checked_add_signed(((self.word(address)? << 1).cast_signed() >> 1).into())
    }
}

#[derive(Default, Hash)]
pub(crate) struct Exidx {
    pub index: Section,
    pub table: Section,
}

impl Exidx {
    /// The layout at `pc`, if an entry gives one.
    pub fn layout(&self, pc: Pc) -> Result<Option<Layout>, Error> {
        let Some(entry) = self.entry(pc.inside()).filter(|_| pc.kind == PcKind::Returned) else {
            return Ok(None);
        };
        if self.index.word(entry + 4) == Some(CANNOT_UNWIND) {
            return Ok(None);
        }
        Ok(run(self.opcodes(entry + 4).ok_or(Error::Metadata(pc.address))?))
    }

    /// The start of the latest function at or before `address` that has an
    /// entry. Linkers merge equal entries, so it may not be the one there.
    pub fn function_before(&self, address: Address) -> Option<Address> {
        let entry = self.entry(address).filter(|entry| self.index.word(entry + 4) != Some(CANNOT_UNWIND))?;
        self.index.target(entry).map(|start| Address(start & !1))
    }

    /// The address of the last entry that starts at or before `address`.
    fn entry(&self, address: Address) -> Option<u64> {
        let at = |index: u64| self.index.start.0.wrapping_add(8 * index);
        let (mut low, mut high) = (0, self.index.bytes.len() as u64 / 8);
        while low < high {
            let middle = low.midpoint(high);
            if self.index.target(at(middle))? & !1 <= address.0 { low = middle + 1 } else { high = middle }
        }
        low.checked_sub(1).map(at)
    }

    fn opcodes(&self, field: u64) -> Option<impl Iterator<Item = u8>> {
        let is_compact = |word: u32| word >> 31 == 1;
        let (section, mut address) = match is_compact(self.index.word(field)?) {
            true => (&self.index, field),
            false => (&self.table, self.index.target(field)?),
        };
        let (skipped, more_words) = match section.word(address)?.to_be_bytes() {
            [0x80, ..] => (1, 0),
            [0x81 | 0x82, count, ..] => (2, count),
            [0x83..=0xff, ..] => return None,
            // A personality routine of its own. Those of GCC and LLVM put a
            // count and the opcodes next.
            _ => {
                address = address.checked_add(4)?;
                (1, section.word(address)?.to_be_bytes()[0])
            }
        };
        let words =
            (0..=u64::from(more_words)).map(move |index| section.word(address.checked_add(4 * index)?));
        words
            .clone()
            .all(|word| word.is_some())
            .then(|| words.flatten().flat_map(u32::to_be_bytes).skip(skipped))
    }
}

/// Runs unwinding opcodes on a virtual stack pointer: a register and an offset.
/// Gives `None` for those that refuse, or that no layout can express.
fn run(mut opcodes: impl Iterator<Item = u8>) -> Option<Layout> {
    let (mut base, mut offset) = (SP, 0_i32);
    let mut slots = [None; 16];
    while let Some(opcode) = opcodes.next().filter(|opcode| *opcode != 0xb0) {
        let (count, mut operand) = (i32::from(opcode & 7) + 1, || opcodes.next());
        let (popped, skipped): (u16, i32) = match opcode {
            0x00..=0x3f => (0, 4 * i32::from(opcode) + 4),
            0x40..=0x7f => (0, -4 * i32::from(opcode & 0x3f) - 4),
            0x80..=0x8f => {
                (Some(u16::from_be_bytes([opcode, operand()?]) << 4).filter(|mask| *mask != 0)?, 0)
            }
            0x90..=0x9f if slots[usize::from(opcode & 15)].is_none() => {
                (base, offset) = (Reg(opcode & 15), 0);
                continue;
            }
            0xa0..=0xaf => (((1 << count) - 1) << 4 | u16::from(opcode & 8) << 11, 0),
            0xb1 => (operand().filter(|mask| (1..16).contains(mask))?.into(), 0),
            0xb2 => (0, uleb128(&mut opcodes)?.checked_mul(4)?.checked_add(0x204)?),
            // Floating-point registers, in two formats.
            0xb3 => (0, 8 * i32::from(operand()? & 15) + 12),
            0xb8..=0xbf => (0, 8 * count + 4),
            0xc8 | 0xc9 => (0, 8 * i32::from(operand()? & 15) + 8),
            0xd0..=0xd7 => (0, 8 * count),
            _ => return None,
        };
        for slot in slots.iter_mut().enumerate().filter(|(number, _)| popped >> number & 1 == 1) {
            *slot.1 = Some((base, offset));
            offset = offset.checked_add(4)?;
        }
        offset = offset.checked_add(skipped)?;
    }

    let source = |reg: Reg| match slots[usize::from(reg.0)] {
        None => Source::Value(Base::Register(reg), 0),
        Some((from, at)) if from == base && slots[13].is_none() => {
            Source::Memory(Base::CallerSp, at.saturating_sub(offset))
        }
        Some((from, at)) => Source::Memory(Base::Register(from), at),
    };
    let abi = Arch::Arm.abi();
    let caller_sp =
        if slots[13].is_some() { source(SP) } else { Source::Value(Base::Register(base), offset) };
    // A call has overwritten the link register, so an entry that restores
    // neither it nor the pc is some other function's.
    let return_address = [Reg(15), LR].into_iter().find(|reg| slots[usize::from(reg.0)].is_some())?;
    let mut layout = Layout::new(abi, caller_sp, source(return_address));
    abi.preserved.iter().for_each(|reg| layout.set(reg, source(reg)));
    Some(layout)
}

fn uleb128(bytes: &mut impl Iterator<Item = u8>) -> Option<i32> {
    let mut value = 0;
    for (byte, shift) in bytes.zip([0, 7, 14, 21]) {
        value |= i32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use alloc::string::{String, ToString};

    use framecheck_core::{Arch, Rule};

    fn rule(opcodes: &[u8]) -> Option<String> {
        super::run(opcodes.iter().copied())
            .map(|layout| Rule::Layout(layout).display(Arch::Arm.abi()).to_string())
    }

    #[test]
    fn opcodes_give_the_layout_that_their_prologue_builds() {
        // push {r4, r5, lr}; vpush {d8-d9}; sub sp, #12
        assert_eq!(rule(&[0x02, 0xd1, 0xa9]).unwrap(), "cfa=sp+40 ra=[cfa-4] r4=[cfa-12] r5=[cfa-8]");
        // push {r0-r3}; push {r7, lr}; add r7, sp, #4
        assert_eq!(rule(&[0x97, 0x40, 0x84, 0x08, 0xb1, 0x0f]).unwrap(), "cfa=r7+20 ra=[cfa-20] r7=[cfa-24]");
        // push {lr}; sub sp, #0x604
        assert_eq!(rule(&[0xb2, 0x80, 0x02, 0x84, 0x00, 0xb0, 0x3f]).unwrap(), "cfa=sp+1544 ra=[cfa-4]");
    }

    #[test]
    fn opcodes_that_refuse_or_are_cut_short_give_none() {
        for opcodes in [&[0x80, 0x00][..], &[0x84], &[0xb2, 0x80], &[0xb0], &[0xff]] {
            assert_eq!(rule(opcodes), None, "{opcodes:x?}");
        }
    }
}
