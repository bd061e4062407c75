//! One loaded ELF file.

use alloc::vec::Vec;
use core::hash::BuildHasher;
use core::ops::Range;

use foldhash::quality::FixedState;
use framecheck_core::{Abi, Address, Arch, Code, Context, Error, Memory, Pc, Rule, Runtime};
use object::{Architecture, Object, ObjectKind, ObjectSection, SectionKind};

use crate::Symbols;
use crate::eh_frame::EhFrame;
use crate::pieces::Pieces;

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
        Architecture::X86_64 => Ok(Arch::X86_64),
        other => Err(AttachError::Architecture(other)),
    }
}

/// The symbols and unwind tables of one loaded ELF file.
///
/// It keeps no reference to the file. Code is always read from the target.
pub struct Module {
    abi: &'static Abi,
    symbols: Symbols,
    eh_frame: EhFrame,
    pieces: Pieces,
    /// The function at which the process starts, if this file has it.
    start: Option<Range<Address>>,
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
        let sections: Vec<_> = (file.sections().filter(|section| section.kind() == SectionKind::Text))
            .map(|section| loaded(section.address())..loaded(section.address().wrapping_add(section.size())))
            .collect();
        let pieces = Pieces::new(sections, eh_frame.coverage().map_err(AttachError::EhFrame)?, &symbols);

        // A shared library's entry field may point at any function.
        let is_program = file.kind() == ObjectKind::Executable || file.section_by_name(".interp").is_some();
        let start = pieces
            .at(loaded(file.entry()))
            .filter(|piece| is_program && piece.is_entry && piece.fde.is_none());
        let start = start.map(|piece| piece.extent.clone());
        let cookie = FixedState::with_seed(bias).hash_one((&eh_frame.bytes, &start));
        Ok(Self { abi, symbols, eh_frame, pieces, start, cookie })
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

    fn fde_at(&self, pc: Pc) -> Option<usize> {
        self.pieces.at(pc.inside())?.fde
    }
}

impl Runtime for Module {
    fn code_at(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        Ok(self.pieces.at(pc.inside()).map(|piece| Code {
            extent: piece.extent.clone(),
            entries: [piece.is_entry.then(|| Pc::interrupted(piece.extent.start)), None, None],
            abi: self.abi,
            cookie: self.cookie,
            // Patchpoints, live patches and debuggers all write to loaded code.
            patchable: true,
        }))
    }

    fn landmark(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error> {
        if self.start.as_ref().is_some_and(|start| start.contains(&pc.inside())) {
            return Ok(Some(Rule::Outermost));
        }
        self.fde_at(pc).map(|fde| self.eh_frame.rule(fde, pc)).transpose()
    }

    fn resume(&self, memory: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        let fde = self.fde_at(frame.pc).ok_or(Error::Metadata(frame.pc.address))?;
        self.eh_frame.evaluate(fde, memory, frame).map(Some)
    }
}
