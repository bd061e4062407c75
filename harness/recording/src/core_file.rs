//! Writes a stop as an ELF core file.
//!
//! gdb, lldb and elfutils each need other notes, so it has those of all three. The layouts are
//! those of Linux's `elf_prstatus`, `elf_prpsinfo` and `user_regs_struct`.

use object::write::elf::{FileHeader, ProgramHeader, Writer};
use object::{Endianness, Object, ObjectSegment, elf};

use crate::protocol::PAGE;
use crate::{Arch, Module, Registers, Segment};

const PID: u32 = 1;
const SIGTRAP: u8 = 5;
/// The kernel's order of x86_64's general registers, by their DWARF numbers.
const X86_64_ORDER: [usize; 15] = [15, 14, 13, 12, 6, 3, 11, 10, 9, 8, 0, 2, 1, 4, 5];
const NT_ARM_PAC_MASK: elf::NoteType = elf::NoteType(0x406);
const AT_PHDR: u64 = 3;
const AT_PHENT: u64 = 4;
const AT_PHNUM: u64 = 5;
const AT_PAGESZ: u64 = 6;
const AT_ENTRY: u64 = 9;
const AT_HWCAP: u64 = 16;
/// aarch64's capability of pointer authentication, and the bits that it may use.
const HWCAP_PACA: u64 = 1 << 30;
const AUTHENTICATION_BITS: u64 = 0xff7f << 48;

/// Why a core file cannot be written.
pub type CoreError = Box<dyn std::error::Error>;

/// A core with one thread, which has `registers`, and with `memory`. `program` is the executable,
/// whose first page it holds too: that is how tools recognise it.
///
/// # Errors
/// Fails if `program` is no ELF file.
pub fn core_file(
    arch: Arch,
    registers: &Registers,
    program: &Module,
    memory: &[Segment],
) -> Result<Vec<u8>, CoreError> {
    let (first_page, auxv) = loading(arch, program)?;
    let mut notes = Vec::new();
    note(&mut notes, "CORE", elf::NT_PRSTATUS, &status(arch, registers));
    note(&mut notes, "CORE", elf::NT_PRPSINFO, &information(arch, &program.name));
    note(&mut notes, "CORE", elf::NT_AUXV, &words(arch, auxv));
    if arch == Arch::Aarch64 {
        note(&mut notes, "LINUX", NT_ARM_PAC_MASK, &words(arch, [AUTHENTICATION_BITS; 2]));
    }
    let loads = joined(first_page, memory);
    let loads = loads.iter().map(|it| (elf::PT_LOAD, it.address, &it.bytes, PAGE));
    let parts = Vec::from_iter([(elf::PT_NOTE, 0, &notes, 4)].into_iter().chain(loads));

    let mut file = Vec::new();
    let mut writer = Writer::new(Endianness::Little, arch.word() == 8, &mut file);
    writer.reserve_file_header();
    writer.reserve_program_headers(parts.len() as u32);
    let offsets =
        Vec::from_iter(parts.iter().map(|(.., bytes, align)| writer.reserve(bytes.len() as u64, *align)));
    writer.write_file_header(&FileHeader {
        os_abi: elf::ELFOSABI_GNU,
        abi_version: 0,
        e_type: elf::ET_CORE,
        e_machine: arch.elf_machine(),
        e_entry: 0,
        e_flags: Default::default(),
    })?;
    writer.write_align_program_headers();
    for (&(p_type, p_vaddr, bytes, p_align), &p_offset) in parts.iter().zip(&offsets) {
        let (p_filesz, p_flags) = (bytes.len() as u64, elf::PF_R | elf::PF_W | elf::PF_X);
        let p_memsz = if p_type == elf::PT_LOAD { p_filesz } else { 0 };
        writer.write_program_header(&ProgramHeader {
            p_type,
            p_flags,
            p_offset,
            p_vaddr,
            p_paddr: 0,
            p_filesz,
            p_memsz,
            p_align,
        });
    }
    for ((.., bytes, _), offset) in parts.iter().zip(offsets) {
        writer.pad_until(offset);
        writer.write(bytes);
    }
    Ok(file)
}

/// `memory` and as much of `first_page` as lies ahead of it, in address order and in few pieces.
fn joined(mut first_page: Segment, memory: &[Segment]) -> Vec<Segment> {
    for segment in memory.iter().filter(|segment| segment.range().end > first_page.address) {
        first_page.bytes.truncate(segment.address.saturating_sub(first_page.address).min(PAGE) as usize);
    }
    let mut parts = Vec::from_iter(memory.iter().chain([&first_page]).filter(|it| !it.bytes.is_empty()));
    parts.sort_by_key(|segment| segment.address);
    let mut joined = Vec::<Segment>::new();
    for part in parts {
        match joined.last_mut() {
            Some(last) if last.range().end == part.address => last.bytes.extend(&part.bytes),
            _ => joined.push(part.clone()),
        }
    }
    joined
}

