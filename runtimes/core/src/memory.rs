//! Read access to the target.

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
