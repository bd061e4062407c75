//! Compiles a case to the methods of one class.
//!
//! Opcodes and their lengths are the JVM's. Operands index the constant pool
//! cache in native byte order, as they do once HotSpot has rewritten a method.

use std::collections::{BTreeSet, HashMap};
use std::mem::replace;

use miette::SourceSpan;

use super::vm::Vm;
use crate::case::{Action, Condition, Dispatch, Event, Mode, Osr, Site, Statement, Tier, Way};
use crate::emit::Test;
use crate::flow::failing;
use crate::{Bytecode, Case, CaseError, LogicalFrame, Name, Position};

/// A branch reaches this far.
const LONGEST_METHOD: usize = i16::MAX as usize;
/// One byte indexes the locals.
const DEEPEST_LOOPS: u32 = 254;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Opcode {
    Nop = 0,
    LdcW = 19,
    Iload = 21,
    Aload0 = 42,
    Istore = 54,
    Pop = 87,
    Dup = 89,
    Iadd = 96,
    IfIcmpne = 160,
    IfIcmpgt = 163,
    IfIcmple = 164,
    Goto = 167,
    Return = 177,
    Getstatic = 178,
    Putstatic = 179,
    Invokevirtual = 182,
    /// Stands for all that call the VM.
    New = 187,
    Athrow = 191,
    /// The back edge whose counter overflows.
    GotoW = 200,
}

/// An entry of the constant pool cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Entry {
    Number(i32),
    /// A static field: the visits of an `if`.
    Visits(usize),
    /// A static field, set while a `return` passes through `inline`s.
    IsReturning,
    PollingWord,
    Method(usize),
    /// The linker of method handles, for a call that has this many words of arguments.
    Linker(u32),
    Vm(Vm),
}

pub(super) struct Method {
    pub name: Name,
    pub is_native: bool,
    /// The receiver, and the words that compiled code passes on the stack.
    pub parameters: u32,
    /// The receiver comes first, then the counters of the loops.
    pub locals: u32,
    pub code: Vec<u8>,
    /// Each bytecode's index and line, and whether it starts a `work`.
    pub lines: Vec<(u32, u32, bool)>,
}

/// A method and a bytecode index.
pub(super) type Place = (usize, u32);

/// What the interpreter comes to do.
#[derive(Default)]
pub(super) struct Usage {
    pub opcodes: BTreeSet<Opcode>,
    pub entries: Vec<Entry>,
    /// Whether an invoke is ever returned to, and ever thrown to.
    pub returns: bool,
    pub rethrows: bool,
    /// Where exceptions arrive, with the index of their handler in that method.
    pub exceptions: Vec<(Place, Option<u32>)>,
    /// The loops that move to machine code.
    pub replaced: Vec<(usize, Site)>,
}

#[derive(Default)]
pub(super) struct Class {
    /// The case's functions, then its `inline`s.
    pub methods: Vec<Method>,
    pub cache: Vec<Entry>,
    /// The bytecode that carries out each statement. A loop's is its back edge.
    pub places: HashMap<Site, Place>,
    /// The method of each `inline`.
    pub inlines: HashMap<Site, usize>,
    /// The deepest nesting of loops in any function.
    pub counters: u32,
    pub max_stack: u32,
    pub usage: Usage,
}

impl Method {
    /// Its bytecodes by address, if it has the address `id` and they start at `code`.
    pub fn witness(&self, id: u64, code: u64) -> impl Iterator<Item = (u64, Bytecode)> {
        self.lines.iter().map(move |&(bci, line, starts_work)| {
            let position = Position { frame: LogicalFrame { name: self.name, line }, id };
            (code + u64::from(bci), Bytecode { position, starts_work })
        })
    }
}

