//! A function as C: a native one, or one that is interpreted.
//!
//! The interpreter is specialised to the case. Each function has C code of its own, in which an
//! `inline` has a CODE entry but no machine frame.

use super::body::{Body, Form};
use super::memory::Field;
use super::runtime::Routine;
use super::unit::{Part, unique_id};
use crate::case::{Action, Event, Site, Statement};
use crate::emit::{Label, Masm, Op, Operand, Test};
use crate::flow::{Counter, Flow};
use crate::{CaseError, Change, Name, Role};

impl Body<'_, '_> {
    pub fn lower_c(&mut self) -> Result<(), CaseError> {
        let (function, entries, m) = (self.function, self.unit.entries[self.index], self.unit.m);
        let name = self.unit.case.name(function.name);
        let (saves, back) = if self.form == Form::Native {
            let saves = (1 + function.saves as usize).min(m.kept.len());
            (saves, self.unit.begin_c(name.into(), entries.compiled, saves, function.frame))
        } else {
            (1, self.unit.begin_c(format!("dispatch_{name}"), entries.interpreted, 1, 0))
        };
        self.unit.mov(self.jitframe, m.args[0]);
        m.kept[1..saves].iter().for_each(|reg| self.unit.add(*reg, m.sp, 16));
        let takes_up = self.form == Form::Interpreter && self.choose_start(entries.code_object);
        self.open_scope(function.name);
        self.block(&function.body)?;
        if takes_up {
            let last = self.arrival;
            self.unit.in_part(Part::OutOfLine, |unit| [Op::Label(last), Op::Trap].map(|op| unit.emit(op)));
        }
        self.at_line(function.line);
        self.emit(Op::Label(self.exit));
        if self.function_has(Event::Returns) || self.function_has(Event::Throws) {
            self.unit.program.origin.role = Role::Changes(Change::Finishes);
            self.set_descr(self.unit.done);
            self.unit.program.origin.role = Role::Body;
        }
        self.emit(Op::Label(self.pause));
        self.close_scope(0);
        self.unit.end_c(saves, Some(Change::Leaves), back);
        Ok(())
    }

    /// Goes on to the tests for where to take up, unless the function is starting. Returns
    /// whether there are any.
    fn choose_start(&mut self, code_object: u32) -> bool {
        let takes_up = self.function.statements().any(|statement| {
            self.unit.guards.iter().any(|guard| guard.site == statement.site)
                || (matches!(statement.action, Action::Suspend) && self.happens(statement, Event::Starts))
        });
        if takes_up {
            let [descr, _] = self.scratch();
            self.unit.load(descr, self.jitframe, self.unit.m.offset(Field::Descr));
            self.unit.branch(descr, Test::NotEqual, Operand::Number(code_object), self.arrival);
        }
        takes_up
    }

    fn set_descr(&mut self, descr: u32) {
        let [reg, _] = self.scratch();
        self.emit(Op::Constant { to: reg, value: descr });
        self.unit.store(reg, self.jitframe, self.unit.m.offset(Field::Descr));
    }

    /// Adds code that is out of line.
    fn aside(&mut self, emit: impl FnOnce(&mut Self)) {
        let back = self.unit.switch_part(Part::OutOfLine);
        emit(self);
        self.unit.switch(back);
    }

    /// Makes this the place at which the guards of `site` go on.
    pub fn take_up(&mut self, site: Site) {
        for index in 0..self.unit.guards.len() {
            let guard = &self.unit.guards[index];
            if guard.site == site {
                self.take_up_at(guard.descr, guard.patch.map(|_| Routine::CompileBridge(index)));
            }
        }
    }

    /// As the blackhole interpreter does, it gives the inlined functions their CODE entries
    /// again, oldest first. Then it may call `then`.
    fn take_up_at(&mut self, descr: u32, then: Option<Routine>) {
        let (here, next) = (self.unit.program.here(), self.unit.program.new_label());
        self.aside(|body| {
            let (test, scope) =
                (std::mem::replace(&mut body.arrival, next), body.unit.program.origin.scope.take());
            body.emit(Op::Label(test));
            body.unit.branch(body.scratch()[0], Test::NotEqual, Operand::Number(descr), next);
            body.unit.program.origin.scope = scope;
            body.unit.program.origin.uncarried = body.inlined();
            for level in 1..body.stack.len() {
                body.link_code(body.stack[level]);
                body.unit.program.origin.uncarried -= 1;
                body.unit.claim_code();
            }
            then.into_iter().for_each(|routine| body.call_routine(routine));
            body.emit(Op::Jump(here));
        });
    }

    fn link_code(&mut self, id: u32) {
        self.emit(Op::Constant { to: self.unit.m.args[3], value: id });
        self.unit.link_code(None);
    }

    /// The function is on the call path from the store that publishes its entry to the one that
    /// withdraws it.
    pub fn interpret_inline(&mut self, statement: &Statement, name: Name) -> Result<(), CaseError> {
        let starts = self.happens(statement, Event::Starts);
        if starts {
            self.link_code(unique_id(name));
        }
        self.open_scope(name);
        if starts {
            self.unit.claim_code();
        }
        let [landing, exit] = [(); 2].map(|()| self.unit.program.new_label());
        let outer =
            [std::mem::replace(&mut self.landing.0, landing), std::mem::replace(&mut self.exit, exit)];
        self.block(statement.action.blocks()[0])?;
        [self.landing.0, self.exit] = outer;
        for (event, from, to) in [(Event::Throws, landing, outer[0]), (Event::Returns, exit, outer[1])] {
            if self.happens(statement, event) {
                self.aside(|body| body.leave_code(statement, Some([from, to])));
            }
        }
        if self.happens(statement, Event::Ends) {
            let origin = self.unit.program.origin;
            self.leave_code(statement, None);
            self.unit.program.origin = origin;
        }
        self.close_scope(statement.line);
        Ok(())
    }

    /// Withdraws the newest entry, on the way from one label to another or in line.
    fn leave_code(&mut self, statement: &Statement, way: Option<[Label; 2]>) {
        way.iter().for_each(|[from, _]| self.emit(Op::Label(*from)));
        self.unit.unlink_code(None);
        self.unit.program.close_scope();
        self.at_line(statement.line);
        self.unit.release_code();
        way.iter().for_each(|[_, to]| self.emit(Op::Jump(*to)));
    }

    /// Returns to the portal, which calls the trace of a loop, once that has had its rounds here.
    pub fn enter_trace_when_hot(&mut self, statement: &Statement, counter: Counter) {
        let (&Action::Loop { count, osr: Some(osr), .. }, Counter::Slot((base, offset))) =
            (&statement.action, counter)
        else {
            return;
        };
        let ([left, _], hot) = (self.scratch(), self.unit.program.new_label());
        self.unit.load(left, base, offset);
        self.unit.branch(left, Test::Equal, Operand::Number(count - osr.rounds), hot);
        self.aside(|body| {
            body.emit(Op::Label(hot));
            body.set_descr(body.unit.loop_entries[&statement.site]);
            body.emit(Op::Jump(body.pause));
        });
    }

    pub fn yield_from_interpreter(&mut self) {
        let descr = self.unit.heap.add(&[self.unit.address(self.unit.entries[self.index].interpreted)]);
        self.set_descr(descr);
        self.emit(Op::Jump(self.pause));
        self.take_up_at(descr, None);
    }
}
