//! The names in a vmprof profile (`rlib/rvmprof/src/shared/vmprof.h`, version 6).
//!
//! Five words open the file. Records follow with no padding, each after a marker byte.

use alloc::collections::BTreeMap;
use alloc::string::String;

const SAMPLE: u8 = 1;
const NAME: u8 = 2;
const TRAILER: u8 = 3;
const HEADER: u8 = 5;
const START: u8 = 6;
const META: u8 = 7;
const NATIVE_NAME: u8 = 8;

/// The header's flag for samples that end in a memory size.
const HAS_MEMORY: u8 = 1;
/// Seconds, microseconds and a time zone.
const TIME: usize = 24;
/// Only 64-bit builds have vmprof.
const WORD: usize = 8;

/// Why a file gives no names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// It does not open as a profile does.
    #[error("not a vmprof profile")]
    NotAProfile,
    /// A record starts with this byte, at this offset.
    #[error("the vmprof profile has an unknown record, {0}, at byte {1}")]
    UnknownRecord(u8, usize),
}

/// A function, a class body or a module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CodeObject {
    /// Its name.
    pub name: String,
    /// The line at which it starts.
    pub first_line: u32,
    /// Its source file.
    pub file: String,
}

/// The code objects that a profile names.
#[derive(Clone, Debug, Default)]
pub struct Profile(BTreeMap<u64, CodeObject>);

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn word(&mut self) -> Option<u64> {
        self.bytes(WORD)?.try_into().ok().map(u64::from_le_bytes)
    }

    /// A count, then that many items of `size` bytes.
    fn counted(&mut self, size: usize) -> Option<&'a [u8]> {
        let count = usize::try_from(self.word()?).ok()?;
        self.bytes(count.checked_mul(size)?)
    }
}

impl Profile {
    /// This many bytes are enough for [`Profile::is_opening`].
    pub const OPENING: usize = 5 * WORD;

    /// Whether a file that starts with `bytes` is a profile. The fourth word is the period.
    pub fn is_opening(bytes: &[u8]) -> bool {
        let mut reader = Reader(bytes);
        matches!([(); 5].map(|()| reader.word()), [Some(0), Some(3), Some(0), Some(_), Some(0)])
    }

    /// Reads a profile. One that is still being written may end in the middle of a record.
    ///
    /// # Errors
    /// Fails if it is no profile, or is damaged.
    pub fn parse(file: &[u8]) -> Result<Self, ProfileError> {
        if !Self::is_opening(file) {
            return Err(ProfileError::NotAProfile);
        }
        let (mut profile, mut reader, mut flags) = (Self::default(), Reader(&file[Self::OPENING..]), 0);
        while let Some(&[marker]) = reader.bytes(1) {
            if ![SAMPLE, NAME, TRAILER, HEADER, START, META, NATIVE_NAME].contains(&marker) {
                return Err(ProfileError::UnknownRecord(marker, file.len() - reader.0.len() - 1));
            } else if profile.read_record(marker, &mut reader, &mut flags).is_none() || marker == TRAILER {
                break;
            }
        }
        Ok(profile)
    }

    fn read_record(&mut self, marker: u8, reader: &mut Reader<'_>, flags: &mut u8) -> Option<()> {
        match marker {
            // A count, the stack, then the thread.
            SAMPLE => {
                reader.word()?;
                reader.counted(WORD)?;
                reader.bytes(WORD * (1 + usize::from(*flags & HAS_MEMORY)))?;
            }
            NAME | NATIVE_NAME => {
                let (id, text) = (reader.word()?, String::from_utf8_lossy(reader.counted(1)?));
                self.0.extend(code_object(&text).map(|code| (id, code)));
            }
            // Two bytes of version, the flags, then the interpreter's name.
            HEADER => {
                let &[_, _, given, length] = reader.bytes(4)? else { return None };
                *flags = given;
                reader.bytes(length.into())?;
            }
            META => _ = (reader.counted(1)?, reader.counted(1)?),
            _ => _ = reader.bytes(TIME)?,
        }
        Some(())
    }

    /// The code object that has `id`.
    pub fn get(&self, id: u64) -> Option<&CodeObject> {
        self.0.get(&id)
    }
}

/// From `py:name:line:file`.
fn code_object(text: &str) -> Option<CodeObject> {
    let (name, rest) = text.strip_prefix("py:")?.split_once(':')?;
    let (line, file) = rest.split_once(':')?;
    Some(CodeObject { name: name.into(), first_line: line.parse().ok()?, file: file.into() })
}