/// The first page of `program` in memory, and the auxiliary vector that it would have got.
fn loading(arch: Arch, program: &Module) -> Result<(Segment, Vec<u64>), CoreError> {
    use object::read::elf::FileHeader;
    let file = object::File::parse(&*program.file)?;
    let endian = Endianness::Little;
    let (offset, size, count) = match &file {
        object::File::Elf32(it) => (
            it.elf_header().e_phoff(endian).into(),
            it.elf_header().e_phentsize(endian),
            it.elf_program_headers().len(),
        ),
        object::File::Elf64(it) => (
            it.elf_header().e_phoff(endian),
            it.elf_header().e_phentsize(endian),
            it.elf_program_headers().len(),
        ),
        _ => return Err("the program is no ELF file".into()),
    };
    let first = file.segments().next().ok_or("the program loads nothing")?;
    let address = first.address().wrapping_sub(first.file_range().0).wrapping_add(program.bias);
    address.checked_add(PAGE).ok_or("the program lies beyond the last address")?;
    let capabilities = if arch == Arch::Aarch64 { HWCAP_PACA } else { 0 };
    let auxv = [
        [AT_PHDR, address.wrapping_add(offset)],
        [AT_PHENT, size.into()],
        [AT_PHNUM, count as u64],
        [AT_PAGESZ, PAGE],
        [AT_ENTRY, file.entry().wrapping_add(program.bias)],
        [AT_HWCAP, capabilities],
        [0, 0],
    ];
    let mut bytes = program.file[..program.file.len().min(PAGE as usize)].to_vec();
    if let Some(headers) = usize::try_from(offset).ok().and_then(|offset| bytes.get_mut(offset..)) {
        load_headers_too(arch, headers, &first);
    }
    Ok((Segment { address, bytes }, auxv.concat()))
}

/// elfutils misplaces a program whose `first` segment does not start with its ELF header, as an
/// image's does not. So the core's copy of the program `headers` says that it does.
fn load_headers_too<'a>(arch: Arch, headers: &mut [u8], first: &impl ObjectSegment<'a>) {
    let ((offset, size), address) = (first.file_range(), first.address());
    let is_load = headers.starts_with(&elf::PT_LOAD.0.to_le_bytes());
    // In both classes, the five fields from `p_offset` to `p_memsz` follow the first word.
    if let Some(fields) = headers.get_mut(arch.word()..6 * arch.word()).filter(|_| is_load && offset > 0) {
        let (start, sizes) =
            (address.wrapping_sub(offset), [size, first.size()].map(|it| it.wrapping_add(offset)));
        fields.copy_from_slice(&words(arch, [0, start, start, sizes[0], sizes[1]]));
    }
}

pub(crate) fn words(arch: Arch, words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(|word| word.to_le_bytes().into_iter().take(arch.word())).collect()
}

fn note(notes: &mut Vec<u8>, owner: &str, kind: elf::NoteType, body: &[u8]) {
    notes.extend([owner.len() as u32 + 1, body.len() as u32, kind.0].into_iter().flat_map(u32::to_le_bytes));
    for part in [&[owner.as_bytes(), &[0]].concat(), body] {
        notes.extend(part);
        notes.resize(notes.len().next_multiple_of(4), 0);
    }
}

fn status(arch: Arch, registers: &Registers) -> Vec<u8> {
    let Registers { pc, general, status } = *registers;
    let (size, pid, first, values) = match arch {
        Arch::X86_64 => {
            let (no_system_call, cs, ss) = (u64::MAX, 0x33, 0x2b);
            let rest = [no_system_call, pc, cs, status, general[arch.sp()], ss];
            (336, 32, 112, [&X86_64_ORDER.map(|number| general[number])[..], &rest].concat())
        }
        Arch::Aarch64 => (392, 32, 112, [&general[..], &[pc, status]].concat()),
        Arch::Arm => (148, 24, 72, [&general[..arch.registers()], &[pc, status]].concat()),
    };
    structure(
        size,
        &[(0, &[SIGTRAP]), (12, &[SIGTRAP]), (pid, &PID.to_le_bytes()), (first, &words(arch, values))],
    )
}

fn information(arch: Arch, name: &str) -> Vec<u8> {
    let (size, pid, command) = if arch.word() == 8 { (136, 24, 40) } else { (124, 12, 28) };
    let name = &name.as_bytes()[..name.len().min(15)];
    structure(size, &[(pid, &PID.to_le_bytes()), (command, name), (command + 16, name)])
}

/// `size` zeros, with `fields` at their offsets.
fn structure(size: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fields.iter().for_each(|(offset, field)| bytes[*offset..][..field.len()].copy_from_slice(field));
    bytes
}
