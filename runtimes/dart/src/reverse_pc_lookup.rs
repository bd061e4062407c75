//! Reads the table of 2018 (`runtime/vm/reverse_pc_lookup_cache.{h,cc}`).
//!
//! The VM's own lookup takes the first entry that ends at or after a pc. That suits
//! return addresses, but gives an interrupted first instruction to the function before,
//! and a gap to the function after. So each entry's start is read from its Code too.

use alloc::vec::Vec;

use framecheck_core::{Address, Arch, Memory};

use crate::error::require;
use crate::{AttachError, Entry, Table};

/// A pointer to a heap object is its address plus this.
const HEAP_OBJECT_TAG: i64 = 1;

/// Where a VM of 2018 keeps an isolate's table. It builds that at start-up and exports
/// no symbol for it, so only its embedder can say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReversePcLookupCache {
    /// The C++ object of this name.
    pub address: Address,
    /// The object store's `code_order_table`: a tagged pointer to an Array of Code.
    pub code_order_table: Address,
    /// The offset of `instructions_` in a Code object.
    pub instructions_offset: u16,
    /// `Instructions::HeaderSize()`: the offset of the code in an Instructions object.
    pub header_size: u16,
}

impl Table {
    /// Reads a table of 2018 from a running VM.
    ///
    /// # Errors
    /// Fails if its two arrays are unreadable or disagree.
    pub fn from_cache(
        memory: &dyn Memory,
        arch: Arch,
        cache: &ReversePcLookupCache,
    ) -> Result<Self, AttachError> {
        let word = i64::from(arch.abi().word);
        let field = |object: Address, index: i64| memory.word(arch, object.offset(index * word)?);
        // The isolate comes first.
        let [ends, length, first, last] = [1, 2, 3, 4].map(|index| field(cache.address, index));
        let (ends, length, first, last) = (Address(ends?), length?, Address(first?), Address(last?));
        // An Array has tags, type arguments, a length that is shifted by one, and elements.
        let array = cache.code_order_table.offset(-HEAP_OBJECT_TAG)?;
        let agrees = field(array, 2)? >> 1 == length;
        require(agrees, "its code order table and its end offsets differ in length")?;

        let mut entries: Vec<Entry> = Vec::new();
        for index in 0..length.cast_signed() {
            let code = Address(field(array, 3 + index)?).offset(-HEAP_OBJECT_TAG)?;
            let instructions = Address(memory.word(arch, code.offset(cache.instructions_offset.into())?)?);
            let start = instructions.offset(i64::from(cache.header_size) - HEAP_OBJECT_TAG)?;
            let end = first.offset(memory.unsigned(ends.offset(4 * index)?, 4)?.cast_signed())?;
            let floor = entries.last().map_or(first, |previous| previous.code.end);
            require(floor <= start && start < end, "its code order table is not in address order")?;
            entries.push(Entry { code: start..end, first_safepoint: None });
        }
        let ends_at_last = entries.last().is_some_and(|entry| entry.code.end == last);
        require(ends_at_last, "its last end offset is not its last pc")?;
        Self::new(entries, None)
    }
}
