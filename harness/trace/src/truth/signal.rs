//! Reads the frames that the kernel builds for signal handlers.

use framecheck_recording::{Arch, Frame, Stop};

/// QEMU runs a handler's first instruction before it stops. That may have lowered
/// the stack pointer by up to this much.
const FIRST_PUSH: u64 = 4096;

/// An interrupted frame. Its handler may change the pc with which it will go on.
#[derive(Clone, Copy)]
pub(super) struct Saved {
    pub frame: Frame,
    pub pc_slot: u64,
}

/// The frames saved in each form of signal frame that could start at `start`
/// (`arch/*/kernel/signal*.c`, Linux 6.1).
fn saved_frames(stop: &Stop<'_>, start: u64) -> impl Iterator<Item = Saved> {
    let arch = stop.process.arch;
    let sp_and_pc: &[(u64, u64)] = match arch {
        Arch::X86_64 => &[(160, 168)],
        Arch::Aarch64 => &[(560, 568)],
        Arch::Arm => &[(84, 92), (212, 220)],
    };
    let word = move |offset| stop.memory.word(arch, start.checked_add(offset)?);
    sp_and_pc.iter().filter_map(move |&(sp, pc)| {
        Some(Saved { frame: Frame { pc: word(pc)?, sp: word(sp)? }, pc_slot: start + pc })
    })
}

/// If `stop` is the start of a handler for a signal that arrived at `before`: the
/// frame that was interrupted, and the handler's caller.
///
/// The first's pc is the kernel's, which is earlier than ours if a system call
/// is to be restarted.
pub(super) fn frames_beneath_handler(stop: &Stop<'_>, before: Frame) -> Option<(Saved, Frame)> {
    let (arch, sp) = (stop.process.arch, stop.frame().sp);
    let (pc, starts) = match arch.link() {
        Some(link) => (stop.registers.general[link], sp..=sp.checked_add(FIRST_PUSH)?),
        None => (stop.memory.word(arch, sp)?, sp + 8..=sp + 8),
    };
    let is_ours =
        |Saved { frame: saved, .. }: &Saved| saved.sp == before.sp && saved.pc.abs_diff(before.pc) <= 4;
    // On arm, a real-time frame would also pass for a plain one higher up.
    let mut starts = starts.step_by(arch.word()).take_while(|start| *start != before.sp);
    starts.find_map(|start| {
        Some((saved_frames(stop, start).find(is_ours)?, Frame { pc: arch.strip(pc), sp: start }))
    })
}

/// Where a `sigreturn` at `stop` may go.
pub(crate) fn return_targets(stop: &Stop<'_>) -> impl Iterator<Item = u64> {
    saved_frames(stop, stop.frame().sp).map(|saved| saved.frame.pc)
}
