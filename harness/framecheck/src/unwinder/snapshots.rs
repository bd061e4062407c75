//! Keeps Dart's adapter in step with the files that a process has loaded.

use std::sync::Arc;

use framecheck_core::Address;
use framecheck_dart::{AttachError, Dart, ReversePcLookupCache, Snapshot, Table};
use framecheck_recording::{Module, Stop};

use super::{Core, Target};
use crate::Error;

/// The Dart snapshots of a process.
#[derive(Default)]
pub(crate) struct Snapshots {
    files: Vec<(Module, Option<Arc<Snapshot>>)>,
    pub dart: Dart,
}

impl Snapshots {
    /// Reads the files that are new at `stop`, and forgets those that are gone.
    pub fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        let modules = &stop.process.modules;
        self.files.retain(|(old, _)| modules.iter().any(|new| new.is_same(old)));
        for new in modules {
            if !self.files.iter().any(|(old, _)| old.is_same(new)) {
                let snapshot =
                    read(new, stop).map_err(|error| Error::Input(format!("{}: {error}", new.name)))?;
                self.files.push((new.clone(), snapshot.map(Arc::new)));
            }
        }
        self.dart = self.files.iter().filter_map(|(_, snapshot)| snapshot.clone()).collect();
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.files.iter().all(|(_, snapshot)| snapshot.is_none())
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
