//! What a JVM's code does to the stack without a call or a plain return.
//!
//! Its interpreter calls and returns by jumping, its adapters move return addresses,
//! and its exceptions leave one frame at a time. Which jump is which follows from the
//! code that it comes from and goes to.

mod code_map;
mod continuation;
mod java_frames;
mod method_names;
mod rebuild;

use framecheck_recording::{Arch, Frame, Stop};

use self::code_map::{CodeMap, Kind as Code, Piece, Purpose};
pub use self::java_frames::{JavaFrame, JavaFrames};
use self::rebuild::Rebuild;
use super::{Confirmed, Event, Stack, Step, Truth};
use crate::Error;
use crate::decode::Kind;

/// An adapter lowers the stack pointer by at most this: 255 arguments, and alignment.
const MOST_ARGUMENTS: u64 = 256 * 8 + 16;
const STACK_ALIGNMENT: u64 = 16;
/// `Rexception_pc`, in which arm's stub for pending exceptions takes its return address.
const ARM_EXCEPTION_PC: usize = 5;

pub(super) struct Jvm {
    map: CodeMap,
    /// The code of the latest stop.
    piece: Piece,
    /// The stack before control landed in a compiled frame at this stack pointer. The
    /// frame is suspended again if its handler passes straight on to a blob.
    landed: Option<(Stack, u64)>,
    /// The caller of a stub, if its return address has been seen in its slot.
    saved: Option<Frame>,
    rebuild: Rebuild,
    /// The VM has returned to the stub that thaws.
    has_thawed: bool,
}

impl Jvm {
    pub fn find(stop: &Stop<'_>) -> Result<Option<Self>, Error> {
        Ok(CodeMap::find(stop)?.map(|mut map| {
            let piece = map.piece(stop.memory, stop.registers.pc);
            Self { map, piece, landed: None, saved: None, rebuild: Rebuild::Idle, has_thawed: false }
        }))
    }

    /// Notes the code of `stop`, and returns that of the stop before.
    pub fn move_to(&mut self, stop: &Stop<'_>, went_on: bool) -> Piece {
        let from = self.piece.clone();
        if !went_on && !from.extent.contains(&stop.registers.pc) {
            self.piece = self.map.piece(stop.memory, stop.registers.pc);
        }
        from
    }

    pub fn is_in_native_code(&self) -> bool {
        self.piece.kind == Code::Native
    }

    /// Takes a call that is about to be added to the stack.
    pub fn call(&mut self, truth: &mut Truth, stop: &Stop<'_>) {
        (self.landed, self.has_thawed) = (None, false);
        self.finish_pushing(truth, stop);
    }

    /// Takes a transfer of control from the code `from`, other than a call. Returns
    /// false if it is an ordinary one.
    pub fn transfer(&mut self, truth: &mut Truth, stop: &Stop<'_>, from: &Piece, by: Kind) -> bool {
        let (here, to, landed) = (stop.frame(), self.piece.clone(), self.landed.take());
        let is_computed = matches!(by, Kind::IndirectJump | Kind::Return);
        if to.kind == Code::Native || by == Kind::SystemCall {
            return false;
        } else if self.recover(truth) {
            return true;
        }
        if to.kind == Code::Thaw && from.kind != Code::Thaw {
            self.has_thawed = from.kind == Code::Native;
        }
        match (&from.kind, &to.kind) {
            // A return barrier stands for the frame that mounted the thread, which stays.
            (_, Code::Thaw) if !self.has_thawed => {}
            (Code::Template(_), Code::MethodEntry | Code::Adapter) if by == Kind::IndirectJump => {
                truth.enter(stop);
                truth.event = Some(Event::InterpreterCall);
            }
            // With a link register, the interpreter passes on an exception from the VM or
            // from a native method by jumping, as if the stub had been called instead.
            (Code::Template(_) | Code::MethodEntry, Code::Stub)
                if let Some(frame) = Self::forwarding(truth, stop, from) =>
            {
                truth.change(truth.stack.with(frame, false))
            }
            (Code::Compiled { .. }, Code::Stub | Code::Rebuilder) if by != Kind::Return => {
                if let Some((stack, _)) = landed.filter(|(_, sp)| here.sp <= *sp) {
                    truth.change(stack);
                }
            }
            // A branch, a jump table, or one call stub that leads to another.
            (Code::Compiled { .. }, _) if from.extent == to.extent && by != Kind::Return => {}
            (Code::Adapter | Code::MethodEntry | Code::Template(_), _)
                if to.kind == Code::Adapter || to.is_entry(here.pc) =>
            {
                Self::rebase(truth, stop, from, from.extent != to.extent || is_computed);
            }
            _ if to.is_entry(here.pc) => {}
            _ => self.resume(truth, stop, from, by),
        }
        true
    }

    /// The frame in the code `from`, if it has jumped to a stub and is still there. That shows
    /// by the return address that the stub gets, or by the stack pointer. On aarch64 an interpreter frame
    /// may lie wholly within what its caller has reserved.
    fn forwarding(truth: &Truth, stop: &Stop<'_>, from: &Piece) -> Option<Frame> {
        let link = if truth.arch == Arch::Arm { ARM_EXCEPTION_PC } else { truth.arch.link()? };
        let frame = Frame { pc: truth.arch.strip(stop.registers.general[link]), ..stop.frame() };
        let is_beneath = truth.stack.callers().next().is_some_and(|caller| frame.sp < caller.sp);
        (is_beneath || from.extent.contains(&frame.pc)).then_some(frame)
    }

