//! What the functions and stubs of an image share.

use std::collections::HashMap;
use std::ops::Range;

use framecheck_recording::Arch;

use super::Version;
use super::body::Body;
use super::masm::Machine;
use super::stubs::Stub;
use super::suspension::suspending_functions;
use super::vm::RuntimeEntry;
use crate::case::{Action, Dispatch, Event, Mode, Tier, Way};
use crate::eh_frame::Description;
use crate::emit::{Assembled, Label, Masm, Op, Origin, Program};
use crate::{Case, CaseError};

/// Where code goes, in address order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Region {
    /// C and C++.
    Native,
    /// The VM isolate's stubs, which are reached through the thread.
    Vm,
    /// The stubs that functions call directly, which share their table.
    IsolateStubs,
    Functions,
}

/// A call at which Dart records a stack map and a source position.
#[derive(Clone, Copy)]
pub(super) struct CallSite {
    pub returns_to: Label,
    pub scope: Option<usize>,
    pub line: u32,
}

/// A function or a stub.
pub(super) struct Piece {
    pub name: String,
    pub region: Region,
    /// Its bounds and, if it is native, its unwind rows.
    pub frames: Description,
    pub ops: Range<usize>,
    pub safepoints: Vec<CallSite>,
    pub ends_in_call: bool,
    /// A function's own scope.
    pub scope: Option<usize>,
}

/// Code that is generated once something needs it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Routine {
    Stub(Stub),
    Runtime(RuntimeEntry),
}

/// The first words of the thread.
#[derive(Clone, Copy)]
pub(super) enum Field {
    StackLimit,
    TopExitFrame,
    ParkedSp,
    ResumePc,
    CallMissEntry,
    SuspendedPc,
    SuspendedSize,
}

const FIELDS: usize = Field::SuspendedSize as usize + 1;
/// As in the real thread, no field is near enough for x86_64's short displacement.
const FIRST_FIELD: i32 = 0x80;

/// A word of the thread or of the pool that follows it.
#[derive(Clone, Copy)]
pub(super) enum Word {
    Number(u32),
    Address(Label),
}

/// Where calls to a function arrive.
#[derive(Clone, Copy)]
pub(super) struct Entries {
    pub normal: Label,
    /// If a dynamic call reaches it.
    pub monomorphic: Option<Label>,
}

pub(super) struct Unit<'a> {
    pub case: &'a Case,
    pub version: Version,
    pub m: Machine,
    pub program: Program,
    pub entries: Vec<Entries>,
    /// For each function, whether a call of it may come back suspended.
    pub suspending: Vec<bool>,
    /// The most bytes of a frame that is suspended.
    pub largest_suspended: u32,
    /// Where in the pool it is kept.
    pub suspend_state: Option<i32>,
    pub pieces: Vec<Piece>,
    pub return_addresses: Vec<Label>,
    /// The calls that throw into a `try`, each with its handler.
    pub handlers: Vec<(Label, Label)>,
    /// The write barrier's entries that are in use, by register.
    pub wrappers: [Option<Label>; 4],
    routines: Vec<(Routine, Label)>,
    words: Vec<Word>,
    pool: HashMap<Label, i32>,
}

impl<'a> Unit<'a> {
    pub fn new(case: &'a Case, arch: Arch, version: Version, parked_sp: u32) -> Self {
        let mut program = Program::new();
        let mut entries = Vec::from_iter(
            case.functions.iter().map(|_| Entries { normal: program.new_label(), monomorphic: None }),
        );
        for statement in
            case.statements().filter(|it| case.profile.has(it.site, Mode::Compiled, Event::Starts))
        {
            if let Action::Call { callee, way: Way::Via(Dispatch::InlineCache), .. } = statement.action {
                entries[callee].monomorphic.get_or_insert_with(|| program.new_label());
            }
        }
        let mut words = vec![Word::Number(0); FIELDS];
        words[Field::ParkedSp as usize] = Word::Number(parked_sp);
        Self {
            case,
            version,
            m: Machine::of(arch),
            program,
            entries,
            suspending: suspending_functions(case),
            largest_suspended: 0,
            suspend_state: None,
            pieces: Vec::new(),
            return_addresses: Vec::new(),
            handlers: Vec::new(),
            wrappers: [None; 4],
            routines: Vec::new(),
            words,
            pool: HashMap::new(),
        }
    }

