//! A function as a loop and its bridges.

use framecheck_recording::Arch;

use super::body::Body;
use super::codemap::{Block, Owner};
use super::runtime::Routine;
use super::unit::{Guard, Kind, Part, unique_id};
use crate::case::{Action, Event, Mode, Site, Statement};
use crate::emit::{Label, Op, Operand, Reg, Test};
use crate::flow::Flow;
use crate::{CaseError, Change, Role};

/// The most bytes that `frame=N` adds to a GC table.
const LARGEST_TABLE: u32 = 256;
/// No statement but a `work` or a call with arguments takes more instructions than this.
const LONGEST_STATEMENT: u32 = 64;
/// How many instructions back a load reaches on arm, less a prologue and an epilogue.
const REACH: u32 = 1024 - 2 * LONGEST_STATEMENT;

impl Body<'_, '_> {
    fn name(&self) -> &str {
        self.unit.case.name(self.function.name)
    }

    fn is_long(&self) -> bool {
        let lengths = self.function.statements().map(|statement| match statement.action {
            Action::Work(count) => count,
            Action::Call { args, .. } => LONGEST_STATEMENT + args,
            Action::Inline { .. } | Action::Hold { .. } => 0,
            _ => LONGEST_STATEMENT,
        });
        lengths.fold(0, u32::saturating_add) > REACH
    }

    pub fn lower_loop(&mut self) -> Result<(), CaseError> {
        let (mut name, mut owner) = (format!("loop {}", self.name()), Owner::default());
        let mut entry = self.unit.entries[self.index].compiled;
        if let Mode::Osr(site) = self.mode {
            (name, entry) = (format!("hot {name}"), self.unit.program.new_label());
            let descr = self.unit.heap.add(&[self.unit.address(entry)]);
            self.unit.loop_entries.insert(site, descr);
        } else {
            owner.function = Some(self.index);
        }
        let block = Block::new(owner, entry, self.is_long(), 1);
        let back = self.unit.begin_block(name, block, &[unique_id(self.function.name)]);
        self.open_scope(self.function.name);
        self.at_line(self.function.line);
        self.unit.call_header();
        if self.mode != Mode::Compiled {
            self.emit(Op::Jump(self.arrival));
        }
        self.block(&self.function.body)?;
        self.close_trace(self.function_has(Event::Ends));
        self.unit.end_block(self.function.frame.min(LARGEST_TABLE) + 1, back);
        Ok(())
    }

    /// Ends the trace with the way out of the function, if it needs one. Every record stops
    /// ahead of that.
    fn close_trace(&mut self, falls_through: bool) {
        if !falls_through && !self.used.contains(&self.exit) {
            return self.emit(Op::Trap);
        }
        self.emit(Op::Label(self.exit));
        while self.unit.block().leave_portal_frame(self.exit) {}
        (1..self.stack.len()).for_each(|_| self.unit.program.close_scope());
        self.at_line(self.function.line);
        self.unit.finish(self.unit.done, [Change::Finishes, Change::Leaves].map(Some));
    }

    /// How many of the open functions the codemap lacks in code that is out of line.
    pub fn uncarried_out_of_line(&mut self) -> u16 {
        (self.stack.len() - self.unit.block().carried) as u16
    }

    /// A guard that fails to the interpreter unless `reg` is zero. Returns the place that is
    /// patched to reach a bridge instead.
    pub fn guard(&mut self, site: Site, reg: Reg) -> Label {
        let interpreter = self.unit.entries[self.index].interpreted;
        let descr = self.unit.heap.add(&[self.unit.address(interpreter)]);
        self.unit.guards.push(Guard { site, descr, patch: None });
        self.emit(Op::Compare(reg, Operand::Number(0)));
        let (branch, stub) = (self.unit.program.here(), self.unit.program.new_label());
        self.emit(Op::Branch(Test::NotEqual, stub));
        let uncarried = self.uncarried_out_of_line();
        self.unit.in_part(Part::OutOfLine, |unit| {
            unit.program.origin.uncarried = uncarried;
            unit.emit(Op::Label(stub));
            unit.quick_failure(descr);
        });
        if self.unit.m.arch == Arch::X86_64 { branch } else { stub }
    }

