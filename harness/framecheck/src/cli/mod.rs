//! The command line.

mod export;
mod fuzz;
mod inspect;
mod jobs;
mod list;
mod merge;
mod options;
mod output;
mod replay;
mod reporting;
mod run;
mod show;
mod stack;
mod trace;

use clap::Parser;
use framecheck::Error;
use framecheck::unwinder::Peer;

pub use self::output::complain;

/// Checks stack unwinders at every instruction of JIT code.
#[derive(Parser)]
#[command(
    name = "framecheck",
    version,
    after_help = "Exit status: 0 every judged stop was exact or as expected; 1 some were not, or an `expect` failed;\n2 bad usage or input, or a missing tool; 3 a fault of the harness, or nothing judged."
)]
pub enum Command {
    /// Run the built-in suite, or these case files and folders
    Run(run::Run),
    /// Step a real program, and judge each stop
    Trace(trace::Trace),
    /// Run random programs, and shrink one that fails to a case file
    Fuzz(fuzz::Fuzz),
    /// Show each instruction of a case beside its rule and verdict
    Show(show::Show),
    /// Grade unwinders on recordings, with no emulator and no program
    Replay(replay::Replay),
    /// Write one stop as a core file, with its expected frames
    Export(export::Export),
    /// Join the results of several shards or runs
    Merge(merge::Merge),
    /// Print every thread's stack in a live process
    Stack(stack::Stack),
    /// Decode LLVM stack maps, or the tables of a Dart snapshot
    Inspect(inspect::Inspect),
    /// List what there is, one a line, the name first
    List(list::List),
    /// Run a peer as a plug-in
    #[command(name = Peer::COMMAND, hide = true)]
    ServePeer {
        /// Its name
        name: String,
    },
}

impl Command {
    /// Returns the exit status.
    pub fn execute(self) -> Result<u8, Error> {
        match self {
            Self::Run(command) => command.execute(),
            Self::Trace(command) => command.execute(),
            Self::Fuzz(command) => command.execute(),
            Self::Show(command) => command.execute(),
            Self::Replay(command) => command.execute(),
            Self::Export(command) => command.execute(),
            Self::Merge(command) => command.execute(),
            Self::Stack(command) => command.execute(),
            Self::Inspect(command) => command.execute().map(|()| 0),
            Self::List(command) => command.execute().map(|()| 0),
            Self::ServePeer { name } => {
                framecheck_peers::serve(&name).map(|()| 0).map_err(|error| Error::Input(error.to_string()))
            }
        }
    }
}
