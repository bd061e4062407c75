//! Lowers one function of a case, as Dart or as C.

use framecheck_recording::Arch;

use super::Version;
use super::stubs::Stub;
use super::unit::{CallSite, Entries, Field, Piece, Region, Unit};
use super::vm::RuntimeEntry;
use crate::case::{Action, Event, Function, Mode, Statement, loop_depth, statements};
use crate::emit::{Label, Masm, Op, Operand, Origin, Program, Reg, Test};
use crate::flow::{Counter, Flow, check_size};
use crate::{Case, CaseError, Role, native};

/// What the monomorphic entry takes every receiver's class to be.
pub(super) const CLASS_ID: u32 = 2;
/// A frame is copied word by word at each suspension, so one that suspends gets no more
/// locals than this.
const LARGEST_SUSPENDED_LOCALS: u32 = 64;

/// When a function has a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Native,
    Framed,
    /// It builds one only around a call, if it makes any.
    Frameless,
}

/// What comes of running off the code so far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tail {
    Open,
    /// It ends in a call that never returns. A trap must part that from any more code.
    Call,
    Closed,
}

pub(super) struct Body<'a, 'b> {
    pub unit: &'a mut Unit<'b>,
    pub piece: Piece,
    pub shape: Shape,
    pub tail: Tail,
    /// The innermost handler around the code.
    pub handler: Option<Label>,
    /// Bytes below the frame pointer.
    size: u32,
    suspends: bool,
    /// Slots in use. In a function that suspends, the first is for its state.
    slots: i32,
    /// Stack checks: where each goes, and where it comes back if it is ever taken.
    slow_paths: Vec<(Label, Option<Label>, Origin)>,
}

fn shape_of(function: &Function) -> Shape {
    let needs_frame = statements(&function.body).any(|it| match it.action {
        Action::Loop { .. }
        | Action::Try { .. }
        | Action::Suspend
        | Action::Safepoint
        | Action::Interrupt => true,
        Action::Call { .. } | Action::Sleep(_) | Action::Throw { .. } => !function.shrink_wrap,
        _ => false,
    });
    let wants_frame = !function.shrink_wrap && (function.frame > 0 || function.frame_pointer);
    if needs_frame || wants_frame { Shape::Framed } else { Shape::Frameless }
}

impl<'a, 'b> Body<'a, 'b> {
    pub fn lower(unit: &'a mut Unit<'b>, index: usize) -> Result<(), CaseError> {
        let (case, entries) = (unit.case, unit.entries[index]);
        let function = &case.functions[index];
        let shape = if unit.is_native(index) { Shape::Native } else { shape_of(function) };
        let region = if shape == Shape::Native { Region::Native } else { Region::Functions };
        let start = unit.program.new_label();
        let mut piece = unit.begin(case.name(function.name), region, start);
        unit.program.open_scope(function.name, function.name.id());
        (piece.scope, unit.program.origin.line) = (unit.program.origin.scope, function.line);
        let suspends = statements(&function.body).any(|it| matches!(it.action, Action::Suspend));
        let (tail, slow_paths) = (Tail::Open, Vec::new());
        let mut body = Self {
            unit,
            piece,
            shape,
            tail,
            handler: None,
            size: 0,
            suspends,
            slots: suspends.into(),
            slow_paths,
        };
        body.prologue(function, entries);
        body.block(&function.body)?;
        body.at_line(function.line);
        if case.profile.has(function.site, Mode::Compiled, Event::Ends) {
            body.epilogue();
        }
        body.finish();
        Ok(())
    }

    fn frame_size(&self, function: &Function) -> u32 {
        let args = statements(&function.body).map(|it| match it.action {
            Action::Call { args, .. } if self.unit.version == Version::Three => args,
            _ => 0,
        });
        let own_slots = loop_depth(&function.body) + u32::from(self.suspends);
        let words = own_slots + args.max().unwrap_or(0);
        let locals =
            if self.suspends { function.frame.min(LARGEST_SUSPENDED_LOCALS) } else { function.frame };
        let word = self.unit.m.word.cast_unsigned();
        (locals + words * word).next_multiple_of(if self.shape == Shape::Native { 16 } else { word })
    }

