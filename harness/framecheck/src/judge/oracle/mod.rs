//! Says which inlined frames and values an image has at each stop.
//!
//! Machine frames come from execution, and the source map expands them. An
//! interpreter's frame is at the bytecode that it was last seen to dispatch. At
//! each `work`, the result must equal what the case's interpreter says; otherwise
//! the harness is at fault, and no unwinder is blamed.

mod activations;

use std::collections::HashMap;

use framecheck_recording::CallPath;
use framecheck_synth::{Case, Expected, Interpreter, Note, Placement, Position, Role, Witness};
use framecheck_trace::{Base, Seen};

use self::activations::Activations;
use crate::Error;
use crate::names::home_among;
use crate::unwinder::{Logical, Scope};

/// What the witnesses make of a stop.
pub(crate) struct Observed {
    /// The index of its instruction in the witness.
    pub index: usize,
    /// The line of the `work` that starts here.
    pub work: Option<u32>,
    /// What an unwinder should report.
    pub logical: Logical,
    /// The same, if the image has a call path.
    pub path: Option<CallPath>,
}

/// A machine frame.
struct Running<'a> {
    /// From 0 for the newest.
    index: usize,
    /// From 1 for the oldest.
    depth: usize,
    /// As the witness knows it.
    pc: u64,
    note: &'a Note,
}

pub(crate) struct Oracle<'a> {
    witness: &'a Witness,
    interpreter: Interpreter<'a>,
    /// What each activation has put down, by its depth and the value's number.
    held: HashMap<(usize, u32), u64>,
    /// The value that the previous instruction made, and its register.
    just_put: Option<(u32, usize)>,
    /// Where each interpreter frame is, by its depth.
    interpreted: HashMap<usize, Position>,
    /// The same for those that a deoptimisation is making.
    unpacking: Vec<(usize, Position)>,
    /// The code that has been put in place, the latest last.
    pub placed: Vec<Placement>,
    activations: Option<Activations>,
}

impl<'a> Oracle<'a> {
    pub fn new(case: &'a Case, witness: &'a Witness) -> Self {
        let (held, just_put, interpreted, unpacking) = Default::default();
        let placed = witness.placements.iter().filter(|it| it.from.is_none()).cloned().collect();
        let (interpreter, activations) =
            (Interpreter::new(case), witness.has_call_path.then(Activations::default));
        Self { witness, interpreter, held, just_put, interpreted, unpacking, placed, activations }
    }

    /// The address by which the witness knows the code that is now at `address`.
    fn home(&self, address: u64) -> u64 {
        home_among(&self.placed, address)
    }

    pub fn observe(&mut self, seen: &Seen<'_>) -> Result<Observed, Error> {
        let pc = seen.stop.registers.pc;
        for placement in self.witness.placements.iter().filter(|it| it.from == Some(pc)) {
            self.placed.retain(|earlier| earlier.from != placement.from);
            self.placed.push(placement.clone());
        }
        let frames = self.frames(seen)?;
        let top = &frames[0];
        if let Some(activations) = &mut self.activations {
            activations.observe(self.witness, top.note, top.pc != pc);
        }
        if let Some((value, register)) = std::mem::replace(&mut self.just_put, top.note.puts) {
            self.held.insert((top.depth, value), seen.stop.registers.general[register]);
        }
        let starts_work = match top.note.role {
            Role::Dispatched(register) => {
                self.dispatch(top, seen.stop.registers.general[usize::from(register)])?
            }
            Role::Deoptimises => {
                frames.get(1).into_iter().for_each(|compiled| self.deoptimise(compiled));
                false
            }
            Role::Unpacked => {
                self.interpreted.extend(self.unpacking.drain(..));
                false
            }
            role => role == Role::WorkStart,
        };
        let work = starts_work.then(|| self.check_work(&frames)).transpose()?;
        let mut logical = Logical::default();
        frames.iter().try_for_each(|frame| self.expect(&mut logical, frame))?;
        let path = self.activations.as_ref().map(Activations::path);
        Ok(Observed { index: self.witness.index_of(top.pc).unwrap_or_default(), work, logical, path })
    }

