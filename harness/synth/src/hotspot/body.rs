//! Lowers one function to an nmethod or to C code, statement by statement.

use framecheck_recording::Arch;

use super::bytecode::Place;
use super::jvm::Jvm;
use super::machine::Version;
use super::memory::Word;
use super::nmethod::Nmethod;
use super::routine::Routine;
use super::vm::{CFrame, Table, Vm};
use crate::case::{Action, Event, Function, Mode, Site, Statement, Tier, statements};
use crate::emit::{Label, Masm, Op, Program, Reg};
use crate::flow::{Counter, Flow, check_size};
use crate::{Case, CaseError, Role};

/// `paciaz` and `autiaz`.
const SIGN: u32 = 0xd503_231f;
const AUTHENTICATE: u32 = 0xd503_239f;
/// C2 leaves the bang out of a method that calls nothing, up to this frame size.
const LARGEST_LEAF: i32 = 512;

/// Code that goes after the body.
pub(super) enum SlowPath {
    /// Where it goes on.
    EntryBarrier(Label),
    /// The poll, and whether it is ever armed.
    ReturnPoll(Label, bool),
}

/// The state within one function.
pub(super) struct Body<'j, 'a> {
    pub jvm: &'j mut Jvm<'a>,
    function: &'a Function,
    pub mode: Mode,
    /// Of a native function, only the tier and the frame's size are used.
    pub nmethod: Nmethod,
    /// From the stack pointer: outgoing arguments, the original pc, then these.
    pub counters: i32,
    loops: i32,
    osr_target: Label,
    /// The invokes of the open `inline`s.
    pub callers: Vec<Place>,
    /// Where an exception goes: the way out, then the open `try`s.
    pub handlers: Vec<Label>,
    slow_paths: Vec<(Label, SlowPath)>,
    /// The static call stubs, and their callees.
    pub static_stubs: Vec<(Label, usize)>,
    /// Whether the exception handler runs, and which deopt handlers do.
    pub is_thrown_to: bool,
    pub deopt_handlers: Vec<Label>,
}

impl<'j, 'a> Body<'j, 'a> {
    fn new(jvm: &'j mut Jvm<'a>, index: usize, tier: Tier, mode: Mode) -> Self {
        let (m, function, methods) = (jvm.m, &jvm.case.functions[index], &jvm.class.methods);
        let outgoing = statements(&function.body).map(|statement| match statement.action {
            Action::Call { callee, .. } => methods[callee].parameters - 1,
            _ => 0,
        });
        let outgoing = outgoing.max().unwrap_or(0);
        let words = outgoing + 1 + jvm.class.counters + function.frame.div_ceil(m.word as u32) + 2;
        let mut nmethod = Nmethod::new(jvm, index, tier, m.aligned(words));
        nmethod.original_pc_offset = outgoing.cast_signed() * m.word;
        jvm.program.open_scope(function.name, jvm.addresses.methods[index].method);
        jvm.program.origin.line = function.line;
        let [osr_target, way_out] = [(); 2].map(|()| jvm.program.new_label());
        Self {
            jvm,
            function,
            mode,
            counters: nmethod.original_pc_offset + m.word,
            nmethod,
            loops: 0,
            osr_target,
            callers: Vec::new(),
            handlers: vec![way_out],
            slow_paths: Vec::new(),
            static_stubs: Vec::new(),
            is_thrown_to: false,
            deopt_handlers: Vec::new(),
        }
    }

    pub fn lower_native(jvm: &'j mut Jvm<'a>, index: usize) -> Result<(), CaseError> {
        let mut body = Self::new(jvm, index, Tier::Native, Mode::Compiled);
        body.jvm.c_prologue(body.c_frame());
        body.lower()
    }

    /// Compiles a function, for OSR at a loop if one is given.
    pub fn lower_nmethod(jvm: &'j mut Jvm<'a>, index: usize, osr: Option<Site>) -> Result<(), CaseError> {
        let function = &jvm.case.functions[index];
        let osr_tier = statements(&function.body).find_map(|statement| match statement.action {
            Action::Loop { osr: Some(wish), .. } if Some(statement.site) == osr => Some(wish.tier),
            _ => None,
        });
        let mut body =
            Self::new(jvm, index, osr_tier.unwrap_or(function.tier), osr.map_or(Mode::Compiled, Mode::Osr));
        match osr {
            Some(site) => body.osr_entry(site),
            None => body.prologue(),
        }
        body.lower()?;
        body.emit_slow_paths();
        body.emit_stub_section();
        body.jvm.nmethods.insert((index, osr), body.nmethod);
        Ok(())
    }

    pub fn is_native(&self) -> bool {
        self.nmethod.tier == Tier::Native
    }

    pub fn is_optimised(&self) -> bool {
        self.nmethod.tier == Tier::Optimising
    }

