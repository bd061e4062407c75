//! The Thumb instruction set, with Thumb-2's 32-bit forms and IT blocks.

use super::{LR, Lifter, PC, SP};
use crate::lift::{Flow, Instruction, Place, bit, bits, signed};

pub(super) fn lift(bytes: &[u8], at: Place) -> Option<Instruction> {
    let half = |index: usize| Some(u32::from(u16::from_le_bytes(*bytes.get(2 * index..)?.first_chunk()?)));
    let (first, it) = (half(0)?, u32::from(at.mode.it));
    let in_block = bits(it, 3, 0) != 0;
    let mut next = at.mode;
    next.it = if bits(it, 2, 0) == 0 { 0 } else { (it & 0xe0 | (it << 1) & 0x1f) as u8 };
    let is_wide = bits(first, 15, 11) >= 0b11101;
    let mut lifter = Lifter::new(at, if is_wide { 4 } else { 2 }, next, if in_block { it >> 4 } else { 14 })?;
    if is_wide {
        wide(&mut lifter, first << 16 | half(1)?)
    } else {
        narrow(&mut lifter, first, in_block)
    }
    Some(lifter.finish())
}

fn narrow(l: &mut Lifter, half: u32, in_block: bool) {
    let (low, middle, high, byte) = (bits(half, 2, 0), bits(half, 5, 3), bits(half, 10, 8), bits(half, 7, 0));
    let (load, offset) = (bit(half, 11), bits(half, 10, 6));
    let mut access = |load, what: u32, size: u16, base, amount: Option<u32>| {
        l.access(
            load,
            (&[what], size),
            base,
            amount.map(|amount| (amount * u32::from(size)).cast_signed()),
            (true, false),
        );
    };
    match bits(half, 15, 11) {
        0b00000..=0b00111 => arithmetic(l, half, in_block),
        0b01000 if !bit(half, 10) => arithmetic(l, half, in_block),
        0b01000 => any_register(l, half),
        0b01001 => access(true, high, 4, PC, Some(byte)),
        0b01010 | 0b01011 => access(bits(half, 11, 9) >= 3, low, 4, middle, None),
        0b01100 | 0b01101 => access(load, low, 4, middle, Some(offset)),
        0b01110 | 0b01111 => access(load, low, 1, middle, Some(offset)),
        0b10000 | 0b10001 => access(load, low, 2, middle, Some(offset)),
        0b10010 | 0b10011 => access(load, high, 4, SP, Some(byte)),
        0b10100 => l.clobber(high),
        0b10101 => l.add(high, SP, 4 * byte, false),
        0b10110 | 0b10111 => miscellaneous(l, half),
        0b11000 | 0b11001 => l.multiple(load, byte, high, (true, false), true),
        0b11100 => l.branch(signed(half, 10, 0) * 2),
        _ => match bits(half, 11, 8) {
            // udf, svc
            14 => l.out.flow = Flow::Stop,
            15 => l.clobber(0),
            condition => {
                l.condition = condition;
                l.branch(signed(half, 7, 0) * 2);
            }
        },
    }
}

/// Arithmetic on low registers. It sets the flags outside an IT block.
fn arithmetic(l: &mut Lifter, half: u32, in_block: bool) {
    let (low, middle, third) = (bits(half, 2, 0), bits(half, 5, 3), bits(half, 8, 6));
    let (high, byte) = (bits(half, 10, 8), bits(half, 7, 0));
    match bits(half, 15, 11) {
        0b00000 if bits(half, 10, 6) == 0 => l.set(low, middle, 0),
        0b00011 if bit(half, 10) => l.add(low, middle, third, bit(half, 9)),
        0b00011 => l.combine(low, middle, third, bit(half, 9)),
        0b00100 => l.constant(high, byte),
        0b00110 | 0b00111 => l.add(high, high, byte, bit(half, 11)),
        // cmp, tst, cmn
        0b00101 => return l.out.flags_if(true),
        0b01000 if matches!(bits(half, 9, 6), 8 | 10 | 11) => return l.out.flags_if(true),
        _ => l.clobber(low),
    }
    l.out.flags_if(!in_block);
}

