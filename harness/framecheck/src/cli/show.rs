//! `framecheck show`.

use std::fs;
use std::path::PathBuf;

use clap::Args;

use framecheck::{CaseFile, CaseRun, Error, Job, Outcome, find_cases, printable, report, run_case};

use super::options::{Cells, Grading};
use super::output::{applicable, point_at, print, progress, show_again, status};

#[derive(Args)]
pub struct Show {
    /// A case file, or the name of a built-in case
    case: PathBuf,
    #[command(flatten)]
    cells: Cells,
    #[command(flatten)]
    grading: Grading,
    /// Show only this function, and its failures in full; or only those at an
    /// offset in it
    #[arg(long, value_name = "FUNCTION[+0xOFFSET]", allow_hyphen_values = true)]
    at: Option<String>,
    /// Also save the image as an ELF executable
    #[arg(long, value_name = "FILE")]
    elf: Option<PathBuf>,
}

impl Show {
    pub fn execute(self) -> Result<u8, Error> {
        let [file] = &find_cases(std::slice::from_ref(&self.case))?[..] else {
            return Err(Error::Input(format!("{} holds several cases; name one", self.case.display())));
        };
        let (case, cells) = (file.parse()?, self.cells.chosen()?);
        let job = |&(arch, dialect)| Job { name: &file.name, case: &case, arch, dialect, detailed: true };
        let jobs: Vec<_> = cells.iter().map(job).collect();
        let (not_applicable, jobs) = (report::not_applicable(&jobs), applicable(jobs)?);
        if let Some(path) = &self.elf {
            let [Job { arch, dialect, .. }] = jobs[..] else {
                return Err(Error::Input(
                    "--elf saves one image; choose it with --arch and --runtime".into(),
                ));
            };
            let image = dialect.build(&case, arch)?.image;
            fs::write(path, &image.executable).map_err(|error| Error::file("write", path, &error))?;
        }
        let mut outcomes = Vec::new();
        for job in jobs {
            let (mut unwinders, bar) = (self.grading.unwinders()?, progress());
            if unwinders.len() > 1 {
                return Err(Error::Input("show takes one --unwinder".into()));
            }
            let run = run_case(job, &mut unwinders, &|| bar.inc(1));
            bar.finish_and_clear();
            outcomes.extend(self.print(file, run?)?);
        }
        if let Some(at) = self.at.as_ref().filter(|_| outcomes.is_empty()) {
            return Err(Error::Input(format!("the case has no function or instruction {}", printable(at))));
        }
        print(not_applicable)?;
        case.unmet_expects().iter().for_each(point_at);
        status(&outcomes)
    }

    /// Returns the outcomes, unless `--at` names nothing in this dialect's code.
    fn print(&self, file: &CaseFile, mut run: CaseRun) -> Result<Vec<Outcome>, Error> {
        let mut places = Vec::new();
        if let Some(at) = &self.at {
            let place = |line: &framecheck::Line| format!("{}+{:#x}", line.function, line.offset);
            let chosen: Vec<_> = run
                .listing
                .iter()
                .filter(|line| line.function == *at || place(line) == *at)
                .cloned()
                .collect();
            let Some(first) = chosen.first() else { return Ok(Vec::new()) };
            run.listing.retain(|line| line.function == first.function);
            places.extend(chosen.iter().map(place));
        }
        print(format_args!("{}\n", report::listing(&run.listing)))?;
        for outcome in &run.outcomes {
            for failure in outcome.failures.iter().filter(|failure| places.contains(&failure.at)) {
                print(format_args!(
                    "{}\n",
                    report::failure(outcome, failure, &|outcome, failure| show_again(
                        &file.argument,
                        self.grading.argument(outcome),
                        outcome,
                        failure
                    ))
                ))?;
            }
        }
        print(report::summary(&run.outcomes))?;
        Ok(run.outcomes)
    }
}
