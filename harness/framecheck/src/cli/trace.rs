//! `framecheck trace`.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use framecheck::{Error, Failure, Outcome, Recorder, Results, printable, record_program, report};
use framecheck_trace::{Launch, Start};

use super::options::{Grading, RecordKinds, seconds};
use super::output::{command_line, print, progress, status, summarise};
use super::reporting::Reporting;

#[derive(Args)]
pub struct Trace {
    /// Start after this long, in the thread that is busiest then
    #[arg(long, value_name = "SECONDS", value_parser = seconds, conflicts_with = "from")]
    after: Option<Duration>,
    /// Start in the first thread to reach this function [default: main, or the
    /// entry point of a stripped program]
    #[arg(long, value_name = "SYMBOL")]
    from: Option<String>,
    /// End the program after this many stops
    #[arg(long, value_name = "N")]
    stops: Option<NonZeroU64>,
    #[command(flatten)]
    grading: Grading,
    #[command(flatten)]
    reporting: Reporting,
    /// Also save every stop to this file, for `replay` and `export`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    kinds: RecordKinds,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Trace {
    pub fn execute(self) -> Result<u8, Error> {
        let expectations = self.reporting.prepare_beside(self.record.as_slice())?;
        let launch = Launch {
            program: self.command[0].clone(),
            arguments: self.command[1..].to_vec(),
            start: self
                .after
                .map(Start::After)
                .or(self.from.clone().map(Start::Function))
                .unwrap_or(Start::Main),
            stops: self.stops.map_or(u64::MAX, NonZeroU64::get),
            record_kinds: self.kinds.kind.clone(),
        };
        let recorder = self.record.as_deref().map(Recorder::create).transpose()?;
        let (track, bar) = (recorder.as_ref().map(|recorder| recorder.track(0)), progress());
        let result = record_program(&launch, &mut self.grading.unwinders()?, track, &|| bar.inc(1));
        bar.finish_and_clear();
        let (ending, outcomes) = result?;
        recorder.map_or(Ok(()), Recorder::finish)?;

        let outcomes = self.reporting.finish(expectations, Results::new(outcomes, None))?;
        print(report::failures(&outcomes, self.reporting.all_failures, &|outcome, failure| {
            self.again(outcome, failure)
        }))?;
        summarise(&outcomes)?;
        print(format_args!("{} {ending}\n", printable(&launch.program.to_string_lossy())))?;
        status(&outcomes)
    }

    /// Later stops give hindsight, so the trace is not cut short at the failure.
    fn again(&self, outcome: &Outcome, _: &Failure) -> String {
        let command: Vec<_> = self.command.iter().map(|word| word.to_string_lossy()).collect();
        let kinds: Vec<_> =
            self.kinds.kind.iter().map(|(id, kind)| format!("--kind={id}={kind:?}").to_lowercase()).collect();
        let options = [
            ("--unwinder", Some(self.grading.argument(outcome).into())),
            ("--after", self.after.map(|time| time.as_secs_f64().to_string())),
            ("--from", self.from.clone()),
            ("--stops", self.stops.map(|stops| stops.to_string())),
        ];
        let options =
            options.iter().filter_map(|(option, value)| Some([*option, value.as_deref()?])).flatten();
        command_line(
            ["trace"]
                .into_iter()
                .chain(options)
                .chain(kinds.iter().map(String::as_str))
                .chain(["--"])
                .chain(command.iter().map(AsRef::as_ref)),
        )
    }
}
