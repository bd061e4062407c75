//! Lowers a case to operations: its start-up code, then each function.

use framecheck_recording::Arch;

use super::body::Body;
use super::convention::Convention;
use super::safepoints::Record;
use crate::case::{Action, Statement};
use crate::eh_frame::Description;
use crate::emit::{Label, Op, Origin, Program};
use crate::{Case, CaseError, Role, exidx, native};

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
    /// The end of the `exit` that runs, if one does.
    pub exit: Option<Label>,
    /// The bounds of what a signal handler returns to.
    pub restorer: Option<[Label; 2]>,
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
        let out = Lowered {
            program,
            functions: Vec::new(),
            data: vec![0; case.conditions * arch.word()],
            exit: None,
            restorer: None,
        };
        let mut lowering = Self { case, arch, out, entries, locations: 0 };
        if case.own.as_ref().is_none_or(|library| library.stack.is_some() && !library.is_handler) {
            lowering.start_up();
        }
        for (index, function) in case.functions.iter().enumerate() {
            Body::lower(&mut lowering, index, function)?;
        }
        if case.is_handler() {
            lowering.restorer();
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

    /// A program's ends the chain of frames as a C library's `_start` does. A library's switches stacks.
    fn start_up(&mut self) {
        let (case, arch, start) = (self.case, self.arch, self.out.program.new_label());
        let mut compiled = self.begin(&case.start_name(), start, true, false);
        let (program, Convention { sp, fp, link, spare, .. }) = (&mut self.out.program, Convention::of(arch));
        native::begin_start(program, case, arch, &mut compiled.frames);
        if case.own.is_some() {
            program.emit(Op::Constant { to: spare, value: case.bases.own_stack as u32 });
            program.emit(Op::Add { to: sp, from: spare, amount: 0 });
            compiled.body = Some(exidx::Body {
                base: Some(fp),
                offset: 0,
                saved: [fp].into_iter().chain(link).collect(),
            });
        }
        program.emit(Op::Call(self.entries[case.main]));
        compiled.return_addresses.push(program.here());
        let exits = |it: &Statement| matches!(it.action, Action::Exit) && case.profile.is_reached(it.site);
        if !case.statements().any(exits) {
            native::end_start(program, case, arch, &mut compiled.frames);
        }
        self.end(compiled);
    }

    /// It makes the call `rt_sigreturn`, in the very bytes by which unwinders know it. As in glibc and
    /// the vDSO, a `nop` comes first, for those that look a return address up less one.
    fn restorer(&mut self) {
        let instructions: [&[u8]; 3] = match self.arch {
            Arch::X86_64 => [&[0x90], &[0x48, 0xc7, 0xc0, 15, 0, 0, 0], &[0x0f, 0x05]],
            Arch::Aarch64 => [
                &0xd503_201f_u32.to_le_bytes(),
                &0xd280_1168_u32.to_le_bytes(),
                &0xd400_0001_u32.to_le_bytes(),
            ],
            Arch::Arm => [
                &0xe320_f000_u32.to_le_bytes(),
                &0xe3a0_70ad_u32.to_le_bytes(),
                &0xef00_0000_u32.to_le_bytes(),
            ],
        };
        let ([nop, number, call], program) =
            (instructions.map(|bytes| Op::Encoded(bytes.into())), &mut self.out.program);
        program.origin = Origin::START_UP;
        program.emit(Op::Begin { thumb: false });
        program.emit_from(nop, Origin { role: Role::Padding, ..Origin::START_UP });
        let start = program.here();
        [number, call].into_iter().for_each(|op| program.emit(op));
        self.out.restorer = Some([start, program.here()]);
    }
}
