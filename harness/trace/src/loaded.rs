//! Keeps track of the ELF files that a process has loaded.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::sync::Arc;

use framecheck_recording::{Memory, Module, Process};
use object::{Object, ObjectSegment, ObjectSymbol, SymbolKind};

use crate::dart;
use crate::debugger::{Backing, Mapping};
use crate::fetched::Constant;
use crate::host::link_base;

pub(crate) struct Loaded {
    /// Replaced whenever the modules change.
    pub process: Arc<Process>,
    /// Each executable mapping, and the file in it.
    code: HashMap<Mapping, Option<Module>>,
    /// The addresses of those mappings, in order, and whether each is the vDSO.
    ranges: Vec<(Range<u64>, bool)>,
    pub constant: Constant,
}

impl Loaded {
    pub fn new(process: Process) -> Self {
        Self {
            process: Arc::new(process),
            code: HashMap::new(),
            ranges: Vec::new(),
            constant: Constant::default(),
        }
    }

    /// Whether `pc` was executable at the last [`Loaded::refresh`].
    pub fn covers(&self, pc: u64) -> bool {
        self.range_at(pc).is_some()
    }

    /// Whether `pc` is in the kernel's own image.
    pub fn is_vdso(&self, pc: u64) -> bool {
        self.range_at(pc).is_some_and(|(_, is_vdso)| *is_vdso)
    }

    fn range_at(&self, pc: u64) -> Option<&(Range<u64>, bool)> {
        self.ranges
            .get(self.ranges.partition_point(|(range, _)| range.end <= pc))
            .filter(|(range, _)| range.contains(&pc))
    }

    pub fn refresh(&mut self, mut mappings: Vec<Mapping>, memory: &dyn Memory) {
        // Under QEMU, what lies below the guest has wrapped around.
        mappings.sort_by_key(|mapping| mapping.range.end);
        let mut before = std::mem::take(&mut self.code);
        let mut modules: Vec<Module> = Vec::new();
        let mut changed = false;
        for mapping in mappings.iter().filter(|mapping| mapping.executable).cloned() {
            let module = before.remove(&mapping).unwrap_or_else(|| {
                let module = module_in(&mapping, memory);
                changed |= module.is_some();
                module
            });
            // Changing a page's protection splits its mapping.
            let is_new = |module: &Module| {
                modules.last().is_none_or(|last| (last.bias, &last.name) != (module.bias, &module.name))
            };
            modules.extend(module.clone().filter(is_new));
            self.code.insert(mapping, module);
        }
        let code = mappings.iter().filter(|mapping| mapping.executable);
        self.ranges = code.map(|mapping| (mapping.range.clone(), mapping.backing == Backing::Vdso)).collect();
        self.constant =
            Constant::new(&mappings, |mapping| self.code.get(mapping).is_some_and(Option::is_some));
        if changed || before.values().any(Option::is_some) {
            self.process = Arc::new(Process { modules, ..Process::clone(&self.process) });
        }
    }

    /// The addresses of the functions called `name`. The file that holds `entry`
    /// goes first, as it does for the dynamic linker.
    pub fn functions(&self, name: &str, entry: u64) -> Vec<u64> {
        let search = |in_program: bool| {
            let code = self.code.iter().filter(|(mapping, _)| mapping.range.contains(&entry) == in_program);
            code.filter_map(|(_, module)| module.as_ref())
                .flat_map(|module| functions_in(module, name))
                .collect::<Vec<_>>()
        };
        let mut found = Some(search(true)).filter(|found| !found.is_empty()).unwrap_or_else(|| search(false));
        found.iter_mut().for_each(|address| *address = self.process.arch.strip(*address));
        found.sort_unstable();
        found.dedup();
        found
    }
}

fn functions_in(module: &Module, name: &str) -> Vec<u64> {
    let Ok(file) = object::File::parse(&*module.file) else { return Vec::new() };
    let is_dart = !dart::code_in(module).is_empty();
    let is_named = |symbol: &str| symbol == name || (is_dart && dart::is_numbered(symbol, name));
    (file.symbols().chain(file.dynamic_symbols()))
        .filter(|symbol| {
            symbol.kind() == SymbolKind::Text && symbol.is_definition() && symbol.name().is_ok_and(is_named)
        })
        .map(|symbol| symbol.address().wrapping_add(module.bias))
        .collect()
}

/// The ELF file in `mapping`. Anything else is code without metadata.
fn module_in(mapping: &Mapping, memory: &dyn Memory) -> Option<Module> {
    let length = mapping.range.end.checked_sub(mapping.range.start)?;
    let (mut name, mut bytes) = match &mapping.backing {
        Backing::File { path, .. } | Backing::FileStart { path, .. } => {
            let source = Some(mapping.source.as_ref().unwrap_or(path)).filter(|source| source.is_file())?;
            (path.file_name()?.to_string_lossy().into_owned(), fs::read(source).ok()?)
        }
        Backing::Vdso => {
            let mut bytes = vec![0; length as usize];
            memory.read(mapping.range.start, &mut bytes)?;
            ("[vdso]".to_owned(), bytes)
        }
        _ => return None,
    };
    let mut skipped = 0;
    if let Backing::File { offset, .. } = mapping.backing
        && let Some(start) = dart::appended_at(&bytes).filter(|start| *start as u64 <= offset)
    {
        (name, bytes, skipped) = (name + "[snapshot]", bytes.split_off(start), start as u64);
    }
    let file = object::File::parse(&*bytes).ok()?;
    let linked_at = match mapping.backing {
        Backing::File { offset, .. } => {
            let offset = offset - skipped;
            let segment = file.segments().find(|segment| {
                let (start, size) = segment.file_range();
                segment.permissions().executable()
                    && start < offset + length
                    && offset < start.saturating_add(size)
            })?;
            segment.address().wrapping_sub(segment.file_range().0).wrapping_add(offset)
        }
        _ => link_base(&file),
    };
    Some(Module { name, bias: mapping.range.start.wrapping_sub(linked_at), file: bytes.into() })
}
