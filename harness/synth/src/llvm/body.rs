//! Lowers one function, statement by statement.

use framecheck_recording::{Arch, RecordKind};
use gimli::write::CallFrameInstruction as Cfi;

use super::convention::Convention;
use super::frame::{Frame, Home};
use super::lower::{Compiled, Lowering};
use super::needs::Needs;
use super::prologue::FrameCode;
use super::safepoints::{Live, Record, Situation};
use crate::case::{Action, Event, Function, Held, Statement, Tier, Way, leaves};
use crate::emit::{Label, Op, Origin, Program, Reg, Test};
use crate::flow::{Counter, Flow, check_size, sleep_for};
use crate::{Case, CaseError, LogicalFrame, Role};

/// What is to follow the rest of a function.
#[derive(Default)]
struct Cold {
    ops: Vec<(Op, Origin)>,
    rows: Vec<(Label, Cfi)>,
    records: Vec<Record>,
}

/// The state within one function.
pub(super) struct Body<'l, 'a> {
    shared: &'l mut Lowering<'a>,
    compiled: Compiled,
    frame: Frame,
    /// The prologue has run.
    framed: bool,
    /// It has no stack map records.
    is_native: bool,
    logical: Vec<LogicalFrame>,
    live: Vec<(usize, Live)>,
    registers_in_use: u32,
    slots_in_use: u32,
    /// `None` within a cold block.
    cold: Option<Cold>,
}

impl<'l, 'a> Body<'l, 'a> {
    pub fn lower(shared: &'l mut Lowering<'a>, index: usize, function: &Function) -> Result<(), CaseError> {
        let frame = Frame::plan(Convention::of(shared.arch), function);
        let mut compiled = shared.begin(
            shared.case.name(function.name),
            shared.entries[index],
            function.unwind_table,
            function.thumb && shared.arch == Arch::Arm,
        );
        compiled.body = (function.unwind_table && shared.arch == Arch::Arm).then(|| frame.body());
        compiled.stack_size = frame.stack_size();
        let mut body = Self {
            shared,
            compiled,
            frame,
            framed: false,
            is_native: function.tier == Tier::Native,
            logical: vec![LogicalFrame { name: function.name, line: 0 }],
            live: Vec::new(),
            registers_in_use: 0,
            slots_in_use: 0,
            cold: Some(Cold::default()),
        };
        body.program().open_scope(function.name, function.name.id());

        let frameless = |statement: &&Statement| {
            function.shrink_wrap && Needs::of(std::slice::from_ref(statement)) == Needs::default()
        };
        let (early, rest) = function.body.split_at(function.body.iter().take_while(frameless).count());
        body.block(early)?;
        if !leaves(early) {
            body.at_line(function.line);
            body.enter();
            body.block(rest)?;
            if !leaves(rest) {
                body.at_line(function.line);
                body.leave(Op::Return);
            }
        }
        let cold = body.cold.take().unwrap_or_default();
        body.program().append(cold.ops);
        body.compiled.frames.rows.extend(cold.rows);
        body.compiled.records.extend(cold.records);
        body.program().close_scope();
        body.shared.end(body.compiled);
        Ok(())
    }

