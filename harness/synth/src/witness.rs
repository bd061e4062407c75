//! The source map of an image. No unwinder sees it.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use crate::{Case, LogicalFrame, Name};

/// What a piece of the text is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It builds the frame.
    Prologue,
    /// It removes the frame and leaves.
    Epilogue,
    /// The first instruction of a `work` statement.
    WorkStart,
    /// Any other instruction of the body.
    Body,
    /// The first instruction that an interpreter runs for a bytecode, whose
    /// address is in this register.
    Dispatched(u8),
    /// It calls the runtime, which will replace the caller of this code with an
    /// interpreter frame for each of its logical frames.
    Deoptimises,
    /// The first instruction after the runtime has filled those frames in.
    Unpacked,
    /// It changes the call path.
    Changes(Change),
    /// It stands where a path that the case never takes would begin.
    Trap,
    /// Filler between functions. It never runs.
    Padding,
    /// Constants among the code. They never run.
    Data,
}

/// What an instruction does to the newest activation, in an image that has a call path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It makes a new one, of the function with this [`Position::id`].
    Calls(u32),
    /// It makes one that takes over from the function that is most deeply inlined.
    Continues(u32),
    /// It puts the function on the shadow stack.
    Links,
    /// It takes it off again, for good.
    Unlinks,
    /// The function has done all that it will, by the time that this instruction starts.
    Finishes,
    /// It leaves the function's own code.
    Leaves,
}

impl Role {
    /// Whether it is declared never to run.
    pub fn is_dead(self) -> bool {
        matches!(self, Self::Trap | Self::Padding | Self::Data)
    }
}

/// What is known of one instruction.
#[derive(Clone, Copy, Debug)]
pub struct Note {
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub length: u32,
    /// What it is for.
    pub role: Role,
    /// The case's line that it came from, or 0.
    pub line: u32,
    /// After it, this held value is in this register.
    pub puts: Option<(u32, usize)>,
    /// How many of its logical frames, from the most deeply inlined on, the metadata lacks here.
    pub uncarried: u16,
    /// It is in arm's Thumb instruction set.
    pub thumb: bool,
    pub(crate) scope: Option<usize>,
}

/// A function or an `inline` block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scope {
    pub name: Name,
    /// The number by which the metadata identifies it.
    pub id: u64,
    /// The enclosing scope, and the line there at which this one is inlined.
    pub parent: Option<(usize, u32)>,
}

/// A logical frame, and the number by which the metadata identifies its function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// The function and line.
    pub frame: LogicalFrame,
    /// The number.
    pub id: u64,
}

/// What is known of one bytecode.
#[derive(Clone, Copy, Debug)]
pub struct Bytecode {
    /// Where it came from.
    pub position: Position,
    /// It is the first of a `work` statement.
    pub starts_work: bool,
}

/// What a recorded location must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// This number.
    Constant(u64),
    /// What this activation last put down as this value; see [`Note::puts`].
    Held(u32),
}

/// A place at which the metadata carries inlined frames and values.
#[derive(Clone, Debug, Default)]
pub struct Safepoint {
    /// The frame is an interpreter's, so its bytecode says what it is running.
    pub is_interpreted: bool,
    /// The deopt operands, then the GC pairs, then the GC allocas.
    pub values: Vec<Expected>,
}

/// Where some code runs. Several pieces of code may take turns at one address, so the witness
/// knows each by a home that is only its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The addresses of its notes.
    pub home: Range<u64>,
    /// Where the first of them runs.
    pub address: u64,
    /// It is in place once control reaches this instruction, or else from the start.
    pub from: Option<u64>,
}

impl Placement {
    /// The home of `address`, if that is in this code.
    pub fn home_of(&self, address: u64) -> Option<u64> {
        self.home.start.checked_add(address.checked_sub(self.address)?).filter(|home| *home < self.home.end)
    }

    /// The reverse of [`Placement::home_of`].
    pub fn address_of(&self, home: u64) -> Option<u64> {
        self.home.contains(&home).then(|| self.address + (home - self.home.start))
    }
}

/// One file of an image that has several.
#[derive(Clone, Debug)]
pub struct Part {
    /// Those of its notes.
    pub addresses: Range<u64>,
    /// What it runs. A call of another file does nothing there.
    pub case: Case,
    /// See [`Witness::has_call_path`].
    pub has_call_path: bool,
}

