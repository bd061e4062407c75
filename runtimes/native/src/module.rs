//! One loaded ELF file.

use alloc::vec::Vec;
use core::hash::BuildHasher;
use core::ops::Range;

use foldhash::quality::FixedState;
use framecheck_core::{
    Abi, Address, Arch, Code, Context, Error, Memory, Mode, Pc, Region, Rule, Runtime, discover_entries,
};
use object::{Architecture, Object, ObjectKind, ObjectSection, SectionKind};

use crate::eh_frame::EhFrame;
use crate::exidx::{Exidx, Section};
use crate::pieces::Pieces;
use crate::{Symbols, code_address};

/// Why a file cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AttachError {
    /// It is no ELF file, or a damaged one.
    #[error("not a valid ELF file: {0}")]
    Elf(object::Error),
    /// The walker has no lifter for its instruction set.
    #[error("code for {0:?} is not supported")]
    Architecture(Architecture),
    /// It is big-endian.
    #[error("big-endian code is not supported")]
    BigEndian,
    /// Its `.eh_frame` is damaged.
    #[error("malformed .eh_frame: {0}")]
    EhFrame(gimli::Error),
}

/// The instruction set of an ELF file.
///
/// # Errors
/// Fails if the walker does not support it.
pub fn arch_of(file: &object::File<'_>) -> Result<Arch, AttachError> {
    match file.architecture() {
        _ if !file.is_little_endian() => Err(AttachError::BigEndian),
        Architecture::X86_64 => Ok(Arch::X86_64),
        Architecture::Aarch64 => Ok(Arch::Aarch64),
        Architecture::Arm => Ok(Arch::Arm),
        other => Err(AttachError::Architecture(other)),
    }
}

/// The length of the C library's start-up code where that has no table, and no symbol in a
/// stripped file (`sysdeps/arm/start.S`, glibc 2.36; `sysdeps/x86_64/elf/start.S`, glibc 2.12).
const BARE_START: u64 = 44;
/// The same for the code at which a new thread starts, which follows the end of the
/// symbol `clone` (`sysdeps/unix/sysv/linux/arm/clone.S`).
const ARM_THREAD_START: u64 = 16;

/// The symbols and unwind tables of one loaded ELF file.
///
/// It keeps no reference to the file. Code is always read from the target.
pub struct Module {
    abi: &'static Abi,
    symbols: Symbols,
    eh_frame: EhFrame,
    exidx: Exidx,
    pieces: Pieces,
    /// On arm, where tables cover only some functions: the targets of calls.
    called: Vec<Pc>,
    /// The procedure linkage tables, which only x86_64 linkers describe, each with
    /// the length of its header.
    linkage: Vec<(Range<Address>, u64)>,
    /// The code at which the process and its threads start, if this file has it.
    starts: [Option<Range<Address>>; 2],
    cookie: u64,
}

impl Module {
    /// Reads a file that is loaded `bias` bytes above its link address.
    ///
    /// # Errors
    /// Fails if the file is damaged or for an unsupported architecture.
    pub fn parse(file: &[u8], bias: u64) -> Result<Self, AttachError> {
        let file = object::File::parse(file).map_err(AttachError::Elf)?;
        let abi = arch_of(&file)?.abi();
        let loaded = |address: u64| Address(address.wrapping_add(bias));
        let symbols = Symbols::read(&file, bias);
        let eh_frame = match file.section_by_name(".eh_frame") {
            Some(section) => {
                EhFrame::new(abi, section.data().map_err(AttachError::Elf)?, section.address(), bias)
            }
            None => EhFrame::new(abi, &[], 0, bias),
        };
        let copy = |name| {
            let section = file.section_by_name(name);
            let copy = section.map(|it| {
                it.data().map(|bytes| Section { start: loaded(it.address()), bytes: bytes.to_vec() })
            });
            Ok(copy.transpose().map_err(AttachError::Elf)?.unwrap_or_default())
        };
        let exidx = Exidx { index: copy(".ARM.exidx")?, table: copy(".ARM.extab")? };
        let range = |section: object::Section<'_, '_>| {
            loaded(section.address())..loaded(section.address().wrapping_add(section.size()))
        };
        let sections =
            file.sections().filter(|section| section.kind() == SectionKind::Text).map(range).collect();
        let pieces = Pieces::new(sections, eh_frame.coverage().map_err(AttachError::EhFrame)?, &symbols);
        let header = if file.section_by_name(".dynamic").is_some() { 4 * u64::from(abi.word) } else { 0 };
        let linkage = [(".plt", header), (".iplt", 0)].into_iter().filter(|_| abi.link.is_some());
        let linkage =
            linkage.filter_map(|(name, header)| Some((range(file.section_by_name(name)?), header))).collect();

        // A shared library's entry field may point at any function.
        let is_program = file.kind() == ObjectKind::Executable || file.section_by_name(".interp").is_some();
        let entry = loaded(code_address(&file, file.entry()).0);
        let start = pieces.at(entry).filter(|_| is_program).and_then(|piece| match piece.entry {
            Some(start) => (start.address == entry).then(|| piece.extent.clone()),
            None => (abi.arch != Arch::Aarch64)
                .then(|| entry..piece.extent.end.min(Address(entry.0.saturating_add(BARE_START)))),
        });
        let is_libc =
            abi.arch == Arch::Arm && symbols.iter().any(|symbol| symbol.name == "gnu_get_libc_version");
        let clone = symbols.iter().find(|symbol| is_libc && symbol.name == "clone");
        let after_clone = clone.map(|clone| clone.start.0.saturating_add(clone.size));
        let starts =
            [start, after_clone.map(|end| Address(end)..Address(end.saturating_add(ARM_THREAD_START)))];
        let mut called = Vec::new();
        if let Some(text) =
            file.section_by_name(".text").filter(|_| abi.arch == Arch::Arm && file.symbol_table().is_none())
        {
            let code =
                Region { start: loaded(text.address()), bytes: text.data().map_err(AttachError::Elf)? };
            let known = symbols
                .iter()
                .map(|symbol| (symbol.start, symbol.mode))
                .chain([(entry, code_address(&file, file.entry()).1)]);
            called = discover_entries(
                abi.arch,
                code,
                known.map(|(start, mode)| Pc { mode, ..Pc::interrupted(start) }),
            );
        }
        let cookie = FixedState::with_seed(bias).hash_one((&eh_frame.bytes, &exidx, &starts));
        Ok(Self { abi, symbols, eh_frame, exidx, pieces, called, linkage, starts, cookie })
    }

