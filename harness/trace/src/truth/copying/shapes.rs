//! Sees a copying switch coming, by reading a few instructions ahead.
//!
//! Execution alone shows one too late. Between coroutines of equal depth the stack pointer does
//! not even move, and towards a deeper one the switch runs just as `alloca` and `memcpy` do. What
//! is read here only makes the truth give frames up. It never supplies one.

use framecheck_recording::{Arch, Memory, Stop};

use crate::Decoder;
use crate::decode::{Decoded, Kind, Repointing};

/// No line is followed for more instructions than this.
const LONGEST_LINE: usize = 128;
/// The call that restores returns within this many bytes of the move of the stack pointer.
const LONGEST_TRANSIT: u64 = 48;

/// What follows a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Site {
    /// The rest of a switch, so the call saves the stack.
    Saves,
    /// Only a switch that does not come back, so the call runs a coroutine from start to end.
    Base,
    Plain,
}

/// The code at a stop, in one instruction set.
pub(super) struct Code<'a> {
    decoder: &'a mut Decoder,
    memory: &'a dyn Memory,
    arch: Arch,
    is_thumb: bool,
}

impl<'a> Code<'a> {
    pub fn new(decoder: &'a mut Decoder, stop: &Stop<'a>, is_thumb: bool) -> Self {
        Self { decoder, memory: stop.memory, arch: stop.process.arch, is_thumb }
    }

    /// The instructions from `at` to a return if no conditional branch is taken, each with the next one's address.
    fn line(&mut self, mut at: u64) -> impl Iterator<Item = (Decoded, u64)> {
        let mut has_ended = false;
        let line = std::iter::from_fn(move || {
            let decoded = self.decoder.decode_at(self.memory, at, self.is_thumb);
            at = decoded.target.filter(|_| decoded.always_jumps).or(at.checked_add(decoded.length.into()))?;
            let ends = matches!(decoded.kind, Kind::Return | Kind::IndirectJump) || decoded.length == 0;
            (!std::mem::replace(&mut has_ended, ends)).then_some((decoded, at))
        });
        line.take(LONGEST_LINE)
    }

    /// If the code at `at` moves the stack pointer, makes one call and returns without moving it
    /// back: the return address of that call.
    pub fn restoring_call(&mut self, at: u64) -> Option<u64> {
        let mut line = self.line(at);
        line.next().filter(|(first, _)| first.repointing == Some(Repointing::SpElsewhere))?;
        let (mut resumes, mut has_new_fp) = (None, false);
        for (decoded, next) in line {
            match (decoded.kind, decoded.repointing, resumes) {
                (Kind::Return, ..) => return resumes,
                (Kind::Call, _, None) => resumes = Some(next),
                (Kind::Call, ..) | (Kind::Push, _, None) => return None,
                (_, Some(Repointing::Fp), _) => has_new_fp = true,
                (_, Some(Repointing::SpFromFp), _) if has_new_fp => {}
                (_, Some(_), _) => return None,
                _ => {}
            }
        }
        None
    }

    /// The same for a move that has already run, if the code is at `pc` and the call at the
    /// latest has just returned.
    pub fn restoring_call_around(&mut self, pc: u64) -> Option<u64> {
        let step = if self.is_thumb { 2 } else { self.arch.link().map_or(1, |_| 4) };
        (pc.saturating_sub(LONGEST_TRANSIT)..pc).step_by(step).find_map(|at| {
            let resumes = self.restoring_call(at).filter(|resumes| pc <= *resumes)?;
            self.line(at).any(|(_, next)| next == pc).then_some(resumes)
        })
    }

    pub fn site(&mut self, return_address: u64) -> Site {
        if self.leads_to_move(return_address) {
            return Site::Saves;
        }
        let is_transfer = |it: &Decoded| matches!(it.kind, Kind::Call | Kind::Return);
        let mut line = self.line(return_address).map(|(decoded, _)| decoded);
        let entry = line.find(is_transfer).and_then(|call| call.target);
        let goes_on = line.find(|it| is_transfer(it) || it.target.is_some());
        drop(line);
        let is_last = goes_on.is_none_or(|decoded| decoded.kind == Kind::Call);
        if entry.is_some_and(|entry| is_last && self.is_switch(entry)) { Site::Base } else { Site::Plain }
    }

    /// Whether a switch's move of the stack pointer comes ahead of any call.
    fn leads_to_move(&mut self, at: u64) -> bool {
        let mut line = self.line(at).take_while(|(decoded, _)| decoded.kind != Kind::Call);
        let first = line.find(|(decoded, _)| decoded.repointing == Some(Repointing::SpElsewhere));
        drop(line);
        first.and_then(|(decoded, next)| self.restoring_call(next - u64::from(decoded.length))).is_some()
    }

    /// On arm, a call may change the instruction set.
    fn is_switch(&mut self, entry: u64) -> bool {
        let sets = &[false, true][..if self.arch == Arch::Arm { 2 } else { 1 }];
        sets.iter().any(|&is_thumb| Code { decoder: self.decoder, is_thumb, ..*self }.saves_and_moves(entry))
    }

    fn saves_and_moves(&mut self, entry: u64) -> bool {
        let calls: Vec<_> = self.line(entry).filter(|(decoded, _)| decoded.kind == Kind::Call).collect();
        calls.into_iter().any(|(_, next)| self.leads_to_move(next))
    }
}