    /// A guard that has had its bridge from the start. Its stub never runs and is left out, but
    /// for its end on aarch64, which follows a call there.
    fn patched_guard(&mut self, bridge: Label) {
        let (at, uncarried) = (self.unit.program.new_label(), self.uncarried_out_of_line());
        self.emit(Op::Compare(self.jitframe, Operand::Number(0)));
        let is_x86 = self.unit.m.arch == Arch::X86_64;
        if !is_x86 {
            self.emit(Op::Branch(Test::NotEqual, at));
        }
        self.unit.in_part(if is_x86 { Part::Main } else { Part::OutOfLine }, |unit| {
            unit.program.origin.uncarried = if is_x86 { 0 } else { uncarried };
            unit.emit(Op::Label(at));
            unit.jump_to_bridge(at, bridge);
            if unit.m.arch == Arch::Aarch64 {
                let recovery = unit.routine(Routine::FailureRecovery);
                unit.program.origin.role = Role::Trap;
                unit.far_call(recovery, None);
            }
        });
    }

    /// Makes the patch that leads the latest guard, at `at`, to `bridge`.
    fn patch_guard(&mut self, at: Label, bridge: Label) {
        let uncarried = if self.unit.m.arch == Arch::X86_64 { 0 } else { self.uncarried_out_of_line() };
        let (name, start) = (format!("patch of guard {}", self.name()), self.unit.program.new_label());
        let (back, patch) = (self.unit.begin(name, Kind::Patch(at), start), self.unit.piece());
        self.unit.guards.last_mut().into_iter().for_each(|guard| guard.patch = Some(patch));
        self.unit.program.origin.uncarried = uncarried;
        self.unit.jump_to_bridge(at, bridge);
        self.unit.end(back);
    }

    pub fn bridge(&mut self, statement: &Statement) -> Result<(), CaseError> {
        let (entry, mut owner) = (self.unit.program.new_label(), self.unit.block().owner);
        let fails = self.happens(statement, Event::Deoptimises);
        let at = fails.then(|| self.guard(statement.site, self.jitframe));
        if !self.happens(statement, Event::Holds) {
            return Ok(());
        }
        if let Some(at) = at {
            owner.guard = Some(self.unit.guards.len() - 1);
            self.patch_guard(at, entry);
        } else {
            self.patched_guard(entry);
        }
        let rejoin = (self.unit.program.here(), self.unit.piece());
        let carried = if self.happens(statement, Event::Returns) { 1 } else { self.stack.len() };
        let (name, is_long) =
            (format!("bridge {}:{}", self.name(), statement.line), self.unit.block().is_long);
        let back = self.unit.begin_block(name, Block::new(owner, entry, is_long, carried), &self.stack);
        let exit = std::mem::replace(&mut self.exit, self.unit.program.new_label());
        self.block(statement.action.blocks()[0])?;
        self.at_line(statement.line);
        let ends = self.happens(statement, Event::Ends);
        if ends {
            self.jump(rejoin);
        }
        if !ends || self.used.contains(&self.exit) {
            self.close_trace(false);
        }
        self.exit = exit;
        self.unit.end_block(0, back);
        Ok(())
    }

    /// A generator's trace finishes at a yield. It is resumed by another, which has a prologue
    /// and jumps back.
    pub fn yield_from_trace(&mut self) {
        let (entry, owner) = (self.unit.program.new_label(), self.unit.block().owner);
        let descr = self.unit.heap.add(&[self.unit.address(entry)]);
        self.unit.finish(descr, [None, Some(Change::Leaves)]);
        let rejoin = (self.unit.program.here(), self.unit.piece());
        let back = self.unit.begin_entry(format!("entry {}", self.name()), owner, entry, self.stack[0]);
        self.unit.call_header();
        self.jump(rejoin);
        self.unit.end_block(16, back);
    }
}
