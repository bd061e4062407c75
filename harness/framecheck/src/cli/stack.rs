//! `framecheck stack`.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use framecheck::{Error, ProcessStacks, report, stacks_of};
use serde::Serialize;

use super::output::print;

#[derive(Args)]
pub struct Stack {
    /// The process, or any of its threads
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
    /// Also write the stacks to this file; without one, or with `-`, print them as JSON instead
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    json: Option<PathBuf>,
}

#[derive(Serialize)]
struct Document<'a> {
    format: u32,
    #[serde(flatten)]
    stacks: &'a ProcessStacks,
}

impl Stack {
    pub fn execute(self) -> Result<(), Error> {
        // Any thread that would not stop is let go as the one that seized it ends.
        let walker = std::thread::spawn(move || stacks_of(self.pid));
        let stacks = walker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        if let Some(path) = &self.json {
            let json = serde_json::to_string_pretty(&Document { format: 1, stacks: &stacks });
            let json = json.map_err(|error| Error::Harness(error.to_string()))? + "\n";
            if path == Path::new("-") {
                return print(json);
            }
            fs::write(path, json).map_err(|error| Error::file("write", path, &error))?;
        }
        print(report::stacks(&stacks))
    }
}