    /// Whether a signal handler is sending the thread from a poll in the frame `polled`
    /// to a safepoint blob at `pc`. That frame is then the blob's caller, unless the poll
    /// was that of a return.
    pub fn stays_at_poll(&mut self, truth: &mut Truth, stop: &Stop<'_>, polled: Frame, pc: u64) -> bool {
        let mut decode = |address| truth.decoder.decode_at(stop.memory, address, false);
        let next = polled.pc.saturating_add(decode(polled.pc).length.into());
        let stays =
            self.map.piece(stop.memory, pc).kind == Code::Safepoint && decode(next).kind != Kind::Return;
        truth.event = stays.then_some(Event::Safepoint);
        stays
    }

    /// Compiled code returns with the stack pointer that it was entered with, so an
    /// adapter or a migration to OSR code that moves it has moved the caller's too.
    fn rebase(truth: &mut Truth, stop: &Stop<'_>, from: &Piece, has_left: bool) {
        let Some(caller) = truth.caller_at_entry(stop).filter(|_| has_left) else { return };
        // A return address that has been patched still counts as the original.
        let caller = Frame { pc: truth.stack.callers().next().map_or(caller.pc, |known| known.pc), ..caller };
        let is_osr = matches!(from.kind, Code::Template(_));
        truth.event = is_osr.then_some(Event::Osr);
        if truth.stack.callers().next() == Some(caller) {
            return;
        }
        let lowest = caller.sp.saturating_sub(if is_osr { 0 } else { truth.arch.word() as u64 });
        let before = lowest..caller.sp.saturating_add(if is_osr { STACK_ALIGNMENT } else { MOST_ARGUMENTS });
        let stops = truth.latest(|step| step.frame.sp == stop.frame().sp);
        truth.pop(Confirmed { sp: before, ..caller.into() });
        truth.change(truth.stack.with(caller, false));
        truth.end_window(stops);
    }

    /// Ends the newest frame if control has come to its caller: at the return address,
    /// at a deopt handler that stands for it, or where an exception is handled.
    fn resume(&mut self, truth: &mut Truth, stop: &Stop<'_>, from: &Piece, by: Kind) {
        let (here, to) = (stop.frame(), &self.piece);
        let is_computed = matches!(by, Kind::IndirectJump | Kind::Return);
        let is_compiled = matches!(to.kind, Code::Compiled { .. });
        let is_java = is_computed && (is_compiled || matches!(to.kind, Code::Template(_)));
        let is_ours = |pc| to.extent.contains(&pc);
        // Whether it is a return, if it is either.
        let returns = match truth.stack.callers().next() {
            Some(caller) if caller == here => Some(true),
            Some(caller) => {
                (is_java && here.sp >= caller.sp && (!is_compiled || is_ours(caller.pc))).then_some(false)
            }
            None if is_java && is_compiled => {
                let may_throw =
                    matches!(from.kind, Code::Template(Purpose::Exceptions) | Code::Stub | Code::Safepoint)
                        || (from.kind == Code::Thaw && by != Kind::Return);
                Some(!may_throw && !to.is_deopt_handler(here.pc))
            }
            None if is_java && to.is_rethrow(here.pc) => Some(false),
            None => {
                let is_return_address = (is_java && to.kind == Code::Template(Purpose::Returns))
                    || self.map.call_stub_return(stop.memory) == Some(here.pc);
                (by == Kind::Return || is_return_address).then_some(true)
            }
        };
        let Some(returns) = returns else { return };
        let (before, stops) = (truth.stack.clone(), truth.straight);
        let pcs = if is_compiled { to.extent.clone() } else { self.map.interpreter() };
        truth.pop(if returns { here.into() } else { Confirmed { pc: pcs, ..here.into() } });
        if !returns {
            self.landed = is_compiled.then_some((before, here.sp));
            truth.event =
                Some(if to.is_deopt_handler(here.pc) { Event::PatchedReturn } else { Event::Throw });
        } else if !is_computed {
            // The call stub's handler of exceptions is a part of it that lies elsewhere.
            truth.end_window(stops);
            truth.event = Some(Event::Throw);
        }
    }

    /// Looks for changes that the latest instruction has made to older frames.
    pub fn watch(&mut self, truth: &mut Truth, stop: &Stop<'_>, before: Option<&Step>) {
        if before.is_none() {
            self.move_to(stop, false);
        }
        if matches!(self.piece.kind, Code::Stub | Code::Safepoint) {
            self.follow_return_address(truth, stop);
        }
        if let Some(before) = before {
            self.follow_rebuild(truth, stop, before);
            self.follow_continuation(truth, stop, before);
        }
    }

    /// A stub may choose where in its compiled caller to go on, by overwriting its own
    /// return address.
    fn follow_return_address(&mut self, truth: &mut Truth, stop: &Stop<'_>) {
        let arch = truth.arch;
        let Some(caller) = truth.stack.callers().next() else { return };
        let slot = caller.sp.saturating_sub(arch.word() as u64);
        let Some(pc) =
            stop.memory.word(arch, slot).map(|pc| arch.strip(pc)).filter(|_| slot >= stop.frame().sp)
        else {
            return self.saved = None;
        };
        if pc != caller.pc && self.saved == Some(caller) {
            let piece = self.map.piece(stop.memory, caller.pc);
            if matches!(piece.kind, Code::Compiled { .. })
                && piece.extent.contains(&pc)
                && !piece.is_deopt_handler(pc)
            {
                truth.stack = truth.stack.replacing(caller, &[Frame { pc, ..caller }]);
            }
        }
        self.saved = truth.stack.callers().next().filter(|caller| caller.pc == pc);
    }
}
