//! The calls of compiled code, and the stub section that serves them.

use framecheck_recording::Arch;

use super::body::Body;
use super::interpreter::INVOKE_LENGTH;
use super::machine::Version;
use super::masm::ARM_PC;
use super::memory::Word;
use super::metadata::klass;
use super::nmethod::{IS_METHOD_HANDLE_INVOKE, REEXECUTE};
use super::routine::{Part, Routine};
use super::vm::Table;
use crate::case::{Action, Dispatch, Event, Statement, Way};
use crate::emit::{Label, Masm, Op, Operand, Test};
use crate::flow::Flow;

/// `nop dword [rax + rax + disp32]`. JDK 25 keeps a hint for stack walks in it.
const X86_POST_CALL_NOP: [u8; 4] = [0x0f, 0x1f, 0x84, 0x00];
/// `movk xzr, #0`, which serves the same end.
const AARCH64_POST_CALL_NOP: u32 = 0xf280_001f;
/// `sub qword [rsp], 5`.
const X86_BACK_OVER_CALL: [u8; 5] = [0x48, 0x83, 0x2c, 0x24, 5];
/// `adr x30, .`
const AARCH64_LINK_HERE: u32 = 0x1000_001e;
/// arm's pc reads as this much past the instruction.
const ARM_PC_AHEAD: i32 = 8;

const METHOD_HANDLE: Way = Way::Via(Dispatch::MethodHandle);
const RESOLVER: Way = Way::Via(Dispatch::Resolver);

impl Body<'_, '_> {
    /// Gives `pc` a PcDesc.
    pub fn describe(&mut self, statement: &Statement, pc: Label, is_return_address: bool) {
        let flags = match statement.action {
            Action::Call { way: METHOD_HANDLE, .. } => IS_METHOD_HANDLE_INVOKE,
            Action::Call { .. } => 0,
            _ => REEXECUTE,
        };
        self.nmethod.describe(self.jvm, pc, &self.places(statement), flags);
        self.jvm.carried.push((pc, is_return_address, false));
    }

    pub fn call(&mut self, statement: &Statement, callee: usize, way: Way, args: u32) {
        let m = self.jvm.m;
        (0..args.cast_signed()).for_each(|index| self.jvm.store(m.free[0], m.sp, index * m.word));
        if self.is_native() {
            return self.call_from_native(statement, callee);
        }
        let target = self.prepare_call(callee, way);
        // arm keeps the stack pointer in the frame pointer across such a call.
        let keeps_sp = way == METHOD_HANDLE && m.arch == Arch::Arm;
        if keeps_sp {
            self.jvm.mov(m.fp, m.sp);
        }
        let back = self.jvm.emit_call(Op::Call(target));
        self.describe(statement, back, true);
        if way == RESOLVER {
            let method = Word::Number(self.jvm.addresses.methods[callee].method);
            self.jvm.tabulate(Table::Callees, Word::Code(back), method);
        }
        self.jvm.or_trap(self.happens(statement, Event::Ends), |jvm| match (m.has_continuations(), m.arch) {
            (false, _) if keeps_sp => jvm.mov(m.sp, m.fp),
            (false, _) => {}
            (_, Arch::X86_64) => jvm.encoded_with(&X86_POST_CALL_NOP, 0),
            _ => {
                jvm.emit(Op::Nop);
                (0..2).for_each(|_| jvm.encoded(AARCH64_POST_CALL_NOP));
            }
        });
        if self.happens(statement, Event::Throws) {
            self.is_thrown_to = true;
            self.jvm.catch_pads.extend((!self.is_optimised()).then_some(self.handler()));
            self.jvm.tabulate(Table::Handlers, Word::Code(back), Word::Code(self.nmethod.exception_handler));
            self.jvm.tabulate(Table::CatchPads, Word::Code(back), Word::Code(self.handler()));
        }
        let handler = match way {
            METHOD_HANDLE => {
                *self.nmethod.method_handle_handler.get_or_insert_with(|| self.jvm.program.new_label())
            }
            _ => self.nmethod.deopt_handler,
        };
        self.allow_invalidation(statement, back, handler);
    }

    /// An exception from the callee is pending when it returns.
    fn call_from_native(&mut self, statement: &Statement, callee: usize) {
        let m = self.jvm.m;
        self.jvm.call_from_native(callee);
        if self.happens(statement, Event::Throws) {
            if !self.jvm.is_native(callee) {
                self.jvm.catch_in_call_stub();
            }
            self.jvm.load_from_thread(m.free[0], m.pending_exception());
            self.jvm.branch(m.free[0], Test::NotEqual, Operand::Number(0), self.handler());
        }
    }

    /// Sets the registers that the way of calling needs, and returns what to call.
    fn prepare_call(&mut self, callee: usize, way: Way) -> Label {
        let (m, jvm) = (self.jvm.m, &mut *self.jvm);
        let (addresses, entry) =
            (jvm.addresses.methods[callee], jvm.entry_from_compiled(callee, Part::Verified));
        let verified = jvm.demand(entry);
        if !jvm.is_compiled(callee) {
            jvm.demand_from_interpreter(callee);
        }
        let (stub, cached) = match way {
            Way::Direct if jvm.is_compiled(callee) => return verified,
            Way::Direct => {
                let stub = jvm.program.new_label();
                self.static_stubs.push((stub, callee));
                return stub;
            }
            Way::Indirect | Way::Via(Dispatch::Vtable) => (Routine::VtableStub, 0),
            Way::Via(Dispatch::Itable) => (Routine::ItableStub, klass::INTERFACE.into()),
            Way::Continuing => unreachable!("the case is not applicable"),
            RESOLVER => (Routine::ResolveCall, 0),
            METHOD_HANDLE => (Routine::Nmethod(jvm.linker(), None, Part::Verified), 0),
            // JDK 23 did away with the buffer.
            Way::Via(Dispatch::InlineCache) if m.version != Version::Jdk25 => {
                (Routine::InlineCacheStub(callee), 0)
            }
            Way::Via(Dispatch::InlineCache) | Way::Patchable => {
                (jvm.entry_from_compiled(callee, Part::Unverified), addresses.klass)
            }
        };
        jvm.constant(m.receiver, addresses.receiver);
        jvm.constant(m.inline_cache, cached);
        jvm.demand(stub)
    }

