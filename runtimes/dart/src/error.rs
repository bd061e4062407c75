//! The reasons for which a snapshot cannot be used.

/// Why a snapshot cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AttachError {
    /// The ELF file around it is damaged, or for an unsupported architecture.
    #[error(transparent)]
    File(#[from] framecheck_native::AttachError),
    /// This check failed, so it is damaged or from a release that is not supported.
    #[error("the Dart snapshot has an unknown layout: {0}")]
    UnknownLayout(&'static str),
    /// A part of it lies outside the file or the target's memory.
    #[error("the Dart snapshot has an unknown layout or is cut short: {0}")]
    Unreadable(#[from] framecheck_core::Error),
    /// Its debugging information is damaged.
    #[error("the Dart snapshot's DWARF is malformed: {0}")]
    Dwarf(gimli::Error),
}

impl From<object::Error> for AttachError {
    fn from(error: object::Error) -> Self {
        Self::File(framecheck_native::AttachError::Elf(error))
    }
}

pub(crate) fn require(holds: bool, otherwise: &'static str) -> Result<(), AttachError> {
    holds.then_some(()).ok_or(AttachError::UnknownLayout(otherwise))
}
