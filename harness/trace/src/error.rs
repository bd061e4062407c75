//! Why stepping failed.

use std::io;

use crate::Ending;

/// Why a program could not be stepped to its end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program could not be started.
    #[error("cannot start `{0}`: {1}")]
    Start(String, io::Error),
    /// The request cannot be met on this machine or for this program.
    #[error("{0}")]
    Unsupported(String),
    /// No loaded file has the function at which to start.
    #[error("neither the program nor a library that it loads at start has a function `{0}`")]
    NoSymbol(String),
    /// The program ended before the first stop.
    #[error("the program {0} before {1}")]
    EndedEarly(Ending, String),
    /// Generated code did what it should not.
    #[error("the generated code {0}")]
    Astray(String),
    /// A request to the system failed.
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

impl Error {
    /// Whether the cause lies in what the user asked for, not in the harness.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Start(..) | Self::Unsupported(_) | Self::NoSymbol(_))
    }
}

/// Names the request that failed.
pub(crate) trait Doing<T> {
    fn doing(self, request: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, request: &'static str) -> Result<T, Error> {
        self.map_err(|error| Error::System(request, error.into()))
    }
}
