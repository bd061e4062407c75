//! The native side: start-up, the VM's functions, and the frames of C.

use gimli::write::CallFrameInstruction as Cfi;
use gimli::{Register, X86_64};

use super::Version;
use super::stubs::Stub;
use super::unit::{Field, Piece, Region, Unit, Word};
use crate::emit::{Label, Op, Operand, Reg, Test};
use crate::flow::sleep_for;

/// A function of the VM's, by its name there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RuntimeEntry {
    Throw,
    StackOverflow,
    SwitchableCallMiss,
    StoreBufferBlockProcess,
    /// For this many milliseconds.
    Sleep(u32),
}

impl Unit<'_> {
    fn return_address_column(&self) -> Register {
        self.m.link.map_or(X86_64::RA, |link| Register(link.into()))
    }

    fn native_sp(&self) -> Reg {
        self.m.arch.sp() as Reg
    }

    /// The rows for a frame record that `base` points at.
    pub fn record_rows(&self, base: Reg) -> [Cfi; 3] {
        let word = self.m.word;
        [
            Cfi::Cfa(Register(base.into()), 2 * word),
            Cfi::Offset(Register(self.m.fp.into()), -2 * word),
            Cfi::Offset(self.return_address_column(), -word),
        ]
    }

    fn describe(&mut self, piece: &mut Piece, rows: impl IntoIterator<Item = Cfi>) {
        let here = self.program.here();
        piece.frames.rows.extend(rows.into_iter().map(|row| (here, row)));
    }

    /// The frame record, and the bytes that a push of it adds to a call's.
    fn record(&self) -> (Vec<Reg>, u32) {
        let registers = Vec::from_iter([self.m.fp].into_iter().chain(self.m.link));
        let bytes = registers.len() as u32 * self.m.word as u32;
        (registers, bytes)
    }

    pub fn enter_native(&mut self, piece: &mut Piece, size: u32) {
        let ((registers, bytes), sp) = (self.record(), self.native_sp());
        self.emit(Op::Push { registers, bytes, offset: 0 });
        self.describe(piece, self.record_rows(sp));
        self.mov(self.m.fp, sp);
        self.describe(piece, self.record_rows(self.m.fp));
        self.reserve(sp, size);
    }

    pub fn return_from_native(&mut self, piece: &mut Piece) {
        let ((registers, bytes), sp) = (self.record(), self.native_sp());
        self.mov(sp, self.m.fp);
        self.emit(Op::Pop { registers: registers.clone(), bytes, offset: 0 });
        let left = Cfi::Cfa(Register(sp.into()), 2 * self.m.word - bytes.cast_signed());
        self.describe(piece, registers.iter().map(|reg| Cfi::Restore(Register((*reg).into()))).chain([left]));
        self.emit(Op::Return);
        self.describe(piece, self.record_rows(self.m.fp));
    }

    /// C reaches Dart through the entry stub.
    pub fn call_from_native(&mut self, callee: usize) {
        let (entry, [target, thread, ..]) = (self.entries[callee].normal, self.m.args);
        if self.is_native(callee) {
            self.call(Op::Call(entry));
            return;
        }
        let (offset, stub) = (self.pooled(entry), self.stub(Stub::InvokeDartCode));
        self.emit(Op::Constant { to: thread, value: self.thread_address() });
        self.load(target, thread, offset);
        self.call(Op::Call(stub));
    }

    pub fn start_up(&mut self) {
        let start = self.program.new_label();
        let mut piece = self.begin("_start", Region::Native, start);
        self.describe(&mut piece, [Cfi::Undefined(self.return_address_column())]);
        self.emit(Op::Constant { to: self.m.fp, value: 0 });
        self.call_from_native(self.case.main);
        self.emit(Op::Exit);
        self.end(piece);
    }

    pub fn generate_runtime_entry(&mut self, entry: RuntimeEntry, start: Label) {
        let mut piece = self.begin(&format!("DRT_{entry:?}"), Region::Native, start);
        self.enter_native(&mut piece, 16);
        let [thread, value, ..] = self.m.args;
        match entry {
            RuntimeEntry::Throw => {
                self.throw();
                return self.end(piece);
            }
            RuntimeEntry::StackOverflow => {
                self.emit(Op::Constant { to: value, value: 0 });
                self.store(value, thread, self.offset(Field::StackLimit));
            }
            RuntimeEntry::SwitchableCallMiss | RuntimeEntry::StoreBufferBlockProcess => {
                self.emit(Op::Work(0))
            }
            RuntimeEntry::Sleep(milliseconds) => {
                let offset = self.allocate(sleep_for(milliseconds).map(Word::Number));
                self.emit(Op::Sleep { timespec: self.thread_address() + offset.cast_unsigned() });
            }
        }
        self.return_from_native(&mut piece);
        self.end(piece);
    }

    /// Follows frame pointers from the exit frame to a return address that has a handler, as
    /// `Exceptions::Throw` does, and jumps to that frame.
    fn throw(&mut self) {
        let (word, fp) = (self.m.word, self.m.fp);
        let [pc, callee, row, thread] = self.m.args;
        let rows = self.handlers.iter().flat_map(|(call, handler)| [*call, *handler].map(Word::Address));
        let table = self.allocate(Vec::from_iter(rows.chain([Word::Number(0)])));
        self.store(pc, fp, -word);
        self.load(callee, pc, self.offset(Field::TopExitFrame));
        // The exit frame's caller is the stub that throws, so the search begins above that.
        let older = self.program.here();
        self.load(callee, callee, 0);
        self.load(row, fp, -word);
        self.add(row, row, table);
        let (next, wanted) = (self.program.here(), thread);
        self.load(pc, row, 0);
        self.branch(pc, Test::Equal, Operand::Number(0), older);
        self.add(row, row, 2 * word);
        self.load(wanted, callee, word);
        self.branch(pc, Test::NotEqual, Operand::Register(wanted), next);

        self.load(pc, row, -word);
        self.load(thread, fp, -word);
        self.store(pc, thread, self.offset(Field::ResumePc));
        if self.version == Version::Three {
            self.store(pc, callee, word);
        }
        let (run, jump) = (self.stub(Stub::RunExceptionHandler), self.stub(Stub::JumpToFrame));
        let offset = self.pooled(run);
        self.load(pc, thread, offset);
        self.load(row, callee, 0);
        self.add(callee, callee, 2 * word);
        self.call(Op::Call(jump));
        self.emit(Op::Trap);
    }
}
