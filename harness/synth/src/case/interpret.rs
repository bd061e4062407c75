//! Runs the case tree without emitting anything.
//!
//! This is the second witness of logical frames, beside the source map. It also
//! shows that a case ends, what it needs, and what happens where.

use std::collections::HashMap;
use std::mem::take;

use super::code::Code;
use super::parse::Expect;
use super::{
    Action, Case, CaseError, Condition, Event, Function, LogicalFrame, Mode, Name, Profile, Site, Statement,
    Tier, Way,
};

/// Statements, loop rounds and `work` instructions that one case may run.
const MOST_STEPS: u64 = 20_000_000;
/// Machine frames that one case may have at once.
const DEEPEST: usize = 50_000;
/// Bytes of stack that one case may use.
const LARGEST_STACK: u64 = 128 << 20;
/// Bounds the instructions of a statement, and the bytes that a dialect adds to
/// a frame, apart from those that grow with a number in the case.
const OVERHEAD: u64 = 256;

/// Upper bounds on what a run needs, if all of it is compiled.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Survey {
    pub instructions: u64,
    pub stack: u64,
    /// The most logical frames at once.
    pub depth: u64,
}

/// A block that is being run.
struct Cursor<'a> {
    block: &'a [Statement],
    next: usize,
    /// Whose block it is.
    site: Site,
    kind: Kind<'a>,
}

#[derive(Clone, Copy)]
enum Kind<'a> {
    Function,
    Inline,
    Loop {
        /// Rounds after this one.
        repeats: u32,
        /// With this many left, it moves to machine code.
        replaced_at: Option<u32>,
    },
    Try(&'a [Statement]),
    /// An `else` or a `catch`.
    Other,
    Plain,
}

/// A running function.
struct Activation {
    function: usize,
    /// What to restore when it is left.
    cursors: usize,
    logical: usize,
    stack: u64,
    /// The statement in its caller.
    call: Option<Site>,
    /// The `inline` whose logical frame it has taken over.
    continues: Option<LogicalFrame>,
    mode: Mode,
    is_native: bool,
    /// It goes on in the interpreter once its callee is done.
    is_invalid: bool,
}

/// Steps through a case, from one `work` statement to the next.
pub struct Interpreter<'a> {
    case: &'a Case,
    cursors: Vec<Cursor<'a>>,
    activations: Vec<Activation>,
    /// Oldest first.
    logical: Vec<LogicalFrame>,
    counters: Vec<u32>,
    code: Code<'a>,
    /// For each function, a bound on its frame's size.
    frame_sizes: Vec<u64>,
    stack: u64,
    steps: u64,
    is_interrupted: bool,
    /// How often `main` has yet to start.
    runs: u32,
    /// For each library: how often it has been called, and the index of its latest activation.
    calls: Vec<(u32, usize)>,
    survey: Survey,
    profile: Profile,
}

impl<'a> Interpreter<'a> {
    /// Starts at `main`.
    pub fn new(case: &'a Case) -> Self {
        Self {
            case,
            cursors: Vec::new(),
            activations: Vec::new(),
            logical: Vec::new(),
            counters: vec![0; case.conditions],
            code: Code::new(case),
            frame_sizes: case.functions.iter().map(frame_size).collect(),
            stack: 0,
            steps: 0,
            is_interrupted: false,
            runs: case.runs,
            calls: vec![(0, 0); case.libraries.len()],
            survey: Survey::default(),
            profile: Profile::new(case.sites),
        }
    }

    /// The logical stack, oldest first, when the next `work` starts.
    pub fn next_work(&mut self) -> Option<&[LogicalFrame]> {
        // A `Case` has been run to its end once, so no limit is in the way.
        self.advance().ok()?.then_some(&self.logical)
    }

    fn advance(&mut self) -> Result<bool, CaseError> {
        loop {
            let Some(cursor) = self.cursors.last_mut() else {
                let Some(runs) = self.runs.checked_sub(1) else { return Ok(false) };
                self.runs = runs;
                self.enter(self.case.main, None, None);
                continue;
            };
            if let Some(statement) = cursor.block.get(cursor.next) {
                cursor.next += 1;
                self.run(statement)?;
                self.check_limits(statement)?;
                if matches!(statement.action, Action::Work(_)) {
                    return Ok(true);
                }
            } else {
                self.end_block();
            }
        }
    }

