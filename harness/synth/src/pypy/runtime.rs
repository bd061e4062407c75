//! The library's own functions: start-up, the portal, and the helpers that traces call.

use gimli::Register;
use gimli::write::CallFrameInstruction as Cfi;

use super::masm::Machine;
use super::memory::{CODE_TAG, Field, Global, Local, STACK_LENGTH};
use super::unit::{Cursor, Kind, Unit};
use crate::emit::{Label, Masm, Op, Operand, Reg, Test};
use crate::flow::sleep_for;
use crate::{Change, native};

/// The dynamic symbols by which libpypy can be recognised.
pub(super) const EXPORTS: [&str; 3] = ["rpython_startup_code", "vmprof_enter_signal", "vmprof_exit_signal"];

/// Code that is generated once something needs it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Routine {
    /// One of [`EXPORTS`].
    Export(usize),
    MainStartup,
    ExecuteFrame,
    PortalRunner,
    AssemblerCallHelper,
    /// For this many milliseconds.
    Sleep(u32),
    ActionDispatcher,
    RememberYoungPointer,
    StackTooBig,
    /// For this function.
    CompileLoop(usize),
    FreeLoop(usize),
    /// For this guard.
    CompileBridge(usize),
    /// This many bytes at a time.
    Copy(u32),
    CodemapAdd,
    CodemapDel,
    FailureRecovery,
    StackCheckStub,
    CondCallStub,
    WriteBarrierStub,
}

