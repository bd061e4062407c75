//! What becomes of results: the options that compare them with expectations, and save them.

use std::path::PathBuf;

use clap::Args;
use framecheck::{Error, Expectations, Outcome, Output, Results, report};

#[derive(Args)]
pub struct Reporting {
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write them as JUnit's XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Expect the failures that this file lists, and no others
    #[arg(long, value_name = "FILE")]
    expect: Option<PathBuf>,
    /// Rewrite that file to expect what is found, keeping its reasons
    #[arg(long, requires = "expect")]
    pub update: bool,
    /// Show every failure in full
    #[arg(long)]
    pub all_failures: bool,
}

impl Reporting {
    /// Reads the expectations. It fails now if a file could not be written after a long run.
    pub fn prepare(&self) -> Result<Option<Expectations>, Error> {
        self.prepare_beside(&[])
    }

    /// The same for a command that reads or writes `recordings`, which no report may overwrite.
    pub fn prepare_beside(&self, recordings: &[PathBuf]) -> Result<Option<Expectations>, Error> {
        let place = |path: &PathBuf| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        let files: Vec<_> = [&self.json, &self.junit, &self.expect].into_iter().flatten().collect();
        if let Some((_, twice)) = files
            .iter()
            .enumerate()
            .find(|(index, path)| files[..*index].iter().any(|other| place(other) == place(path)))
        {
            return Err(Error::Input(format!(
                "{} is given for two of --json, --junit and --expect",
                twice.display()
            )));
        }
        if let Some(both) =
            files.iter().find(|path| recordings.iter().any(|other| place(other) == place(path)))
        {
            return Err(Error::Input(format!(
                "{} is given both as a recording and for results",
                both.display()
            )));
        }
        let updated = self.expect.iter().filter(|_| self.update);
        self.json.iter().chain(&self.junit).chain(updated).try_for_each(|path| Output::check(path))?;
        let read = if self.update { Expectations::read_or_begin } else { Expectations::read };
        self.expect.as_deref().map(read).transpose()
    }

    /// Compares `results` with `expectations`, and writes each file.
    pub fn finish(
        &self,
        expectations: Option<Expectations>,
        mut results: Results,
    ) -> Result<Vec<Outcome>, Error> {
        if let Some(expectations) = expectations {
            let expectations =
                if self.update { expectations.update(&results.results)? } else { expectations };
            results.results.iter_mut().for_each(|outcome| expectations.apply(outcome));
        }
        if let Some(path) = &self.json {
            let text =
                serde_json::to_string_pretty(&results).map_err(|error| Error::Harness(error.to_string()))?;
            Output::replace(path, text + "\n")?;
        }
        self.junit.iter().try_for_each(|path| Output::replace(path, report::junit(&results.results)))?;
        Ok(results.results)
    }
}
