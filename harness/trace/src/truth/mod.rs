//! The true stack, from execution alone.
//!
//! A call adds a frame. What removes one is not an opcode but arrival: control
//! reaches a frame's return address, or its stack pointer. So returns by jump,
//! `longjmp`, throws and stack switches need no list of function names.

mod arrival;
mod copying;
mod damage;
mod dart;
mod event;
mod jvm;
mod nested;
mod published;
mod pypy;
pub(crate) mod signal;
mod stack;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::HashMap;
use framecheck_recording::{Arch, CallPath, Frame, Process, Registers, Stop};

use self::copying::Copying;
use self::damage::Damage;
use self::dart::Dart;
pub use self::event::Event;
use self::jvm::Jvm;
pub use self::jvm::{JavaFrame, JavaFrames};
pub(crate) use self::nested::Nested;
use self::published::Published;
use self::pypy::PyPy;
use self::signal::Saved;
pub use self::stack::{Base, Confirmed, Era, Origin, Stack};
use crate::decode::{Decoded, Kind};
use crate::{Decoder, Error};

/// A frame record has its return address within this many words of the frame pointer.
const LARGEST_RECORD: u64 = 3;
/// A loaded stack pointer that differs by more than this may be another stack's.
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
    /// frame's saved registers with those of the landing, or copying a coroutine's
    /// frames onto the stack. No unwinder can know the stack then.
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
    /// The running code's own stack pointer, if it keeps one apart from the machine's.
    pub own_sp: Option<u64>,
    /// The frame that has it: 0 for the newest, unless a signal has interrupted that code.
    pub own_sp_frame: usize,
    /// The callers of the stop's own frame.
    pub stack: &'a Stack,
    /// A handover that has just ended.
    pub handover: Option<Handover>,
    /// What has just happened to the stack, unless it is a plain call or return.
    pub event: Option<Event>,
    /// The logical stack, if the program publishes it.
    pub path: Option<CallPath>,
}

/// Takes each stop, and may end the run.
pub type Visit<'a> = dyn FnMut(Seen<'_>) -> ControlFlow<()> + 'a;

#[derive(Clone, Copy)]
struct Step {
    registers: Registers,
    frame: Frame,
    decoded: Decoded,
}

