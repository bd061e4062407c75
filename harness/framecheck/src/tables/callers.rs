//! Remembers the registers with which each true frame made its call.

use std::ops::Range;

use framecheck_recording::{Arch, Frame, Stop};
use framecheck_trace::Seen;

use super::Known;
use super::ballot::{Visit, X15, frame_pointers};

struct Suspended {
    frame: Frame,
    registers: Known,
    written: u32,
}

#[derive(Default)]
pub(super) struct Callers {
    /// The oldest first.
    frames: Vec<Suspended>,
    /// The running frame's registers, and a bit for each that it has set itself.
    registers: Known,
    written: u32,
    /// The lower end of its stack.
    sp: u64,
    has_parked: bool,
}

/// A bit for each register that differs.
fn differing(old: &Known, new: &Known) -> u32 {
    old.iter().zip(new).zip(0..).map(|((old, new), register)| u32::from(old != new) << register).sum()
}

/// A bit for each register that a callee has to preserve.
fn preserved(arch: Arch) -> u32 {
    match arch {
        Arch::X86_64 => 0xf048,
        Arch::Aarch64 => 0x3ff8_0000,
        Arch::Arm => 0xff0,
    }
}

/// The callers since the latest signal.
fn own_callers<'a>(seen: &'a Seen<'_>) -> impl Iterator<Item = Frame> + 'a {
    seen.stack.callers().take(seen.stack.interruptions().position(|it| it).unwrap_or(usize::MAX))
}

impl Callers {
    /// Takes in the next stop, and returns the depths of the callers that are new.
    pub fn follow(&mut self, seen: &Seen<'_>) -> Range<usize> {
        let (stop, mut frames) = (&seen.stop, Vec::from_iter(own_callers(seen)));
        let (arch, now) = (stop.process.arch, stop.registers.general.map(Some));
        frames.reverse();
        self.written |= differing(&std::mem::replace(&mut self.registers, now), &now);
        // A parked stack pointer says nothing of the frame.
        let newest = frames.last().map_or(u64::MAX, |caller| caller.sp);
        let own_sp =
            seen.own_sp.filter(|own| seen.own_sp_frame == 0 && (stop.frame().sp + 1..=newest).contains(own));
        self.has_parked |= own_sp.is_some();
        self.sp = own_sp.unwrap_or(stop.frame().sp);
        self.registers[arch.sp()].take_if(|_| own_sp.is_some());
        if let Some(resumed) = self.frames.last().filter(|it| it.frame == stop.frame()) {
            self.written = resumed.written & !differing(&resumed.registers, &now);
        }
        let kept = self.frames.iter().zip(&frames).take_while(|(old, new)| old.frame == **new).count();
        let mut gone = self.frames.split_off(kept).into_iter();
        let link = arch
            .link()
            .map(|link| stop.registers.general[link])
            .or_else(|| stop.memory.word(arch, stop.frame().sp));
        for (depth, &frame) in frames.iter().enumerate().skip(kept) {
            let newer = frames.get(depth + 1);
            let is_moved = |old: &Frame| old.pc == frame.pc || (newer.is_none() && old.sp == frame.sp);
            let (mut registers, written) = match gone.next() {
                Some(old) if is_moved(&old.frame) => (old.registers, old.written),
                _ if newer.is_none() && link.is_some_and(|it| arch.strip(it) == frame.pc) => {
                    (now, std::mem::take(&mut self.written))
                }
                None if depth == kept && newer.is_none() => (now, self.written),
                _ => (from_record(stop, frame, newer.map_or(stop.frame().sp, |it| it.sp)), 0),
            };
            registers[arch.sp()] = Some(frame.sp);
            arch.link().into_iter().for_each(|link| registers[link] = None);
            self.frames.push(Suspended { frame, registers, written });
        }
        kept..frames.len()
    }

    fn caller_of(&self, depth: usize) -> Option<(Frame, &Known)> {
        self.frames[..depth].last().map(|caller| (caller.frame, &caller.registers))
    }

    /// The caller at `depth`, and its return address.
    pub fn suspended<'a>(&'a self, stop: &'a Stop<'a>, depth: usize) -> (u64, Visit<'a>) {
        let (Suspended { frame, registers, written }, arch) = (&self.frames[depth], stop.process.arch);
        let pointers = frame_pointers(arch).chain([arch.sp() as u8]).chain(self.has_parked.then_some(X15));
        let (bases, caller) = (pointers.fold(0, |mask, it| mask | 1 << it), self.caller_of(depth));
        (frame.pc, Visit { stop, sp: frame.sp, registers, written: written & preserved(arch), bases, caller })
    }

    /// The newest frame.
    pub fn running<'a>(&'a self, stop: &'a Stop<'a>) -> Visit<'a> {
        let (registers, caller) = (&self.registers, self.caller_of(self.frames.len()));
        Visit { stop, sp: self.sp, registers, written: self.written, bases: u32::MAX, caller }
    }
}

/// The registers of a frame that the runtime has built, and that never called: its frame
/// pointer lies beside its return address, somewhere above `newer_sp`.
fn from_record(stop: &Stop<'_>, frame: Frame, newer_sp: u64) -> Known {
    let (arch, mut registers) = (stop.process.arch, [None; 32]);
    let holds_pc = |at: &u64| stop.memory.word(arch, *at).is_some_and(|word| arch.strip(word) == frame.pc);
    let slot = (newer_sp..frame.sp).step_by(arch.word()).filter(holds_pc).last();
    let saved = slot.and_then(|slot| stop.memory.word(arch, slot - arch.word() as u64));
    registers[arch.fp()] = saved.or(Some(stop.registers.general[arch.fp()]));
    registers
}
