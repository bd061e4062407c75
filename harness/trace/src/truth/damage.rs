//! Notices a throw that is overwriting the frame which will carry it out.
//!
//! libgcc lands by returning: a helper replaces the throwing function's saved
//! registers and return address with the landing's, and that function's epilogue
//! loads them. From the helper's start the old stack is no longer in memory.

use framecheck_recording::{Frame, Stop};

use super::{Handover, Stack};

/// With a link register, a return address is sought among this many words at
/// the bottom of its frame.
const SEARCHED: u64 = 32;

#[derive(Default)]
pub(super) struct Damage {
    stops: usize,
    /// The stop at which the latest call arrived.
    latest_call: usize,
    replacement: Option<Replacement>,
}

/// A live frame's return address that has been overwritten, perhaps twice.
#[derive(Clone, Copy)]
struct Replacement {
    frame: Frame,
    value: u64,
    /// The stop at which the function that first did it began.
    since: usize,
}

impl Damage {
    /// `stop` is the first of a function, whose callers are `stack`. Its caller
    /// must have saved its own return address by now.
    pub fn called(&mut self, stop: &Stop<'_>, stack: &Stack) {
        self.latest_call = self.stops;
        let (arch, mut slots) = (stop.process.arch, stack.slots());
        let word = arch.word() as u64;
        let (Some((caller, _)), Some((older, slot))) = (slots.next(), slots.next()) else { return };
        let holds_it = |address: &u64| {
            stop.memory.word(arch, *address).is_some_and(|value| arch.strip(value) == older.pc)
        };
        slot.set(slot.get().or_else(|| {
            match arch.link() {
                None => Some(older.sp - word).filter(holds_it),
                Some(_) => (0..SEARCHED)
                    .map(|index| caller.sp + index * word)
                    .take_while(|address| *address < older.sp)
                    .find(holds_it),
            }
        }));
    }

    /// Looks at the return addresses of the running function and its caller.
    pub fn inspect(&mut self, stop: &Stop<'_>, stack: &Stack) {
        let arch = stop.process.arch;
        for (frame, slot) in stack.slots().take(2) {
            let value =
                slot.get().and_then(|slot| stop.memory.word(arch, slot)).map(|value| arch.strip(value));
            if let Some(value) = value.filter(|value| *value != frame.pc) {
                let earlier = self.replacement.filter(|earlier| earlier.frame == frame);
                let since = earlier.map_or(self.latest_call, |earlier| earlier.since);
                self.replacement = Some(Replacement { frame, value, since });
            }
        }
        self.stops += 1;
    }

    /// How many stops were damaged on the way to a landing at `pc`.
    pub fn leading_to(&mut self, pc: u64) -> usize {
        let replacement = self.replacement.take().filter(|replacement| replacement.value == pc);
        replacement.map_or(0, |replacement| (self.stops - replacement.since).min(Handover::HINDSIGHT))
    }
}
