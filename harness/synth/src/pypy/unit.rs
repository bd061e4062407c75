//! What the functions and routines of an image share.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::replace;
use std::ops::Range;

use framecheck_recording::Arch;

use super::body::Body;
use super::codemap::Block;
use super::compiler::Write;
use super::layout::Layout;
use super::masm::Machine;
use super::memory::{Arena, Field, STACK_LENGTH, add_threads};
use super::runtime::Routine;
use super::stubs::Callback;
use crate::case::{Action, Mode, Site, Statement, Tier, loop_depth};
use crate::eh_frame::Description;
use crate::elf::{Bases, DATA_ADDRESS, HEAP_ADDRESS};
use crate::emit::{Label, Masm, Op, Origin, Program};
use crate::{Case, CaseError, Name};

/// What a piece of code is.
pub(super) enum Kind {
    /// A function of the library's.
    C,
    /// Generated code that has no codemap.
    Stub,
    /// A loop or a bridge.
    Block(Block),
    /// It is written over the code at this label.
    Patch(Label),
}

/// The parts of a piece, in address order.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Table,
    Main,
    OutOfLine,
}

pub(super) struct Piece {
    pub name: String,
    pub kind: Kind,
    /// Its bounds and, if it is C, its unwind rows.
    pub frames: Description,
    /// The operations of each [`Part`].
    pub parts: [Vec<Range<usize>>; 3],
}

/// Where operations go, and what they are put down to.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    piece: usize,
    part: Part,
    origin: Origin,
}

/// The ways into one function.
#[derive(Clone, Copy)]
pub(super) struct Entries {
    /// Its loop, or its C code if it is native.
    pub compiled: Label,
    pub interpreted: Label,
    /// Two words: whichever of those a call goes to, and its id.
    pub code_object: u32,
}

/// A way out of a trace, to where the interpreter takes up.
pub(super) struct Guard {
    pub site: Site,
    pub descr: u32,
    /// The piece that leads it to its bridge, once it has failed.
    pub patch: Option<usize>,
}

pub(super) struct Unit<'a> {
    pub case: &'a Case,
    pub m: Machine,
    pub program: Program,
    pub pieces: Vec<Piece>,
    pub data: Arena,
    pub heap: Arena,
    /// The address of the [`Global`](super::memory::Global)s.
    pub globals: u32,
    pub thread: u32,
    /// Its first word is the newest frame.
    pub execution_context: u32,
    pub codemap_head: u32,
    /// The descr of a frame that has finished.
    pub done: u32,
    /// A callee's jitframe follows its caller's, from this one on.
    pub first_jitframe: u32,
    pub jitframe_size: i32,
    pub entries: Vec<Entries>,
    /// For each loop at which the interpreter enters a trace, its descr.
    pub loop_entries: BTreeMap<Site, u32>,
    pub guards: Vec<Guard>,
    /// By function.
    pub callbacks: BTreeMap<usize, Callback>,
    pub writes: Vec<Write>,
    pub return_addresses: Vec<Label>,
    pub draft: Option<&'a Layout>,
    changing: BTreeSet<usize>,
    routines: Vec<(Routine, Label)>,
    /// The piece and the part that are being added to, since this operation.
    at: (usize, Part, usize),
}

/// A code object's `_vmprof_unique_id`.
pub(super) fn unique_id(name: Name) -> u32 {
    4 * name.id() as u32
}

fn compiled_or_freed(statement: &Statement) -> Option<usize> {
    let (Action::Compile(function) | Action::Free(function)) = statement.action else { return None };
    Some(function)
}

impl<'a> Unit<'a> {
    pub fn new(case: &'a Case, arch: Arch, draft: Option<&'a Layout>) -> Result<Self, CaseError> {
        let (word, depth) = (arch.word(), case.survey.depth as usize + 2);
        let loops = case.functions.iter().map(|function| loop_depth(&function.body)).max().unwrap_or(0);
        let jitframe_size = (Field::Counters as usize + loops as usize) * word;
        if depth as u64 * (jitframe_size as u64 + 64) > (DATA_ADDRESS - HEAP_ADDRESS) / 2 {
            return Err(case.unencodable(arch, &"its jitframes need too much memory"));
        }
        let (mut data, mut heap) = (Arena::new(arch, case.bases.data), Arena::new(arch, case.bases.heap));
        // Just inside the frame of the first function that the outermost one calls.
        let stack_end = case.bases.first_sp as u32 - 16;
        // No check may fail on a stack that lies higher.
        let checked_end = Bases::default().first_sp as u32 - 16;
        data.reserve(case.conditions * word);
        // A callback's frame has roots too.
        let roots = heap.reserve(4 * depth * word);
        let mut program = Program::new();
        let entries = Vec::from_iter(case.functions.iter().map(|_| Entries {
            compiled: program.new_label(),
            interpreted: program.new_label(),
            code_object: heap.add(&[0, 0]),
        }));
        Ok(Self {
            case,
            m: Machine::of(arch),
            program,
            pieces: Vec::new(),
            globals: data.add(&[roots, checked_end, STACK_LENGTH, 0]),
            thread: add_threads(&mut data, &mut heap, depth, stack_end),
            execution_context: heap.add(&[0]),
            codemap_head: data.add(&[0; 2 + Block::HEIGHT]),
            done: data.add(&[0]),
            first_jitframe: heap.reserve(depth * jitframe_size),
            jitframe_size: jitframe_size as i32,
            data,
            heap,
            entries,
            loop_entries: BTreeMap::new(),
            guards: Vec::new(),
            callbacks: BTreeMap::new(),
            writes: Vec::new(),
            return_addresses: Vec::new(),
            draft,
            changing: case.statements().filter_map(compiled_or_freed).collect(),
            routines: Vec::new(),
            at: (0, Part::Main, 0),
        })
    }

