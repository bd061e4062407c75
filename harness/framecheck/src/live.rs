//! Runs a real program.

use std::ops::ControlFlow;
use std::path::Path;

use framecheck_recording::Process;
use framecheck_recording::file::format::Notes;
use framecheck_trace::{Ending, Handover, JavaFrames, Launch, Seen, step_hosting};
use object::Object;

use crate::judge::{Judge, Subject};
use crate::unwinder::{Hosting, Logical, Unwinder};
use crate::{Error, Outcome, Track};

/// Steps a program and grades `unwinders` on its stacks. `on_stop` is
/// called at each stop, to show progress.
///
/// Returns why the trace ended, and an outcome for each unwinder.
///
/// # Errors
/// Fails if the program cannot be started or stepped, or has unusable metadata.
pub fn run_program(
    launch: &Launch,
    unwinders: &mut [Box<dyn Unwinder>],
    on_stop: &dyn Fn(),
) -> Result<(Ending, Vec<Outcome>), Error> {
    record_program(launch, unwinders, None, on_stop)
}

/// As [`run_program`], and saves the run if there is a `track`.
///
/// # Errors
/// Also fails if the recording cannot be written.
pub fn record_program(
    launch: &Launch,
    unwinders: &mut [Box<dyn Unwinder>],
    mut track: Option<Track<'_>>,
    on_stop: &dyn Fn(),
) -> Result<(Ending, Vec<Outcome>), Error> {
    let (hosting, mut java) = (hosting(unwinders)?, None);
    let guest = hosting.as_ref().map(|hosting| &*hosting.guest);
    let answers_late = guest.is_some_and(|guest| guest.borrow().writes_at_exit());
    let patience = if answers_late { usize::MAX } else { Handover::HINDSIGHT };
    let (mut judge, mut failure) = (Judge::new(unwinders, patience), None);
    let (ending, eras) = step_hosting(launch, guest, &mut |seen| {
        on_stop();
        let mut hear =
            |seen: &Seen<'_>| judge.hear(seen, witness(hosting.as_ref(), &mut java, seen)?, None).map(drop);
        failure = match &mut track {
            Some(track) => track.add_heard(seen, hear).err(),
            None => hear(&seen).err(),
        };
        if failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    failure.map_or(Ok(()), Err)?;
    let name = Path::new(&launch.program).file_name().unwrap_or_default().to_string_lossy();
    let (runtime, version) = judge
        .names
        .runtime()
        .unwrap_or_else(|| (judge.process().map_or("native", runtime_of), "unknown".into()));
    let subject =
        Subject { case: &name, runtime, version: &version, unmet_expects: Vec::new(), functions: &|_| None };
    let graded = judge.finish(&eras, &subject)?;
    track.map_or(Ok(()), |track| track.finish(&subject, &eras, Notes::default()))?;
    Ok((ending, graded.into_iter().map(|(outcome, _)| outcome).collect()))
}

fn hosting(unwinders: &[Box<dyn Unwinder>]) -> Result<Option<Hosting>, Error> {
    let mut all = unwinders.iter().filter_map(|unwinder| unwinder.hosting());
    match (all.next(), all.next()) {
        (first, None) => Ok(first),
        _ => Err(Error::Input("a trace can grade only one profiler, since each takes SIGPROF".into())),
    }
}

/// The true Java frames, if a profiler names them. `java` follows them from stop to stop.
fn witness(
    hosting: Option<&Hosting>,
    java: &mut Option<JavaFrames>,
    seen: &Seen<'_>,
) -> Result<Logical, Error> {
    if let Some(hosting) = hosting.filter(|hosting| hosting.names_methods && java.is_none()) {
        *java = Some(JavaFrames::find(&seen.stop)?.ok_or_else(|| {
            let guest = hosting.guest.borrow();
            Error::Input(format!(
                "{} needs a HotSpot JVM that has started by the first stop; use --after",
                guest.name()
            ))
        })?);
    }
    Ok(Logical { java: java.as_mut().map(|java| java.observe(seen)), ..Logical::default() })
}

fn runtime_of(process: &Process) -> &'static str {
    let has_stack_maps = |file: &[u8]| {
        object::File::parse(file).is_ok_and(|file| file.section_by_name(".llvm_stackmaps").is_some())
    };
    if process.modules.iter().any(|module| has_stack_maps(&module.file)) { "llvm" } else { "native" }
}
