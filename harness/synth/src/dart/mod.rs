//! The Dart dialects: an ahead-of-time snapshot, and as much of a VM as it calls.
//!
//! Shapes follow the code of Dart 2.18 and 3.12 on x86_64, and
//! `runtime/vm/compiler/stub_code_compiler_{arm64,arm}.cc`, wherever they touch the stack or
//! a return address. The straight-line code between is shortened. Stubs are generated on
//! demand, and the case's profile prunes the functions, so an image holds only what runs.

mod body;
mod calls;
mod debug_info;
mod masm;
mod stubs;
mod suspension;
mod tables;
mod unit;
mod vm;

use std::fmt::Display;

use framecheck_recording::Arch;

use self::unit::{Region, Unit};
use crate::case::{Action, Event, Function, Mode, Statement, Survey, Tier, statements};
use crate::elf::{LARGEST_STACK, Linker, Symbol, stack_for};
use crate::emit::{Assembled, assemble};
use crate::{Built, Case, CaseError, Dialect, Safepoint, Witness, eh_frame};

/// What differs between releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Version {
    /// The first with bare instructions: a ReversePcLookupCache, a header ahead of each
    /// function, and no suspension.
    Of2018,
    /// 2.18: an InstructionsTable.
    Two,
    /// 3.12: arguments are stored in the frame, and a throw redirects a return address.
    Three,
}

pub(crate) const OF_2018: Dialect = Dialect {
    version: "2018",
    summary: "bare instructions, with an array of end offsets and a code order table",
    label: |_| "from source",
    obstacle: |case| {
        let no_stubs = "in 2018 the compiler turned such a function into a state machine";
        obstacle(case)
            .or_else(|| case.first_lacking(|action| matches!(action, Action::Suspend).then_some(no_stubs)))
    },
    build: |case, arch| build(case, arch, Version::Of2018),
    ..DART_3
};
pub(crate) const DART_2: Dialect =
    Dialect { version: "2", build: |case, arch| build(case, arch, Version::Two), ..DART_3 };
pub(crate) const DART_3: Dialect = Dialect {
    runtime: "dart",
    version: "3",
    summary: "bare instructions, with an InstructionsTable in the snapshot",
    label: |arch| if arch == Arch::X86_64 { "live" } else { "from source" },
    obstacle,
    build: |case, arch| build(case, arch, Version::Three),
};

fn obstacle(case: &Case) -> Option<CaseError> {
    let suspending = suspension::suspending_functions(case);
    let in_function = |function: &Function| {
        if function.tier == Tier::Interpreted {
            return Some(case.source.error(function.span, NO_INTERPRETER));
        }
        statements(&function.body)
            .find_map(|it| Some(case.source.error(it.span, lack(case, function, it, &suspending)?)))
    };
    let main = &case.functions[case.main];
    (case.functions.iter().find_map(in_function))
        .or_else(|| suspending[case.main].then(|| case.source.error(main.span, NOT_RESUMED)))
}

const NO_INTERPRETER: &str = "ahead-of-time Dart has no interpreter";
const NOT_RESUMED: &str = "only a Dart function can resume one that has suspended";

fn lack(
    case: &Case,
    function: &Function,
    statement: &Statement,
    suspending: &[bool],
) -> Option<&'static str> {
    let is_native = function.tier == Tier::Native;
    match statement.action {
        Action::Deoptimise | Action::Invalidate => Some(NO_INTERPRETER),
        Action::Fill(_) => Some("Dart has no stub that fills an array"),
        Action::Alloca(_) => Some("Dart's frames have a fixed size"),
        Action::TailCall { callee, .. } if is_native || case.functions[callee].tier == Tier::Native => {
            Some("only Dart functions make tail calls, and only to each other")
        }
        Action::Call { callee, .. } if is_native && suspending[callee] => Some(NOT_RESUMED),
        _ if is_native && case.profile.has(statement.site, Mode::Compiled, Event::Throws) => {
            Some("Dart's exceptions do not cross C")
        }
        _ => statement.action.needs_tracing_jit().or(statement.action.needs_bare_process()),
    }
}

fn build(case: &Case, arch: Arch, version: Version) -> Result<Built, CaseError> {
    let failed = |error: &dyn Display| case.unencodable(arch, error);
    let survey = survey(case);
    if survey.stack > LARGEST_STACK {
        return Err(failed(&"its frames need too much stack"));
    }
    let parked_sp = case.bases.parked_sp.unwrap_or(stack_for(survey).start);
    let mut unit = Unit::new(case, arch, version, parked_sp as u32);
    unit.generate()?;
    let images = unit.lay_out();
    let mut code = assemble(arch, &unit.program, case.bases.text).map_err(|error| failed(&error))?;
    unit.write_headers(&images, &mut code);

    let mut linker = Linker::of(case, arch, &code.bytes);
    linker.data = unit.data(&code);
    unit.write_tables(&images, &code, &mut linker);
    let described = unit.pieces.iter().filter(|it| it.region == Region::Native).map(|it| &it.frames);
    let claims: Vec<_> = images.iter().map(|image| unit.claim(image)).collect();
    let frames = eh_frame::write(arch, &code, described.chain(&claims), &[], linker.next_address());
    linker.add_section(".eh_frame", &frames.map_err(|error| failed(&error))?);
    linker.unloaded = unit.write_debug_info(&code).map_err(|error| failed(&error))?;
    linker.symbols = Vec::from_iter(unit.pieces.iter().map(|piece| Symbol {
        name: piece.name.clone(),
        range: code.address(piece.frames.start)..code.address(piece.frames.end),
        thumb: false,
    }));
    linker.return_addresses = unit.return_addresses.iter().map(|label| code.address(*label)).collect();
    let mut image = linker.link(&code.notes, survey).map_err(|error| failed(&error))?;
    image.parked_sp = (arch == Arch::Aarch64).then_some((parked_sp, unit.m.sp.into()));
    Ok(Built { image, witness: witness(unit, code) })
}

/// Adds to the case's needs those of the stubs and the VM. A throw searches a table with a
/// row for each call, and a suspension copies a slot for each loop.
fn survey(case: &Case) -> Survey {
    let Survey { instructions, stack, depth } = case.survey;
    let factor = 4 + case.statements().count() as u64;
    Survey { instructions: instructions.saturating_mul(factor), stack: stack + 256 * depth + 8192, depth }
}

fn witness(unit: Unit<'_>, code: Assembled) -> Witness {
    let calls = unit.pieces.iter().flat_map(|piece| &piece.safepoints);
    Witness {
        safepoints: calls.map(|call| ((code.address(call.returns_to), true), Safepoint::default())).collect(),
        continuations: unit.handlers.iter().map(|(_, handler)| code.address(*handler)).collect(),
        functions: unit.program.scopes.iter().map(|scope| (scope.id, scope.name)).collect(),
        notes: code.notes,
        scopes: unit.program.scopes,
        ..Witness::default()
    }
}
