//! The ways of an exception from frame to frame.
//!
//! Each frame removes itself, asks the VM for the handler that goes with its
//! return address, and jumps there with that address in a register.

use framecheck_recording::Arch;

use super::bytecode::{Opcode, Place};
use super::jvm::Jvm;
use super::machine::Slot;
use super::masm::ARM_PC;
use super::memory::Word;
use super::routine::Routine;
use super::vm::{Table, Vm};
use crate::emit::{Masm, Op, Reg, Test};

impl Jvm<'_> {
    /// Tells the VM where exceptions go in interpreted methods.
    pub fn add_exception_tables(&mut self) {
        if self.class.usage.rethrows {
            let [entry, handler] = [self.mention(Routine::ReturnEntry), self.demand(Routine::RethrowEntry)];
            self.tabulate(Table::Handlers, Word::Code(entry), Word::Code(handler));
        }
        for &(place, handler) in &self.class.usage.exceptions {
            self.add_bytecode_handler(place, handler);
        }
    }

    /// With no `handler`, an exception at that place leaves the method.
    pub fn add_bytecode_handler(&mut self, (method, bci): Place, handler: Option<u32>) {
        let next = self.demand(handler.map_or(Routine::RemoveActivation, |_| Routine::Template(Opcode::Pop)));
        let row = self.memory.add_words(&[Word::Code(next), self.bcp((method, handler.unwrap_or(bci)))]);
        self.tabulate(Table::BytecodeHandlers, self.bcp((method, bci)), Word::Number(row));
    }

    /// Tells the VM that exceptions come out of Java to C.
    pub fn catch_in_call_stub(&mut self) {
        let handler = self.demand(Routine::CatchException);
        self.tabulate(Table::Handlers, Word::Code(self.call_stub_return), Word::Code(handler));
    }

    pub fn handler_for_bytecode(&mut self) {
        let (m, fp, key) = (self.m, self.m.preserved[0], self.m.arguments[1]);
        self.load_from_thread(fp, self.anchor("_last_Java_fp"));
        self.load(key, fp, m.offset(Slot::Bcp));
        self.look_up(Table::BytecodeHandlers);
        self.load(key, m.free[0], m.word);
        self.store(key, fp, m.offset(Slot::Bcp));
        self.load(m.free[0], m.free[0], 0);
    }

    /// Where a callee's exception arrives in the interpreter.
    pub fn rethrow_entry(&mut self) {
        self.clear_last_sp();
        self.restore_registers();
        self.restore_machine_sp();
        self.demand(Routine::ThrowEntry);
    }

    /// The VM moves the frame to its handler during this call, so the call has no
    /// one position.
    pub fn throw_entry(&mut self) {
        let m = self.m;
        self.restore(m.esp, Slot::InitialSp);
        self.call_vm(|jvm| jvm.far_call(Routine::Vm(Vm::HandlerForBytecode)));
        self.push_value(m.free[2]);
        self.emit(Op::JumpTo(m.free[0]));
    }

    /// The method has no handler.
    pub fn remove_activation_entry(&mut self) {
        let m = self.m;
        self.pop_value(m.exception);
        self.remove_activation(m.link.filter(|_| m.arch == Arch::Aarch64).unwrap_or(m.exception_pc));
        if m.arch == Arch::Aarch64 {
            return self.unwind_exception();
        }
        // arm has both in preserved registers.
        let saved = [m.exception_pc, m.exception];
        let saved = if m.link.is_none() { &saved[..] } else { &[] };
        self.push(saved);
        self.mov(m.arguments[1], m.exception_pc);
        self.find_handler(m.handler);
        self.pop(saved);
        self.emit(Op::JumpTo(m.handler));
    }

    /// Takes a return address as the second argument.
    fn find_handler(&mut self, to: Reg) {
        self.call_leaf(Vm::HandlerForReturnAddress);
        self.mov(to, self.m.free[0]);
    }

    /// C1's way out of a method whose frame is gone.
    pub fn unwind_exception(&mut self) {
        let (m, key) = (self.m, self.m.arguments[1]);
        match (m.arch, m.link) {
            (Arch::Aarch64, Some(link)) => {
                self.push(&[m.exception, link]);
                self.mov(key, link);
                self.find_handler(m.handler);
                self.pop(&[m.exception, link]);
                self.take_return_address(m.exception_pc);
            }
            (_, Some(link)) => {
                self.take_return_address(m.exception_pc);
                self.mov(key, link);
                self.find_handler(m.handler);
            }
            (_, None) => {
                self.load(key, m.sp, 0);
                self.find_handler(m.handler);
                self.take_return_address(m.exception_pc);
            }
        }
        self.emit(Op::JumpTo(m.handler));
    }

    /// Throws the pending exception to the return address. On arm that comes in the
    /// exception's own register.
    pub fn forward_exception(&mut self) {
        let (m, key, kept) = (self.m, self.m.arguments[1], self.m.preserved[0]);
        self.clear(m.thread, m.pending_exception());
        match (m.arch, m.link) {
            (Arch::Aarch64, Some(link)) => {
                self.mov(key, link);
                self.mov(kept, link);
                self.call_leaf(Vm::HandlerForReturnAddress);
                self.mov(link, kept);
                self.mov(m.exception_pc, kept);
                self.mov(kept, m.free[0]);
                self.emit(Op::JumpTo(kept));
            }
            (_, Some(_)) => {
                self.mov(key, m.exception_pc);
                self.find_handler(m.handler);
                self.emit(Op::JumpTo(m.handler));
            }
            (_, None) => self.unwind_exception(),
        }
    }

    /// Makes the exception pending, and lets the call stub return.
    pub fn catch_exception(&mut self) {
        self.store(self.m.thread, self.m.thread, self.m.pending_exception());
        self.emit(Op::Jump(self.call_stub_return));
    }

    /// C2's way out of a method whose frame is gone.
    pub fn rethrow_stub(&mut self) {
        let (m, handler) = (self.m, self.m.handler);
        self.frame_size = 2 * m.word;
        self.build_frame(self.frame_size, true, false);
        self.load(m.arguments[1], m.sp, m.word);
        self.with_anchor(m.sp, false, |jvm| _ = jvm.call_runtime(Vm::HandlerForReturnAddress));
        self.mov(handler, m.free[0]);
        self.remove_frame(self.frame_size);
        self.take_return_address(m.exception_pc);
        self.emit(Op::JumpTo(handler));
    }

    /// C2's exception handler jumps here. The blob makes a frame as if the
    /// throwing call had called it.
    pub fn exception_blob(&mut self) {
        // r8 and x8.
        let (m, handler) = (self.m, if self.m.arch == Arch::Arm { self.m.handler } else { 8 });
        self.frame_size = 2 * m.word;
        // On aarch64 the thrower has left it in the link register.
        if m.arch != Arch::Aarch64 {
            self.give_return_address(m.exception_pc);
        }
        self.push_simple_frame();
        self.store_field(m.exception, m.thread, "JavaThread::_exception_oop");
        self.store_field(m.exception_pc, m.thread, "JavaThread::_exception_pc");
        self.with_anchor(m.sp, m.arch == Arch::Arm, |jvm| {
            if m.arch == Arch::X86_64 {
                jvm.align_sp(m.sp);
            }
            jvm.call_runtime(Vm::HandlerForPc);
        });
        match m.arch {
            Arch::X86_64 => {
                self.load(m.fp, m.sp, 0);
                self.move_sp(m.word);
                self.pop(&[m.exception_pc]);
            }
            Arch::Aarch64 => self.pop(&[m.fp, m.exception_pc]),
            Arch::Arm => self.pop(&self.frame_record()),
        }
        self.mov(handler, m.free[0]);
        self.load_field(m.exception, m.thread, "JavaThread::_exception_oop");
        self.emit(Op::JumpTo(handler));
    }

    /// `SimpleRuntimeFrame`: a frame record that the frame pointer does not point at.
    pub fn push_simple_frame(&mut self) {
        let m = self.m;
        if m.link.is_some() {
            return self.push(&self.frame_record());
        }
        self.move_sp(-m.word);
        self.store(m.fp, m.sp, 0);
    }

    /// C1's exception handler calls this. It replaces its own return address, first
    /// with the throwing call's and then with the catch block's.
    pub fn handle_exception_from_callee(&mut self) {
        let (m, handler) = (self.m, self.m.free[1]);
        self.frame_size = 2 * m.word;
        self.enter();
        self.return_to_handler(m.fp, m.offset(Slot::ReturnAddress));
        if m.link.is_some() {
            self.leave();
            return self.emit(Op::Return);
        }
        self.leave();
        self.pop(&[handler]);
        self.emit(Op::JumpTo(handler));
    }

    /// Asks the VM where the exception is handled, and makes that the return address,
    /// which lies at `offset` from `base`.
    fn return_to_handler(&mut self, base: Reg, offset: i32) {
        let m = self.m;
        self.store_field(m.exception, m.thread, "JavaThread::_exception_oop");
        self.store_field(m.exception_pc, m.thread, "JavaThread::_exception_pc");
        self.store(m.exception_pc, base, offset);
        self.with_anchor(m.sp, true, |jvm| _ = jvm.call_runtime(Vm::HandlerForPc));
        self.store(m.free[0], base, offset);
    }

    /// Like each of C1's stubs, it leaves with its frame in place if its call of the VM
    /// has made an exception pending (`call_RT` in `c1_Runtime1_*.cpp`).
    pub fn throw_range_check(&mut self) {
        let m = self.m;
        self.save_registers(&[]);
        self.with_anchor(m.sp, true, |jvm| _ = jvm.call_runtime(Vm::ThrowRangeCheck));
        self.jump_if_pending(Routine::ForwardInFrame);
        self.emit(Op::Trap);
    }

    /// Jumps to `stub` if an exception is pending.
    pub fn jump_if_pending(&mut self, stub: Routine) {
        if self.m.arch == Arch::Arm {
            let label = self.demand(stub);
            return self.branch_on_pending(Test::NotEqual, label);
        }
        let none = self.program.new_label();
        self.branch_on_pending(Test::Equal, none);
        self.far_jump(stub);
        self.bind(none);
    }

    /// Its blob gives the size of a frame that it never builds.
    pub fn forward_in_frame(&mut self) {
        let m = self.m;
        self.frame_size = self.saved_registers_size();
        let (base, offset) = match m.arch {
            Arch::Arm => (m.sp, self.frame_size - m.word),
            _ => (m.fp, m.offset(Slot::ReturnAddress)),
        };
        self.load(m.exception, m.thread, m.pending_exception());
        self.clear(m.thread, m.pending_exception());
        self.load(m.exception_pc, base, offset);
        self.return_to_handler(base, offset);
        self.restore_saved_registers(&[]);
        if m.arch == Arch::Arm { self.pop(&[m.fp, ARM_PC]) } else { self.leave_and_return() }
    }
}