    fn c_frame(&self) -> CFrame {
        CFrame { saves: self.function.saves > 0, locals: self.nmethod.frame_size }
    }

    /// `-XX:UseBranchProtection=pac-ret`. Our VM cannot patch a signed address.
    fn signs(&self) -> bool {
        let deoptimises = |it: &Statement| matches!(it.action, Action::Deoptimise | Action::Invalidate);
        self.function.sign_return
            && (self.jvm.m.arch, self.jvm.m.version) == (Arch::Aarch64, Version::Jdk25)
            && !self.jvm.case.statements().any(deoptimises)
    }

    fn occurs(&self, site: Site, event: Event) -> bool {
        self.jvm.case.profile.has(site, self.mode, event)
    }

    fn prologue(&mut self) {
        let (m, size, sets_fp) = (self.jvm.m, self.nmethod.frame_size, self.function.frame_pointer);
        let calls = |it: &Statement| matches!(it.action, Action::Call { .. } | Action::Deoptimise);
        let is_leaf =
            self.is_optimised() && size <= LARGEST_LEAF && !statements(&self.function.body).any(calls);
        self.program().origin.role = Role::Prologue;
        self.jvm.patchable_entry();
        if !is_leaf {
            self.jvm.bang(size);
        }
        if self.signs() {
            self.jvm.encoded(SIGN);
        }
        self.jvm.build_frame(size, is_leaf, sets_fp);
        let is_out_of_line = m.version == Version::Jdk25 && self.is_optimised() && m.arch != Arch::Arm;
        let slow = is_out_of_line.then(|| self.program().new_label());
        self.jvm.entry_barrier(slow);
        self.slow_paths.extend(slow.map(|slow| (slow, SlowPath::EntryBarrier(self.nmethod.frame_complete))));
        self.jvm.bind(self.nmethod.frame_complete);
        self.program().origin.role = Role::Body;
        if self.is_optimised() && !sets_fp {
            // To C2 it is a register like any other. This looks like a frame pointer.
            self.jvm.add(m.fp, m.sp, 2 * m.word);
        }
    }

    /// The ordinary entry of such an nmethod is never used.
    fn osr_entry(&mut self, site: Site) {
        let (m, place) = (self.jvm.m, self.jvm.class.places[&site]);
        self.emit(Op::Trap);
        let complete = self.nmethod.frame_complete;
        if !self.is_optimised() {
            // C1 has an ordinary prologue first, and gives the end of that.
            self.jvm.bind(complete);
            self.nmethod.frame_complete = self.program().new_label();
        }
        self.nmethod.osr = Some((place.1, self.jvm.program.here()));
        self.prologue();
        self.nmethod.frame_complete = complete;
        self.jvm.tabulate(Table::OsrNmethods, self.jvm.bcp(place), Word::Code(self.nmethod.header));
        self.jvm.constant(m.free[1], self.jvm.addresses.counters);
        self.jvm.copy_counters((m.free[1], 0, m.word), (m.sp, self.counters, m.word));
        self.jvm.call_runtime(Vm::MigrationEnd);
        self.emit(Op::Jump(self.osr_target));
    }

    fn lower(&mut self) -> Result<(), CaseError> {
        let function = self.function;
        self.block(&function.body)?;
        self.at_line(function.line);
        if self.occurs(function.site, Event::Ends) {
            self.leave(function.site)
        } else {
            self.emit(Op::Trap)
        }
        self.jvm.bind(self.handlers[0]);
        if !self.occurs(function.site, Event::Throws) {
            return Ok(());
        }
        self.remove_frame();
        match self.nmethod.tier {
            Tier::Baseline => self.jvm.jump(Routine::UnwindException),
            Tier::Optimising => self.jvm.jump(Routine::RethrowStub),
            Tier::Interpreted | Tier::Native => {}
        }
        Ok(())
    }

    /// A native function also returns.
    fn remove_frame(&mut self) {
        self.program().origin.role = Role::Epilogue;
        if self.is_native() {
            self.jvm.c_epilogue(self.c_frame());
        } else {
            self.jvm.remove_frame(self.nmethod.frame_size);
            if self.signs() {
                self.jvm.encoded(AUTHENTICATE);
            }
        }
        self.program().origin.role = Role::Body;
    }

    fn leave(&mut self, site: Site) {
        self.remove_frame();
        if self.is_native() {
            return;
        }
        let Some([poll, slow]) = self.jvm.return_poll() else { return self.emit(Op::Return) };
        self.slow_paths
            .push((slow, SlowPath::ReturnPoll(poll, self.occurs(site, Event::ReturnsInterrupted))));
        self.jvm.or_trap(self.occurs(site, Event::ReturnsAtOnce), |jvm| jvm.emit(Op::Return));
    }

