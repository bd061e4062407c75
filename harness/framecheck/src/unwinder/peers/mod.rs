//! Other people's unwinders that can be chosen by name.

mod framehop;

use std::path::Path;
use std::time::Duration;

use self::framehop::Framehop;
use super::{PlugIn, Unwinder};
use crate::Error;

/// Somebody else's unwinder, unmodified. It gets [exact tables](super::Claims::tables).
pub struct Peer {
    /// Its name.
    pub name: &'static str,
    /// What it is.
    pub summary: &'static str,
    /// The Debian packages that hold it, unless it is built in.
    packages: Option<&'static str>,
    /// How it is given the tables and each stop.
    given: &'static str,
    /// It can walk a real program's stops, too.
    traces: bool,
}

/// Every peer.
pub static PEERS: &[Peer] = &[
    Peer {
        name: Framehop::NAME,
        summary: "the framehop crate, on x86_64 and aarch64",
        packages: None,
        given: Framehop::GIVEN,
        traces: true,
    },
    Peer {
        name: "libunwind",
        summary: "nongnu libunwind's unw_step, on x86_64",
        packages: Some("libunwind8"),
        given: "`.eh_frame` and its index; registers and memory through accessors",
        traces: true,
    },
    Peer {
        name: "libunwind-backtrace",
        summary: "nongnu libunwind's unw_backtrace, on x86_64; it gives only pcs",
        packages: Some("libunwind8"),
        given: "`.eh_frame` and its index by `_U_dyn_register`; each stop as a signal's context",
        traces: false,
    },
    Peer {
        name: "libdw",
        summary: "elfutils' libdw",
        packages: Some("libdw1"),
        given: "ELF files with `.eh_frame`; registers and memory by `dwfl_attach_state`",
        traces: true,
    },
    Peer {
        name: "libgcc",
        summary: "GCC's _Unwind_Backtrace, on x86_64",
        packages: Some("libgcc-s1"),
        given: "`.eh_frame` by `__register_frame`; each stop as a signal's context",
        traces: false,
    },
    Peer {
        name: "gdb",
        summary: "the GNU debugger",
        packages: Some("gdb-multiarch"),
        given: "an executable with `.eh_frame` and symbols; each stop as a core file",
        traces: false,
    },
    Peer {
        name: "lldb",
        summary: "LLVM's debugger, on x86_64",
        packages: Some("lldb-19 and python3-lldb-19"),
        given: "an executable with `.eh_frame` and symbols; each stop as a core file",
        traces: false,
    },
];

impl Peer {
    /// The command of framecheck's that runs a peer as a plug-in.
    pub const COMMAND: &str = "serve-peer";

    /// Makes one. `framecheck` is the path of that program, and a stop may take up to `limit`.
    ///
    /// # Errors
    /// Names its package, if it cannot be started.
    pub fn start(&self, framecheck: &Path, limit: Duration) -> Result<Box<dyn Unwinder>, Error> {
        let Some(packages) = self.packages else { return Ok(Box::new(Framehop::default())) };
        let words = vec![framecheck.into(), Self::COMMAND.into(), self.name.into()];
        let mut plug_in = PlugIn::run(words, limit).map_err(|why| {
            Error::Input(format!("cannot start {} ({why}); Debian has it in {packages}", self.name))
        })?;
        plug_in.about.iter_mut().for_each(|about| about.given = self.given.into());
        plug_in.traces = self.traces;
        Ok(Box::new(plug_in))
    }
}