impl Class {
    /// Fails if the case passes a limit of the class file format.
    pub fn compile(case: &Case) -> Result<Self, CaseError> {
        let (class, indices, handlers) = Default::default();
        let mut compiler = Compiler {
            case,
            class,
            indices,
            handlers,
            function: 0,
            method: 0,
            loops: 0,
            line: 0,
            runs: false,
        };
        for function in &case.functions {
            compiler.add_method(function.name, function.tier == Tier::Native, function.frame);
        }
        for statement in case.statements() {
            if let Action::Call { callee, args, .. } = statement.action {
                let parameters = &mut compiler.class.methods[callee].parameters;
                *parameters = (args + 1).max(*parameters);
            }
        }
        for (index, function) in case.functions.iter().enumerate() {
            (compiler.function, compiler.method) = (index, index);
            compiler.body(function.site, function.span, function.line, &function.body)?;
        }
        let mut class = compiler.class;
        for method in &mut class.methods {
            method.locals += method.parameters.max(1 + class.counters);
            class.max_stack = class.max_stack.max(method.parameters + 2);
            if method.is_native {
                (method.code, method.lines) = Default::default();
            }
        }
        Ok(class)
    }
}

struct Compiler<'a> {
    case: &'a Case,
    class: Class,
    indices: HashMap<Entry, usize>,
    /// For each open `try` of this method, the bytecodes in it that throw.
    handlers: Vec<Vec<u32>>,
    function: usize,
    method: usize,
    loops: u32,
    line: u32,
    /// Whether the interpreter ever runs the bytecodes that are added next.
    runs: bool,
}