    /// The instruction set of the file.
    pub fn arch(&self) -> Arch {
        self.abi.arch
    }

    /// Its function symbols, at their loaded addresses.
    pub fn symbols(&self) -> &Symbols {
        &self.symbols
    }

    /// From its first byte of code to its last.
    pub fn extent(&self) -> Range<Address> {
        self.pieces.extent()
    }

    pub(crate) fn has_code_at(&self, address: Address) -> bool {
        self.pieces.at(address).is_some()
    }

    /// Where a call would have arrived, if `pc` is in a linkage table. Only the
    /// table's header, which starts lazy binding, touches the stack or the link
    /// register. So any instruction of a stub is as good as an entry.
    fn linkage_entry(&self, pc: Pc) -> Option<Pc> {
        let (table, header) = self.linkage.iter().find(|(table, _)| table.contains(&pc.address))?;
        let in_header = pc.address.0 - table.start.0 < *header;
        Some(if in_header {
            Pc::interrupted(table.start)
        } else {
            Pc { mode: Mode::arm(pc.mode.is_thumb()), ..pc }
        })
    }

    fn likely_entry(&self, pc: Pc) -> Option<Pc> {
        let called =
            self.called[..self.called.partition_point(|entry| entry.address <= pc.inside())].last().copied();
        let listed = self
            .exidx
            .function_before(pc.inside())
            .map(|start| Pc { mode: Mode::arm(pc.mode.is_thumb()), ..Pc::interrupted(start) });
        listed.into_iter().chain(called).max_by_key(|entry| entry.address)
    }

    fn fde_at(&self, pc: Pc) -> Option<usize> {
        self.pieces.at(pc.inside())?.fde
    }
}

impl Runtime for Module {
    fn code_at(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        Ok(self.pieces.at(pc.inside()).map(|piece| Code {
            extent: piece.extent.clone(),
            entries: [self.linkage_entry(pc).or(piece.entry), None, None],
            likely_entry: self
                .likely_entry(pc)
                .or(piece.has_false_fde.then(|| Pc::interrupted(piece.extent.start)))
                .filter(|entry| piece.extent.contains(&entry.address) && Some(*entry) != piece.entry),
            abi: self.abi,
            cookie: self.cookie,
            // Patchpoints, live patches and debuggers all write to loaded code.
            patchable: true,
        }))
    }

    fn landmark(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error> {
        if self.starts.iter().flatten().any(|start| start.contains(&pc.inside())) {
            return Ok(Some(Rule::Outermost));
        }
        match self.fde_at(pc) {
            Some(fde) => self.eh_frame.rule(fde, pc).map(Some),
            None => Ok(self.exidx.layout(pc)?.map(Rule::Layout)),
        }
    }

    fn resume(&self, memory: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        let fde = self.fde_at(frame.pc).ok_or(Error::Metadata(frame.pc.address))?;
        self.eh_frame.evaluate(fde, memory, frame).map(Some)
    }
}
