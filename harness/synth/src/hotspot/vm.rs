//! The VM's own functions, which are native code with symbols.
//!
//! Where the real ones search nmethods and class files, these look the answer up
//! in a table that was made with the image.

use framecheck_recording::Arch;

use super::jvm::Jvm;
use super::machine::Slot;
use super::masm::ARM_PC;
use super::memory::Word;
use super::routine::Routine;
use crate::emit::{Masm, Op, Operand, Reg, Test};
use crate::flow::sleep_for;

/// The first argument of each stands for the thread, and is not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Vm {
    /// Takes a Method.
    CallHelper,
    Lookup,
    AtSafepoint,
    HandlePoll,
    EntryBarrier,
    ResolveCall,
    Sleep(u32),
    ArrayCopy(u32),
    ArrayFill(u32),
    /// Takes a return address.
    HandlerForReturnAddress,
    HandlerForPc,
    HandlerForBytecode,
    ThrowRangeCheck,
    ThrowPending,
    CounterOverflow,
    MigrationBegin,
    MigrationEnd,
    /// Takes the place of a return address, and the stack pointer that goes with it.
    DeoptimiseFrame,
    DeoptimiseSender,
    UncommonTrap,
    /// Takes the table of UnrollBlocks to use.
    FetchUnrollInfo,
    /// Takes the UnrollBlock.
    UnpackFrames,
}

/// What [`Vm::Lookup`] searches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Table {
    /// By return address: where an exception goes that is thrown to it.
    Handlers,
    /// By return address in an nmethod: its catch block or its way out.
    CatchPads,
    /// By bytecode: where the interpreter goes with an exception, and at which bytecode.
    BytecodeHandlers,
    /// By return address: the Method that an unresolved call means.
    Callees,
    /// By bytecode: the nmethod for OSR.
    OsrNmethods,
    /// By return address: the deopt handler, and the offset of the original pc.
    Invalidations,
    /// By deopt handler: that offset.
    OriginalPcs,
    /// By return address: the UnrollBlock, for going on and for throwing.
    UnrollBlocks,
    ThrowingUnrollBlocks,
}

impl Vm {
    pub fn name(self) -> &'static str {
        match self {
            Self::CallHelper => "JavaCalls::call_helper",
            Self::Lookup => "lookup",
            Self::AtSafepoint => "InterpreterRuntime::at_safepoint",
            Self::HandlePoll => "SafepointSynchronize::handle_polling_page_exception",
            Self::EntryBarrier => "BarrierSetNMethod::nmethod_stub_entry_barrier",
            Self::ResolveCall => "SharedRuntime::resolve_opt_virtual_call_C",
            Self::Sleep(_) => "os::naked_sleep",
            Self::ArrayCopy(_) => "JVM_ArrayCopy",
            Self::ArrayFill(_) => "Unsafe_SetMemory0",
            Self::HandlerForReturnAddress => "SharedRuntime::exception_handler_for_return_address",
            Self::HandlerForPc => "SharedRuntime::compute_compiled_exc_handler",
            Self::HandlerForBytecode => "InterpreterRuntime::exception_handler_for_exception",
            Self::ThrowRangeCheck => "Runtime1::throw_range_check_exception",
            Self::ThrowPending => "InterpreterRuntime::throw_pending_exception",
            Self::CounterOverflow => "InterpreterRuntime::frequency_counter_overflow",
            Self::MigrationBegin => "SharedRuntime::OSR_migration_begin",
            Self::MigrationEnd => "SharedRuntime::OSR_migration_end",
            Self::DeoptimiseFrame => "frame::deoptimize",
            Self::DeoptimiseSender => "Deoptimization::deoptimize_frame",
            Self::UncommonTrap => "Deoptimization::uncommon_trap",
            Self::FetchUnrollInfo => "Deoptimization::fetch_unroll_info",
            Self::UnpackFrames => "Deoptimization::unpack_frames",
        }
    }
}

/// The frame of a C function.
#[derive(Clone, Copy)]
pub(super) struct CFrame {
    /// Whether it saves the preserved registers, and so hides the thread's.
    pub saves: bool,
    /// Bytes beneath them.
    pub locals: i32,
}

