//! `framecheck replay`.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::PossibleValuesParser;
use framecheck::{Error, Outcome, RecordedRun, Recording, Results, report};
use framecheck_recording::Arch;

use super::jobs::Jobs;
use super::options::Grading;
use super::output::{command_line, print, status, summarise};
use super::reporting::Reporting;

/// Which of a recording's runs to take.
#[derive(Args)]
pub struct Selection {
    /// Only this case, or those in this folder
    #[arg(long, value_name = "NAME")]
    case: Option<PathBuf>,
    /// Only this instruction set
    #[arg(long, value_parser = PossibleValuesParser::new(Arch::ALL.map(Arch::name).into_iter().chain(["all"])))]
    pub arch: Option<String>,
    /// Only this runtime, or one version of it (repeatable)
    #[arg(long, value_name = "NAME[@VERSION]")]
    runtime: Vec<String>,
}

impl Selection {
    /// It goes by names, since a recording may have a dialect that this release lacks.
    pub fn has(&self, case: &str, arch: Arch, runtime: &str, version: &str) -> bool {
        let is_named = |name: &String| name == runtime || name.split_once('@') == Some((runtime, version));
        self.case.as_ref().is_none_or(|name| Path::new(case).starts_with(name))
            && self.arch.as_ref().is_none_or(|name| name == "all" || name == arch.name())
            && (self.runtime.is_empty() || self.runtime.iter().any(is_named))
    }

    pub fn open(&self, path: &Path) -> Result<Recording, Error> {
        Recording::open(path, |run| self.has(&run.case, run.arch, &run.runtime, &run.version))
    }
}

#[derive(Args)]
pub struct Replay {
    /// Files that --record has written
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    grading: Grading,
    #[command(flatten)]
    reporting: Reporting,
    #[command(flatten)]
    jobs: Jobs,
}

impl Replay {
    pub fn execute(self) -> Result<u8, Error> {
        let expectations = self.reporting.prepare_beside(&self.files)?;
        let recordings =
            self.files.iter().map(|path| self.selection.open(path)).collect::<Result<Vec<_>, _>>()?;
        let runs =
            Vec::from_iter(recordings.iter().flat_map(|it| it.runs().iter().map(move |run| (it, run))));
        if runs.is_empty() {
            return Err(Error::Input("no recorded run has that --case, --arch and --runtime".into()));
        }
        let graded = self.jobs.each(runs.len(), |index, on_stop| {
            let (recording, run) = runs[index];
            recording.replay(run, &mut self.grading.unwinders()?, on_stop)
        })?;
        let outcomes = self.reporting.finish(expectations, Results::new(graded.concat(), None))?;
        // Two traces of one program have the same name.
        let sources = runs.iter().zip(&graded).flat_map(|(run, own)| own.iter().map(move |_| run));
        let sources = Vec::from_iter(outcomes.iter().zip(sources));
        print(report::failures(&outcomes, self.reporting.all_failures, &|outcome, _| {
            let source = sources.iter().find(|(it, _)| std::ptr::eq(*it, outcome));
            source.map(|(_, (recording, run))| self.again(recording, run, outcome)).unwrap_or_default()
        }))?;
        summarise(&outcomes)?;
        status(&outcomes)
    }

    fn again(&self, recording: &Recording, run: &RecordedRun, outcome: &Outcome) -> String {
        let (path, dialect) = (recording.path().to_string_lossy(), outcome.dialect());
        let selection = ["--case", &run.case, "--arch", run.arch.name(), "--runtime", &dialect];
        let selection = selection.into_iter().filter(|_| !run.traced);
        command_line(
            ["replay", &path]
                .into_iter()
                .chain(selection)
                .chain(["--unwinder", self.grading.argument(outcome)]),
        )
    }
}