    /// Tells the VM how to deoptimise the frame while it waits at `back`.
    fn allow_invalidation(&mut self, statement: &Statement, back: Label, label: Label) {
        let [returns, throws] =
            [Event::Deoptimises, Event::DeoptimisesThrowing].map(|it| self.happens(statement, it));
        let (handler, offset) = (Word::Code(label), self.nmethod.original_pc_offset.into());
        if returns || throws {
            let row = self.jvm.memory.add_words(&[handler, offset]);
            self.jvm.tabulate(Table::Invalidations, Word::Code(back), Word::Number(row));
            self.jvm.tabulate(Table::OriginalPcs, handler, offset);
        }
        if returns {
            self.deopt_handlers.push(label);
            self.add_unroll_block(statement, back, Table::UnrollBlocks, Routine::DeoptEntry(INVOKE_LENGTH));
        }
        if throws {
            let blob = self.jvm.demand(Routine::DeoptimiseThrowing);
            self.jvm.tabulate(Table::Handlers, handler, Word::Code(blob));
            self.add_unroll_block(statement, back, Table::ThrowingUnrollBlocks, Routine::RethrowEntry);
        }
    }

    fn add_unroll_block(&mut self, statement: &Statement, back: Label, table: Table, entry: Routine) {
        let block =
            self.jvm.unroll_block(&self.places(statement), entry, self.nmethod.frame_size, self.counters);
        self.jvm.tabulate(table, Word::Code(back), block);
    }

    /// C1 calls a stub, which returns to the catch block or to the way out.
    pub fn fail_check(&mut self, statement: &Statement) {
        let (m, label, handler) = (self.jvm.m, self.jvm.demand(Routine::ThrowRangeCheck), self.handler());
        let call = match (m.arch, m.link) {
            // Both scratch registers hold arguments.
            (Arch::Aarch64, Some(link)) => {
                self.emit(Op::AddressOf { to: link, label });
                Op::CallTo(link)
            }
            _ => Op::Call(label),
        };
        let back = self.jvm.emit_call(call);
        self.describe(statement, back, true);
        self.emit(Op::Trap);
        self.jvm.catch_pads.push(handler);
        self.jvm.tabulate(Table::CatchPads, Word::Code(back), Word::Code(handler));
    }

    pub fn uncommon_trap(&mut self, statement: &Statement) {
        let back = self.jvm.call(Routine::UncommonTrapBlob);
        self.describe(statement, back, true);
        self.emit(Op::Trap);
        self.add_unroll_block(statement, back, Table::UnrollBlocks, Routine::DeoptEntry(0));
    }

    /// A static call stub runs as the callee, though it lies in the caller.
    pub fn emit_stub_section(&mut self) {
        self.jvm.bind(self.nmethod.stubs);
        for (label, callee) in std::mem::take(&mut self.static_stubs) {
            self.jvm.bind(label);
            self.jvm.constant(self.jvm.m.method, self.jvm.addresses.methods[callee].method);
            let adapter = self.jvm.entry_from_compiled(callee, Part::Verified);
            self.jvm.far_jump(adapter);
        }
        self.jvm.bind(self.nmethod.exception_handler);
        match (self.is_thrown_to, self.is_optimised()) {
            (false, _) => self.emit(Op::Trap),
            (true, true) => self.jvm.jump(Routine::ExceptionBlob),
            (true, false) => {
                self.jvm.call(Routine::HandleException);
                self.emit(Op::Trap);
            }
        }
        for handler in [self.nmethod.deopt_handler].into_iter().chain(self.nmethod.method_handle_handler) {
            self.jvm.bind(handler);
            if self.deopt_handlers.contains(&handler) {
                self.deopt_handler(handler)
            } else {
                self.emit(Op::Trap)
            }
        }
    }

    /// Enters the blob as if the instruction before the handler had called it.
    fn deopt_handler(&mut self, label: Label) {
        let (m, is_optimised, jvm) = (self.jvm.m, self.is_optimised(), &mut *self.jvm);
        match (m.arch, m.link) {
            (Arch::Aarch64, _) => jvm.encoded(AARCH64_LINK_HERE),
            (_, Some(link)) if is_optimised => {
                // C2 keeps the link register, which may be live at a poll.
                jvm.move_sp(-m.word);
                jvm.push(&[link]);
                jvm.add(link, ARM_PC, -ARM_PC_AHEAD - 2 * m.word);
                jvm.store(link, m.sp, m.word);
                jvm.pop(&[link]);
            }
            (_, Some(link)) => {
                jvm.add(link, ARM_PC, -ARM_PC_AHEAD);
                jvm.push(&[link]);
            }
            _ if is_optimised => {
                let next = jvm.program.new_label();
                jvm.emit(Op::Call(next));
                jvm.bind(next);
                jvm.emit(Op::Encoded(X86_BACK_OVER_CALL.into()));
            }
            _ => {
                jvm.emit(Op::AddressOf { to: m.scratch[0], label });
                jvm.push(&[m.scratch[0]]);
            }
        }
        jvm.jump(Routine::Deoptimise);
    }
}