    /// Generates each form of each function that runs, and then all that those need.
    pub fn generate(&mut self) -> Result<(), CaseError> {
        self.start_up();
        for (index, function) in self.case.functions.iter().enumerate() {
            let sites = function.statements().map(|it| it.site).chain([function.site]);
            let mut modes = Vec::from_iter(sites.flat_map(|site| self.case.profile.modes(site)));
            // The interpreter comes last, since it takes up at the guards of the others.
            modes.sort_by_key(|mode| std::cmp::Reverse(*mode));
            modes.dedup();
            modes.into_iter().try_for_each(|mode: Mode| Body::lower(self, index, mode))?;
            let Entries { compiled, interpreted, code_object } = self.entries[index];
            let entry = self.address(if self.starts_compiled(index) { compiled } else { interpreted });
            self.heap.set(code_object, &[entry, unique_id(function.name)]);
        }
        self.generate_callbacks();
        self.write_codemap();
        let mut next = 0;
        while let Some(&(routine, label)) = self.routines.get(next) {
            self.generate_routine(routine, label);
            next += 1;
        }
        Ok(())
    }

    pub fn starts_compiled(&self, function: usize) -> bool {
        self.case.functions[function].tier != Tier::Interpreted
    }

    /// Whether the case compiles or frees `function`.
    pub fn comes_and_goes(&self, function: usize) -> bool {
        self.changing.contains(&function)
    }

    /// The entry of code that is generated once something needs it.
    pub fn routine(&mut self, routine: Routine) -> Label {
        let known = self.routines.iter().find(|(known, _)| *known == routine).map(|(_, label)| *label);
        known.unwrap_or_else(|| self.routines.push_mut((routine, self.program.new_label())).1)
    }

    /// Where `label` runs. Until that is known, any address that takes as long to load will do.
    pub fn address(&self, label: Label) -> u32 {
        self.draft.map_or(self.case.bases.code, |draft| draft.address(label)) as u32
    }

    /// The index of the piece that is being added to.
    pub fn piece(&self) -> usize {
        self.at.0
    }

    /// Goes on at `to`, and returns where it was.
    pub fn switch(&mut self, to: Cursor) -> Cursor {
        let (piece, part, first) = replace(&mut self.at, (to.piece, to.part, self.program.len()));
        self.pieces[piece].parts[part as usize].push(first..self.program.len());
        Cursor { piece, part, origin: replace(&mut self.program.origin, to.origin) }
    }

    /// Goes on in another part of the piece.
    pub fn switch_part(&mut self, part: Part) -> Cursor {
        self.switch(Cursor { piece: self.piece(), part, origin: self.program.origin })
    }

    /// Does so for the length of `emit`.
    pub fn in_part<T>(&mut self, part: Part, emit: impl FnOnce(&mut Self) -> T) -> T {
        let back = self.switch_part(part);
        let result = emit(self);
        self.switch(back);
        result
    }

    /// Starts a piece that is entered at `entry`. It may interrupt another.
    pub fn begin(&mut self, name: String, kind: Kind, entry: Label) -> Cursor {
        let [start, end] = [(); 2].map(|()| self.program.new_label());
        let frames = Description { start, end, rows: Vec::new() };
        self.pieces.push(Piece { name, kind, frames, parts: Default::default() });
        let back = self.switch(Cursor {
            piece: self.pieces.len() - 1,
            part: Part::Main,
            origin: self.program.origin,
        });
        self.in_part(Part::Table, |unit| {
            unit.program.emit_from(Op::Begin { thumb: false }, Origin::START_UP);
            unit.emit(Op::Label(start));
        });
        self.emit(Op::Label(entry));
        back
    }

    /// Ends the piece, and goes back to where it was begun.
    pub fn end(&mut self, back: Cursor) {
        let end = self.pieces[self.piece()].frames.end;
        self.in_part(Part::OutOfLine, |unit| unit.emit(Op::Label(end)));
        self.switch(back);
    }
}
