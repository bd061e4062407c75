//! `framecheck merge`.

use std::path::PathBuf;

use clap::Args;
use framecheck::{Error, Results, report};

use super::output::{print, status};
use super::reporting::Reporting;

#[derive(Args)]
pub struct Merge {
    /// Files that --json has written
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    reporting: Reporting,
}

impl Merge {
    pub fn execute(self) -> Result<u8, Error> {
        let expectations = self.reporting.prepare()?;
        let outcomes = self.reporting.finish(expectations, Results::merge(&self.files)?)?;
        print(report::failures(&outcomes, self.reporting.all_failures, &|_, _| String::new()))?;
        print(report::summary(&outcomes))?;
        status(&outcomes)
    }
}
