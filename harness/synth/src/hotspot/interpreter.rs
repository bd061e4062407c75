//! The template interpreter's entries, and what its templates share
//! (`templateInterpreterGenerator_*.cpp`, `interp_masm_*.cpp`).

use framecheck_recording::Arch;

use super::jvm::Jvm;
use super::machine::{Machine, Slot, Version};
use super::masm::ZERO;
use super::routine::Routine;
use crate::Role;
use crate::emit::{Label, Masm, Op, Origin, Reg, Test, Width};

/// The length of an invoke.
pub(super) const INVOKE_LENGTH: u8 = 3;
/// Words that aarch64 leaves beneath the expression stack.
pub(super) const STACK_SLACK: u32 = 4;
const PUSH_ZERO: [u8; 2] = [0x6a, 0];
/// `ldm fp, {fp, lr}`.
const ARM_LOAD_FRAME_RECORD: u32 = 0xe89b_4800;

impl Jvm<'_> {
    /// Pushes on the expression stack.
    pub fn push_value(&mut self, from: Reg) {
        let m = self.m;
        if m.esp == m.sp {
            return self.push(&[from]);
        }
        self.add(m.esp, m.esp, -m.word);
        self.store(from, m.esp, 0);
    }

    pub fn pop_value(&mut self, to: Reg) {
        let m = self.m;
        if m.esp == m.sp {
            return self.pop(&[to]);
        }
        self.load(to, m.esp, 0);
        self.add(m.esp, m.esp, m.word);
    }

    pub fn push_zero(&mut self) {
        if self.m.arch == Arch::X86_64 {
            return self.emit(Op::Encoded(PUSH_ZERO.into()));
        }
        let zero = self.zero();
        self.push(&[zero]);
    }

    /// Reads a part of the current bytecode.
    pub fn load_operand(&mut self, to: Reg, offset: u8, width: Width) {
        self.emit(Op::LoadPart { to, base: self.m.bcp, offset, width });
    }

    /// The address of the cache entry that the current bytecode names.
    pub fn load_cache_entry(&mut self, to: Reg) {
        let index = self.m.scratch[0];
        self.load_operand(index, 1, Width::Half);
        self.restore(to, Slot::Cache);
        self.words_above(to, to, index);
    }

    /// Goes on with the bytecode that is `step` bytes further.
    pub fn dispatch(&mut self, step: u8) {
        let (m, [table, bytecode]) = (self.m, self.m.dispatch);
        self.load_operand(bytecode, step, Width::Byte);
        self.add(m.bcp, m.bcp, step.into());
        self.is_at_bytecode = false;
        // ARM keeps the table in a register.
        if m.link.is_none() {
            self.constant(table, self.addresses.dispatch_table);
        }
        self.emit(Op::JumpByTable(table, bytecode));
    }

    fn load_dispatch_table(&mut self) {
        if self.m.link.is_some() {
            self.constant(self.m.dispatch[0], self.addresses.dispatch_table);
        }
    }

    /// Reloads the registers that compiled code does not preserve.
    pub fn restore_registers(&mut self) {
        let m = self.m;
        self.restore(m.bcp, Slot::Bcp);
        self.restore(m.locals, Slot::Locals);
        if m.link.is_some() {
            self.restore(m.method, Slot::Method);
        }
        self.load_dispatch_table();
    }

    /// On aarch64, puts the stack pointer beneath the whole expression stack.
    pub fn restore_machine_sp(&mut self) {
        match (self.m.arch, self.m.version) {
            (Arch::Aarch64, Version::Jdk25) => self.restore(self.m.sp, Slot::ExtendedSp),
            (Arch::Aarch64, _) => {
                self.restore(self.m.scratch[1], Slot::InitialSp);
                self.reserve_expression_stack(self.m.scratch[1]);
            }
            _ => {}
        }
    }

    fn reserve_expression_stack(&mut self, bottom: Reg) {
        let words = self.m.scratch[0];
        self.load_field(words, self.m.method, "Method::_constMethod");
        self.load_u2(words, words, "ConstMethod::_max_stack");
        self.add(words, words, STACK_SLACK.cast_signed());
        self.words_below(words, bottom, words);
        self.align_sp(words);
    }

    pub fn clear_last_sp(&mut self) {
        self.clear(self.m.fp, self.m.offset(Slot::LastSp));
    }

    /// `generate_normal_entry`. Until the frame is built, only the method and
    /// sender sp registers describe it.
    pub fn method_entry(&mut self) {
        let (m, [_, parameters, extra]) = (self.m, self.m.free);
        self.load_field(extra, m.method, "Method::_constMethod");
        self.load_u2(parameters, extra, "ConstMethod::_size_of_parameters");
        self.load_u2(extra, extra, "ConstMethod::_max_locals");
        self.subtract(extra, parameters);
        self.find_locals(parameters);
        if m.arch == Arch::Aarch64 {
            let next = m.scratch[0];
            self.mov(next, m.esp);
            self.count_down(extra, |jvm| {
                jvm.add(next, next, -m.word);
                jvm.store(ZERO, next, 0);
            });
            // This may rise above the caller's, into its unused expression stack.
            self.align_sp(next);
            self.store_fixed_frame(false);
        } else {
            self.count_down(extra, Self::push_zero);
            self.push_fixed_frame(false);
        }
        self.load_dispatch_table();
        self.dispatch(0);
    }

    /// The parameters become the first locals. x86_64 takes its return address out of
    /// the way of the rest, and keeps it in the first free register.
    pub fn find_locals(&mut self, parameters: Reg) {
        let m = self.m;
        if m.link.is_none() {
            self.pop(&[m.free[0]]);
        }
        self.words_above(m.locals, m.esp, parameters);
        self.add(m.locals, m.locals, -m.word);
    }

    pub fn load_first_bcp(&mut self, is_native: bool) {
        if is_native {
            return self.constant(self.m.bcp, 0);
        }
        self.load_field(self.m.bcp, self.m.method, "Method::_constMethod");
        self.add(self.m.bcp, self.m.bcp, self.memory.structs.size("ConstMethod") as i32);
    }

    fn load_cache(&mut self, to: Reg) {
        self.load_field(to, self.m.method, "Method::_constMethod");
        self.load_field(to, to, "ConstMethod::_constants");
        self.load_field(to, to, "ConstantPool::_cache");
    }

    pub fn push_fixed_frame(&mut self, is_native: bool) {
        let (m, cache) = (self.m, self.m.free[2]);
        self.push(&[m.link.unwrap_or(m.free[0])]);
        self.push(&[m.fp]);
        self.mov(m.fp, m.sp);
        self.push(&[m.sender_sp]);
        self.push_zero();
        self.load_first_bcp(is_native);
        self.push(&[m.method]);
        // The mirror and the method data pointer.
        (m.index(Slot::Cache) + 1..m.index(Slot::Method)).for_each(|_| self.push_zero());
        self.load_cache(cache);
        self.push(&[cache]);
        let locals = self.relativise(m.locals, Slot::Locals);
        self.push(&[locals]);
        self.push(&[m.bcp]);
        self.push_zero();
        self.save(m.sp, Slot::InitialSp);
    }

    /// aarch64 allocates the frame at once, and links it late. A native method's has
    /// two more words above it, and no expression stack.
    pub fn store_fixed_frame(&mut self, is_native: bool) {
        let (m, cache) = (self.m, self.m.free[2]);
        let below_fp = -m.offset(Slot::InitialSp);
        let above_fp = if is_native { 4 } else { 2 } * m.word;
        let (size, place) = (below_fp + above_fp, |slot| below_fp + m.offset(slot));
        let link_frame = |jvm: &mut Self| {
            jvm.emit(Op::Push { registers: jvm.frame_record(), bytes: 0, offset: below_fp as u32 });
            jvm.add(m.fp, m.sp, below_fp);
        };
        self.add(m.esp, m.sp, -size);
        self.load_first_bcp(is_native);
        let is_relative = m.is_relative(Slot::InitialSp);
        if is_relative {
            self.constant(cache, 0);
            self.add(cache, cache, m.index(Slot::InitialSp));
        }
        let bottom = if is_relative { cache } else { m.esp };
        self.emit(Op::Push { registers: vec![bottom, m.bcp], bytes: size as u32, offset: 0 });
        self.store_pair([ZERO, m.method], place(Slot::Method) - m.word);
        if is_relative {
            link_frame(self);
        }
        self.load_cache(cache);
        let locals = self.relativise(m.locals, Slot::Locals);
        self.store_pair([locals, cache], place(Slot::Locals));
        if !is_relative {
            link_frame(self);
        }
        self.store_pair([ZERO, m.sender_sp], place(Slot::LastSp));
        if !is_native {
            self.reserve_expression_stack(m.sp);
        } else if is_relative {
            // Room for an exception.
            self.move_sp(-2 * m.word);
        }
        if is_relative {
            self.save(m.sp, Slot::ExtendedSp);
        }
    }

    /// Where a callee returns to. Compiled code has left the stack pointer
    /// wherever the adapter put it.
    pub fn return_entry(&mut self) {
        let (m, parameters) = (self.m, self.m.free[1]);
        self.restore(m.esp, Slot::LastSp);
        self.clear_last_sp();
        self.restore_registers();
        self.load_cache_entry(parameters);
        self.load(parameters, parameters, m.word);
        self.words_above(m.esp, m.esp, parameters);
        self.restore_machine_sp();
        self.dispatch(INVOKE_LENGTH);
    }

    /// Where the newest frame goes on after a deoptimisation.
    pub fn deopt_entry(&mut self, step: u8) {
        self.restore_registers();
        self.restore_machine_sp();
        if self.m.esp != self.m.sp {
            self.restore(self.m.esp, Slot::LastSp);
        }
        self.clear_last_sp();
        self.dispatch(step);
    }

    /// Pops the frame, and leaves the return address in `to`.
    pub fn pop_interpreter_frame(&mut self, to: Reg, is_native: bool) {
        let m = self.m;
        match m.arch {
            Arch::X86_64 => {
                self.restore(m.method, Slot::SenderSp);
                self.leave();
                self.pop(&[to]);
                self.mov(m.sp, m.method);
            }
            Arch::Aarch64 => {
                self.restore(m.esp, Slot::SenderSp);
                self.leave();
                if is_native { self.mov(m.sp, m.esp) } else { self.align_sp(m.esp) }
            }
            Arch::Arm => {
                self.mov(m.scratch[0], m.fp);
                self.encoded(ARM_LOAD_FRAME_RECORD);
                self.load(m.sp, m.scratch[0], m.offset(Slot::SenderSp));
            }
        }
        if let Some(link) = m.link {
            self.mov(to, link);
        }
    }

    /// The same, for a method that has bytecodes.
    pub fn remove_activation(&mut self, to: Reg) {
        let m = self.m;
        self.is_at_bytecode = false;
        self.pop_interpreter_frame(to, false);
        if m.has_continuations() {
            let done = self.program.new_label();
            self.compare_with_thread(m.sp, Machine::CONT_FASTPATH);
            self.emit(Op::Branch(Test::AtMost, done));
            self.clear(m.thread, Machine::CONT_FASTPATH);
            self.bind(done);
        }
    }

    /// Pops the frame for OSR, and leaves the stack as a call of compiled code would.
    pub fn remove_activation_for_osr(&mut self) {
        let (m, [_, return_address, sender_sp]) = (self.m, self.m.free);
        self.restore(sender_sp, Slot::SenderSp);
        match m.arch {
            Arch::X86_64 => {
                self.leave();
                self.pop(&[return_address]);
                self.mov(m.sp, sender_sp);
                self.align_sp(m.sp);
                self.push(&[return_address]);
            }
            Arch::Aarch64 => {
                self.leave();
                self.align_sp(sender_sp);
            }
            Arch::Arm => {
                self.encoded(ARM_LOAD_FRAME_RECORD);
                self.align_sp(sender_sp);
            }
        }
    }

    /// The interpreter's `call_VM`, of what `target` gives. Returns the label of
    /// the return address in the interpreter frame.
    pub fn call_vm(&mut self, target: impl FnOnce(&mut Self) -> Op) -> Label {
        self.call_vm_to(false, target)
    }

    /// The same, for a function that may be one that always `throws`. The way back is then
    /// dead, but stays as it does in HotSpot: only its return shows x86_64's subroutine
    /// to be one.
    pub fn call_vm_to(&mut self, throws: bool, target: impl FnOnce(&mut Self) -> Op) -> Label {
        let origin = self.program.origin;
        let way_back = if throws { Origin { role: Role::Trap, ..origin } } else { origin };
        let (m, mut back) = (self.m, None);
        let was_at_bytecode = std::mem::take(&mut self.is_at_bytecode);
        let call = |jvm: &mut Self| {
            let op = target(jvm);
            back = Some(jvm.emit_call(op));
        };
        // x86_64 calls a few instructions ahead, so that a return address in the
        // interpreter lies just beneath the last Java sp.
        let [helper, end] = [(); 2].map(|()| self.program.new_label());
        let outer = m.link.is_none().then(|| self.emit_call(Op::Call(helper)));
        if outer.is_some() {
            self.program.emit_from(Op::Jump(end), way_back);
            self.bind(helper);
            self.add(m.free[0], m.sp, m.word);
        }
        self.save(m.bcp, Slot::Bcp);
        self.with_anchor(if outer.is_some() { m.free[0] } else { m.esp }, true, |jvm| {
            if m.arch == Arch::Arm {
                jvm.align_sp(m.sp);
                call(jvm);
                jvm.load(m.sp, m.thread, jvm.anchor("_last_Java_sp"));
            } else {
                jvm.around_leaf_call(call);
            }
        });
        if throws {
            self.jump_if_pending(Routine::ForwardException);
        }
        self.program.origin = way_back;
        self.restore(m.bcp, Slot::Bcp);
        self.restore(m.locals, Slot::Locals);
        if outer.is_some() {
            self.emit(Op::Return);
            self.bind(end);
        }
        (self.is_at_bytecode, self.program.origin) = (was_at_bytecode, origin);
        outer.or(back).expect("the call was emitted")
    }
}
