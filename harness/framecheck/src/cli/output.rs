//! Talks to the terminal, and picks the exit status.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::time::Duration;

use framecheck::{Error, Failure, Job, Outcome, printable, report};
use framecheck_synth::CaseError;
use indicatif::{ProgressBar, ProgressStyle};

/// Writes to standard output. A reader that has left, as `head` does, is no
/// error.
pub fn print(text: impl Display) -> Result<(), Error> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::Input(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Shows a mistake in a case, with its source.
pub fn point_at(error: &CaseError) {
    // An unbroken first line keeps `file:line` whole for editors and scripts.
    let _ =
        miette::set_hook(Box::new(|_| Box::new(miette::MietteHandlerOpts::new().wrap_lines(false).build())));
    eprintln!("{:?}", miette::Report::new(error.clone()));
}

pub fn complain(error: &Error) {
    match error {
        Error::Case(error) => point_at(error),
        other => eprintln!("error: {}", printable(&other.to_string())),
    }
}

/// Counts stops on standard error, if that is a terminal.
pub fn progress() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {human_pos} stops in {elapsed} {msg}");
    let bar =
        ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}

/// What a shell reads back as `word`.
pub fn quoted(word: &str) -> String {
    match shlex::try_quote(word) {
        // Only bash and its kin can spell a control character visibly.
        Ok(quoted) if !word.contains(char::is_control) => quoted.into_owned(),
        _ => format!("$'{}'", word.as_bytes().escape_ascii()),
    }
}

/// A command line that a shell reads back as `words`.
pub fn command_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    std::iter::once("framecheck".to_owned())
        .chain(words.into_iter().map(quoted))
        .collect::<Vec<_>>()
        .join(" ")
}

/// The `show` command for a failure in the case that `argument` names, by the unwinder that `unwinder` does.
pub fn show_again(argument: &str, unwinder: &str, outcome: &Outcome, failure: &Failure) -> String {
    let runtime = format!("{}@{}", outcome.runtime, outcome.version);
    command_line([
        "show",
        argument,
        "--arch",
        outcome.arch.name(),
        "--runtime",
        &runtime,
        "--unwinder",
        unwinder,
        "--at",
        &failure.at,
    ])
}

/// Those of `jobs` whose dialects can express their cases. If there are none, it
/// lists the reasons and fails.
pub fn applicable(jobs: Vec<Job<'_>>) -> Result<Vec<Job<'_>>, Error> {
    let kept: Vec<_> = jobs.iter().copied().filter(|job| job.obstacle().is_none()).collect();
    if kept.is_empty() {
        print(report::not_applicable(&jobs))?;
        return Err(Error::Harness("nothing was judged: no case is applicable".into()));
    }
    Ok(kept)
}

/// Prints the totals of each cell, and those of each trace by file.
pub fn summarise(outcomes: &[Outcome]) -> Result<(), Error> {
    let (traced, cases): (Vec<_>, Vec<_>) = outcomes.iter().cloned().partition(|outcome| outcome.traced);
    print(report::summary(&cases))?;
    traced
        .chunks(1)
        .try_for_each(|one| print(format_args!("{}{}", report::summary(one), report::modules(&one[0]))))
}

/// The exit status of a run that ended in `outcomes`.
pub fn status(outcomes: &[Outcome]) -> Result<u8, Error> {
    if !outcomes.iter().all(Outcome::passed) {
        Ok(1)
    } else if outcomes.iter().any(Outcome::judged_any) {
        Ok(0)
    } else {
        let is_claimed = outcomes.iter().any(|outcome| outcome.frames.unclaimed < outcome.stops);
        let why = match is_claimed {
            _ if outcomes.iter().any(|outcome| outcome.unsaved > 0) => {
                "the recording lacks the memory that was read"
            }
            true => "no frame was seen to be built or to return",
            false => "none is claimed",
        };
        Err(Error::Harness(format!("no stop could be judged: {why}")))
    }
}
