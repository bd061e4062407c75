//! Runs one case in one dialect on one architecture.

mod details;

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use framecheck_recording::Arch;
use framecheck_recording::file::format::Notes;
use framecheck_synth::{Built, Case, Dialect, Note, Placement, Witness};
use framecheck_trace::{Handover, Seen, Stepper, step_image};

use self::details::{Details, Namer};
use crate::judge::{Judge, Observed, Oracle, Subject};
use crate::tables::rehearse;
use crate::unwinder::Unwinder;
use crate::{Error, Outcome, Track, Verdict};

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
    record_case(job, unwinders, None, on_stop)
}

/// As [`run_case`], and saves the run if there is a `track`.
///
/// # Errors
/// Also fails if the recording cannot be written.
pub fn record_case(
    job: Job<'_>,
    unwinders: &mut [Box<dyn Unwinder>],
    mut track: Option<Track<'_>>,
    on_stop: &dyn Fn(),
) -> Result<CaseRun, Error> {
    let built = job.dialect.build(job.case, job.arch)?;
    let functions = |id| built.witness.function(id).map(|name| job.case.name(name).to_owned());
    let wants_tables = track.is_some()
        || unwinders.iter().map(|it| it.claims()).any(|it| it.tables && it.arches.contains(&job.arch));
    let mut tables = wants_tables.then(|| rehearse(&job, &built)).transpose()?;
    let mut judge = Judge::new(unwinders, Handover::HINDSIGHT);
    judge.is_eager = job.detailed;
    judge.names.learn_from(&built.witness);
    let (mut ran, mut details) = (vec![false; built.witness.notes.len()], Details::default());
    step(&job, &built, &mut |seen, observed, placed| {
        judge.names.placed.clear();
        judge.names.placed.extend_from_slice(placed);
        let published = tables.as_mut().map(|tables| tables.publish(&seen));
        if let Some(track) = &mut track {
            track.add(&seen, &observed.logical, placed, published.as_ref())?;
        }
        let answer = judge.hear(&seen, observed.logical.clone(), published.as_ref())?;
        ran[observed.index] = true;
        if let Some(answer) = answer.filter(|_| job.detailed).cloned() {
            if details.rules.is_empty() {
                // The listing also names code that has yet to run, or never does.
                built.witness.notes.iter().for_each(|note| judge.names.note(&seen.stop, note.address));
            }
            let namer = Namer { built: &built, names: &judge.names, functions: &functions };
            details.rules.entry(observed.index).or_insert_with(|| judge.unwinders[0].explain(&seen.stop));
            details.note_stack(&namer, observed, &answer);
        }
        on_stop();
        Ok(())
    })?;

    let unmet_expects = job.case.unmet_expects().iter().map(|expect| expect.line).collect();
    let subject = Subject {
        case: job.name,
        runtime: job.dialect.runtime,
        version: job.dialect.version,
        unmet_expects,
        functions: &functions,
    };
    let (outcomes, verdicts): (Vec<_>, Vec<_>) = judge.finish(&[], &subject)?.into_iter().unzip();
    track.map_or(Ok(()), |track| track.finish(&subject, &[], notes(job.case, &built.witness)))?;
    let idle_lines = idle_lines(job.case, &built.witness.notes, &ran);
    let listing =
        verdicts.first().filter(|_| job.detailed).map(|verdicts| details.listing(&built, &judge, verdicts));
    Ok(CaseRun {
        outcomes,
        idle_lines,
        listing: listing.unwrap_or_default(),
        work_stacks: details.work_stacks(),
    })
}

/// Takes a stop, what the witnesses make of it, and the code that is in place.
pub(crate) type Visit<'a> = dyn FnMut(Seen<'_>, &Observed, &[Placement]) -> Result<(), Error> + 'a;

/// Runs `built`, which was made for `job`, and checks it against the case as it goes.
pub(crate) fn step(job: &Job<'_>, built: &Built, visit: &mut Visit<'_>) -> Result<(), Error> {
    let (mut oracle, mut failure) = (Oracle::new(job.case, &built.witness), None);
    step_image(&built.image, Stepper::best_for(job.arch)?, &mut |mut seen| {
        let visited = oracle.observe(&seen).and_then(|mut observed| {
            seen.path = observed.path.take();
            visit(seen, &observed, &oracle.placed)
        });
        failure = visited.err();
        if failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    failure.map_or_else(|| oracle.finish(), Err)
}

/// The names that a recording needs, since a replay has neither `case` nor `witness`.
fn notes(case: &Case, witness: &Witness) -> Notes {
    Notes {
        names: witness.names.iter().map(|(range, name)| ((range.start, range.end), name.clone())).collect(),
        functions: witness.functions().map(|(id, name)| (id, case.name(name).into())).collect(),
        ..Notes::default()
    }
}

fn idle_lines(case: &Case, notes: &[Note], ran: &[bool]) -> Vec<u32> {
    let idle = notes.iter().zip(ran).filter(|(note, ran)| !**ran && !note.role.is_dead());
    let lines: BTreeSet<_> = idle.map(|(note, _)| note.line).chain(case.unreached_lines()).collect();
    lines.into_iter().collect()
}
