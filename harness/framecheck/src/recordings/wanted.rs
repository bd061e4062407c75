//! Chooses the pages of a real program that are saved at a stop.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use framecheck_recording::protocol::{PAGE, page_of};
use framecheck_recording::{Latest, Memory, Stop};
use framecheck_trace::Seen;

use crate::unwinder::{UNWINDERS, Unwinder};

/// Two stack pointers that are further apart may be on different stacks.
const LARGEST_FRAME: u64 = 256 << 10;
/// A red zone, and whatever has just been popped.
const BELOW_SP: u64 = 256;
/// The start-up code's frame, or what a walk may look at after the last frame.
const ABOVE_SP: u64 = 1024;
/// Enough code on each side of a pc to see a prologue or a call.
const AROUND_PC: u64 = 64;

/// Memory that notes the pages which are asked of it.
pub(super) struct Watched<'a> {
    memory: &'a dyn Memory,
    pub pages: RefCell<BTreeSet<u64>>,
}

impl<'a> Watched<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, pages: RefCell::default() }
    }

    fn want(&self, range: Range<u64>) {
        self.pages.borrow_mut().extend((page_of(range.start).start..range.end).step_by(PAGE as usize));
    }

    /// Adds the live stack, by the stack pointers of its frames from the newest on.
    fn want_stack(&self, pointers: impl Iterator<Item = u64>) {
        let mut newer = u64::MAX;
        for sp in pointers {
            let is_near = sp.checked_sub(newer).is_some_and(|size| size <= LARGEST_FRAME);
            self.want(if is_near { newer } else { sp.saturating_sub(BELOW_SP) }..sp.saturating_add(ABOVE_SP));
            newer = sp;
        }
    }
}

impl Memory for Watched<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.want(address..address.saturating_add(buffer.len() as u64));
        self.memory.read(address, buffer)
    }
}

/// The built-in unwinders, which walk each stop only to show what an unwinder reads.
pub(super) struct Scouts {
    unwinders: Vec<Box<dyn Unwinder>>,
    process: Latest,
}

impl Scouts {
    pub fn new() -> Self {
        Self { unwinders: UNWINDERS.iter().map(|it| (it.make)()).collect(), process: Latest::default() }
    }

    /// Adds to `watched` what they read at a stop, the live stack, and the code at each frame's pc.
    pub fn explore(&mut self, seen: &Seen<'_>, watched: &Watched<'_>) {
        let stop = Stop { memory: watched, ..seen.stop };
        if self.process.moves_to(stop.process) {
            self.unwinders.retain_mut(|scout| scout.attach(&stop).is_ok());
        }
        let mut longest = Vec::from_iter([stop.frame()].into_iter().chain(seen.stack.callers()));
        watched.want_stack(longest.iter().map(|frame| frame.sp));
        for scout in &mut self.unwinders {
            // It may know frames that are older than the trace.
            let frames = scout.unwind(&stop).frames;
            if frames.starts_with(&longest) {
                longest = frames;
            }
        }
        watched.want_stack(longest.iter().map(|frame| frame.sp).chain(seen.own_sp));
        for frame in longest {
            watched.want(frame.pc.saturating_sub(AROUND_PC)..frame.pc.saturating_add(AROUND_PC));
        }
    }
}
