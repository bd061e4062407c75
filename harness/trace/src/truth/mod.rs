//! The true stack, from execution alone.
//!
//! A call adds a frame. What removes one is not an opcode but arrival: control
//! reaches a frame's return address, or its stack pointer. So returns by jump,
//! `longjmp`, throws and stack switches need no list of function names.

mod damage;
pub(crate) mod signal;
mod stack;

use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;

use framecheck_recording::{Arch, Frame, Registers, Stop};

use self::damage::Damage;
pub use self::stack::{Base, Era, Stack};
use crate::decode::{Decoded, Kind};
use crate::{Decoder, Error};

/// An unwinding runtime may drop this many bytes of pushed arguments as it lands.
const LARGEST_ARGUMENTS: u64 = 256;
/// A loaded stack pointer that is lower by more than this may be another stack's.
const SMALLEST_SWITCH: u64 = 1024;

/// A jump out of the running function's frame, seen in hindsight. During its
/// last instructions the stack before and the stack after are both right.
#[derive(Clone)]
pub struct Handover {
    /// How many stops it took, up to the one before this.
    pub stops: usize,
    /// Their callers afterwards. The newest is the frame that it lands in.
    pub after: Stack,
    /// For this many stops before this one, the runtime was overwriting a live
    /// frame's saved registers with those of the landing. No unwinder can know
    /// the stack then.
    pub damaged: usize,
}

impl Handover {
    /// No handover has more stops than this.
    const LONGEST: usize = 64;
    /// No handover says anything of a stop further back than this.
    pub const HINDSIGHT: usize = 1024;
}

/// A stop, and the truth about it.
pub struct Seen<'a> {
    /// What an unwinder may see.
    pub stop: Stop<'a>,
    /// The callers of the stop's own frame.
    pub stack: &'a Stack,
    /// A handover that has just ended.
    pub handover: Option<Handover>,
}

/// Takes each stop, and may end the run.
pub type Visit<'a> = dyn FnMut(Seen<'_>) -> ControlFlow<()> + 'a;

struct Step {
    registers: Registers,
    frame: Frame,
    decoded: Decoded,
}

/// Follows one thread.
pub(crate) struct Truth {
    arch: Arch,
    pub decoder: Decoder,
    stack: Stack,
    eras: Vec<Era>,
    /// The latest stops since a frame came or went, oldest first.
    recent: VecDeque<Step>,
    /// How many of them ran in a straight line, the last included.
    straight: usize,
    /// In that line the stack pointer was loaded with a much lower value than
    /// this, and has stayed there.
    switched_down_from: Option<u64>,
    /// Places that control has returned to or left suspended, with their
    /// callers. `longjmp` and context switches land on these.
    landings: HashMap<Frame, Stack>,
    damage: Damage,
}

impl Truth {
    /// For a thread at its first instruction.
    pub fn new(arch: Arch) -> Result<Self, Error> {
        let (eras, recent, landings, damage) = Default::default();
        Ok(Self {
            arch,
            decoder: Decoder::new(arch)?,
            stack: Stack::new(Base::Outermost),
            eras,
            recent,
            straight: 0,
            switched_down_from: None,
            landings,
            damage,
        })
    }

    /// Forgets all, since the thread ran unseen. `origin` is its first stack
    /// pointer.
    pub fn restart(&mut self, origin: Option<u64>) {
        self.recent.clear();
        self.landings.clear();
        self.begin_era(origin);
    }

    /// Adds the caller of a function that is at its first instruction.
    pub fn enter(&mut self, stop: &Stop<'_>) {
        let sp = stop.frame().sp;
        let caller = match self.arch.link() {
            Some(link) => Some((stop.registers.general[link], sp)),
            None => stop.memory.word(self.arch, sp).map(|pc| (pc, sp + self.arch.word() as u64)),
        };
        if let Some((pc, sp)) = caller {
            self.stack = self.stack.with(Frame { pc: self.arch.strip(pc), sp }, false);
        }
    }

    /// What the latest stop is about to run.
    pub fn next_kind(&self) -> Kind {
        self.recent.back().map_or(Kind::Other, |step| step.decoded.kind)
    }

    pub fn into_eras(self) -> Vec<Era> {
        self.eras
    }

