//! Runs one case in one dialect on one architecture.

use std::collections::HashMap;
use std::ops::ControlFlow;

use framecheck_recording::Arch;
use framecheck_synth::{Built, Case, Dialect, Note, Role};
use framecheck_trace::{Handover, Seen, Stepper, step_image};

use crate::judge::{FunctionNames, Judge, Observed, Oracle, Subject, scope_text};
use crate::names::Names;
use crate::unwinder::{Answer, Unwinder};
use crate::{Error, Outcome, Verdict};

/// What to run.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// The case's name in results.
    pub name: &'a str,
    /// The case.
    pub case: &'a Case,
    /// The instruction set.
    pub arch: Arch,
    /// The runtime and version.
    pub dialect: &'static Dialect,
    /// Whether to fill in [`CaseRun::listing`] and [`CaseRun::work_stacks`].
    pub detailed: bool,
}

impl Job<'_> {
    /// Why the dialect cannot express the case, with the line at fault.
    pub fn obstacle(&self) -> Option<String> {
        self.dialect.obstacle(self.case).map(|error| format!("line {}: {}", error.line, error.message))
    }
}

/// One static instruction, as the first unwinder fared there.
#[derive(Clone, Debug)]
pub struct Line {
    /// Its function.
    pub function: String,
    /// Its offset there.
    pub offset: u64,
    /// Its disassembly, or why there is none.
    pub text: String,
    /// The rule that the unwinder used.
    pub rule: String,
    /// The inlined frames that the unwinder reported here, or at the return
    /// address if this is a call.
    pub scopes: String,
    /// The worst verdict, or `None` if it never ran.
    pub verdict: Option<Verdict>,
}

/// The results of a [`Job`].
#[derive(Clone, Debug)]
pub struct CaseRun {
    /// One for each unwinder.
    pub outcomes: Vec<Outcome>,
    /// The case's lines that have a statement or an instruction which never ran. The
    /// runtime's own code is line 0.
    pub idle_lines: Vec<u32>,
    /// Every instruction and piece of padding, in address order.
    pub listing: Vec<Line>,
    /// The first unwinder's distinct stacks at the start of `work` statements, in
    /// order of appearance, with how often each was seen.
    pub work_stacks: Vec<(String, u64)>,
}

/// What the first unwinder said, kept for listings and snapshots.
#[derive(Default)]
struct Details {
    /// By the index of the instruction.
    rules: HashMap<usize, String>,
    scopes: HashMap<usize, String>,
    /// The order of appearance and the count.
    work_stacks: HashMap<String, (usize, u64)>,
}

