//! Libraries: parts of a case that are files of their own, and perhaps another runtime's.
//!
//! A library has one entry, and calls nothing of the program's. So each part behaves the same
//! whatever the others do, and can be compiled and checked as a case by itself.

use miette::SourceSpan;

use super::{Action, Case, CaseError, Function, Name, Source, Statement, Tier, Way, interpret};

/// With the program's stack and one for signals, an image has room for this many.
const MOST_LIBRARIES: usize = 8;
/// How often a handler runs depends on the code that it interrupts. It is checked for this many runs.
const HANDLER_RUNS: u32 = 64;

#[derive(Clone, Debug)]
pub(crate) struct Library {
    pub name: String,
    pub span: SourceSpan,
    /// Its first function.
    pub entry: usize,
    /// How many runtimes after the program's its own comes. Without one it is C.
    pub runtime: Option<u32>,
    pub stack: Option<Side>,
    pub is_handler: bool,
    /// How often it is called.
    pub calls: u32,
}

/// Where a library's own stack lies, from the program's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Below,
    Above,
}

/// A `signal` line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interruption {
    pub span: SourceSpan,
    pub handler: usize,
    /// Without a function, it is for all the program's code.
    pub inside: Option<usize>,
}

impl Interruption {
    /// The library whose code it interrupts, and the function there.
    pub fn target(&self, case: &Case) -> (Option<usize>, Option<Name>) {
        let inside = self.inside.map(|index| &case.functions[index]);
        (inside.and_then(|function| function.library), inside.map(|function| function.name))
    }
}

pub(super) fn check(case: &mut Case) -> Result<(), CaseError> {
    let (source, functions) = (&case.source, &case.functions);
    for signal in &case.signals {
        let own = functions[signal.handler].library;
        let target = signal.inside.and_then(|index| functions[index].library);
        match own.map(|own| &mut case.libraries[own]) {
            Some(library) if library.entry == signal.handler && library.runtime.is_none() && target < own => {
                library.is_handler = true
            }
            _ => {
                let rule = "a handler must be the first function of a library of C, \
                            which comes after any library that it interrupts";
                return Err(source.error(signal.span, rule));
            }
        }
    }
    for (index, library) in case.libraries.iter().enumerate() {
        let mistake = if index == MOST_LIBRARIES {
            &format!("a case may have at most {MOST_LIBRARIES} libraries")
        } else if functions[case.main].library == Some(index) {
            "`main` cannot be in a library"
        } else if library.runtime.is_some() && library.stack.is_some() {
            "only a library of C can have a `stack`; let one call this"
        } else if library.runtime.is_some()
            && case.libraries[..index].iter().any(|it| it.runtime == library.runtime)
        {
            "an earlier library has this `runtime`, and a process has only one of each"
        } else {
            continue;
        };
        return Err(source.error(library.span, mistake));
    }
    functions.iter().try_for_each(|function| check_function(source, function, functions, &case.libraries))
}

fn check_function(
    source: &Source,
    function: &Function,
    functions: &[Function],
    libraries: &[Library],
) -> Result<(), CaseError> {
    const FOREIGN: &str = "this function is in another file";
    let is_foreign = |other: usize| functions[other].library != function.library;
    if function.reuses.is_some_and(is_foreign) {
        return Err(source.error(function.span, "`reuses` must name a function in the same file"));
    }
    let is_handler = |library: Option<usize>| library.is_some_and(|index| libraries[index].is_handler);
    for statement in function.statements() {
        let mistake = match statement.action {
            Action::Exit if function.library.is_some() => "a library cannot use `exit`",
            Action::TailCall { callee, .. } | Action::Compile(callee) | Action::Free(callee)
                if is_foreign(callee) =>
            {
                FOREIGN
            }
            Action::Call { callee, way, args } if is_foreign(callee) => match functions[callee].library {
                own if is_handler(own) || is_handler(function.library) => {
                    "a library that handles signals neither calls another file nor is called"
                }
                own if own.is_none_or(|own| libraries[own].entry != callee) => {
                    "this function is in another file, and is not the first of a library"
                }
                _ if function.tier != Tier::Native => "only a native function can call a library",
                _ if (way, args) != (Way::Direct, 0) => "a call of a library takes no properties",
                _ => continue,
            },
            _ => continue,
        };
        return Err(source.error(statement.span, mistake));
    }
    Ok(())
}

impl Case {
    /// The program (`None`), and each library that runs.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Option<usize>> {
        let runs = |index: &usize| self.libraries[*index].is_handler || self.libraries[*index].calls > 0;
        std::iter::once(None).chain((0..self.libraries.len()).filter(runs).map(Some))
    }

    /// One of those, as a case.
    pub(crate) fn part(&self, index: Option<usize>) -> Result<Self, CaseError> {
        let library = index.map(|index| self.libraries[index].clone());
        let own = Vec::from_iter((0..self.functions.len()).filter(|it| self.functions[*it].library == index));
        let renumber = |function: usize| own.binary_search(&function).unwrap_or_default();
        let rewrite = |action: &mut Action| match action {
            Action::Call { callee, .. }
                if let Some(other) = self.functions[*callee].library.filter(|it| Some(*it) != index) =>
            {
                *action = Action::Enter(other)
            }
            Action::Call { callee, .. }
            | Action::TailCall { callee, .. }
            | Action::Compile(callee)
            | Action::Free(callee) => *callee = renumber(*callee),
            _ => {}
        };
        let functions = own.iter().map(|old| {
            let mut function = self.functions[*old].clone();
            (function.library, function.reuses) = (None, function.reuses.map(renumber));
            change_each(&mut function.body, &rewrite);
            function
        });
        let is_handler = library.as_ref().is_some_and(|it| it.is_handler);
        let mut part = Self {
            functions: functions.collect(),
            main: renumber(library.as_ref().map_or(self.main, |it| it.entry)),
            runs: if is_handler { HANDLER_RUNS } else { library.as_ref().map_or(1, |it| it.calls) },
            own: library,
            libraries: Vec::new(),
            signals: Vec::new(),
            ..self.clone()
        };
        part.unmet = Vec::new();
        interpret::survey(&mut part, &[])?;
        part.runs = if is_handler { u32::MAX } else { part.runs };
        Ok(part)
    }

    /// Whether any of it is in a file of its own.
    pub fn has_libraries(&self) -> bool {
        !self.libraries.is_empty()
    }

    /// Whether it is a library that handles signals, which runs as often as they come.
    pub fn is_handler(&self) -> bool {
        self.own.as_ref().is_some_and(|library| library.is_handler)
    }

    /// The name of the function at which it is entered from outside.
    pub(crate) fn start_name(&self) -> String {
        self.own.as_ref().map_or("_start".into(), |library| format!("enter_{}", library.name))
    }
}

fn change_each(block: &mut [Statement], change: &dyn Fn(&mut Action)) {
    for Statement { action, .. } in block {
        change(action);
        match action {
            Action::Inline { body, .. }
            | Action::Loop { body, .. }
            | Action::Hold { body, .. }
            | Action::Bridge { body, .. } => change_each(body, change),
            Action::If { then: first, otherwise: second, .. }
            | Action::Try { body: first, handler: second } => {
                [first, second].into_iter().for_each(|block| change_each(block, change))
            }
            _ => {}
        }
    }
}