fn any_register(l: &mut Lifter, half: u32) {
    let (first, second) = (bits(half, 7, 7) << 3 | bits(half, 2, 0), bits(half, 6, 3));
    match bits(half, 9, 8) {
        0b00 => l.combine(first, first, second, false),
        0b01 => l.compare(first, second),
        0b10 => l.set(first, second, 0),
        _ if bit(half, 7) => l.call_in(second),
        _ => l.exchange(second),
    }
}

fn miscellaneous(l: &mut Lifter, half: u32) {
    let list = |extra| bits(half, 7, 0) | bits(half, 8, 8) << extra;
    match bits(half, 11, 8) {
        0b0000 => l.add(SP, SP, 4 * bits(half, 6, 0), bit(half, 7)),
        // cbz, cbnz
        0b0001 | 0b0011 | 0b1001 | 0b1011 => {
            let target = l.relative((bits(half, 9, 9) << 6 | bits(half, 7, 3) << 1).cast_signed());
            l.out.flow = Flow::Branch { target, if_equal: None };
        }
        // Extensions and byte reversals.
        0b0010 | 0b1010 => l.clobber(bits(half, 2, 0)),
        0b0100 | 0b0101 => l.multiple(false, list(LR), SP, (false, true), true),
        0b1100 | 0b1101 => l.multiple(true, list(PC), SP, (true, false), true),
        0b1111 if bits(half, 3, 0) != 0 => l.out.next.mode.it = half as u8,
        // Hints, and changes of processor state.
        0b1111 | 0b0110 => {}
        _ => l.out.flow = Flow::Stop,
    }
}

fn wide(l: &mut Lifter, word: u32) {
    let (base, to) = (bits(word, 19, 16), bits(word, 11, 8));
    match bits(word, 28, 25) {
        0b0100 if bit(word, 22) => pair_or_exclusive(l, word),
        0b0100 if bit(word, 24) == bit(word, 23) => l.out.flow = Flow::Stop,
        0b0100 => {
            l.multiple(bit(word, 20), bits(word, 15, 0), base, (bit(word, 23), bit(word, 24)), bit(word, 21))
        }
        0b0101 => data(l, word, None, (word & 0x70f0 == 0).then(|| bits(word, 3, 0))),
        0b0110 | 0b0111 | 0b1110 | 0b1111 => l.coprocessor(word),
        0b1000..=0b1011 if bit(word, 15) => control(l, word),
        0b1000 | 0b1010 => data(l, word, Some(modified_immediate(word)), None),
        0b1001 | 0b1011 => match bits(word, 24, 20) {
            0b00000 | 0b01010 => l.add(to, base, twelve_bits(word), bit(word, 23)),
            0b00100 | 0b01100 => l.move_half(to, base << 12 | twelve_bits(word), bit(word, 23)),
            _ => l.clobber(to),
        },
        0b1100 if bit(word, 24) && !bit(word, 20) => l.vector_access(word),
        0b1100 => single(l, word),
        // Shifts by a register, media instructions and multiplies, of which the
        // long ones have two results.
        _ => {
            l.clobber(to);
            if bits(word, 24, 23) == 0b11 {
                l.clobber_unless_absent(bits(word, 15, 12));
            }
            l.out.flags_if(bits(word, 24, 23) == 0 && bit(word, 20));
        }
    }
}

fn twelve_bits(word: u32) -> u32 {
    bits(word, 26, 26) << 11 | bits(word, 14, 12) << 8 | bits(word, 7, 0)
}

fn modified_immediate(word: u32) -> u32 {
    let field = twelve_bits(word);
    match [1, 0x0001_0001, 0x0100_0100, 0x0101_0101].get(field as usize >> 8) {
        Some(pattern) => bits(field, 7, 0) * pattern,
        None => (0x80 | bits(field, 6, 0)).rotate_right(field >> 7),
    }
}

