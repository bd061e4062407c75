//! `framecheck fuzz`.

use std::collections::BTreeSet;
use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use clap::Args;
use framecheck::{Error, Fuzzer, Job, Outcome, Output, Results, printable, report, run_case};
use framecheck_recording::Arch;
use framecheck_synth::Case;

use super::jobs::Jobs;
use super::options::{Cells, Grading};
use super::output::{command_line, print, show_again, status};
use super::reporting::Reporting;

type Ran = Result<Vec<Outcome>, Error>;

#[derive(Args)]
pub struct Fuzz {
    /// The same seed gives the same programs, on any host and for any architecture
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// How many to run on each architecture; they go to each runtime in turn
    #[arg(long, value_name = "N", default_value = "1000", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    programs: u32,
    /// Stop once this many have failed
    #[arg(long, value_name = "N", default_value = "1")]
    failures: NonZeroUsize,
    /// Where to write the shrunk case of each failure
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    #[command(flatten)]
    cells: Cells,
    #[command(flatten)]
    grading: Grading,
    #[command(flatten)]
    reporting: Reporting,
    #[command(flatten)]
    jobs: Jobs,
}

impl Fuzz {
    pub fn execute(self) -> Result<u8, Error> {
        let (expectations, cells) = (self.reporting.prepare()?, self.cells.chosen()?);
        fs::create_dir_all(&self.out).map_err(|error| Error::file("make", &self.out, &error))?;
        let by_arch = Vec::from_iter(cells.chunk_by(|a, b| a.0 == b.0));
        let fuzzer = Fuzzer::new(self.seed, &Vec::from_iter(by_arch[0].iter().map(|(_, dialect)| *dialect)));
        let job = |index: usize| ((index / by_arch.len()) as u64 + 1, by_arch[index % by_arch.len()][0].0);

        // Every program ahead of the last failure that counts is run, so the result is the same for any --jobs.
        let failed = Mutex::new(BTreeSet::new());
        let failed = || failed.lock().unwrap_or_else(PoisonError::into_inner);
        let is_wanted =
            |index| failed().iter().nth(self.failures.get() - 1).is_none_or(|last| index <= *last);
        let mut runs =
            self.jobs.each_while(self.programs as usize * by_arch.len(), is_wanted, |index, on_stop| {
                let ((number, arch), unwinders) = (job(index), &|| self.grading.unwinders());
                let ran = match fuzzer.run(number, arch, unwinders, on_stop) {
                    Err(error @ Error::Input(_)) => return Err(error),
                    ran => ran.map(|mut outcomes| {
                        outcomes
                            .iter_mut()
                            .for_each(|it| expectations.iter().for_each(|known| known.apply(it)));
                        outcomes
                    }),
                };
                if !ran.as_ref().is_ok_and(|it| self.reporting.update || it.iter().all(Outcome::passed)) {
                    failed().insert(index);
                }
                Ok(ran)
            })?;
        runs.truncate((0..runs.len()).take_while(|index| is_wanted(*index)).count());

        let failures = Vec::from_iter(failed().iter().copied().take(self.failures.get()));
        let reports = self.jobs.each(failures.len(), |index, _| {
            let (number, arch) = job(failures[index]);
            self.shrink(&fuzzer, number, arch, &runs[failures[index]])
        })?;
        reports.iter().try_for_each(print)?;
        let faults = runs.iter().filter(|ran| ran.is_err()).count();
        let outcomes = Vec::from_iter(runs.into_iter().flatten().flatten());
        let outcomes = self.reporting.finish(expectations, Results::new(outcomes, None))?;
        print(report::summary(&outcomes))?;
        if faults > 0 {
            return Err(Error::Harness(format!("{faults} of the programs could not be judged")));
        }
        status(&outcomes)
    }

    /// Writes the shrunk case, and returns the report on it.
    fn shrink(&self, fuzzer: &Fuzzer, number: u64, arch: Arch, first: &Ran) -> Result<String, Error> {
        let culprit = first.as_ref().ok().and_then(|all| all.iter().position(|it| !it.passed()));
        let text = fuzzer.shrink(number, arch, &|| self.grading.unwinders(), |ran| match (ran, culprit) {
            (Ok(outcomes), Some(index)) => !outcomes[index].passed(),
            (ran, culprit) => ran.is_err() && culprit.is_none(),
        });
        let (dialect, path) = (fuzzer.dialect(number), self.save(&fuzzer.name(number), &text)?);
        let (path, case) = (path.display().to_string(), Case::parse("shrunk", &text)?);
        let job = Job { name: path.trim_end_matches(".kdl"), case: &case, arch, dialect, detailed: false };
        let result = match run_case(job, &mut self.grading.unwinders()?, &|| {}) {
            Ok(run) => report::failures(&run.outcomes, self.reporting.all_failures, &|outcome, failure| {
                show_again(&path, self.grading.argument(outcome), outcome, failure)
            })
            .to_string(),
            Err(error) => {
                let again =
                    command_line(["run", &path, "--arch", arch.name(), "--runtime", &dialect.to_string()]);
                format!("{}\n  again: {again}\n\n", printable(&error.to_string()))
            }
        };
        let lines = String::from_iter(text.lines().map(|line| format!("    {line}\n")));
        Ok(format!(
            "program {number} fails on {arch} {dialect}, and shrinks to {}:\n{lines}{result}",
            printable(&path)
        ))
    }

    /// A file that holds something else may be the user's work, so it stays.
    fn save(&self, name: &str, text: &str) -> Result<PathBuf, Error> {
        static CHOOSING: Mutex<()> = Mutex::new(());
        let _held = CHOOSING.lock();
        let mut path = self.out.join(format!("{name}.kdl"));
        for count in 2.. {
            if !path.exists() || fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
                break;
            }
            path.set_file_name(format!("{name}-{count}.kdl"));
        }
        Output::replace(&path, text).map(|()| path)
    }
}
