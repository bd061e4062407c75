//! Inlined frames and lines, from a snapshot's DWARF.
//!
//! The VM's own source maps can be tied to code only by deserializing its heap. The
//! DWARF says the same, and is flattened here so that a query allocates nothing.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use framecheck_core::{Address, Scope};
use gimli::{AttributeValue, DebuggingInformationEntry, Dwarf, EndianSlice, LittleEndian, UnitRef};
use object::{Object, ObjectSection};

use crate::AttachError;

type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// A function of the source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Its name, as in a stack trace.
    pub name: String,
    /// The URI of the file that declares it.
    pub file: Option<String>,
}

/// Code of one function, which may be inlined in another.
struct Instance {
    code: Range<Address>,
    function: u64,
    /// The index of the instance around it, and the line there.
    caller: Option<(usize, Option<u64>)>,
}

#[derive(Default)]
pub(crate) struct DebugInfo {
    /// By the offset of the function's abstract entry, which serves as its identifier.
    functions: Vec<(u64, Function)>,
    instances: Vec<Instance>,
    /// Indices of the instances by their starts, an outer one ahead of those in it.
    order: Vec<usize>,
    /// The line from each address on.
    lines: Vec<(Address, Option<u64>)>,
}

impl DebugInfo {
    pub fn read(file: &object::File<'_>, bias: u64) -> Result<Self, AttachError> {
        let dwarf = Dwarf::load(|id| {
            let bytes = file.section_by_name(id.name()).map(|section| section.data()).transpose()?;
            Ok::<_, AttachError>(Reader::new(bytes.unwrap_or_default(), LittleEndian))
        })?;
        let mut info = Self::default();
        info.add_units(&dwarf, bias).map_err(AttachError::Dwarf)?;
        info.order = (0..info.instances.len()).collect();
        info.order.sort_by_key(|index| info.instances[*index].code.start);
        info.lines.sort_by_key(|(address, _)| *address);
        Ok(info)
    }

    fn add_units(&mut self, dwarf: &Dwarf<Reader<'_>>, bias: u64) -> gimli::Result<()> {
        let mut headers = dwarf.units();
        while let Some(header) = headers.next()? {
            let unit = dwarf.unit(header)?;
            self.add_entries(unit.unit_ref(dwarf), bias)?;
            let Some(mut rows) = unit.line_program.map(|program| program.rows()) else { continue };
            while let Some((_, row)) = rows.next_row()? {
                if !row.end_sequence() {
                    self.lines.push((Address(row.address().wrapping_add(bias)), row.line().map(u64::from)));
                }
            }
        }
        Ok(())
    }

    fn add_entries(&mut self, unit: UnitRef<'_, Reader<'_>>, bias: u64) -> gimli::Result<()> {
        let id = |offset: gimli::UnitOffset| (unit.header.offset().0 as u64).wrapping_add(offset.0 as u64);
        let text = |value| gimli::Result::Ok(unit.attr_string(value)?.to_string_lossy().into_owned());
        // The instances around the current entry, each with its depth.
        let mut around: Vec<(isize, usize)> = Vec::new();
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs()? {
            while around.pop_if(|(depth, _)| *depth >= entry.depth()).is_some() {}
            if let (gimli::DW_TAG_subprogram, Some(name)) = (entry.tag(), entry.attr_value(gimli::DW_AT_name))
            {
                let file = file_of(entry, unit).map(text).transpose()?;
                self.functions.push((id(entry.offset()), Function { name: text(name)?, file }));
            }
            if let (Some(AttributeValue::UnitRef(origin)), Some(code)) =
                (entry.attr_value(gimli::DW_AT_abstract_origin), code_of(entry, bias))
            {
                let line = entry.attr_value(gimli::DW_AT_call_line).and_then(|line| line.udata_value());
                let caller = around.last().map(|(_, index)| (*index, line.filter(|line| *line > 0)));
                around.push((entry.depth(), self.instances.len()));
                self.instances.push(Instance { code, function: id(origin), caller });
            }
        }
        Ok(())
    }

    pub fn function(&self, function: u64) -> Option<&Function> {
        let index = self.functions.binary_search_by_key(&function, |(id, _)| *id).ok()?;
        Some(&self.functions[index].1)
    }

    /// The logical frames at `address`, the most deeply inlined first.
    pub fn scopes(&self, address: Address) -> impl Iterator<Item = Scope> {
        let started = self.order.partition_point(|index| self.instances[*index].code.start <= address);
        // The latest instance to start may have ended, and then one around it is the innermost.
        let innermost = (self.outwards(self.order[..started].last().map(|index| (*index, None))))
            .find(|(index, _)| self.instances[*index].code.contains(&address));
        let row = self.lines[..self.lines.partition_point(|(start, _)| *start <= address)].last();
        self.outwards(innermost.map(|(index, _)| (index, row.and_then(|(_, line)| *line)))).map(
            |(index, line)| Scope {
                function: self.instances[index].function,
                position: line.and_then(|line| line.try_into().ok()),
            },
        )
    }

    /// Each instance's caller has a lower index, so this ends.
    fn outwards(&self, first: Option<(usize, Option<u64>)>) -> impl Iterator<Item = (usize, Option<u64>)> {
        core::iter::successors(first, |(index, _)| self.instances[*index].caller)
    }
}

fn file_of<'a>(
    entry: &DebuggingInformationEntry<Reader<'a>>,
    unit: UnitRef<'_, Reader<'a>>,
) -> Option<AttributeValue<Reader<'a>>> {
    let AttributeValue::FileIndex(index) = entry.attr_value(gimli::DW_AT_decl_file)? else { return None };
    Some(unit.line_program.as_ref()?.header().file(index)?.path_name())
}

/// Dart writes version 2, in which both bounds are addresses.
fn code_of(entry: &DebuggingInformationEntry<Reader<'_>>, bias: u64) -> Option<Range<Address>> {
    let address = |name| match entry.attr_value(name)? {
        AttributeValue::Addr(address) => Some(Address(address.wrapping_add(bias))),
        _ => None,
    };
    Some(address(gimli::DW_AT_low_pc)?..address(gimli::DW_AT_high_pc)?)
}
