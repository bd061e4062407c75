//! Delivers an image's signals, and returns from them, as Linux would.
//!
//! The real kernel cannot do it. Its frames differ between processors, QEMU makes no stop at a
//! handler's first instruction, and no signal can be aimed at a given instruction.

use arrayvec::ArrayVec;
use framecheck_recording::{Arch, Image, Registers, Signal, SignalFrame};

/// Changes a word of the image's stack.
pub(crate) type Store<'a, E> = dyn FnMut(u64, u64) -> Result<(), E> + 'a;

/// The bits of the status register that a program can change.
pub(crate) fn user_status(arch: Arch) -> u64 {
    match arch {
        Arch::X86_64 => 0x8d5,
        Arch::Aarch64 => 0xf000_0000,
        Arch::Arm => 0xf600_fc20,
    }
}

/// It neither allocates nor locks, so a forked worker can use it.
pub(crate) struct Kernel<'a> {
    image: &'a Image,
    /// The registers that each signal under way has saved, and its `sigreturn`.
    saved: ArrayVec<(Registers, u64), { Image::MOST_STACKS }>,
    has_resumed: bool,
}

impl<'a> Kernel<'a> {
    pub fn new(image: &'a Image) -> Self {
        Self { image, saved: ArrayVec::new(), has_resumed: false }
    }

    /// The registers to start with, in a thread that has this `status`.
    pub fn start(&self, status: u64) -> Registers {
        Registers { status: status & !user_status(self.image.process.arch), ..self.image.start }
    }

    /// The thread is back at an instruction that has had its stop, and its signal.
    pub fn has_resumed(&self) -> bool {
        self.has_resumed
    }

    /// The registers with which to go on in the place of running the next instruction, if any.
    pub fn divert<E>(&mut self, now: &Registers, store: &mut Store<'_, E>) -> Result<Option<Registers>, E> {
        if std::mem::take(&mut self.has_resumed) {
            return Ok(None);
        } else if self.saved.last().is_some_and(|(_, sigreturn)| *sigreturn == now.pc) {
            self.has_resumed = true;
            return Ok(self.saved.pop().map(|(saved, _)| saved));
        }
        match self.image.signal_at(now.pc) {
            Some(signal) if self.saved.try_push((*now, signal.sigreturn)).is_ok() => {
                enter_handler(self.image.process.arch, signal, now, store).map(Some)
            }
            _ => Ok(None),
        }
    }
}

fn enter_handler<E>(
    arch: Arch,
    signal: &Signal,
    now: &Registers,
    store: &mut Store<'_, E>,
) -> Result<Registers, E> {
    const ARM_USER_MODE: u64 = 0x10;
    let (frame, word, mut next) = (SignalFrame::of(arch), arch.word() as u64, *now);
    let top = signal.stack.unwrap_or(now.general[arch.sp()] - arch.red_zone());
    let start = (top - frame.size) & !15;
    frame.registers().try_for_each(|(number, offset)| store(start + offset, now.general[number]))?;
    let mode = if arch == Arch::Arm { ARM_USER_MODE } else { 0 };
    store(start + frame.pc, now.pc)?;
    store(start + frame.pc + word, now.status & user_status(arch) | mode)?;

    let arguments = if arch == Arch::X86_64 { [5, 4, 1] } else { [0, 1, 2] };
    for (number, value) in
        arguments.into_iter().zip([libc::SIGPROF as u64, start + frame.info, start + frame.context])
    {
        next.general[number] = value;
    }
    next.general[arch.sp()] = start;
    match arch.link() {
        Some(link) if arch == Arch::Aarch64 => {
            let record = start + frame.size - 2 * word;
            store(record, now.general[arch.fp()])?;
            store(record + word, now.general[link])?;
            (next.general[arch.fp()], next.general[link]) = (record, signal.restorer);
        }
        Some(link) => next.general[link] = signal.restorer,
        None => {
            store(start - word, signal.restorer)?;
            next.general[arch.sp()] = start - word;
        }
    }
    next.pc = arch.strip(signal.handler);
    next.status =
        now.status & !user_status(arch) | if next.pc == signal.handler { 0 } else { arch.thumb_bit() };
    Ok(next)
}