impl Jvm<'_> {
    fn saved_in(&self, frame: CFrame) -> Vec<Reg> {
        let preserved = self.m.preserved.into_iter().filter(|_| frame.saves);
        // On arm one instruction saves them all, and GCC keeps no frame pointer.
        preserved.chain(self.frame_record().into_iter().filter(|_| self.m.arch == Arch::Arm)).collect()
    }

    pub fn c_prologue(&mut self, frame: CFrame) {
        if self.m.arch != Arch::Arm {
            self.enter();
        }
        self.push(&self.saved_in(frame));
        self.move_sp(-frame.locals);
        if frame.saves {
            self.add(self.m.thread, self.m.sp, 2 * self.m.word);
        }
    }

    pub fn c_epilogue(&mut self, frame: CFrame) {
        self.move_sp(frame.locals);
        let mut saved = self.saved_in(frame);
        if self.m.arch == Arch::Arm {
            saved.pop();
            saved.push(ARM_PC);
            return self.pop(&saved);
        }
        self.pop(&saved);
        self.pop(&self.frame_record());
        self.emit(Op::Return);
    }

    /// Loads a word of the thread, which C code finds without its register.
    pub fn load_from_thread(&mut self, to: Reg, offset: i32) {
        self.constant(to, self.addresses.thread);
        self.load(to, to, offset);
    }

    /// Sets a word of the thread from C code.
    pub fn assign_in_thread(&mut self, offset: i32, value: i32) {
        let [_, base, number] = self.m.free;
        self.constant(base, self.addresses.thread);
        self.constant(number, 0);
        self.add(number, number, value);
        self.store(number, base, offset);
    }

    /// The address of the pointer to `table`.
    pub fn table(&mut self, table: Table) -> u64 {
        self.tables.entry(table).or_insert_with(|| (self.memory.allocate(self.m.word as u64), Vec::new())).0
    }

    pub fn tabulate(&mut self, table: Table, key: Word, value: Word) {
        self.table(table);
        self.tables.entry(table).or_default().1.push([key, value]);
    }

    /// A key of zero ends each table.
    pub fn write_tables(&mut self) {
        for (pointer, mut rows) in std::mem::take(&mut self.tables).into_values() {
            rows.push([Word::Number(0); 2]);
            let address = self.memory.add_words(rows.as_flattened());
            self.memory.put_word(pointer, Word::Number(address));
        }
    }

    /// Gives the value in `table` for the key in the second argument, or zero.
    pub fn look_up(&mut self, table: Table) {
        let pointer = self.table(table);
        self.constant(self.m.arguments[0], pointer);
        self.call(Routine::Vm(Vm::Lookup));
    }

    fn lookup(&mut self) {
        let (m, [row, key, found, _]) = (self.m, self.m.arguments);
        self.load(row, row, 0);
        let (again, end) = (self.program.here(), self.program.new_label());
        self.load(found, row, 0);
        self.add(row, row, 2 * m.word);
        self.branch(found, Test::Equal, Operand::Number(0), end);
        self.branch(found, Test::NotEqual, Operand::Register(key), again);
        self.bind(end);
        self.load(m.free[0], row, -m.word);
        self.emit(Op::Return);
    }

    pub fn vm_function(&mut self, function: Vm) {
        let saves = matches!(
            function,
            Vm::CallHelper
                | Vm::HandlerForBytecode
                | Vm::DeoptimiseFrame
                | Vm::UncommonTrap
                | Vm::FetchUnrollInfo
                | Vm::UnpackFrames
        );
        let wrapper = (self.memory.structs.size("JavaCallWrapper") as u32).div_ceil(self.m.word as u32);
        let frame =
            CFrame { saves, locals: if function == Vm::CallHelper { self.m.aligned(wrapper) } else { 0 } };
        if function == Vm::Lookup {
            return self.lookup();
        }
        self.c_prologue(frame);
        self.vm_body(function);
        self.c_epilogue(frame);
    }

    fn vm_body(&mut self, function: Vm) {
        let (m, [_, first, second, _]) = (self.m, self.m.arguments);
        match function {
            Vm::Lookup | Vm::AtSafepoint | Vm::EntryBarrier | Vm::MigrationEnd | Vm::ThrowPending => {}
            Vm::CallHelper => self.call_helper(),
            Vm::HandlePoll => self.assign_in_thread(m.polling_word(), Self::DISARMED),
            Vm::Sleep(milliseconds) => {
                let timespec =
                    self.memory.add_words(&sleep_for(milliseconds).map(|it| Word::Number(it.into())));
                self.emit(Op::Sleep { timespec: timespec as u32 });
            }
            Vm::ResolveCall => self.resolve_call(),
            Vm::ArrayCopy(words) => self.copy(words),
            Vm::ArrayFill(words) => self.fill(words),
            Vm::HandlerForReturnAddress => self.look_up(Table::Handlers),
            Vm::HandlerForPc => {
                self.load_from_thread(first, self.field("JavaThread::_exception_pc"));
                self.look_up(Table::CatchPads);
            }
            Vm::HandlerForBytecode => self.handler_for_bytecode(),
            Vm::ThrowRangeCheck => self.assign_in_thread(m.pending_exception(), 1),
            Vm::CounterOverflow => {
                self.load_from_thread(first, self.anchor("_last_Java_fp"));
                self.load(first, first, m.offset(Slot::Bcp));
                self.look_up(Table::OsrNmethods);
            }
            Vm::MigrationBegin => {
                self.constant(second, self.addresses.counters);
                self.copy_counters((m.locals, -m.word, -m.word), (second, 0, m.word));
            }
            Vm::DeoptimiseFrame => self.deoptimise_frame(),
            Vm::DeoptimiseSender => {
                self.load_from_thread(first, self.anchor("_last_Java_fp"));
                self.load(second, first, m.offset(Slot::SenderSp));
                self.add(first, first, m.offset(Slot::ReturnAddress));
                self.call(Routine::Vm(Vm::DeoptimiseFrame));
            }
            Vm::UncommonTrap | Vm::FetchUnrollInfo => self.fetch_unroll_info(function == Vm::UncommonTrap),
            Vm::UnpackFrames => self.unpack_frames(),
        }
    }

    /// Copies the counters of loops. Each side is a base, the offset of the first
    /// and the distance to the next.
    pub fn copy_counters(&mut self, from: (Reg, i32, i32), to: (Reg, i32, i32)) {
        let value = self.m.scratch[1];
        for index in 0..self.class.counters.cast_signed() {
            self.load(value, from.0, from.1 + index * from.2);
            self.store(value, to.0, to.1 + index * to.2);
        }
    }
}
