//! What the vmStructs tables leave out, for each architecture. It comes from
//! `frame_*.hpp`, `assembler_*.hpp` and `globals_*.hpp` under `src/hotspot/cpu`.

use framecheck_core::{Abi, Arch, Reg, RegSet};

/// Words from an interpreter frame's pointer, on every architecture.
pub(crate) const RETURN_ADDRESS_SLOT: i32 = 1;
pub(crate) const SENDER_SP_SLOT: i32 = -1;
pub(crate) const METHOD_SLOT: i32 = -3;

#[derive(Clone, Copy)]
pub(crate) struct Port {
    /// Compiled Java code preserves nothing but the frame pointer and the thread.
    pub java: &'static Abi,
    pub thread: Reg,
    /// On the way into an interpreted method: the method, and the caller's stack pointer.
    pub method: Reg,
    pub sender_sp: Reg,
    /// The running bytecode, and the slot in which a call leaves it.
    pub bcp: Reg,
    pub bcp_slot: i32,
    /// While an exception is passed on: the return address that it arrives at.
    pub exception_pc: Reg,
    /// The register through which a shared stub then jumps to the handler, unless
    /// the link register still has the return address.
    pub handler: Option<Reg>,
    /// `CodeEntryAlignment`.
    pub entry_alignment: u64,
}

const fn java(arch: Arch, thread: Reg) -> Abi {
    let fp = RegSet(0).with(arch.abi().fp);
    Abi { preserved: fp.with(thread), frame_pointers: fp, ..*arch.abi() }
}

const THREAD: [Reg; 3] = [Reg(15), Reg(28), Reg(10)];
static JAVA: [Abi; 3] =
    [java(Arch::X86_64, THREAD[0]), java(Arch::Aarch64, THREAD[1]), java(Arch::Arm, THREAD[2])];

impl Port {
    /// For the JDK release `major`.
    pub fn new(arch: Arch, major: u32) -> Self {
        // JDK 9 added slots above the bytecode pointer's.
        let bcp_slot = |slot| if major <= 8 { -7 } else { slot };
        match arch {
            Arch::X86_64 => Self {
                java: &JAVA[0],
                thread: THREAD[0],
                method: Reg(3),
                sender_sp: Reg(13),
                bcp: Reg(13),
                bcp_slot: bcp_slot(-8),
                exception_pc: Reg(1),
                handler: Some(Reg(3)),
                entry_alignment: 32,
            },
            Arch::Aarch64 => Self {
                java: &JAVA[1],
                thread: THREAD[1],
                method: Reg(12),
                sender_sp: Reg(if major < 20 { 13 } else { 19 }),
                bcp: Reg(22),
                bcp_slot: bcp_slot(-9),
                exception_pc: Reg(3),
                handler: None,
                entry_alignment: 64,
            },
            Arch::Arm => Self {
                java: &JAVA[2],
                thread: THREAD[2],
                method: Reg(9),
                sender_sp: Reg(4),
                bcp: Reg(7),
                bcp_slot: bcp_slot(-8),
                exception_pc: Reg(5),
                handler: Some(Reg(0)),
                entry_alignment: 16,
            },
        }
    }

    /// `count` words, in bytes.
    pub fn words(&self, count: i32) -> i32 {
        count * i32::from(self.java.word)
    }
}
