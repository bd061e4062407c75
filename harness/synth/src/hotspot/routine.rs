//! The pieces of code that an image may have, and where HotSpot keeps each.

use super::bytecode::Opcode;
use super::machine::Version;
use super::vm::Vm;
use crate::case::Site;

/// An entry of compiled code. The first checks the inline cache, and falls into
/// the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Unverified,
    Verified,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Adapter {
    I2c,
    C2i(Part),
}

/// A piece of code. They are laid out in this order, and some fall into the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Routine {
    Start,
    /// The C code of a native function.
    Native(usize),
    Vm(Vm),
    ForwardException,
    CallStub,
    CatchException,
    ReturnEntry,
    /// It advances by this many bytes of bytecode.
    DeoptEntry(u8),
    ResultHandler,
    RethrowEntry,
    ThrowEntry,
    RemoveActivation,
    MethodEntry,
    NativeEntry {
        synchronized: bool,
    },
    Template(Opcode),
    ArrayCopy,
    ArrayFill,
    EntryBarrier,
    SignatureHandler,
    /// The interpreter's entry of the method through which method handles are called.
    Linker,
    /// For methods with this many parameters.
    Adapter(u32, Adapter),
    InlineCacheMiss,
    ResolveCall,
    VtableStub,
    ItableStub,
    /// For calls of this method.
    InlineCacheStub(usize),
    SafepointBlob,
    Deoptimise,
    /// The entry for an exception in registers, and for one in the thread.
    DeoptimiseThrowing,
    DeoptimiseThrown,
    /// The rest of the deoptimisation blob.
    Unpack,
    /// Stands for its entries that the case does not use.
    UnusedDeoptEntry,
    UncommonTrapBlob,
    ExceptionBlob,
    RethrowStub,
    UnwindException,
    HandleException,
    ThrowRangeCheck,
    /// C1's stub for a pending exception, which takes over another stub's frame.
    ForwardInFrame,
    /// A function's code or native wrapper, or its code for OSR at a loop.
    Nmethod(usize, Option<Site>, Part),
}

/// `CodeBlobKind` of JDK 25.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Nmethod = 1,
    Buffer = 2,
    Adapter = 3,
    Vtable = 4,
    MethodHandleAdapter = 5,
    RuntimeStub = 6,
    Deoptimization = 7,
    Safepoint = 8,
    Exception = 9,
    UncommonTrap = 10,
}

impl Kind {
    /// The class whose size the blob's header has.
    pub fn class(self) -> &'static str {
        match self {
            Self::Nmethod => "nmethod",
            Self::Buffer | Self::Adapter | Self::Vtable | Self::MethodHandleAdapter => "BufferBlob",
            Self::RuntimeStub => "RuntimeStub",
            Self::Deoptimization => "DeoptimizationBlob",
            Self::Safepoint => "SafepointBlob",
            Self::Exception => "ExceptionBlob",
            Self::UncommonTrap => "UncommonTrapBlob",
        }
    }
}

impl Routine {
    /// The entries of the deoptimisation blob, in the order of its header.
    pub const DEOPT_ENTRIES: [Self; 4] =
        [Self::Deoptimise, Self::DeoptimiseThrowing, Self::UnusedDeoptEntry, Self::DeoptimiseThrown];

