//! How the interpreter calls a native method that has no wrapper
//! (`generate_native_entry` in `templateInterpreterGenerator_*.cpp`).

use framecheck_recording::Arch;

use super::jvm::Jvm;
use super::machine::Slot;
use super::masm::ARM_PC;
use super::memory::Word;
use super::routine::Routine;
use super::vm::{Table, Vm};
use crate::case::{Event, Mode};
use crate::emit::{Label, Masm, Op, Operand, Reg, Test};

/// The words that follow a native method's `Method`.
const NATIVE_FUNCTION: i32 = 0;
const SIGNATURE_HANDLER: i32 = 1;
/// Where x86_64 keeps the result handler, in words above the frame pointer. ARM
/// has a register for it.
const X86_RESULT_HANDLER: i32 = 3;
/// Bytes for the arguments that arm passes in core and in VFP registers.
const ARM_REGISTER_ARGUMENTS: i32 = 4 * 4 + 8 * 8;
/// Words that keep an integer result, and as many for a floating-point one.
const RESULT: i32 = 2;

impl Jvm<'_> {
    fn after_method(&self, index: i32) -> i32 {
        self.memory.structs.size("Method") as i32 + index * self.m.word
    }

    pub fn link_native(&mut self, method: usize) {
        for (index, routine) in
            [(NATIVE_FUNCTION, Routine::Native(method)), (SIGNATURE_HANDLER, Routine::SignatureHandler)]
        {
            let address = self.addresses.methods[method].method + self.after_method(index) as u64;
            self.memory.put_word(address, self.existing(routine));
        }
    }

    /// Unlike the other method entries, this one stays for the whole activation.
    pub fn native_entry(&mut self, synchronized: bool) {
        let (m, result) = (self.m, self.m.free[0]);
        let handler = match m.arch {
            Arch::X86_64 => m.scratch[1],
            Arch::Aarch64 => m.preserved[0],
            Arch::Arm => m.dispatch[0],
        };
        self.build_native_frame();
        self.reserve_native_arguments();
        self.demand(Routine::SignatureHandler);
        self.call_after_method(SIGNATURE_HANDLER);
        self.restore(m.method, Slot::Method);
        match m.link {
            Some(_) => self.mov(handler, result),
            None => self.store(result, m.fp, X86_RESULT_HANDLER * m.word),
        }
        self.with_anchor(m.esp, true, |jvm| jvm.call_after_method(NATIVE_FUNCTION));
        self.keep_result();
        let throwers = self.unwrapped(synchronized, Event::Throws);
        if !throwers.is_empty() {
            let (back, rethrow) = (self.forward_pending(synchronized), self.demand(Routine::RethrowEntry));
            self.tabulate(Table::Handlers, Word::Code(back), Word::Code(rethrow));
            throwers.into_iter().for_each(|method| self.add_bytecode_handler((method, 0), None));
        }
        let returns = !self.unwrapped(synchronized, Event::Returns).is_empty();
        self.or_trap(returns, |jvm| jvm.return_from_native(handler));
    }

    /// The native functions of one entry, without a wrapper, to which `event` happens.
    fn unwrapped(&self, synchronized: bool, event: Event) -> Vec<usize> {
        let happens =
            |index: usize| self.case.profile.has(self.case.functions[index].site, Mode::Compiled, event);
        (0..self.case.functions.len())
            .filter(|it| self.is_native(*it) && !self.is_compiled(*it) && happens(*it))
            .filter(|it| self.case.functions[*it].synchronized == synchronized)
            .collect()
    }

    /// Jumps to the shared stub with the frame in place, if an exception is pending.
    /// Returns the address in this frame that it is thrown to.
    fn forward_pending(&mut self, synchronized: bool) -> Label {
        let (m, none) = (self.m, self.program.new_label());
        // The VM finds the handler by the bytecode pointer.
        self.restore(m.method, Slot::Method);
        self.load_first_bcp(false);
        if m.arch == Arch::Arm {
            let forward = self.demand(Routine::ForwardException);
            self.save(m.bcp, Slot::Bcp);
            self.load(m.scratch[0], m.thread, m.pending_exception());
            self.emit(Op::Compare(m.scratch[0], Operand::Number(0)));
            // The pc reads as the address after the jump.
            if synchronized {
                self.emit(Op::Branch(Test::Equal, none));
                self.mov(m.exception_pc, ARM_PC);
                self.emit(Op::Jump(forward));
            } else {
                self.emit(Op::Select { test: Test::NotEqual, to: m.exception_pc, from: ARM_PC });
                self.emit(Op::Branch(Test::NotEqual, forward));
            }
            self.bind(none);
            return none;
        }
        self.branch_on_pending(Test::Equal, none);
        let back = self.call_vm_to(true, |jvm| jvm.far_call(Routine::Vm(Vm::ThrowPending)));
        self.emit(Op::Trap);
        self.bind(none);
        back
    }

    fn return_from_native(&mut self, handler: Reg) {
        let m = self.m;
        if m.arch != Arch::Arm {
            (0..2).for_each(|_| self.add(m.esp, m.esp, RESULT * m.word));
        }
        if m.link.is_none() {
            self.load(handler, m.fp, X86_RESULT_HANDLER * m.word);
        }
        self.emit_call(Op::CallTo(handler));
        let back = m.link.unwrap_or(m.arguments[0]);
        self.pop_interpreter_frame(back, true);
        self.emit(if m.link.is_some() { Op::Return } else { Op::JumpTo(back) });
    }

    fn count_parameters(&mut self) -> Reg {
        let count = self.m.free[1];
        self.load_field(count, self.m.method, "Method::_constMethod");
        self.load_u2(count, count, "ConstMethod::_size_of_parameters");
        count
    }

    /// Slots for a handle and for the result handler take the place of the locals.
    fn build_native_frame(&mut self) {
        let (m, parameters) = (self.m, self.count_parameters());
        self.find_locals(parameters);
        if m.arch == Arch::Aarch64 {
            self.align_sp(m.esp);
            return self.store_fixed_frame(true);
        }
        (0..if m.arch == Arch::Arm { 1 } else { 2 }).for_each(|_| self.push_zero());
        self.push_fixed_frame(true);
    }

    /// From here on, only the frame pointer leads to the caller.
    fn reserve_native_arguments(&mut self) {
        let (m, count) = (self.m, self.count_parameters());
        match m.arch {
            Arch::X86_64 => {
                self.words_below(m.sp, m.sp, count);
                self.align_sp(m.sp);
            }
            Arch::Aarch64 => {
                self.words_below(m.scratch[0], m.esp, count);
                self.align_sp(m.scratch[0]);
                self.mov(m.esp, m.scratch[0]);
            }
            Arch::Arm => {
                self.align_sp(m.sp);
                self.emit(Op::Index { to: m.sp, base: m.sp, index: count, shift: 3, down: true });
                self.move_sp(-ARM_REGISTER_ARGUMENTS);
            }
        }
    }

    fn call_after_method(&mut self, index: i32) {
        // On arm this overwrites the sender sp, so that only the frame has it.
        let target = if self.m.arch == Arch::Arm { self.m.sender_sp } else { self.m.scratch[1] };
        self.load(target, self.m.method, self.after_method(index));
        self.emit_call(Op::CallTo(target));
    }

    /// The result waits on the expression stack while the thread goes back to Java.
    /// arm keeps it in registers.
    fn keep_result(&mut self) {
        let m = self.m;
        if m.arch == Arch::Arm {
            return;
        }
        if m.esp != m.sp {
            self.add(m.scratch[0], m.esp, -2 * RESULT * m.word);
            self.align_sp(m.scratch[0]);
        }
        (0..2).for_each(|_| self.add(m.esp, m.esp, -RESULT * m.word));
    }

    /// Moves the receiver to where C wants it, and returns the result handler.
    pub fn signature_handler(&mut self) {
        let (m, label) = (self.m, self.demand(Routine::ResultHandler));
        self.mov(m.arguments[1], m.locals);
        self.emit(Op::AddressOf { to: m.free[0], label });
        self.emit(Op::Return);
    }
}
