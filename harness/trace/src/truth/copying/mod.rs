//! Coroutines that share one stack, and copy their frames off it and back.
//!
//! The copy is made by a switch that has already moved the stack pointer, as in PyPy's stacklets,
//! or ahead of a `longjmp`, or from another stack. Whichever it is, a place on the stack no longer
//! tells whose frames are there. So frames are resumed only as far as their return addresses are
//! back in memory, and what lies beneath is judged like frames that are older than the trace.

mod homes;
mod shapes;
mod switch;

use std::collections::{HashMap, VecDeque};

use framecheck_recording::Stop;

use self::shapes::{Code, Site};
use self::switch::Switch;
use super::pypy::code_in;
use super::{Base, Era, Event, Handover, Stack, Step, Truth};
use crate::decode::{Kind, Repointing};

/// So many of the newest frames are watched for a copy that no switch has announced.
const WATCHED_FRAMES: usize = 64;
/// It takes so many missing return addresses to show a copy. libgcc's throw overwrites two.
const FEWEST_GONE: usize = 3;
/// So many coroutines are remembered that were saved with one stack pointer.
const MOST_SAVED: usize = 64;
/// No more than this of the frames from before the trace is searched for a coroutine's base.
const LARGEST_OLDER: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Copying {
    /// The thread has been seen to copy frames onto its stack.
    pub has_copied: bool,
    switch: Option<Switch>,
    /// The base that stands for frames which are not in memory.
    void: Option<Base>,
    /// For how many stops some caller's return address has been missing from memory.
    gone_for: usize,
    /// The callers of each switch that has saved the stack, by its stack pointer, the latest first.
    saved: HashMap<u64, VecDeque<Stack>>,
    /// By return address.
    sites: HashMap<u64, Site>,
}

impl Truth {
    /// A JVM and Dart rewrite return addresses, and have their own ways with coroutines.
    fn may_copy(&self) -> bool {
        self.jvm.is_none() && !self.dart.is_loaded()
    }

    /// Looks at `stop`, once any call or return that led to it has been taken. `left` were the
    /// callers at the stop `before`.
    pub(super) fn follow_copying(&mut self, stop: &Stop<'_>, before: Option<&Step>, left: &Stack) {
        if !self.may_copy() {
            return;
        }
        let mut damaged = usize::from(self.copying.void == Some(left.base));
        if self.event == Some(Event::NonLocalJump) {
            damaged = damaged.max(std::mem::take(&mut self.copying.gone_for));
            self.copying.switch = None;
            self.check_landing(stop, left);
        }
        match before {
            None => self.start_amid_coroutines(stop),
            Some(before) if self.unchanged == 0 => self.follow_frames(stop, before, left),
            Some(before) => self.follow_move(stop, before),
        }
        damaged = damaged.max(match self.copying.switch.take() {
            Some(switch) => self.follow_switch(stop, before, switch),
            None => self.follow_overwriting(stop),
        });
        if damaged > 0 {
            let after = self.stack.clone();
            let handover = self.handover.get_or_insert(Handover { stops: 0, after, damaged: 0 });
            handover.damaged = handover.damaged.max(damaged.min(Handover::HINDSIGHT));
        }
    }

    fn code<'a>(&'a mut self, stop: &Stop<'a>) -> Code<'a> {
        Code::new(&mut self.decoder, stop, stop.is_thumb())
    }

    /// A trace may start in a switch, or in a coroutine whose frames do not lead to the thread's first.
    fn start_amid_coroutines(&mut self, stop: &Stop<'_>) {
        let (arch, here) = (self.arch, stop.frame());
        let (Base::Older { era, .. }, Some(origin)) = (self.stack.base, self.base_origin()) else { return };
        if let Some(pc) = self.code(stop).restoring_call_around(here.pc).filter(|pc| *pc != here.pc) {
            return self.begin_switch(stop, pc);
        }
        let code: Vec<_> = stop.process.modules.iter().flat_map(code_in).collect();
        let slots = (here.sp..origin.highest.min(here.sp.saturating_add(LARGEST_OLDER))).step_by(arch.word());
        let is_base = |word: u64| {
            let (pc, is_thumb) = (arch.strip(word), arch.thumb_bit() != 0 && word & 1 == 1);
            code.iter().any(|code| code.contains(&pc))
                && Code::new(&mut self.decoder, stop, is_thumb).site(pc) == Site::Base
        };
        let link = arch.link().map(|link| stop.registers.general[link]);
        if link.into_iter().chain(slots.filter_map(|slot| stop.memory.word(arch, slot))).any(is_base) {
            self.eras[era].origin = None;
        }
    }

