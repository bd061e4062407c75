//! The list of dialects: a runtime at one version.

use std::fmt;

use framecheck_recording::{Arch, Image};

use crate::{Case, CaseError, Witness, llvm};

/// A case, made into a program.
#[derive(Clone, Debug)]
pub struct Built {
    /// What is run, and what unwinders see.
    pub image: Image,
    /// What the program is meant to do, for the judge alone.
    pub witness: Witness,
}

/// One runtime's way of compiling and describing code.
#[derive(Debug)]
pub struct Dialect {
    /// The runtime's name.
    pub runtime: &'static str,
    /// The release whose code shapes it copies.
    pub version: &'static str,
    /// The metadata that it writes.
    pub summary: &'static str,
    pub(crate) label: fn(Arch) -> &'static str,
    pub(crate) build: fn(&Case, Arch) -> Result<Built, CaseError>,
}

/// Every dialect.
pub static DIALECTS: &[Dialect] = &[llvm::DIALECT];

impl Dialect {
    /// How the format is verified on `arch`: `live`, `from source` or
    /// `our extension`.
    pub fn label(&self, arch: Arch) -> &'static str {
        (self.label)(arch)
    }

    /// Compiles `case`. The same input always gives the same bytes.
    ///
    /// # Errors
    /// Fails if the code is too large to encode.
    pub fn build(&self, case: &Case, arch: Arch) -> Result<Built, CaseError> {
        (self.build)(case, arch)
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}@{}", self.runtime, self.version))
    }
}