    /// Takes in the next stop. `signalled` says that a signal was delivered
    /// since the last.
    pub fn observe<'a>(&'a mut self, stop: Stop<'a>, signalled: bool) -> Seen<'a> {
        let step =
            Step { registers: *stop.registers, frame: stop.frame(), decoded: self.decoder.decode(&stop) };
        let mut handover = None;
        if let Some(&Step { frame: before, decoded, .. }) = self.recent.back() {
            let is_conditional = decoded.is_conditional;
            let next = before.pc + u64::from(decoded.length);
            let went_on = step.frame.pc == next || step.frame == before;
            if let Some([interrupted, caller]) =
                signalled.then(|| signal::frames_beneath_handler(&stop, before)).flatten()
            {
                self.change(self.stack.with(interrupted, true).with(caller, false));
            } else if decoded.kind == Kind::Call && self.has_called(before, next, is_conditional, &step) {
                self.change(self.stack.with(Frame { pc: next, sp: before.sp }, false));
                self.damage.called(&stop, &self.stack);
            } else if went_on {
                let from = self.switched_down_from.or((decoded.kind == Kind::LoadsSp).then_some(before.sp));
                self.switched_down_from =
                    from.filter(|from| from.saturating_sub(step.frame.sp) > SMALLEST_SWITCH);
            } else {
                if matches!(decoded.kind, Kind::Return | Kind::IndirectJump | Kind::SystemCall) {
                    handover = self.arrive(step.frame, decoded.kind);
                }
                (self.straight, self.switched_down_from) = (0, None);
            }
        }
        self.damage.inspect(&stop, &self.stack);
        if self.recent.len() == Handover::LONGEST {
            self.recent.pop_front();
        }
        self.recent.push_back(step);
        self.straight = (self.straight + 1).min(self.recent.len());
        Seen { stop, stack: &self.stack, handover }
    }

    /// A call may be skipped by its condition, or serve only to read the pc.
    fn has_called(&self, before: Frame, next: u64, is_conditional: bool, now: &Step) -> bool {
        let linked = match self.arch.link() {
            Some(link) => {
                now.frame != before
                    && self.arch.strip(now.registers.general[link]) == next
                    && (now.frame.pc != next || !is_conditional)
            }
            None => now.frame.sp < before.sp,
        };
        linked && (now.frame.pc != next || now.decoded.kind != Kind::TakesReturnAddress)
    }

    fn change(&mut self, stack: Stack) {
        self.stack = stack;
        self.recent.clear();
        self.switched_down_from = None;
    }

    fn begin_era(&mut self, origin: Option<u64>) {
        self.stack = Stack::new(Base::Older { era: self.eras.len(), returned: 0 });
        self.eras.push(Era { confirmed: Vec::new(), origin });
    }

    /// Control has reached `here` by way of a register, the stack or the kernel.
    fn arrive(&mut self, here: Frame, by: Kind) -> Option<Handover> {
        let Some((caller, older)) = self.stack.split() else { return self.arrive_without_callers(here, by) };
        // A handler may have changed the pc in the context that it returns to.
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
        if by == Kind::Return && caller.pc == here.pc && !self.landings.contains_key(&here) {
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

    fn arrive_without_callers(&mut self, here: Frame, by: Kind) -> Option<Handover> {
        if by == Kind::IndirectJump && self.switched_down_from.is_none() {
            return None;
        }
        match (self.landings.get(&here).cloned(), self.stack.base) {
            (None, Base::Older { era, returned }) if self.switched_down_from.is_none() => {
                if returned == self.eras[era].confirmed.len() {
                    self.eras[era].confirmed.push(here);
                }
                self.change(Stack::new(Base::Older { era, returned: returned + 1 }));
                None
            }
            (after, _) => Some(self.hand_over(here, after)),
        }
    }

    /// Moves to the stack `after`, or to one of which nothing is known.
    fn hand_over(&mut self, here: Frame, after: Option<Stack>) -> Handover {
        let holds_target =
            |step: &&Step| step.registers.general.iter().any(|value| self.arch.strip(*value) == here.pc);
        let stops = self.straight.max(self.recent.iter().rev().take_while(holds_target).count());
        let damaged = self.damage.before_leaving(&self.stack);
        // The stack that is left may only be suspended.
        let left: Vec<_> = self.stack.unwindings().collect();
        match after {
            Some(after) => self.stack = after,
            None => {
                let above_all = left.iter().all(|(frame, _)| frame.sp < here.sp);
                let origin = match self.stack.base {
                    Base::Older { era, .. } => {
                        self.eras[era].origin.filter(|origin| above_all && here.sp < *origin)
                    }
                    Base::Outermost => None,
                };
                self.begin_era(origin);
            }
        }
        self.landings.extend(left);
        self.change(self.stack.clone());
        Handover { stops, after: self.stack.with(here, false), damaged }
    }
}
