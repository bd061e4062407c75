//! How Dart's code is entered and left. The core's analysis does the rest, so no
//! instruction is matched here and no stub is known by name.

use framecheck_core::{Abi, Address, Arch, Base, Bounded, Convention, Layout, Pc, Reg, Source};

use crate::Entry;

/// A function that dynamic calls can reach checks its receiver's class at this offset,
/// after the jump that it takes on a miss. On arm the check is at the start.
const MONOMORPHIC_ENTRY: u64 = 8;

/// The argument in which the VM passes the code that takes up an exception, on x86_64.
/// The other ports put that code's address where a return finds it.
const RDI: Reg = Reg(5);

/// The hardware wants its stack pointer aligned to 16, so Dart has its own.
static AARCH64: Abi = Abi { sp: Reg(15), ..*Arch::Aarch64.abi() };

/// Dart's functions preserve fewer registers than C's, but never rely on one across a
/// call to each other. The stubs that C calls preserve them all.
pub(crate) fn abi(arch: Arch) -> &'static Abi {
    if arch == Arch::Aarch64 { &AARCH64 } else { arch.abi() }
}

/// A complete frame. It vouches for no register but the frame pointer.
pub(crate) fn frame(abi: &Abi) -> Layout {
    let word = i32::from(abi.word);
    let saved = |words: i32| Source::Memory(Base::CallerSp, -words * word);
    let mut layout = Layout::new(abi, Source::Value(Base::Register(abi.fp), 2 * word), saved(1));
    abi.preserved.iter().for_each(|reg| layout.set(reg, Source::Unknown));
    layout.set(abi.fp, saved(2));
    layout
}

pub(crate) fn convention(abi: &Abi, entry: &Entry) -> Convention {
    Convention::Bounded(Bounded {
        called_until: Address(entry.code.start.0.saturating_add(MONOMORPHIC_ENTRY)),
        frame: frame(abi),
        // A callback from C stacks three frame records before its body runs.
        body: entry.first_safepoint.map(Pc::returned),
        throw: (abi.arch == Arch::X86_64).then_some(RDI),
    })
}
