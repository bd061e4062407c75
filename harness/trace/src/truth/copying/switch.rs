//! A switch, from its move of the stack pointer until the call that restores the stack has returned.
//!
//! The new frames are in place when the function that copies them returns. That is the latest
//! one to be given the stack's address, or to write there.

use framecheck_recording::{Frame, Stop};

use super::homes;
use crate::decode::Kind;
use crate::truth::{Event, Step, Truth, first_argument};

/// So many bytes above the new stack pointer are watched.
const WATCHED: u64 = 2048;

pub(super) struct Switch {
    /// Where the call that restores returns to.
    resumes: Frame,
    /// The stack there, as it was at the previous stop.
    contents: Vec<u64>,
    progress: Progress,
}

#[derive(Clone, Copy)]
enum Progress {
    /// The call has yet to be made.
    Moved,
    /// The function that copies is this many calls away from the switch.
    Copying { depth: usize },
    /// It returned this many stops ago.
    Copied { stops: usize },
}

fn contents(stop: &Stop<'_>, sp: u64) -> Vec<u64> {
    let (arch, slots) = (stop.process.arch, sp..sp.saturating_add(WATCHED));
    slots.step_by(arch.word()).map_while(|slot| stop.memory.word(arch, slot)).collect()
}

impl Truth {
    /// The switch has its new stack pointer at `stop`, and will go on at `pc`.
    pub(super) fn begin_switch(&mut self, stop: &Stop<'_>, pc: u64) {
        let resumes = Frame { pc, ..stop.frame() };
        let contents = contents(stop, resumes.sp);
        self.copying.switch = Some(Switch { resumes, contents, progress: Progress::Moved });
        self.void_beneath(0);
        self.event = Some(Event::StackCopy);
    }

    /// Returns for how many stops the stack has only seemed complete.
    pub(super) fn follow_switch(&mut self, stop: &Stop<'_>, before: Option<&Step>, switch: Switch) -> usize {
        let (resumes, contents) = (switch.resumes, contents(stop, switch.resumes.sp));
        let depth = self.stack.callers().position(|frame| frame == resumes).map_or(0, |index| index + 1);
        let is_called = before.is_some_and(|before| before.decoded.kind == Kind::Call);
        let (is_given_stack, has_written) =
            (is_called && first_argument(stop) == resumes.sp, contents != switch.contents);
        let (progress, damaged) = match switch.progress {
            Progress::Moved if depth == 0 && stop.frame() != resumes => (Progress::Moved, 0),
            Progress::Moved => (Progress::Copying { depth: 1 }, 0),
            Progress::Copying { depth: copier } if depth < copier => {
                self.resume_saved(stop, resumes.sp, depth);
                (Progress::Copied { stops: 1 }, 0)
            }
            Progress::Copying { .. } if is_given_stack || has_written => (Progress::Copying { depth }, 0),
            Progress::Copied { stops } if has_written && depth > 0 => {
                self.void_beneath(depth);
                (Progress::Copying { depth }, stops)
            }
            Progress::Copied { stops } => (Progress::Copied { stops: stops + 1 }, 0),
            copying @ Progress::Copying { .. } => (copying, 0),
        };
        let has_ended = depth == 0 && matches!(progress, Progress::Copied { .. });
        self.copying.switch = (!has_ended).then_some(Switch { resumes, contents, progress });
        damaged
    }

    /// Beneath the newest `count` callers, puts those of the saved coroutine that has most of its
    /// frames in memory at `sp`.
    fn resume_saved(&mut self, stop: &Stop<'_>, sp: u64, count: usize) {
        let in_memory =
            |callers| homes::are_gone(stop, sp, true, callers).take_while(|is_gone| !is_gone).count();
        let alike = self.copying.saved.get(&sp).into_iter().flatten();
        match alike.rev().max_by_key(|callers| in_memory(callers)).cloned() {
            Some(callers) => {
                let callers = self.as_in_memory(stop, sp, callers, true);
                self.stack = self.stack.newest_upon(count, callers);
            }
            None => self.forget_beneath(count),
        }
    }
}
