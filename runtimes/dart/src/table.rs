//! The bounds of each function and stub, whichever format they were read from.

use alloc::vec::Vec;
use core::ops::Range;

use framecheck_core::Address;

use crate::error::require;
use crate::{AttachError, Header};

/// One function or stub.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// Its instructions. An InstructionsTable counts the padding after them too.
    pub code: Range<Address>,
    /// The first return address that has a stack map.
    pub first_safepoint: Option<Address>,
}

/// The code of the VM isolate or of one loading unit.
///
/// It is a copy, so a lookup reads nothing from the target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    entries: Vec<Entry>,
    header: Option<Header>,
}

impl Table {
    pub(crate) fn new(entries: Vec<Entry>, header: Option<Header>) -> Result<Self, AttachError> {
        let is_sorted = entries.iter().flat_map(|entry| [entry.code.start, entry.code.end]).is_sorted();
        require(is_sorted, "its table of code is not in address order")?;
        Ok(Self { entries, header })
    }

    /// Every entry, in address order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// What the snapshot says of itself, if the table came from one.
    pub fn header(&self) -> Option<&Header> {
        self.header.as_ref()
    }

    /// The entry that holds the byte at `address`. For a frame, pass
    /// [`Pc::inside`](framecheck_core::Pc::inside): code abuts, so a return address
    /// can be the first byte of the next entry, or lie past the last.
    pub fn entry_at(&self, address: Address) -> Option<&Entry> {
        let entry = self.entries.get(self.entries.partition_point(|entry| entry.code.end <= address))?;
        entry.code.contains(&address).then_some(entry)
    }
}
