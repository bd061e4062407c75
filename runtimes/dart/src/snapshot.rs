//! One snapshot: its tables, and what its ELF file says of their code.

use alloc::vec::Vec;

use framecheck_core::{Address, Arch, Error, Memory, Region};
use framecheck_native::arch_of;
use object::{Object, ObjectSegment, ObjectSymbol};

use crate::debug_info::DebugInfo;
use crate::{AttachError, Entry, Function, Table};

/// The exported symbols of each table's data and instructions. The last pair replaces
/// the others from Dart 3.14 on.
const SYMBOLS: [[&str; 2]; 3] = [
    ["_kDartVmSnapshotData", "_kDartVmSnapshotInstructions"],
    ["_kDartIsolateSnapshotData", "_kDartIsolateSnapshotInstructions"],
    ["_kDartSnapshotData", "_kDartSnapshotText"],
];

/// What `dart compile exe` writes last, after the offset of the snapshot.
const APPENDED: [u8; 8] = [0xdc, 0xdc, 0xf6, 0xf6, 0, 0, 0, 0];

/// The snapshot at the end of a program from `dart compile exe`. It is an ELF file of
/// its own, which the runtime loads at another address.
pub fn appended_snapshot(program: &[u8]) -> Option<&[u8]> {
    let (rest, offset) = program.strip_suffix(&APPENDED)?.split_last_chunk()?;
    rest.get(usize::try_from(u64::from_le_bytes(*offset)).ok()?..)
}

/// The code of one snapshot.
pub struct Snapshot {
    pub(crate) arch: Arch,
    tables: Vec<Table>,
    pub(crate) debug_info: DebugInfo,
}

/// A file's segments, as they lie when it is loaded.
struct Segments<'a>(Vec<Region<'a>>);

impl Memory for Segments<'_> {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), Error> {
        let found = self.0.iter().any(|segment| segment.read(address, buffer).is_ok());
        found.then_some(()).ok_or(Error::Unreadable(address))
    }
}

impl Snapshot {
    /// Reads an ELF file that is loaded `bias` bytes above its link address, or returns
    /// `None` if it is no snapshot. It may be stripped.
    ///
    /// # Errors
    /// Fails if the file is damaged, or its tables have an unknown layout.
    pub fn parse(file: &[u8], bias: u64) -> Result<Option<Self>, AttachError> {
        let elf = object::File::parse(file)?;
        // A statically linked snapshot has its symbols in the other table.
        let symbols: Vec<_> = (elf.dynamic_symbols().chain(elf.symbols()))
            .filter(|symbol| symbol.is_global() && !symbol.is_undefined())
            .filter_map(|symbol| Some((symbol.name().ok()?, Address(symbol.address().wrapping_add(bias)))))
            .filter(|(name, _)| SYMBOLS.as_flattened().contains(name))
            .collect();
        let find = |name| symbols.iter().find(|(other, _)| *other == name).map(|(_, address)| *address);
        let [vm, isolate, both] = SYMBOLS.map(|[data, instructions]| find(data).zip(find(instructions)));
        if vm.or(isolate).or(both).is_none() {
            return Ok(None);
        }
        let segments = elf.segments().map(|segment| {
            Ok(Region { start: Address(segment.address().wrapping_add(bias)), bytes: segment.data()? })
        });
        let (memory, arch) = (Segments(segments.collect::<Result<_, AttachError>>()?), arch_of(&elf)?);
        let is_deferred = vm.or(both).is_none();
        let tables = ([vm, isolate, both].into_iter().flatten())
            .map(|(data, instructions)| Table::read(&memory, arch, data, instructions, is_deferred));
        Self::new(arch, tables.collect::<Result<_, _>>()?).with_debug_info(file, bias).map(Some)
    }

    /// A snapshot whose tables were read from memory. It has no inlined frames.
    pub fn new(arch: Arch, tables: Vec<Table>) -> Self {
        Self { arch, tables, debug_info: DebugInfo::default() }
    }

    /// Takes inlined frames from the DWARF of an ELF file: the snapshot's own, or the
    /// one that `--save-debugging-info` wrote.
    ///
    /// # Errors
    /// Fails if the file or its DWARF is damaged.
    pub fn with_debug_info(self, file: &[u8], bias: u64) -> Result<Self, AttachError> {
        Ok(Self { debug_info: DebugInfo::read(&object::File::parse(file)?, bias)?, ..self })
    }

    /// Its tables. The VM isolate's comes first, if it has one.
    pub fn tables(&self) -> &[Table] {
        &self.tables
    }

    /// The function or stub that holds the byte at `address`.
    pub fn entry_at(&self, address: Address) -> Option<&Entry> {
        self.tables.iter().find_map(|table| table.entry_at(address))
    }

    /// The function of a [`Scope`](framecheck_core::Scope) in this snapshot's code.
    pub fn function(&self, function: u64) -> Option<&Function> {
        self.debug_info.function(function)
    }
}
