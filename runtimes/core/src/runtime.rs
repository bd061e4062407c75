//! The questions that a runtime's adapter answers. It has no loop of its own.

use core::ops::Range;

use crate::{Abi, Address, Context, Convention, Error, Frame, Memory, Pc, Rule};

/// One function, stub or other piece of code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Code {
    /// Execution never runs off the end of this range; it leaves by a jump.
    pub extent: Range<Address>,
    /// Where a call arrives, with no frame built yet.
    pub entries: [Option<Pc>; 3],
    /// Where the function at this pc probably starts, if the extent holds several
    /// whose bounds are unknown. It is tried last, and gives a guess.
    pub likely_entry: Option<Pc>,
    /// The convention that the code follows.
    pub abi: &'static Abi,
    /// Differs from that of any other code that the runtime puts here.
    pub cookie: u64,
    /// Whether the bytes can change while the cookie stays the same. If so, a
    /// cached rule is checked against the bytes that it came from.
    pub patchable: bool,
}

impl Code {
    pub(crate) fn is_entry(&self, address: Address) -> bool {
        self.entries.iter().flatten().any(|entry| entry.address == address)
    }
}

/// One logical frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    /// The runtime's own identifier of the function.
    pub function: u64,
    /// The runtime's own position in it, such as a bytecode offset.
    pub position: Option<i64>,
}

/// How far a list of scopes can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The metadata describes this very instruction.
    Exact,
    /// The metadata describes an instruction nearby. The function itself is right,
    /// but what is inlined in it and the positions may not be.
    Nearest,
    /// The metadata says nothing here, and no scope was reported.
    Absent,
}

/// What one runtime's metadata says about its code.
///
/// A walk may run in a signal handler, so no method may allocate, lock or
/// panic.
pub trait Runtime {
    /// Describes the code that holds [`Pc::inside`], or returns `None` if it
    /// is not ours.
    ///
    /// # Errors
    /// Fails if the metadata is unreadable or contradicts itself.
    fn code_at(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error>;

    /// The rule that the metadata states for `pc`, which is in our code.
    ///
    /// At a return address it is believed. At an interrupted pc, a layout or
    /// expression is used only if the code itself gives no rule.
    ///
    /// # Errors
    /// As [`Runtime::code_at`].
    fn landmark(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error>;

    /// The conventions of the code at `pc`, or `None` if it follows those of C.
    ///
    /// # Errors
    /// As [`Runtime::code_at`].
    fn convention(&self, _memory: &dyn Memory, _pc: Pc) -> Result<Option<Convention>, Error> {
        Ok(None)
    }

    /// The caller of a frame whose rule is [`Rule::Expression`] or
    /// [`Rule::Resume`], or `None` if the data shows that there is none. For
    /// [`Rule::Patched`], the frame itself.
    ///
    /// # Errors
    /// Fails if the data is unreadable.
    fn resume(&self, _memory: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        Err(Error::Metadata(frame.pc.address))
    }

    /// Reports a frame's logical frames, the most deeply inlined first and the
    /// function itself last.
    ///
    /// # Errors
    /// Fails if the metadata is malformed or names something unreadable.
    fn scopes(
        &self,
        _memory: &dyn Memory,
        _frame: &Frame,
        _visit: &mut dyn FnMut(Scope),
    ) -> Result<Precision, Error> {
        Ok(Precision::Absent)
    }
}

/// Code and the runtime that owns it.
#[derive(Clone)]
pub(crate) struct Owned<'a> {
    pub code: Code,
    pub runtime: &'a dyn Runtime,
    pub index: usize,
}

/// Everything that a rule is derived from.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub runtimes: &'a [&'a dyn Runtime],
    pub memory: &'a dyn Memory,
}

impl<'a> Target<'a> {
    /// Asks each runtime in turn. The first to claim `pc` owns it.
    pub fn owner(&self, pc: Pc) -> Result<Owned<'a>, Error> {
        for (index, &runtime) in self.runtimes.iter().enumerate() {
            if let Some(code) = runtime.code_at(self.memory, pc)? {
                return Ok(Owned { code, runtime, index });
            }
        }
        Err(Error::UnknownCode(pc.address))
    }
}
