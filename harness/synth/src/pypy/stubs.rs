//! The generated code that belongs to no function: what all traces share, and the temporary
//! callbacks.

use framecheck_recording::Arch;

use super::codemap::Owner;
use super::frames::{AARCH64_IP1, AARCH64_LR, ARM_LR, ARM_PC};
use super::masm::Machine;
use super::memory::{Field, Global};
use super::runtime::Routine;
use super::unit::{Kind, Unit};
use crate::emit::{Label, Masm, Op, Operand, Reg, Test};

/// A loop with id 0 that only calls the interpreter. `call_assembler` goes there while a
/// function has no code, and its entry is overwritten with a jump once it has.
#[derive(Clone, Copy)]
pub(super) struct Callback {
    pub entry: Label,
    /// Whether it is ever called in each of those states.
    pub interprets: bool,
    pub jumps: bool,
    /// The piece with the jump, unless that is there for the whole run.
    pub patch: Option<usize>,
}

impl Machine {
    /// Where the stub of a conditional call finds its function.
    pub fn cond_call_target(&self) -> Reg {
        match self.arch {
            Arch::X86_64 => self.result,
            Arch::Aarch64 => AARCH64_IP1,
            Arch::Arm => self.kept[0],
        }
    }
}

impl Unit<'_> {
    pub fn generate_callbacks(&mut self) {
        for (function, mut callback) in self.callbacks.clone() {
            let (name, entries) =
                (self.case.name(self.case.functions[function].name), self.entries[function]);
            let back = self.begin_entry(format!("callback {name}"), Owner::default(), callback.entry, 0);
            // It may lead to a loop only while that exists.
            let (first, has_body) =
                (self.program.len(), callback.interprets || self.comes_and_goes(function));
            if has_body {
                self.call_portal(entries.code_object);
            } else {
                self.far_jump(entries.compiled, None);
            }
            if has_body && !callback.interprets {
                self.program.declare_dead(first);
            }
            self.end_block(16, back);
            if has_body && callback.jumps {
                let start = self.program.new_label();
                let back =
                    self.begin(format!("patch of callback {name}"), Kind::Patch(callback.entry), start);
                callback.patch = Some(self.piece());
                self.far_jump(entries.compiled, None);
                self.end(back);
                self.callbacks.insert(function, callback);
            }
        }
    }

    fn call_portal(&mut self, code_object: u32) {
        self.call_header();
        let (reg, portal) = (self.load_from_table(code_object), self.routine(Routine::PortalRunner));
        self.store(reg, self.m.fp, self.m.offset(Field::Descr));
        self.mov(self.m.args[0], self.m.fp);
        self.far_call(portal, None);
        self.reload_frame();
        self.finish(self.done, [None; 2]);
    }

    /// Stands for the saving or restoring of every register, in the jitframe.
    fn spill(&mut self, transfer: fn(&mut Self, Reg, Reg, i32)) {
        for (reg, slot) in self.m.args.into_iter().skip(2).zip(0..) {
            transfer(self, reg, self.m.fp, self.m.offset(Field::Spills) + slot * self.m.word);
        }
    }

    /// It runs in the frame of a trace whose guard has failed, and removes that.
    pub fn generate_failure_recovery(&mut self) {
        let first = self.program.len();
        self.spill(Self::store);
        for offset in [Field::GcMap, Field::Descr].map(|field| self.m.offset(field)) {
            match self.m.arch {
                // pop qword [rbp + offset]
                Arch::X86_64 => self.emit(Op::Encoded(vec![0x8f, 0x45, offset as u8])),
                Arch::Aarch64 => {}
                Arch::Arm => {
                    self.emit(self.pop_op(&[self.m.ip]));
                    self.store(self.m.ip, self.m.fp, offset);
                }
            }
        }
        self.call_footer(None);
        // Only the remains of a patched stub lead here.
        if self.guards.is_empty() {
            self.program.declare_dead(first);
        }
    }

    /// Builds a helper's frame, which on aarch64 has `bytes`. On arm it pushes `also` too.
    fn enter_helper(&mut self, bytes: i32, also: &[Reg]) {
        let Machine { sp, ip, .. } = self.m;
        match self.m.arch {
            Arch::X86_64 => self.add(sp, sp, -8),
            Arch::Aarch64 => {
                self.add(sp, sp, -bytes);
                self.store(AARCH64_LR, sp, 0);
            }
            Arch::Arm => self.push(&[also, &[ip, ARM_LR]].concat()),
        }
    }

    /// Removes that frame and returns, which on aarch64 is through `by` and not the link register.
    fn leave_helper(&mut self, bytes: i32, also: &[Reg], by: Reg) {
        let Machine { sp, ip, .. } = self.m;
        match self.m.arch {
            Arch::X86_64 => {
                self.add(sp, sp, 8);
                self.emit(Op::Return);
            }
            Arch::Aarch64 => {
                self.load(by, sp, 0);
                self.add(sp, sp, bytes);
                self.encoded(0xd65f_0000 | u32::from(by) << 5);
            }
            Arch::Arm => self.emit(self.pop_op(&[also, &[ip, ARM_PC]].concat())),
        }
    }

    pub fn generate_stack_check_stub(&mut self) {
        let (Machine { sp, ip, args, .. }, function) = (self.m, self.routine(Routine::StackTooBig));
        self.enter_helper(80, &args);
        self.mov(args[0], sp);
        self.far_call(function, None);
        let overflow = self.never();
        self.get(args[0], Global::Exception);
        self.branch(args[0], Test::NotEqual, Operand::Number(0), overflow);
        self.leave_helper(80, &args, ip);
    }

    pub fn generate_cond_call_stub(&mut self) {
        self.spill(Self::store);
        self.enter_helper(16, &[]);
        self.call(Op::CallTo(self.m.cond_call_target()), None);
        self.reload_frame();
        self.spill(Self::load);
        self.leave_helper(16, &[], self.m.ip);
    }

    /// On x86_64 its argument has been pushed, and it removes that as it returns.
    pub fn generate_write_barrier_stub(&mut self) {
        let (is_x86, function) = (self.m.arch == Arch::X86_64, self.routine(Routine::RememberYoungPointer));
        if is_x86 {
            self.load(self.m.args[0], self.m.sp, self.m.word);
        } else {
            self.enter_helper(16, &[]);
        }
        self.spill(Self::store);
        self.far_call(function, None);
        self.spill(Self::load);
        if is_x86 {
            // ret 8
            self.emit(Op::Encoded(vec![0xc2, 8, 0]));
        } else {
            self.leave_helper(16, &[], AARCH64_IP1);
        }
    }
}
