//! Deoptimisation: a blob removes its caller's compiled frame, pushes skeletons of
//! interpreter frames, and calls the VM to fill them in.

use framecheck_recording::{Frame, Stop};

use super::Jvm;
use super::code_map::Kind as Code;
use crate::decode::Kind;
use crate::truth::{Event, Origin, Step, Truth};

/// A skeleton keeps its caller's stack pointer within this many words of it.
const SEARCHED: u64 = 4;

pub(super) enum Rebuild {
    Idle,
    /// The compiled frame is gone. These return addresses have been pushed since, of
    /// which the first is its caller's.
    Pushing(Vec<Frame>),
    /// The new frames, oldest first.
    Filling(Vec<Skeleton>),
    /// It began before the trace, and no frame can be followed until it ends. This is
    /// the thread's first stack pointer.
    Unseen(Option<Origin>),
}

/// A new frame, and the words in which the blob put its pc and stack pointer. The VM
/// goes on to change both.
pub(super) struct Skeleton {
    frame: Frame,
    pc_slot: u64,
    sp_slot: Option<u64>,
}

impl Jvm {
    pub(super) fn follow_rebuild(&mut self, truth: &mut Truth, stop: &Stop<'_>, before: &Step) {
        let (here, arch) = (stop.frame(), truth.arch);
        let read = |slot| stop.memory.word(arch, slot);
        match &mut self.rebuild {
            Rebuild::Idle if self.piece.kind == Code::Rebuilder => match truth.caller() {
                Some(frame) if here.sp > frame.sp => {
                    let stops = truth.latest(|step| step.frame.sp == frame.sp);
                    truth.pop(frame.into());
                    truth.end_window(stops);
                    truth.event = Some(Event::Deoptimization);
                    self.rebuild = Rebuild::Pushing(Vec::new());
                }
                Some(_) => {}
                None => self.rebuild = Rebuild::Unseen(truth.disown_era()),
            },
            Rebuild::Pushing(pushed) if before.decoded.kind == Kind::Push => {
                let pc = read(before.frame.sp.saturating_sub(arch.word() as u64)).map(|pc| arch.strip(pc));
                let pc = pc.filter(|pc| self.map.piece(stop.memory, *pc).kind != Code::Native);
                pushed.extend(pc.map(|pc| Frame { pc, sp: before.frame.sp }));
            }
            Rebuild::Filling(_) if matches!(self.piece.kind, Code::Template(_)) => {
                self.rebuild = Rebuild::Idle
            }
            Rebuild::Filling(skeletons) => {
                for Skeleton { frame, pc_slot, sp_slot } in
                    skeletons.iter_mut().filter(|it| it.pc_slot >= here.sp)
                {
                    let pc = read(*pc_slot).map_or(frame.pc, |pc| arch.strip(pc));
                    let now = Frame { pc, sp: sp_slot.and_then(read).unwrap_or(frame.sp) };
                    if now != *frame {
                        truth.stack = truth.stack.replacing(std::mem::replace(frame, now), &[now]);
                    }
                }
            }
            _ => {}
        }
    }

    /// The skeletons count as frames once the blob has its own again. It then calls.
    pub(super) fn finish_pushing(&mut self, truth: &mut Truth, stop: &Stop<'_>) {
        let Rebuild::Pushing(pushed) = &self.rebuild else { return };
        let (arch, word) = (truth.arch, truth.arch.word() as u64);
        let newest = pushed.last().map_or(0, |frame| frame.sp);
        let skeletons = pushed.iter().skip(1).map(|&frame| {
            let mut slots = (1..=SEARCHED).map(|index| frame.sp.saturating_sub(index * word));
            let sp_slot =
                slots.find(|slot| frame.sp != newest && stop.memory.word(arch, *slot) == Some(frame.sp));
            truth.stack = truth.stack.with(frame, false);
            Skeleton { frame, pc_slot: frame.sp.saturating_sub(word), sp_slot }
        });
        self.rebuild = Rebuild::Filling(skeletons.collect());
        truth.end_window(truth.latest(|step| step.frame.sp <= newest));
    }

    /// Takes up the stack again after an unseen deoptimisation, if that is what has
    /// just ended.
    pub(super) fn recover(&mut self, truth: &mut Truth) -> bool {
        let (Rebuild::Unseen(origin), Code::Template(_)) = (&self.rebuild, &self.piece.kind) else {
            return false;
        };
        truth.restart(*origin);
        self.rebuild = Rebuild::Idle;
        true
    }
}
