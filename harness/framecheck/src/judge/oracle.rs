//! Says which inlined frames and values an image has at each stop.
//!
//! Machine frames come from execution, and the source map expands them. At each
//! `work`, the result must equal what the case's interpreter says; otherwise the
//! harness is at fault, and no unwinder is blamed.

use std::collections::HashMap;

use framecheck_synth::{Case, Expected, Interpreter, LogicalFrame, Note, Role, Witness};
use framecheck_trace::{Base, Seen};

use crate::Error;
use crate::unwinder::{Logical, Scope};

pub(crate) struct Oracle<'a> {
    witness: &'a Witness,
    interpreter: Interpreter<'a>,
    /// What each activation has put down, by its depth and the value's number.
    held: HashMap<(usize, u32), u64>,
    /// The value that the previous instruction made, and its register.
    just_put: Option<(u32, usize)>,
}

impl<'a> Oracle<'a> {
    pub fn new(case: &'a Case, witness: &'a Witness) -> Self {
        Self { witness, interpreter: Interpreter::new(case), held: HashMap::new(), just_put: None }
    }

    /// The index of the stop's instruction in the witness, and what an unwinder
    /// should report.
    pub fn observe(&mut self, seen: &Seen<'_>) -> Result<(usize, Logical), Error> {
        if seen.stack.base != Base::Outermost {
            return Err(Error::Harness(format!(
                "the truth has lost the stack at {:#x}",
                seen.stop.registers.pc
            )));
        }
        let pcs: Vec<u64> = std::iter::once(seen.stop.registers.pc)
            .chain(seen.stack.callers().map(|frame| frame.pc))
            .collect();
        let indices = pcs.iter().enumerate().map(|(frame, pc)| {
            let index = self
                .witness
                .index_of(pc - u64::from(frame > 0))
                .filter(|index| !self.witness.notes[*index].role.is_dead());
            index.ok_or_else(|| {
                Error::Harness(format!("execution reached {pc:#x}, where no instruction was emitted"))
            })
        });
        let indices = indices.collect::<Result<Vec<_>, _>>()?;
        let notes = || indices.iter().map(|index| &self.witness.notes[*index]);
        let top = &self.witness.notes[indices[0]];
        if let Some((value, register)) = std::mem::replace(&mut self.just_put, top.puts) {
            self.held.insert((pcs.len(), value), seen.stop.registers.general[register]);
        }
        if top.role == Role::WorkStart {
            let executed = notes().flat_map(|note| self.witness.logical_frames(note));
            if !self.interpreter.next_work().is_some_and(|meant| meant.iter().rev().copied().eq(executed)) {
                return Err(Error::Harness(format!(
                    "the code and the case's interpreter disagree at the `work` on line {}",
                    top.line
                )));
            }
        }
        let mut logical = Logical::default();
        for (frame, (pc, note)) in pcs.iter().zip(notes()).enumerate() {
            self.expect(&mut logical, frame, pcs.len() - frame, *pc, note)?;
        }
        Ok((indices[0], logical))
    }

    fn expect(
        &self,
        logical: &mut Logical,
        frame: usize,
        depth: usize,
        pc: u64,
        note: &Note,
    ) -> Result<(), Error> {
        let Some(safepoint) = self.witness.safepoint(pc, frame > 0) else { return Ok(()) };
        let scope =
            |LogicalFrame { name, line }| (frame, Scope { function: name.id(), position: Some(line.into()) });
        logical.scopes.extend(self.witness.logical_frames(note).map(scope));
        for expected in &safepoint.values {
            let value = match *expected {
                Expected::Constant(value) => Some(value),
                Expected::Held(value) => self.held.get(&(depth, value)).copied(),
            };
            let value = value.ok_or_else(|| {
                Error::Harness(format!("line {} records a value that was never made", note.line))
            })?;
            logical.values.push((frame, Some(value)));
        }
        Ok(())
    }

    /// Checks that the run left out no `work`.
    pub fn finish(mut self) -> Result<(), Error> {
        match self.interpreter.next_work().and_then(<[_]>::last) {
            Some(next) => {
                Err(Error::Harness(format!("the code ended before the `work` on line {}", next.line)))
            }
            None => Ok(()),
        }
    }
}