/// Compiles the case, steps it and grades `unwinders`. `on_stop` is called at
/// each stop, to show progress.
///
/// # Errors
/// Fails if the case is not applicable or cannot be compiled or stepped, or if the witnesses of its
/// logical frames disagree.
pub fn run_case(
    job: Job<'_>,
    unwinders: &mut [Box<dyn Unwinder>],
    on_stop: &dyn Fn(),
) -> Result<CaseRun, Error> {
    let built = job.dialect.build(job.case, job.arch)?;
    let functions = |id| built.witness.function(id).map(|name| job.case.name(name).to_owned());
    let (mut judge, mut oracle) =
        (Judge::new(unwinders, Handover::HINDSIGHT), Oracle::new(job.case, &built.witness));
    judge.is_eager = job.detailed;
    let (mut ran, mut details, mut failure) =
        (vec![false; built.witness.notes.len()], Details::default(), None);
    let mut observe = |seen: &Seen<'_>| {
        let observed = oracle.observe(seen)?;
        let answer = judge.hear(seen, observed.logical.clone())?.filter(|_| job.detailed).cloned();
        ran[observed.index] = true;
        if let Some(answer) = answer {
            if details.rules.is_empty() {
                // The listing also names code that has yet to run, or never does.
                built.witness.notes.iter().for_each(|note| judge.names.note(&seen.stop, note.address));
            }
            details.rules.entry(observed.index).or_insert_with(|| judge.unwinders[0].explain(&seen.stop));
            details.note(&built, &observed, &answer, &judge.names, &functions);
        }
        on_stop();
        Ok::<_, Error>(())
    };
    step_image(&built.image, Stepper::best_for(job.arch)?, &mut |seen| {
        failure = observe(&seen).err();
        if failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    failure.map_or_else(|| oracle.finish(), Err)?;

    let unmet_expects = job.case.unmet_expects().iter().map(|expect| expect.line).collect();
    let subject = Subject {
        case: job.name,
        runtime: job.dialect.runtime,
        version: job.dialect.version,
        unmet_expects,
        functions: &functions,
    };
    let (outcomes, verdicts): (Vec<_>, Vec<_>) = judge.finish(&[], &subject)?.into_iter().unzip();
    let idle = built.witness.notes.iter().zip(&ran).filter(|(note, ran)| !**ran && !note.role.is_dead());
    let mut idle_lines: Vec<_> = idle.map(|(note, _)| note.line).chain(job.case.unreached_lines()).collect();
    idle_lines.sort_unstable();
    idle_lines.dedup();
    let listing =
        verdicts.first().filter(|_| job.detailed).map(|verdicts| details.listing(&built, &judge, verdicts));
    let mut work_stacks: Vec<_> = details.work_stacks.into_iter().collect();
    work_stacks.sort_by_key(|(_, (order, _))| *order);
    let work_stacks = work_stacks.into_iter().map(|(stack, (_, count))| (stack, count)).collect();
    Ok(CaseRun { outcomes, idle_lines, listing: listing.unwrap_or_default(), work_stacks })
}

impl Details {
    fn note(
        &mut self,
        built: &Built,
        observed: &Observed,
        answer: &Answer,
        names: &Names,
        functions: FunctionNames<'_>,
    ) {
        let scopes = answer.logical.as_ref().map_or(&[][..], |logical| &logical.scopes);
        let mut by_frame = scopes.chunk_by(|a, b| a.0 == b.0).peekable();
        let mut stack = Vec::new();
        for (number, frame) in answer.frames.iter().enumerate() {
            let inside = frame.pc.saturating_sub((number > 0).into());
            // Elsewhere an unwinder can only offer the nearest record.
            let is_carried =
                observed.logical.scopes.binary_search_by_key(&number, |(frame, _)| *frame).is_ok();
            stack.push(match by_frame.next_if(|scopes| scopes[0].0 == number).filter(|_| is_carried) {
                Some(scopes) => {
                    let text = scopes
                        .iter()
                        .map(|(_, scope)| scope_text(scope, functions))
                        .collect::<Vec<_>>()
                        .join(" ");
                    // An interpreter's instructions serve every function.
                    let own =
                        built.witness.index_of(inside).filter(|index| built.witness.notes[*index].line > 0);
                    self.scopes.extend(own.map(|index| (index, text.clone())));
                    text
                }
                None => names.function(inside).map_or("?".into(), |(name, _)| name),
            });
        }
        if let Some(line) = observed.work {
            let runs = stack.chunk_by(|a, b| a == b).map(|run| {
                if run.len() > 2 { format!("{} x{}", run[0], run.len()) } else { run.join(" | ") }
            });
            let text = format!("line {line:<3} {}", runs.collect::<Vec<_>>().join(" | "));
            let order = self.work_stacks.len();
            self.work_stacks.entry(text).or_insert((order, 0)).1 += 1;
        }
    }

    fn listing(&mut self, built: &Built, judge: &Judge<'_>, verdicts: &HashMap<u64, Verdict>) -> Vec<Line> {
        let mut function = (String::new(), 0);
        // A blob's header, with the padding on both sides, is one line.
        let (notes, mut next) = (&built.witness.notes, 0);
        let is_filler = |note: &Note| matches!(note.role, Role::Padding | Role::Data) && note.line == 0;
        let lines = notes.chunk_by(|a, b| is_filler(a) && is_filler(b)).map(|run| {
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
            let (rule, scopes) = (
                self.rules.remove(&index).unwrap_or_default(),
                self.scopes.remove(&index).unwrap_or_default(),
            );
            Line {
                function: function.0.clone(),
                offset: note.address - function.1,
                text,
                rule,
                scopes,
                verdict: verdicts.get(&note.address).copied(),
            }
        });
        lines.collect()
    }
}