/// What each instruction of an image means. Code with a [`Placement`] goes by its home.
#[derive(Clone, Debug, Default)]
pub struct Witness {
    /// Every instruction and dead piece, in address order.
    pub notes: Vec<Note>,
    /// Of two that are in place from the start, the later covers the earlier.
    pub placements: Vec<Placement>,
    /// Whether logical frames are judged as one call path, and not by machine frame.
    pub has_call_path: bool,
    /// Names for code that neither a symbol nor the metadata names, in address order.
    pub names: Vec<(Range<u64>, String)>,
    /// The program and its libraries, in address order, if it has any.
    pub parts: Vec<Part>,
    /// In a library that handles signals: what its handler returns to, and the system call there.
    pub(crate) restorer: Option<(u64, u64)>,
    pub(crate) scopes: Vec<Scope>,
    /// By address, and by whether that is a return address.
    pub(crate) safepoints: HashMap<(u64, bool), Safepoint>,
    /// By address.
    pub(crate) bytecodes: HashMap<u64, Bytecode>,
    /// Return addresses that follow no call.
    pub(crate) continuations: HashSet<u64>,
    /// By [`Position::id`].
    pub(crate) functions: HashMap<u64, Name>,
}

impl Witness {
    /// Adds that of a file with higher addresses.
    pub(crate) fn add(&mut self, other: Self) {
        let first = self.scopes.len();
        self.notes.extend(
            other.notes.into_iter().map(|it| Note { scope: it.scope.map(|scope| first + scope), ..it }),
        );
        let moved = |it: Scope| Scope { parent: it.parent.map(|(scope, line)| (first + scope, line)), ..it };
        self.scopes.extend(other.scopes.into_iter().map(moved));
        self.placements.extend(other.placements);
        self.has_call_path |= other.has_call_path;
        self.names.extend(other.names);
        self.safepoints.extend(other.safepoints);
        self.bytecodes.extend(other.bytecodes);
        self.continuations.extend(other.continuations);
        self.functions.extend(other.functions);
    }

    /// The index in [`Witness::notes`] of the instruction that holds `address`.
    pub fn index_of(&self, address: u64) -> Option<usize> {
        let index = self.notes.partition_point(|note| note.address <= address).checked_sub(1)?;
        (address - self.notes[index].address < self.notes[index].length.into()).then_some(index)
    }

    /// The instruction that a frame at `pc` is running, if there is one.
    pub fn instruction(&self, pc: u64, is_return_address: bool) -> Option<&Note> {
        let follows_call = is_return_address && !self.continuations.contains(&pc);
        let note = &self.notes[self.index_of(pc.checked_sub(follows_call.into())?)?];
        // An exception may keep a continuation from ever running.
        (!note.role.is_dead() || (is_return_address && !follows_call)).then_some(note)
    }

    /// The logical frames at `note`, the most deeply inlined first. The code of
    /// the runtime itself has none.
    pub fn positions(&self, note: &Note) -> impl Iterator<Item = Position> {
        let innermost = note.scope.map(|scope| (scope, note.line));
        std::iter::successors(innermost, |(scope, _)| self.scopes[*scope].parent).map(|(scope, line)| {
            let Scope { name, id, .. } = self.scopes[scope];
            Position { frame: LogicalFrame { name, line }, id }
        })
    }

    /// The bytecode at `address`.
    pub fn bytecode(&self, address: u64) -> Option<Bytecode> {
        self.bytecodes.get(&address).copied()
    }

    /// The function that the metadata identifies as `id`.
    pub fn function(&self, id: u64) -> Option<Name> {
        self.functions.get(&id).copied()
    }

    /// Every function, with its [`Position::id`].
    pub fn functions(&self) -> impl Iterator<Item = (u64, Name)> {
        self.functions.iter().map(|(id, name)| (*id, *name))
    }

    /// The safepoint of a frame at `pc`, if the format carries one there.
    pub fn safepoint(&self, pc: u64, is_return_address: bool) -> Option<&Safepoint> {
        self.safepoints.get(&(pc, is_return_address))
    }
}