    fn prologue(&mut self, function: &Function, entries: Entries) {
        self.unit.program.origin.role = Role::Prologue;
        if let Some(entry) = entries.monomorphic.filter(|_| self.shape != Shape::Native) {
            self.monomorphic_entry(entry);
        }
        self.emit(Op::Label(entries.normal));
        self.size = self.frame_size(function);
        match self.shape {
            Shape::Native => {
                native::enter(&mut self.unit.program, self.unit.m.arch, &mut self.piece.frames, self.size)
            }
            Shape::Framed => {
                self.unit.enter_frame();
                self.unit.reserve(self.unit.m.sp, self.size);
                if statements(&function.body).any(|it| matches!(it.action, Action::Call { .. })) {
                    self.check_stack(false);
                }
            }
            Shape::Frameless => {}
        }
        if self.suspends {
            self.unit.largest_suspended = self.unit.largest_suspended.max(self.size);
        }
        self.unit.program.origin.role = Role::Body;
    }

    /// The check of the receiver's class, with the lengths that put the normal entry at 22, 24
    /// and 16 bytes. The jump for a miss comes first, but on arm it is conditional.
    fn monomorphic_entry(&mut self, entry: Label) {
        let (unit, miss) = (&mut *self.unit, self.piece.frames.start);
        let (m, stub) = (unit.m, unit.stub(Stub::SwitchableCallMiss));
        let (class, jump) = (m.scratch[0], Op::JumpVia(m.thread, unit.offset(Field::CallMissEntry)));
        unit.initialise(Field::CallMissEntry, stub);
        match m.arch {
            Arch::X86_64 => {
                unit.emit(jump.clone());
                let padding = Origin { role: Role::Padding, ..unit.program.origin };
                unit.program.emit_from(Op::Encoded(vec![0x90]), padding);
            }
            Arch::Aarch64 => {
                unit.get(class, Field::CallMissEntry);
                unit.emit(Op::JumpTo(class));
            }
            Arch::Arm => {}
        }
        unit.emit(Op::Label(entry));
        if m.arch == Arch::X86_64 {
            // mov eax, CLASS_ID
            unit.emit(Op::Encoded([&[0xb8], &CLASS_ID.to_le_bytes()[..]].concat()));
        } else {
            unit.emit(Op::Constant { to: class, value: CLASS_ID - 1 });
            unit.add(class, class, 1);
        }
        unit.emit(Op::Compare(class, Operand::Register(m.data)));
        unit.emit(match m.arch {
            Arch::Arm => Op::Conditionally(Test::NotEqual, vec![jump]),
            _ => Op::Branch(Test::NotEqual, miss),
        });
    }

    fn epilogue(&mut self) {
        self.unit.program.origin.role = Role::Epilogue;
        match self.shape {
            Shape::Native => native::leave(&mut self.unit.program, self.unit.m.arch, &mut self.piece.frames),
            Shape::Framed if self.suspends => {
                let stub = self.unit.stub(Stub::ReturnAsync);
                self.emit(Op::Jump(stub));
            }
            Shape::Framed => self.unit.leave_frame_and_return(),
            Shape::Frameless => self.emit(Op::Return),
        }
        (self.unit.program.origin.role, self.tail) = (Role::Body, Tail::Closed);
    }

    /// The check for an overflow, which also serves the VM's requests.
    fn check_stack(&mut self, is_taken: bool) {
        let (m, unit) = (self.unit.m, &mut *self.unit);
        let (slow_path, back) = (unit.program.new_label(), unit.program.new_label());
        let limit = if m.arch == Arch::X86_64 {
            Operand::Memory(m.thread, unit.offset(Field::StackLimit))
        } else {
            unit.get(m.scratch[0], Field::StackLimit);
            Operand::Register(m.scratch[0])
        };
        unit.branch(m.sp, Test::AtMost, limit, slow_path);
        unit.emit(Op::Label(back));
        self.slow_paths.push((slow_path, is_taken.then_some(back), unit.program.origin));
    }

    /// Adds the slow paths. A call that never returns may be the last instruction.
    fn finish(mut self) {
        if self.tail == Tail::Open {
            self.trap();
        }
        for (label, back, origin) in std::mem::take(&mut self.slow_paths) {
            self.emit(Op::Label(label));
            self.unit.program.origin = origin;
            let Some(back) = back else {
                self.trap();
                continue;
            };
            let stub = self.unit.stub(Stub::StackOverflowShared);
            let returns_to = self.unit.call_pooled(stub);
            self.record(returns_to);
            self.emit(Op::Jump(back));
        }
        self.piece.ends_in_call = self.tail == Tail::Call;
        self.unit.end(self.piece);
    }

