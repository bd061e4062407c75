//! The case language: its tree, its parser and its interpreter.

mod error;
mod interpret;
mod node;
mod parse;
mod syntax;

use miette::SourceSpan;

pub use self::error::CaseError;
use self::error::Source;
pub use self::interpret::Interpreter;
pub(crate) use self::interpret::Survey;

/// The name of a function or `inline` block. Equal names are one logical
/// function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(pub(crate) usize);

impl Name {
    /// The number by which metadata identifies the function.
    pub fn id(self) -> u64 {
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
    /// How many `if` statements there are.
    pub(crate) conditions: usize,
    pub(crate) survey: Survey,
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
        (case.survey, case.unmet) = interpret::survey(&case, &expects)?;
        Ok(case)
    }

    /// The `expect` lines that do not hold when the case is interpreted.
    pub fn unmet_expects(&self) -> &[CaseError] {
        &self.unmet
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

    /// The name whose [`Name::id`] is `id`.
    pub fn name_of_id(&self, id: u64) -> Option<&str> {
        self.names.get(usize::try_from(id.checked_sub(Name(0).id())?).ok()?).map(String::as_str)
    }
}

/// A machine function.
#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub name: Name,
    pub span: SourceSpan,
    pub line: u32,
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
    pub body: Vec<Statement>,
}

#[derive(Clone, Debug)]
pub(crate) struct Statement {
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
        body: Vec<Statement>,
    },
    If {
        counter: usize,
        condition: Condition,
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
    Return,
    Alloca(u32),
    /// For this many milliseconds, in a system call.
    Sleep(u32),
    Safepoint,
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
    /// The blocks directly inside it.
    pub fn blocks(&self) -> [&[Statement]; 2] {
        match self {
            Self::Inline { body, .. } | Self::Loop { body, .. } | Self::Hold { body, .. } => [body, &[]],
            Self::If { then, otherwise, .. } => [then, otherwise],
            _ => [&[], &[]],
        }
    }

    /// Whether every path through it leaves the machine function.
    pub fn leaves(&self) -> bool {
        match self {
            Self::Return | Self::TailCall { .. } => true,
            Self::If { then, otherwise, .. } => leaves(then) && leaves(otherwise),
            Self::Loop { count: 0, .. } => false,
            _ => leaves(self.blocks()[0]),
        }
    }
}

/// Whether every path through `block` leaves the machine function.
pub(crate) fn leaves(block: &[Statement]) -> bool {
    block.last().is_some_and(|last| last.action.leaves())
}
