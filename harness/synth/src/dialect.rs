//! The list of dialects: a runtime at one version.

use std::fmt;

use framecheck_recording::{Arch, Image};

use crate::{Case, CaseError, Witness, dart, hotspot, linked, llvm, pypy};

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
    pub(crate) obstacle: fn(&Case) -> Option<CaseError>,
    pub(crate) build: fn(&Case, Arch) -> Result<Built, CaseError>,
}

/// Every dialect.
pub static DIALECTS: &[Dialect] = &[
    llvm::DIALECT,
    hotspot::JDK_8,
    hotspot::JDK_17,
    hotspot::JDK_25,
    dart::OF_2018,
    dart::DART_2,
    dart::DART_3,
    pypy::DIALECT,
];

impl Dialect {
    /// How the format is verified on `arch`: `live`, `from source` or
    /// `our extension`.
    pub fn label(&self, arch: Arch) -> &'static str {
        (self.label)(arch)
    }

    /// Why `case` is not applicable: the first thing in it that the runtime
    /// cannot express.
    pub fn obstacle(&'static self, case: &Case) -> Option<CaseError> {
        if case.has_libraries() { linked::obstacle(self, case) } else { (self.obstacle)(case) }
    }

    /// Compiles `case`. The same input always gives the same bytes.
    ///
    /// # Errors
    /// Fails if the case is not applicable, or its code is too large to encode.
    pub fn build(&'static self, case: &Case, arch: Arch) -> Result<Built, CaseError> {
        self.obstacle(case).map_or(Ok(()), Err)?;
        if case.has_libraries() { linked::build(self, case, arch) } else { (self.build)(case, arch) }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}@{}", self.runtime, self.version))
    }
}
