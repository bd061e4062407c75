//! One field of a C++ object in the target.

use framecheck_core::{Address, Error, Memory};

/// Where a field is in its object, and how it is stored. A static field counts
/// from address 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub offset: u64,
    pub size: u8,
    pub signed: bool,
}

/// The address `bytes` past `base`.
pub(crate) fn past(base: Address, bytes: u64) -> Result<Address, Error> {
    base.0.checked_add(bytes).map(Address).ok_or(Error::Unreadable(base))
}

impl Field {
    /// The same field of the object that is embedded at `offset`.
    pub fn within(self, offset: u64) -> Self {
        Self { offset: self.offset.saturating_add(offset), ..self }
    }

    pub fn number(self, memory: &dyn Memory, object: Address) -> Result<i64, Error> {
        let bits = memory.unsigned(past(object, self.offset)?, self.size.into())?.cast_signed();
        let unused = if self.signed { 64 - 8 * u32::from(self.size) } else { 0 };
        Ok(bits << unused >> unused)
    }

    /// A number that cannot be negative.
    pub fn count(self, memory: &dyn Memory, object: Address) -> Result<u64, Error> {
        self.number(memory, object)?.try_into().map_err(|_| Error::Metadata(object))
    }

    pub fn pointer(self, memory: &dyn Memory, object: Address) -> Result<Address, Error> {
        Ok(Address(self.number(memory, object)?.cast_unsigned()))
    }

    /// The pointer in a static field.
    pub fn global(self, memory: &dyn Memory) -> Result<Address, Error> {
        self.pointer(memory, Address(0))
    }
}

/// An address that one release keeps as a pointer and another as an offset.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Locator {
    Pointer(Field),
    Offset(Field),
}

impl Locator {
    /// `origin` is what an offset counts from.
    pub fn read(self, memory: &dyn Memory, object: Address, origin: Address) -> Result<Address, Error> {
        match self {
            Self::Pointer(field) => field.pointer(memory, object),
            Self::Offset(field) => origin.offset(field.number(memory, object)?),
        }
    }
}

/// Reads the C string at `address`, cut off if it does not fit `buffer`. Aligned
/// reads never stray into the next page.
pub(crate) fn c_string<'a>(
    memory: &dyn Memory,
    address: Address,
    buffer: &'a mut [u8],
) -> Result<&'a [u8], Error> {
    let mut length = 0;
    while length < buffer.len() {
        let at = past(address, length as u64)?;
        let end = buffer.len().min(length + 16 - (at.0 % 16) as usize);
        memory.read(at, &mut buffer[length..end])?;
        if let Some(nul) = buffer[length..end].iter().position(|byte| *byte == 0) {
            return Ok(&buffer[..length + nul]);
        }
        length = end;
    }
    Ok(buffer)
}
