//! Notices a throw that is overwriting the frame which will carry it out.
//!
//! libgcc lands by returning: a helper replaces the throwing function's saved
//! registers and return address with the landing's, and that function's epilogue
//! loads them. From the helper's start the old stack is no longer in memory.

use framecheck_recording::Stop;

use super::{Handover, Stack};

/// With a link register, a return address is sought among this many words at
/// the bottom of its frame.
const SEARCHED: u64 = 32;

/// What has been seen of a return address in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    Unseen,
    At(u64),
    /// By a function that began at this stop.
    Overwritten(usize),
}

#[derive(Default)]
pub(super) struct Damage {
    stops: usize,
    /// The stop at which the latest call arrived.
    latest_call: usize,
}

impl Damage {
    /// `stop` is the first of a function, whose callers are `stack`. Its caller
    /// must have saved its own return address by now.
    pub fn called(&mut self, stop: &Stop<'_>, stack: &Stack) {
        self.latest_call = self.stops;
        let (arch, mut slots) = (stop.process.arch, stack.slots());
        let word = arch.word() as u64;
        let (Some((caller, _)), Some((older, slot))) = (slots.next(), slots.next()) else { return };
        if slot.get() == Slot::Unseen {
            let lowest = if arch.link().is_some() { caller.sp } else { older.sp.saturating_sub(word) };
            let mut addresses =
                (0..SEARCHED).map(|index| lowest + index * word).take_while(|address| *address < older.sp);
            let found = addresses.find(|address| {
                stop.memory.word(arch, *address).is_some_and(|value| arch.strip(value) == older.pc)
            });
            slot.set(found.map_or(Slot::Unseen, Slot::At));
        }
    }

    /// Looks at the return addresses of the running function and its caller.
    pub fn inspect(&mut self, stop: &Stop<'_>, stack: &Stack) {
        let arch = stop.process.arch;
        for (frame, slot) in stack.slots().take(2) {
            if let Slot::At(address) = slot.get()
                && stop.memory.word(arch, address).is_some_and(|value| arch.strip(value) != frame.pc)
            {
                slot.set(Slot::Overwritten(self.latest_call));
            }
        }
        self.stops += 1;
    }

    /// How many stops there have been since the latest call arrived, not counting this one.
    pub fn since_latest_call(&self) -> usize {
        self.stops - self.latest_call
    }

    /// How many stops were damaged before a handover from `stack`.
    pub fn before_leaving(&self, stack: &Stack) -> usize {
        match stack.slots().next().map(|(_, slot)| slot.get()) {
            Some(Slot::Overwritten(since)) => (self.stops - since).min(Handover::HINDSIGHT),
            _ => 0,
        }
    }
}
