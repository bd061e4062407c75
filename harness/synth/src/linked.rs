//! Builds a case that has libraries: each file by its own dialect, and then one image of them all.
//!
//! ```text
//! highest  a stack for each library with `stack=above`
//!          the program's stack
//!          a stack for each library with `stack=below`
//! lowest   room for signals beneath a parked stack pointer
//! ```

use framecheck_recording::{Arch, Image, Process, Segment, Signal, SignalFrame};
use object::{Object, ObjectSymbol, SymbolKind};

use crate::case::Side;
use crate::elf::{Bases, HEADERS, LARGEST_STACK, Linker, PAGE, STACK_END, STACK_MARGIN, Symbol};
use crate::{Built, Case, CaseError, DIALECTS, Dialect, Note, Part, Witness};

const SMALL_PAGE: u64 = 4096;

/// One file.
struct File {
    /// Unless it is the program.
    library: Option<usize>,
    case: Case,
    dialect: &'static Dialect,
}

/// The newest dialect of the runtime that comes so many `after` that of `host`.
pub(crate) fn guest(host: &Dialect, after: u32) -> &'static Dialect {
    let newest = Vec::from_iter(DIALECTS.chunk_by(|a, b| a.runtime == b.runtime).filter_map(<[_]>::last));
    let own = newest.iter().position(|it| it.runtime == host.runtime).unwrap_or_default();
    newest[(own + after as usize) % newest.len()]
}

/// C is compiled by LLVM.
fn files(host: &'static Dialect, case: &Case) -> Result<Vec<File>, CaseError> {
    let file = |library: Option<usize>| {
        let dialect = match library.map(|index| case.libraries[index].runtime) {
            None => host,
            Some(None) => &DIALECTS[0],
            Some(Some(after)) => guest(host, after),
        };
        Ok(File { library, case: case.part(library)?, dialect })
    };
    case.parts().map(file).collect()
}

pub(crate) fn obstacle(host: &'static Dialect, case: &Case) -> Option<CaseError> {
    files(host, case)
        .map_or_else(Some, |files| files.iter().find_map(|file| (file.dialect.obstacle)(&file.case)))
}

/// A draft shows what each file needs. Addresses are encoded at a fixed size, so that stays the same.
pub(crate) fn build(host: &'static Dialect, case: &Case, arch: Arch) -> Result<Built, CaseError> {
    let mut files = files(host, case)?;
    let compile = |files: &[File]| {
        files.iter().map(|file| (file.dialect.build)(&file.case, arch)).collect::<Result<Vec<_>, _>>()
    };
    let drafts = compile(&files)?;
    let borders = lay_out(case, &mut files, &drafts, arch);
    if STACK_END - borders[0] > LARGEST_STACK {
        return Err(case.unencodable(arch, &"its stacks need too much memory"));
    }
    let built = compile(&files)?;
    let mut image = join(&built);
    (image.stack, image.stack_borders) = (borders[0]..STACK_END, borders[1..].into());
    image.executable = executable(&image).map_err(|error| case.unencodable(arch, &error))?.into();
    image.signals = signals(case, &files, &built);
    // A handler may run at each instruction, and so may that of each later library.
    let budgets = files.iter().zip(&built).map(|(file, built)| (file.case.is_handler(), built.image.budget));
    let (handlers, others): (Vec<_>, Vec<_>) = budgets.partition(|(is_handler, _)| *is_handler);
    let sum = others.iter().fold(0, |sum, (_, budget)| budget.saturating_add(sum));
    image.budget = handlers.iter().fold(sum, |product, (_, budget)| budget.saturating_mul(product));

    let mut witness = Witness::default();
    for (file, built) in files.into_iter().zip(built) {
        let addresses = file.case.bases.text..end_of_text(&built);
        witness.parts.push(Part { addresses, has_call_path: built.witness.has_call_path, case: file.case });
        witness.add(built.witness);
    }
    Ok(Built { image, witness })
}

/// The homes of generated code follow the text.
fn end_of_text(built: &Built) -> u64 {
    let last = built.witness.notes.last().map_or(0, |note| note.address + u64::from(note.length));
    let file = built.image.process.modules[0].file.len() as u64;
    last.max(built.image.text.address + file)
}

