//! Runs the case tree without emitting anything.
//!
//! This is the second witness of logical frames, beside the source map. It also
//! shows that a case ends, and what it needs.

use std::collections::HashMap;

use super::parse::Expect;
use super::{Action, Case, CaseError, Condition, Function, LogicalFrame, Name, Statement};

/// Statements, loop rounds and `work` instructions that one case may run.
const MOST_STEPS: u64 = 20_000_000;
/// Machine frames that one case may have at once.
const DEEPEST: usize = 50_000;
/// Bytes of stack that one case may use.
const LARGEST_STACK: u64 = 128 << 20;
/// Bounds the instructions of a statement, and the bytes that a dialect adds to
/// a frame, apart from those that grow with a number in the case.
const OVERHEAD: u64 = 256;

/// Upper bounds on what a run needs, in any dialect.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Survey {
    pub instructions: u64,
    pub stack: u64,
}

/// A block that is being run.
struct Cursor<'a> {
    block: &'a [Statement],
    next: usize,
    /// Rounds after this one.
    repeats: u32,
    /// The block is the body of a logical frame.
    is_frame: bool,
}

/// What to restore when a machine function is left.
struct Activation {
    cursors: usize,
    logical: usize,
    stack: u64,
}

/// Steps through a case, from one `work` statement to the next.
pub struct Interpreter<'a> {
    case: &'a Case,
    cursors: Vec<Cursor<'a>>,
    activations: Vec<Activation>,
    /// Oldest first.
    logical: Vec<LogicalFrame>,
    counters: Vec<u32>,
    /// For each function, a bound on its frame's size.
    frame_sizes: Vec<u64>,
    stack: u64,
    steps: u64,
    survey: Survey,
}

impl<'a> Interpreter<'a> {
    /// Starts at `main`.
    pub fn new(case: &'a Case) -> Self {
        let mut interpreter = Self {
            case,
            cursors: Vec::new(),
            activations: Vec::new(),
            logical: Vec::new(),
            counters: vec![0; case.conditions],
            frame_sizes: case.functions.iter().map(frame_size).collect(),
            stack: 0,
            steps: 0,
            survey: Survey::default(),
        };
        interpreter.enter(case.main);
        interpreter
    }

    /// The logical stack, oldest first, when the next `work` starts.
    pub fn next_work(&mut self) -> Option<&[LogicalFrame]> {
        // A `Case` has been run to its end once, so no limit is in the way.
        self.advance().ok()?.then_some(&self.logical)
    }

    fn advance(&mut self) -> Result<bool, CaseError> {
        while let Some(cursor) = self.cursors.last_mut() {
            if let Some(statement) = cursor.block.get(cursor.next) {
                cursor.next += 1;
                self.run(statement);
                self.check_limits(statement)?;
                if matches!(statement.action, Action::Work(_)) {
                    return Ok(true);
                }
            } else if cursor.repeats > 0 && !cursor.block.is_empty() {
                (cursor.next, cursor.repeats) = (0, cursor.repeats - 1);
            } else if self.cursors.pop().is_some_and(|cursor| cursor.is_frame) {
                self.logical.pop();
                if self.activations.last().is_some_and(|top| top.cursors == self.cursors.len()) {
                    self.leave();
                }
            }
        }
        Ok(false)
    }

    fn run(&mut self, statement: &'a Statement) {
        if let Some(top) = self.logical.last_mut() {
            top.line = statement.line;
        }
        self.spend(1, OVERHEAD);
        match &statement.action {
            Action::Work(count) => self.spend(u64::from(*count) - 1, (*count).into()),
            Action::Inline { name, body } => self.open(body, 0, Some(*name)),
            Action::Loop { count: 0, .. } | Action::Safepoint | Action::Sleep(_) => {}
            Action::Loop { count, body } => {
                self.spend((*count).into(), u64::from(*count) * OVERHEAD);
                self.open(body, count - 1, None);
            }
            Action::If { counter, condition, then, otherwise } => {
                self.counters[*counter] += 1;
                let holds = match (*condition, self.counters[*counter]) {
                    (Condition::First(n), visit) => visit <= n,
                    (Condition::After(n), visit) => visit > n,
                    (Condition::Every(n), visit) => visit % n == 0,
                };
                self.open(if holds { then } else { otherwise }, 0, None);
            }
            Action::Hold { values, body } => {
                self.spend(values.len() as u64, values.len() as u64 * OVERHEAD);
                self.open(body, 0, None);
            }
            Action::Call { callee, args, .. } => {
                self.spend((*args).into(), 4 * u64::from(*args));
                self.enter(*callee);
            }
            Action::TailCall { callee, .. } => {
                self.leave();
                self.enter(*callee);
            }
            Action::Return => self.leave(),
            Action::Alloca(bytes) => self.grow(u64::from(*bytes) + 16),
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

    fn open(&mut self, block: &'a [Statement], repeats: u32, frame: Option<Name>) {
        self.logical.extend(frame.map(|name| LogicalFrame { name, line: 0 }));
        self.cursors.push(Cursor { block, next: 0, repeats, is_frame: frame.is_some() });
    }

    fn enter(&mut self, index: usize) {
        let (function, size) = (&self.case.functions[index], self.frame_sizes[index]);
        self.activations.push(Activation {
            cursors: self.cursors.len(),
            logical: self.logical.len(),
            stack: self.stack,
        });
        self.open(&function.body, 0, Some(function.name));
        self.grow(size);
        // A probe takes a few instructions for each page.
        self.spend(if function.probe { size / 1024 } else { 0 }, OVERHEAD + size / 256);
    }

    fn leave(&mut self) {
        if let Some(activation) = self.activations.pop() {
            self.cursors.truncate(activation.cursors);
            self.logical.truncate(activation.logical);
            self.stack = activation.stack;
        }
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

/// Runs `case` to its end. Returns what it needs, and the expects that fail.
pub(super) fn survey(case: &Case, expects: &[Expect]) -> Result<(Survey, Vec<CaseError>), CaseError> {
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
    Ok((interpreter.survey, unmet))
}
