//! Recognises the first instruction of a signal handler.

use framecheck_recording::{Arch, Frame, Stop};

/// Offsets from a handler's first stack pointer to the saved sp and pc, for each
/// form of the kernel's signal frame (`arch/*/kernel/signal*.c`, Linux 6.1).
fn saved_sp_and_pc(arch: Arch) -> &'static [(u64, u64)] {
    match arch {
        Arch::X86_64 => &[(168, 176)],
    }
}

/// The frame that the kernel interrupted, if `stop` is the start of a handler
/// for a signal that arrived at `before`.
///
/// Its pc is the kernel's, which is earlier than ours if a system call is to be
/// restarted.
pub(super) fn interrupted_frame(stop: &Stop<'_>, before: Frame) -> Option<Frame> {
    let (arch, sp) = (stop.process.arch, stop.frame().sp);
    let word = |offset| stop.memory.word(arch, sp.checked_add(offset)?);
    saved_sp_and_pc(arch).iter().find_map(|&(saved_sp, saved_pc)| {
        let frame = Frame { pc: word(saved_pc)?, sp: word(saved_sp)? };
        (sp != before.sp && frame.sp == before.sp && frame.pc.abs_diff(before.pc) <= 4).then_some(frame)
    })
}
