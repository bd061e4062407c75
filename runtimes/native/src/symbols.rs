//! A file's function symbols, by address.

use alloc::string::String;
use alloc::vec::Vec;

use framecheck_core::{Address, Mode};
use object::{Architecture, Object, ObjectSymbol, SymbolKind};

/// A function symbol.
#[derive(Clone, Debug, Hash)]
pub struct Symbol {
    /// The function's first byte.
    pub start: Address,
    /// The instruction set that it starts in.
    pub mode: Mode,
    /// Its length, or 0 if the file does not say.
    pub size: u64,
    /// Its name as the file spells it.
    pub name: String,
}

impl Symbol {
    /// GCC and LLVM name a function's split-off part `NAME.cold` or
    /// `NAME.cold.N`. It is entered by a jump, with the frame already built.
    pub(crate) fn is_fragment(&self) -> bool {
        self.name.split('.').skip(1).any(|suffix| suffix == "cold")
    }
}

/// Splits the value of a function symbol or entry point. On arm, its low bit
/// selects Thumb.
pub fn code_address(file: &object::File<'_>, value: u64) -> (u64, Mode) {
    let thumb = file.architecture() == Architecture::Arm && value & 1 == 1;
    (value - u64::from(thumb), Mode::arm(thumb))
}

/// Function symbols, one for each address.
#[derive(Clone, Debug, Hash)]
pub struct Symbols(Vec<Symbol>);

impl Symbols {
    /// Reads both symbol tables of a linked file that is loaded `bias` bytes
    /// above its link address. Of several names for one address, the plainest
    /// is kept.
    pub fn read(file: &object::File<'_>, bias: u64) -> Self {
        let mut symbols: Vec<Symbol> = (file.symbols().chain(file.dynamic_symbols()))
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.section_index().is_some())
            .map(|symbol| Symbol {
                start: Address(code_address(file, symbol.address()).0.wrapping_add(bias)),
                mode: code_address(file, symbol.address()).1,
                size: symbol.size(),
                name: String::from_utf8_lossy(symbol.name_bytes().unwrap_or_default()).into_owned(),
            })
            .collect();
        symbols.sort_by_key(|symbol| {
            (symbol.start, symbol.size == 0, symbol.name.starts_with('_'), symbol.name.len())
        });
        symbols.dedup_by_key(|symbol| symbol.start);
        Self(symbols)
    }

    /// The function that holds `address`. One without a size holds only its
    /// first byte.
    pub fn at(&self, address: Address) -> Option<&Symbol> {
        let symbol = self.0[..self.0.partition_point(|symbol| symbol.start <= address)].last()?;
        (address.0 - symbol.start.0 < symbol.size.max(1)).then_some(symbol)
    }

    /// All of them, in address order.
    pub fn iter(&self) -> impl Iterator<Item = &Symbol> {
        self.0.iter()
    }
}
