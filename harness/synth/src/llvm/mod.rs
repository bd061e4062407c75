//! The LLVM dialect: llc's frame shapes, stack map version 3 and unwind tables.

mod body;
mod convention;
mod frame;
mod lower;
mod needs;
mod prologue;
mod safepoints;
mod stack_map;

use std::fmt::Display;

use foldhash::HashMap;
use framecheck_recording::{Arch, RecordKind};

use self::lower::{Lowered, Lowering};
use crate::case::{Action, Tier, Way};
use crate::elf::{EXIDX, Linker, Symbol};
use crate::{Built, Case, CaseError, Dialect, Safepoint, Witness, eh_frame, emit, exidx};

pub(crate) const DIALECT: Dialect = Dialect {
    runtime: "llvm",
    version: "19",
    summary: "stack map version 3, with or without unwind tables",
    // llc cannot compile a stack map for 32-bit arm.
    label: |arch| if arch == Arch::Arm { "our extension" } else { "live" },
    obstacle,
    build,
};

fn obstacle(case: &Case) -> Option<CaseError> {
    const NO_INTERPRETER: &str = "LLVM has no interpreter";
    let interpreted = case.functions.iter().find(|function| function.tier == Tier::Interpreted);
    interpreted.map(|function| case.source.error(function.span, NO_INTERPRETER)).or_else(|| {
        case.first_lacking(|action| match action {
            Action::Deoptimise | Action::Invalidate => Some(NO_INTERPRETER),
            Action::Call { way: Way::Via(_), .. } | Action::Copy(_) | Action::Fill(_) => {
                Some("LLVM generates no stubs")
            }
            Action::Try { .. } | Action::Throw { .. } => {
                Some("LLVM leaves exceptions to a language's own runtime")
            }
            Action::Suspend => Some("LLVM turns a coroutine into a state machine"),
            _ => action.needs_tracing_jit(),
        })
    })
}

fn build(case: &Case, arch: Arch) -> Result<Built, CaseError> {
    let failed = |error: &dyn Display| case.unencodable(arch, error);
    let Lowered { program, functions, data, exit, restorer } = Lowering::run(case, arch)?;
    let code = emit::assemble(arch, &program, case.bases.text).map_err(|error| failed(&error))?;

    let mut linker = Linker::of(case, arch, &code.bytes);
    linker.data = data;
    let section = stack_map::write(&functions, &code);
    if let Some(section) = section {
        linker.add_section(".llvm_stackmaps", &section);
    }
    let restorer = restorer.map(|[start, end]| code.address(start)..code.address(end));
    // The kernel supplies ARM's, and no table describes those.
    let described_restorer =
        Vec::from_iter(restorer.iter().filter(|_| arch == Arch::X86_64).map(|it| it.start - 1..it.end));
    let has_tables = case.functions.iter().any(|function| function.unwind_table);
    if has_tables && arch == Arch::Arm {
        let bodies: Vec<_> = functions
            .iter()
            .map(|function| (code.address(function.frames.start), function.body.as_ref()))
            .collect();
        let address = linker.next_address();
        let [index, table] =
            exidx::write(&bodies, address, address + (8 * bodies.len() as u64).next_multiple_of(16));
        linker.add_section(EXIDX, &index);
        linker.add_section(".ARM.extab", &table);
    } else if has_tables || !described_restorer.is_empty() {
        let described =
            functions.iter().filter(|function| function.unwind_table).map(|function| &function.frames);
        let section = eh_frame::write(arch, &code, described, &described_restorer, linker.next_address())
            .map_err(|error| failed(&error))?;
        linker.add_section(".eh_frame", &section);
    }

    let mut safepoints = HashMap::default();
    for function in &functions {
        let range = code.address(function.frames.start)..code.address(function.frames.end);
        linker.symbols.push(Symbol { name: function.name.clone(), range, thumb: function.thumb });
        linker.return_addresses.extend(
            function.return_addresses.iter().map(|label| code.address(*label) | u64::from(function.thumb)),
        );
        for record in &function.records {
            if record.kind != RecordKind::Statepoint {
                linker.record_kinds.push((record.id, record.kind));
            }
            for (label, returned) in &record.describes {
                safepoints.insert(
                    (code.address(*label), *returned),
                    Safepoint { is_interpreted: false, values: record.expected.clone() },
                );
            }
        }
    }
    linker.symbols.extend(restorer.clone().map(|range| Symbol {
        name: "__restore_rt".into(),
        range,
        thumb: false,
    }));
    let mut image = linker.link(&code.notes, case.survey).map_err(|error| failed(&error))?;
    let before = |end: u64| code.notes[code.notes.partition_point(|note| note.address < end) - 1].address;
    exit.into_iter().for_each(|end| image.last = before(code.address(end)));
    let restorer = restorer.map(|range| (range.start, before(range.end)));
    let continuations = restorer.iter().map(|(start, _)| *start).collect();
    let functions = program.scopes.iter().map(|scope| (scope.id, scope.name)).collect();
    let witness = Witness {
        notes: code.notes,
        scopes: program.scopes,
        safepoints,
        functions,
        restorer,
        continuations,
        ..Witness::default()
    };
    Ok(Built { image, witness })
}
