//! Lowers a case to operations: its start-up code, then each function.

use framecheck_recording::Arch;
use gimli::write::CallFrameInstruction as Cfi;
use gimli::{Register, X86_64};

use super::body::Body;
use super::convention::Convention;
use super::safepoints::Record;
use crate::eh_frame::Description;
use crate::emit::{Label, Op, Program};
use crate::{Case, CaseError, exidx};

/// A function after lowering.
pub(super) struct Compiled {
    pub name: String,
    pub word: u8,
    pub stack_size: Option<u32>,
    pub unwind_table: bool,
    pub thumb: bool,
    pub frames: Description,
    pub body: Option<exidx::Body>,
    pub records: Vec<Record>,
    pub return_addresses: Vec<Label>,
}

pub(super) struct Lowered {
    pub program: Program,
    /// The start-up code first.
    pub functions: Vec<Compiled>,
    pub data: Vec<u8>,
}

/// What the functions of an image share.
pub(super) struct Lowering<'a> {
    pub case: &'a Case,
    pub arch: Arch,
    pub out: Lowered,
    pub entries: Vec<Label>,
    /// Numbers records, held values and `work` instructions.
    pub locations: usize,
}

impl<'a> Lowering<'a> {
    pub fn run(case: &'a Case, arch: Arch) -> Result<Lowered, CaseError> {
        let mut program = Program::new();
        let entries = case
            .functions
            .iter()
            .map(|function| program.new_entry(function.thumb && arch == Arch::Arm))
            .collect();
        // The data starts with a counter for each `if`.
        let out = Lowered { program, functions: Vec::new(), data: vec![0; case.conditions * arch.word()] };
        let mut lowering = Self { case, arch, out, entries, locations: 0 };
        lowering.start_up();
        for (index, function) in case.functions.iter().enumerate() {
            Body::lower(&mut lowering, index, function)?;
        }
        Ok(lowering.out)
    }

    pub fn begin(&mut self, name: &str, start: Label, unwind_table: bool, thumb: bool) -> Compiled {
        self.out.program.emit(Op::Begin { thumb });
        self.out.program.emit(Op::Label(start));
        let frames = Description { start, end: start, rows: Vec::new() };
        Compiled {
            name: name.into(),
            word: self.arch.word() as u8,
            stack_size: None,
            unwind_table,
            thumb,
            frames,
            body: None,
            records: Vec::new(),
            return_addresses: Vec::new(),
        }
    }

    pub fn end(&mut self, mut compiled: Compiled) {
        compiled.frames.end = self.out.program.here();
        self.out.functions.push(compiled);
    }

    /// Ends the chain of frames as a C library's `_start` does.
    fn start_up(&mut self) {
        let start = self.out.program.new_label();
        let mut compiled = self.begin("_start", start, true, false);
        let return_address = self.arch.link().map_or(X86_64::RA, |link| Register(link as u16));
        compiled.frames.rows.push((start, Cfi::Undefined(return_address)));
        let program = &mut self.out.program;
        program.emit(Op::Constant { to: Convention::of(self.arch).fp, value: 0 });
        program.emit(Op::Call(self.entries[self.case.main]));
        compiled.return_addresses.push(program.here());
        program.emit(Op::Exit);
        self.end(compiled);
    }
}
