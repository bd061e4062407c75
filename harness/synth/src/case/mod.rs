//! The case language: its tree, its parser and its interpreter.

mod code;
mod error;
mod interpret;
mod library;
mod node;
mod parse;
mod profile;
mod syntax;

use std::fmt::Display;

use framecheck_recording::Arch;
use miette::SourceSpan;

pub use self::error::CaseError;
use self::error::Source;
pub use self::interpret::Interpreter;
pub(crate) use self::interpret::Survey;
pub(crate) use self::library::{Interruption, Library, Side};
pub(crate) use self::profile::{Event, Mode, Profile, Site};
use crate::elf::Bases;

/// The name of a function or `inline` block. Equal names are one logical
/// function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(pub(crate) usize);

impl Name {
    /// A number for the function, for a format that leaves the choice to its producer.
    pub(crate) fn id(self) -> u64 {
        1000 + self.0 as u64
    }
}

/// A function or inlined function, and the line that it is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogicalFrame {
    /// The function.
    pub name: Name,
    /// The line of the case.
    pub line: u32,
}

/// A parsed case that is known to end within the limits.
#[derive(Clone, Debug)]
pub struct Case {
    pub(crate) source: Source,
    pub(crate) names: Vec<String>,
    pub(crate) functions: Vec<Function>,
    pub(crate) main: usize,
    pub(crate) libraries: Vec<Library>,
    pub(crate) signals: Vec<Interruption>,
    /// The library that it is, if it is a [part](Case::part) of another case.
    pub(crate) own: Option<Library>,
    /// How often `main` runs.
    runs: u32,
    pub(crate) bases: Bases,
    /// How many `if` statements there are.
    pub(crate) conditions: usize,
    /// How many functions and statements there are.
    sites: usize,
    pub(crate) survey: Survey,
    /// How many the interpreter takes.
    pub(crate) steps: u64,
    pub(crate) profile: Profile,
    unmet: Vec<CaseError>,
}

impl Case {
    /// The most bytes of source that a case may have.
    pub const LARGEST: usize = 16 << 20;

    /// Parses and checks a case. `file` names it in messages.
    ///
    /// # Errors
    /// Points at the first mistake, or at the statement that passes a limit.
    pub fn parse(file: &str, text: &str) -> Result<Self, CaseError> {
        let (mut case, expects) = parse::parse(Source::new(file, text))?;
        library::check(&mut case)?;
        interpret::survey(&mut case, &expects)?;
        if case.has_libraries() {
            case.parts().try_for_each(|part| case.part(part).map(drop))?;
        }
        Ok(case)
    }

    /// The `expect` lines that do not hold when the case is interpreted.
    pub fn unmet_expects(&self) -> &[CaseError] {
        &self.unmet
    }

    /// The lines of the statements that never run. A dialect may leave those out.
    pub fn unreached_lines(&self) -> impl Iterator<Item = u32> {
        let is_called =
            |function: &&Function| function.library.is_none_or(|it| !self.libraries[it].is_handler);
        (self.functions.iter().filter(is_called).flat_map(Function::statements))
            .filter(|it| !self.profile.is_reached(it.site) && !matches!(it.action, Action::Unreachable))
            .map(|statement| statement.line)
    }

    /// The same case, with no function in an unwind table.
    #[must_use]
    pub fn without_unwind_tables(mut self) -> Self {
        self.functions.iter_mut().for_each(|function| function.unwind_table = false);
        self
    }

    /// The same case, with `thumb` and `sign-return` set on each function whose
    /// position in the file `chosen` accepts, and cleared on the rest.
    #[must_use]
    pub fn with_arm_variants(mut self, chosen: impl Fn(usize) -> bool) -> Self {
        for (index, function) in self.functions.iter_mut().enumerate() {
            (function.thumb, function.sign_return) = (chosen(index), chosen(index));
        }
        self
    }

    /// The text of a name.
    pub fn name(&self, name: Name) -> &str {
        &self.names[name.0]
    }

    /// Points at the first statement for which `lacks` gives a reason.
    pub(crate) fn first_lacking(&self, lacks: impl Fn(&Action) -> Option<&'static str>) -> Option<CaseError> {
        self.statements()
            .find_map(|statement| Some(self.source.error(statement.span, lacks(&statement.action)?)))
    }

    /// Says that the case as a whole cannot be made into an image.
    pub(crate) fn unencodable(&self, arch: Arch, why: &dyn Display) -> CaseError {
        self.source.error(self.functions[self.main].span, format!("cannot encode the case for {arch}: {why}"))
    }

    /// Every statement of every function.
    pub(crate) fn statements(&self) -> impl Iterator<Item = &Statement> {
        self.functions.iter().flat_map(Function::statements)
    }
}

/// How a runtime runs a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Interpreted,
    Baseline,
    Optimising,
    /// Compiled ahead of time, outside the runtime.
    Native,
}

/// A machine function.
#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub name: Name,
    pub site: Site,
    pub span: SourceSpan,
    pub line: u32,
    pub tier: Tier,
    /// Bytes of locals.
    pub frame: u32,
    pub frame_pointer: bool,
    /// The alignment that the locals need.
    pub align: u32,
    pub probe: bool,
    /// How many preserved registers it fills with junk.
    pub saves: u32,
    pub shrink_wrap: bool,
    pub unwind_table: bool,
    pub sign_return: bool,
    pub thumb: bool,
    /// Whether a runtime compiles the code that calls it, if it is native.
    pub wrapper: bool,
    /// Whether it is called with a monitor held, if it is native.
    pub synchronized: bool,
    /// The function at whose address its code is put.
    pub reuses: Option<usize>,
    pub library: Option<usize>,
    pub body: Vec<Statement>,
}

