//! What the first unwinder said, kept for listings and snapshots.

use std::collections::HashMap;

use framecheck_synth::{Built, Note, Role};

use super::Line;
use crate::Verdict;
use crate::judge::{FunctionNames, Judge, Observed, scope_text};
use crate::names::Names;
use crate::unwinder::{Answer, Called, Scope};

/// Names code and functions at one stop.
pub(super) struct Namer<'a> {
    pub built: &'a Built,

    pub names: &'a Names,
    pub functions: FunctionNames<'a>,
}

impl Namer<'_> {
    fn scopes<'b>(&self, scopes: impl Iterator<Item = &'b Scope>) -> String {
        Vec::from_iter(scopes.map(|scope| scope_text(scope, self.functions))).join(" ")
    }

    fn path<'b>(&self, path: impl Iterator<Item = &'b Called>) -> String {
        let name = |called: &Called| {
            scope_text(&Scope { function: called.function, position: None }, self.functions)
        };
        condensed(&Vec::from_iter(path.map(name)), " ")
    }
}

/// `names` joined by `separator`, with long runs of one name counted.
fn condensed(names: &[String], separator: &str) -> String {
    let runs = names.chunk_by(|a, b| a == b);
    let runs = runs
        .map(|run| if run.len() > 2 { format!("{} x{}", run[0], run.len()) } else { run.join(separator) });
    Vec::from_iter(runs).join(separator)
}

#[derive(Default)]
pub(super) struct Details {
    /// By the index of the instruction.
    pub rules: HashMap<usize, String>,
    scopes: HashMap<usize, String>,
    /// The order of appearance and the count.
    work_stacks: HashMap<String, (usize, u64)>,
}

impl Details {
    pub fn note_stack(&mut self, namer: &Namer<'_>, observed: &Observed, answer: &Answer) {
        let (witness, logical) = (&namer.built.witness, answer.logical.as_ref());
        let path = logical.and_then(|logical| logical.path.as_ref());
        if let Some(path) = path {
            let newest = || namer.path(path.iter().filter(|called| called.frame == Some(0)));
            self.scopes.entry(observed.index).or_insert_with(newest);
        }
        let mut by_frame =
            logical.map_or(&[][..], |logical| &logical.scopes).chunk_by(|a, b| a.0 == b.0).peekable();
        let mut stack = Vec::new();
        for (number, frame) in answer.frames.iter().enumerate() {
            let inside = frame.pc.saturating_sub((number > 0).into());
            // Elsewhere an unwinder can only offer the nearest record.
            let is_carried =
                observed.logical.scopes.binary_search_by_key(&number, |(frame, _)| *frame).is_ok();
            if let Some(scopes) = by_frame.next_if(|scopes| scopes[0].0 == number).filter(|_| is_carried) {
                let text = namer.scopes(scopes.iter().map(|(_, scope)| scope));
                // An interpreter's instructions serve every function.
                let own = witness.index_of(inside).filter(|index| witness.notes[*index].line > 0);
                self.scopes.extend(own.map(|index| (index, text.clone())));
                stack.push(text);
            } else if observed.work.is_some() {
                stack.push(namer.names.function(inside).map_or("?".into(), |(name, _)| name));
            }
        }
        if let Some(line) = observed.work {
            let path = path.map(|path| format!("[{}] ", namer.path(path.iter()))).unwrap_or_default();
            let (text, order) =
                (format!("line {line:<3} {path}{}", condensed(&stack, " | ")), self.work_stacks.len());
            self.work_stacks.entry(text).or_insert((order, 0)).1 += 1;
        }
    }

    pub fn work_stacks(self) -> Vec<(String, u64)> {
        let mut stacks = Vec::from_iter(self.work_stacks);
        stacks.sort_by_key(|(_, (order, _))| *order);
        stacks.into_iter().map(|(stack, (_, count))| (stack, count)).collect()
    }

    pub fn listing(
        &mut self,
        built: &Built,
        judge: &Judge<'_>,
        verdicts: &HashMap<u64, Verdict>,
    ) -> Vec<Line> {
        let (witness, mut function, mut next) = (&built.witness, (String::new(), 0), 0);
        // A blob's header, with the padding on both sides, is one line.
        let is_filler = |note: &Note| matches!(note.role, Role::Padding | Role::Data) && note.line == 0;
        let starts_piece =
            |note: &Note| witness.names.binary_search_by_key(&note.address, |(range, _)| range.start).is_ok();
        let lines =
            witness.notes.chunk_by(|a, b| is_filler(a) && is_filler(b) && !starts_piece(b)).map(|run| {
                let (index, note, length) = (next, &run[0], run.iter().map(|note| note.length).sum::<u32>());
                next += run.len();
                function = judge.names.function(note.address).unwrap_or(function.clone());
                let text = match note.role {
                    Role::Trap => "(dead: trap)".into(),
                    Role::Padding if run.iter().all(|it| it.role == Role::Padding) => {
                        format!("(dead: padding, {length} bytes)")
                    }
                    Role::Padding | Role::Data => format!("(dead: data, {length} bytes)"),
                    _ => judge
                        .disassembly
                        .get(&note.address)
                        .cloned()
                        .unwrap_or_else(|| format!("(line {} never ran)", note.line)),
                };
                Line {
                    function: function.0.clone(),
                    offset: note.address - function.1,
                    text,
                    rule: self.rules.remove(&index).unwrap_or_default(),
                    scopes: self.scopes.remove(&index).unwrap_or_default(),
                    verdict: verdicts.get(&note.address).copied(),
                }
            });
        lines.collect()
    }
}
