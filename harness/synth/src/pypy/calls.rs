//! Calls between functions, and from them to the library.

use framecheck_recording::Arch;

use super::body::{Body, Form};
use super::frames::PASS_ON_MY_FRAME;
use super::masm::Machine;
use super::memory::Field;
use super::runtime::Routine;
use super::stubs::Callback;
use super::unit::{Kind, Unit, unique_id};
use crate::Change;
use crate::case::{Event, Statement, Tier, Way};
use crate::emit::{Label, Masm, Op, Operand, Reg, Test};
use crate::flow::Flow;

impl Unit<'_> {
    /// Calls a function of the library's, from it or from a trace.
    fn call_c(&mut self, target: Label, change: Option<Change>) {
        if matches!(self.pieces[self.piece()].kind, Kind::C) {
            self.call(Op::Call(target), change);
        } else {
            self.far_call(target, change);
        }
    }

    /// Calls a native function, or any other through `execute_frame`.
    pub fn call_through_c(&mut self, callee: usize, jitframe: Reg) {
        let (function, entries, [first, second, ..]) =
            (&self.case.functions[callee], self.entries[callee], self.m.args);
        self.add(first, jitframe, self.jitframe_size);
        if function.tier == Tier::Native {
            return self.call_c(entries.compiled, Some(Change::Calls(0)));
        }
        self.emit(Op::Constant { to: second, value: entries.code_object });
        let execute_frame = self.routine(Routine::ExecuteFrame);
        self.call_c(execute_frame, Some(Change::Calls(unique_id(function.name))));
    }
}

impl Body<'_, '_> {
    pub fn call_routine(&mut self, routine: Routine) {
        let target = self.unit.routine(routine);
        self.unit.call_c(target, None);
        if self.form == Form::Trace {
            self.unit.reload_frame();
        }
    }

    pub fn call(&mut self, statement: &Statement, callee: usize, way: Way, args: u32) {
        let ([value, _], forced) = (self.scratch(), self.unit.m.offset(Field::Forced));
        let is_forced =
            [Event::Deoptimises, Event::DeoptimisesThrowing].iter().any(|it| self.happens(statement, *it));
        if is_forced {
            self.emit(Op::Constant { to: value, value: 0 });
            self.unit.store(value, self.jitframe, forced);
        }
        if self.happens(statement, Event::Starts) {
            let id = unique_id(self.unit.case.functions[callee].name);
            match (self.assembler_entry(statement, callee, way), way) {
                (Some(entry), Way::Continuing) => {
                    self.call_assembler(statement, entry, Change::Continues(id))
                }
                (Some(entry), _) => {
                    self.call_assembler(statement, entry, Change::Calls(id));
                    self.leave_callee();
                }
                (None, Way::Continuing) => self.enter_portal(callee, Change::Continues(id)),
                (None, _) => self.residual_call(callee, args),
            }
        }
        if is_forced {
            self.unit.load(value, self.jitframe, forced);
            self.guard(statement.site, value);
        }
        if self.form == Form::Interpreter {
            self.take_up(statement.site);
        }
        if self.happens(statement, Event::Throws) {
            self.check_exception();
        }
    }

    /// The loop that a trace calls, unless it leaves the call to the library.
    fn assembler_entry(&mut self, statement: &Statement, callee: usize, way: Way) -> Option<Label> {
        let (function, unit) = (&self.unit.case.functions[callee], &mut *self.unit);
        let happens = |event| unit.case.profile.has(statement.site, self.mode, event);
        let (interprets, jumps) = (happens(Event::CallsInterpreted), happens(Event::CallsCompiled));
        let is_fixed = !unit.comes_and_goes(callee);
        match way {
            _ if self.form != Form::Trace || function.tier == Tier::Native => None,
            Way::Direct | Way::Continuing if is_fixed && jumps => Some(unit.entries[callee].compiled),
            Way::Direct if is_fixed => None,
            Way::Direct | Way::Continuing | Way::Patchable => {
                let new = Callback { entry: unit.program.new_label(), interprets, jumps, patch: None };
                let callback = unit.callbacks.entry(callee).or_insert(new);
                (callback.interprets, callback.jumps) =
                    (callback.interprets | interprets, callback.jumps | jumps);
                Some(callback.entry)
            }
            Way::Indirect | Way::Via(_) => None,
        }
    }