    /// The instruction `before` has changed the callers from `left`.
    fn follow_frames(&mut self, stop: &Stop<'_>, before: &Step, left: &Stack) {
        let (pc, is_thumb) = (stop.registers.pc, before.registers.status & self.arch.thumb_bit() != 0);
        let newest = self.stack.callers().next();
        match (before.decoded.kind, newest) {
            (Kind::Call, Some(caller)) if caller.sp == before.frame.sp => {
                homes::note(stop, &self.stack);
                let mut code = Code::new(&mut self.decoder, stop, is_thumb);
                match *self.copying.sites.entry(caller.pc).or_insert_with(|| code.site(caller.pc)) {
                    Site::Base => self.forget_beneath(1),
                    Site::Saves => {
                        let alike = self.copying.saved.entry(caller.sp).or_default();
                        alike.push_front(left.clone());
                        alike.truncate(MOST_SAVED);
                    }
                    Site::Plain => {}
                }
            }
            // The trace began in the call that restores.
            (Kind::Return, None)
                if self.copying.switch.is_none()
                    && !self.copying.sites.contains_key(&pc)
                    && self.code(stop).restoring_call_around(pc) == Some(pc) =>
            {
                self.note_copy();
                self.forget_beneath(0);
            }
            _ => {}
        }
    }

    fn follow_move(&mut self, stop: &Stop<'_>, before: &Step) {
        if before.decoded.repointing != Some(Repointing::SpElsewhere) {
            return;
        }
        let latest_return = self.recent.front().and_then(|first| self.copying.sites.get(&first.frame.pc));
        if (latest_return == Some(&Site::Saves) || self.stack.callers().next().is_none())
            && let Some(pc) = self.code(stop).restoring_call(before.frame.pc)
        {
            self.begin_switch(stop, pc);
        }
    }

    /// Gives up the callers that are being overwritten, and returns for how many stops they have
    /// been. Fewer than [`FEWEST_GONE`] count only if a handover follows.
    fn follow_overwriting(&mut self, stop: &Stop<'_>) -> usize {
        let gone =
            homes::are_gone(stop, stop.frame().sp, false, &self.stack).take(WATCHED_FRAMES).enumerate();
        let gone: Vec<_> = gone.filter_map(|(index, is_gone)| is_gone.then_some(index)).collect();
        self.copying.gone_for = match (gone.len(), self.copying.gone_for) {
            (0, _) => 0,
            (_, 0) => self.damage.since_latest_call() + 1,
            (_, stops) => stops + 1,
        };
        if gone.len() < if self.copying.void == Some(self.stack.base) { 1 } else { FEWEST_GONE } {
            return 0;
        }
        self.landings.extend(self.stack.unwindings());
        self.void_beneath(gone[0]);
        self.copying.gone_for - 1
    }

    /// A jump from the callers `left` may have landed on frames that only look like those which were there.
    fn check_landing(&mut self, stop: &Stop<'_>, left: &Stack) {
        let (here, is_other_stack) = (stop.frame(), self.stack.base != left.base);
        self.stack = self.as_in_memory(stop, here.sp, self.stack.clone(), is_other_stack);
        if let Some(handover) = &mut self.handover {
            handover.after = self.stack.with(here, false);
        }
    }

    /// Takes `callers` for those of the function whose stack pointer is `sp`, as far as they are in
    /// memory. What lies beneath cannot be checked, so it may be another coroutine's too.
    fn as_in_memory(&mut self, stop: &Stop<'_>, sp: u64, callers: Stack, is_other_stack: bool) -> Stack {
        let kept = homes::are_gone(stop, sp, true, &callers).position(|is_gone| is_gone);
        let is_in_doubt = (is_other_stack || self.copying.has_copied)
            && matches!(callers.base, Base::Older { era, .. } if self.eras[era].origin.is_none());
        if kept.is_none() && !is_in_doubt {
            return callers;
        }
        callers.newest_upon(kept.unwrap_or(usize::MAX), self.unknown_base())
    }

    /// No frames from before the trace need lead to the thread's first any more.
    fn note_copy(&mut self) {
        if !std::mem::replace(&mut self.copying.has_copied, true) {
            self.eras.iter_mut().for_each(|era| era.origin = None);
        }
    }

    fn unknown_base(&mut self) -> Stack {
        self.eras.push(Era::default());
        Stack::new(Base::Older { era: self.eras.len() - 1, returned: 0 })
    }

    /// Keeps only the newest `count` callers.
    fn forget_beneath(&mut self, count: usize) {
        let base = self.unknown_base();
        self.stack = self.stack.newest_upon(count, base);
    }

    /// The same, where the others are not in memory, so that nobody can know them.
    fn void_beneath(&mut self, count: usize) {
        self.note_copy();
        self.forget_beneath(count);
        self.copying.void = Some(self.stack.base);
    }
}
