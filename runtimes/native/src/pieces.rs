//! Divides a file's code into functions, and the gaps between known ones.

use alloc::vec::Vec;
use core::ops::Range;

use framecheck_core::{Address, Pc};

use crate::Symbols;
use crate::eh_frame::Coverage;

/// One function, or code whose functions are unknown.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub extent: Range<Address>,
    pub fde: Option<usize>,
    /// Its first byte, if a call arrives there.
    pub entry: Option<Pc>,
    /// It has an FDE that is of no use, so only its bounds are known.
    pub has_false_fde: bool,
}

/// Pieces that cover all executable sections and do not overlap.
pub(crate) struct Pieces(Vec<Piece>);

impl Pieces {
    /// An FDE gives the best bounds, then a symbol. A symbol without a size
    /// runs up to the next known function.
    pub fn new(mut sections: Vec<Range<Address>>, mut fdes: Vec<Coverage>, symbols: &Symbols) -> Self {
        sections.sort_by_key(|section| section.start);
        fdes.sort_by_key(|coverage| coverage.extent.start);
        let mut fdes = fdes.into_iter().filter(|coverage| !coverage.extent.is_empty()).peekable();
        let mut symbols = symbols.iter().peekable();
        let mut pieces = Vec::new();
        let mut at = Address(0);
        for section in sections {
            at = at.max(section.start);
            while at < section.end {
                while fdes.next_if(|coverage| coverage.extent.start < at).is_some() {}
                while symbols.next_if(|symbol| symbol.start < at).is_some() {}
                let fde = fdes.next_if(|coverage| coverage.extent.start == at);
                let symbol = symbols.next_if(|symbol| symbol.start == at);
                let next_fde = fdes.peek().map_or(section.end, |coverage| coverage.extent.start);
                let next_symbol = symbols.peek().map_or(section.end, |symbol| symbol.start);
                let (end, is_entry) = match (&fde, symbol) {
                    (Some(fde), _) => (fde.extent.end, fde.starts_at_entry),
                    (None, Some(symbol)) if symbol.size > 0 => {
                        (next_fde.min(Address(at.0.saturating_add(symbol.size))), !symbol.is_fragment())
                    }
                    (None, symbol) => (next_fde.min(next_symbol), symbol.is_some()),
                };
                let end = end.min(section.end);
                let entry = is_entry.then(|| Pc {
                    mode: symbol.map(|symbol| symbol.mode).unwrap_or_default(),
                    ..Pc::interrupted(at)
                });
                let has_false_fde = fde.as_ref().is_some_and(|fde| fde.fde.is_none());
                pieces.push(Piece {
                    has_false_fde,
                    extent: at..end,
                    fde: fde.and_then(|fde| fde.fde),
                    entry,
                });
                at = end;
            }
        }
        Self(pieces)
    }

    pub fn at(&self, address: Address) -> Option<&Piece> {
        let piece = self.0.get(self.0.partition_point(|piece| piece.extent.end <= address))?;
        piece.extent.contains(&address).then_some(piece)
    }

    /// From the first byte of code to the last.
    pub fn extent(&self) -> Range<Address> {
        let ends = self.0.first().zip(self.0.last());
        ends.map_or(Address(0)..Address(0), |(first, last)| first.extent.start..last.extent.end)
    }
}