impl Function {
    /// Its statements at any depth.
    pub fn statements(&self) -> impl Iterator<Item = &Statement> {
        statements(&self.body)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Statement {
    pub site: Site,
    pub span: SourceSpan,
    pub line: u32,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Work(u32),
    Inline {
        name: Name,
        body: Vec<Statement>,
    },
    Loop {
        count: u32,
        osr: Option<Osr>,
        body: Vec<Statement>,
    },
    If {
        counter: usize,
        condition: Condition,
        /// The first block is to lie out of line.
        is_cold: bool,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    Hold {
        values: Vec<Held>,
        body: Vec<Statement>,
    },
    Call {
        callee: usize,
        way: Way,
        args: u32,
    },
    TailCall {
        callee: usize,
        indirect: bool,
    },
    /// A call of this library, in a [part](Case::part) of a case.
    Enter(usize),
    Return,
    /// Ends the process.
    Exit,
    /// Control never gets here, so no code need follow what comes before.
    Unreachable,
    Alloca(u32),
    /// For this many milliseconds, in a system call.
    Sleep(u32),
    Safepoint,
    /// Both act on this many words, in a stub of the runtime's.
    Copy(u32),
    Fill(u32),
    Try {
        body: Vec<Statement>,
        handler: Vec<Statement>,
    },
    Throw {
        /// A check has failed, and the runtime raises the exception.
        implicit: bool,
    },
    Deoptimise,
    Invalidate,
    Interrupt,
    /// The function returns to its caller, which resumes it at once.
    Suspend,
    /// A guard that always fails, and the separate code that it leads to.
    Bridge {
        /// That code is compiled only once the guard has failed to the interpreter.
        lazy: bool,
        /// The guard lies in this inlined function, though the code goes on from ahead of that.
        guard_in: Option<Name>,
        body: Vec<Statement>,
    },
    /// This function gets machine code.
    Compile(usize),
    /// This function loses it.
    Free(usize),
}

/// When an interpreted loop moves to machine code, and to whose.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Osr {
    pub rounds: u32,
    pub tier: Tier,
}

/// A test of how often an `if` has been reached, this time included.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Condition {
    First(u32),
    After(u32),
    Every(u32),
}

/// How a call finds its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Direct,
    Indirect,
    Patchable,
    Via(Dispatch),
    /// It ends an `inline` of the callee, which goes on as the same logical frame.
    Continuing,
}

/// A stub that picks a call's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dispatch {
    Vtable,
    Itable,
    InlineCache,
    MethodHandle,
    /// The call is not linked yet, so the runtime looks the target up.
    Resolver,
}

/// Where a `hold` keeps a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Held {
    Register,
    Slot,
    Address,
    Pointer,
    Constant(i64),
}

impl Action {
    /// Why a dialect with a runtime beneath its code cannot express it.
    pub fn needs_bare_process(&self) -> Option<&'static str> {
        matches!(self, Self::Exit).then_some("this runtime ends a program by unwinding it")
    }

    /// Why a dialect that compiles whole functions, all beforehand, cannot express it.
    pub fn needs_tracing_jit(&self) -> Option<&'static str> {
        match self {
            Self::Bridge { .. } => Some("only a tracing JIT has bridges"),
            Self::Call { way: Way::Continuing, .. } => Some("only a tracing JIT inlines part of a function"),
            Self::Compile(_) | Self::Free(_) => Some("this dialect's code is in place for the whole run"),
            _ => None,
        }
    }

    /// The blocks directly inside it.
    pub fn blocks(&self) -> [&[Statement]; 2] {
        match self {
            Self::Inline { body, .. }
            | Self::Loop { body, .. }
            | Self::Hold { body, .. }
            | Self::Bridge { body, .. } => [body, &[]],
            Self::If { then, otherwise, .. } => [then, otherwise],
            Self::Try { body, handler } => [body, handler],
            _ => [&[], &[]],
        }
    }

    /// Whether every path through it ends in a return or a throw.
    pub fn leaves(&self) -> bool {
        match self {
            Self::Return | Self::TailCall { .. } | Self::Throw { .. } | Self::Exit | Self::Unreachable => {
                true
            }
            Self::If { .. } | Self::Try { .. } => self.blocks().into_iter().all(leaves),
            Self::Loop { count: 0, .. } => false,
            _ => leaves(self.blocks()[0]),
        }
    }
}

/// The statements of `block` at any depth, in the order of the source.
pub(crate) fn statements(block: &[Statement]) -> impl Iterator<Item = &Statement> {
    let mut open = vec![block.iter()];
    std::iter::from_fn(move || {
        loop {
            let Some(statement) = open.last_mut()?.next() else {
                open.pop();
                continue;
            };
            open.extend(statement.action.blocks().into_iter().rev().map(<[_]>::iter));
            return Some(statement);
        }
    })
}

/// How deeply loops nest in `block`.
pub(crate) fn loop_depth(block: &[Statement]) -> u32 {
    let depth = |it: &Statement| {
        u32::from(matches!(it.action, Action::Loop { .. }))
            + it.action.blocks().map(loop_depth).into_iter().max().unwrap_or(0)
    };
    block.iter().map(depth).max().unwrap_or(0)
}

/// Whether every path through `block` ends in a return or a throw.
pub(crate) fn leaves(block: &[Statement]) -> bool {
    block.last().is_some_and(|last| last.action.leaves())
}
