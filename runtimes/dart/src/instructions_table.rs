//! Finds and reads the InstructionsTable of Dart 2.18 and later.
//!
//! The table is an object in the read-only image that follows the serialized heap,
//! and the heap's header gives its offset. So no deserializer is needed. The layout
//! is that of `runtime/vm/{snapshot.h,app_snapshot.cc,image_snapshot.h,raw_object.h}`.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use framecheck_core::{Address, Arch, Memory};

use crate::error::require;
use crate::{AttachError, Entry, Table};

const MAGIC: u64 = 0xdcdc_f5f5;
const HASH_LENGTH: usize = 32;
const LONGEST_FEATURES: usize = 4096;

/// What a snapshot says of the VM that it was made for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// A hash of the VM's sources.
    pub version: String,
    /// The build's options and target, separated by spaces.
    pub features: String,
}

struct Cursor<'a> {
    memory: &'a dyn Memory,
    at: Address,
}

impl<'a> Cursor<'a> {
    fn unsigned(&mut self, size: u8) -> Result<u64, AttachError> {
        let value = self.memory.unsigned(self.at, size.into())?;
        self.at = self.at.offset(size.into())?;
        Ok(value)
    }

    /// Seven bits a byte, lowest first. In the heap's stream the last byte has its top
    /// bit set, and in a stack map every other does.
    fn varint(&mut self, last_bit: u64) -> Result<u64, AttachError> {
        let mut value = 0;
        for shift in (0..63).step_by(7) {
            let byte = self.unsigned(1)?;
            value |= (byte & 0x7f) << shift;
            if byte >> 7 == last_bit {
                return Ok(value);
            }
        }
        Err(AttachError::UnknownLayout("a number in it has no end"))
    }

    /// Printable text, up to a NUL or to `longest` bytes.
    fn text(&mut self, longest: usize) -> Result<String, AttachError> {
        let mut text = String::new();
        while text.len() < longest {
            match self.unsigned(1)? as u8 {
                0 => break,
                byte @ b' '..=b'~' => text.push(byte.into()),
                _ => return Err(AttachError::UnknownLayout("its version and features are not text")),
            }
        }
        Ok(text)
    }

    fn ahead(&self, bytes: u64) -> Result<Cursor<'a>, AttachError> {
        let at = self.at.0.checked_add(bytes).ok_or(AttachError::UnknownLayout("an offset is too large"))?;
        Ok(Cursor { memory: self.memory, at: Address(at) })
    }
}

/// An image of instructions.
struct Instructions {
    start: Address,
    /// What the entries must lie in.
    payload: Range<Address>,
    /// From the first entry's start to the last one's end.
    length: u64,
    /// Of the objects in it, and of the read-only image.
    alignment: u64,
}

impl Instructions {
    /// Two words give the image's size and the offset of its one object, which has
    /// five words ahead of the code. The second of those is the code's length.
    fn read(start: Cursor<'_>, word: u8) -> Result<Self, AttachError> {
        let mut header = start.ahead(0)?;
        let (size, alignment) = (header.unsigned(word)?, header.unsigned(word)?);
        let is_plausible = alignment.is_power_of_two() && (8..=4096).contains(&alignment);
        require(is_plausible, "its instructions do not begin with a size and an alignment")?;
        let payload = start.ahead(alignment + 5 * u64::from(word))?.at..start.ahead(size)?.at;
        let length = start.ahead(alignment + u64::from(word))?.unsigned(word)?;
        Ok(Self { start: start.at, payload, length, alignment })
    }
}

impl Table {
    /// Reads the table of a snapshot from the addresses of its data and its
    /// instructions: those that an embedder gives the VM. `memory` may be a live
    /// process. `is_deferred` is for any loading unit but the first.
    ///
    /// # Errors
    /// Names the first thing that is not as Dart 2.18 to 3.12 lay it out.
    pub fn read(
        memory: &dyn Memory,
        arch: Arch,
        data: Address,
        instructions: Address,
        is_deferred: bool,
    ) -> Result<Self, AttachError> {
        let (word, data) = (arch.abi().word, Cursor { memory, at: data });
        let mut heap = data.ahead(0)?;
        require(heap.unsigned(4)? == MAGIC, "its data does not begin with the magic number")?;
        let (length, _kind) = (heap.unsigned(8)?, heap.unsigned(8)?);
        require(length <= u32::MAX.into(), "its heap is larger than 4 GiB")?;
        let header = Header { version: heap.text(HASH_LENGTH)?, features: heap.text(LONGEST_FEATURES)? };
        // The program's hash in a deferred unit, then counts of objects and clusters.
        for _ in 0..3 + usize::from(is_deferred) {
            heap.varint(1)?;
        }
        let (with_code, offset) = (heap.varint(1)?, heap.varint(1)?);

        let instructions = Instructions::read(Cursor { memory, at: instructions }, word)?;
        let image = data.ahead((length + 4).next_multiple_of(instructions.alignment))?;
        // The table is the contents of a string, whose header has tags, a length and a hash.
        let table = image.ahead(offset)?.ahead(if word == 8 { 16 } else { 12 })?;
        Self::new(entries(&table, with_code, &instructions)?, Some(header))
    }
}

fn entries(table: &Cursor<'_>, with_code: u64, image: &Instructions) -> Result<Vec<Entry>, AttachError> {
    let mut fields = table.ahead(4)?;
    let (length, first_with_code, _padding) = (fields.unsigned(4)?, fields.unsigned(4)?, fields.unsigned(4)?);
    require(
        length > 0 && length.checked_sub(first_with_code) == Some(with_code),
        "its header does not lead to an InstructionsTable",
    )?;
    let mut entries: Vec<Entry> = Vec::new();
    for _ in 0..length {
        let (start, stack_map) = (image.start.offset(fields.unsigned(4)? as i64)?, fields.unsigned(4)?);
        require(image.payload.contains(&start), "its table names code outside its instructions")?;
        if let Some(previous) = entries.last_mut() {
            require(previous.code.start < start, "its table of code is not in address order")?;
            previous.code.end = start;
        }
        let first_safepoint = first_safepoint(table, stack_map)?.map(|offset| start.offset(offset as i64));
        entries.push(Entry { code: start..image.payload.end, first_safepoint: first_safepoint.transpose()? });
    }
    let end = Address(entries[0].code.start.0.saturating_add(image.length));
    if let Some(last) = entries.last_mut() {
        require(
            last.code.start < end && end <= last.code.end,
            "its table and the length of its code disagree",
        )?;
        last.code.end = end;
    }
    Ok(entries)
}

/// CompressedStackMaps begin with their size above two flags. Each record then begins
/// with the distance from the previous one's return address, or from the entry's start.
fn first_safepoint(table: &Cursor<'_>, offset: u64) -> Result<Option<u64>, AttachError> {
    let mut maps = table.ahead(offset)?;
    (offset != 0 && maps.unsigned(4)? >> 2 != 0).then(|| maps.varint(0)).transpose()
}