    fn end_block(&mut self) {
        let Some(Cursor { block, site, kind, .. }) = self.cursors.pop() else { return };
        if !matches!(kind, Kind::Other) {
            self.record(site, Event::Ends);
        }
        match kind {
            Kind::Loop { repeats: repeats @ 1.., replaced_at } => {
                if replaced_at == Some(repeats) && self.mode() == Some(Mode::Interpreted) {
                    self.record(site, Event::Replaced);
                    self.switch_to(Mode::Osr(site));
                }
                self.open(block, site, Kind::Loop { repeats: repeats - 1, replaced_at });
            }
            Kind::Inline => drop(self.logical.pop()),
            Kind::Function => {
                self.record(site, Event::Returns);
                self.return_at(site);
            }
            _ => {}
        }
    }

    fn run(&mut self, statement: &'a Statement) -> Result<(), CaseError> {
        let site = statement.site;
        if let Some(top) = self.logical.last_mut() {
            top.line = statement.line;
        }
        self.spend(1, OVERHEAD);
        self.record(site, Event::Starts);
        match &statement.action {
            Action::Work(count) => self.spend(u64::from(*count) - 1, (*count).into()),
            Action::Copy(words) | Action::Fill(words) => self.spend((*words).into(), 8 * u64::from(*words)),
            Action::Inline { name, body } => self.open_frame(*name, body, site, Kind::Inline),
            Action::Loop { count: 0, .. } | Action::Safepoint | Action::Sleep(_) | Action::Enter(_) => {}
            Action::Exit => self.cursors.clear(),
            Action::Unreachable => {
                return Err(self.case.source.error(statement.span, "control reaches this `unreachable`"));
            }
            Action::Suspend => self.exit_code(),
            Action::Loop { count, osr, body } => {
                self.spend((*count).into(), u64::from(*count) * OVERHEAD);
                let replaced_at = osr.map(|osr| count - osr.rounds);
                self.open(body, site, Kind::Loop { repeats: count - 1, replaced_at });
            }
            Action::If { counter, condition, then, otherwise, .. } => {
                if self.visit(*counter, *condition) {
                    self.record(site, Event::Holds);
                    self.open(then, site, Kind::Plain);
                } else {
                    self.open(otherwise, site, Kind::Other);
                }
            }
            Action::Hold { values, body } => {
                self.spend(values.len() as u64, values.len() as u64 * OVERHEAD);
                self.open(body, site, Kind::Plain);
            }
            Action::Call { callee, args, way } => {
                self.spend((*args).into(), 4 * u64::from(*args));
                self.count_call(statement, *callee)?;
                let continues = self.logical.pop_if(|_| *way == Way::Continuing);
                self.enter(*callee, Some(site), continues);
            }
            Action::TailCall { callee, .. } => {
                let continues = self.activations.last_mut().and_then(|top| top.continues.take());
                let call = self.leave();
                self.enter(*callee, call, continues);
            }
            Action::Return => self.return_at(site),
            Action::Alloca(bytes) => self.grow(u64::from(*bytes) + 16),
            Action::Try { body, handler } => self.open(body, site, Kind::Try(handler)),
            Action::Throw { .. } => return self.throw(statement),
            Action::Deoptimise => self.deoptimise_at(site),
            Action::Bridge { lazy, body, .. } => {
                self.cross(site, *lazy);
                self.open(body, site, Kind::Plain);
            }
            Action::Compile(function) => self.code.compile(statement, *function)?,
            Action::Free(function) => self.free(statement, *function)?,
            Action::Invalidate => self.invalidate(),
            Action::Interrupt => self.is_interrupted = true,
        }
        Ok(())
    }

    fn count_call(&mut self, statement: &Statement, callee: usize) -> Result<(), CaseError> {
        let library = |activation: &Activation| self.case.functions[activation.function].library;
        let (from, to) = (self.activations.last().and_then(library), self.case.functions[callee].library);
        let Some((calls, latest)) = to.filter(|_| to != from).map(|index| &mut self.calls[index]) else {
            return Ok(());
        };
        if self.activations.get(*latest).and_then(library) == to {
            return Err(self.case.source.error(statement.span, "this calls a library that is running"));
        }
        (*calls, *latest) = (*calls + 1, self.activations.len());
        Ok(())
    }

    fn free(&mut self, statement: &Statement, function: usize) -> Result<(), CaseError> {
        let runs = |it: &Activation| it.function == function && it.mode == Mode::Compiled;
        self.code.free(statement, function, self.activations.iter().any(runs))
    }

