//! Lays an image out in memory, and writes it as an ELF executable.
//!
//! The addresses are fixed and fit 32 bits, so an image is the same on any
//! host and under any stepper.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use framecheck_recording::{
    Arch, DartCache, Image, Instruction, Module, Process, RecordKind, Registers, Segment,
};
use object::build::elf::{Builder, SectionData, SectionId};
use object::{Endianness, elf};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use crate::case::Survey;
use crate::{Case, Note};

/// The largest page size in use.
pub(crate) const PAGE: u64 = 0x1_0000;
/// Room for the ELF and program headers.
pub(crate) const HEADERS: u64 = 0x200;
pub(crate) const DATA_ADDRESS: u64 = Image::ADDRESSES.start.midpoint(STACK_END);
pub(crate) const CODE_ADDRESS: u64 = Image::ADDRESSES.start.midpoint(DATA_ADDRESS);
pub(crate) const HEAP_ADDRESS: u64 = CODE_ADDRESS.midpoint(DATA_ADDRESS);
pub(crate) const EXIDX: &str = ".ARM.exidx";
pub(crate) const EH_FRAME_HDR: &str = ".eh_frame_hdr";
pub(crate) const STACK_END: u64 = Image::ADDRESSES.end;
/// The most stack that leaves room for the data.
pub(crate) const LARGEST_STACK: u64 = (STACK_END - DATA_ADDRESS) / 4 * 3;
/// Stack above the first frame, and below the deepest.
pub(crate) const STACK_MARGIN: u64 = 256;

/// Where one file of an image goes, and what its code must know of the others.
#[derive(Clone, Debug)]
pub(crate) struct Bases {
    pub text: u64,
    pub code: u64,
    pub heap: u64,
    pub data: u64,
    /// The thread's first stack pointer.
    pub first_sp: u64,
    /// Where a runtime may park the stack pointer, unless that is the end of its own stack.
    pub parked_sp: Option<u64>,
    /// The top of the stack that a library switches to.
    pub own_stack: u64,
    /// Of each library.
    pub entries: Vec<u64>,
}

impl Default for Bases {
    fn default() -> Self {
        Self {
            text: Image::ADDRESSES.start + HEADERS,
            code: CODE_ADDRESS,
            heap: HEAP_ADDRESS,
            data: DATA_ADDRESS,
            first_sp: STACK_END - STACK_MARGIN,
            parked_sp: None,
            own_stack: STACK_END,
            entries: Vec::new(),
        }
    }
}

/// The addresses of the stack for a run with these needs.
pub(crate) fn stack_for(survey: Survey) -> Range<u64> {
    STACK_END - (survey.stack + 2 * STACK_MARGIN).next_multiple_of(4096)..STACK_END
}

/// Those of `notes` that may run.
pub(crate) fn instructions(notes: &[Note]) -> impl Iterator<Item = Instruction> {
    let live = notes.iter().filter(|note| !note.role.is_dead());
    live.map(|note| Instruction { address: note.address, length: note.length as u8, thumb: note.thumb })
}

/// A function symbol.
pub(crate) struct Symbol {
    pub name: String,
    pub range: Range<u64>,
    pub thumb: bool,
}

/// The parts of an image.
pub(crate) struct Linker {
    arch: Arch,
    bases: Bases,
    /// The name of a library, which is a shared object.
    library: Option<String>,
    text: Vec<u8>,
    sections: Vec<(&'static str, Range<usize>)>,
    /// Sections that are only in the file.
    pub unloaded: Vec<(&'static str, Vec<u8>)>,
    pub data: Vec<u8>,
    /// What is mapped outside the module.
    pub code: Vec<u8>,
    pub heap: Vec<u8>,
    /// The functions that are dynamic symbols too.
    pub exports: &'static [&'static str],
    /// The exported variables.
    pub variables: Vec<(String, Range<u64>)>,
    /// The first is where the file is entered. A program's ends with its exit.
    pub symbols: Vec<Symbol>,
    pub record_kinds: Vec<(u64, RecordKind)>,
    pub dart_caches: Vec<DartCache>,
    pub return_addresses: Vec<u64>,
}

impl Linker {
    /// Starts the file of `case` with `code`, which was assembled for its text.
    pub fn of(case: &Case, arch: Arch, code: &[u8]) -> Self {
        let library = case.own.as_ref().map(|library| format!("lib{}.so", library.name));
        Self { bases: case.bases.clone(), library, ..Self::new(arch, code) }
    }

