//! Which functions have machine code, as a case compiles and frees it.

use std::collections::HashSet;

use super::{Action, Case, CaseError, Function, Mode, Site, Source, Statement, Tier, Way};

/// Two functions that share an address cannot both start with code.
pub(super) fn check_reuse(source: &Source, functions: &[Function]) -> Result<(), CaseError> {
    for function in functions {
        let Some(other) = function.reuses.map(|other| &functions[other]) else { continue };
        let mistake = if function.tier != Tier::Interpreted {
            "`reuses` needs `tier=interpreted`, since the function has no code until a `compile`"
        } else if other.tier == Tier::Native {
            "the code of a native function cannot be reused"
        } else if other.reuses.is_some() {
            "`reuses` must name a function that has an address of its own"
        } else {
            continue;
        };
        return Err(source.error(function.span, mistake));
    }
    Ok(())
}

/// A call that `continues` is the last statement of an `inline` of its callee.
pub(super) fn check_continuations(source: &Source, functions: &[Function]) -> Result<(), CaseError> {
    for function in functions {
        // An `inline` comes ahead of the statements in it.
        let mut endings = HashSet::new();
        for statement in function.statements() {
            let mistake = match &statement.action {
                Action::Inline { name, body } => {
                    endings.extend(body.last().map(|last| (last.site, *name)));
                    continue;
                }
                Action::Call { callee, way: Way::Continuing, .. } => match &functions[*callee] {
                    callee if [function.tier, callee.tier].contains(&Tier::Native) => {
                        "a call from or to a native function cannot use `continues`"
                    }
                    callee if endings.contains(&(statement.site, callee.name)) => continue,
                    _ => "a call that `continues` must be the last statement of an `inline` of its callee",
                },
                _ => continue,
            };
            return Err(source.error(statement.span, mistake));
        }
    }
    Ok(())
}

pub(super) struct Code<'a> {
    case: &'a Case,
    /// For each function, whether a call of it starts as machine code.
    exists: Vec<bool>,
    /// The lazy bridges that have been compiled: the function, its form and the statement.
    bridges: HashSet<(usize, Mode, Site)>,
}

impl<'a> Code<'a> {
    pub fn new(case: &'a Case) -> Self {
        let exists = case.functions.iter().map(|function| function.tier != Tier::Interpreted).collect();
        Self { case, exists, bridges: HashSet::new() }
    }

    pub fn exists(&self, function: usize) -> bool {
        self.exists[function]
    }

    /// Compiles a lazy bridge, and says whether it had no code.
    pub fn attach(&mut self, function: usize, mode: Mode, site: Site) -> bool {
        self.bridges.insert((function, mode, site))
    }

    pub fn compile(&mut self, statement: &Statement, function: usize) -> Result<(), CaseError> {
        let owner = |index: usize| self.case.functions[index].reuses.unwrap_or(index);
        match (0..self.exists.len()).find(|other| self.exists[*other] && owner(*other) == owner(function)) {
            Some(other) if other == function => Err(self.refuse(statement, other, "has code already")),
            Some(other) => Err(self.refuse(statement, other, "still has its code at that address")),
            None => {
                self.exists[function] = true;
                Ok(())
            }
        }
    }

    pub fn free(
        &mut self,
        statement: &Statement,
        function: usize,
        is_running: bool,
    ) -> Result<(), CaseError> {
        let mistake = if self.case.functions[function].tier == Tier::Native {
            "is native, so it cannot be freed"
        } else if !self.exists[function] {
            "has no code to free"
        } else if is_running {
            "is running the code that this would free"
        } else {
            self.exists[function] = false;
            self.bridges.retain(|(owner, mode, _)| (*owner, *mode) != (function, Mode::Compiled));
            return Ok(());
        };
        Err(self.refuse(statement, function, mistake))
    }

    fn refuse(&self, statement: &Statement, function: usize, why: &str) -> CaseError {
        let name = self.case.name(self.case.functions[function].name);
        self.case.source.error(statement.span, format!("`{name}` {why}"))
    }
}
