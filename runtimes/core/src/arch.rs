//! Architectures, as tables. They are chosen at run time, so any host walks
//! any target.

use crate::{Address, Base, Layout, Pc, Reg, RegSet, Source};

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    /// 64-bit x86.
    X86_64,
}

/// How code uses the registers and the stack.
///
/// A runtime with a convention of its own starts from [`Arch::abi`] and changes
/// what differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abi {
    /// The instruction set.
    pub arch: Arch,
    /// Bytes in a machine word.
    pub word: u8,
    /// The stack pointer.
    pub sp: Reg,
    /// Registers that may serve as a frame pointer. None is assumed to.
    pub frame_pointers: RegSet,
    /// Where a call puts the return address; `None` if it pushes it.
    pub link: Option<Reg>,
    /// What a callee must preserve, apart from the stack pointer.
    pub preserved: RegSet,
    /// Bytes below the stack pointer that a signal leaves alone.
    pub red_zone: u8,
    /// The bits of a return address that are an address.
    pub return_address_mask: u64,
}

// System V AMD64 psABI 1.0, figures 3.4 and 3.36.
static X86_64: Abi = Abi {
    arch: Arch::X86_64,
    word: 8,
    sp: Reg(7),
    frame_pointers: RegSet::of(&[6]),
    link: None,
    preserved: RegSet::of(&[3, 6, 12, 13, 14, 15]),
    red_zone: 128,
    return_address_mask: u64::MAX,
};

impl Arch {
    /// The platform's C convention.
    pub fn abi(self) -> &'static Abi {
        match self {
            Self::X86_64 => &X86_64,
        }
    }

    /// The usual assembly name of `reg`.
    pub fn register_name(self, reg: Reg) -> Option<&'static str> {
        let names = match self {
            Self::X86_64 => "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15",
        };
        names.split(' ').nth(reg.0.into())
    }
}

impl Abi {
    /// The program counter that a saved return address stands for.
    pub fn return_address(&self, saved: u64) -> Pc {
        Pc::returned(Address(saved & self.return_address_mask))
    }

    /// The layout at a function's first instruction.
    pub fn entry_layout(&self) -> Layout {
        let return_address = match self.link {
            Some(link) => Source::Value(Base::Register(link), 0),
            None => Source::Memory(Base::CallerSp, -self.pushed_by_call()),
        };
        let caller_sp = Source::Value(Base::Register(self.sp), self.pushed_by_call());
        Layout::new(self, caller_sp, return_address)
    }

    /// The bytes that a call instruction pushes.
    pub(crate) fn pushed_by_call(&self) -> i32 {
        if self.link.is_some() { 0 } else { self.word.into() }
    }
}
