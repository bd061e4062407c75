//! Names PyPy's generated code, and its release.

use framecheck_core::Address;
use framecheck_pypy::PyPy;
use framecheck_recording::Stop;

use super::generated::Piece;
use crate::unwinder::{Target, python};

#[derive(Default)]
pub(super) struct PythonNames {
    pypy: Option<PyPy>,
}

impl PythonNames {
    pub fn attach(&mut self, stop: &Stop<'_>) {
        self.pypy = self.pypy.take().or_else(|| python::attach(stop.process));
    }

    pub fn runtime(&self) -> Option<(&'static str, String)> {
        Some(("pypy", self.pypy.as_ref()?.version().unwrap_or("unknown").into()))
    }

    /// The code at `pc`, which is in no file, and its start. A block is named for its first
    /// id. Nothing says where a stub starts, so each of its instructions is a piece.
    pub fn piece_at(&mut self, stop: &Stop<'_>, pc: u64) -> Option<(u64, Piece)> {
        let (pypy, memory) = (self.pypy.as_mut()?, Target(stop.memory));
        pypy.find_codemap(&memory);
        Some(match pypy.block_at(&memory, Address(pc)).ok()? {
            Some(block) => {
                let name = format!("trace of #{}", block.first_id(&memory).ok()?.unwrap_or(0));
                (block.code.start.0, Piece { end: block.code.end.0, name, kind: "[traces]".into() })
            }
            None => {
                (pc, Piece { end: pc.checked_add(1)?, name: "shared stub".into(), kind: "[stubs]".into() })
            }
        })
    }
}