    /// The name and kind of its blob, unless it is native code.
    pub fn blob(self, version: Version) -> Option<(&'static str, Kind)> {
        let renamed = |old, new| version.pick([old, old, new]);
        let stub = |old, new| (renamed(old, new), Kind::RuntimeStub);
        let singleton = |kind: Kind| (kind.class(), kind);
        Some(match self {
            Self::Start | Self::Native(_) | Self::Vm(_) => return None,
            Self::ForwardException | Self::CallStub | Self::CatchException => {
                (renamed("StubRoutines (1)", "StubRoutines (initialstubs)"), Kind::Buffer)
            }
            Self::ReturnEntry
            | Self::DeoptEntry(_)
            | Self::RethrowEntry
            | Self::ThrowEntry
            | Self::RemoveActivation
            | Self::MethodEntry
            | Self::NativeEntry { .. }
            | Self::ResultHandler
            | Self::Template(_) => ("Interpreter", Kind::Buffer),
            Self::ArrayCopy | Self::ArrayFill | Self::EntryBarrier => {
                (renamed("StubRoutines (2)", "StubRoutines (finalstubs)"), Kind::Buffer)
            }
            Self::SignatureHandler => ("native signature handlers", Kind::Buffer),
            Self::Linker => ("MethodHandles adapters", Kind::MethodHandleAdapter),
            Self::Adapter(..) => ("I2C/C2I adapters", Kind::Adapter),
            Self::InlineCacheMiss => stub("ic_miss_stub", "Shared Runtime ic_miss_blob"),
            Self::ResolveCall => {
                stub("resolve_opt_virtual_call", "Shared Runtime resolve_opt_virtual_call_blob")
            }
            Self::VtableStub | Self::ItableStub => ("vtable chunks", Kind::Vtable),
            Self::InlineCacheStub(_) => ("InlineCacheBuffer", Kind::Buffer),
            Self::SafepointBlob => singleton(Kind::Safepoint),
            Self::Deoptimise
            | Self::UnusedDeoptEntry
            | Self::DeoptimiseThrowing
            | Self::DeoptimiseThrown
            | Self::Unpack => singleton(Kind::Deoptimization),
            Self::UncommonTrapBlob => singleton(Kind::UncommonTrap),
            Self::ExceptionBlob => singleton(Kind::Exception),
            Self::RethrowStub => stub("_rethrow_Java", "C2 Runtime rethrow"),
            Self::UnwindException => {
                stub("unwind_exception Runtime1 stub", "C1 Runtime unwind_exception_blob")
            }
            Self::HandleException => stub(
                "handle_exception_from_callee Runtime1 stub",
                "C1 Runtime handle_exception_from_callee_blob",
            ),
            Self::ThrowRangeCheck => {
                stub("throw_range_check_failed Runtime1 stub", "C1 Runtime throw_range_check_failed_blob")
            }
            Self::ForwardInFrame => {
                stub("forward_exception Runtime1 stub", "C1 Runtime forward_exception_blob")
            }
            Self::Nmethod(..) => ("nmethod", Kind::Nmethod),
        })
    }

    pub fn shares_blob(self, other: Self, version: Version) -> bool {
        match (self, other) {
            (Self::Adapter(ours, _), Self::Adapter(theirs, _)) => ours == theirs,
            (Self::Nmethod(ours, our_loop, _), Self::Nmethod(theirs, their_loop, _)) => {
                (ours, our_loop) == (theirs, their_loop)
            }
            _ => self.blob(version) == other.blob(version),
        }
    }

    /// The description of its codelet, if it is part of the interpreter.
    pub fn codelet(self, version: Version) -> Option<&'static str> {
        Some(match self {
            Self::ReturnEntry => "return entry points",
            Self::DeoptEntry(_) => "deoptimization entry points",
            Self::RethrowEntry | Self::ThrowEntry | Self::RemoveActivation => "exception handling",
            Self::MethodEntry => "method entry point (kind = zerolocals)",
            Self::NativeEntry { synchronized } => {
                let name = match synchronized {
                    true => "native method entry point (kind = native_synchronized)",
                    false => "native method entry point (kind = native)",
                };
                if version == Version::Jdk25 { name } else { name.trim_start_matches("native ") }
            }
            Self::ResultHandler => "result handlers for native calls",
            Self::Template(opcode) => opcode.name(),
            _ => return None,
        })
    }

    /// Whether its address serves as a return address, though no call precedes it.
    pub fn is_continuation(self) -> bool {
        matches!(self, Self::ReturnEntry | Self::DeoptEntry(_) | Self::RethrowEntry)
    }
}
