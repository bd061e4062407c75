//! The stubs, apart from those that suspend and resume.

use framecheck_recording::Arch;

use super::body::CLASS_ID;
use super::masm::CSP;
use super::unit::{Field, Region, Unit};
use super::vm::RuntimeEntry;
use crate::emit::{Label, Masm, Op, Reg};

/// A stub, by the VM's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stub {
    InvokeDartCode,
    CallToRuntime,
    JumpToFrame,
    RunExceptionHandler,
    SwitchableCallMiss,
    MegamorphicCall,
    StackOverflowShared,
    WriteBarrier,
    WriteBarrierWrappers,
    Throw,
    Suspend,
    Resume,
    ReturnAsync,
    /// Stands for the functions of `dart:async` that the last three call.
    AsyncLibrary,
}

/// Where aarch64's `JumpToFrame` keeps its target.
const CALLEE_SAVED_TEMP: Reg = 19;

impl Unit<'_> {
    pub fn generate_stub(&mut self, stub: Stub, start: Label) {
        use Stub::*;
        let is_called_directly =
            matches!(stub, WriteBarrierWrappers | Throw | Suspend | Resume | ReturnAsync | AsyncLibrary);
        let region = if is_called_directly { Region::IsolateStubs } else { Region::Vm };
        let piece = self.begin(&format!("stub {stub:?}"), region, start);
        match stub {
            InvokeDartCode => self.invoke_dart_code(),
            CallToRuntime => self.call_to_runtime(),
            JumpToFrame => self.jump_to_frame(),
            RunExceptionHandler => self.run_exception_handler(),
            SwitchableCallMiss => self.switchable_call_miss(),
            MegamorphicCall => {
                self.load(self.m.scratch[1], self.m.data, 0);
                self.emit(Op::JumpTo(self.m.scratch[1]));
            }
            StackOverflowShared => self.stack_overflow_shared(),
            WriteBarrier => self.write_barrier(),
            WriteBarrierWrappers => self.write_barrier_wrappers(),
            Throw => {
                self.enter_frame();
                self.push(self.m.args[0]);
                self.call_runtime(RuntimeEntry::Throw);
                self.emit(Op::Trap);
            }
            Suspend => self.suspend(),
            Resume => self.resume(),
            ReturnAsync => self.return_async(),
            AsyncLibrary => self.emit(Op::Return),
        }
        self.end(piece);
    }

    fn call_runtime(&mut self, entry: RuntimeEntry) {
        let (entry, stub) = (self.runtime_entry(entry), self.stub(Stub::CallToRuntime));
        self.load_address(self.m.data, entry);
        self.call_pooled(stub);
    }

    /// The entry frame. C passes the target and the thread.
    fn invoke_dart_code(&mut self) {
        let m = self.m;
        let ([target, thread, ..], [exit_link, _]) = (m.args, m.scratch);
        if m.arch == Arch::Aarch64 {
            self.mov(m.sp, CSP);
        }
        self.park_csp(thread);
        self.enter_frame();
        m.preserved.iter().for_each(|reg| self.push(*reg));
        self.mov(m.thread, thread);
        self.get(exit_link, Field::TopExitFrame);
        self.push(exit_link);
        self.clear(Field::TopExitFrame);
        self.call(Op::CallTo(target));
        self.pop(exit_link);
        self.set(Field::TopExitFrame, exit_link);
        m.preserved.iter().rev().for_each(|reg| self.pop(*reg));
        self.leave_frame();
        if m.arch == Arch::Aarch64 {
            self.mov(CSP, m.sp);
        }
        self.emit(Op::Return);
    }

    /// The exit frame. If all that it calls is a throw, its end never runs.
    fn call_to_runtime(&mut self) {
        let m = self.m;
        self.enter_frame();
        self.set(Field::TopExitFrame, m.fp);
        self.reserve(m.sp, 4 * m.word as u32);
        self.mov(m.args[0], m.thread);
        self.enter_c(m.data);
        if self.has_stub(Stub::SwitchableCallMiss) || self.has_stub(Stub::StackOverflowShared) {
            self.leave_c();
            self.clear(Field::TopExitFrame);
            self.leave_frame();
            self.emit(Op::Return);
        } else {
            self.emit(Op::Trap);
        }
    }

    /// C passes a pc, a stack pointer, a frame pointer and the thread.
    fn jump_to_frame(&mut self) {
        let m = self.m;
        let [pc, sp, fp, thread] = m.args;
        let moves: &[_] = match m.arch {
            Arch::X86_64 => &[(m.thread, thread), (m.fp, fp), (m.sp, sp)],
            Arch::Aarch64 => &[(CALLEE_SAVED_TEMP, pc), (m.sp, sp), (m.fp, fp), (m.thread, thread)],
            Arch::Arm => &[(12, sp), (14, pc), (m.thread, thread), (m.fp, fp), (m.sp, 12)],
        };
        moves.iter().for_each(|(to, from)| self.mov(*to, *from));
        self.park_csp(m.thread);
        self.clear(Field::TopExitFrame);
        match m.arch {
            Arch::X86_64 => self.emit(Op::JumpTo(pc)),
            // ret x19
            Arch::Aarch64 => self.encoded(0xd65f_0000 | u32::from(CALLEE_SAVED_TEMP) << 5),
            Arch::Arm => self.emit(Op::Return),
        }
    }

    fn run_exception_handler(&mut self) {
        let handler = self.m.link.unwrap_or(self.m.args[0]);
        self.get(handler, Field::ResumePc);
        self.clear(Field::ResumePc);
        self.emit(if self.m.link.is_some() { Op::Return } else { Op::JumpTo(handler) });
    }

    /// It comes back to the monomorphic entry, expecting the right class.
    fn switchable_call_miss(&mut self) {
        let target = self.m.scratch[1];
        self.enter_frame();
        self.push(target);
        self.call_runtime(RuntimeEntry::SwitchableCallMiss);
        self.pop(target);
        self.leave_frame();
        self.emit(Op::Constant { to: self.m.data, value: CLASS_ID });
        self.emit(Op::JumpTo(target));
    }

    /// It saves registers first, and builds its frame around a copy of the return address.
    fn stack_overflow_shared(&mut self) {
        let m = self.m;
        let above = m.args.len() as i32 * m.word;
        self.push_link();
        m.args.iter().for_each(|reg| self.push(*reg));
        if m.link.is_none() {
            // push [rsp + above]
            self.emit(Op::Encoded(vec![0xff, 0x74, 0x24, above as u8]));
        }
        self.enter_frame();
        self.call_runtime(RuntimeEntry::StackOverflow);
        self.leave_frame();
        if m.link.is_none() {
            self.pop(m.scratch[1]);
            self.store(m.scratch[1], m.sp, above);
        }
        m.args.iter().rev().for_each(|reg| self.pop(*reg));
        self.pop_link();
        self.emit(Op::Return);
    }

    /// One entry of the table, with a way in for each register. None builds a frame.
    fn write_barrier_wrappers(&mut self) {
        let (m, barrier) = (self.m, self.stub(Stub::WriteBarrier));
        for (wrapper, reg) in self.wrappers.into_iter().zip(m.args) {
            let Some(wrapper) = wrapper else { continue };
            self.emit(Op::Label(wrapper));
            self.push_link();
            self.push(m.args[1]);
            self.mov(m.args[1], reg);
            self.call_pooled(barrier);
            self.pop(m.args[1]);
            self.pop_link();
            self.emit(Op::Return);
        }
    }

    /// Its slow path, which builds a frame beneath what it has pushed and calls C directly.
    fn write_barrier(&mut self) {
        let (m, entry) = (self.m, self.runtime_entry(RuntimeEntry::StoreBufferBlockProcess));
        self.push(m.args[3]);
        self.enter_frame();
        self.load_address(m.scratch[1], entry);
        self.call_c(m.scratch[1]);
        self.leave_frame();
        self.pop(m.args[3]);
        self.emit(Op::Return);
    }
}
