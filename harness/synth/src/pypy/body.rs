//! Lowers one form of a function: as a trace, as the interpreter runs it, or as C.

use framecheck_recording::Arch;

use super::memory::{Field, Global};
use super::runtime::Routine;
use super::unit::{Part, Unit, unique_id};
use crate::case::{Action, Event, Function, Mode, Statement, Tier};
use crate::emit::{Label, Masm, Op, Operand, Program, Reg, Test};
use crate::flow::{Counter, Flow, check_size};
use crate::{Case, CaseError, Name};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Trace,
    Interpreter,
    Native,
}

/// A label, and the piece that it is in.
pub(super) type Target = (Label, usize);

pub(super) struct Body<'a, 'b> {
    pub unit: &'a mut Unit<'b>,
    pub function: &'b Function,
    /// Its position in the case.
    pub index: usize,
    pub mode: Mode,
    pub form: Form,
    /// The register that holds the jitframe.
    pub jitframe: Reg,
    /// The ids of the function and of each open `inline`, oldest first.
    pub stack: Vec<u32>,
    /// Where an exception goes from here, and where a `return` does.
    pub landing: Target,
    pub exit: Label,
    /// Labels that something has jumped to by [`Body::jump`].
    pub used: Vec<Label>,
    /// In a trace, the loop at which the interpreter enters it. In the interpreter, the test
    /// for the next place at which it may take up.
    pub arrival: Label,
    /// The interpreter's way out when the activation has not finished.
    pub pause: Label,
    loops: i32,
}

impl<'a, 'b> Body<'a, 'b> {
    pub fn lower(unit: &'a mut Unit<'b>, index: usize, mode: Mode) -> Result<(), CaseError> {
        let function = &unit.case.functions[index];
        let form = match (function.tier, mode) {
            (Tier::Native, _) => Form::Native,
            (_, Mode::Interpreted) => Form::Interpreter,
            _ => Form::Trace,
        };
        let [exit, arrival, pause] = [(); 3].map(|()| unit.program.new_label());
        let mut body = Self {
            jitframe: if form == Form::Trace { unit.m.fp } else { unit.m.kept[0] },
            landing: (exit, unit.pieces.len()),
            unit,
            function,
            index,
            mode,
            form,
            stack: Vec::new(),
            exit,
            used: Vec::new(),
            arrival,
            pause,
            loops: 0,
        };
        if form == Form::Trace { body.lower_loop() } else { body.lower_c() }
    }

    /// Whether `event` happens to the function as a whole.
    pub fn function_has(&self, event: Event) -> bool {
        self.unit.case.profile.has(self.function.site, self.mode, event)
    }

    /// Gives what follows to `name`. C has no id.
    pub fn open_scope(&mut self, name: Name) {
        let id = if self.form == Form::Native { 0 } else { unique_id(name) };
        self.unit.program.open_scope(name, id.into());
        self.stack.push(id);
    }

    /// Gives it to the caller again, which is at `line`.
    pub fn close_scope(&mut self, line: u32) {
        self.unit.program.close_scope();
        self.stack.pop();
        self.at_line(line);
    }

    pub fn jump(&mut self, (label, piece): Target) {
        self.used.push(label);
        if piece == self.unit.piece() { self.emit(Op::Jump(label)) } else { self.unit.far_jump(label, None) }
    }

    /// Passes on an exception that a call has left pending.
    pub fn check_exception(&mut self) {
        let ([pending, _], (mut target, piece)) = (self.scratch(), self.landing);
        self.used.push(target);
        // A bridge gets to a handler in its loop by a far jump.
        if piece != self.unit.piece() {
            let uncarried = self.inlined();
            target = self.unit.in_part(Part::OutOfLine, |unit| {
                let stub = unit.program.here();
                unit.program.origin.uncarried = uncarried;
                unit.far_jump(target, None);
                stub
            });
        }
        self.unit.get(pending, Global::Exception);
        self.unit.branch(pending, Test::NotEqual, Operand::Number(0), target);
    }

    fn try_catch(&mut self, statement: &Statement) -> Result<(), CaseError> {
        let ([body, handler], catches) = (statement.action.blocks(), self.happens(statement, Event::Catches));
        let [landing, end] = [(); 2].map(|()| self.unit.program.new_label());
        let outer = std::mem::replace(&mut self.landing, (landing, self.unit.piece()));
        self.block(body)?;
        self.landing = outer;
        self.at_line(statement.line);
        if self.happens(statement, Event::Ends) {
            self.emit(Op::Jump(end));
        }
        self.emit(Op::Label(landing));
        if catches {
            self.unit.assign(Global::Exception, 0);
        }
        self.block(handler)?;
        self.emit(Op::Label(end));
        Ok(())
    }

