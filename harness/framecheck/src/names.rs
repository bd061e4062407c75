//! Names addresses, for reports. No verdict depends on a name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use cpp_demangle::DemangleOptions;
use framecheck_core::Address;
use framecheck_native::Symbols;
use framecheck_recording::{Module, Stop};
use framecheck_synth::{Placement, Witness};
use framecheck_trace::Stack;
use object::{Object, ObjectSegment};

use crate::adapters::{self, Adapter, Piece};
use crate::unwinder::Target;

/// `text` with its control characters escaped, so that a terminal shows them.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

pub(crate) fn home_among(placed: &[Placement], address: u64) -> u64 {
    placed.iter().rev().find_map(|it| it.home_of(address)).unwrap_or(address)
}

struct Known {
    module: Module,
    name: String,
    range: Range<u64>,
    symbols: Symbols,
}

/// The symbols of every module that has been loaded so far.
pub(crate) struct Names {
    /// The latest last.
    known: Vec<Known>,
    adapters: Vec<Box<dyn Adapter>>,
    /// By their starts.
    pieces: BTreeMap<u64, Piece>,
    /// The code that an image has put in place, the latest last.
    pub placed: Vec<Placement>,
}

impl Default for Names {
    fn default() -> Self {
        Self {
            known: Vec::new(),
            adapters: adapters::of_runtimes(),
            pieces: BTreeMap::new(),
            placed: Vec::new(),
        }
    }
}

impl Names {
    pub fn learn(&mut self, stop: &Stop<'_>) {
        // A runtime that cannot be read just goes without names.
        self.adapters.iter_mut().for_each(|adapter| _ = adapter.attach(stop));
        for module in &stop.process.modules {
            if self.known.iter().any(|known| Arc::ptr_eq(&known.module.file, &module.file)) {
                continue;
            }
            let Ok(file) = object::File::parse(&*module.file) else { continue };
            let loaded = |address: Option<u64>| address.unwrap_or(0).wrapping_add(module.bias);
            let code = || file.segments().filter(|segment| segment.permissions().executable());
            let start = loaded(code().map(|segment| segment.address()).min());
            let end = loaded(code().map(|segment| segment.address().saturating_add(segment.size())).max());
            let symbols = Symbols::read(&file, module.bias);
            self.known.push(Known {
                module: module.clone(),
                name: printable(&module.name),
                range: start..end,
                symbols,
            });
        }
    }

    /// Takes the names that only `witness` has. They are for the [homes](Names::home) of code.
    pub fn learn_from(&mut self, witness: &Witness) {
        self.learn_pieces(witness.names.iter().cloned());
    }

    /// The same, from a list.
    pub fn learn_pieces(&mut self, names: impl Iterator<Item = (Range<u64>, String)>) {
        let piece =
            |(range, name): (Range<u64>, _)| (range.start, Piece { range, name, kind: "[generated]".into() });
        self.pieces.extend(names.map(piece));
    }

    /// An address that stands for the instruction which is now at `address`, and for no other
    /// that is there at another time.
    pub fn home(&self, address: u64) -> u64 {
        home_among(&self.placed, address)
    }

    /// Learns the name of the code at `pc`, if a runtime has generated it. That has to be done
    /// while the process lives.
    pub fn note(&mut self, stop: &Stop<'_>, pc: u64) {
        self.name_piece(stop, pc, self.piece(pc).is_none());
    }

    /// As [`Names::note`], though other code may have been there before.
    pub fn renew(&mut self, stop: &Stop<'_>, pc: u64) {
        self.name_piece(stop, pc, true);
    }

    /// An adapter with a fallback is quick to ask, but would claim a file's code, or the witness's.
    fn name_piece(&mut self, stop: &Stop<'_>, pc: u64, is_new: bool) {
        let is_named = self.find(pc).is_some() || !self.placed.is_empty();
        let mut asked =
            self.adapters.iter_mut().filter(|it| if it.fallback().is_some() { !is_named } else { is_new });
        if let Some(piece) = asked.find_map(|adapter| adapter.piece_at(&Target(stop.memory), Address(pc))) {
            let Range { start, end } = piece.range;
            self.pieces.extract_if(start..end.max(start), |_, _| true).for_each(drop);
            self.pieces.insert(start, piece);
        }
    }

    fn piece(&self, address: u64) -> Option<&Piece> {
        let (_, piece) = self.pieces.range(..=address).next_back()?;
        piece.range.contains(&address).then_some(piece)
    }

    /// The name and source file of the function that a runtime's metadata calls `function`
    /// at `address`.
    pub fn method(&self, stop: &Stop<'_>, address: u64, function: u64) -> Option<(String, Option<String>)> {
        self.adapters
            .iter()
            .find_map(|adapter| adapter.function(&Target(stop.memory), Address(address), function))
    }

    /// The runtime that generates code in the process, and its version.
    pub fn runtime(&self) -> Option<(&'static str, String)> {
        self.adapters.iter().find_map(|adapter| adapter.release())
    }

    fn find(&self, address: u64) -> Option<&Known> {
        self.known.iter().rev().find(|known| known.range.contains(&address))
    }

    pub fn module(&self, address: u64) -> &str {
        let kind = self.piece(address).map(|piece| &piece.kind);
        kind.or(self.find(address).map(|known| &known.name)).map_or("[no file]", |name| name)
    }

    /// The name and start of the function that holds `address`.
    pub fn function(&self, address: u64) -> Option<(String, u64)> {
        let home = self.home(address);
        if let Some(piece) = self.piece(home) {
            return Some((piece.name.clone(), address.saturating_sub(home - piece.range.start)));
        }
        let symbol = self.find(address)?.symbols.at(Address(address))?;
        // Parameters would make a C++ name too long for a report.
        let options = DemangleOptions::new().no_params().no_return_type();
        let plain = cpp_demangle::Symbol::new(&symbol.name).ok().filter(|_| symbol.name.starts_with("_Z"));
        let plain = plain.and_then(|plain| plain.demangle_with_options(&options).ok());
        Some((printable(plain.as_ref().unwrap_or(&symbol.name)), symbol.start.0))
    }

    /// `pc` as `function+0x1c`, or else by its file. A return address is named
    /// for the function that made the call.
    pub fn place(&self, pc: u64, is_return_address: bool) -> String {
        let inside = pc.saturating_sub(is_return_address.into());
        match (self.function(inside), self.find(inside)) {
            (Some((name, start)), _) => format!("{name}+{:#x}", pc - start),
            (None, Some(known)) => format!("{}+{:#x}", known.name, pc.wrapping_sub(known.module.bias)),
            (None, None) => format!("{pc:#x}"),
        }
    }
}

/// Whether frame `index` of a stack with these `callers` is at a call's return address. The newest
/// is not, nor is one that a signal has interrupted, nor the restorer above that.
pub(crate) fn follows_call(callers: &Stack, index: usize) -> bool {
    index > 0 && !callers.interruptions().skip(index - 1).take(2).any(|it| it)
}
