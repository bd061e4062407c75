//! Names addresses, for reports. No verdict depends on a name.

use std::ops::Range;
use std::sync::Arc;

use framecheck_core::Address;
use framecheck_native::Symbols;
use framecheck_recording::{Module, Process};
use object::{Object, ObjectSegment};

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
}

impl Names {
    pub fn learn(&mut self, process: &Process) {
        for module in &process.modules {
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

    fn find(&self, address: u64) -> Option<&Known> {
        self.known.iter().rev().find(|known| known.range.contains(&address))
    }

    pub fn module(&self, address: u64) -> &str {
        self.find(address).map_or("[no file]", |known| &known.name)
    }

    /// The name and start of the function that holds `address`.
    pub fn function(&self, address: u64) -> Option<(String, u64)> {
        let symbol = self.find(address)?.symbols.at(Address(address))?;
        Some((printable(&symbol.name), symbol.start.0))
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