    fn emit_slow_paths(&mut self) {
        for (label, path) in std::mem::take(&mut self.slow_paths) {
            self.jvm.bind(label);
            match path {
                SlowPath::ReturnPoll(poll, runs) => {
                    self.jvm.or_trap(runs, |jvm| jvm.return_poll_slow_path(poll))
                }
                SlowPath::EntryBarrier(done) => {
                    self.jvm.call_entry_barrier(done);
                    if self.jvm.m.link.is_none() {
                        self.emit(Op::Jump(done));
                    }
                }
            }
        }
    }

    /// The logical frames at `statement`, the outermost first.
    pub fn places(&self, statement: &Statement) -> Vec<Place> {
        self.callers.iter().copied().chain([self.jvm.class.places[&statement.site]]).collect()
    }

    /// A statement with no block, which is known to run.
    fn simple_statement(&mut self, statement: &Statement) {
        let m = self.jvm.m;
        match statement.action {
            Action::Work(count) => self.work(count),
            Action::Call { callee, way, args } => self.call(statement, callee, way, args),
            Action::Return => self.leave(statement.site),
            Action::Throw { implicit: true } if self.nmethod.tier == Tier::Baseline => {
                self.fail_check(statement)
            }
            Action::Throw { .. } => {
                if self.is_native() {
                    self.jvm.assign_in_thread(m.pending_exception(), 1);
                }
                self.emit(Op::Jump(self.handler()));
            }
            Action::Safepoint if self.is_native() => {}
            Action::Safepoint => {
                let poll = self.jvm.poll_page();
                self.describe(statement, poll, false);
            }
            Action::Sleep(milliseconds) => _ = self.jvm.call_runtime(Vm::Sleep(milliseconds)),
            Action::Copy(words) => self.jvm.copy(words),
            Action::Fill(words) => self.jvm.fill(words),
            Action::Interrupt => self.jvm.assign_in_thread(m.polling_word(), 1),
            Action::Deoptimise => self.uncommon_trap(statement),
            Action::Invalidate => {
                self.jvm.add(m.arguments[1], m.sp, self.nmethod.frame_size - m.word);
                self.jvm.add(m.arguments[2], m.sp, self.nmethod.frame_size);
                self.jvm.call_runtime(Vm::DeoptimiseFrame);
            }
            _ => unreachable!("the statement has a block, or the case is not applicable"),
        }
    }

    /// Where an exception goes from here.
    pub fn handler(&self) -> Label {
        self.handlers[self.handlers.len() - 1]
    }

    fn attempt(&mut self, statement: &Statement) -> Result<(), CaseError> {
        let [body, handler] = statement.action.blocks();
        let [start, end] = [(); 2].map(|()| self.program().new_label());
        self.handlers.push(start);
        self.block(body)?;
        self.handlers.pop();
        self.at_line(statement.line);
        if self.happens(statement, Event::Ends) {
            self.emit(Op::Jump(end));
        }
        self.jvm.bind(start);
        if self.is_native() && self.happens(statement, Event::Catches) {
            self.jvm.assign_in_thread(self.jvm.m.pending_exception(), 0);
        }
        self.block(handler)?;
        self.jvm.bind(end);
        Ok(())
    }
}

impl Flow for Body<'_, '_> {
    fn program(&mut self) -> &mut Program {
        &mut self.jvm.program
    }

    fn case(&self) -> &Case {
        self.jvm.case
    }

    fn arch(&self) -> Arch {
        self.jvm.m.arch
    }

    fn scratch(&self) -> [Reg; 2] {
        [self.jvm.m.free[0], self.jvm.m.free[1]]
    }

    fn happens(&self, statement: &Statement, event: Event) -> bool {
        self.occurs(statement.site, event)
    }

    /// Code for OSR starts inside blocks, so each is visited even if it never starts.
    fn lower_statement(&mut self, statement: &Statement) -> Result<(), CaseError> {
        match statement.action {
            Action::Inline { name, ref body } => {
                self.callers.push(self.jvm.class.places[&statement.site]);
                self.inline(
                    name,
                    self.jvm.addresses.methods[self.jvm.class.inlines[&statement.site]].method,
                    body,
                )?;
                self.callers.pop();
            }
            Action::Loop { count: 0, .. } => {}
            Action::Loop { count, .. } => {
                let counter = Counter::Slot((self.jvm.m.sp, self.counters + self.loops * self.jvm.m.word));
                let is_entry = self.mode == Mode::Osr(statement.site);
                let again = if is_entry { self.osr_target } else { self.program().new_label() };
                self.loops += 1;
                self.repeat(statement, count, counter, again)?;
                self.loops -= 1;
            }
            Action::If { counter, condition, .. } => self.choose(statement, counter, condition)?,
            Action::Hold { ref body, .. } => self.block(body)?,
            Action::Try { .. } => self.attempt(statement)?,
            _ if self.happens(statement, Event::Starts) => self.simple_statement(statement),
            _ => {}
        }
        check_size(self.jvm.case, statement, self.jvm.program.len())
    }
}
