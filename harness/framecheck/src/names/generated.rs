//! Names the code that a runtime has generated. That has to be done while the process
//! lives, so each piece is named when it is first met.

use std::collections::BTreeMap;

use framecheck_core::{Address, Error, Memory};
use framecheck_hotspot::{BlobKind, HotSpot, Text};
use framecheck_recording::Stop;

use super::dart::DartNames;
use super::printable;
use super::python::PythonNames;
use crate::unwinder::{Core, Target};

/// Longer names are cut off.
const LONGEST: usize = 2048;

pub(super) struct Piece {
    pub end: u64,
    pub name: String,
    /// What reports group it with, in the place of a file.
    pub kind: String,
}

#[derive(Default)]
pub(super) struct Generated {
    hotspot: Option<HotSpot>,
    dart: DartNames,
    pub python: PythonNames,
    /// By their starts.
    pieces: BTreeMap<u64, Piece>,
}

impl Generated {
    /// A JVM that cannot be read just goes without names.
    pub fn attach(&mut self, stop: &Stop<'_>) {
        self.hotspot = self.hotspot.take().or_else(|| Core::hotspot(stop).ok()?);
        self.dart.attach(stop);
        self.python.attach(stop);
    }

    pub fn runtime(&self) -> Option<(&'static str, String)> {
        let jvm = self.hotspot.as_ref().map(|jvm| ("hotspot", jvm.major_version().to_string()));
        jvm.or_else(|| self.dart.runtime()).or_else(|| self.python.runtime())
    }

    pub fn at(&self, address: u64) -> Option<(u64, &Piece)> {
        let (start, piece) = self.pieces.range(..=address).next_back()?;
        (address < piece.end).then_some((*start, piece))
    }

    pub fn note(&mut self, stop: &Stop<'_>, pc: u64) {
        if self.at(pc).is_none() {
            self.renew(stop, pc);
        }
    }

    pub fn renew(&mut self, stop: &Stop<'_>, pc: u64) {
        let Some(jvm) = &self.hotspot else { return };
        if let Ok(Some((start, piece))) = in_jvm(jvm, &Target(stop.memory), Address(pc)) {
            self.insert(start, piece);
        }
    }

    fn insert(&mut self, start: u64, piece: Piece) {
        self.pieces.extract_if(start..piece.end.max(start), |_, _| true).for_each(drop);
        self.pieces.insert(start, piece);
    }

    /// Names the code at `pc`, which is in no file, if it is Dart's copy of a stub or is PyPy's.
    pub fn note_copy(&mut self, stop: &Stop<'_>, pc: u64) {
        if let Some((start, end)) = self.at(pc).is_none().then(|| self.dart.trampolines(stop, pc)).flatten() {
            self.pieces.insert(
                start,
                Piece { end, name: "callback trampolines".into(), kind: "[trampolines]".into() },
            );
        } else if let Some((start, piece)) = self.python.piece_at(stop, pc) {
            self.insert(start, piece);
        }
    }

    pub fn method(&self, stop: &Stop<'_>, address: u64, function: u64) -> Option<(String, Option<String>)> {
        let in_java = || java_method(self.hotspot.as_ref()?, &Target(stop.memory), function).ok();
        self.dart.function(address, function).or_else(in_java)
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

fn in_jvm(jvm: &HotSpot, memory: &dyn Memory, pc: Address) -> Result<Option<(u64, Piece)>, Error> {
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
    Ok(Some((code.start.0, Piece { end: code.end.0, name, kind: format!("[{kind}]") })))
}