/// At the first instruction of a function.
fn first_argument(stop: &Stop<'_>) -> u64 {
    stop.registers.general[if stop.process.arch == Arch::X86_64 { 5 } else { 0 }]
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
    /// How many stops there have been since a frame came or went.
    unchanged: usize,
    /// Places that control has returned to or left suspended, with their
    /// callers. `longjmp` and context switches land on these.
    landings: HashMap<Frame, Stack>,
    damage: Damage,
    copying: Copying,
    /// The frames that handlers have interrupted, newest last.
    signals: Vec<Saved>,
    /// The JVM that the process has loaded, and the process as it was last searched for one.
    jvm: Option<Jvm>,
    searched: Option<Arc<Process>>,
    dart: Dart,
    pypy: PyPy,
    published: Option<Published>,
    /// What is to be told with the next stop.
    handover: Option<Handover>,
    event: Option<Event>,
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
            unchanged: 0,
            switched_down_from: None,
            landings,
            damage,
            copying: Copying::default(),
            signals: Vec::new(),
            jvm: None,
            searched: None,
            dart: Dart::default(),
            pypy: PyPy::default(),
            published: None,
            handover: None,
            event: None,
        })
    }

    /// Forgets all, since the thread ran unseen. `origin` is its first stack
    /// pointer.
    pub fn restart(&mut self, origin: Option<Origin>) {
        self.recent.clear();
        self.landings.clear();
        self.copying = Copying::default();
        self.begin_era(origin);
    }

    /// Adds the caller of a function that is at its first instruction. Its argument may say
    /// where the program publishes its logical stack.
    pub fn enter(&mut self, stop: &Stop<'_>) {
        self.published = Published::find(stop);
        if let Some(caller) = self.caller_at_entry(stop) {
            self.change(self.stack.with(caller, false));
        }
    }

    fn caller_at_entry(&self, stop: &Stop<'_>) -> Option<Frame> {
        let sp = stop.frame().sp;
        let pc = self
            .arch
            .link()
            .map(|link| stop.registers.general[link])
            .or_else(|| stop.memory.word(self.arch, sp))?;
        Some(Frame { pc: self.arch.strip(pc), sp: sp.checked_add(self.pushed_by_call())? })
    }

    fn pushed_by_call(&self) -> u64 {
        if self.arch.link().is_some() { 0 } else { self.arch.word() as u64 }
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
    ///
    /// Fails if the process has loaded a JVM whose code cannot be told apart, or publishes
    /// a call path that makes no sense.
    pub fn observe<'a>(&'a mut self, stop: Stop<'a>, signalled: bool) -> Result<Seen<'a>, Error> {
        if self.searched.as_ref().is_none_or(|searched| !Arc::ptr_eq(searched, stop.process)) {
            self.searched = Some(stop.process.clone());
            self.dart.load(&stop);
            self.pypy.load(&stop);
            if self.jvm.is_none() {
                self.jvm = Jvm::find(&stop)?;
            }
        }
        let (mut jvm, before, left) = (self.jvm.take(), self.recent.back().copied(), self.stack.clone());
        let frame = self.dart.frame(&stop, before.as_ref());
        let step = Step { registers: *stop.registers, frame, decoded: self.decoder.decode(&stop) };
        if let Some(before) = &before {
            self.drop_abandoned_call(before, frame);
            self.advance(&stop, before, &step, signalled, jvm.as_mut());
        }
        self.follow_handler(&stop, jvm.as_mut());
        if let Some(jvm) = &mut jvm {
            jvm.watch(self, &stop, before.as_ref());
        }
        self.jvm = jvm;
        let mut dart = std::mem::take(&mut self.dart);
        dart.watch(self, &stop, before.as_ref(), &step);
        self.dart = dart;
        self.follow_copying(&stop, before.as_ref(), &left);
        self.damage.inspect(&stop, &self.stack);
        if self.recent.len() == Handover::LONGEST {
            self.recent.pop_front();
        }
        self.recent.push_back(step);
        self.straight = (self.straight + 1).min(self.recent.len());
        self.unchanged += 1;
        let path = self.path(&stop)?;
        Ok(Seen {
            stop,
            own_sp: self.dart.own_sp(&stop),
            own_sp_frame: 0,
            stack: &self.stack,
            handover: self.handover.take(),
            event: self.event.take(),
            path,
        })
    }

    /// Takes the effect of the instruction `before`, which has led to `now`.
    fn advance(
        &mut self,
        stop: &Stop<'_>,
        before: &Step,
        now: &Step,
        signalled: bool,
        mut jvm: Option<&mut Jvm>,
    ) {
        let &Step { frame: before, decoded, .. } = before;
        let next = before.pc + u64::from(decoded.length);
        let went_on = now.frame.pc == next || now.frame == before;
        let from = jvm.as_mut().map(|jvm| jvm.move_to(stop, went_on));
        if let Some((interrupted, caller)) =
            signalled.then(|| signal::frames_beneath_handler(stop, before)).flatten()
        {
            self.change(self.stack.with(interrupted.frame, true).with(caller, false));
            self.signals.push(interrupted);
            self.event = Some(Event::Signal);
        } else if decoded.kind == Kind::Call
            && self.has_called(before, next, decoded.is_conditional, now)
            && !self.enters_bridge(before.pc, now.frame.pc)
        {
            if let Some(jvm) = jvm {
                jvm.call(self, stop);
            }
            self.change(self.stack.with(Frame { pc: next, sp: before.sp }, false));
            self.damage.called(stop, &self.stack);
        } else if went_on {
            let from = self.switched_down_from.or((decoded.kind == Kind::LoadsSp).then_some(before.sp));
            self.switched_down_from = from.filter(|from| from.saturating_sub(now.frame.sp) > SMALLEST_SWITCH);
            if jvm.is_none_or(|jvm| jvm.is_in_native_code()) {
                self.follow_moved_return_address(stop, now);
            }
        } else {
            let is_native = jvm.is_none() && !self.dart.is_loaded();
            let is_taken = self.dart.is_landing(now.frame)
                || jvm.zip(from).is_some_and(|(jvm, from)| jvm.transfer(self, stop, &from, decoded.kind));
            if !is_taken && matches!(decoded.kind, Kind::Return | Kind::IndirectJump | Kind::SystemCall) {
                self.handover = self.arrive(now.frame, decoded.kind, is_native);
                self.event = self.handover.is_some().then_some(Event::NonLocalJump);
            }
            (self.straight, self.switched_down_from) = (0, None);
        }
    }

    /// libffi's call consumes part of its caller's frame, having copied its return address to
    /// a record above that. The caller's stack pointer is then the one that it will return with.
    fn follow_moved_return_address(&mut self, stop: &Stop<'_>, now: &Step) {
        let (word, fp) = (self.pushed_by_call(), now.registers.general[self.arch.fp()]);
        let Some((caller, older)) = self.stack.split() else { return };
        let end = older.callers().next().map_or(u64::MAX, |frame| frame.sp);
        // A record that was there before the call is an older frame's, though it may hold the same address.
        let is_own = self.recent.front().is_some_and(|first| first.registers.general[self.arch.fp()] != fp);
        if word == 0 || !is_own || now.frame.sp <= caller.sp || !(now.frame.sp..end).contains(&fp) {
            return;
        }
        let mut slots = (1..=LARGEST_RECORD).map(|index| fp.wrapping_add(index * word));
        if let Some(slot) = slots.find(|slot| stop.memory.word(self.arch, *slot) == Some(caller.pc)) {
            let stops = self.unchanged.min(Handover::LONGEST);
            self.change(older.with(Frame { sp: slot + word, ..caller }, false));
            self.end_window(stops);
        }
    }

    /// Moves an interrupted frame to the pc that its handler has chosen for it.
    fn follow_handler(&mut self, stop: &Stop<'_>, jvm: Option<&mut Jvm>) {
        while self.signals.pop_if(|saved| self.stack.callers().all(|frame| frame != saved.frame)).is_some() {}
        let Some(saved) = self.signals.last_mut() else { return };
        let Some(pc) = stop.memory.word(self.arch, saved.pc_slot).filter(|pc| *pc != saved.frame.pc) else {
            return;
        };
        let (old, new) = (saved.frame, Frame { pc, ..saved.frame });
        saved.frame = new;
        let stays = jvm.is_some_and(|jvm| jvm.stays_at_poll(self, stop, old, pc));
        self.stack = self.stack.replacing(old, &[new, old][..1 + usize::from(stays)]);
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
        self.unchanged = 0;
        self.recent.clear();
        self.switched_down_from = None;
    }

    /// The newest caller, if it was seen to be built or has been seen to go on.
    fn caller(&self) -> Option<Frame> {
        self.stack.callers().next().or(match self.stack.base {
            Base::Older { era, returned } => self.eras[era].confirmed.get(returned).map(|older| older.frame),
            Base::Outermost => None,
        })
    }

    /// Removes the newest caller. If that is older than the trace, `seen` is what its
    /// end has shown of it.
    fn pop(&mut self, seen: Confirmed) {
        let older = match (self.stack.split(), self.stack.base) {
            (Some((_, older)), _) => older,
            (None, Base::Older { era, returned }) => {
                if returned == self.eras[era].confirmed.len() {
                    self.eras[era].confirmed.push(seen);
                }
                Stack::new(Base::Older { era, returned: returned + 1 })
            }
            (None, Base::Outermost) => return self.begin_era(None),
        };
        self.change(older);
    }

    /// For how many of the latest stops in a row `holds` is true.
    fn latest(&self, holds: impl Fn(&Step) -> bool) -> usize {
        self.recent.iter().rev().take_while(|step| holds(step)).count()
    }

    /// Says that the stack as it is now was also right at the latest `stops` stops.
    fn end_window(&mut self, stops: usize) {
        self.handover = Some(Handover { stops, after: self.stack.clone(), damaged: 0 });
    }

    /// The thread's first stack pointer, if it is known to be on that stack.
    fn origin(&self) -> Option<Origin> {
        self.eras.last()?.origin
    }

    /// Gives up the older frames, which are changing unseen. Returns the thread's first
    /// stack pointer.
    fn disown_era(&mut self) -> Option<Origin> {
        let origin = self.eras.last_mut().and_then(|era| era.origin.take());
        self.begin_era(None);
        origin
    }

    /// Where the thread began, if the frames beneath the known callers lead there.
    fn base_origin(&self) -> Option<Origin> {
        match self.stack.base {
            Base::Older { era, .. } => self.eras[era].origin,
            Base::Outermost => None,
        }
    }

    /// Keeps the known callers, and forgets what was seen of the frames beneath them.
    fn renew_era(&mut self) {
        let mut stack = self.stack.clone();
        self.begin_era(self.base_origin());
        stack.base = self.stack.base;
        self.stack = stack;
    }

    fn begin_era(&mut self, origin: Option<Origin>) {
        self.stack = Stack::new(Base::Older { era: self.eras.len(), returned: 0 });
        self.eras.push(Era { confirmed: Vec::new(), origin });
    }
}