    fn invalidate(&mut self) {
        if let [.., caller, _] = &mut self.activations[..] {
            caller.is_invalid = caller.mode != Mode::Interpreted && !caller.is_native;
        }
    }

    /// The interpreter takes up at this very statement.
    fn deoptimise_at(&mut self, site: Site) {
        self.switch_to(Mode::Interpreted);
        self.record(site, Event::Starts);
    }

    /// Goes on in a `bridge`, or in the interpreter if that has no code yet.
    fn cross(&mut self, site: Site, is_lazy: bool) {
        let Some(&Activation { function, mode, .. }) = self.activations.last() else { return };
        if is_lazy && mode != Mode::Interpreted && self.code.attach(function, mode, site) {
            self.record(site, Event::Deoptimises);
            self.deoptimise_at(site);
        } else {
            self.record(site, Event::Holds);
        }
    }

    /// Tells the caller, if the running function is about to leave the code that it called.
    fn exit_code(&mut self) {
        if let [.., caller, Activation { call: Some(call), mode: Mode::Compiled, .. }] = &self.activations[..]
        {
            self.profile.record(*call, caller.mode, Event::CalleeExits);
        }
    }

    fn visit(&mut self, counter: usize, condition: Condition) -> bool {
        self.counters[counter] += 1;
        match (condition, self.counters[counter]) {
            (Condition::First(n), visit) => visit <= n,
            (Condition::After(n), visit) => visit > n,
            (Condition::Every(n), visit) => visit % n == 0,
        }
    }

    /// Returns from the function, at a `return` or at its own end.
    fn return_at(&mut self, site: Site) {
        let Some(&Activation { cursors, mode, is_native, .. }) = self.activations.last() else { return };
        for cursor in &self.cursors[cursors..] {
            self.profile.record(cursor.site, mode, Event::Returns);
        }
        let serves = mode != Mode::Interpreted && !is_native && take(&mut self.is_interrupted);
        self.record(site, if serves { Event::ReturnsInterrupted } else { Event::ReturnsAtOnce });
        if let Some(call) = self.leave()
            && !self.deoptimise_if_invalid(call, Event::Deoptimises)
        {
            self.record(call, Event::Ends);
        }
    }

    fn throw(&mut self, statement: &Statement) -> Result<(), CaseError> {
        self.record(statement.site, Event::Throws);
        while let Some(Cursor { site, kind, .. }) = self.cursors.pop() {
            match kind {
                Kind::Try(handler) => {
                    self.record(site, Event::Catches);
                    self.open(handler, site, Kind::Other);
                    return Ok(());
                }
                Kind::Inline => {
                    self.record(site, Event::Throws);
                    self.logical.pop();
                }
                Kind::Function => {
                    self.record(site, Event::Throws);
                    if let Some(call) = self.leave() {
                        self.deoptimise_if_invalid(call, Event::DeoptimisesThrowing);
                        self.record(call, Event::Throws);
                    }
                }
                _ => {}
            }
        }
        let error = self.case.source.error(statement.span, "nothing catches this `throw`");
        Err(error.help("put it, or a call that leads to it, inside `try { ... }`"))
    }

    fn deoptimise_if_invalid(&mut self, call: Site, event: Event) -> bool {
        let is_invalid = self.activations.last_mut().is_some_and(|top| take(&mut top.is_invalid));
        if is_invalid {
            self.record(call, event);
            self.switch_to(Mode::Interpreted);
        }
        is_invalid
    }

    fn mode(&self) -> Option<Mode> {
        self.activations.last().map(|top| top.mode)
    }

    fn switch_to(&mut self, mode: Mode) {
        self.exit_code();
        if let Some(top) = self.activations.last_mut() {
            top.mode = mode;
        }
    }

    fn record(&mut self, site: Site, event: Event) {
        if let Some(mode) = self.mode() {
            self.profile.record(site, mode, event);
        }
    }

    fn check_limits(&self, statement: &Statement) -> Result<(), CaseError> {
        let passed = if self.steps > MOST_STEPS {
            format!("the case runs for more than {MOST_STEPS} steps")
        } else if self.activations.len() > DEEPEST {
            format!("calls nest more than {DEEPEST} deep")
        } else if self.stack > LARGEST_STACK {
            format!("the case needs more than {} MiB of stack", LARGEST_STACK >> 20)
        } else {
            return Ok(());
        };
        let error = self.case.source.error(statement.span, format!("{passed}, which is the limit"));
        Err(error.help("to end a recursion, put the call inside `if first=N { ... }`"))
    }