impl Compiler<'_> {
    fn add_method(&mut self, name: Name, is_native: bool, frame: u32) -> usize {
        // At least one local is no parameter, so that the method entry's loop runs.
        let locals = (frame / 8).clamp(1, 8);
        self.class.methods.push(Method {
            name,
            is_native,
            parameters: 1,
            locals,
            code: vec![],
            lines: vec![],
        });
        self.class.methods.len() - 1
    }

    fn happens(&self, site: Site, event: Event) -> bool {
        self.case.profile.has(site, Mode::Interpreted, event)
    }

    /// What follows belongs to `statement`, and runs upon `event`.
    fn upon(&mut self, statement: &Statement, event: Event) {
        (self.line, self.runs) = (statement.line, self.happens(statement.site, event));
    }

    fn bci(&self) -> u32 {
        self.class.methods[self.method].code.len() as u32
    }

    fn put(&mut self, opcode: Opcode, operands: &[u8]) -> u32 {
        let (bci, method) = (self.bci(), &mut self.class.methods[self.method]);
        method.lines.push((bci, self.line, false));
        method.code.push(opcode as u8);
        method.code.extend(operands);
        self.class.usage.opcodes.extend(self.runs.then_some(opcode));
        bci
    }

    /// An entry has two words, and the operand counts words.
    fn put_with(&mut self, opcode: Opcode, entry: Entry) -> u32 {
        let index = *self.indices.entry(entry).or_insert_with(|| {
            self.class.cache.push(entry);
            self.class.cache.len() - 1
        });
        self.class.usage.entries.extend(self.runs.then_some(entry));
        self.put(opcode, &((2 * index) as u16).to_le_bytes())
    }

    fn push(&mut self, number: u32) {
        self.put_with(Opcode::LdcW, Entry::Number(number.cast_signed()));
    }

    fn assign(&mut self, field: Entry, number: u32) {
        self.push(number);
        self.put_with(Opcode::Putstatic, field);
    }

    /// Compares the top of the stack with `number`. [`Self::aim`] gives the target.
    fn branch(&mut self, test: Test, number: u32) -> u32 {
        self.push(number);
        let opcode = match test {
            Test::Above => Opcode::IfIcmpgt,
            Test::AtMost => Opcode::IfIcmple,
            Test::NotEqual => Opcode::IfIcmpne,
            Test::Equal => unreachable!("no statement branches on equality"),
        };
        self.put(opcode, &[0; 2])
    }

    fn aim(&mut self, branch: u32, target: u32) {
        let offset = target.wrapping_sub(branch) as u16;
        self.class.methods[self.method].code[branch as usize + 1..][..2]
            .copy_from_slice(&offset.to_be_bytes());
    }

    fn body(&mut self, site: Site, span: SourceSpan, line: u32, body: &[Statement]) -> Result<(), CaseError> {
        self.block(body)?;
        (self.line, self.runs) = (line, self.happens(site, Event::Ends));
        self.put(Opcode::Return, &[]);
        self.check_limits(span)
    }

    fn block(&mut self, block: &[Statement]) -> Result<(), CaseError> {
        block.iter().try_for_each(|statement| {
            self.upon(statement, Event::Starts);
            self.class.places.insert(statement.site, (self.method, self.bci()));
            self.statement(statement)?;
            self.check_limits(statement.span)
        })
    }

    fn check_limits(&self, span: SourceSpan) -> Result<(), CaseError> {
        let passed = if self.bci() as usize > LONGEST_METHOD {
            "the method is too long for Java's branches"
        } else if self.line > u16::MAX.into() {
            "Java's line numbers end at 65535"
        } else if 2 * self.class.cache.len().max(self.class.methods.len()) > u16::MAX.into() {
            "the class has too many constants for Java"
        } else if self.class.counters > DEEPEST_LOOPS {
            "the loops need too many of Java's locals"
        } else if self.case.name(self.class.methods[self.method].name).len() > u16::MAX.into() {
            "the name is too long for Java"
        } else {
            return Ok(());
        };
        Err(self.case.source.error(span, passed))
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), CaseError> {
        match statement.action {
            Action::Work(count) => self.work(count),
            Action::Inline { name, ref body } => self.inline(statement, name, body)?,
            Action::Loop { count: 0, .. } | Action::Enter(_) | Action::Unreachable => {}
            Action::Loop { count, osr, ref body } => self.repeat(statement, count, osr, body)?,
            Action::If { counter, condition, .. } => self.choose(statement, counter, condition)?,
            Action::Hold { ref body, .. } => self.block(body)?,
            Action::Call { callee, way, .. } => self.invoke(statement, callee, way),
            Action::Return => self.leave(),
            Action::Try { ref body, ref handler } => self.attempt(statement, body, handler)?,
            Action::Throw { .. } => {
                self.put(Opcode::Aload0, &[]);
                let bci = self.put(Opcode::Athrow, &[]);
                self.may_throw(statement, bci);
            }
            Action::Deoptimise => _ = self.put(Opcode::Nop, &[]),
            Action::Interrupt => self.assign(Entry::PollingWord, 1),
            Action::Safepoint => self.call_vm(Vm::AtSafepoint),
            Action::Sleep(milliseconds) => self.call_vm(Vm::Sleep(milliseconds)),
            Action::Copy(words) => self.call_vm(Vm::ArrayCopy(words)),
            Action::Fill(words) => self.call_vm(Vm::ArrayFill(words)),
            Action::Invalidate => self.call_vm(Vm::DeoptimiseSender),
            Action::Alloca(_)
            | Action::Exit
            | Action::TailCall { .. }
            | Action::Suspend
            | Action::Bridge { .. }
            | Action::Compile(_)
            | Action::Free(_) => {
                unreachable!("the case is not applicable")
            }
        }
        Ok(())
    }

    fn work(&mut self, count: u32) {
        let first = self.class.methods[self.method].lines.len();
        // A compiler may make any number of instructions from one bytecode.
        for _ in 0..if self.runs { count } else { 1 } {
            self.put(Opcode::Nop, &[]);
        }
        self.class.methods[self.method].lines[first].2 = true;
    }

    fn call_vm(&mut self, function: Vm) {
        self.put_with(Opcode::New, Entry::Vm(function));
    }

    fn invoke(&mut self, statement: &Statement, callee: usize, way: Way) {
        let (parameters, mut target) = (self.class.methods[callee].parameters, Entry::Method(callee));
        for _ in 0..parameters {
            self.put(Opcode::Aload0, &[]);
        }
        if way == Way::Via(Dispatch::MethodHandle) {
            // The callee becomes one more argument.
            self.put_with(Opcode::LdcW, replace(&mut target, Entry::Linker(parameters + 1)));
        }
        let bci = self.put_with(Opcode::Invokevirtual, target);
        self.class.places.insert(statement.site, (self.method, bci));
        self.class.usage.returns |=
            [Event::Ends, Event::Returns].iter().any(|it| self.happens(statement.site, *it));
        self.class.usage.rethrows |= self.happens(statement.site, Event::Throws);
        self.may_throw(statement, bci);
    }

    fn may_throw(&mut self, statement: &Statement, bci: u32) {
        if self.happens(statement.site, Event::Throws) {
            match self.handlers.last_mut() {
                Some(throwing) => throwing.push(bci),
                None => self.class.usage.exceptions.push(((self.method, bci), None)),
            }
        }
    }

    fn leave(&mut self) {
        if self.method != self.function {
            self.assign(Entry::IsReturning, 1);
        }
        self.put(Opcode::Return, &[]);
    }

    fn inline(&mut self, statement: &Statement, name: Name, body: &[Statement]) -> Result<(), CaseError> {
        let callee = self.add_method(name, false, 0);
        self.class.inlines.insert(statement.site, callee);
        self.invoke(statement, callee, Way::Direct);
        let outer = (replace(&mut self.method, callee), std::mem::take(&mut self.handlers));
        self.body(statement.site, statement.span, statement.line, body)?;
        (self.method, self.handlers) = outer;

        // The compiled form leaves the whole function at a `return`, so this must too.
        if self.happens(statement.site, Event::Returns) {
            self.upon(statement, Event::Returns);
            self.put_with(Opcode::Getstatic, Entry::IsReturning);
            let stay = self.branch(Test::NotEqual, 1);
            self.assign(Entry::IsReturning, 0);
            self.leave();
            self.aim(stay, self.bci());
        }
        Ok(())
    }

    fn repeat(
        &mut self,
        statement: &Statement,
        count: u32,
        osr: Option<Osr>,
        body: &[Statement],
    ) -> Result<(), CaseError> {
        self.loops += 1;
        self.class.counters = self.class.counters.max(self.loops);
        let counter = [self.loops as u8];
        self.push(count);
        self.put(Opcode::Istore, &counter);
        let head = self.bci();
        self.block(body)?;
        self.loops -= 1;

        self.upon(statement, Event::Ends);
        self.put(Opcode::Iload, &counter);
        self.push(u32::MAX);
        self.put(Opcode::Iadd, &[]);
        self.put(Opcode::Istore, &counter);
        if let Some(osr) = osr.filter(|_| self.happens(statement.site, Event::Replaced)) {
            self.put(Opcode::Iload, &counter);
            let stay = self.branch(Test::NotEqual, count - osr.rounds);
            let bci = self.put(Opcode::GotoW, &head.wrapping_sub(self.bci()).to_be_bytes());
            self.class.places.insert(statement.site, (self.method, bci));
            self.class.usage.replaced.push((self.function, statement.site));
            self.aim(stay, self.bci());
        }
        self.put(Opcode::Iload, &counter);
        let back = self.branch(Test::NotEqual, 0);
        self.aim(back, head);
        Ok(())
    }

    fn choose(
        &mut self,
        statement: &Statement,
        counter: usize,
        condition: Condition,
    ) -> Result<(), CaseError> {
        let ([then, otherwise], (fails, limit)) = (statement.action.blocks(), failing(condition));
        self.put_with(Opcode::Getstatic, Entry::Visits(counter));
        self.push(1);
        self.put(Opcode::Iadd, &[]);
        self.put(Opcode::Dup, &[]);
        self.put_with(Opcode::Putstatic, Entry::Visits(counter));
        let skip = self.branch(fails, limit);
        if matches!(condition, Condition::Every(_)) {
            self.assign(Entry::Visits(counter), 0);
        }
        self.block(then)?;
        self.upon(statement, Event::Ends);
        let end = (!otherwise.is_empty()).then(|| self.put(Opcode::Goto, &[0; 2]));
        self.aim(skip, self.bci());
        self.block(otherwise)?;
        end.into_iter().for_each(|end| self.aim(end, self.bci()));
        Ok(())
    }

    fn attempt(
        &mut self,
        statement: &Statement,
        body: &[Statement],
        handler: &[Statement],
    ) -> Result<(), CaseError> {
        self.handlers.push(Vec::new());
        self.block(body)?;
        self.upon(statement, Event::Ends);
        let end = self.put(Opcode::Goto, &[0; 2]);
        self.upon(statement, Event::Catches);
        let start = self.put(Opcode::Pop, &[]);
        for bci in self.handlers.pop().unwrap_or_default() {
            self.class.usage.exceptions.push(((self.method, bci), Some(start)));
        }
        self.block(handler)?;
        self.aim(end, self.bci());
        Ok(())
    }
}
