//! The PyPy dialect: traces with a codemap and a shadow stack, and as much of libpypy as
//! they call.
//!
//! Shapes follow `rpython/jit/backend/{x86,aarch64,arm}/assembler.py` wherever they touch the
//! stack, a return address or the shadow stack. The straight-line code between is shortened.
//! Routines are generated on demand, and the case's profile prunes the functions, so an image
//! holds only what runs.
//!
//! PyPy's code reaches other blocks by absolute addresses, and so does its metadata. So all is
//! generated twice, the second time with the addresses that the first has shown.

mod body;
mod calls;
mod codemap;
mod compiler;
mod frames;
mod interpreter;
mod layout;
mod masm;
mod memory;
mod runtime;
mod stubs;
mod trace;
mod unit;

use std::fmt::Display;

use framecheck_recording::Arch;

use self::layout::Layout;
use self::unit::{Kind, Unit};
use crate::case::{Action, Survey};
use crate::elf::{LARGEST_STACK, Linker, Symbol};
use crate::{Built, Case, CaseError, Dialect, Witness, eh_frame};

pub(crate) const DIALECT: Dialect = Dialect {
    runtime: "pypy",
    version: "7.3",
    summary: "a skiplist of codemaps, and vmprof's shadow stack",
    // Real PyPy has only root records on aarch64, and neither structure on arm.
    label: |arch| if arch == Arch::X86_64 { "live" } else { "our extension" },
    obstacle,
    build,
};

fn obstacle(case: &Case) -> Option<CaseError> {
    case.first_lacking(|action| match action {
        Action::Fill(_) => Some("PyPy has no stub that fills an array"),
        Action::Alloca(_) => Some("PyPy's frames have a fixed size"),
        Action::TailCall { .. } => Some("PyPy makes no tail calls"),
        _ => action.needs_bare_process(),
    })
}

fn build(case: &Case, arch: Arch) -> Result<Built, CaseError> {
    let failed = |error: &dyn Display| case.unencodable(arch, error);
    let Survey { instructions, stack, depth } = case.survey;
    // A call may pass through three C functions, and a guard's failure through two more.
    let stack = stack + 512 * depth + 4096;
    if stack > LARGEST_STACK {
        return Err(failed(&"its frames need too much stack"));
    }
    let (_, draft) = generate(case, arch, None)?;
    let (mut unit, layout) = generate(case, arch, Some(&draft))?;

    let text = &layout.code.bytes[..(layout.text_end - case.bases.text) as usize];
    let mut linker = Linker::of(case, arch, text);
    let library = || unit.pieces.iter().filter(|piece| matches!(piece.kind, Kind::C));
    let frames =
        eh_frame::write(arch, &layout.code, library().map(|it| &it.frames), &[], linker.next_address());
    linker.add_section(".eh_frame", &frames.map_err(|error| failed(&error))?);
    linker.symbols =
        library().map(|it| Symbol { name: it.name.clone(), range: layout.home(it), thumb: false }).collect();
    linker.exports = &runtime::EXPORTS;
    linker.return_addresses = unit.return_addresses.iter().map(|label| layout.after(*label)).collect();
    let placements = unit.placements(&layout);
    linker.code = layout.first_code(&placements);
    unit.fill_templates(&layout);
    (linker.data, linker.heap) = (std::mem::take(&mut unit.data.bytes), std::mem::take(&mut unit.heap.bytes));

    // One statement may copy all the code, or pass every node of the skiplist.
    let instructions = instructions.saturating_mul(4 + layout.code.bytes.len() as u64 / 32);
    let notes = layout.notes(&(case.bases.text..layout.text_end));
    let mut image =
        linker.link(notes, Survey { instructions, stack, depth }).map_err(|error| failed(&error))?;
    image.instructions.extend(layout.first_instructions(&placements));
    image.rewrites = unit.rewrites(&layout);

    let generated = unit.pieces.iter().filter(|piece| !matches!(piece.kind, Kind::C));
    let scopes = unit.program.scopes;
    let witness = Witness {
        placements,
        has_call_path: true,
        names: generated.map(|piece| (layout.home(piece), piece.name.clone())).collect(),
        functions: scopes.iter().filter(|it| it.id != 0).map(|scope| (scope.id, scope.name)).collect(),
        notes: layout.code.notes,
        scopes,
        ..Witness::default()
    };
    Ok(Built { image, witness })
}

fn generate<'a>(
    case: &'a Case,
    arch: Arch,
    draft: Option<&'a Layout>,
) -> Result<(Unit<'a>, Layout), CaseError> {
    let mut unit = Unit::new(case, arch, draft)?;
    unit.generate()?;
    let layout = unit.lay_out().map_err(|error| case.unencodable(arch, &error))?;
    Ok((unit, layout))
}
