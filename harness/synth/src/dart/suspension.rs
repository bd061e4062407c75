//! The stubs that move a frame to the heap and back (`runtime/docs/async.md`).
//!
//! A function is resumed before any other can suspend, so one buffer serves as the heap.

use super::stubs::Stub;
use super::unit::{Field, Unit, Word};
use crate::Case;
use crate::case::{Action, statements};
use crate::emit::{Masm, Op, Operand, Reg, Test};

/// On x86_64, the length of the epilogue that follows a call to the suspend stub.
const EPILOGUE: i32 = 5;

/// For each function, whether it suspends or leads by tail calls to one that does.
pub(super) fn suspending_functions(case: &Case) -> Vec<bool> {
    let mut tail_callers = vec![Vec::new(); case.functions.len()];
    let mut pending = Vec::new();
    for (index, function) in case.functions.iter().enumerate() {
        for statement in statements(&function.body) {
            match statement.action {
                Action::Suspend => pending.push(index),
                Action::TailCall { callee, .. } => tail_callers[callee].push(index),
                _ => {}
            }
        }
    }
    let mut suspending = vec![false; case.functions.len()];
    while let Some(index) = pending.pop() {
        suspending[index] = true;
        pending.append(&mut tail_callers[index]);
    }
    suspending
}

impl Unit<'_> {
    /// Puts the buffer's address in `reg`.
    fn buffer(&mut self, reg: Reg) {
        let words = self.largest_suspended as usize / self.m.arch.word();
        let offset = self.suspend_state.unwrap_or_else(|| self.allocate(vec![Word::Number(0); words]));
        self.suspend_state = Some(offset);
        self.add(reg, self.m.thread, offset);
    }

    fn copy(&mut self, from: Reg, to: Reg, size: Reg) {
        let (again, word, value) = (self.program.here(), self.m.word, self.m.scratch[0]);
        self.load(value, from, 0);
        self.store(value, to, 0);
        [(from, word), (to, word), (size, -word)]
            .into_iter()
            .for_each(|(reg, step)| self.add(reg, reg, step));
        self.branch(size, Test::NotEqual, Operand::Number(0), again);
    }

    fn call_async_library(&mut self) {
        let library = self.stub(Stub::AsyncLibrary);
        self.push(self.m.args[0]);
        self.call_pooled(library);
        self.leave_frame();
    }

    /// Except on x86_64, it removes its caller's frame as well as its own.
    pub fn suspend(&mut self) {
        let m = self.m;
        let [from, to, pc, size] = m.args;
        self.mov(size, m.fp);
        self.emit(Op::Subtract { to: size, right: m.sp });
        if m.link.is_none() {
            self.add(size, size, -m.word);
        }
        self.enter_frame();
        self.set(Field::SuspendedSize, size);
        self.add(from, m.fp, 2 * m.word);
        self.buffer(to);
        self.copy(from, to, size);
        self.load(pc, m.fp, m.word);
        self.set(Field::SuspendedPc, pc);
        self.call_async_library();
        if m.link.is_some() {
            self.leave_frame();
        }
        self.emit(Op::Return);
    }

    /// Its frame becomes the function's, which it jumps into.
    pub fn resume(&mut self) {
        let m = self.m;
        let [from, to, _, size] = m.args;
        let pc = size;
        self.enter_frame();
        self.get(size, Field::SuspendedSize);
        self.emit(Op::Subtract { to: m.sp, right: size });
        self.buffer(from);
        self.mov(to, m.sp);
        self.copy(from, to, size);
        self.get(pc, Field::SuspendedPc);
        self.clear(Field::SuspendedPc);
        if m.link.is_none() {
            self.add(pc, pc, EPILOGUE);
        }
        self.emit(Op::JumpTo(pc));
    }

    /// A function jumps here with its frame still built.
    pub fn return_async(&mut self) {
        self.load(self.m.args[0], self.m.fp, -self.m.word);
        self.leave_frame();
        self.enter_frame();
        self.call_async_library();
        self.emit(Op::Return);
    }
}