    /// Returns the line of the `work`.
    fn check_work(&mut self, frames: &[Running<'a>]) -> Result<u32, Error> {
        let executed: Vec<_> = match &self.activations {
            Some(activations) => activations.positions().map(|it| it.frame).collect(),
            None => frames.iter().flat_map(|frame| self.positions(frame)).map(|it| it.frame).collect(),
        };
        let line = executed.first().map_or(0, |frame| frame.line);
        if self.interpreter.next_work().is_some_and(|meant| meant.iter().rev().eq(&executed)) {
            return Ok(line);
        }
        Err(Error::Harness(format!(
            "the code and the case's interpreter disagree at the `work` on line {line}"
        )))
    }

    /// The true frames, newest first.
    fn frames(&self, seen: &Seen<'_>) -> Result<Vec<Running<'a>>, Error> {
        let pc = seen.stop.registers.pc;
        if seen.stack.base != Base::Outermost {
            return Err(Error::Harness(format!("the truth has lost the stack at {pc:#x}")));
        }
        let callers = seen.stack.callers().map(|frame| self.home(frame.pc.wrapping_sub(1)).wrapping_add(1));
        let pcs: Vec<u64> = std::iter::once(self.home(pc)).chain(callers).collect();
        let frames =
            pcs.iter().enumerate().map(|(index, &pc)| match self.witness.instruction(pc, index > 0) {
                Some(note) => Ok(Running { index, depth: pcs.len() - index, pc, note }),
                None => Err(Error::Harness(format!(
                    "execution reached {pc:#x}, where no instruction was emitted"
                ))),
            });
        frames.collect()
    }

    /// Notes the bytecode of the newest frame, and says whether it starts a `work`.
    fn dispatch(&mut self, top: &Running<'_>, address: u64) -> Result<bool, Error> {
        let bytecode = self.witness.bytecode(address).ok_or_else(|| {
            Error::Harness(format!("the interpreter reached {address:#x}, where no bytecode was emitted"))
        })?;
        self.interpreted.insert(top.depth, bytecode.position);
        Ok(bytecode.starts_work)
    }

    /// The new frames say nothing until the runtime has filled them in.
    fn deoptimise(&mut self, compiled: &Running<'_>) {
        self.interpreted.retain(|depth, _| *depth < compiled.depth);
        let positions: Vec<_> = self.witness.positions(compiled.note).collect();
        self.unpacking = (compiled.depth..).zip(positions.into_iter().rev()).collect();
    }

    /// The logical frames in `frame`, the most deeply inlined first.
    fn positions(&self, frame: &Running<'a>) -> impl Iterator<Item = Position> {
        let is_interpreted =
            self.witness.safepoint(frame.pc, frame.index > 0).is_some_and(|it| it.is_interpreted);
        let interpreted = self.interpreted.get(&frame.depth).filter(|_| is_interpreted);
        self.witness.positions(frame.note).chain(interpreted.copied())
    }

    fn expect(&self, logical: &mut Logical, frame: &Running<'a>) -> Result<(), Error> {
        let Some(safepoint) = self.witness.safepoint(frame.pc, frame.index > 0) else { return Ok(()) };
        let scope =
            |it: Position| (frame.index, Scope { function: it.id, position: Some(it.frame.line.into()) });
        logical.scopes.extend(self.positions(frame).map(scope));
        for expected in &safepoint.values {
            let value = match *expected {
                Expected::Constant(value) => Some(value),
                Expected::Held(value) => self.held.get(&(frame.depth, value)).copied(),
            };
            let value = value.ok_or_else(|| {
                Error::Harness(format!("line {} records a value that was never made", frame.note.line))
            })?;
            logical.values.push((frame.index, Some(value)));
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
