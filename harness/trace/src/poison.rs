//! Overwrites dead stack, so that a stale slot never holds the right answer.
//!
//! The poison looks like a chain of frame records with true return addresses.

use std::ops::Range;

use framecheck_recording::{Image, Memory, Registers};

/// Fills `bytes`, which start at the word-aligned `address`.
pub(crate) fn fill(image: &Image, address: u64, bytes: &mut [u8]) {
    let word = image.process.arch.word();
    for (slot, index) in bytes.chunks_exact_mut(word).zip(address / word as u64..) {
        let value = match index % 2 {
            0 => (index + 4) * word as u64,
            _ => image.decoys[(index / 2 % image.decoys.len() as u64) as usize],
        };
        slot.copy_from_slice(&value.to_le_bytes()[..word]);
    }
}

/// Works out which part of the stack dies at each stop.
pub(crate) struct Reaper<'a> {
    image: &'a Image,
    /// For each of its stacks.
    previous_sp: [Option<u64>; Image::MOST_STACKS],
}

impl<'a> Reaper<'a> {
    pub fn new(image: &'a Image) -> Self {
        Self { image, previous_sp: [None; _] }
    }

    /// The addresses that died with the last instruction. If there are none,
    /// the range is empty and starts at the lowest live address.
    ///
    /// A function may use its red zone, and tables may say that a popped
    /// register is still there. So that dies only when the function returns.
    pub fn dead(&mut self, registers: &Registers, memory: &dyn Memory) -> Range<u64> {
        let (arch, stack) = (self.image.process.arch, &self.image.stack);
        let sp = self.image.stack_pointer(registers).clamp(stack.start, stack.end);
        // Nothing dies by a switch to another stack.
        let index = self.image.stack_borders.partition_point(|border| *border < sp);
        let previous = self.previous_sp[index].replace(sp).unwrap_or(sp);
        let returned = arch.red_zone() > 0
            && sp > previous
            && memory.word(arch, sp - arch.word() as u64) == Some(registers.pc);
        let floor = |sp: u64| (sp - arch.red_zone()).max(stack.start);
        floor(previous.min(sp))..if returned { sp } else { floor(sp) }
    }
}
