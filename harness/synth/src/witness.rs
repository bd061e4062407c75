//! The source map of an image. No unwinder sees it.

use std::collections::HashMap;

use crate::{LogicalFrame, Name};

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
    /// Filler between functions. It never runs.
    Padding,
    /// Constants among the code. They never run.
    Data,
}

impl Role {
    /// Whether it is declared never to run.
    pub fn is_dead(self) -> bool {
        matches!(self, Self::Padding | Self::Data)
    }
}

/// What is known of one instruction.
#[derive(Clone, Copy, Debug)]
pub struct Note {
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub length: u8,
    /// What it is for.
    pub role: Role,
    /// The case's line that it came from, or 0.
    pub line: u32,
    /// After it, this held value is in this register.
    pub puts: Option<(u32, usize)>,
    pub(crate) scope: Option<usize>,
    pub(crate) thumb: bool,
}

/// A function or an `inline` block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scope {
    pub name: Name,
    /// The enclosing scope, and the line there at which this one is inlined.
    pub parent: Option<(usize, u32)>,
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
#[derive(Clone, Debug)]
pub struct Safepoint {
    /// The deopt operands, then the GC pairs, then the GC allocas.
    pub values: Vec<Expected>,
}

/// What each instruction of an image means.
#[derive(Clone, Debug)]
pub struct Witness {
    /// Every instruction and dead piece, in address order.
    pub notes: Vec<Note>,
    pub(crate) scopes: Vec<Scope>,
    /// By address, and by whether that is a return address.
    pub(crate) safepoints: HashMap<(u64, bool), Safepoint>,
}

impl Witness {
    /// The index in [`Witness::notes`] of the instruction that holds `address`.
    pub fn index_of(&self, address: u64) -> Option<usize> {
        let index = self.notes.partition_point(|note| note.address <= address).checked_sub(1)?;
        (address - self.notes[index].address < self.notes[index].length.into()).then_some(index)
    }

    /// The logical frames at `note`, the most deeply inlined first. Start-up
    /// code has none.
    pub fn logical_frames(&self, note: &Note) -> impl Iterator<Item = LogicalFrame> {
        std::iter::successors(note.scope.map(|scope| (scope, note.line)), |(scope, _)| {
            self.scopes[*scope].parent
        })
        .map(|(scope, line)| LogicalFrame { name: self.scopes[scope].name, line })
    }

    /// The safepoint of a frame at `pc`, if the format carries one there.
    pub fn safepoint(&self, pc: u64, is_return_address: bool) -> Option<&Safepoint> {
        self.safepoints.get(&(pc, is_return_address))
    }
}
