//! Recordings: runs that are saved in a file, as `docs/recordings.md` specifies.
//!
//! A recording is a ZIP archive. [`Writer`] and [`Archive`] are its two ends, [`StopWriter`] and
//! [`StopReader`] those of one run's stops, and [`mod@format`] has all that is written.
//!
//! Every failure to read one is an [`io::Error`] whose text says what is wrong with the file.

mod archive;
pub mod format;
mod memory;
mod reader;
mod stream;
mod writer;

use std::io;

pub use self::archive::{Archive, Member, Spool, Writer};
pub use self::memory::{Misses, Saved};
pub use self::reader::StopReader;
pub use self::stream::{Incoming, Outgoing};
pub use self::writer::StopWriter;

/// The error for a recording that breaks the format.
pub fn damaged(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {why}"))
}

/// Fails as [`damaged`] unless `holds`.
///
/// # Errors
/// With `otherwise` as the reason.
pub fn require(holds: bool, otherwise: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(damaged(otherwise)) }
}
