//! How to get from a frame to its caller. Finding a rule is separate from
//! running it, so rules can be cached.

use core::fmt;

use arrayvec::ArrayVec;

use crate::{Abi, Address, Context, Error, Memory, Reg, RegSet, Registers};

/// How to get from a frame to its caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The caller's registers lie at fixed places.
    Layout(Layout),
    /// A published rule that no [`Layout`] can express.
    /// [`Runtime::resume`](crate::Runtime::resume) evaluates it.
    Expression,
    /// The code does not show the caller, which depends on data, as beneath a
    /// signal handler. [`Runtime::resume`](crate::Runtime::resume) finds it.
    Resume,
    /// The runtime has patched this return address.
    /// [`Runtime::resume`](crate::Runtime::resume) gives the same frame at its
    /// original one, and a walk reports only that.
    Patched,
    /// There is no caller.
    Outermost,
}

/// Where a rule came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    /// The runtime's metadata states it.
    Published,
    /// The code leads to a return or a published call site, with no call between
    /// but those that the runtime vouches for.
    RunAhead,
    /// The code leads here from an entry of the function, or from another place at
    /// which its frame is known.
    FromEntry,
    /// A guess: the code leads to a return if the calls on the way come back, or
    /// leads here from what is probably an entry.
    Guessed,
}

/// What an offset counts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// A register of this frame.
    Register(Reg),
    /// The caller's stack pointer: DWARF's canonical frame address.
    CallerSp,
}

/// Where one of the caller's values is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// It cannot be recovered.
    Unknown,
    /// It is base + offset.
    Value(Base, i32),
    /// It is the word at base + offset.
    Memory(Base, i32),
}

/// The places of a caller's stack pointer, return address and registers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The stack pointer just before the call, less `bias`.
    pub caller_sp: Source,
    /// Added to `caller_sp`, for frames that save a value near it.
    pub bias: i32,
    /// The return address.
    pub return_address: Source,
    /// The bytes of arguments that the return removes, where that is known.
    pub(crate) released: u16,
    unchanged: RegSet,
    saved: ArrayVec<(Reg, Source), 12>,
}

impl Layout {
    /// A layout in which every preserved register still has the caller's value.
    pub fn new(abi: &Abi, caller_sp: Source, return_address: Source) -> Self {
        Self {
            caller_sp,
            bias: 0,
            return_address,
            released: 0,
            unchanged: abi.preserved,
            saved: ArrayVec::new(),
        }
    }

    /// Says where the caller's `reg` is. Beyond twelve registers that have
    /// moved, the rest are unknown.
    pub fn set(&mut self, reg: Reg, source: Source) {
        self.unchanged = self.unchanged.without(reg);
        self.saved.retain(|(other, _)| *other != reg);
        if source == Source::Value(Base::Register(reg), 0) {
            self.unchanged = self.unchanged.with(reg);
        } else if source != Source::Unknown && !self.saved.is_full() {
            self.saved.push((reg, source));
        }
    }

    /// Where the caller's `reg` is.
    pub fn get(&self, reg: Reg) -> Source {
        if self.unchanged.contains(reg) {
            return Source::Value(Base::Register(reg), 0);
        }
        let saved = self.saved.iter().find(|(other, _)| *other == reg);
        saved.map_or(Source::Unknown, |(_, source)| *source)
    }

    /// The preserved registers whose place is unknown.
    pub(crate) fn gaps(&self, abi: &Abi) -> RegSet {
        let saved = self.saved.iter().map(|(reg, _)| *reg);
        saved.fold(RegSet(abi.preserved.0 & !self.unchanged.0), RegSet::without)
    }

    /// Takes from `other` the registers whose place this layout lacks.
    pub(crate) fn fill_gaps(&mut self, abi: &Abi, other: &Self) {
        for reg in self.gaps(abi).iter() {
            self.set(reg, other.get(reg));
        }
    }

    /// Computes the caller of the frame that has `registers`.
    ///
    /// A saved register that cannot be read is unknown in the caller. That is
    /// an error only if an older frame needs it.
    ///
    /// # Errors
    /// Fails if the caller's stack pointer or the return address is lost.
    pub fn apply(&self, abi: &Abi, memory: &dyn Memory, registers: &Registers) -> Result<Context, Error> {
        let fetch = |source, caller_sp: Option<Address>| {
            let address = |base, offset: i32| match base {
                Base::Register(reg) => Address(registers.get(reg)?).offset(offset.into()),
                Base::CallerSp => caller_sp.ok_or(Error::NoLocation)?.offset(offset.into()),
            };
            match source {
                Source::Unknown => Err(Error::NoLocation),
                Source::Value(base, offset) => Ok(address(base, offset)?.0),
                Source::Memory(base, offset) => memory.unsigned(address(base, offset)?, abi.word.into()),
            }
        };
        let sp = Address(fetch(self.caller_sp, None)?).offset(self.bias.into())?;
        let pc = abi.return_address(fetch(self.return_address, Some(sp))?);
        let mut caller = *registers;
        caller.retain(self.unchanged);
        for &(reg, source) in &self.saved {
            if let Ok(value) = fetch(source, Some(sp)) {
                caller.set(reg, value);
            }
        }
        // A runtime with a stack pointer of its own may have been called by C.
        caller.set(abi.arch.abi().sp, sp.0);
        caller.set(abi.sp, sp.0);
        Ok(Context { pc, registers: caller })
    }
}

impl Rule {
    /// Shows the rule as in `cfa=rsp+16 ra=[cfa-8] rbp=[cfa-16]`.
    pub fn display<'a>(&'a self, abi: &'a Abi) -> impl fmt::Display + 'a {
        fmt::from_fn(move |f| match self {
            Self::Layout(layout) => write_layout(f, abi, layout),
            Self::Expression => f.write_str("expression"),
            Self::Resume => f.write_str("saved context"),
            Self::Patched => f.write_str("patched"),
            Self::Outermost => f.write_str("outermost"),
        })
    }
}

fn write_layout(f: &mut fmt::Formatter<'_>, abi: &Abi, layout: &Layout) -> fmt::Result {
    let name = |reg| abi.arch.register_name(reg).unwrap_or("?");
    let signed =
        |offset: i32| fmt::from_fn(move |f| if offset == 0 { Ok(()) } else { write!(f, "{offset:+}") });
    let base = |base| match base {
        Base::Register(reg) => name(reg),
        Base::CallerSp => "cfa",
    };
    let place = |source| {
        fmt::from_fn(move |f| match source {
            Source::Unknown => f.write_str("?"),
            Source::Value(from, offset) => write!(f, "{}{}", base(from), signed(offset)),
            Source::Memory(from, offset) => write!(f, "[{}{}]", base(from), signed(offset)),
        })
    };
    write!(f, "cfa={}{} ra={}", place(layout.caller_sp), signed(layout.bias), place(layout.return_address))?;
    RegSet(abi.preserved.0 & !layout.unchanged.0)
        .iter()
        .filter(|reg| *reg == abi.fp || layout.get(*reg) != Source::Unknown)
        .try_for_each(|reg| write!(f, " {}={}", name(reg), place(layout.get(reg))))
}

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Published => "published",
            Self::RunAhead => "run ahead",
            Self::FromEntry => "from entry",
            Self::Guessed => "guessed",
        })
    }
}
