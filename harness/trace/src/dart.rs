//! What a trace must know of Dart's files: where a snapshot and its code are.

use std::ops::Range;

use framecheck_recording::Module;
use object::{Object, ObjectSymbol};

/// An embedder calls this function of the VM's once it has loaded its snapshot.
pub(crate) const INITIALIZE: &str = "Dart_Initialize";

/// Where a snapshot's own ELF file begins, in a program from `dart compile exe`. Its last
/// two words are that offset and a magic number.
pub(crate) fn appended_at(program: &[u8]) -> Option<usize> {
    let (rest, magic) = program.split_last_chunk()?;
    let offset = usize::try_from(u64::from_le_bytes(*rest.last_chunk()?)).ok()?;
    (u64::from_le_bytes(*magic) == 0xf6f6_dcdc && offset < rest.len()).then_some(offset)
}

/// The addresses of the Dart code in `module`, which most have none of.
pub(crate) fn code_in(module: &Module) -> Vec<Range<u64>> {
    let Ok(file) = object::File::parse(&*module.file) else { return Vec::new() };
    let is_code = |name: &str| {
        name.starts_with("_kDart")
            && (name.ends_with("SnapshotInstructions") || name.ends_with("SnapshotText"))
    };
    (file.dynamic_symbols().chain(file.symbols()))
        .filter(|symbol| symbol.name().is_ok_and(is_code))
        .map(|symbol| (symbol.address().wrapping_add(module.bias), symbol.size()))
        .map(|(start, size)| start..start.saturating_add(size))
        .collect()
}

/// Whether `symbol` is Dart 2's for the function `name`. It numbers them all.
pub(crate) fn is_numbered(symbol: &str, name: &str) -> bool {
    symbol.rsplit_once('_').is_some_and(|(stem, number)| stem == name && number.parse::<u32>().is_ok())
}
