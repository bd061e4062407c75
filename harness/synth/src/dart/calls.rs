//! The calls that a function makes: to Dart, to C and to stubs.

use super::Version;
use super::body::{Body, Shape, Tail};
use super::stubs::Stub;
use super::unit::Field;
use super::vm::RuntimeEntry;
use crate::case::{Dispatch, Event, Statement, Way};
use crate::emit::{Label, Masm, Op, Operand, Test};
use crate::flow::Flow;

impl Body<'_, '_> {
    pub fn call(&mut self, statement: &Statement, callee: usize, way: Way, args: u32) {
        let (returns, may_suspend) = (self.happens(statement, Event::Ends), self.unit.suspending[callee]);
        if self.shape == Shape::Native {
            self.unit.call_from_native(callee);
        } else if self.unit.is_native(callee) {
            self.enter_slow_path();
            self.ffi_call(self.unit.entries[callee].normal);
        } else {
            self.enter_slow_path();
            let pushed = self.pass(args);
            let returns_to = self.dispatch(callee, way);
            self.may_throw(statement, returns_to);
            if pushed > 0 && (returns || may_suspend) {
                self.unit.add(self.unit.m.sp, self.unit.m.sp, pushed);
            }
            if may_suspend {
                self.resume_until_done(statement);
            }
        }
        if returns {
            self.leave_slow_path();
        } else if !may_suspend {
            self.tail = Tail::Call;
        }
    }

    /// A frameless function has a frame while it calls.
    fn enter_slow_path(&mut self) {
        if self.shape == Shape::Frameless {
            self.unit.enter_frame();
        }
    }

    fn leave_slow_path(&mut self) {
        if self.shape == Shape::Frameless {
            self.unit.leave_frame();
        }
    }

    /// Puts arguments on the stack, and returns the bytes that it has grown by.
    fn pass(&mut self, args: u32) -> i32 {
        let (m, args) = (self.unit.m, args.cast_signed());
        if self.unit.version == Version::Three && self.shape == Shape::Framed {
            (0..args).for_each(|index| self.unit.store(m.fp, m.sp, index * m.word));
            return 0;
        }
        (0..args).for_each(|_| self.unit.push(m.fp));
        args * m.word
    }

    fn dispatch(&mut self, callee: usize, way: Way) -> Label {
        let (m, unit) = (self.unit.m, &mut *self.unit);
        let (entries, target) = (unit.entries[callee], m.scratch[1]);
        match (way, entries.monomorphic) {
            (Way::Direct | Way::Patchable | Way::Continuing, _) => unit.call(Op::Call(entries.normal)),
            // A closure.
            (Way::Indirect, _) => {
                unit.load_address(target, entries.normal);
                unit.call(Op::CallTo(target))
            }
            // The site expects another class, so each call misses once.
            (Way::Via(Dispatch::InlineCache), Some(entry)) => {
                unit.emit(Op::Constant { to: m.data, value: 0 });
                unit.load_address(target, entry);
                unit.call(Op::CallTo(target))
            }
            (Way::Via(Dispatch::Itable), _) => {
                let (cache, stub) = (unit.pooled(entries.normal), unit.stub(Stub::MegamorphicCall));
                unit.add(m.data, m.thread, cache);
                unit.call_pooled(stub)
            }
            // The dispatch table.
            (Way::Via(_), _) => unit.call_pooled(entries.normal),
        }
    }

    fn may_throw(&mut self, statement: &Statement, returns_to: Label) {
        self.record(returns_to);
        let handler = self.handler.filter(|_| self.happens(statement, Event::Throws));
        self.unit.handlers.extend(handler.map(|handler| (returns_to, handler)));
    }

    /// The caller drives a suspended function to its end, as it would a generator.
    fn resume_until_done(&mut self, statement: &Statement) {
        let ([again, test], [pc, _]) = ([(); 2].map(|()| self.unit.program.new_label()), self.scratch());
        self.emit(Op::Jump(test));
        self.emit(Op::Label(again));
        let stub = self.unit.stub(Stub::Resume);
        let returns_to = self.unit.call(Op::Call(stub));
        self.may_throw(statement, returns_to);
        self.emit(Op::Label(test));
        self.unit.get(pc, Field::SuspendedPc);
        self.unit.branch(pc, Test::NotEqual, Operand::Number(0), again);
        if !self.happens(statement, Event::Ends) {
            self.trap();
        }
    }

    /// The exit frame is a second frame record inside the function's own, above which lies an
    /// address in the function where a return address would be. The safepoint is there too.
    fn ffi_call(&mut self, target: Label) {
        let (m, unit) = (self.unit.m, &mut *self.unit);
        let [marker, function] = m.scratch;
        let inside = unit.program.new_label();
        unit.load_address(function, target);
        unit.load_address(m.link.unwrap_or(marker), inside);
        unit.emit(Op::Label(inside));
        if m.link.is_none() {
            unit.push(marker);
        }
        unit.enter_frame();
        unit.set(Field::TopExitFrame, m.fp);
        unit.call_c(function);
        unit.clear(Field::TopExitFrame);
        unit.leave_frame();
        if m.link.is_none() {
            unit.pop(marker);
        }
        self.record(inside);
    }

    pub fn call_c(&mut self, entry: RuntimeEntry) {
        let target = self.unit.runtime_entry(entry);
        if self.shape == Shape::Native {
            self.unit.call(Op::Call(target));
        } else {
            self.enter_slow_path();
            self.ffi_call(target);
            self.leave_slow_path();
        }
    }

    /// No frame is built for this call, and it is no safepoint.
    pub fn write_barrier(&mut self, words: u32) {
        let unit = &mut *self.unit;
        unit.stub(Stub::WriteBarrierWrappers);
        let wrapper = &mut unit.wrappers[words as usize % 4];
        let wrapper = *wrapper.get_or_insert_with(|| unit.program.new_label());
        let is_frameless = self.shape == Shape::Frameless;
        if is_frameless {
            unit.push_link();
        }
        unit.call(Op::Call(wrapper));
        if is_frameless {
            unit.pop_link();
        }
    }

    pub fn throw(&mut self, statement: &Statement) {
        self.enter_slow_path();
        let stub = self.unit.stub(Stub::Throw);
        let returns_to = self.unit.call(Op::Call(stub));
        self.may_throw(statement, returns_to);
        self.tail = Tail::Call;
    }

    /// On x86_64 the stub returns to an epilogue, which a resumption skips.
    pub fn suspend(&mut self) {
        let stub = self.unit.stub(Stub::Suspend);
        let returns_to = self.unit.call(Op::Call(stub));
        self.record(returns_to);
        if self.unit.m.link.is_none() {
            self.unit.leave_frame_and_return();
        }
    }
}