    fn lower_inline(&mut self, statement: &Statement, name: Name) -> Result<(), CaseError> {
        if self.form == Form::Interpreter {
            return self.interpret_inline(statement, name);
        }
        self.enter_inline(name);
        self.block(statement.action.blocks()[0])?;
        self.leave_inline(statement.line);
        Ok(())
    }

    /// Opens a scope, and in a trace a record too.
    pub fn enter_inline(&mut self, name: Name) {
        self.open_scope(name);
        if self.form == Form::Trace {
            let start = self.unit.program.here();
            self.unit.block().enter_portal_frame(unique_id(name), start);
        }
    }

    pub fn leave_inline(&mut self, line: u32) {
        if self.form == Form::Trace {
            let stop = self.unit.program.here();
            self.unit.block().leave_portal_frame(stop);
        }
        self.close_scope(line);
    }

    fn lower_repeat(&mut self, statement: &Statement, count: u32) -> Result<(), CaseError> {
        let slot = self.unit.m.offset(Field::Counters) + self.loops * self.unit.m.word;
        let is_entry = self.mode == Mode::Osr(statement.site);
        let again = if is_entry { self.arrival } else { self.unit.program.new_label() };
        self.loops += 1;
        self.repeat(statement, count, Counter::Slot((self.jitframe, slot)), again)?;
        self.loops -= 1;
        Ok(())
    }

    /// A statement that has no block, and that runs in this form.
    fn simple_statement(&mut self, statement: &Statement) {
        match (&statement.action, self.form) {
            (Action::Work(count), _) => self.work(*count),
            (Action::Return, _) => self.jump((self.exit, self.unit.piece())),
            (Action::Throw { .. }, _) => {
                self.unit.assign(Global::Exception, 1);
                self.jump(self.landing);
            }
            (Action::Invalidate, _) => {
                let callers = self.unit.m.offset(Field::Forced) - self.unit.jitframe_size;
                self.unit.store(self.jitframe, self.jitframe, callers);
            }
            (Action::Sleep(milliseconds), _) => self.call_routine(Routine::Sleep(*milliseconds)),
            (Action::Compile(function), _) => self.call_routine(Routine::CompileLoop(*function)),
            (Action::Free(function), _) => self.call_routine(Routine::FreeLoop(*function)),
            (Action::Safepoint, Form::Trace) => self.cond_call(),
            (Action::Copy(_), Form::Trace) => self.write_barrier(),
            (Action::Interrupt, Form::Trace) => {
                self.unit.assign(Global::StackLength, 0);
                let uncarried = self.inlined();
                self.unit.check_stack(Some(uncarried));
            }
            (Action::Safepoint | Action::Interrupt, _) => self.call_routine(Routine::ActionDispatcher),
            (Action::Copy(_), _) => self.call_routine(Routine::RememberYoungPointer),
            (Action::Deoptimise, Form::Trace) => _ = self.guard(statement.site, self.jitframe),
            (Action::Deoptimise, _) => self.take_up(statement.site),
            (Action::Suspend, Form::Trace) => self.yield_from_trace(),
            (Action::Suspend, _) => self.yield_from_interpreter(),
            _ => unreachable!("the case is not applicable"),
        }
    }
}

impl Flow for Body<'_, '_> {
    fn program(&mut self) -> &mut Program {
        &mut self.unit.program
    }

    fn case(&self) -> &Case {
        self.unit.case
    }

    fn arch(&self) -> Arch {
        self.unit.m.arch
    }

    fn scratch(&self) -> [Reg; 2] {
        self.unit.m.scratch
    }

    fn happens(&self, statement: &Statement, event: Event) -> bool {
        self.unit.case.profile.has(statement.site, self.mode, event)
    }

    fn begin_round(&mut self, statement: &Statement, counter: Counter) {
        if self.happens(statement, Event::Replaced) {
            self.enter_trace_when_hot(statement, counter);
        }
    }

    /// Any form may take up inside a block, so each is visited even if it never starts.
    fn lower_statement(&mut self, statement: &Statement) -> Result<(), CaseError> {
        match statement.action {
            Action::Inline { name, .. } => self.lower_inline(statement, name)?,
            Action::Loop { count: 0, .. } => {}
            Action::Loop { count, .. } => self.lower_repeat(statement, count)?,
            Action::If { counter, condition, .. } => self.choose(statement, counter, condition)?,
            Action::Hold { ref body, .. } => self.block(body)?,
            Action::Try { .. } => self.try_catch(statement)?,
            Action::Bridge { guard_in, .. } if self.form == Form::Trace => {
                self.bridge(statement, guard_in)?
            }
            Action::Bridge { ref body, .. } => {
                self.take_up(statement.site);
                self.block(body)?;
            }
            Action::Call { callee, way, args } => self.call(statement, callee, way, args),
            _ if self.happens(statement, Event::Starts) => self.simple_statement(statement),
            _ => {}
        }
        check_size(self.unit.case, statement, self.unit.program.len())
    }
}
