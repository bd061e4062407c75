//! `framecheck show`.

use std::fs;
use std::path::PathBuf;

use clap::Args;
use framecheck::unwinder::Registered;
use framecheck::{CaseFile, CaseRun, Error, Job, find_cases, printable, report, run_case};

use super::options::{Cells, unwinder_parser};
use super::output::{point_at, print, progress, show_again, status};

#[derive(Args)]
pub struct Show {
    /// A case file, or the name of a built-in case
    case: PathBuf,
    #[command(flatten)]
    cells: Cells,
    /// The unwinder whose rules and verdicts to show
    #[arg(long, value_name = "NAME", default_value = "core", value_parser = unwinder_parser())]
    unwinder: &'static Registered,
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
        if let Some(path) = &self.elf {
            let [(arch, dialect)] = cells[..] else {
                return Err(Error::Input(
                    "--elf saves one image; choose it with --arch and --runtime".into(),
                ));
            };
            let image = dialect.build(&case, arch)?.image;
            fs::write(path, &image.process.modules[0].file)
                .map_err(|error| Error::file("write", path, &error))?;
        }
        let mut outcomes = Vec::new();
        for (arch, dialect) in cells {
            let bar = progress();
            let run = run_case(
                Job { name: &file.name, case: &case, arch, dialect, detailed: true },
                &mut [(self.unwinder.make)()],
                &|| bar.inc(1),
            );
            bar.finish_and_clear();
            outcomes.extend(self.print(file, run?)?.outcomes);
        }
        case.unmet_expects().iter().for_each(point_at);
        status(&outcomes)
    }

    fn print(&self, file: &CaseFile, mut run: CaseRun) -> Result<CaseRun, Error> {
        let mut places = Vec::new();
        if let Some(at) = &self.at {
            let place = |line: &framecheck::Line| format!("{}+{:#x}", line.function, line.offset);
            let chosen: Vec<_> = run
                .listing
                .iter()
                .filter(|line| line.function == *at || place(line) == *at)
                .cloned()
                .collect();
            let first = chosen.first().ok_or_else(|| {
                Error::Input(format!("the case has no function or instruction {}", printable(at)))
            })?;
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
                        outcome,
                        failure
                    ))
                ))?;
            }
        }
        print(report::summary(&run.outcomes))?;
        Ok(run)
    }
}