    /// Generates each function that runs, and then all that those need.
    pub fn generate(&mut self) -> Result<(), CaseError> {
        self.start_up();
        let case = self.case;
        for (index, function) in case.functions.iter().enumerate() {
            if case.profile.has(function.site, Mode::Compiled, Event::Starts) {
                Body::lower(self, index)?;
            }
        }
        let mut next = 0;
        while let Some(&(routine, label)) = self.routines.get(next) {
            match routine {
                Routine::Stub(stub) => self.generate_stub(stub, label),
                Routine::Runtime(entry) => self.generate_runtime_entry(entry, label),
            }
            next += 1;
        }
        Ok(())
    }

    pub fn is_native(&self, function: usize) -> bool {
        self.case.functions[function].tier == Tier::Native
    }

    /// Starts a piece at `start`. [`Unit::end`] adds it.
    pub fn begin(&mut self, name: &str, region: Region, start: Label) -> Piece {
        let first = self.program.len();
        self.program.origin = Origin::START_UP;
        if region == Region::Native {
            self.emit(Op::Begin { thumb: false });
        }
        self.emit(Op::Label(start));
        let frames = Description { start, end: start, rows: Vec::new() };
        Piece {
            name: name.into(),
            region,
            frames,
            ops: first..first,
            safepoints: Vec::new(),
            ends_in_call: false,
            scope: None,
        }
    }

    pub fn end(&mut self, mut piece: Piece) {
        piece.frames.end = self.program.here();
        piece.ops.end = self.program.len();
        self.pieces.push(piece);
        self.program.origin = Origin::START_UP;
    }

    pub fn stub(&mut self, stub: Stub) -> Label {
        self.routine(Routine::Stub(stub))
    }

    pub fn has_stub(&self, stub: Stub) -> bool {
        self.routines.iter().any(|(known, _)| *known == Routine::Stub(stub))
    }

    pub fn runtime_entry(&mut self, entry: RuntimeEntry) -> Label {
        self.routine(Routine::Runtime(entry))
    }

    fn routine(&mut self, routine: Routine) -> Label {
        let known = self.routines.iter().find(|(known, _)| *known == routine).map(|(_, label)| *label);
        known.unwrap_or_else(|| self.routines.push_mut((routine, self.program.new_label())).1)
    }

    /// The thread follows the counters of the `if` statements.
    pub fn thread_address(&self) -> u32 {
        self.case.bases.data as u32 + (self.case.conditions * self.m.arch.word()) as u32
    }

    pub fn offset(&self, field: Field) -> i32 {
        FIRST_FIELD + field as i32 * self.m.word
    }

    pub fn initialise(&mut self, field: Field, label: Label) {
        self.words[field as usize] = Word::Address(label);
    }

    /// Adds words to the pool, and returns the offset of the first from the thread.
    pub fn allocate(&mut self, words: impl IntoIterator<Item = Word>) -> i32 {
        let offset = FIRST_FIELD + self.words.len() as i32 * self.m.word;
        self.words.extend(words);
        offset
    }

    /// The offset of a word that holds the address of `label`.
    pub fn pooled(&mut self, label: Label) -> i32 {
        let offset = self.pool.get(&label).copied().unwrap_or_else(|| self.allocate([Word::Address(label)]));
        self.pool.insert(label, offset);
        offset
    }

    /// The counters, the thread and the pool.
    pub fn data(&self, code: &Assembled) -> Vec<u8> {
        let mut data =
            vec![0; (self.thread_address() - self.case.bases.data as u32) as usize + FIRST_FIELD as usize];
        let values = self.words.iter().map(|word| match *word {
            Word::Number(number) => number.into(),
            Word::Address(label) => code.address(label),
        });
        data.extend(self.bytes_of(values));
        data
    }

    /// `values` as machine words.
    pub fn bytes_of(&self, values: impl IntoIterator<Item = u64>) -> Vec<u8> {
        values
            .into_iter()
            .flat_map(|value| value.to_le_bytes().into_iter().take(self.m.arch.word()))
            .collect()
    }
}
