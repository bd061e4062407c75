//! Loads the stack maps of an object file, an executable or a shared library.
//!
//! Only function addresses are relocated. The field itself holds zero in an
//! object file, in a PIE linked by lld, and for a library's exported functions.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::vec::Vec;

use framecheck_core::{Address, Arch, Code, Mode, Pc, Region, Workspace, frame_pointer_delta};
use framecheck_native::{AttachError, arch_of, code_address};
use object::{
    File, Object, ObjectKind, ObjectSection, ObjectSymbol, ObjectSymbolTable, Relocation, RelocationTarget,
    SectionIndex, SymbolKind,
};

use crate::parse::{address_field, parse_with_offsets};
use crate::{Function, ParseError, StackMap};

/// Why a file's stack maps cannot be loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The file itself is unusable.
    #[error(transparent)]
    File(#[from] AttachError),
    /// The section is malformed.
    #[error(transparent)]
    Section(#[from] ParseError),
    /// A record lies outside its function: the offset of the function's entry in
    /// the section, the record's offset, and the function's length.
    #[error(
        "at byte {0} of the stack map section: this function has a record at offset {1}, but is only {2} bytes long"
    )]
    RecordOutside(usize, u32, u64),
}

impl From<object::Error> for LoadError {
    fn from(error: object::Error) -> Self {
        Self::File(AttachError::Elf(error))
    }
}

/// The stack maps of one ELF file, at their link addresses.
#[derive(Clone, Debug)]
pub struct Loaded<'file> {
    /// The file's instruction set.
    pub arch: Arch,
    /// One map for each module that was linked in; none if there is no section.
    pub maps: Vec<StackMap>,
    /// The code of each function of each map; empty without a sized symbol.
    code: Vec<Vec<(&'file [u8], Mode)>>,
}

impl Loaded<'_> {
    /// For each function of the map `module`: the caller's stack pointer minus
    /// the frame pointer, or `None` if it keeps no frame pointer or has no
    /// sized symbol. The stack map does not say, so this reads the code.
    pub fn fp_deltas(&self, module: usize, workspace: &mut Workspace) -> Vec<Option<i32>> {
        let functions = self.maps.get(module).into_iter().flat_map(|map| &map.functions);
        let code = self.code.get(module).into_iter().flatten();
        functions.zip(code).map(|(function, code)| fp_delta(self.arch, function, *code, workspace)).collect()
    }
}

fn fp_delta(
    arch: Arch,
    function: &Function,
    (bytes, mode): (&[u8], Mode),
    workspace: &mut Workspace,
) -> Option<i32> {
    let start = function.address;
    let code = Code {
        extent: start..start.offset(bytes.len() as i64).ok()?,
        entries: [Some(Pc { mode, ..Pc::interrupted(start) }), None, None],
        likely_entry: None,
        abi: arch.abi(),
        cookie: 0,
        patchable: false,
    };
    // The delta is the same at every record. The first may lie where the
    // entry does not lead, as in a jump table's arm, so a few are tried.
    let addresses =
        function.records.iter().take(4).filter_map(|record| start.offset(record.offset.into()).ok());
    addresses
        .flat_map(|address| [Pc::returned(address), Pc::interrupted(address)])
        .find_map(|pc| frame_pointer_delta(&Region { start, bytes }, &code, pc, workspace))
}

/// Loads the stack maps of an ELF file, with the names and lengths of their
/// functions.
///
/// # Errors
/// Fails if the file or its section is malformed.
pub fn load(file: &[u8]) -> Result<Loaded<'_>, LoadError> {
    let file = File::parse(file)?;
    let mut loaded = Loaded { arch: arch_of(&file)?, maps: Vec::new(), code: Vec::new() };
    let Some(section) = file.section_by_name(".llvm_stackmaps") else { return Ok(loaded) };
    let relocations = relocations(&file, &section);
    let symbols = sized_functions(&file);
    let mut seen = BTreeSet::new();
    for (offset, mut map) in parse_with_offsets(section.data()?)? {
        let mut code = Vec::new();
        for (index, function) in map.functions.iter_mut().enumerate() {
            let field = address_field(offset, index);
            let key = match relocations.get(&(field as u64)) {
                Some(relocation) => resolve(&file, relocation, function.address.0)?,
                None => key(&file, None, function.address.0),
            };
            function.address = Address(key.1);
            let Some(symbol) = symbols.get(&key) else {
                code.push(Default::default());
                continue;
            };
            // A COMDAT function is listed again for each discarded copy, whose
            // records may not fit the copy that was kept.
            let outside = function.records.iter().find(|record| u64::from(record.offset) > symbol.size());
            if let (true, Some(record)) = (seen.insert(key), outside) {
                return Err(LoadError::RecordOutside(field, record.offset, symbol.size()));
            }
            function.name = Some(String::from_utf8_lossy(symbol.name_bytes()?).into_owned());
            function.length = Some(symbol.size());
            let home = symbol.section_index().map(|index| file.section_by_index(index)).transpose()?;
            let bytes = home.map(|home| home.data_range(key.1, symbol.size())).transpose()?;
            code.push((bytes.flatten().unwrap_or_default(), code_address(&file, symbol.address()).1));
        }
        loaded.maps.push(map);
        loaded.code.push(code);
    }
    Ok(loaded)
}

/// An address. In an object file it counts from the start of a section.
type Key = (Option<usize>, u64);

fn key(file: &File<'_>, section: Option<SectionIndex>, address: u64) -> Key {
    (
        section.filter(|_| file.kind() == ObjectKind::Relocatable).map(|index| index.0),
        code_address(file, address).0,
    )
}

fn sized_functions<'data, 'file>(file: &'file File<'data>) -> BTreeMap<Key, object::Symbol<'data, 'file>> {
    (file.dynamic_symbols().chain(file.symbols()))
        .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0)
        .map(|symbol| (key(file, symbol.section_index(), symbol.address()), symbol))
        .collect()
}

/// The relocations of `section`, by their offsets in it.
fn relocations(file: &File<'_>, section: &object::Section<'_, '_>) -> BTreeMap<u64, Relocation> {
    if file.kind() == ObjectKind::Relocatable {
        return section.relocations().collect();
    }
    (file.dynamic_relocations().into_iter().flatten())
        .map(|(address, relocation)| (address.wrapping_sub(section.address()), relocation))
        .filter(|(offset, _)| *offset < section.size())
        .collect()
}

fn resolve(file: &File<'_>, relocation: &Relocation, field: u64) -> Result<Key, LoadError> {
    let addend = if relocation.has_implicit_addend() { field } else { relocation.addend().cast_unsigned() };
    let RelocationTarget::Symbol(index) = relocation.target() else { return Ok((None, addend)) };
    let symbol = match file.dynamic_symbol_table() {
        Some(table) => table.symbol_by_index(index)?,
        None => file.symbol_by_index(index)?,
    };
    Ok(key(file, symbol.section_index(), symbol.address().wrapping_add(addend)))
}