    /// The same for a whole image.
    pub fn new(arch: Arch, code: &[u8]) -> Self {
        let mut linker = Self {
            arch,
            bases: Bases::default(),
            library: None,
            text: Vec::new(),
            sections: Vec::new(),
            unloaded: Vec::new(),
            data: Vec::new(),
            code: Vec::new(),
            heap: Vec::new(),
            exports: &[],
            variables: Vec::new(),
            symbols: Vec::new(),
            record_kinds: Vec::new(),
            dart_caches: Vec::new(),
            return_addresses: Vec::new(),
        };
        linker.add_section(".text", code);
        linker
    }

    /// The address that the next section will have.
    pub fn next_address(&self) -> u64 {
        self.bases.text + self.text.len() as u64
    }

    /// The offset in the file of an address in the text.
    fn offset(&self, address: u64) -> u64 {
        address - self.bases.text + HEADERS
    }

    /// Adds a read-only section.
    pub fn add_section(&mut self, name: &'static str, bytes: &[u8]) {
        self.sections.push((name, self.text.len()..self.text.len() + bytes.len()));
        self.text.extend(bytes);
        self.text.resize(self.text.len().next_multiple_of(16), 0);
    }

    pub fn link(mut self, notes: &[Note], survey: Survey) -> Result<Image, object::build::Error> {
        self.data.resize(self.data.len().max(1).next_multiple_of(16), 0);
        // Memory is mapped in whole pages, and an unwinder may read ahead within one.
        for mapped in [&mut self.code, &mut self.heap] {
            mapped.resize(mapped.len().next_multiple_of(4096), 0);
        }
        let stack = stack_for(survey);
        let executable: Arc<[u8]> = self.file(Some(&stack).filter(|_| self.library.is_none()))?.into();
        let (code, heap) = (std::mem::take(&mut self.code), std::mem::take(&mut self.heap));
        let file = if heap.is_empty() { executable.clone() } else { self.file(None)?.into() };
        let module = Module { name: self.library.clone().unwrap_or("image".into()), file, bias: 0 };
        let instructions: Vec<_> = instructions(notes).collect();
        let start_up = &self.symbols[0].range;
        let last =
            instructions.iter().map(|it| it.address).take_while(|address| *address < start_up.end).last();
        Ok(Image {
            start: self.first_registers(),
            last: last.unwrap_or(start_up.start),
            process: Arc::new(Process {
                arch: self.arch,
                modules: vec![module],
                record_kinds: self.record_kinds,
                dart_caches: self.dart_caches,
                regions: None,
            }),
            executable,
            heap: Segment { address: self.bases.heap, bytes: heap },
            code: Segment { address: self.bases.code, bytes: code },
            rewrites: Vec::new(),
            text: Segment { address: self.bases.text, bytes: self.text },
            data: Segment { address: self.bases.data, bytes: self.data },
            stack,
            stack_borders: Vec::new(),
            signals: Vec::new(),
            parked_sp: None,
            instructions,
            decoys: self.return_addresses,
            budget: survey.instructions,
        })
    }

    /// Free registers hold what an unwinder might take for a frame pointer or a
    /// return address, or else noise.
    fn first_registers(&self) -> Registers {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut registers = Registers { pc: self.symbols[0].range.start, ..Registers::default() };
        for (index, value) in registers.general[..self.arch.registers()].iter_mut().enumerate() {
            let noise = random.next_u64() >> (64 - 8 * self.arch.word());
            *value = match index % 3 {
                0 => self.bases.first_sp + noise % 8 * 16,
                1 => self.return_addresses.iter().cycle().nth(index).copied().unwrap_or(noise),
                _ => noise,
            };
        }
        registers.general[self.arch.sp()] = self.bases.first_sp;
        registers
    }

