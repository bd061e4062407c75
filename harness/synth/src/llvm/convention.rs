//! How llc uses each architecture's registers.

use framecheck_recording::Arch;

use crate::emit::Reg;

#[derive(Clone, Copy)]
pub(super) struct Convention {
    pub arch: Arch,
    pub word: u32,
    pub sp: Reg,
    pub fp: Reg,
    pub link: Option<Reg>,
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
        let (word, sp, fp, link) =
            (arch.word() as u32, arch.sp() as Reg, arch.fp() as Reg, arch.link().map(|link| link as Reg));
        let common =
            Self { arch, word, sp, fp, link, scratch: [0, 1], spare: 2, preserved: &[], stack_alignment: 16 };
        match arch {
            Arch::X86_64 => Self { scratch: [0, 2], spare: 11, preserved: &[3, 14, 15, 12, 13], ..common },
            Arch::Aarch64 => Self {
                scratch: [8, 10],
                spare: 9,
                preserved: &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28],
                ..common
            },
            Arch::Arm => Self { preserved: &[6, 4, 5, 7, 8, 9, 10], stack_alignment: 8, ..common },
        }
    }
}
