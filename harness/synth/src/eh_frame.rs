//! Writes `.eh_frame` through gimli.

use std::ops::Range;

use framecheck_recording::{Arch, SignalFrame};
use gimli::write::{
    Address, CallFrameInstruction, CommonInformationEntry, EhFrame, EndianVec, Expression,
    FrameDescriptionEntry, FrameTable,
};
use gimli::{DW_EH_PE_pcrel, DW_EH_PE_sdata4, Encoding, Format, LittleEndian, Register, X86_64};

use crate::emit::{Assembled, Label};

/// A function's bounds, and each change to its frame with the place from which
/// it holds.
pub(crate) struct Description {
    pub start: Label,
    pub end: Label,
    pub rows: Vec<(Label, CallFrameInstruction)>,
}

/// The section for `functions`, and for the `restorers` that signal handlers return to, to be loaded at `address`.
pub(crate) fn write<'a>(
    arch: Arch,
    code: &Assembled,
    functions: impl Iterator<Item = &'a Description>,
    restorers: &[Range<u64>],
    address: u64,
) -> gimli::write::Result<Vec<u8>> {
    let resolve = |function: &Description| {
        let rows = function.rows.iter().map(|(label, row)| (code.address(*label), row.clone()));
        (code.address(function.start)..code.address(function.end), rows.collect())
    };
    encode(arch, functions.map(resolve), restorers, address)
}

pub(crate) fn return_address_column(arch: Arch) -> Register {
    arch.link().map_or(X86_64::RA, |link| Register(link as u16))
}

/// As [`write`], with addresses in the place of labels.
pub(crate) fn encode(
    arch: Arch,
    functions: impl Iterator<Item = (Range<u64>, Vec<(u64, CallFrameInstruction)>)>,
    restorers: &[Range<u64>],
    address: u64,
) -> gimli::write::Result<Vec<u8>> {
    let word = arch.word() as u8;
    let encoding = Encoding { address_size: word, format: Format::Dwarf32, version: 1 };
    let return_address = return_address_column(arch);
    let mut cie = CommonInformationEntry::new(encoding, 1, -4, return_address);
    cie.fde_address_encoding = DW_EH_PE_pcrel | DW_EH_PE_sdata4;
    let pushed = if arch.link().is_none() { i32::from(word) } else { 0 };
    cie.add_instruction(CallFrameInstruction::Cfa(Register(arch.sp() as u16), pushed));
    if pushed > 0 {
        cie.add_instruction(CallFrameInstruction::Offset(return_address, -pushed));
    }

    let mut table = FrameTable::default();
    let cie = table.add_cie(cie);
    let signal = (!restorers.is_empty()).then(|| table.add_cie(signal_cie(arch, encoding)));
    let restorers =
        restorers.iter().filter_map(|range| Some((signal?, (range.clone(), signal_rows(arch, range.start)))));
    for (cie, (Range { start, end }, rows)) in functions.map(|function| (cie, function)).chain(restorers) {
        // gimli takes the section to be at address 0.
        let relative = Address::Constant(start.wrapping_sub(address) & u64::MAX >> (64 - 8 * word));
        let mut fde = FrameDescriptionEntry::new(relative, (end - start) as u32);
        for (at, row) in rows.into_iter().filter(|(at, _)| *at < end) {
            fde.add_instruction((at - start) as u32, row);
        }
        table.add_fde(cie, fde);
    }
    let mut section = EhFrame(EndianVec::new(LittleEndian));
    table.write_eh_frame(&mut section)?;
    let mut bytes = section.0.into_vec();
    // A zero length ends the section.
    bytes.extend([0; 4]);
    Ok(bytes)
}

/// A signal frame has both the pc and the link register, so the pc needs a column of its own.
fn pc_column(arch: Arch) -> Register {
    Register(arch.registers() as u16)
}

fn signal_cie(arch: Arch, encoding: Encoding) -> CommonInformationEntry {
    let mut cie = CommonInformationEntry::new(encoding, 1, -4, pc_column(arch));
    (cie.fde_address_encoding, cie.signal_trampoline) = (DW_EH_PE_pcrel | DW_EH_PE_sdata4, true);
    cie
}

/// As glibc describes its restorer on x86_64.
fn signal_rows(arch: Arch, start: u64) -> Vec<(u64, CallFrameInstruction)> {
    let (frame, mut rows) = (SignalFrame::of(arch), Vec::new());
    for (number, offset) in frame.registers().chain([(pc_column(arch).0.into(), frame.pc)]) {
        let mut place = Expression::new();
        place.op_breg(Register(arch.sp() as u16), offset.cast_signed());
        rows.push((start, CallFrameInstruction::Expression(Register(number as u16), place.clone())));
        if number == arch.sp() {
            place.op_deref();
            rows.insert(0, (start, CallFrameInstruction::CfaExpression(place)));
        }
    }
    rows
}