impl Unit<'_> {
    pub fn start_up(&mut self) {
        let start = self.program.new_label();
        let back = self.begin(self.case.start_name(), Kind::C, start);
        native::begin_start(&mut self.program, self.case, self.m.arch, &mut self.pieces[0].frames);
        for routine in (0..EXPORTS.len()).map(Routine::Export).chain([Routine::MainStartup]) {
            self.call_routine(routine);
        }
        native::end_start(&mut self.program, self.case, self.m.arch, &mut self.pieces[0].frames);
        self.end(back);
    }

    /// A call from C. Returns the label of its return address.
    pub fn call_routine(&mut self, routine: Routine) -> Label {
        let label = self.routine(routine);
        self.call(Op::Call(label), None)
    }

    pub fn generate_routine(&mut self, routine: Routine, entry: Label) {
        let named = |what: &str, function: usize| {
            format!("{what}_{}", self.case.name(self.case.functions[function].name))
        };
        match routine {
            Routine::Export(index) => self.leaf(EXPORTS[index], entry),
            Routine::ActionDispatcher => self.leaf("action_dispatcher", entry),
            Routine::RememberYoungPointer => self.leaf("remember_young_pointer", entry),
            Routine::MainStartup => self.function("pypy_main_startup", entry, 1, |unit| {
                unit.emit(Op::Constant { to: unit.m.kept[0], value: unit.first_jitframe });
                unit.call_through_c(unit.case.main, unit.m.kept[0]);
            }),
            Routine::ExecuteFrame => self.function("execute_frame", entry, 0, Self::execute_frame),
            Routine::PortalRunner => self.function("portal_runner", entry, 1, Self::run_until_done),
            Routine::AssemblerCallHelper => {
                self.function("assembler_call_helper", entry, 1, Self::run_until_done)
            }
            Routine::Sleep(milliseconds) => self.function("time_sleep", entry, 0, |unit| {
                let timespec = unit.data.add(&sleep_for(milliseconds));
                unit.emit(Op::Sleep { timespec });
            }),
            Routine::StackTooBig => self.function("stack_too_big_slowpath", entry, 0, |unit| {
                unit.assign(Global::StackLength, STACK_LENGTH);
            }),
            Routine::CompileLoop(index) => {
                self.function(&named("compile", index), entry, 0, |unit| unit.generate_compile_loop(index));
            }
            Routine::FreeLoop(index) => {
                self.function(&named("free", index), entry, 0, |unit| unit.generate_free_loop(index));
            }
            Routine::CompileBridge(guard) => {
                self.function("compile_bridge", entry, 0, |unit| unit.generate_compile_bridge(guard));
            }
            Routine::Copy(bytes) => {
                self.function("copy_to_raw_memory", entry, 4, |unit| unit.generate_copy(bytes));
            }
            Routine::CodemapAdd => {
                self.function("pypy_jit_codemap_add", entry, 3, Self::generate_codemap_add)
            }
            Routine::CodemapDel => {
                self.function("pypy_jit_codemap_del", entry, 2, Self::generate_codemap_del)
            }
            Routine::FailureRecovery => self.stub("failure_recovery", entry, Self::generate_failure_recovery),
            Routine::StackCheckStub => self.stub("stack_check", entry, Self::generate_stack_check_stub),
            Routine::CondCallStub => self.stub("cond_call", entry, Self::generate_cond_call_stub),
            Routine::WriteBarrierStub => self.stub("write_barrier", entry, Self::generate_write_barrier_stub),
        }
    }

    fn stub(&mut self, name: &str, entry: Label, body: fn(&mut Self)) {
        let back = self.begin(format!("stub {name}"), Kind::Stub, entry);
        body(self);
        self.end(back);
    }

    /// A function whose work makes no difference to any stack.
    fn leaf(&mut self, name: &str, entry: Label) {
        let back = self.begin(name.into(), Kind::C, entry);
        self.emit(Op::Work(0));
        self.emit(Op::Return);
        self.end(back);
    }

    fn function(&mut self, name: &str, entry: Label, saves: usize, body: impl FnOnce(&mut Self)) {
        let back = self.begin_c(name.into(), entry, saves, 0);
        body(self);
        self.end_c(saves, None, back);
    }

    /// The first `saves` kept registers, each with its offset from the frame pointer.
    fn saved(&self, saves: usize) -> Vec<(Reg, i32)> {
        self.m.kept.into_iter().zip(1..).take(saves).map(|(reg, slot)| (reg, -slot * self.m.word)).collect()
    }

    fn describe_saved(&mut self, reg: Reg, offset: Option<i32>) {
        let (register, piece) = (Register(reg.into()), self.piece());
        let row =
            offset.map_or(Cfi::Restore(register), |offset| Cfi::Offset(register, offset - 2 * self.m.word));
        native::describe(&mut self.program, &mut self.pieces[piece].frames, [row]);
    }

    /// Starts a C function with its prologue.
    pub fn begin_c(&mut self, name: String, entry: Label, saves: usize, locals: u32) -> Cursor {
        let (back, saved) = (self.begin(name, Kind::C, entry), self.saved(saves));
        let (piece, size) =
            (self.piece(), (locals + saved.len() as u32 * self.m.word as u32).next_multiple_of(16));
        native::enter(&mut self.program, self.m.arch, &mut self.pieces[piece].frames, size);
        for (reg, offset) in saved {
            self.store(reg, self.m.fp, offset);
            self.describe_saved(reg, Some(offset));
        }
        back
    }

    /// Ends it with its epilogue, whose first instruction makes `change`.
    pub fn end_c(&mut self, saves: usize, mut change: Option<Change>, back: Cursor) {
        let (piece, saved) = (self.piece(), self.saved(saves));
        for &(reg, offset) in &saved {
            self.emit_changing(change.take(), Op::Load { to: reg, base: self.m.fp, offset });
            self.describe_saved(reg, None);
        }
        native::leave(&mut self.program, self.m.arch, &mut self.pieces[piece].frames);
        saved.into_iter().for_each(|(reg, offset)| self.describe_saved(reg, Some(offset)));
        self.end(back);
    }

    /// Runs a code object in a jitframe, with a CODE entry for as long as that takes.
    fn execute_frame(&mut self) {
        let Machine { word, args: [jitframe, code_object, _, id], .. } = self.m;
        self.store(code_object, jitframe, self.m.offset(Field::Descr));
        self.load(id, code_object, word);
        self.link_code(Some(Change::Links));
        self.claim_code();
        self.call_routine(Routine::PortalRunner);
        self.unlink_code(Some(Change::Unlinks));
        self.release_code();
    }

    /// Goes on wherever the descr of a jitframe says, in a trace or in the interpreter, until
    /// the activation has finished.
    fn run_until_done(&mut self) {
        let Machine { args: [argument, thread, target, _], kept: [jitframe, ..], .. } = self.m;
        self.mov(jitframe, argument);
        self.load(target, jitframe, self.m.offset(Field::Descr));
        let again = self.program.here();
        self.load(target, target, 0);
        self.mov(argument, jitframe);
        self.emit(Op::Constant { to: thread, value: self.thread });
        self.call(Op::CallTo(target), None);
        self.load(target, jitframe, self.m.offset(Field::Descr));
        self.branch(target, Test::NotEqual, Operand::Number(self.done), again);
    }

    fn free_entry(&self) -> i32 {
        Local::FreeEntry as i32 * self.m.word
    }

    /// `enter_code`, for the id in the last argument, up to the store that publishes the entry.
    /// It keeps the first argument.
    pub fn link_code(&mut self, change: Option<Change>) {
        let Machine { word, args: [_, thread, entry, value], .. } = self.m;
        self.emit(Op::Constant { to: thread, value: self.thread });
        self.load(entry, thread, self.free_entry());
        self.store(value, entry, word);
        self.load(value, thread, self.m.shadow_stack());
        self.store(value, entry, 0);
        self.emit(Op::Constant { to: value, value: CODE_TAG });
        self.store(value, entry, 2 * word);
        self.emit_changing(change, Op::Store { from: entry, base: thread, offset: self.m.shadow_stack() });
    }

    /// The rest of it.
    pub fn claim_code(&mut self) {
        let [_, thread, entry, _] = self.m.args;
        self.add(entry, entry, 3 * self.m.word);
        self.store(entry, thread, self.free_entry());
    }

    /// `leave_code`, up to the store that withdraws the entry.
    pub fn unlink_code(&mut self, change: Option<Change>) {
        let [_, thread, entry, next] = self.m.args;
        self.emit(Op::Constant { to: thread, value: self.thread });
        self.load(entry, thread, self.m.shadow_stack());
        self.load(next, entry, 0);
        self.emit_changing(change, Op::Store { from: next, base: thread, offset: self.m.shadow_stack() });
    }

    /// The rest of it. The freed entry is left pointing at itself.
    pub fn release_code(&mut self) {
        let [_, thread, entry, _] = self.m.args;
        self.store(entry, entry, 0);
        self.store(entry, thread, self.free_entry());
    }
}
