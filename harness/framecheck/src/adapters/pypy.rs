//! A PyPy.

use std::ops::ControlFlow;

use framecheck_core::{Address, Memory, Pc, Runtime};
use framecheck_pypy::{Bridges, MachineFrame, PyPy, PythonFrame, Running, Sample};
use framecheck_recording::Stop;

use super::{Adapter, Piece, Walked};
use crate::Error;
use crate::unwinder::{Called, Logical, MOST_FRAMES};

#[derive(Default)]
pub(super) struct Python(Option<(PyPy, Bridges)>);

impl Adapter for Python {
    /// The native adapter reports a file that cannot be read.
    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        let mut found =
            stop.process.modules.iter().filter_map(|module| PyPy::attach(&module.file, module.bias).ok()?);
        self.0 = self.0.take().or_else(|| Some((found.next()?, Bridges::new())));
        Ok(())
    }

    fn prepare(&mut self, memory: &dyn Memory) {
        if let Some((pypy, _)) = &mut self.0 {
            pypy.find_threads(memory);
            pypy.find_codemap(memory);
        }
    }

    fn fallback(&self) -> Option<&dyn Runtime> {
        self.0.as_ref().map(|(pypy, _)| pypy as _)
    }

    fn finish(&mut self, memory: &dyn Memory, walked: &[Walked], own: usize, logical: &mut Logical) {
        let Some((pypy, bridges)) = &mut self.0 else { return };
        let is_whole = walked.last().is_some_and(|frame| frame.is_outermost);
        let is_jitted = walked.iter().any(|frame| frame.adapter == Some(own));
        pypy.find_threads(memory);
        if is_jitted {
            pypy.find_codemap(memory);
        }
        let frames: Vec<_> = walked.iter().map(|it| MachineFrame { pc: it.pc, sp: it.sp }).collect();
        let path = logical.path.insert(Vec::new());
        let mut add = |python: PythonFrame| {
            let frame = if let Running::Jitted { frame, .. } = python.running { Some(frame) } else { None };
            path.push(Called { function: python.id, frame });
            if path.len() < MOST_FRAMES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let thread = match frames.first().zip(frames.last()) {
            Some((newest, oldest)) if !is_whole => pypy.thread(memory, &(newest.sp..oldest.sp)),
            _ => pypy.thread_of(memory, &frames),
        };
        logical.is_path_in_doubt = match thread {
            Some(thread) => pypy
                .python_frames(Sample { memory, thread, frames: &frames }, bridges, &mut add)
                .map_or(true, |written| written.is_cut || written.may_be_incomplete),
            None => is_jitted || !is_whole,
        };
    }

    fn release(&self) -> Option<(&'static str, String)> {
        Some(("pypy", self.0.as_ref()?.0.version().unwrap_or("unknown").into()))
    }

    /// A block is named for its first id. Nothing says where a stub starts, so each of its
    /// instructions is a piece.
    fn piece_at(&mut self, memory: &dyn Memory, pc: Address) -> Option<Piece> {
        let (pypy, _) = self.0.as_mut()?;
        pypy.find_codemap(memory);
        pypy.code_at(memory, Pc::interrupted(pc)).ok()??;
        Some(match pypy.block_at(memory, pc).ok()? {
            Some(block) => Piece {
                range: block.code.start.0..block.code.end.0,
                name: format!("trace of #{}", block.first_id(memory).ok()?.unwrap_or(0)),
                kind: "[traces]".into(),
            },
            None => Piece {
                range: pc.0..pc.0.checked_add(1)?,
                name: "shared stub".into(),
                kind: "[stubs]".into(),
            },
        })
    }
}
