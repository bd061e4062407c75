//! Lowers one function, statement by statement.

use framecheck_recording::{Arch, RecordKind};

use super::convention::Convention;
use super::frame::{Frame, Home};
use super::lower::{Compiled, Lowering};
use super::needs::Needs;
use super::prologue::FrameCode;
use super::safepoints::{Live, Situation};
use crate::case::{Action, Condition, Function, Held, Statement, Way, leaves};
use crate::elf::DATA_ADDRESS;
use crate::emit::{Label, Op, Operand, Origin, Program, Reg, Test};
use crate::witness::Scope;
use crate::{CaseError, LogicalFrame, Name, Role};

/// The most operations and stack map locations in one image.
const LARGEST: usize = 4_000_000;

/// The state within one function.
pub(super) struct Body<'l, 'a> {
    shared: &'l mut Lowering<'a>,
    compiled: Compiled,
    frame: Frame,
    /// The prologue has run.
    framed: bool,
    logical: Vec<LogicalFrame>,
    live: Vec<(usize, Live)>,
    registers_in_use: u32,
    slots_in_use: u32,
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
            logical: Vec::new(),
            live: Vec::new(),
            registers_in_use: 0,
            slots_in_use: 0,
        };
        body.open_scope(function.name, None);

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
        body.shared.end(body.compiled);
        Ok(())
    }

    fn program(&mut self) -> &mut Program {
        &mut self.shared.out.program
    }

    fn emit(&mut self, op: Op) {
        self.program().emit(op);
    }

    fn frame_code(&mut self) -> FrameCode<'_> {
        FrameCode {
            program: &mut self.shared.out.program,
            rows: &mut self.compiled.frames.rows,
            frame: &self.frame,
        }
    }

    fn at_line(&mut self, line: u32) {
        self.program().origin.line = line;
        if let Some(innermost) = self.logical.last_mut() {
            innermost.line = line;
        }
    }

    fn open_scope(&mut self, name: Name, parent: Option<(usize, u32)>) {
        self.logical.push(LogicalFrame { name, line: 0 });
        self.program().origin.scope = Some(self.shared.out.scopes.len());
        self.shared.out.scopes.push(Scope { name, parent });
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

    fn block(&mut self, block: &[Statement]) -> Result<(), CaseError> {
        for statement in block {
            self.at_line(statement.line);
            self.statement(statement)?;
            if self.shared.out.program.len() + self.shared.locations > LARGEST {
                let message = format!(
                    "the case has more than {LARGEST} instructions and recorded values, which is the limit"
                );
                return Err(self.shared.case.source.error(statement.span, message));
            }
        }
        Ok(())
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), CaseError> {
        let spare = self.frame.convention.spare;
        match statement.action {
            Action::Work(count) => {
                for index in 0..count {
                    let origin = Origin {
                        role: if index == 0 { Role::WorkStart } else { Role::Body },
                        ..self.program().origin
                    };
                    let op = Op::Work(self.shared.next_serial());
                    self.program().emit_from(op, origin);
                }
            }
            Action::Inline { name, ref body } => {
                let outer = self.program().origin.scope;
                self.open_scope(name, outer.map(|outer| (outer, statement.line)));
                self.block(body)?;
                self.logical.pop();
                self.program().origin.scope = outer;
            }
            Action::Loop { count: 0, .. } => {}
            Action::Loop { count, ref body } => self.repeat(statement.line, count, body)?,
            Action::If { counter, condition, ref then, ref otherwise } => {
                self.choose(statement.line, counter, condition, then, otherwise)?
            }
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
                let offset = self.add_data(&[milliseconds / 1000, milliseconds % 1000 * 1_000_000]);
                self.emit(Op::Sleep { timespec: DATA_ADDRESS as u32 + offset as u32 });
            }
            Action::Safepoint => {
                let at = self.program().here();
                self.record(RecordKind::Stackmap, at, vec![(at, false)], 0);
                self.emit(Op::Nop);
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

    fn repeat(&mut self, line: u32, count: u32, body: &[Statement]) -> Result<(), CaseError> {
        let counter = self.take_register();
        self.keep(counter, |this, to| this.emit(Op::Constant { to, value: count }));
        let again = self.program().here();
        self.block(body)?;
        self.registers_in_use -= 1;
        if !leaves(body) {
            self.at_line(line);
            let left = self.keep(counter, |this, to| {
                if let Home::Slot(slot) = counter {
                    let (base, offset) = this.frame.slot(slot, 0);
                    this.emit(Op::Load { to, base, offset });
                }
                this.emit(Op::Add { to, from: to, amount: -1 });
            });
            self.emit(Op::Compare(left, Operand::Number(0)));
            self.emit(Op::Branch(Test::NotEqual, again));
        }
        Ok(())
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

    /// Loads a word of the data into the first scratch register, and leaves its
    /// address in the second.
    fn load_data(&mut self, offset: usize) -> [Reg; 2] {
        let [value, base] = self.frame.convention.scratch;
        self.emit(Op::Constant { to: base, value: DATA_ADDRESS as u32 + offset as u32 });
        self.emit(Op::Load { to: value, base, offset: 0 });
        [value, base]
    }

    fn choose(
        &mut self,
        line: u32,
        counter: usize,
        condition: Condition,
        then: &[Statement],
        otherwise: &[Statement],
    ) -> Result<(), CaseError> {
        let [visit, base] = self.load_data(counter * self.shared.arch.word());
        let save = Op::Store { from: visit, base, offset: 0 };
        self.emit(Op::Add { to: visit, from: visit, amount: 1 });
        self.emit(save.clone());
        let (fails, limit) = match condition {
            Condition::First(limit) => (Test::Above, limit),
            Condition::After(limit) => (Test::AtMost, limit),
            Condition::Every(limit) => (Test::NotEqual, limit),
        };
        self.emit(Op::Compare(visit, Operand::Number(limit)));
        let only_returns = matches!((then, otherwise), ([Statement { action: Action::Return, .. }], []));
        if only_returns && !matches!(condition, Condition::Every(_)) && self.return_if(fails.opposite()) {
            return Ok(());
        }
        let [skip, end] = [(); 2].map(|()| self.program().new_label());
        self.emit(Op::Branch(fails, skip));
        if matches!(condition, Condition::Every(_)) {
            self.emit(Op::Constant { to: visit, value: 0 });
            self.emit(save);
        }
        self.block(then)?;
        if !otherwise.is_empty() && !leaves(then) {
            self.at_line(line);
            self.emit(Op::Jump(end));
        }
        self.emit(Op::Label(skip));
        self.block(otherwise)?;
        self.emit(Op::Label(end));
        Ok(())
    }

    /// On arm, tries to return with conditional instructions instead of a branch.
    fn return_if(&mut self, test: Test) -> bool {
        if self.shared.arch != Arch::Arm || (self.framed && !self.frame.is_fixed()) {
            return false;
        }
        let first = self.program().len();
        self.leave(Op::Return);
        self.program().make_conditional(first, test)
    }

    /// The size comes from memory, so that the code does not show it.
    fn alloca(&mut self, bytes: u32) {
        let Convention { sp, stack_alignment, .. } = self.frame.convention;
        let offset = self.add_data(&[bytes.next_multiple_of(stack_alignment)]);
        let [size, top] = self.load_data(offset);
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
        let value = self.shared.next_serial();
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
                    let (slot, value) = (self.take_slot(), self.shared.next_serial());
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
            Way::Direct => self.emit(Op::Call(callee)),
            Way::Patchable => self.emit(Op::PatchableCall(callee)),
            Way::Indirect => {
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
        let situation = Situation { frame: &self.frame, logical: &self.logical, live: &self.live, pushed };
        let record = situation.record(self.shared.next_serial().into(), kind, at, describes);
        self.shared.locations += record.locations.len();
        self.compiled.records.push(record);
    }
}