    fn frame_code(&mut self) -> FrameCode<'_> {
        FrameCode {
            program: &mut self.shared.out.program,
            rows: &mut self.compiled.frames.rows,
            frame: &self.frame,
        }
    }

    fn enter(&mut self) {
        self.program().origin.role = Role::Prologue;
        self.frame_code().prologue();
        self.program().origin.role = Role::Body;
        self.framed = true;
        // Junk that looks like a frame pointer.
        for (to, index) in self.frame.junk.clone().into_iter().zip(1..) {
            self.emit(Op::Add { to, from: self.frame.convention.sp, amount: 16 * index });
        }
        if let Some(locals) = self.frame.locals {
            self.store(self.frame.convention.scratch[0], locals);
        }
    }

    fn leave(&mut self, exit: Op) {
        self.program().origin.role = Role::Epilogue;
        if self.framed {
            self.frame_code().epilogue(exit)
        } else {
            self.emit(exit)
        }
        self.program().origin.role = Role::Body;
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), CaseError> {
        let spare = self.frame.convention.spare;
        match statement.action {
            Action::Work(count) => self.work(count),
            Action::Inline { name, ref body } => {
                self.logical.push(LogicalFrame { name, line: 0 });
                self.inline(name, name.id(), body)?;
                self.logical.pop();
            }
            Action::Loop { count: 0, .. } | Action::Interrupt | Action::Unreachable => {}
            Action::Exit => {
                self.emit(Op::Exit);
                if self.shared.case.profile.is_reached(statement.site) {
                    self.shared.out.exit = Some(self.program().here());
                }
            }
            Action::Loop { count, .. } => {
                let counter = match self.take_register() {
                    Home::Register(reg) => Counter::Register(reg),
                    Home::Slot(slot) => Counter::Slot(self.frame.slot(slot, 0)),
                };
                let again = self.program().new_label();
                self.repeat(statement, count, counter, again)?;
                self.registers_in_use -= 1;
            }
            Action::If { counter, condition, .. } => self.choose(statement, counter, condition)?,
            Action::Hold { ref values, ref body } => self.hold(values, body)?,
            Action::Call { callee, way, args } => self.call(self.shared.entries[callee], way, args),
            Action::TailCall { callee, indirect: false } => self.leave(Op::Jump(self.shared.entries[callee])),
            Action::TailCall { callee, indirect: true } => {
                self.emit(Op::AddressOf { to: spare, label: self.shared.entries[callee] });
                self.leave(Op::JumpTo(spare));
            }
            Action::Return => self.leave(Op::Return),
            Action::Alloca(bytes) => self.alloca(bytes),
            Action::Sleep(milliseconds) => {
                let offset = self.add_data(&sleep_for(milliseconds));
                self.emit(Op::Sleep { timespec: self.shared.case.bases.data as u32 + offset as u32 });
            }
            Action::Safepoint => {
                let at = self.program().here();
                self.record(RecordKind::Stackmap, at, vec![(at, false)], 0);
                self.emit(Op::Nop);
            }
            Action::Enter(_)
            | Action::Copy(_)
            | Action::Fill(_)
            | Action::Try { .. }
            | Action::Throw { .. }
            | Action::Deoptimise
            | Action::Invalidate
            | Action::Suspend
            | Action::Bridge { .. }
            | Action::Compile(_)
            | Action::Free(_) => {
                unreachable!("the case is not applicable")
            }
        }
        Ok(())
    }

    fn store(&mut self, from: Reg, slot: u32) {
        let (base, offset) = self.frame.slot(slot, 0);
        self.emit(Op::Store { from, base, offset });
    }

    fn take_register(&mut self) -> Home {
        self.registers_in_use += 1;
        self.frame.register(self.registers_in_use - 1)
    }

    fn take_slot(&mut self) -> u32 {
        self.slots_in_use += 1;
        self.slots_in_use - 1
    }

    /// Computes a value in a register with `compute`, and keeps it in `home`.
    fn keep(&mut self, home: Home, compute: impl FnOnce(&mut Self, Reg)) -> Reg {
        let reg = match home {
            Home::Register(reg) => reg,
            Home::Slot(_) => self.frame.convention.scratch[0],
        };
        compute(self, reg);
        if let Home::Slot(slot) = home {
            self.store(reg, slot);
        }
        reg
    }

    /// Adds words to the data, and returns the offset of the first.
    fn add_data(&mut self, words: &[u32]) -> usize {
        let (offset, size) = (self.shared.out.data.len(), self.shared.arch.word());
        self.shared
            .out
            .data
            .extend(words.iter().flat_map(|word| u64::from(*word).to_le_bytes().into_iter().take(size)));
        offset
    }

    /// The size comes from memory, so that the code does not show it.
    fn alloca(&mut self, bytes: u32) {
        let Convention { sp, stack_alignment, .. } = self.frame.convention;
        let offset = self.add_data(&[bytes.next_multiple_of(stack_alignment)]);
        let [size, top] = self.load_data(offset as u32);
        self.emit(Op::Add { to: top, from: sp, amount: 0 });
        self.emit(Op::Subtract { to: top, right: size });
        self.emit(Op::Add { to: sp, from: top, amount: 0 });
    }

    /// Emits `to = from + amount` as the making of a held value.
    fn put(&mut self, value: u32, to: Reg, (from, amount): (Reg, i32)) {
        let origin = Origin { puts: Some((value, to.into())), ..self.program().origin };
        self.program().emit_from(Op::Add { to, from, amount }, origin);
    }

    /// Makes a value that no other `hold` and no other live activation has.
    fn fresh_value(&mut self, home: Home) -> u32 {
        let value = self.program().next_serial();
        self.keep(home, |this, to| {
            this.put(value, to, (this.frame.convention.sp, (value << 1 | 1).cast_signed()))
        });
        value
    }

    fn hold(&mut self, values: &[Held], body: &[Statement]) -> Result<(), CaseError> {
        let before = (self.live.len(), self.registers_in_use, self.slots_in_use);
        for held in values {
            let mut in_slot = || {
                let slot = self.take_slot();
                (slot, self.fresh_value(Home::Slot(slot)))
            };
            let live = match *held {
                Held::Constant(value) => Live::Constant(value),
                Held::Pointer => Live::Pointer([in_slot(), in_slot()]),
                Held::Slot => {
                    let (slot, value) = in_slot();
                    Live::Value(Home::Slot(slot), value)
                }
                Held::Register => {
                    let home = self.take_register();
                    Live::Value(home, self.fresh_value(home))
                }
                Held::Address => {
                    let (slot, value) = (self.take_slot(), self.program().next_serial());
                    self.put(value, self.frame.convention.scratch[0], self.frame.slot(slot, 0));
                    Live::Address(slot, value)
                }
            };
            self.live.push((self.logical.len() - 1, live));
        }
        self.block(body)?;
        self.live.truncate(before.0);
        (self.registers_in_use, self.slots_in_use) = (before.1, before.2);
        Ok(())
    }

    /// Puts `args` words on the stack, and returns how far that lowered it.
    ///
    /// x86_64 pushes them around the call, so the stack map's frame size is too
    /// small there, as it is in llc's.
    fn pass_arguments(&mut self, args: u32) -> u32 {
        let Convention { word, stack_alignment, sp, link, scratch: [scratch, _], .. } = self.frame.convention;
        let pushed =
            if self.frame.outgoing > 0 { 0 } else { (args * word).next_multiple_of(stack_alignment) };
        let bottom = self.frame.depth() + pushed;
        let by_push = if link.is_none() { args * word } else { 0 };
        self.frame_code().move_sp(bottom - pushed, bottom - by_push);
        for offset in (0..args).rev().map(|index| index * word) {
            if by_push == 0 {
                self.emit(Op::Store { from: scratch, base: sp, offset: offset.cast_signed() });
            } else {
                self.emit(Op::Push { registers: vec![scratch], bytes: word, offset: 0 });
                self.frame_code().moved_to(bottom - offset);
            }
        }
        pushed
    }

    fn call(&mut self, callee: Label, way: Way, args: u32) {
        let (depth, pushed, scratch) =
            (self.frame.depth(), self.pass_arguments(args), self.frame.convention.scratch[0]);
        let start = self.program().here();
        match way {
            Way::Direct | Way::Continuing => self.emit(Op::Call(callee)),
            Way::Patchable => self.emit(Op::PatchableCall(callee)),
            Way::Indirect | Way::Via(_) => {
                self.emit(Op::AddressOf { to: scratch, label: callee });
                self.emit(Op::CallTo(scratch));
            }
        }
        let back = self.program().here();
        self.compiled.return_addresses.push(back);
        if way == Way::Patchable {
            self.record(RecordKind::Patchpoint, start, vec![(start, false), (back, true)], pushed);
        } else {
            self.record(RecordKind::Statepoint, back, vec![(back, true)], pushed);
        }
        self.frame_code().move_sp(depth + pushed, depth);
    }

    fn record(&mut self, kind: RecordKind, at: Label, describes: Vec<(Label, bool)>, pushed: u32) {
        if self.is_native {
            return;
        }
        let id = self.program().next_serial().into();
        let situation = Situation { frame: &self.frame, logical: &self.logical, live: &self.live, pushed };
        let record = situation.record(id, kind, at, describes);
        self.shared.locations += record.locations.len();
        self.compiled.records.push(record);
    }
}

