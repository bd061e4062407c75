//! `framecheck run`.

use std::path::PathBuf;

use clap::Args;
use framecheck::{
    CaseFile, CaseRun, Error, Job, Outcome, Recorder, Results, Shard, find_cases, printable, record_case,
    report,
};

use super::jobs::Jobs;
use super::options::{Cells, Grading};
use super::output::{applicable, point_at, print, show_again, status};
use super::reporting::Reporting;

#[derive(Args)]
pub struct Run {
    /// Case files, folders of them, or names of built-in cases and folders
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    cells: Cells,
    #[command(flatten)]
    grading: Grading,
    #[command(flatten)]
    reporting: Reporting,
    /// Also save every stop to this file, for `replay` and `export`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    jobs: Jobs,
    /// Run only the Ith of N equal parts; `merge` joins their results
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
}

impl Run {
    pub fn execute(self) -> Result<u8, Error> {
        let files = find_cases(&self.paths)?;
        let cases = files.iter().map(CaseFile::parse).collect::<Result<Vec<_>, _>>()?;
        let expectations = self.reporting.prepare_beside(self.record.as_slice())?;
        let cells = self.cells.chosen()?;
        let jobs: Vec<_> = (cells.iter())
            .flat_map(|&(arch, dialect)| {
                files.iter().zip(&cases).map(move |(file, case)| Job {
                    name: &file.name,
                    case,
                    arch,
                    dialect,
                    detailed: false,
                })
            })
            .collect();
        let (not_applicable, jobs) = (report::not_applicable(&jobs), applicable(jobs)?);
        let members = jobs.iter().map(|job| format!("{} {} {}", job.name, job.arch, job.dialect));
        let shard = self.shard.map(|shard| shard.of_run(members.chain(self.grading.choices())));
        let jobs = match shard {
            Some(shard) if shard.count > jobs.len() => {
                return Err(Error::Input(format!(
                    "--shard {shard} asks for more parts than the {} there can be",
                    jobs.len()
                )));
            }
            Some(shard) => shard.of(jobs),
            None => jobs,
        };
        let runs = self.run_all(&jobs)?;

        for file in &files {
            let mut own = jobs.iter().zip(&runs).filter(|(job, _)| std::ptr::eq(job.name, &*file.name));
            let Some((_, run)) = own.find(|(_, run)| run.idle_lines.iter().any(|line| *line > 0)) else {
                continue;
            };
            let lines: Vec<_> =
                run.idle_lines.iter().filter(|line| **line > 0).take(9).map(u32::to_string).collect();
            let more = if lines.len() > 8 { " and more" } else { "" };
            eprintln!(
                "note: {}: some code never ran, from line {}{more}",
                printable(&file.argument),
                lines[..lines.len().min(8)].join(", ")
            );
        }
        let outcomes: Vec<Outcome> = runs.into_iter().flat_map(|run| run.outcomes).collect();
        let outcomes = self.reporting.finish(expectations, Results::new(outcomes, shard))?;
        let argument = |outcome: &Outcome| {
            files.iter().find(|file| file.name == outcome.case).map_or("", |file| &file.argument)
        };
        print(report::failures(&outcomes, self.reporting.all_failures, &|outcome, failure| {
            show_again(argument(outcome), self.grading.argument(outcome), outcome, failure)
        }))?;
        cases.iter().flat_map(|case| case.unmet_expects()).for_each(point_at);
        print(not_applicable)?;
        print(report::summary(&outcomes))?;
        status(&outcomes)
    }

    fn run_all(&self, jobs: &[Job<'_>]) -> Result<Vec<CaseRun>, Error> {
        let recorder = self.record.as_deref().map(Recorder::create).transpose()?;
        let runs = self.jobs.each(jobs.len(), |index, on_stop| {
            let (job, track) = (jobs[index], recorder.as_ref().map(|recorder| recorder.track(index)));
            record_case(job, &mut self.grading.unwinders()?, track, on_stop).map_err(|error| match error {
                Error::Harness(fault) => {
                    Error::Harness(format!("{} on {} {}: {fault}", job.name, job.arch, job.dialect))
                }
                other => other,
            })
        })?;
        recorder.map_or(Ok(()), Recorder::finish).map(|()| runs)
    }
}
