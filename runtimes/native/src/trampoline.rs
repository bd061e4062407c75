//! The code that a signal handler returns to, where no table describes it.
//!
//! It is two instructions that the kernel's ABI fixes: load the number of
//! `sigreturn`, and make the system call. It may lie in no file at all. On x86_64
//! the C library's `.eh_frame` covers it.

use framecheck_core::{Address, Arch, Code, Context, Error, Memory, Pc, PcKind};

use crate::signal_context::{SignalContext, is_system_call, signal_context_size};

/// The size of the `siginfo_t` that precedes the context in a real-time frame.
const SIGINFO: i64 = 128;

/// The first instruction's length and bits, and the context's offset from the
/// stack pointer.
fn forms(arch: Arch, pc: Pc) -> &'static [(u8, u64, i64)] {
    match arch {
        Arch::X86_64 => &[],
        // mov x8, #139
        Arch::Aarch64 => &[(4, 0xd280_1168, SIGINFO)],
        // mov r7, #119 or #173
        Arch::Arm if pc.mode.is_thumb() => {
            &[(4, 0x0777_f04f, 0), (4, 0x07ad_f04f, SIGINFO), (2, 0x2777, 0), (2, 0x27ad, SIGINFO)]
        }
        Arch::Arm => &[(4, 0xe3a0_7077, 0), (4, 0xe3a0_70ad, SIGINFO)],
    }
}

pub(crate) struct Trampoline {
    arch: Arch,
    start: Address,
    context_offset: i64,
}

impl Trampoline {
    /// The trampoline that `pc` is about to run, or is in.
    pub fn at(arch: Arch, memory: &dyn Memory, pc: Pc) -> Option<Self> {
        forms(arch, pc).iter().find_map(|&(length, first, context_offset)| {
            let is_start = |start: &Address| {
                memory.unsigned(*start, length.into()) == Ok(first)
                    && start
                        .offset(length.into())
                        .is_ok_and(|address| is_system_call(arch, memory, Pc { address, ..pc }))
            };
            let earlier =
                pc.address.offset(-i64::from(length)).ok().filter(|_| pc.kind == PcKind::Interrupted);
            [pc.address].into_iter().chain(earlier).find(is_start).map(|start| Self {
                arch,
                start,
                context_offset,
            })
        })
    }

    pub fn code(&self) -> Code {
        let extent = self.start..Address(self.start.0.saturating_add(8));
        Code {
            extent,
            entries: [None; 3],
            likely_entry: None,
            abi: self.arch.abi(),
            cookie: 0,
            patchable: false,
        }
    }

    /// The frame that the signal interrupted.
    pub fn resume(&self, memory: &dyn Memory, frame: &Context) -> Result<Context, Error> {
        let address = Address(frame.registers.get(self.arch.abi().sp)?).offset(self.context_offset)?;
        let mut buffer = [0; 456];
        let bytes = buffer.get_mut(..signal_context_size(self.arch)).ok_or(Error::Unreadable(address))?;
        memory.read(address, bytes)?;
        SignalContext::new(self.arch, bytes).map(|saved| saved.context()).ok_or(Error::Unreadable(address))
    }
}
