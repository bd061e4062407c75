//! The native side: start-up and the VM's functions.

use super::Version;
use super::stubs::Stub;
use super::unit::{Field, Region, Unit, Word};
use crate::emit::{Label, Masm, Op, Operand, Test};
use crate::flow::sleep_for;
use crate::native;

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
        let mut piece = self.begin(&self.case.start_name(), Region::Native, start);
        native::begin_start(&mut self.program, self.case, self.m.arch, &mut piece.frames);
        self.call_from_native(self.case.main);
        native::end_start(&mut self.program, self.case, self.m.arch, &mut piece.frames);
        self.end(piece);
    }

    pub fn generate_runtime_entry(&mut self, entry: RuntimeEntry, start: Label) {
        let mut piece = self.begin(&format!("DRT_{entry:?}"), Region::Native, start);
        native::enter(&mut self.program, self.m.arch, &mut piece.frames, 16);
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
        native::leave(&mut self.program, self.m.arch, &mut piece.frames);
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
