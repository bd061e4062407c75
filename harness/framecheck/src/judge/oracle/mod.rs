//! Says which inlined frames and values an image has at each stop.
//!
//! Machine frames come from execution, and the source map expands them. An
//! interpreter's frame is at the bytecode that it was last seen to dispatch. At
//! each `work`, the result must equal what the case's interpreter says; otherwise
//! the harness is at fault, and no unwinder is blamed.

mod activations;

use std::rc::Rc;

use foldhash::HashMap;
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
    /// The line of the `work` that starts here, unless it is in a signal handler.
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
    /// That is a return address.
    is_in_call: bool,
    note: &'a Note,
}

/// The program, or one of its libraries.
struct File<'a> {
    case: &'a Case,
    interpreter: Interpreter<'a>,
    /// The value that its previous instruction made, and its register.
    just_put: Option<(u32, usize)>,
    has_call_path: bool,
}

pub(crate) struct Oracle<'a> {
    witness: &'a Witness,
    files: Vec<File<'a>>,
    /// What each activation has put down, by its depth and the value's number.
    held: HashMap<(usize, u32), u64>,
    /// Where each interpreter frame is, by its depth.
    interpreted: HashMap<usize, Position>,
    /// The same for those that a deoptimisation is making.
    unpacking: Vec<(usize, Position)>,
    /// The code that has been put in place, the latest last.
    pub placed: Vec<Placement>,
    activations: Option<Activations>,
    /// Among several runtimes, the functions that a call path is about.
    on_path: Option<Rc<std::collections::HashSet<u64>>>,
}

impl<'a> Oracle<'a> {
    pub fn new(case: &'a Case, witness: &'a Witness) -> Self {
        let (held, interpreted, unpacking) = Default::default();
        let placed = witness.placements.iter().filter(|it| it.from.is_none()).cloned().collect();
        let file = |case, has_call_path| File {
            case,
            interpreter: Interpreter::new(case),
            just_put: None,
            has_call_path,
        };
        let mut files = Vec::from_iter(witness.parts.iter().map(|part| file(&part.case, part.has_call_path)));
        files.extend(witness.parts.is_empty().then(|| file(case, witness.has_call_path)));
        let on_path = witness.parts.iter().find(|part| part.has_call_path).map(|part| {
            let notes = witness.notes.iter().filter(|note| part.addresses.contains(&note.address));
            Rc::new(notes.flat_map(|note| witness.positions(note)).map(|position| position.id).collect())
        });
        let activations = witness.has_call_path.then(Activations::default);
        Self { witness, files, held, interpreted, unpacking, placed, activations, on_path }
    }

    /// The index of the file that has `frame`'s code.
    fn file_of(&self, frame: &Running<'_>) -> usize {
        self.witness.parts.partition_point(|part| part.addresses.end <= frame.note.address)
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
        let file = self.file_of(top);
        let file = &mut self.files[file];
        if let Some(activations) = self.activations.as_mut().filter(|_| file.has_call_path) {
            activations.observe(self.witness, top.note, top.pc != pc);
        }
        if let Some((value, register)) = std::mem::replace(&mut file.just_put, top.note.puts) {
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
        let path =
            self.activations.as_ref().map(|it| CallPath { visible: self.on_path.clone(), ..it.path() });
        // What lies beneath a handler differs between architectures.
        let work = work.filter(|_| frames[1..].iter().all(|frame| frame.is_in_call));
        Ok(Observed { index: self.witness.index_of(top.pc).unwrap_or_default(), work, logical, path })
    }

    /// Returns the line of the `work`.
    fn check_work(&mut self, frames: &[Running<'a>]) -> Result<u32, Error> {
        let file = self.file_of(&frames[0]);
        let own = frames.iter().filter(|frame| self.file_of(frame) == file);
        let executed: Vec<_> = match self.activations.as_ref().filter(|_| self.files[file].has_call_path) {
            Some(activations) => activations.positions().map(|it| it.frame).collect(),
            None => own.flat_map(|frame| self.positions(frame)).map(|it| it.frame).collect(),
        };
        let line = executed.first().map_or(0, |frame| frame.line);
        if self.files[file].interpreter.next_work().is_some_and(|meant| meant.iter().rev().eq(&executed)) {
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
        let callers = seen.stack.callers().zip(seen.stack.interruptions()).map(|(frame, is_interrupted)| {
            let back = u64::from(!is_interrupted);
            (self.home(frame.pc.wrapping_sub(back)).wrapping_add(back), !is_interrupted)
        });
        let pcs: Vec<_> = std::iter::once((self.home(pc), false)).chain(callers).collect();
        let frames = pcs.iter().enumerate().map(|(index, &(pc, is_in_call))| {
            match self.witness.instruction(pc, is_in_call) {
                Some(note) => Ok(Running { index, depth: pcs.len() - index, pc, is_in_call, note }),
                None => Err(Error::Harness(format!(
                    "execution reached {pc:#x}, where no instruction was emitted"
                ))),
            }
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
            self.witness.safepoint(frame.pc, frame.is_in_call).is_some_and(|it| it.is_interpreted);
        let interpreted = self.interpreted.get(&frame.depth).filter(|_| is_interpreted);
        self.witness.positions(frame.note).chain(interpreted.copied())
    }

    fn expect(&self, logical: &mut Logical, frame: &Running<'a>) -> Result<(), Error> {
        let Some(safepoint) = self.witness.safepoint(frame.pc, frame.is_in_call) else { return Ok(()) };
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
        let mut called = self.files.iter_mut().filter(|file| !file.case.is_handler());
        match called.find_map(|file| file.interpreter.next_work()?.last().copied()) {
            Some(next) => {
                Err(Error::Harness(format!("the code ended before the `work` on line {}", next.line)))
            }
            None => Ok(()),
        }
    }
}
