//! Writes a snapshot's DWARF, as `runtime/vm/dwarf.cc` does.
//!
//! Positions are known only at calls. Each holds for all the code since the call before.

use std::collections::HashMap;
use std::error::Error;

use gimli::write::{
    Address, AttributeValue, DwarfUnit, EndianVec, LineProgram, LineString, Sections, UnitEntryId,
};
use gimli::{Encoding, Format, LineEncoding, LittleEndian};

use super::unit::{Piece, Region, Unit};
use crate::emit::Assembled;
use crate::witness::Scope;

const FILE: &[u8] = b"case.dart";

/// A name and contents.
type Section = (&'static str, Vec<u8>);

struct Writer<'a> {
    dwarf: DwarfUnit,
    scopes: &'a [Scope],
    /// The abstract entry of each function, by the number of its name.
    origins: Vec<UnitEntryId>,
    code: &'a Assembled,
}

impl Unit<'_> {
    /// Returns the sections, and gives each scope the offset of its function as its identifier.
    pub fn write_debug_info(&mut self, code: &Assembled) -> Result<Vec<Section>, Box<dyn Error>> {
        let encoding = Encoding { address_size: self.m.word as u8, format: Format::Dwarf32, version: 2 };
        let mut dwarf = DwarfUnit::new(encoding);
        let (folder, file) = (LineString::String(b".".into()), LineString::String(FILE.into()));
        let mut lines = LineProgram::new(encoding, LineEncoding::default(), folder, None, file.clone(), None);
        let file = lines.add_file(file, lines.default_directory(), None);
        dwarf.unit.line_program = lines;
        let origins = self.case.names.iter().map(|name| {
            let origin = dwarf.unit.add(dwarf.unit.root(), gimli::DW_TAG_subprogram);
            dwarf.unit.get_mut(origin).set(gimli::DW_AT_name, AttributeValue::String(name.as_str().into()));
            dwarf.unit.get_mut(origin).set(gimli::DW_AT_decl_file, AttributeValue::FileIndex(Some(file)));
            origin
        });
        let mut writer = Writer { origins: origins.collect(), dwarf, scopes: &self.program.scopes, code };
        self.pieces.iter().filter(|it| it.region == Region::Functions).for_each(|piece| writer.add(piece));

        let mut sections = Sections::new(EndianVec::new(LittleEndian));
        writer.dwarf.write(&mut sections)?;
        let mut written = Vec::new();
        sections.for_each(|id, section| {
            written.extend((!section.slice().is_empty()).then(|| (id.name(), section.slice().to_vec())));
            Ok::<_, gimli::write::Error>(())
        })?;
        let offsets = abstract_entries(&written)?;
        self.program.scopes.iter_mut().for_each(|scope| scope.id = offsets[scope.name.0]);
        Ok(written)
    }
}

/// The offsets of the entries that have a name, which gimli does not tell as it writes them.
fn abstract_entries(sections: &[Section]) -> gimli::Result<Vec<u64>> {
    let sections: HashMap<_, _> = sections.iter().map(|(name, bytes)| (*name, &bytes[..])).collect();
    let dwarf = gimli::Dwarf::load(|id| {
        gimli::Result::Ok(gimli::EndianSlice::new(sections.get(id.name()).unwrap_or(&&[][..]), LittleEndian))
    })?;
    let unit = dwarf.unit(dwarf.unit_header(gimli::DebugInfoOffset(0))?)?;
    let (mut entries, mut offsets) = (unit.entries(), Vec::new());
    while let Some(entry) = entries.next_dfs()? {
        offsets.extend(entry.attr_value(gimli::DW_AT_name).map(|_| entry.offset().0 as u64));
    }
    Ok(offsets)
}

impl Writer<'_> {
    fn add(&mut self, piece: &Piece) {
        let Some(own) = piece.scope else { return };
        let (start, end) = (self.code.address(piece.frames.start), self.code.address(piece.frames.end));
        // The scopes whose entries may yet grow, the function's own first.
        let mut open = vec![(own, self.instance(self.dwarf.unit.root(), own, start))];
        self.bound(open[0].1, gimli::DW_AT_high_pc, end);
        self.dwarf.unit.line_program.begin_sequence(Some(Address::Constant(start)));
        let mut from = start;
        for call in &piece.safepoints {
            let outwards = std::iter::successors(call.scope, |scope| Some(self.scopes[*scope].parent?.0));
            let mut chain = Vec::from_iter(outwards);
            chain.reverse();
            open.truncate(open.iter().zip(&chain).take_while(|((open, _), scope)| open == *scope).count());
            for scope in &chain[open.len()..] {
                open.push((*scope, self.instance(open[open.len() - 1].1, *scope, from)));
            }
            let lines = &mut self.dwarf.unit.line_program;
            (lines.row().address_offset, lines.row().line) = (from - start, call.line.into());
            lines.generate_row();
            from = self.code.address(call.returns_to);
            open[1..].iter().for_each(|(_, entry)| self.bound(*entry, gimli::DW_AT_high_pc, from));
        }
        self.dwarf.unit.line_program.end_sequence(end - start);
    }

    fn instance(&mut self, parent: UnitEntryId, scope: usize, start: u64) -> UnitEntryId {
        let Scope { name, parent: caller, .. } = self.scopes[scope];
        let tag = if caller.is_some() { gimli::DW_TAG_inlined_subroutine } else { gimli::DW_TAG_subprogram };
        let id = self.dwarf.unit.add(parent, tag);
        let entry = self.dwarf.unit.get_mut(id);
        entry.set(gimli::DW_AT_abstract_origin, AttributeValue::UnitRef(self.origins[name.0]));
        if let Some((_, line)) = caller {
            entry.set(gimli::DW_AT_call_line, AttributeValue::Udata(line.into()));
        }
        self.bound(id, gimli::DW_AT_low_pc, start);
        id
    }

    fn bound(&mut self, entry: UnitEntryId, which: gimli::DwAt, address: u64) {
        self.dwarf.unit.get_mut(entry).set(which, AttributeValue::Address(Address::Constant(address)));
    }
}
