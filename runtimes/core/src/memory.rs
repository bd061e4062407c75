//! Read access to the target.

use core::cell::Cell;

use crate::{Address, Arch, Error};

/// The target's memory. It may be torn or unmapped, so every read can fail.
pub trait Memory {
    /// Fills `buffer` from `address`.
    ///
    /// # Errors
    /// Fails with [`Error::Unreadable`] unless every byte can be read.
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), Error>;

    /// Reads a little-endian number of `size` bytes, at most eight.
    ///
    /// # Errors
    /// As [`Memory::read`].
    fn unsigned(&self, address: Address, size: usize) -> Result<u64, Error> {
        let mut bytes = [0; 8];
        self.read(address, bytes.get_mut(..size).ok_or(Error::Unreadable(address))?)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads one of `arch`'s machine words.
    ///
    /// # Errors
    /// As [`Memory::read`].
    fn word(&self, arch: Arch, address: Address) -> Result<u64, Error> {
        self.unsigned(address, arch.abi().word.into())
    }
}

/// Memory that remembers a failed read. Code that searches or interprets can then take a failure
/// as a dead end, and its caller still knows not to trust the result.
pub struct Watched<'a> {
    memory: &'a dyn Memory,
    failure: Cell<Option<Error>>,
}

impl<'a> Watched<'a> {
    /// Starts to watch `memory`.
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, failure: Cell::new(None) }
    }

    /// Returns `result`, unless a read has failed.
    ///
    /// # Errors
    /// Gives the latest failure.
    pub fn vouch_for<T>(&self, result: T) -> Result<T, Error> {
        self.failure.get().map_or(Ok(result), Err)
    }

    /// The value of `answer`, which a runtime has worked out from reads of its own. It is noted
    /// if one of those has failed.
    pub(crate) fn note<T>(&self, answer: Result<T, Error>) -> Option<T> {
        if let Err(error @ Error::Unreadable(_)) = answer {
            self.failure.set(Some(error));
        }
        answer.ok()
    }
}

impl Memory for Watched<'_> {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), Error> {
        self.memory.read(address, buffer).inspect_err(|error| self.failure.set(Some(*error)))
    }
}

/// A copy of one range of the target's memory.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    /// The address of the first byte.
    pub start: Address,
    /// The contents.
    pub bytes: &'a [u8],
}

impl Memory for Region<'_> {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), Error> {
        let bytes = address
            .0
            .checked_sub(self.start.0)
            .and_then(|offset| usize::try_from(offset).ok())
            .and_then(|offset| self.bytes.get(offset..)?.get(..buffer.len()))
            .ok_or(Error::Unreadable(address))?;
        buffer.copy_from_slice(bytes);
        Ok(())
    }
}

impl<const N: usize> Memory for [Region<'_>; N] {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), Error> {
        let found = self.iter().any(|region| region.read(address, buffer).is_ok());
        found.then_some(()).ok_or(Error::Unreadable(address))
    }
}
