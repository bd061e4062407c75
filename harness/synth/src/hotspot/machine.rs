//! How each version of HotSpot uses each architecture.

use framecheck_recording::Arch;

use crate::emit::Reg;
use crate::native;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Version {
    Jdk8,
    Jdk17,
    Jdk25,
}

impl Version {
    /// Picks this version's entry from those of 8, 17 and 25.
    pub fn pick<T: Copy>(self, table: [T; 3]) -> T {
        table[self as usize]
    }
}

/// A word of an interpreter frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    ReturnAddress,
    SenderSp,
    LastSp,
    Method,
    /// On aarch64 from JDK 21: the stack pointer, beneath the expression stack.
    ExtendedSp,
    Cache,
    Locals,
    Bcp,
    /// The bottom of the expression stack, which is this very word.
    InitialSp,
}

/// Registers go by DWARF number.
#[derive(Clone, Copy)]
pub(super) struct Machine {
    pub arch: Arch,
    pub version: Version,
    pub word: i32,
    pub sp: Reg,
    pub fp: Reg,
    pub link: Option<Reg>,
    pub thread: Reg,
    pub method: Reg,
    pub sender_sp: Reg,
    pub bcp: Reg,
    pub locals: Reg,
    /// The top of the expression stack. Only aarch64 keeps it apart from `sp`.
    pub esp: Reg,
    /// The dispatch table, and the bytecode that indexes it.
    pub dispatch: [Reg; 2],
    pub exception: Reg,
    pub exception_pc: Reg,
    /// A stub that has found the handler of an exception jumps through this.
    pub handler: Reg,
    pub receiver: Reg,
    pub inline_cache: Reg,
    /// The arguments of a C function.
    pub arguments: [Reg; 4],
    /// Free in templates and between statements. The first takes a C function's result.
    pub free: [Reg; 3],
    /// `rscratch1` and `rscratch2`, which any helper may spoil.
    pub scratch: [Reg; 2],
    /// Some of those that a C function preserves.
    pub preserved: [Reg; 4],
    pub stack_alignment: u32,
    /// `CodeEntryAlignment`.
    pub code_alignment: u32,
    /// How far below the stack pointer a prologue bangs.
    pub shadow_zone: u32,
}

impl Machine {
    pub fn new(arch: Arch, version: Version) -> Self {
        let x86_64 = Self {
            arch,
            version,
            word: arch.word() as i32,
            sp: arch.sp() as Reg,
            fp: arch.fp() as Reg,
            link: arch.link().map(|link| link as Reg),
            thread: 15,
            method: 3,
            sender_sp: 13,
            bcp: 13,
            locals: 14,
            esp: arch.sp() as Reg,
            dispatch: [10, 3],
            exception: 0,
            exception_pc: 1,
            handler: 3,
            receiver: 4,
            inline_cache: 0,
            arguments: native::arguments(arch),
            free: if arch == Arch::X86_64 { [0, 2, 1] } else { [0, 1, 2] },
            scratch: [10, 11],
            preserved: [3, 12, 14, 15],
            stack_alignment: 16,
            code_alignment: 32,
            shadow_zone: 0x14000,
        };
        match arch {
            Arch::X86_64 => x86_64,
            Arch::Aarch64 => x86_64.for_aarch64(),
            Arch::Arm => x86_64.for_arm(),
        }
    }

    fn for_aarch64(self) -> Self {
        Self {
            thread: 28,
            method: 12,
            sender_sp: self.version.pick([13, 13, 19]),
            bcp: 22,
            locals: 24,
            esp: 20,
            dispatch: [21, 8],
            exception_pc: 3,
            handler: 1,
            receiver: 1,
            inline_cache: 9,
            scratch: [8, 9],
            preserved: [19, 20, 22, 28],
            code_alignment: 64,
            ..self
        }
    }

    fn for_arm(self) -> Self {
        Self {
            thread: 10,
            method: 9,
            sender_sp: 4,
            bcp: 7,
            locals: 8,
            dispatch: [6, 3],
            exception: 4,
            exception_pc: 5,
            handler: 0,
            receiver: 0,
            inline_cache: 8,
            scratch: [12, 3],
            preserved: [4, 5, 7, 10],
            stack_alignment: 8,
            code_alignment: 16,
            shadow_zone: 0x5000,
            ..self
        }
    }

    /// The shift that turns words into bytes.
    pub fn word_shift(self) -> u32 {
        self.word.trailing_zeros()
    }

    /// `words` in bytes, rounded up to keep the stack aligned.
    pub fn aligned(self, words: u32) -> i32 {
        (words << self.word_shift()).next_multiple_of(self.stack_alignment).cast_signed()
    }

    /// The slot's distance from the frame pointer, in words.
    pub fn index(self, slot: Slot) -> i32 {
        // JDK 8 keeps no mirror in the frame, and aarch64 pads it to a pair.
        let bcp = match (self.version, self.arch) {
            (Version::Jdk8, _) => -7,
            (_, Arch::Aarch64) => -9,
            _ => -8,
        };
        match slot {
            Slot::ReturnAddress => 1,
            Slot::SenderSp => -1,
            Slot::LastSp => -2,
            Slot::Method => -3,
            Slot::ExtendedSp => -5,
            Slot::Cache => bcp + 2,
            Slot::Locals => bcp + 1,
            Slot::Bcp => bcp,
            Slot::InitialSp => bcp - 1,
        }
    }

    pub fn offset(self, slot: Slot) -> i32 {
        self.index(slot) * self.word
    }

    /// Whether a pointer in this slot is kept as words from the frame pointer,
    /// so that a virtual thread's frames can move.
    pub fn is_relative(self, slot: Slot) -> bool {
        match slot {
            Slot::Locals => self.version == Version::Jdk25,
            Slot::LastSp | Slot::ExtendedSp | Slot::InitialSp => self.has_continuations(),
            _ => false,
        }
    }

    pub fn has_continuations(self) -> bool {
        self.version == Version::Jdk25 && self.arch != Arch::Arm
    }

    /// Whether a return compares the stack pointer with the thread's polling
    /// word. If not, it reads a page, and only a fault could stop it.
    pub fn polls_with_branch(self) -> bool {
        self.version >= Version::Jdk17 && self.arch != Arch::Arm
    }

    /// The fields of `JavaThread` that follow are not in vmStructs.
    pub fn polling_word(self) -> i32 {
        match (self.version, self.arch) {
            (Version::Jdk17, Arch::Arm) => 0x244,
            (Version::Jdk17, _) => 0x340,
            _ => 0x28,
        }
    }

    pub fn polling_page(self) -> i32 {
        self.polling_word() + self.word
    }

    pub fn pending_exception(self) -> i32 {
        self.word
    }

    pub const CALLEE_TARGET: i32 = 0x18;
    pub const DISARMED_GUARD: i32 = 0x20;
    pub const CONT_FASTPATH: i32 = 0x38;
}
