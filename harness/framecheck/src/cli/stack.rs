//! `framecheck stack`.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Args;
use framecheck::{Error, Output, ProcessStacks, report, stacks_of};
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
    /// Name Python functions from this vmprof profile [default: one that the process has open]
    #[arg(long, value_name = "FILE")]
    vmprof: Option<PathBuf>,
    /// Be the process that does the work
    #[arg(long, hide = true)]
    worker: bool,
}

#[derive(Serialize)]
struct Document<'a> {
    format: u32,
    #[serde(flatten)]
    stacks: &'a ProcessStacks,
}

impl Stack {
    /// Stopping a thread and undoing what that has done to its system call are two steps.
    /// They are taken in a process of another group, which whatever ends this one misses.
    pub fn execute(self) -> Result<u8, Error> {
        if self.worker {
            return self.work().map(|()| 0);
        }
        let failed = |why: &dyn std::fmt::Display| Error::Harness(format!("the worker failed: {why}"));
        let mut worker = Command::new(env::current_exe().map_err(|error| failed(&error))?);
        worker.args(["stack", "--worker", &self.pid.to_string()]).process_group(0);
        for (option, path) in [("--json=", self.json), ("--vmprof=", self.vmprof)] {
            worker.args(path.map(|path| [OsStr::new(option), path.as_os_str()].join(OsStr::new(""))));
        }
        let output = worker.output().map_err(|error| failed(&error))?;
        print(String::from_utf8_lossy(&output.stdout))?;
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        output.status.code().and_then(|code| code.try_into().ok()).ok_or_else(|| failed(&output.status))
    }

    fn work(&self) -> Result<(), Error> {
        let stacks = stacks_of(self.pid, self.vmprof.as_deref())?;
        if let Some(path) = &self.json {
            let json = serde_json::to_string_pretty(&Document { format: 1, stacks: &stacks });
            let json = json.map_err(|error| Error::Harness(error.to_string()))? + "\n";
            if path == Path::new("-") {
                return print(json);
            }
            Output::replace(path, json)?;
        }
        print(report::stacks(&stacks))
    }
}