fn data(l: &mut Lifter, word: u32, constant: Option<u32>, unshifted: Option<u32>) {
    let (operation, left, to) = (bits(word, 24, 21), bits(word, 19, 16), bits(word, 11, 8));
    match (operation, constant, unshifted) {
        (0b1101, _, Some(right)) if to == PC => return l.compare(left, right),
        // tst, teq, cmn, cmp
        (0b0000 | 0b0100 | 0b1000 | 0b1101, ..) if to == PC && bit(word, 20) => {}
        (0b1000 | 0b1101, Some(amount), _) => l.add(to, left, amount, operation == 0b1101),
        (0b1000 | 0b1101, _, Some(right)) => l.combine(to, left, right, operation == 0b1101),
        (0b0010, Some(value), _) if left == PC => l.constant(to, value),
        (0b0011, Some(value), _) if left == PC => l.constant(to, !value),
        (0b0010, _, Some(from)) if left == PC => l.set(to, from, 0),
        _ => l.clobber(to),
    }
    l.out.flags_if(bit(word, 20));
}

fn control(l: &mut Lifter, word: u32) {
    let (sign, j1, j2) = (bits(word, 26, 26), bits(word, 13, 13), bits(word, 11, 11));
    let far = sign << 23
        | (1 ^ j1 ^ sign) << 22
        | (1 ^ j2 ^ sign) << 21
        | bits(word, 25, 16) << 11
        | bits(word, 10, 0);
    if bit(word, 14) {
        l.call(signed(far, 23, 0) * 2, bit(word, 12));
    } else if bit(word, 12) {
        l.branch(signed(far, 23, 0) * 2);
    } else if bits(word, 25, 23) != 0b111 {
        l.condition = bits(word, 25, 22);
        l.branch(
            signed(sign << 19 | j2 << 18 | j1 << 17 | bits(word, 21, 16) << 11 | bits(word, 10, 0), 19, 0)
                * 2,
        );
    } else {
        match bits(word, 26, 21) {
            // msr; hints and barriers; mrs
            0b011100 => l.out.flags_if(true),
            0b011101 => {}
            0b011111 => l.clobber(bits(word, 11, 8)),
            _ => l.out.flow = Flow::Stop,
        }
    }
}

fn pair_or_exclusive(l: &mut Lifter, word: u32) {
    let (load, first, second) = (bit(word, 20), bits(word, 15, 12), bits(word, 11, 8));
    if bit(word, 24) || bit(word, 21) {
        let amount = 4 * bits(word, 7, 0).cast_signed();
        let offset = Some(if bit(word, 23) { amount } else { -amount });
        l.access(load, (&[first, second], 4), bits(word, 19, 16), offset, (bit(word, 24), bit(word, 21)));
    } else if word & 0xffff_ffe0 == 0xe8df_f000 {
        l.out.flow = Flow::Table(1 + u8::from(bit(word, 4)));
    } else if load {
        l.clobber(first);
        l.clobber_unless_absent(second);
    } else {
        l.clobber_unless_absent(if bit(word, 23) { bits(word, 3, 0) } else { second });
    }
}

fn single(l: &mut Lifter, word: u32) {
    let (load, base, what, size) =
        (bit(word, 20), bits(word, 19, 16), bits(word, 15, 12), 1 << bits(word, 22, 21));
    let directed = |up, amount: u32| Some(if up { amount.cast_signed() } else { -amount.cast_signed() });
    let (offset, indexing) = match (bit(word, 23) || base == PC, bit(word, 11)) {
        // A prefetch, which has no form that steps its base.
        (false, true) if what == PC && size != 4 && bit(word, 8) => return l.clobber(PC),
        _ if what == PC && size != 4 => return,
        (true, _) => (directed(bit(word, 23), bits(word, 11, 0)), (true, false)),
        (_, true) => (directed(bit(word, 9), bits(word, 7, 0)), (bit(word, 10), bit(word, 8))),
        _ => (None, (true, false)),
    };
    l.access(load, (&[what], size), base, offset, indexing);
}
