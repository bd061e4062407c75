//! Names Dart's functions, and its release.

use framecheck_core::{Address, Pc, Runtime};
use framecheck_recording::Stop;

use super::printable;
use crate::unwinder::{Snapshots, Target};

#[derive(Default)]
pub(super) struct DartNames {
    snapshots: Snapshots,
    version: Option<String>,
}

impl DartNames {
    /// A snapshot that cannot be read just goes without names.
    pub fn attach(&mut self, stop: &Stop<'_>) {
        if self.snapshots.attach(stop).is_ok() && !self.snapshots.is_empty() && self.version.is_none() {
            let version = stop.process.modules.iter().find_map(|module| version_in(&module.file));
            self.version = Some(version.unwrap_or_else(|| "unknown".into()));
        }
    }

    pub fn runtime(&self) -> Option<(&'static str, String)> {
        Some(("dart", self.version.clone()?))
    }

    /// The name and source file of `function`, which the code at `address` has a part of.
    pub fn function(&self, address: u64, function: u64) -> Option<(String, Option<String>)> {
        let function = self.snapshots.dart.entry_at(Address(address))?.0.function(function)?;
        let file = function.file.as_deref().and_then(|uri| uri.rsplit('/').next());
        Some((printable(&function.name), file.map(printable)))
    }

    /// The bounds of the trampolines for callbacks, if `address` is among them.
    pub fn trampolines(&self, stop: &Stop<'_>, address: u64) -> Option<(u64, u64)> {
        let (dart, pc) = (&self.snapshots.dart, Pc::interrupted(Address(address)));
        let code = dart.trampolines().code_at(&Target(stop.memory), pc).ok()??;
        Some((code.extent.start.0, code.extent.end.0))
    }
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