    /// A file that loads all the parts, and `stack` if there is one.
    pub fn file(&self, stack: Option<&Range<u64>>) -> Result<Vec<u8>, object::build::Error> {
        let mut builder = Builder::new(Endianness::Little, self.arch.word() == 8);
        builder.header.e_type = if self.library.is_some() { elf::ET_DYN } else { elf::ET_EXEC };
        builder.header.e_machine = self.arch.elf_machine();
        if self.arch == Arch::Arm {
            builder.header.e_flags = elf::EF_ARM_EABI_VER5;
        }
        builder.header.e_entry = self.symbols[0].range.start;
        builder.header.e_phoff = builder.file_header_size();

        let mut text = Vec::from_iter(self.sections.iter().map(|(name, range)| {
            let flags = if *name == ".text" { elf::SHF_ALLOC | elf::SHF_EXECINSTR } else { elf::SHF_ALLOC };
            let (address, data) = (self.bases.text + range.start as u64, self.text[range.clone()].into());
            add_loaded(&mut builder, name, flags, address, self.offset(address), SectionData::Data(data))
        }));
        let text_end = self.add_exports(&mut builder, &mut text);
        let mut loads = self.add_writable(&mut builder, self.offset(text_end), stack);
        let (data, code) = (loads[&self.bases.data].1[0], loads.get(&self.bases.code).map(|load| load.1[0]));
        loads.insert(self.bases.text, (elf::PF_X, text.clone()));
        builder.set_section_sizes();
        let mut segments = Vec::from_iter(
            loads.into_values().map(|(flags, sections)| (elf::PT_LOAD, flags, PAGE, sections)),
        );
        if let Some(index) = builder.sections.iter_mut().find(|section| section.name == EXIDX.into()) {
            (index.sh_type, index.sh_link_section) = (elf::SHT_ARM_EXIDX, Some(text[0]));
            segments.push((elf::PT_ARM_EXIDX, elf::PF_R, 4, vec![index.id()]));
        }
        if let Some(index) = builder.sections.iter().find(|section| section.name == EH_FRAME_HDR.into()) {
            segments.push((elf::PT_GNU_EH_FRAME, elf::PF_R, 4, vec![index.id()]));
        }
        for (kind, flags, alignment, sections) in segments {
            let segment = builder.segments.add();
            (segment.p_type, segment.p_flags, segment.p_align) = (kind, elf::PF_R | flags, alignment);
            segment.sections = sections;
            segment.recalculate_ranges(&builder.sections);
        }

        self.add_unloaded(&mut builder);
        self.add_symbols(&mut builder, &text, code, data);
        let mut file = Vec::new();
        builder.write(&mut file)?;
        Ok(file)
    }

    /// Adds the dynamic symbols to `text`, if there are any, and returns where that then ends.
    fn add_exports<'a>(&'a self, builder: &mut Builder<'a>, text: &mut Vec<SectionId>) -> u64 {
        let mut end = self.next_address();
        if self.exports.is_empty() {
            return end;
        }
        for function in self.symbols.iter().filter(|it| self.exports.contains(&it.name.as_str())) {
            let symbol = builder.dynamic_symbols.add();
            (symbol.name, symbol.section) = (function.name.as_str().into(), Some(text[0]));
            symbol.set_st_info(elf::STB_GLOBAL, elf::STT_FUNC);
            (symbol.st_value, symbol.st_size) =
                (function.range.start, function.range.end - function.range.start);
        }
        for (name, kind, data, size) in [
            (".dynsym", elf::SHT_DYNSYM, SectionData::DynamicSymbol, builder.dynamic_symbol_size()),
            (".dynstr", elf::SHT_STRTAB, SectionData::DynamicString, builder.dynamic_string_size()),
        ] {
            let section = add_loaded(builder, name, elf::SHF_ALLOC, end, self.offset(end), data);
            builder.sections.get_mut(section).sh_type = kind;
            text.push(section);
            end += size.next_multiple_of(16);
        }
        end
    }

