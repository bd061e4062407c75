//! How llc uses each architecture's registers.

use framecheck_recording::Arch;

use crate::emit::Reg;

#[derive(Clone, Copy)]
pub(super) struct Convention {
    pub arch: Arch,
    pub word: u32,
    pub sp: Reg,
    pub fp: Reg,
    /// Free between statements.
    pub scratch: [Reg; 2],
    /// Holds the end of a probe loop, and the target of a tail call.
    pub spare: Reg,
    /// Preserved registers besides the frame pointer, in the order of use. The
    /// first is the base pointer of a frame that is both realigned and dynamic.
    pub preserved: &'static [Reg],
    pub stack_alignment: u32,
}

impl Convention {
    pub fn of(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => Self {
                arch,
                word: 8,
                sp: 7,
                fp: 6,
                scratch: [0, 2],
                spare: 11,
                preserved: &[3, 14, 15, 12, 13],
                stack_alignment: 16,
            },
        }
    }
}
