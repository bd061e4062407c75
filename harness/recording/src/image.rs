//! An image: a self-contained program, ready to be stepped.

use std::ops::Range;
use std::sync::Arc;

use crate::{Memory, Process, Registers, Signal};

/// Memory that an image starts with.
#[derive(Clone, Debug)]
pub struct Segment {
    /// The address of its first byte.
    pub address: u64,
    /// Its contents.
    pub bytes: Vec<u8>,
}

impl Segment {
    /// Its addresses.
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes.len() as u64
    }

    #[inline]
    fn offsets(&self, address: u64, length: usize) -> Option<Range<usize>> {
        let start = usize::try_from(address.checked_sub(self.address)?).ok()?;
        Some(start..start.checked_add(length)?)
    }

    /// The bytes at `address`, if it has them all.
    #[inline]
    pub fn slice(&self, address: u64, length: usize) -> Option<&[u8]> {
        self.bytes.get(self.offsets(address, length)?)
    }

    /// As [`Segment::slice`], to write to.
    pub fn slice_mut(&mut self, address: u64, length: usize) -> Option<&mut [u8]> {
        let offsets = self.offsets(address, length)?;
        self.bytes.get_mut(offsets)
    }
}

impl Memory for Segment {
    #[inline]
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let bytes = self.slice(address, buffer.len())?;
        // Most reads are of a word, which needs no call of `memcpy`.
        match (<&mut [u8; 8]>::try_from(&mut *buffer), bytes.first_chunk()) {
            (Ok(word), Some(bytes)) => *word = *bytes,
            _ => buffer.copy_from_slice(bytes),
        }
        Some(())
    }
}

/// Where one instruction is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub length: u8,
    /// It is in arm's Thumb instruction set.
    pub thumb: bool,
}

/// A stretch of the run in which the program overwrites some of its own code.
#[derive(Clone, Debug)]
pub struct Rewrite {
    /// The instruction with which it starts.
    pub starts: u64,
    /// The first instruction after it. None of [`Image::code`] runs in between.
    pub ends: u64,
    /// The addresses that it writes to.
    pub range: Range<u64>,
    /// The instructions that start there afterwards, in address order.
    pub instructions: Vec<Instruction>,
}

/// A program that needs nothing of the system. Its process has a module for each of its own libraries.
#[derive(Clone, Debug)]
pub struct Image {
    /// What unwinders attach to.
    pub process: Arc<Process>,
    /// An ELF executable that loads all its segments. It is the module's file too, unless
    /// the image has a heap.
    pub executable: Arc<[u8]>,
    /// Code and metadata. The program does not write here.
    pub text: Segment,
    /// Variables.
    pub data: Segment,
    /// Data that belongs to no module, as if from `malloc`. It may be empty.
    pub heap: Segment,
    /// The same for code, which the program may overwrite.
    pub code: Segment,
    /// Where it does so.
    pub rewrites: Vec<Rewrite>,
    /// The stack's addresses.
    pub stack: Range<u64>,
    /// If it is divided into several stacks, the addresses at which one gives way to the next, in order.
    pub stack_borders: Vec<u64>,
    /// The signals that the stepper is to deliver, in address order.
    pub signals: Vec<Signal>,
    /// While the stack pointer has this value, this other register bounds the live stack.
    pub parked_sp: Option<(u64, usize)>,
    /// The registers at the first instruction. Free ones hold junk.
    pub start: Registers,
    /// The instruction that ends the process. It is the last stop.
    pub last: u64,
    /// Every instruction that is there at the start, in address order.
    pub instructions: Vec<Instruction>,
    /// Return addresses with which to poison dead stack.
    pub decoys: Vec<u64>,
    /// A run with more stops than this has gone astray.
    pub budget: u64,
}

impl Image {
    /// Every image lies within these addresses.
    pub const ADDRESSES: Range<u64> = 0x1000_0000..0x3000_0000;

    /// No image has more stacks than this, or more signals under way at once.
    pub const MOST_STACKS: usize = 16;

    /// The signal that arrives ahead of the instruction at `pc`.
    pub fn signal_at(&self, pc: u64) -> Option<&Signal> {
        Some(&self.signals[self.signals.binary_search_by_key(&pc, |signal| signal.at).ok()?])
    }

    /// The lower end of the live stack, not counting a red zone.
    pub fn stack_pointer(&self, registers: &Registers) -> u64 {
        let sp = registers.general[self.process.arch.sp()];
        self.parked_sp.filter(|(parked, _)| *parked == sp).map_or(sp, |(_, other)| registers.general[other])
    }
}
