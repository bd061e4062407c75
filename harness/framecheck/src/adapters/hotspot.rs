//! A JVM.

use framecheck_core::{Address, Error, Memory, Runtime, Scope};
use framecheck_hotspot::{AttachError, BlobKind, HotSpot, Text};
use framecheck_recording::Stop;

use super::{Adapter, Piece, unusable};
use crate::printable;
use crate::unwinder::Target;

/// Longer names are cut off.
const LONGEST: usize = 2048;

#[derive(Default)]
pub(super) struct Jvm(Option<HotSpot>);

/// The adapter for the JVM that is loaded and ready at `stop`, if there is one.
pub(crate) fn attach(stop: &Stop<'_>) -> Result<Option<HotSpot>, crate::Error> {
    let mut attached = stop.process.modules.iter().filter_map(|module| {
        match HotSpot::attach(&module.file, module.bias, &Target(stop.memory)) {
            Err(AttachError::NotReady) => None,
            attached => attached.map_err(|error| unusable(module, error)).transpose(),
        }
    });
    attached.next().transpose()
}

impl Adapter for Jvm {
    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), crate::Error> {
        if self.0.is_none() {
            self.0 = attach(stop)?;
        }
        Ok(())
    }

    fn runtimes(&self) -> Vec<&dyn Runtime> {
        self.0.iter().map(|jvm| jvm as _).collect()
    }

    fn line(&self, memory: &dyn Memory, scope: Scope) -> Option<i64> {
        Some(self.0.as_ref()?.line(memory, scope.function, scope.position?).ok()??.into())
    }

    fn release(&self) -> Option<(&'static str, String)> {
        Some(("hotspot", self.0.as_ref()?.major_version().to_string()))
    }

    fn piece_at(&mut self, memory: &dyn Memory, pc: Address) -> Option<Piece> {
        in_jvm(self.0.as_ref()?, memory, pc).ok()?
    }

    fn function(
        &self,
        memory: &dyn Memory,
        _address: Address,
        function: u64,
    ) -> Option<(String, Option<String>)> {
        java_method(self.0.as_ref()?, memory, function).ok()
    }
}

fn read(text: Text, memory: &dyn Memory) -> Result<String, Error> {
    let mut buffer = [0; LONGEST];
    let bytes = text.read(memory, &mut buffer)?;
    Ok(printable(&cesu8::from_java_cesu8(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes))))
}

fn java_method(jvm: &HotSpot, memory: &dyn Memory, function: u64) -> Result<(String, Option<String>), Error> {
    let method = jvm.method(memory, function)?;
    let name = format!("{}.{}", read(method.class, memory)?.replace('/', "."), read(method.name, memory)?);
    Ok((name, method.file.map(|file| read(file, memory)).transpose()?))
}

fn in_jvm(jvm: &HotSpot, memory: &dyn Memory, pc: Address) -> Result<Option<Piece>, Error> {
    let text = |text| read(text, memory);
    let Some(blob) = jvm.blob_at(memory, pc)? else { return Ok(None) };
    let (code, name, kind) = match blob.kind {
        BlobKind::Nmethod | BlobKind::NativeWrapper => {
            let nmethod = jvm.nmethod(memory, &blob)?;
            let (name, _) = java_method(jvm, memory, nmethod.method)?;
            let osr = if nmethod.osr_entry.is_some() { " (OSR)" } else { "" };
            let kind = match (blob.kind, nmethod.level) {
                (BlobKind::NativeWrapper, _) => "native wrappers",
                (_, 4) => "C2",
                _ => "C1",
            };
            (blob.code, name + osr, kind.into())
        }
        BlobKind::Interpreter => {
            let codelet = jvm.codelet_at(memory, pc)?;
            (codelet.code, text(codelet.description)?, "interpreter".into())
        }
        BlobKind::Stub => (blob.code, text(blob.name)?, "runtime stubs".into()),
        _ => (blob.code, text(blob.name)?, text(blob.name)?),
    };
    Ok(Some(Piece { range: code.start.0..code.end.0, name, kind: format!("[{kind}]") }))
}
