//! What a return or an indirect jump does to the stack, judging by where it arrives.

use framecheck_recording::Frame;

use super::{Base, Handover, SMALLEST_SWITCH, Stack, Step, Truth};
use crate::decode::{Kind, Repointing};

/// An unwinding runtime may drop this many bytes of pushed arguments as it lands.
const LARGEST_ARGUMENTS: u64 = 256;

impl Truth {
    /// Control has reached `here` by way of a register, the stack or the kernel.
    pub(super) fn arrive(&mut self, here: Frame, by: Kind, is_native: bool) -> Option<Handover> {
        let has_switched = self.switched_down_from.is_some() || (is_native && self.has_switched_up());
        let Some((caller, older)) = self.stack.split() else {
            return self.arrive_without_callers(here, by, has_switched);
        };
        // On arm, a saved pc may have the Thumb bit.
        if caller == here || (by == Kind::SystemCall && self.stack.is_interrupted() && caller.sp == here.sp) {
            self.landings.insert(here, older.clone());
            self.change(older);
            return None;
        }
        // With a link register, a function that has no frame shares its
        // caller's stack pointer.
        let has_left = here.sp > caller.sp || (here.sp == caller.sp && self.arch.link().is_none());
        if by == Kind::IndirectJump && !has_left && self.switched_down_from.is_none() {
            return None;
        }
        if by == Kind::Return
            && caller.pc == here.pc
            && !(is_native && has_switched)
            && !self.landings.contains_key(&here)
        {
            // The function removed its own arguments.
            self.change(older);
            return None;
        }
        let live = || {
            let near = |(frame, _): &(Frame, Stack)| {
                here.sp.checked_sub(frame.sp).is_some_and(|above| above <= LARGEST_ARGUMENTS)
            };
            let (frame, older) = self.stack.unwindings().filter(near).last()?;
            // Above the oldest known frame may lie one that we have never seen.
            (frame.sp == here.sp || older.callers().next().is_some()).then_some(older)
        };
        let known = || self.landings.get(&here).cloned();
        if has_left || self.switched_down_from.is_some() {
            // A landing pad may follow a call that an earlier activation left
            // suspended, so a live frame with this very stack pointer goes first.
            let is_live = self.stack.callers().any(|frame| frame.sp == here.sp);
            let after = if is_live { live() } else { known().or_else(live) };
            return Some(self.hand_over(here, after));
        }
        // A return instruction that stays inside its frame is a jump.
        known().map(|after| self.hand_over(here, Some(after)))
    }

    /// Whether the latest straight line has loaded a much higher stack pointer, and not to end a frame.
    fn has_switched_up(&self) -> bool {
        let line = || self.recent.iter().skip(self.recent.len().saturating_sub(self.straight));
        line().zip(line().skip(1)).any(|(before, after)| {
            before.decoded.repointing == Some(Repointing::SpElsewhere)
                && after.frame.sp.saturating_sub(before.frame.sp) > SMALLEST_SWITCH
        })
    }

    fn arrive_without_callers(&mut self, here: Frame, by: Kind, has_switched: bool) -> Option<Handover> {
        if by == Kind::IndirectJump && !has_switched {
            return None;
        }
        // Where coroutines share the stack, another may have been suspended at the same place.
        let is_plain_return = by == Kind::Return && !has_switched;
        let landing = self.landings.get(&here).filter(|_| !(is_plain_return && self.copying.has_copied));
        match (landing.cloned(), self.stack.base) {
            // The trace began in a handler, which may since have changed what it returns to.
            (None, Base::Older { .. }) if by == Kind::SystemCall => {
                let origin = self.disown_era();
                self.restart(origin);
                None
            }
            (None, Base::Older { .. }) if !has_switched => {
                self.pop(here.into());
                None
            }
            (after, _) => Some(self.hand_over(here, after)),
        }
    }

    /// Moves to the stack `after`, or to one of which nothing is known.
    fn hand_over(&mut self, here: Frame, after: Option<Stack>) -> Handover {
        let holds_target =
            |step: &Step| step.registers.general.iter().any(|value| self.arch.strip(*value) == here.pc);
        let stops = self.straight.max(self.latest(holds_target));
        let damaged = self.damage.before_leaving(&self.stack);
        // The stack that is left may only be suspended.
        let left: Vec<_> = self.stack.unwindings().collect();
        match after {
            Some(after) => self.stack = after,
            None => {
                let above_all =
                    self.switched_down_from.is_none() && left.iter().all(|(frame, _)| frame.sp < here.sp);
                self.begin_era(self.base_origin().filter(|origin| above_all && here.sp < origin.highest));
            }
        }
        self.landings.extend(left);
        self.change(self.stack.clone());
        Handover { stops, after: self.stack.with(here, false), damaged }
    }
}
