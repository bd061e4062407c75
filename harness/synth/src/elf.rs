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

use crate::Note;
use crate::case::Survey;

/// The largest page size in use.
const PAGE: u64 = 0x1_0000;
/// Room for the ELF and program headers.
const HEADERS: u64 = 0x200;
const FILE_ADDRESS: u64 = Image::ADDRESSES.start;
pub(crate) const TEXT_ADDRESS: u64 = FILE_ADDRESS + HEADERS;
pub(crate) const DATA_ADDRESS: u64 = Image::ADDRESSES.start.midpoint(STACK_END);
pub(crate) const CODE_ADDRESS: u64 = Image::ADDRESSES.start.midpoint(DATA_ADDRESS);
pub(crate) const HEAP_ADDRESS: u64 = CODE_ADDRESS.midpoint(DATA_ADDRESS);
pub(crate) const EXIDX: &str = ".ARM.exidx";
pub(crate) const EH_FRAME_HDR: &str = ".eh_frame_hdr";
const STACK_END: u64 = Image::ADDRESSES.end;
/// The most stack that leaves room for the data.
pub(crate) const LARGEST_STACK: u64 = (STACK_END - DATA_ADDRESS) / 4 * 3;
/// Stack above the first frame, and below the deepest.
const STACK_MARGIN: u64 = 256;
pub(crate) const FIRST_SP: u64 = STACK_END - STACK_MARGIN;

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
    text: Vec<u8>,
    sections: Vec<(&'static str, Range<usize>)>,
    /// Sections that are only in the file.
    pub unloaded: Vec<(&'static str, Vec<u8>)>,
    pub data: Vec<u8>,
    /// What is mapped at [`CODE_ADDRESS`] and [`HEAP_ADDRESS`], outside the module.
    pub code: Vec<u8>,
    pub heap: Vec<u8>,
    /// The functions that are dynamic symbols too.
    pub exports: &'static [&'static str],
    /// The exported variables.
    pub variables: Vec<(String, Range<u64>)>,
    /// The first is where the process starts, and ends with its exit.
    pub symbols: Vec<Symbol>,
    pub record_kinds: Vec<(u64, RecordKind)>,
    pub dart_caches: Vec<DartCache>,
    pub return_addresses: Vec<u64>,
}

impl Linker {
    /// Starts with `code`, which was assembled for [`TEXT_ADDRESS`].
    pub fn new(arch: Arch, code: &[u8]) -> Self {
        let mut linker = Self {
            arch,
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
        TEXT_ADDRESS + self.text.len() as u64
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
        let executable: Arc<[u8]> = self.file(Some(&stack))?.into();
        let (code, heap) = (std::mem::take(&mut self.code), std::mem::take(&mut self.heap));
        let file = if heap.is_empty() { executable.clone() } else { self.file(None)?.into() };
        let module = Module { name: "image".into(), file, bias: 0 };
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
            heap: Segment { address: HEAP_ADDRESS, bytes: heap },
            code: Segment { address: CODE_ADDRESS, bytes: code },
            rewrites: Vec::new(),
            text: Segment { address: TEXT_ADDRESS, bytes: self.text },
            data: Segment { address: DATA_ADDRESS, bytes: self.data },
            stack,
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
                0 => FIRST_SP + noise % 8 * 16,
                1 => self.return_addresses[index % self.return_addresses.len()],
                _ => noise,
            };
        }
        registers.general[self.arch.sp()] = FIRST_SP;
        registers
    }

    /// A file that loads all the parts, and `stack` if there is one.
    pub fn file(&self, stack: Option<&Range<u64>>) -> Result<Vec<u8>, object::build::Error> {
        let mut builder = Builder::new(Endianness::Little, self.arch.word() == 8);
        builder.header.e_type = elf::ET_EXEC;
        builder.header.e_machine = self.arch.elf_machine();
        if self.arch == Arch::Arm {
            builder.header.e_flags = elf::EF_ARM_EABI_VER5;
        }
        builder.header.e_entry = self.symbols[0].range.start;
        builder.header.e_phoff = builder.file_header_size();

        let mut text = Vec::from_iter(self.sections.iter().map(|(name, range)| {
            let flags = if *name == ".text" { elf::SHF_ALLOC | elf::SHF_EXECINSTR } else { elf::SHF_ALLOC };
            let (address, data) = (TEXT_ADDRESS + range.start as u64, self.text[range.clone()].into());
            add_loaded(&mut builder, name, flags, address, address - FILE_ADDRESS, SectionData::Data(data))
        }));
        let text_end = self.add_exports(&mut builder, &mut text);
        let mut loads = self.add_writable(&mut builder, text_end - FILE_ADDRESS, stack);
        let (data, code) = (loads[&DATA_ADDRESS].1[0], loads.get(&CODE_ADDRESS).map(|load| load.1[0]));
        loads.insert(TEXT_ADDRESS, (elf::PF_X, text.clone()));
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
            let section = add_loaded(builder, name, elf::SHF_ALLOC, end, end - FILE_ADDRESS, data);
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
            (".code", CODE_ADDRESS, &self.code, elf::PF_W | elf::PF_X),
            (".heap", HEAP_ADDRESS, &self.heap, elf::PF_W),
        ];
        let mapped = mapped.into_iter().filter(|(_, _, bytes, _)| !bytes.is_empty());
        for (name, address, bytes, flags) in mapped.chain([(".data", DATA_ADDRESS, &self.data, elf::PF_W)]) {
            offset = offset.next_multiple_of(PAGE);
            let kind = if address == CODE_ADDRESS { writable | elf::SHF_EXECINSTR } else { writable };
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
            let holds = |(_, range): &(_, Range<usize>)| range.contains(&((address - TEXT_ADDRESS) as usize));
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
