//! What Dart's code does to the stack without a call or a plain return.
//!
//! A throw, and on ARM a suspension, loads the stack and frame pointers of an older
//! frame. The stub that does so goes on in that frame, as if it had been jumped to from
//! there. Before a throw, the VM may redirect that frame's return address to the handler.

use std::ops::Range;

use framecheck_recording::{Arch, Frame, Stop};

use super::{Base, Event, Step, Truth};
use crate::dart::code_in;
use crate::decode::Kind;

/// Dart's stack pointer on aarch64.
const X15: usize = 15;
/// No more than this of the frames from before the trace is searched for return addresses.
const LARGEST_OLDER: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Dart {
    code: Vec<Range<u64>>,
    /// On aarch64: Dart's code has taken over the stack pointer from C's.
    has_own_sp: bool,
    /// The stack pointer that a stub has landed with. Until that changes, a return
    /// instruction is a jump.
    landed: Option<u64>,
    /// The frame pointer of the oldest frame that has been seen to run.
    oldest_fp: Option<u64>,
    /// While the VM runs: the slots that held an address in Dart's code as it was entered.
    watched: Vec<(u64, u64)>,
}

impl Dart {
    /// Finds the code of the snapshots that are loaded at `stop`.
    pub fn load(&mut self, stop: &Stop<'_>) {
        self.code = stop.process.modules.iter().flat_map(code_in).collect();
    }

    pub fn is_loaded(&self) -> bool {
        !self.code.is_empty()
    }

    fn holds(&self, pc: u64) -> bool {
        self.code.iter().any(|code| code.contains(&pc))
    }

    /// The register that Dart uses as its stack pointer at `stop`, if that is not the machine's.
    pub fn own_sp(&self, stop: &Stop<'_>) -> Option<u64> {
        (stop.process.arch == Arch::Aarch64 && self.holds(stop.registers.pc))
            .then(|| stop.registers.general[X15])
    }

    /// The newest frame, with the stack pointer that is in use. Code that C has called or
    /// returned to uses C's until it has set its own.
    pub fn frame(&mut self, stop: &Stop<'_>, before: Option<&Step>) -> Frame {
        let (machine, own) = (stop.frame(), self.own_sp(stop));
        let has_set = |sp| before.is_none_or(|it| self.holds(it.frame.pc) && it.registers.general[X15] != sp);
        self.has_own_sp = own.is_some_and(|sp| self.has_own_sp || sp == machine.sp || has_set(sp));
        Frame { sp: own.filter(|_| self.has_own_sp).unwrap_or(machine.sp), ..machine }
    }

    /// Whether a transfer to `here` is a jump on the way to a handler, whatever its opcode.
    pub fn is_landing(&self, here: Frame) -> bool {
        self.landed == Some(here.sp)
    }

    /// Looks for changes that the latest instruction has made to older frames.
    pub fn watch(&mut self, truth: &mut Truth, stop: &Stop<'_>, before: Option<&Step>, now: &Step) {
        if !self.is_loaded() {
            return;
        }
        self.landed = self.landed.filter(|sp| *sp == now.frame.sp && now.decoded.kind != Kind::Call);
        let from_dart = before.filter(|before| self.holds(before.frame.pc));
        match (from_dart, self.holds(now.frame.pc)) {
            (Some(before), true) => self.follow_landing(truth, before, now),
            (None, true) => {}
            (None, false) if before.is_some() => self.follow_redirection(truth, stop),
            (_, false) => self.note_return_addresses(truth, stop),
        }
        if truth.stack.callers().next().is_none() {
            self.oldest_fp = Some(now.registers.general[truth.arch.fp()]);
        }
    }

    /// Ends the frames that the stack pointer has risen past, up to the one that the frame
    /// pointer is in.
    fn follow_landing(&mut self, truth: &mut Truth, before: &Step, now: &Step) {
        let (sp, fp) = (now.frame.sp, now.registers.general[truth.arch.fp()]);
        let caller = truth.stack.callers().next();
        if fp < sp || !caller.map_or_else(|| may_have_landed(truth, before, now), |caller| sp > caller.sp) {
            return;
        }
        let stops = truth.straight;
        let left = truth.stack.unwindings().take_while(|(frame, _)| frame.sp <= fp).last();
        let after = left.map_or_else(|| truth.stack.clone(), |(_, older)| older);
        let is_known = after.callers().next().is_some() || (caller.is_some() && self.oldest_fp == Some(fp));
        truth.change(after);
        if !is_known {
            truth.renew_era();
        }
        truth.end_window(stops);
        self.landed = Some(sp);
        truth.event =
            caller.map(|caller| if self.holds(caller.pc) { Event::Suspension } else { Event::Throw });
    }

    /// Every Dart frame has its return address just below its caller's stack pointer. Among
    /// frames from before the trace, any word may be one.
    fn note_return_addresses(&mut self, truth: &Truth, stop: &Stop<'_>) {
        let (arch, stack) = (truth.arch, &truth.stack);
        let known = stack.callers().map(|frame| frame.sp.saturating_sub(arch.word() as u64));
        let oldest = stack.callers().last().unwrap_or(stop.frame()).sp;
        let end = truth
            .base_origin()
            .map_or(oldest, |origin| origin.highest.min(oldest.saturating_add(LARGEST_OLDER)));
        let slots = known.chain((oldest..end).step_by(arch.word()));
        let words = slots.filter_map(|slot| Some((slot, stop.memory.word(arch, slot)?)));
        self.watched = words.filter(|(_, value)| self.holds(*value)).collect();
    }

    fn follow_redirection(&mut self, truth: &mut Truth, stop: &Stop<'_>) {
        let (arch, sp) = (truth.arch, stop.frame().sp);
        let redirected = self.watched.iter().enumerate().find_map(|(index, &(slot, old))| {
            let new =
                stop.memory.word(arch, slot).filter(|new| *new != old && slot >= sp && self.holds(*new))?;
            Some((index, Frame { pc: old, sp: slot + arch.word() as u64 }, new))
        });
        let Some((index, frame, pc)) = redirected else { return };
        self.watched[index].1 = pc;
        if truth.stack.callers().any(|caller| caller == frame) {
            truth.stack = truth.stack.replacing(frame, &[Frame { pc, ..frame }]);
        } else if truth.stack.callers().all(|caller| caller.sp < frame.sp) {
            truth.renew_era();
        }
    }
}

/// With no caller known, a landing shows only by not being an epilogue: the stack pointer is
/// loaded from elsewhere than the frame pointer, or from that of a frame already returned to.
fn may_have_landed(truth: &Truth, before: &Step, now: &Step) -> bool {
    let fp = |step: &Step| step.registers.general[truth.arch.fp()];
    let is_second_epilogue =
        || truth.arch.link().is_some() && truth.recent.iter().any(|step| fp(step) < fp(now));
    matches!(truth.stack.base, Base::Older { .. })
        && now.frame.sp > before.frame.sp
        && if now.frame.sp == fp(now) { is_second_epilogue() } else { before.decoded.kind == Kind::LoadsSp }
}