/// Gives each file its addresses. Returns the lowest address of each stack, in order.
fn lay_out(case: &Case, files: &mut [File], drafts: &[Built], arch: Arch) -> Vec<u64> {
    // Any stack may hold frames of every file, each beneath a signal.
    let needs =
        drafts.iter().map(|it| it.image.stack.end - it.image.stack.start + SignalFrame::of(arch).size);
    let size = needs.sum::<u64>().next_multiple_of(SMALL_PAGE);
    let on = |side| (0..case.libraries.len()).filter(move |it| case.libraries[*it].stack == Some(side));
    let owners = Vec::from_iter(on(Side::Above).map(Some).chain([None]).chain(on(Side::Below).map(Some)));
    let top = |position: usize| STACK_END.saturating_sub(position as u64 * size);
    let first_sp =
        |owner| top(owners.iter().position(|it| *it == owner).unwrap_or(0)).saturating_sub(STACK_MARGIN);

    let parked_sp = Some(top(owners.len()));
    let (mut next, mut entries) = (
        Bases { first_sp: first_sp(None), parked_sp, ..Bases::default() },
        vec![Bases::default().text; case.libraries.len()],
    );
    for (file, draft) in files.iter_mut().zip(drafts) {
        let image = &draft.image;
        let is_thumb = image.instructions.iter().any(|it| it.address == image.start.pc && it.thumb);
        let offset = image.start.pc - image.text.address + u64::from(is_thumb);
        file.library.into_iter().for_each(|index| entries[index] = next.text + offset);
        file.case.bases = Bases { own_stack: first_sp(file.library), ..next.clone() };
        next.text += (end_of_text(draft) - image.text.address + HEADERS + SMALL_PAGE).next_multiple_of(PAGE);
        for (base, segment) in
            [(&mut next.code, &image.code), (&mut next.heap, &image.heap), (&mut next.data, &image.data)]
        {
            *base += (segment.bytes.len() as u64).next_multiple_of(SMALL_PAGE);
        }
    }
    files.iter_mut().for_each(|file| file.case.bases.entries.clone_from(&entries));
    (1..=owners.len() + 1).rev().map(top).collect()
}

/// The first image, with the memory and the modules of all.
fn join(built: &[Built]) -> Image {
    let images = || built.iter().map(|built| &built.image);
    let merged = |of: fn(&Image) -> &Segment| {
        let mut all = Segment { address: of(&built[0].image).address, bytes: Vec::new() };
        for segment in images().map(of) {
            all.bytes.resize((segment.address - all.address) as usize, 0);
            all.bytes.extend(&segment.bytes);
        }
        all
    };
    let first = &built[0].image;
    let process = Process {
        modules: images().flat_map(|it| it.process.modules.clone()).collect(),
        record_kinds: images().flat_map(|it| it.process.record_kinds.clone()).collect(),
        dart_caches: images().flat_map(|it| it.process.dart_caches.clone()).collect(),
        ..Process::clone(&first.process)
    };
    let mut image = Image {
        process: process.into(),
        text: merged(|it| &it.text),
        data: merged(|it| &it.data),
        heap: merged(|it| &it.heap),
        code: merged(|it| &it.code),
        rewrites: images().flat_map(|it| it.rewrites.clone()).collect(),
        parked_sp: images().find_map(|it| it.parked_sp),
        instructions: images().flat_map(|it| it.instructions.clone()).collect(),
        decoys: images().flat_map(|it| it.decoys.clone()).collect(),
        ..first.clone()
    };
    image.instructions.sort_by_key(|it| it.address);
    image
}

/// A file that loads all of `image`, with the functions of each module.
fn executable(image: &Image) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut linker = Linker::new(image.process.arch, &image.text.bytes);
    [linker.data, linker.heap, linker.code] =
        [&image.data, &image.heap, &image.code].map(|it| it.bytes.clone());
    for module in &image.process.modules {
        for symbol in object::File::parse(&*module.file)?.symbols().filter(|it| it.kind() == SymbolKind::Text)
        {
            let start = image.process.arch.strip(symbol.address());
            let (range, thumb) = (start..start + symbol.size(), start != symbol.address());
            linker.symbols.push(Symbol { name: symbol.name()?.into(), range, thumb });
        }
    }
    Ok(linker.file(Some(&image.stack))?)
}

/// Of two `signal` lines for one instruction, the first holds.
fn signals(case: &Case, files: &[File], built: &[Built]) -> Vec<Signal> {
    let find = |library| files.iter().zip(built).find(|(file, _)| file.library == library);
    let mut signals = Vec::new();
    for line in &case.signals {
        let ((target, function), own) = (line.target(case), case.functions[line.handler].library);
        let (Some((_, Built { witness, image })), Some((handler, compiled))) = (find(target), find(own))
        else {
            continue;
        };
        let Some((restorer, sigreturn)) = compiled.witness.restorer else { continue };
        let has_stack = handler.case.own.as_ref().is_some_and(|it| it.stack.is_some());
        let (bases, own) = (&handler.case.bases, own.unwrap_or_default());
        let signal = |at| Signal {
            at,
            handler: bases.entries[own],
            restorer,
            sigreturn,
            stack: has_stack.then_some(bases.own_stack),
        };
        let is_meant = |note: &&Note| {
            let outermost = witness.positions(note).last().map(|position| position.frame.name);
            !note.role.is_dead() && function.is_none_or(|name| outermost == Some(name))
        };
        for home in witness.notes.iter().filter(is_meant).map(|note| note.address) {
            let placed = witness.placements.iter().find_map(|it| it.address_of(home));
            signals.extend(
                Some(placed.unwrap_or(home)).filter(|at| target.is_some() || *at != image.last).map(signal),
            );
        }
    }
    signals.sort_by_key(|signal| signal.at);
    signals.dedup_by_key(|signal| signal.at);
    signals
}
