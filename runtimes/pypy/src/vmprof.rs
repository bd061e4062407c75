//! Python frames in the form of a vmprof sample (`rlib/rvmprof/src/shared/vmp_stack.c`, 7.3).

use core::ops::ControlFlow;

use framecheck_core::Error;

use crate::threads::{CODE_TAG, JITTED_TAG};
use crate::{Bridges, PyPy, Running, Sample, Written};

const ASSEMBLER_TAG: u64 = 6;

impl PyPy {
    /// As [`PyPy::python_stack`], in pairs of a tag and a value. An interpreted function is
    /// (1, id). A JIT frame is (6, the start of its block), then (3, id) for each function.
    ///
    /// The length counts words. No pair is split, and no block is left without a function.
    ///
    /// # Errors
    /// As [`PyPy::python_stack`].
    pub fn vmprof_stack(
        &self,
        sample: Sample<'_>,
        bridges: &mut Bridges,
        buffer: &mut [u64],
    ) -> Result<Written, Error> {
        let (mut length, mut latest) = (0, Running::Interpreted);
        let written = self.python_frames(sample, bridges, &mut |frame| {
            let words: &[u64] = match frame.running {
                Running::Interpreted => &[CODE_TAG, frame.id],
                running if running == latest => &[JITTED_TAG, frame.id],
                Running::Jitted { block, .. } => &[ASSEMBLER_TAG, block.0, JITTED_TAG, frame.id],
            };
            let Some(room) = buffer.get_mut(length..length + words.len()) else {
                return ControlFlow::Break(());
            };
            room.copy_from_slice(words);
            (length, latest) = (length + words.len(), frame.running);
            ControlFlow::Continue(())
        })?;
        Ok(Written { length, ..written })
    }
}
