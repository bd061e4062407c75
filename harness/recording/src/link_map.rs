//! Leads debuggers from a real program's core file to its libraries.
//!
//! They follow `DT_DEBUG` in the program's dynamic section to the dynamic linker's list of
//! files. That list is seldom in a recording, and has the paths of another machine. So the core
//! gets a new one, with the layouts of `r_debug` and `link_map` in glibc's `<link.h>`.

use std::collections::BTreeMap;

use object::read::elf::{ElfFile, FileHeader, ProgramHeader};
use object::{Endianness, elf};

use crate::core_file::words;
use crate::protocol::{PAGE, page_of};
use crate::{Arch, Module, Segment};

const DT_DEBUG: u64 = 21;
/// The words in an `r_debug`, and in a `link_map`.
const WORDS: u64 = 5;

/// The dynamic section of `module` where it is loaded, as its file has it.
fn dynamic_section(module: &Module) -> Option<Segment> {
    fn find<E: FileHeader<Endian = Endianness>>(file: &ElfFile<'_, E>) -> Option<(u64, Vec<u8>)> {
        let endian = file.endian();
        let header = file.elf_program_headers().iter().find(|it| it.p_type(endian) == elf::PT_DYNAMIC)?;
        Some((header.p_vaddr(endian).into(), header.data(endian, file.data()).ok()?.into()))
    }
    let (address, bytes) = match object::File::parse(&*module.file).ok()? {
        object::File::Elf32(file) => find(&file),
        object::File::Elf64(file) => find(&file),
        _ => None,
    }?;
    let address = address.wrapping_add(module.bias);
    address.checked_add(bytes.len() as u64).map(|_| Segment { address, bytes })
}

/// The dynamic section of `module`, and the offset there of `DT_DEBUG`'s value. Only a program has one.
fn debug_slot(arch: Arch, module: &Module) -> Option<(Segment, usize)> {
    let (section, tag) = (dynamic_section(module)?, words(arch, [DT_DEBUG]));
    let index = section.bytes.chunks_exact(2 * arch.word()).position(|entry| entry.starts_with(&tag))?;
    Some((section, (2 * index + 1) * arch.word()))
}

/// The index among `modules` of the dynamically linked program, if there is one.
pub fn linked_program(arch: Arch, modules: &[Module]) -> Option<usize> {
    modules.iter().position(|module| debug_slot(arch, module).is_some())
}

/// `pages`, with a list of `libraries` for `program`. Their names are their paths.
pub fn with_link_map(
    arch: Arch,
    program: &Module,
    libraries: &[Module],
    pages: Vec<Segment>,
) -> Vec<Segment> {
    let Some((section, slot)) = debug_slot(arch, program) else { return pages };
    let mut pages = BTreeMap::from_iter(pages.into_iter().map(|page| (page.address, page.bytes)));
    let nameless = Module { name: String::new(), ..program.clone() };
    let modules = Vec::from_iter([&nameless].into_iter().chain(libraries));
    let (mut address, size) = (PAGE, list(arch, 0, &modules).len() as u64);
    while let Some((taken, _)) = pages.range(address..address + size).next_back() {
        address = taken + PAGE;
    }
    let missing = Vec::from_iter(
        (section.range().zip(&section.bytes)).filter(|(at, _)| !pages.contains_key(&page_of(*at).start)),
    );
    let (pointer, list) = (words(arch, [address]), list(arch, address, &modules));
    let added = (section.address + slot as u64..).zip(&pointer).chain((address..).zip(&list));
    for (at, byte) in missing.into_iter().chain(added) {
        pages.entry(page_of(at).start).or_insert_with(|| vec![0; PAGE as usize])[(at % PAGE) as usize] =
            *byte;
    }
    pages.into_iter().map(|(address, bytes)| Segment { address, bytes }).collect()
}

/// An `r_debug` at `address`, then a `link_map` for each of `modules`, then their names.
fn list(arch: Arch, address: u64, modules: &[&Module]) -> Vec<u8> {
    let after = |entries: usize| address + (1 + entries as u64) * WORDS * arch.word() as u64;
    let entry = |index: Option<usize>| index.filter(|index| *index < modules.len()).map_or(0, after);
    let (mut entries, mut names) = (vec![1, entry(Some(0)), 0, 0, 0], Vec::new());
    for (index, module) in modules.iter().enumerate() {
        let name = after(modules.len()) + names.len() as u64;
        let dynamic = dynamic_section(module).map_or(0, |section| section.address);
        entries.extend([module.bias, name, dynamic, entry(Some(index + 1)), entry(index.checked_sub(1))]);
        names.extend(module.name.bytes().chain([0]));
    }
    [words(arch, entries), names].concat()
}
