//! Parses the bytes of a `.llvm_stackmaps` section.
//!
//! The layout is that of `llvm/lib/CodeGen/StackMaps.cpp` in LLVM 19:
//!
//! ```text
//! header    u8 version, u8 0, u16 0, u32 functions, u32 constants, u32 records
//! function  u64 address, u64 stack size, u64 records
//! constant  u64
//! record    u64 id, u32 offset, u16 0, u16 locations
//!   location  u8 kind, u8 0, u16 size, u16 register, u16 0, i32 value
//!   zeros to a multiple of 8; u16 0, u16 live-outs
//!   live-out  u16 register, u8 0, u8 size
//!   zeros to a multiple of 8
//! ```

use alloc::vec::Vec;

use framecheck_core::Address;

use crate::{Function, LiveOut, Location, Place, Record, StackMap};

const HEADER_SIZE: usize = 16;
const FUNCTION_SIZE: usize = 24;

/// What is wrong with a section, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("at byte {offset} of the stack map section: {fault}")]
pub struct ParseError {
    /// Counts from the section's start.
    pub offset: usize,
    /// What is wrong there.
    pub fault: Fault,
}

/// A way in which a section is malformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The section ends inside this part.
    #[error("the section is truncated; it ends inside {0}")]
    Truncated(&'static str),
    /// The version is not 3.
    #[error("the version is {0}, and only version 3 is supported")]
    Version(u8),
    /// A reserved field or padding in this part is not zero.
    #[error("a reserved field of {0} is not zero")]
    Reserved(&'static str),
    /// The header's record count differs from the functions' sum.
    #[error("the header counts {0} records, but the functions claim {1}")]
    RecordCount(u32, u64),
    /// A location's kind is not 1 to 5.
    #[error("{0} is no kind of location")]
    LocationKind(u8),
    /// A constant's index is past the pool's length.
    #[error("constant {0} is named, but the map has only {1}")]
    ConstantIndex(u32, usize),
}

/// Parses every map in `section`. Linkers put one after another.
///
/// # Errors
/// Names the first malformed field.
pub fn parse(section: &[u8]) -> Result<Vec<StackMap>, ParseError> {
    Ok(parse_with_offsets(section)?.into_iter().map(|(_, map)| map).collect())
}

/// The place of the address of function `index` of the map at `map_offset`.
pub(crate) fn address_field(map_offset: usize, index: usize) -> usize {
    map_offset + HEADER_SIZE + index * FUNCTION_SIZE
}

/// As [`parse`], with each map's offset in the section.
pub(crate) fn parse_with_offsets(section: &[u8]) -> Result<Vec<(usize, StackMap)>, ParseError> {
    let mut reader = Reader { section, offset: 0, field: 0, part: "" };
    let mut maps = Vec::new();
    while maps.is_empty() || reader.offset < section.len() {
        maps.push((reader.offset, reader.map()?));
    }
    Ok(maps)
}

struct Reader<'a> {
    section: &'a [u8],
    offset: usize,
    /// Where the latest field began, and the part that it belongs to.
    field: usize,
    part: &'static str,
}

impl Reader<'_> {
    fn fail(&self, fault: Fault) -> ParseError {
        ParseError { offset: self.field, fault }
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], ParseError> {
        self.field = self.offset;
        let bytes =
            self.section[self.offset..].first_chunk().ok_or(self.fail(Fault::Truncated(self.part)))?;
        self.offset += N;
        Ok(*bytes)
    }

    fn u16(&mut self) -> Result<u16, ParseError> {
        self.bytes().map(u16::from_le_bytes)
    }

    fn u32(&mut self) -> Result<u32, ParseError> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, ParseError> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn zeros<const N: usize>(&mut self) -> Result<(), ParseError> {
        if self.bytes()? == [0; N] { Ok(()) } else { Err(self.fail(Fault::Reserved(self.part))) }
    }

    fn align(&mut self) -> Result<(), ParseError> {
        self.part = "a record's padding";
        if self.offset.is_multiple_of(8) { Ok(()) } else { self.zeros::<4>() }
    }

    /// Reads `count` items. Nothing is reserved, since the count may be corrupt.
    fn list<T>(
        &mut self,
        count: u64,
        part: &'static str,
        mut item: impl FnMut(&mut Self) -> Result<T, ParseError>,
    ) -> Result<Vec<T>, ParseError> {
        (0..count)
            .map(|_| {
                self.part = part;
                item(self)
            })
            .collect()
    }

    fn map(&mut self) -> Result<StackMap, ParseError> {
        self.part = "a header";
        let [version] = self.bytes()?;
        if version != 3 {
            return Err(self.fail(Fault::Version(version)));
        }
        self.zeros::<3>()?;
        let (functions, constants, records) = (self.u32()?, self.u32()?, self.u32()?);
        let count_field = self.field;
        let heads = self.list(functions.into(), "a function", |r| Ok((r.u64()?, r.u64()?, r.u64()?)))?;
        let claimed = heads.iter().fold(0, |sum: u64, head| sum.saturating_add(head.2));
        if claimed != u64::from(records) {
            return Err(ParseError { offset: count_field, fault: Fault::RecordCount(records, claimed) });
        }
        let constants = self.list(constants.into(), "a constant", Self::u64)?;
        let functions = heads.into_iter().map(|(address, stack_size, records)| {
            Ok(Function {
                address: Address(address),
                stack_size: (stack_size != u64::MAX).then_some(stack_size),
                records: self.list(records, "a record", |r| r.record(&constants))?,
                name: None,
                length: None,
            })
        });
        Ok(StackMap { functions: functions.collect::<Result<_, _>>()?, constants })
    }

    fn record(&mut self, constants: &[u64]) -> Result<Record, ParseError> {
        let (id, offset) = (self.u64()?, self.u32()?);
        self.zeros::<2>()?;
        let count = self.u16()?;
        let locations = self.list(count.into(), "a location", |r| r.location(constants))?;
        self.align()?;
        self.part = "a record's live-out count";
        self.zeros::<2>()?;
        let count = self.u16()?;
        let live_outs = self.list(count.into(), "a live-out", |r| {
            let register = r.u16()?;
            r.zeros::<1>()?;
            let [size] = r.bytes()?;
            Ok(LiveOut { register, size })
        })?;
        self.align()?;
        Ok(Record { id, offset, locations, live_outs })
    }

    fn location(&mut self, constants: &[u64]) -> Result<Location, ParseError> {
        let start = self.offset;
        let [kind] = self.bytes()?;
        self.zeros::<1>()?;
        let (size, register) = (self.u16()?, self.u16()?);
        self.zeros::<2>()?;
        let raw = self.u32()?;
        let value = raw.cast_signed();
        let place = match kind {
            1 => Place::Register(register, value),
            2 => Place::Direct(register, value),
            3 => Place::Indirect(register, value),
            4 => Place::Constant(value),
            5 => match constants.get(raw as usize) {
                Some(constant) => Place::ConstantIndex(raw, *constant),
                None => return Err(self.fail(Fault::ConstantIndex(raw, constants.len()))),
            },
            _ => return Err(ParseError { offset: start, fault: Fault::LocationKind(kind) }),
        };
        Ok(Location { place, size })
    }
}
