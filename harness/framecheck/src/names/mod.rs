//! Names addresses, for reports. No verdict depends on a name.

mod dart;
mod generated;
mod python;

use std::ops::Range;
use std::sync::Arc;

use cpp_demangle::DemangleOptions;
use framecheck_core::Address;
use framecheck_native::Symbols;
use framecheck_recording::{Module, Stop};
use object::{Object, ObjectSegment};

use self::generated::Generated;

/// `text` with its control characters escaped, so that a terminal shows them.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

struct Known {
    module: Module,
    name: String,
    range: Range<u64>,
    symbols: Symbols,
}

/// The symbols of every module that has been loaded so far.
#[derive(Default)]
pub(crate) struct Names {
    /// The latest last.
    known: Vec<Known>,
    generated: Generated,
}

impl Names {
    pub fn learn(&mut self, stop: &Stop<'_>) {
        self.generated.attach(stop);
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

    /// Learns the name of the code at `pc`, if a runtime has generated it.
    pub fn note(&mut self, stop: &Stop<'_>, pc: u64) {
        self.generated.note(stop, pc);
        self.note_copy(stop, pc);
    }

    /// As [`Names::note`], though other code may have been there before.
    pub fn renew(&mut self, stop: &Stop<'_>, pc: u64) {
        self.generated.renew(stop, pc);
        self.note_copy(stop, pc);
    }

    fn note_copy(&mut self, stop: &Stop<'_>, pc: u64) {
        if self.find(pc).is_none() {
            self.generated.note_copy(stop, pc);
        }
    }

    /// The name and source file of the function that a runtime's metadata calls `function`
    /// at `address`.
    pub fn method(&self, stop: &Stop<'_>, address: u64, function: u64) -> Option<(String, Option<String>)> {
        self.generated.method(stop, address, function)
    }

    /// The runtime that generates code in the process, and its version.
    pub fn runtime(&self) -> Option<(&'static str, String)> {
        self.generated.runtime()
    }

    fn find(&self, address: u64) -> Option<&Known> {
        self.known.iter().rev().find(|known| known.range.contains(&address))
    }

    pub fn module(&self, address: u64) -> &str {
        let kind = self.generated.at(address).map(|(_, piece)| &piece.kind);
        kind.or(self.find(address).map(|known| &known.name)).map_or("[no file]", |name| name)
    }

    /// The name and start of the function that holds `address`.
    pub fn function(&self, address: u64) -> Option<(String, u64)> {
        if let Some((start, piece)) = self.generated.at(address) {
            return Some((piece.name.clone(), start));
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
