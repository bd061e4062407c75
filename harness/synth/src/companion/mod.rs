//! Writes the ELF file that a careful JIT would publish for an image: all its code, with a
//! symbol and an unwind table for each function.

mod row;

use std::error::Error;
use std::ops::Range;

use framecheck_recording::{Arch, Image, Module};
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};

pub use self::row::{Cfa, Place, Row};
use crate::eh_frame;
use crate::elf::{EH_FRAME_HDR, Linker, Symbol};

/// The bytes of `.eh_frame_hdr` ahead of its table, and those of each entry.
const HEADER: usize = 12;
const ENTRY: usize = 8;

/// A function, a stub or a trace.
#[derive(Clone, Debug)]
pub struct Described {
    /// The name of its symbol.
    pub name: String,
    /// Its addresses.
    pub range: Range<u64>,
    /// It is in arm's Thumb instruction set.
    pub thumb: bool,
    /// Each holds from its address on. They are in address order.
    pub rows: Vec<(u64, Row)>,
    /// A signal handler returns to it, so the signal's frame stands in for its rows.
    pub is_restorer: bool,
}

/// The file for `image`, whose changing code is now `code`. `functions` are in address order.
///
/// # Errors
/// Fails if a row cannot be encoded.
pub fn companion(image: &Image, code: &[u8], functions: &[Described]) -> Result<Module, Box<dyn Error>> {
    let arch = image.process.arch;
    let mut linker = Linker::new(arch, &image.text.bytes);
    let index_address = linker.next_address();
    let address = index_address + (HEADER + ENTRY * functions.len()).next_multiple_of(16) as u64;
    let (restorers, plain): (Vec<_>, Vec<_>) = functions.iter().partition(|function| function.is_restorer);
    let tables = plain.into_iter().map(|function| (function.range.clone(), program(function, arch)));
    // Unwinders look a return address up less one.
    let restorers = Vec::from_iter(restorers.iter().map(|it| it.range.start - 1..it.range.end));
    let section = eh_frame::encode(arch, tables, &restorers, address)?;
    linker.add_section(EH_FRAME_HDR, &index(arch, &section, address, index_address)?);
    linker.add_section(".eh_frame", &section);
    linker.code = code.into();
    linker.data = vec![0; 16];
    linker.symbols = Vec::from_iter(functions.iter().map(|function| Symbol {
        name: function.name.clone(),
        range: function.range.clone(),
        thumb: function.thumb,
    }));
    Ok(Module { name: "image".into(), file: linker.file(None)?.into(), bias: 0 })
}

fn program(function: &Described, arch: Arch) -> Vec<(u64, gimli::write::CallFrameInstruction)> {
    let entry = Row::at_entry(arch);
    let earlier = std::iter::once(&entry).chain(function.rows.iter().map(|(_, row)| row));
    let changes = earlier.zip(&function.rows).map(|(earlier, (at, row))| (*at, earlier.changes(row, arch)));
    changes.flat_map(|(at, changes)| changes.into_iter().map(move |change| (at, change))).collect()
}

/// The `.eh_frame_hdr`, at `own`, of the `section` that is at `address`.
fn index(arch: Arch, section: &[u8], address: u64, own: u64) -> gimli::Result<Vec<u8>> {
    let (mut section, bases) =
        (EhFrame::new(section, LittleEndian), BaseAddresses::default().set_eh_frame(address));
    section.set_address_size(arch.word() as u8);
    let (mut entries, mut table) = (section.entries(&bases), Vec::new());
    while let Some(entry) = entries.next()? {
        if let CieOrFde::Fde(partial) = entry {
            let fde = partial.parse(EhFrame::cie_from_offset)?;
            table.push([fde.initial_address(), address + fde.offset() as u64]);
        }
    }
    table.sort_unstable();
    let table = Vec::from_iter(table.as_flattened().iter().map(|at| at.wrapping_sub(own)));
    let encodings = [
        gimli::DW_EH_PE_pcrel | gimli::DW_EH_PE_sdata4,
        gimli::DW_EH_PE_udata4,
        gimli::DW_EH_PE_datarel | gimli::DW_EH_PE_sdata4,
    ];
    let words = [address - (own + 4), table.len() as u64 / 2].into_iter().chain(table);
    let header = [1].into_iter().chain(encodings.map(|encoding| encoding.0));
    Ok(header.chain(words.flat_map(|word| (word as u32).to_le_bytes())).collect())
}
