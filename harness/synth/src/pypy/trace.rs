//! A function as a loop and its bridges.

use framecheck_recording::Arch;

use super::body::{Body, Target};
use super::codemap::{Block, Owner};
use super::runtime::Routine;
use super::unit::{Guard, Kind, Part, unique_id};
use crate::case::{Action, Event, Mode, Site, Statement};
use crate::emit::{Label, Masm, Op, Operand, Reg, Test};
use crate::flow::Flow;
use crate::{CaseError, Change, Name, Role};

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
        let block = Block::new(owner, entry, self.is_long());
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

    /// Ends the trace with the way out of the function, if it needs one. The root's record stops
    /// ahead of that.
    fn close_trace(&mut self, falls_through: bool) {
        if !falls_through && !self.used.contains(&self.exit) {
            return self.emit(Op::Trap);
        }
        self.emit(Op::Label(self.exit));
        self.unit.block().leave_portal_frame(self.exit);
        (1..self.stack.len()).for_each(|_| self.unit.program.close_scope());
        self.at_line(self.function.line);
        self.unit.finish(self.unit.done, [Change::Finishes, Change::Leaves].map(Some));
    }

    /// How many inlined functions are open. The codemap lacks them in code that is out of line.
    pub fn inlined(&self) -> u16 {
        self.stack.len() as u16 - 1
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
        let uncarried = self.inlined();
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
        let (at, uncarried) = (self.unit.program.new_label(), self.inlined());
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
        let uncarried = if self.unit.m.arch == Arch::X86_64 { 0 } else { self.inlined() };
        let (name, start) = (format!("patch of guard {}", self.name()), self.unit.program.new_label());
        let (back, patch) = (self.unit.begin(name, Kind::Patch(at), start), self.unit.piece());
        self.unit.guards.last_mut().into_iter().for_each(|guard| guard.patch = Some(patch));
        self.unit.program.origin.uncarried = uncarried;
        self.unit.jump_to_bridge(at, bridge);
        self.unit.end(back);
    }

    /// Adds the guard of a `bridge`. Returns the owner of the code at `entry`, if that ever runs.
    fn guard_bridge(&mut self, statement: &Statement, entry: Label) -> Option<Owner> {
        let owner = self.unit.block().owner;
        let at =
            self.happens(statement, Event::Deoptimises).then(|| self.guard(statement.site, self.jitframe));
        if !self.happens(statement, Event::Holds) {
            return None;
        }
        let Some(at) = at else {
            self.patched_guard(entry);
            return Some(owner);
        };
        self.patch_guard(at, entry);
        Some(Owner { guard: Some(self.unit.guards.len() - 1), ..owner })
    }

    pub fn bridge(&mut self, statement: &Statement, guard_in: Option<Name>) -> Result<(), CaseError> {
        let entry = self.unit.program.new_label();
        guard_in.into_iter().for_each(|name| self.enter_inline(name));
        // It inherits the records at its guard. Only x86_64's are PyPy's own, and so out of step.
        let at_guard = self.stack.clone();
        let owner = self.guard_bridge(statement, entry);
        guard_in.into_iter().for_each(|_| self.leave_inline(statement.line));
        let Some(owner) = owner else { return Ok(()) };
        let inherited = if self.unit.m.arch == Arch::X86_64 { &at_guard } else { &self.stack };

        let rejoin = (self.unit.program.here(), self.unit.piece());
        let name = format!("bridge {}:{}", self.name(), statement.line);
        let back = self.unit.begin_block(name, Block::new(owner, entry, self.is_long()), inherited);
        let exit = std::mem::replace(&mut self.exit, self.unit.program.new_label());
        // `_check_frame_depth`, without its slow path. So only inherited records start at offset 0.
        self.emit(Op::Compare(self.jitframe, Operand::Number(0)));
        self.block(statement.action.blocks()[0])?;
        self.close_bridge(statement, rejoin);
        self.exit = exit;
        self.unit.end_block(0, back);
        Ok(())
    }

    /// A real trace has left all inlined functions by its closing jump, so their records stop
    /// there even if this one jumps back into them.
    fn close_bridge(&mut self, statement: &Statement, rejoin: Target) {
        let (stop, ends) = (self.unit.program.here(), self.happens(statement, Event::Ends));
        (1..self.stack.len()).for_each(|_| self.unit.block().leave_portal_frame(stop));
        self.at_line(statement.line);
        if ends {
            self.unit.program.origin.uncarried = self.inlined();
            self.jump(rejoin);
            self.unit.program.origin.uncarried = 0;
        }
        if !ends || self.used.contains(&self.exit) {
            self.close_trace(false);
        }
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