impl Flow for Body<'_, '_> {
    fn program(&mut self) -> &mut Program {
        &mut self.shared.out.program
    }

    fn case(&self) -> &Case {
        self.shared.case
    }

    fn first_block(&mut self, statement: &Statement) -> Result<(), CaseError> {
        let [block, _] = statement.action.blocks();
        let Some(mut cold) =
            self.cold.take_if(|_| matches!(statement.action, Action::If { is_cold: true, .. }))
        else {
            return self.block(block);
        };
        let [start, back] = [(); 2].map(|()| self.program().new_label());
        self.emit(Op::Jump(start));
        let (ops, rows, records) =
            (self.program().len(), self.compiled.frames.rows.len(), self.compiled.records.len());
        self.emit(Op::Label(start));
        self.block(block)?;
        if !leaves(block) {
            self.at_line(statement.line);
            self.emit(Op::Jump(back));
        }
        cold.ops.extend(self.program().split_off(ops));
        cold.rows.extend(self.compiled.frames.rows.split_off(rows));
        cold.records.extend(self.compiled.records.split_off(records));
        self.cold = Some(cold);
        self.emit(Op::Label(back));
        Ok(())
    }

    fn arch(&self) -> Arch {
        self.shared.arch
    }

    fn scratch(&self) -> [Reg; 2] {
        self.frame.convention.scratch
    }

    fn at_line(&mut self, line: u32) {
        self.program().origin.line = line;
        if let Some(innermost) = self.logical.last_mut() {
            innermost.line = line;
        }
    }

    /// llc has no profile, and drops only what no path reaches.
    fn happens(&self, statement: &Statement, event: Event) -> bool {
        event != Event::Ends || !leaves(statement.action.blocks()[0])
    }

    fn lower_statement(&mut self, statement: &Statement) -> Result<(), CaseError> {
        self.statement(statement)?;
        let cold = self.cold.as_ref().map_or(0, |cold| cold.ops.len());
        check_size(self.shared.case, statement, self.shared.out.program.len() + cold + self.shared.locations)
    }

    /// On arm, an epilogue may be made of conditional instructions.
    fn return_if(&mut self, test: Test) -> bool {
        if self.shared.arch != Arch::Arm || (self.framed && !self.frame.is_fixed()) {
            return false;
        }
        let first = self.program().len();
        self.leave(Op::Return);
        self.program().make_conditional(first, test)
    }
}
