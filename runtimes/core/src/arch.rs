//! Architectures, as tables. They are chosen at run time, so any host walks
//! any target.

use crate::{Address, Base, Layout, Mode, Pc, Reg, RegSet, Source};

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    /// 64-bit x86.
    X86_64,
    /// 64-bit Arm.
    Aarch64,
    /// 32-bit Arm, in A32 and Thumb.
    Arm,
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
    /// The conventional frame pointer.
    pub fp: Reg,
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
    fp: Reg(6),
    frame_pointers: RegSet::of(&[6]),
    link: None,
    preserved: RegSet::of(&[3, 6, 12, 13, 14, 15]),
    red_zone: 128,
    return_address_mask: u64::MAX,
};

// AAPCS64, 6.1.1. Authentication codes lie above a 48-bit address space.
static AARCH64: Abi = Abi {
    arch: Arch::Aarch64,
    word: 8,
    sp: Reg(31),
    fp: Reg(29),
    frame_pointers: RegSet::of(&[29]),
    link: Some(Reg(30)),
    preserved: RegSet::of(&[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29]),
    red_zone: 0,
    return_address_mask: (1 << 48) - 1,
};

// AAPCS32, 6.1.1. Compilers keep Thumb code's frame pointer in r7.
static ARM: Abi = Abi {
    arch: Arch::Arm,
    word: 4,
    sp: Reg(13),
    fp: Reg(11),
    frame_pointers: RegSet::of(&[7, 11]),
    link: Some(Reg(14)),
    preserved: RegSet::of(&[4, 5, 6, 7, 8, 9, 10, 11]),
    red_zone: 0,
    return_address_mask: 0xffff_fffe,
};

impl Arch {
    /// The platform's C convention.
    pub const fn abi(self) -> &'static Abi {
        match self {
            Self::X86_64 => &X86_64,
            Self::Aarch64 => &AARCH64,
            Self::Arm => &ARM,
        }
    }

    /// The usual assembly name of `reg`.
    pub fn register_name(self, reg: Reg) -> Option<&'static str> {
        let names = match self {
            Self::X86_64 => "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15",
            Self::Aarch64 => {
                "x0 x1 x2 x3 x4 x5 x6 x7 x8 x9 x10 x11 x12 x13 x14 x15 \
                 x16 x17 x18 x19 x20 x21 x22 x23 x24 x25 x26 x27 x28 x29 x30 sp"
            }
            Self::Arm => "r0 r1 r2 r3 r4 r5 r6 r7 r8 r9 r10 r11 r12 sp lr",
        };
        names.split(' ').nth(reg.0.into())
    }
}

impl Abi {
    /// The program counter that a saved return address stands for.
    pub fn return_address(&self, saved: u64) -> Pc {
        let mode = Mode::arm(self.arch == Arch::Arm && saved & 1 == 1);
        Pc { mode, ..Pc::returned(Address(saved & self.return_address_mask)) }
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
