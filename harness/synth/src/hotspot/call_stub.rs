//! Transitions between Java and C: the call stub (`stubGenerator_*.cpp`) and the
//! native wrapper (`sharedRuntime_*.cpp`).

use framecheck_recording::Arch;

use super::jvm::Jvm;
use super::masm::ARM_PC;
use super::nmethod::Nmethod;
use super::routine::Routine;
use crate::case::{Event, Mode, Tier};
use crate::emit::{Masm, Op, Operand, Reg, Test};

/// `vpush {d8-d15}` and `vpop {d8-d15}`.
const ARM_SAVE_DOUBLES: u32 = 0xed2d_8b10;
const ARM_RESTORE_DOUBLES: u32 = 0xecbd_8b10;
const ARM_PRESERVED: [Reg; 7] = [4, 5, 6, 7, 8, 9, 10];
/// Words in a native wrapper's frame.
const WRAPPER_FRAME: u32 = 10;

impl Jvm<'_> {
    /// Moves the thread's anchor to a `JavaCallWrapper` on the stack, while Java runs.
    pub fn call_helper(&mut self) {
        let (m, [wrapper, method, entry, parameters]) = (self.m, self.m.arguments);
        let (thread, value) = (m.preserved[0], m.preserved[1]);
        let fields = ["_last_Java_sp", "_last_Java_pc", "_last_Java_fp"].map(|field| {
            let offset = self.anchor(field);
            (offset, offset - self.field("JavaThread::_anchor") + self.field("JavaCallWrapper::_anchor"))
        });
        self.constant(thread, self.addresses.thread);
        for (in_thread, in_wrapper) in fields {
            self.load(value, thread, in_thread);
            self.store(value, m.sp, in_wrapper);
        }
        self.clear(thread, fields[0].0);
        self.mov(wrapper, m.sp);
        self.load_field(entry, method, "Method::_from_interpreted_entry");
        self.load_field(parameters, method, "Method::_constMethod");
        self.load_u2(parameters, parameters, "ConstMethod::_size_of_parameters");
        let label = self.demand(Routine::CallStub);
        self.emit(Op::AddressOf { to: value, label });
        self.emit_call(Op::CallTo(value));
        for (in_thread, in_wrapper) in fields.into_iter().rev() {
            self.load(value, m.sp, in_wrapper);
            self.store(value, thread, in_thread);
        }
    }

    /// Takes the wrapper, the Method, its entry and the number of parameters.
    pub fn call_stub(&mut self) {
        let (m, [wrapper, method, entry, parameters]) = (self.m, self.m.arguments);
        // The frame's size in words, the wrapper's slot, and what is saved beneath it.
        let (size, slot, saved): (i32, i32, &[Reg]) = match m.arch {
            Arch::X86_64 => (12, -6, &[3, 12, 13, 14, 15]),
            Arch::Aarch64 => (26, -8, &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28]),
            Arch::Arm => (0, 0, &[]),
        };
        let saves = || saved.iter().zip(1..).map(|(reg, index)| (*reg, (slot - index) * m.word));
        if m.arch == Arch::Arm {
            self.push(&self.frame_record());
            self.encoded(ARM_SAVE_DOUBLES);
            self.push(&[&[wrapper, method, entry], &ARM_PRESERVED[..]].concat());
            self.mov(m.fp, m.sp);
        } else {
            self.enter();
            self.add(m.sp, if m.link.is_some() { m.fp } else { m.sp }, -size * m.word);
            self.store(wrapper, m.fp, slot * m.word);
            saves().for_each(|(reg, offset)| self.store(reg, m.fp, offset));
        }
        self.constant(m.thread, self.addresses.thread);
        if m.esp != m.sp {
            self.mov(m.esp, m.sp);
            self.words_below(m.scratch[0], m.sp, parameters);
            self.align_sp(m.scratch[0]);
        }
        self.count_down(parameters, |jvm| jvm.push_value(wrapper));
        self.mov(m.method, method);
        self.mov(m.sender_sp, m.sp);
        self.emit_call(Op::CallTo(entry));
        self.bind(self.call_stub_return);

        match m.arch {
            Arch::X86_64 => {
                self.add(m.sp, m.fp, -size * m.word);
                saves().for_each(|(reg, offset)| self.load(reg, m.fp, offset));
                self.move_sp(size * m.word);
                self.pop(&[m.fp]);
                self.emit(Op::Return);
            }
            Arch::Aarch64 => {
                saves().for_each(|(reg, offset)| self.load(reg, m.fp, offset));
                self.leave_and_return();
            }
            Arch::Arm => {
                self.add(m.sp, m.fp, m.word);
                self.pop(&[entry, parameters]);
                self.pop(&ARM_PRESERVED);
                self.encoded(ARM_RESTORE_DOUBLES);
                self.pop(&[m.fp, ARM_PC]);
            }
        }
    }

    /// The nmethod through which Java calls a native function.
    pub fn native_wrapper(&mut self, function: usize) {
        let (m, site, profile) = (self.m, self.case.functions[function].site, &self.case.profile);
        let mut nmethod = Nmethod::new(self, function, Tier::Native, m.aligned(WRAPPER_FRAME));
        self.patchable_entry();
        self.bang(0);
        self.enter();
        self.move_sp(2 * m.word - nmethod.frame_size);
        self.entry_barrier(None);
        self.bind(nmethod.frame_complete);
        self.with_anchor(m.sp, m.arch == Arch::Arm, |jvm| {
            let call = jvm.far_call(Routine::Native(function));
            jvm.emit_call(call);
        });
        let [returns, throws] =
            [Event::Returns, Event::Throws].map(|event| profile.has(site, Mode::Compiled, event));
        self.leave_wrapper(returns, throws);
        nmethod.stubs = self.program.here();
        self.nmethods.insert((function, None), nmethod);
    }

    /// Removes the frame, then returns or throws the pending exception.
    fn leave_wrapper(&mut self, returns: bool, throws: bool) {
        let (m, pending) = (self.m, self.m.scratch[0]);
        if m.arch == Arch::Arm {
            self.load(pending, m.thread, m.pending_exception());
            self.mov(m.sp, m.fp);
            self.emit(Op::Compare(pending, Operand::Number(0)));
            let pop = |registers: &[Reg]| Op::Pop { registers: registers.into(), bytes: 0, offset: 0 };
            self.emit(Op::Conditionally(Test::Equal, vec![pop(&[m.fp, ARM_PC])]));
            return self.or_trap(throws, |jvm| {
                jvm.emit(Op::Conditionally(Test::NotEqual, vec![pop(&[m.fp]), pop(&[m.exception_pc])]));
                jvm.jump(Routine::ForwardException);
            });
        }
        let throw = self.program.new_label();
        self.leave();
        self.load(pending, m.thread, m.pending_exception());
        self.branch(pending, Test::NotEqual, Operand::Number(0), throw);
        self.or_trap(returns, |jvm| jvm.emit(Op::Return));
        self.bind(throw);
        self.or_trap(throws, |jvm| jvm.jump(Routine::ForwardException));
    }
}
