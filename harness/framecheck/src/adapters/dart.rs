//! Dart's snapshots.

use std::sync::Arc;

use framecheck_core::{Address, Memory, Pc, Runtime};
use framecheck_dart::{AttachError, Dart, ReversePcLookupCache, Snapshot, Table, Trampolines};
use framecheck_recording::{Module, Stop};

use super::{Adapter, Piece, unusable};
use crate::unwinder::{Core, Target};
use crate::{Error, printable};

#[derive(Default)]
pub(super) struct Snapshots {
    files: Vec<(Module, Option<Arc<Snapshot>>)>,
    adapters: Option<(Dart, Trampolines)>,
}

impl Adapter for Snapshots {
    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        let modules = &stop.process.modules;
        self.files.retain(|(old, _)| modules.iter().any(|new| new.is_same(old)));
        for new in modules {
            if !self.files.iter().any(|(old, _)| old.is_same(new)) {
                let snapshot = read(new, stop).map_err(|error| unusable(new, error))?;
                self.files.push((new.clone(), snapshot.map(Arc::new)));
            }
        }
        let snapshots = || self.files.iter().filter_map(|(_, snapshot)| snapshot.clone());
        let dart = snapshots().next().map(|_| snapshots().collect::<Dart>());
        self.adapters = dart.map(|dart| (dart.clone(), dart.trampolines()));
        Ok(())
    }

    fn runtimes(&self) -> Vec<&dyn Runtime> {
        self.adapters.iter().map(|(dart, _)| dart as _).collect()
    }

    fn fallback(&self) -> Option<&dyn Runtime> {
        self.adapters.as_ref().map(|(_, trampolines)| trampolines as _)
    }

    fn release(&self) -> Option<(&'static str, String)> {
        self.adapters.as_ref()?;
        let version = self.files.iter().find_map(|(module, _)| version_in(&module.file));
        Some(("dart", version.unwrap_or_else(|| "unknown".into())))
    }

    fn piece_at(&mut self, memory: &dyn Memory, pc: Address) -> Option<Piece> {
        let extent = self.fallback()?.code_at(memory, Pc::interrupted(pc)).ok()??.extent;
        Some(Piece {
            range: extent.start.0..extent.end.0,
            name: "callback trampolines".into(),
            kind: "[trampolines]".into(),
        })
    }

    fn function(
        &self,
        _memory: &dyn Memory,
        address: Address,
        function: u64,
    ) -> Option<(String, Option<String>)> {
        let function = self.adapters.as_ref()?.0.entry_at(address)?.0.function(function)?;
        let file = function.file.as_deref().and_then(|uri| uri.rsplit('/').next());
        Some((printable(&function.name), file.map(printable)))
    }
}

fn read(module: &Module, stop: &Stop<'_>) -> Result<Option<Snapshot>, AttachError> {
    if stop.process.dart_caches.is_empty() {
        return Snapshot::parse(&module.file, module.bias);
    }
    let (arch, _) = Core::context(stop);
    let tables = stop.process.dart_caches.iter().map(|cache| {
        let cache = ReversePcLookupCache {
            address: Address(cache.address),
            code_order_table: Address(cache.code_order_table),
            instructions_offset: cache.instructions_offset,
            header_size: cache.header_size,
        };
        Table::from_cache(&Target(stop.memory), arch, &cache)
    });
    Snapshot::new(arch, tables.collect::<Result<_, _>>()?)
        .with_debug_info(&module.file, module.bias)
        .map(Some)
}

/// A snapshot has only a hash of its release, but the VM has a line such as
/// `3.12.1 (stable) (Tue May 26 ...`.
fn version_in(file: &[u8]) -> Option<String> {
    let lines = file.split(|byte| *byte == 0).filter(|text| text.first().is_some_and(u8::is_ascii_digit));
    lines.filter_map(|text| str::from_utf8(text).ok()).find_map(|text| {
        let (number, rest) = text.split_once(" (")?;
        let is_version = rest.contains(") (") && rest.contains(") on \"");
        is_version.then(|| printable(&number.split('.').take(2).collect::<Vec<_>>().join(".")))
    })
}