    fn spend(&mut self, steps: u64, instructions: u64) {
        self.steps += steps;
        self.survey.instructions += instructions;
    }

    fn grow(&mut self, bytes: u64) {
        self.stack += bytes;
        self.survey.stack = self.survey.stack.max(self.stack);
    }

    fn open(&mut self, block: &'a [Statement], site: Site, kind: Kind<'a>) {
        self.cursors.push(Cursor { block, next: 0, site, kind });
    }

    fn open_frame(&mut self, name: Name, block: &'a [Statement], site: Site, kind: Kind<'a>) {
        self.logical.push(LogicalFrame { name, line: 0 });
        self.survey.depth = self.survey.depth.max(self.logical.len() as u64);
        self.open(block, site, kind);
    }

    fn enter(&mut self, index: usize, call: Option<Site>, continues: Option<LogicalFrame>) {
        let (function, size) = (&self.case.functions[index], self.frame_sizes[index]);
        let (mode, event) = if self.code.exists(index) {
            (Mode::Compiled, Event::CallsCompiled)
        } else {
            (Mode::Interpreted, Event::CallsInterpreted)
        };
        call.into_iter().for_each(|call| self.record(call, event));
        self.activations.push(Activation {
            function: index,
            cursors: self.cursors.len(),
            logical: self.logical.len(),
            stack: self.stack,
            call,
            continues,
            mode,
            is_native: function.tier == Tier::Native,
            is_invalid: false,
        });
        self.record(function.site, Event::Starts);
        self.open_frame(function.name, &function.body, function.site, Kind::Function);
        self.grow(size);
        // A probe takes a few instructions for each page.
        self.spend(if function.probe { size / 1024 } else { 0 }, OVERHEAD + size / 256);
    }

    /// Ends the newest activation, and returns the call that began it.
    fn leave(&mut self) -> Option<Site> {
        let activation = self.activations.pop()?;
        self.cursors.truncate(activation.cursors);
        self.logical.truncate(activation.logical);
        self.logical.extend(activation.continues);
        self.stack = activation.stack;
        activation.call
    }
}

fn frame_size(function: &Function) -> u64 {
    fn words(block: &[Statement]) -> u64 {
        let each = block.iter().map(|statement| {
            let own = match &statement.action {
                Action::Loop { .. } => 1,
                Action::Hold { values, .. } => 2 * values.len() as u64,
                Action::Call { args, .. } => (*args).into(),
                _ => 0,
            };
            own + statement.action.blocks().map(words).iter().sum::<u64>()
        });
        each.sum()
    }
    OVERHEAD + u64::from(function.frame) + 2 * u64::from(function.align) + 8 * words(&function.body)
}

/// Runs `case` to its end, and notes in it what it needs, what happened, and the expects that fail.
pub(super) fn survey(case: &mut Case, expects: &[Expect]) -> Result<(), CaseError> {
    let mut waiting: HashMap<(Name, u32), Vec<&Expect>> = HashMap::new();
    for expect in expects {
        waiting.entry((expect.inside, expect.visit)).or_default().push(expect);
    }
    let mut unmet = Vec::new();
    let mut visits = vec![0; case.names.len()];
    let mut interpreter = Interpreter::new(case);
    while interpreter.advance()? {
        let stack = || interpreter.logical.iter().rev().map(|frame| frame.name);
        let Some(inside) = stack().next() else { continue };
        visits[inside.0] += 1;
        for expect in waiting.remove(&(inside, visits[inside.0])).unwrap_or_default() {
            if !stack().eq(expect.stack.iter().copied()) {
                let actual: Vec<_> = stack().map(|name| case.name(name)).collect();
                unmet.push(case.source.error(
                    expect.span,
                    format!("this `expect` does not hold: the stack is `{}`", actual.join(" ")),
                ));
            }
        }
    }
    for expect in waiting.into_values().flatten() {
        let (name, visits) = (case.name(expect.inside), visits[expect.inside.0]);
        let message =
            format!("this `expect` does not hold: a `work` directly in `{name}` starts {visits} time(s)");
        unmet.push(case.source.error(expect.span, message));
    }
    unmet.sort_by_key(|error| error.line);
    let Interpreter { survey, profile, calls, steps, .. } = interpreter;
    (case.survey, case.steps, case.profile, case.unmet) = (survey, steps, profile, unmet);
    case.libraries.iter_mut().zip(calls).for_each(|(library, (calls, _))| library.calls = calls);
    Ok(())
}