    pub fn trap(&mut self) {
        if self.tail != Tail::Closed {
            self.unit.emit(Op::Trap);
        }
        self.tail = Tail::Closed;
    }

    /// Notes the source position of a call, which C has no record of.
    pub fn record(&mut self, returns_to: Label) {
        let Origin { scope, line, .. } = self.unit.program.origin;
        if self.shape != Shape::Native {
            self.piece.safepoints.push(CallSite { returns_to, scope, line });
        }
    }

    fn try_catch(&mut self, statement: &Statement) -> Result<(), CaseError> {
        let [body, handler] = statement.action.blocks();
        if !self.happens(statement, Event::Catches) {
            return self.block(body);
        }
        let [entry, end] = [(); 2].map(|()| self.unit.program.new_label());
        let outer = self.handler.replace(entry);
        self.block(body)?;
        self.handler = outer;
        self.at_line(statement.line);
        if self.happens(statement, Event::Ends) {
            self.emit(Op::Jump(end))
        } else {
            self.trap()
        }
        self.emit(Op::Label(entry));
        self.unit.add(self.unit.m.sp, self.unit.m.fp, -self.size.cast_signed());
        self.block(handler)?;
        self.emit(Op::Label(end));
        Ok(())
    }

    fn tail_call(&mut self, callee: usize, indirect: bool) {
        let (target, [reg, _]) = (self.unit.entries[callee].normal, self.scratch());
        if self.shape == Shape::Framed {
            self.unit.leave_frame();
        }
        if indirect {
            self.unit.load_address(reg, target);
        }
        self.emit(if indirect { Op::JumpTo(reg) } else { Op::Jump(target) });
        self.tail = Tail::Closed;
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

    /// On arm, C must preserve the registers that Dart uses for this.
    fn scratch(&self) -> [Reg; 2] {
        if self.shape == Shape::Native {
            [self.unit.m.args[0], self.unit.m.args[1]]
        } else {
            self.unit.m.scratch
        }
    }

    fn happens(&self, statement: &Statement, event: Event) -> bool {
        self.unit.case.profile.has(statement.site, Mode::Compiled, event)
    }

    fn emit(&mut self, op: Op) {
        if self.tail == Tail::Call {
            self.trap();
        }
        self.tail = if matches!(op, Op::Jump(_)) { Tail::Closed } else { Tail::Open };
        self.unit.emit(op);
    }

    fn lower_statement(&mut self, statement: &Statement) -> Result<(), CaseError> {
        if !self.happens(statement, Event::Starts) {
            if self.tail == Tail::Open {
                self.trap();
            }
            return Ok(());
        }
        match &statement.action {
            Action::Work(count) => self.work(*count),
            Action::Inline { name, body } => self.inline(*name, name.id(), body)?,
            Action::Loop { count: 0, .. } => {}
            Action::Loop { count, .. } => {
                self.slots += 1;
                let (slot, again) =
                    ((self.unit.m.fp, -self.slots * self.unit.m.word), self.unit.program.new_label());
                self.repeat(statement, *count, Counter::Slot(slot), again)?;
                self.slots -= 1;
            }
            Action::If { counter, condition, .. } => self.choose(statement, *counter, *condition)?,
            Action::Hold { body, .. } => self.block(body)?,
            Action::Try { .. } => self.try_catch(statement)?,
            Action::Call { callee, way, args } => self.call(statement, *callee, *way, *args),
            Action::TailCall { callee, indirect } => self.tail_call(*callee, *indirect),
            Action::Return => self.epilogue(),
            Action::Sleep(milliseconds) => self.call_c(RuntimeEntry::Sleep(*milliseconds)),
            Action::Safepoint | Action::Interrupt | Action::Copy(_) if self.shape == Shape::Native => {}
            Action::Safepoint | Action::Interrupt => {
                self.unit.set(Field::StackLimit, self.unit.m.sp);
                self.check_stack(true);
            }
            Action::Copy(words) => self.write_barrier(*words),
            Action::Throw { .. } => self.throw(statement),
            Action::Suspend => self.suspend(),
            Action::Alloca(_)
            | Action::Enter(_)
            | Action::Exit
            | Action::Unreachable
            | Action::Fill(_)
            | Action::Deoptimise
            | Action::Invalidate
            | Action::Bridge { .. }
            | Action::Compile(_)
            | Action::Free(_) => unreachable!("not applicable"),
        }
        check_size(self.unit.case, statement, self.unit.program.len())
    }
}
