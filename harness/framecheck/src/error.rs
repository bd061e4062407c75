//! Why a command could not give a verdict.

use std::io;
use std::path::Path;

use framecheck_synth::CaseError;

/// Why there is no verdict.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A case has a mistake.
    #[error(transparent)]
    Case(#[from] CaseError),
    /// Bad usage or input, or a missing tool.
    #[error("{0}")]
    Input(String),
    /// A fault of the harness.
    #[error("{0}")]
    Harness(String),
}

impl Error {
    /// A file of the user's that cannot be read or written.
    pub fn file(verb: &str, path: &Path, error: &io::Error) -> Self {
        Self::Input(format!("cannot {verb} {}: {error}", path.display()))
    }

    /// The command's exit status.
    pub fn status(&self) -> u8 {
        match self {
            Self::Case(_) | Self::Input(_) => 2,
            Self::Harness(_) => 3,
        }
    }
}

impl From<framecheck_trace::Error> for Error {
    fn from(error: framecheck_trace::Error) -> Self {
        if error.is_usage() { Self::Input(error.to_string()) } else { Self::Harness(error.to_string()) }
    }
}
