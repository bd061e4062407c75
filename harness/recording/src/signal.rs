//! Signals in an image, and the frame that Linux builds for a handler.

use crate::Arch;

/// A signal that arrives each time an instruction is about to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    /// That instruction.
    pub at: u64,
    /// The handler's entry, with the Thumb bit.
    pub handler: u64,
    /// What the handler returns to.
    pub restorer: u64,
    /// The restorer's system call.
    pub sigreturn: u64,
    /// The top of the handler's own stack, if it has one.
    pub stack: Option<u64>,
}

/// An `rt_sigframe`, in offsets from the restorer's stack pointer (`arch/*/kernel/signal*.c` and
/// `sigcontext.h`, Linux 6.1). x86_64's has no floating-point state, whose size varies by processor.
#[derive(Clone, Copy, Debug)]
pub struct SignalFrame {
    arch: Arch,
    /// Its bytes. On aarch64 the last 16 are a frame record.
    pub size: u64,
    /// The `siginfo_t`.
    pub info: u64,
    /// The `ucontext_t`.
    pub context: u64,
    /// The saved pc. The status register follows it.
    pub pc: u64,
    first: u64,
}

impl SignalFrame {
    /// That of `arch`.
    pub fn of(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => Self { arch, size: 432, info: 304, context: 0, pc: 168, first: 40 },
            Arch::Aarch64 => Self { arch, size: 4704, info: 0, context: 128, pc: 568, first: 312 },
            Arch::Arm => Self { arch, size: 888, info: 0, context: 128, pc: 220, first: 160 },
        }
    }

    /// Each general register's DWARF number, and where it is saved.
    pub fn registers(self) -> impl Iterator<Item = (usize, u64)> {
        const X86_64_ORDER: [usize; 16] = [13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7];
        (0..self.arch.registers()).map(move |number| {
            let index = if self.arch == Arch::X86_64 { X86_64_ORDER[number] } else { number };
            (number, self.first + (index * self.arch.word()) as u64)
        })
    }
}
