//! The A32 instruction set.

use super::{Lifter, PC};
use crate::lift::{Flow, Instruction, Place, bit, bits, signed};

pub(super) fn lift(bytes: &[u8], at: Place) -> Option<Instruction> {
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    let mut lifter = Lifter::new(at, 4, at.mode, bits(word, 31, 28))?;
    let l = &mut lifter;
    let is_miscellaneous = word & 0x0190_0000 == 0x0100_0000;
    match bits(word, 27, 25) {
        // Without a condition: blx, vector loads and stores, hints and barriers.
        0b101 if l.condition == 15 => l.call(signed(word, 23, 0) * 4 + 2 * i32::from(bit(word, 24)), true),
        0b010 if l.condition == 15 && word & 0x0110_0000 == 0 => l.vector_access(word),
        0b000..=0b100 if l.condition == 15 => {}

        0b000 if word & 0xf0 == 0x90 => multiply_or_exclusive(l, word),
        0b000 if word & 0x90 == 0x90 => extra_access(l, word),
        0b000 if is_miscellaneous => miscellaneous(l, word),
        0b001 if is_miscellaneous && !bit(word, 21) => {
            l.move_half(bits(word, 15, 12), bits(word, 19, 16) << 12 | bits(word, 11, 0), bit(word, 22))
        }
        // msr, and hints
        0b001 if is_miscellaneous => l.out.flags_if(bits(word, 19, 16) != 0),
        0b000 | 0b001 => data(l, word),
        0b011 if bit(word, 4) => media(l, word),
        0b010 | 0b011 => {
            let amount = (!bit(word, 25)).then(|| bits(word, 11, 0));
            indexed(
                l,
                word,
                bit(word, 20),
                (&[bits(word, 15, 12)], if bit(word, 22) { 1 } else { 4 }),
                amount,
            );
        }
        0b100 => l.multiple(
            bit(word, 20),
            bits(word, 15, 0),
            bits(word, 19, 16),
            (bit(word, 23), bit(word, 24)),
            bit(word, 21),
        ),
        0b101 if bit(word, 24) => l.call(signed(word, 23, 0) * 4, false),
        0b101 => l.branch(signed(word, 23, 0) * 4),
        // svc
        0b111 if bit(word, 24) => l.clobber(0),
        _ => l.coprocessor(word),
    }
    Some(lifter.finish())
}

fn indexed(l: &mut Lifter, word: u32, load: bool, what: (&[u32], u16), amount: Option<u32>) {
    let offset =
        amount.map(|amount| if bit(word, 23) { amount.cast_signed() } else { -amount.cast_signed() });
    l.access(load, what, bits(word, 19, 16), offset, (bit(word, 24), !bit(word, 24) || bit(word, 21)));
}

/// Halfwords, signed bytes and pairs.
fn extra_access(l: &mut Lifter, word: u32) {
    let first = bits(word, 15, 12);
    let amount = bit(word, 22).then(|| bits(word, 11, 8) << 4 | bits(word, 3, 0));
    if bit(word, 6) && !bit(word, 20) {
        indexed(l, word, !bit(word, 5), (&[first, (first + 1).min(PC)], 4), amount);
    } else {
        indexed(l, word, bit(word, 20), (&[first], 2), amount);
    }
}

fn multiply_or_exclusive(l: &mut Lifter, word: u32) {
    let low = bits(word, 15, 12);
    if bit(word, 24) {
        l.clobber_unless_absent(low);
        // ldrexd
        if bits(word, 23, 20) == 0b1011 {
            l.clobber_unless_absent(low | 1);
        }
        return;
    }
    l.clobber(bits(word, 19, 16));
    // The long forms, and umaal.
    if bit(word, 23) || bits(word, 22, 21) == 0b10 {
        l.clobber(low);
    }
    l.out.flags_if(bit(word, 20));
}

fn miscellaneous(l: &mut Lifter, word: u32) {
    match (bits(word, 22, 21), bits(word, 7, 4)) {
        (0b01, 0b0001 | 0b0010) => l.exchange(bits(word, 3, 0)),
        (0b01, 0b0011) => l.call_in(bits(word, 3, 0)),
        // bkpt, eret and calls to a monitor
        (_, 0b0110 | 0b0111) => l.out.flow = Flow::Stop,
        // msr
        (0b01 | 0b11, 0b0000) => l.out.flags_if(true),
        // Halfword multiplies, of which smlal has two results.
        (kind, 0b1000..) => {
            l.clobber(bits(word, 19, 16));
            if kind == 0b10 {
                l.clobber(bits(word, 15, 12));
            }
        }
        _ => l.clobber(bits(word, 15, 12)),
    }
}

fn data(l: &mut Lifter, word: u32) {
    let (operation, left, to) = (bits(word, 24, 21), bits(word, 19, 16), bits(word, 15, 12));
    let constant = bit(word, 25).then(|| bits(word, 7, 0).rotate_right(2 * bits(word, 11, 8)));
    let unshifted = (word & 0x0200_0ff0 == 0).then(|| bits(word, 3, 0));
    match (operation, constant, unshifted) {
        // A switch. Its first arm stands for all, since they share a frame. An index that is
        // not shifted left may never be 0.
        (0b0100, None, _) if (to, left) == (PC, PC) && bits(word, 6, 5) == 0 => {
            l.out.flow = Flow::Jump(l.relative(0))
        }
        (0b0010 | 0b0100, Some(amount), _) => l.add(to, left, amount, operation == 0b0010),
        (0b0010 | 0b0100, _, Some(right)) => l.combine(to, left, right, operation == 0b0010),
        (0b1101, Some(value), _) => l.constant(to, value),
        (0b1111, Some(value), _) => l.constant(to, !value),
        (0b1101, _, Some(from)) => l.set(to, from, 0),
        (0b1010, _, Some(right)) => return l.compare(left, right),
        // tst, teq, cmp, cmn
        (0b1000..=0b1011, ..) => {}
        _ => l.clobber(to),
    }
    l.out.flags_if(bit(word, 20));
}

fn media(l: &mut Lifter, word: u32) {
    match bits(word, 24, 20) {
        // udf
        0b11111 if bits(word, 7, 5) == 0b111 => l.out.flow = Flow::Stop,
        // smlald, smlsld
        0b10100 => [16, 12].into_iter().for_each(|low| l.clobber(bits(word, low + 3, low))),
        // Other multiplies, divisions and usad8.
        0b10000..=0b11000 => l.clobber(bits(word, 19, 16)),
        _ => l.clobber(bits(word, 15, 12)),
    }
}