    /// Adds the writable sections to the file from `offset` on. Each is a segment.
    fn add_writable<'a>(
        &'a self,
        builder: &mut Builder<'a>,
        mut offset: u64,
        stack: Option<&Range<u64>>,
    ) -> BTreeMap<u64, (elf::ProgramFlags, Vec<SectionId>)> {
        let (writable, mut loads) = (elf::SHF_ALLOC | elf::SHF_WRITE, BTreeMap::new());
        let mapped = [
            (".code", self.bases.code, &self.code, elf::PF_W | elf::PF_X),
            (".heap", self.bases.heap, &self.heap, elf::PF_W),
        ];
        let mapped = mapped.into_iter().filter(|(_, _, bytes, _)| !bytes.is_empty());
        for (name, address, bytes, flags) in mapped.chain([(".data", self.bases.data, &self.data, elf::PF_W)])
        {
            offset = offset.next_multiple_of(PAGE) + address % PAGE;
            let kind = if address == self.bases.code { writable | elf::SHF_EXECINSTR } else { writable };
            let section =
                add_loaded(builder, name, kind, address, offset, SectionData::Data(bytes[..].into()));
            loads.insert(address, (flags, vec![section]));
            offset += bytes.len() as u64;
        }
        if let Some(stack) = stack {
            let empty = SectionData::UninitializedData(stack.end - stack.start);
            let section = add_loaded(builder, ".stack", writable, stack.start, stack.start % PAGE, empty);
            loads.insert(stack.start, (elf::PF_W, vec![section]));
        }
        loads
    }

    fn add_unloaded<'a>(&'a self, builder: &mut Builder<'a>) {
        for (name, bytes) in &self.unloaded {
            let section = builder.sections.add();
            (section.name, section.sh_type) = ((*name).into(), elf::SHT_PROGBITS);
            (section.sh_addralign, section.data) = (1, SectionData::Data(bytes[..].into()));
        }
    }

    fn add_symbols<'a>(
        &'a self,
        builder: &mut Builder<'a>,
        text: &[SectionId],
        code: Option<SectionId>,
        data: SectionId,
    ) {
        let section_at = |address: u64| {
            let holds =
                |(_, range): &(_, Range<usize>)| range.contains(&((address - self.bases.text) as usize));
            self.sections.iter().position(holds).map_or(data, |index| text[index])
        };
        let functions = self.symbols.iter().map(|it| {
            let section = code.filter(|_| it.range.start >= CODE_ADDRESS).unwrap_or(text[0]);
            (&it.name, &it.range, it.thumb, section, elf::STT_FUNC)
        });
        let variables = self
            .variables
            .iter()
            .map(|(name, range)| (name, range, false, section_at(range.start), elf::STT_OBJECT));
        for (name, range, thumb, section, kind) in functions.chain(variables) {
            let symbol = builder.symbols.add();
            symbol.name = name.as_str().into();
            symbol.section = Some(section);
            symbol.set_st_info(elf::STB_GLOBAL, kind);
            (symbol.st_value, symbol.st_size) = (range.start | u64::from(thumb), range.end - range.start);
        }
        let tables = [
            (".symtab", elf::SHT_SYMTAB, SectionData::Symbol),
            (".strtab", elf::SHT_STRTAB, SectionData::String),
            (".shstrtab", elf::SHT_STRTAB, SectionData::SectionString),
        ];
        for (name, kind, data) in tables {
            let section = builder.sections.add();
            (section.name, section.sh_type, section.data) = (name.into(), kind, data);
        }
    }
}

fn add_loaded<'a>(
    builder: &mut Builder<'a>,
    name: &'a str,
    flags: elf::SectionFlags,
    address: u64,
    offset: u64,
    data: SectionData<'a>,
) -> SectionId {
    let section = builder.sections.add();
    section.sh_type = if matches!(data, SectionData::Data(_)) { elf::SHT_PROGBITS } else { elf::SHT_NOBITS };
    (section.name, section.sh_flags, section.sh_addralign) = (name.into(), flags, 16);
    (section.sh_addr, section.sh_offset, section.data) = (address, offset, data);
    section.id()
}
