//! The `framecheck` command.

#![forbid(unsafe_code)]

mod cli;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let command = cli::Command::parse();
    // A panic has printed its message already, and is the harness's fault.
    ExitCode::from(match std::panic::catch_unwind(|| command.execute()) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => {
            cli::complain(&error);
            error.status()
        }
        Err(_) => 3,
    })
}
