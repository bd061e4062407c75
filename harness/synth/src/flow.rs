//! Lowers to machine code the statements that are alike in every runtime:
//! `work`, `inline`, `loop` and `if`.
//!
//! The data of an image starts with a word for each `if`, which counts its visits.

use framecheck_recording::Arch;

use crate::case::{Action, Condition, Event, Statement};
use crate::emit::{Label, Op, Operand, Origin, Program, Reg, Test};
use crate::{Case, CaseError, Name, Role};

/// The most operations and recorded values in one image.
const LARGEST: usize = 4_000_000;

/// Where a loop keeps the number of rounds that are left.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Register(Reg),
    /// At a base and an offset.
    Slot((Reg, i32)),
}

/// Fails at `statement` if the image has grown too large.
pub(crate) fn check_size(case: &Case, statement: &Statement, size: usize) -> Result<(), CaseError> {
    if size <= LARGEST {
        return Ok(());
    }
    let message =
        format!("the case has more than {LARGEST} instructions and recorded values, which is the limit");
    Err(case.source.error(statement.span, message))
}

/// The words of a `timespec`.
pub(crate) fn sleep_for(milliseconds: u32) -> [u32; 2] {
    [milliseconds / 1000, milliseconds % 1000 * 1_000_000]
}

/// The comparison of the visit with a limit that skips an `if`'s first block.
pub(crate) fn failing(condition: Condition) -> (Test, u32) {
    match condition {
        Condition::First(limit) => (Test::Above, limit),
        Condition::After(limit) => (Test::AtMost, limit),
        Condition::Every(limit) => (Test::NotEqual, limit),
    }
}

/// A dialect's state within one function.
pub(crate) trait Flow {
    fn program(&mut self) -> &mut Program;

    fn case(&self) -> &Case;

    fn arch(&self) -> Arch;

    /// Registers that are free between statements.
    fn scratch(&self) -> [Reg; 2];

    /// Whether to emit the code that `event` would run.
    fn happens(&self, statement: &Statement, event: Event) -> bool;

    fn lower_statement(&mut self, statement: &Statement) -> Result<(), CaseError>;

    fn at_line(&mut self, line: u32) {
        self.program().origin.line = line;
    }

    /// Returns without a branch if the last comparison passes `test`. Emits
    /// nothing and says so if it cannot.
    fn return_if(&mut self, _test: Test) -> bool {
        false
    }

    /// Adds what each round of a `loop` starts with.
    fn begin_round(&mut self, _statement: &Statement, _counter: Counter) {}

    fn emit(&mut self, op: Op) {
        self.program().emit(op);
    }

    fn block(&mut self, block: &[Statement]) -> Result<(), CaseError> {
        block.iter().try_for_each(|statement| {
            self.at_line(statement.line);
            match statement.action {
                Action::Enter(library) if self.happens(statement, Event::Starts) => {
                    self.enter_library(library)
                }
                _ => self.lower_statement(statement)?,
            }
            Ok(())
        })
    }

    /// Lowers the first block of an `if`.
    fn first_block(&mut self, statement: &Statement) -> Result<(), CaseError> {
        self.block(statement.action.blocks()[0])
    }

    /// Only C does this. In a draft there is no entry yet, so any address of the same length will do.
    fn enter_library(&mut self, library: usize) {
        let (bases, [target, _]) = (&self.case().bases, self.scratch());
        let entry = bases.entries.get(library).copied().unwrap_or(bases.text);
        self.emit(Op::Constant { to: target, value: entry as u32 });
        self.emit(Op::CallTo(target));
    }

    fn work(&mut self, count: u32) {
        for index in 0..count {
            let role = if index == 0 { Role::WorkStart } else { Role::Body };
            let (op, origin) =
                (Op::Work(self.program().next_serial()), Origin { role, ..self.program().origin });
            self.program().emit_from(op, origin);
        }
    }

    fn inline(&mut self, name: Name, id: u64, body: &[Statement]) -> Result<(), CaseError> {
        self.program().open_scope(name, id);
        self.block(body)?;
        self.program().close_scope();
        Ok(())
    }

    /// Lowers a `loop`, and puts the label `again` at the start of its body.
    fn repeat(
        &mut self,
        statement: &Statement,
        count: u32,
        counter: Counter,
        again: Label,
    ) -> Result<(), CaseError> {
        let (left, load, store) = match (counter, self.scratch()[0]) {
            (Counter::Register(reg), _) => (reg, None, None),
            (Counter::Slot((base, offset)), reg) => {
                (reg, Some(Op::Load { to: reg, base, offset }), Some(Op::Store { from: reg, base, offset }))
            }
        };
        if self.happens(statement, Event::Starts) {
            self.emit(Op::Constant { to: left, value: count });
            store.iter().for_each(|op| self.emit(op.clone()));
        }
        self.emit(Op::Label(again));
        self.begin_round(statement, counter);
        self.block(statement.action.blocks()[0])?;
        if self.happens(statement, Event::Ends) {
            self.at_line(statement.line);
            let step = [load, Some(Op::Add { to: left, from: left, amount: -1 }), store];
            step.into_iter().flatten().for_each(|op| self.emit(op));
            self.emit(Op::Compare(left, Operand::Number(0)));
            self.emit(Op::Branch(Test::NotEqual, again));
        }
        Ok(())
    }

    /// Loads a word of the data into the first scratch register, and leaves its
    /// address in the second.
    fn load_data(&mut self, offset: u32) -> [Reg; 2] {
        let [value, base] = self.scratch();
        self.emit(Op::Constant { to: base, value: self.case().bases.data as u32 + offset });
        self.emit(Op::Load { to: value, base, offset: 0 });
        [value, base]
    }

    /// Lowers an `if`.
    fn choose(
        &mut self,
        statement: &Statement,
        counter: usize,
        condition: Condition,
    ) -> Result<(), CaseError> {
        let [then, otherwise] = statement.action.blocks();
        let [skip, end] = [(); 2].map(|()| self.program().new_label());
        if self.happens(statement, Event::Starts) {
            let [visit, base] = self.load_data((counter * self.arch().word()) as u32);
            let (save, (fails, limit)) = (Op::Store { from: visit, base, offset: 0 }, failing(condition));
            self.emit(Op::Add { to: visit, from: visit, amount: 1 });
            self.emit(save.clone());
            self.emit(Op::Compare(visit, Operand::Number(limit)));
            let resets = matches!(condition, Condition::Every(_));
            let only_returns = matches!((then, otherwise), ([Statement { action: Action::Return, .. }], []));
            if only_returns && !resets && self.return_if(fails.opposite()) {
                return Ok(());
            }
            self.emit(Op::Branch(fails, skip));
            if resets && self.happens(statement, Event::Holds) {
                self.emit(Op::Constant { to: visit, value: 0 });
                self.emit(save);
            }
        }
        self.first_block(statement)?;
        if !otherwise.is_empty() && self.happens(statement, Event::Ends) {
            self.at_line(statement.line);
            self.emit(Op::Jump(end));
        }
        self.emit(Op::Label(skip));
        self.block(otherwise)?;
        self.emit(Op::Label(end));
        Ok(())
    }
}