    /// A plain call of another loop. If that leaves by a guard, a helper runs the rest of it.
    fn call_assembler(&mut self, statement: &Statement, entry: Label, change: Change) {
        let Machine { sp, ip, result, args: [jitframe, thread, ..], .. } = self.unit.m;
        let (exits, unit) = (self.happens(statement, Event::CalleeExits), &mut *self.unit);
        unit.add(jitframe, self.jitframe, unit.jitframe_size);
        unit.load(thread, sp, unit.m.thread_slot());
        unit.far_call(entry, Some(change));
        // The callee's activation may still be the newest.
        let (scope, done) = (unit.program.origin.scope.take(), unit.program.new_label());
        unit.load(thread, result, unit.m.offset(Field::Descr));
        unit.load_int(ip, unit.done);
        unit.branch(thread, Test::Equal, Operand::Register(ip), done);
        // The helper exists only if it runs, so a call that never does names its twin.
        let helper = unit.routine(if exits { Routine::AssemblerCallHelper } else { Routine::PortalRunner });
        let first = unit.program.len();
        unit.mov(jitframe, result);
        unit.far_call(helper, None);
        if !exits {
            unit.program.declare_dead(first);
        }
        unit.emit(Op::Label(done));
        unit.program.origin.scope = scope;
        unit.reload_frame();
    }

    /// `ExecutionContext.leave`, which the caller's trace has inlined. A function that has gone
    /// on in its own loop has no such store in its range.
    fn leave_callee(&mut self) {
        let context = self.unit.m.args[2];
        self.unit.load_int(context, self.unit.execution_context);
        self.unit.store(self.jitframe, context, 0);
    }

    /// The interpreter goes on with a function that has its CODE entry already.
    fn enter_portal(&mut self, callee: usize, change: Change) {
        let ([jitframe, code_object, ..], unit) = (self.unit.m.args, &mut *self.unit);
        unit.add(jitframe, self.jitframe, unit.jitframe_size);
        unit.emit(Op::Constant { to: code_object, value: unit.entries[callee].code_object });
        unit.store(code_object, jitframe, unit.m.offset(Field::Descr));
        let portal = unit.routine(Routine::PortalRunner);
        unit.call_c(portal, Some(change));
    }

    /// A call of C, with `args` words on the stack. A trace on x86_64 has room for twelve.
    fn residual_call(&mut self, callee: usize, args: u32) {
        let (Machine { arch, sp, word, .. }, bytes) = (self.unit.m, args * self.unit.m.word as u32);
        let room = if (self.form, arch) == (Form::Trace, Arch::X86_64) { PASS_ON_MY_FRAME as u32 } else { 0 };
        let extra = bytes.saturating_sub(room).next_multiple_of(2 * word as u32).cast_signed();
        if extra > 0 {
            self.unit.add(sp, sp, -extra);
        }
        (0..args.cast_signed()).for_each(|index| self.unit.store(self.jitframe, sp, index * word));
        self.unit.call_through_c(callee, self.jitframe);
        if extra > 0 {
            self.unit.add(sp, sp, extra);
        }
        if self.form == Form::Trace {
            self.unit.reload_frame();
        }
    }

    /// The check for pending actions, which finds one.
    pub fn cond_call(&mut self) {
        let uncarried = self.inlined();
        self.emit(Op::Compare(self.jitframe, Operand::Number(0)));
        self.unit.slow_path(Test::NotEqual, uncarried, |unit| {
            let [function, stub] =
                [Routine::ActionDispatcher, Routine::CondCallStub].map(|it| unit.routine(it));
            unit.load_int(unit.m.cond_call_target(), unit.address(function));
            unit.far_call(stub, None);
        });
    }

    /// The check of an object's flag, which finds it set.
    pub fn write_barrier(&mut self) {
        let uncarried = self.inlined();
        self.emit(Op::Compare(self.jitframe, Operand::Number(0)));
        self.unit.slow_path(Test::NotEqual, uncarried, |unit| {
            if unit.m.arch == Arch::X86_64 {
                unit.push(&[unit.m.fp]);
            } else {
                unit.mov(unit.m.args[0], unit.m.fp);
            }
            let stub = unit.routine(Routine::WriteBarrierStub);
            unit.far_call(stub, None);
        });
    }
}
