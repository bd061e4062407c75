//! Merges a thread's machine frames and its shadow stack into Python frames.
//!
//! The interpreter lists each function that it begins in the shadow stack, where each JIT
//! frame also has an entry that marks its place in the order. What a JIT frame runs comes
//! from the codemap, at the pc that the walk has found for it.
//!
//! A trace's root may have been begun elsewhere, and is then listed twice: by the
//! interpreter, or by a trace that inlined it up to its first loop. Only the newer is kept.

use core::ops::ControlFlow;

use framecheck_core::{Address, Error, Frame, Memory, Pc, PcKind, RegSet, straight_line};

use crate::inlining::Function;
use crate::threads::Entry;
use crate::{Bridges, PyPy, Thread};

/// A frame that is smaller than this lies on one stack.
const SMALLEST_STACK: u64 = 4096;

/// What is needed of each frame of a walk.
#[derive(Clone, Copy, Debug)]
pub struct MachineFrame {
    /// Where it is.
    pub pc: Pc,
    /// Its stack pointer.
    pub sp: Address,
}

impl From<&Frame> for MachineFrame {
    fn from(frame: &Frame) -> Self {
        Self { pc: frame.context.pc, sp: frame.sp }
    }
}

/// A stopped thread.
#[derive(Clone, Copy)]
pub struct Sample<'a> {
    /// Its process's memory.
    pub memory: &'a dyn Memory,
    /// Which it is.
    pub thread: Thread,
    /// Its machine frames, newest first.
    pub frames: &'a [MachineFrame],
}

/// One call of a Python function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PythonFrame {
    /// The id of its code object, which a [`Profile`](crate::Profile) can name.
    pub id: u64,
    /// How it is being run.
    pub running: Running,
}

/// How a Python function is being run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Running {
    /// By the interpreter. Nothing says in which of its machine frames.
    #[default]
    Interpreted,
    /// As compiled code.
    Jitted {
        /// The index of the machine frame.
        frame: usize,
        /// The start of the loop or bridge.
        block: Address,
    },
}

/// What has been put in a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// How many of its items.
    pub length: usize,
    /// Older frames are left out, for lack of room or because the machine frames end early.
    pub is_cut: bool,
    /// Some JIT frame was at a place for which the codemap names no inlined function. That is
    /// so in the root's own code, but also in the slow paths and stubs of whatever is inlined.
    /// Or it was calling C, which may interpret a function that nothing lists; or it was in a bridge
    /// whose records could not be corrected for certain.
    pub may_be_incomplete: bool,
}

/// A merge in progress.
struct Merge<'a> {
    pypy: &'a PyPy,
    memory: &'a dyn Memory,
    bridges: &'a mut Bridges,
    visit: &'a mut dyn FnMut(PythonFrame) -> ControlFlow<()>,
    /// The latest frame that was given, if it is a trace's root.
    root: Option<u64>,
    /// The latest machine frame is in a block, or there has been none.
    is_in_block: bool,
    may_be_incomplete: bool,
}

impl PyPy {
    /// Puts the newest Python frames of `sample` in `buffer`, newest first.
    ///
    /// # Errors
    /// Fails if the codemap or the shadow stack is unreadable or contradicts itself.
    pub fn python_stack(
        &self,
        sample: Sample<'_>,
        bridges: &mut Bridges,
        buffer: &mut [PythonFrame],
    ) -> Result<Written, Error> {
        let mut slots = buffer.iter_mut();
        self.python_frames(sample, bridges, &mut |frame| match slots.next() {
            Some(slot) => {
                *slot = frame;
                ControlFlow::Continue(())
            }
            None => ControlFlow::Break(()),
        })
    }

    /// As [`PyPy::python_stack`], for a visitor. The frame at which that breaks is not counted.
    ///
    /// # Errors
    /// As [`PyPy::python_stack`].
    pub fn python_frames(
        &self,
        sample: Sample<'_>,
        bridges: &mut Bridges,
        visit: &mut dyn FnMut(PythonFrame) -> ControlFlow<()>,
    ) -> Result<Written, Error> {
        let mut length = 0;
        let visit = &mut |frame| visit(frame).map_continue(|()| length += 1);
        let mut merge = Merge {
            pypy: self,
            memory: sample.memory,
            bridges,
            visit,
            root: None,
            is_in_block: true,
            may_be_incomplete: false,
        };
        let is_cut = merge.run(sample.thread, sample.frames)?.is_break();
        let may_be_incomplete = merge.may_be_incomplete;
        Ok(Written { length, is_cut, may_be_incomplete })
    }
}

impl Merge<'_> {
    fn run(&mut self, thread: Thread, frames: &[MachineFrame]) -> Result<ControlFlow<()>, Error> {
        let mut entries = thread.entries(self.memory, frames.first().map_or(Address(u64::MAX), |it| it.sp));
        let mut next_jitted = first_jitted(entries.clone())?;
        for (index, frame) in frames.iter().enumerate() {
            let end = frames.get(index + 1).map_or(frame.sp, |caller| caller.sp);
            // A frame that switches stacks spans whatever lies between them.
            let is_older =
                |entry| frames[index + 1..].iter().any(|older| (frame.sp..=entry).contains(&older.sp));
            let is_own = |entry| {
                (frame.sp..end).contains(&entry) && (end.0 - frame.sp.0 < SMALLEST_STACK || !is_older(entry))
            };
            // A frame that lacks its entry is in its prologue or epilogue, with no Python frame above it.
            let has_entry = next_jitted.is_some_and(is_own);
            if has_entry {
                if self.interpreted(&mut entries)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
                next_jitted = first_jitted(entries.clone())?;
            }
            // The extent of the last frame is unknown, and so is its place in the order.
            if index + 1 < frames.len() && self.jitted(index, frame.pc, has_entry)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        let flow = self.interpreted(&mut entries)?;
        Ok(if next_jitted.is_some() { ControlFlow::Break(()) } else { flow })
    }

    /// Takes `entries` up to that of the next JIT frame.
    fn interpreted(
        &mut self,
        entries: impl Iterator<Item = Result<Entry, Error>>,
    ) -> Result<ControlFlow<()>, Error> {
        for entry in entries {
            match entry? {
                Entry::Jitted(_) => break,
                Entry::Code(id @ 1..) if self.root.take() != Some(id) => {
                    if (self.visit)(PythonFrame { id, running: Running::Interpreted }).is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                Entry::Code(_) | Entry::Other => {}
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn jitted(&mut self, frame: usize, pc: Pc, has_entry: bool) -> Result<ControlFlow<()>, Error> {
        let Some((codemap, block)) = self.pypy.codemap.zip(self.pypy.block_at(self.memory, pc.inside())?)
        else {
            // The code that all failing guards share says nothing of its frame.
            self.may_be_incomplete |= has_entry;
            self.is_in_block = false;
            return Ok(ControlFlow::Continue(()));
        };
        // A call is made with the entry in place. So this shadow stack is another greenlet's, as it
        // is for a moment after a switch and ahead of a new greenlet.
        if !has_entry && pc.kind == PcKind::Returned {
            return Ok(ControlFlow::Break(()));
        }
        let (running, mut is_newest, mut has_inlined) =
            (Running::Jitted { frame, block: block.code.start }, true, false);
        let lineage = self.bridges.lineage(codemap, self.memory, &block)?;
        let flow = lineage.functions(self.memory, &block, pc.inside(), &mut |function| {
            has_inlined |= !function.is_root;
            let is_repeated = core::mem::take(&mut is_newest) && self.has_moved_on(function, pc);
            self.root = function.is_root.then_some(function.id);
            if is_repeated {
                ControlFlow::Continue(())
            } else {
                (self.visit)(PythonFrame { id: function.id, running })
            }
        })?;
        self.may_be_incomplete |= !has_inlined || lineage.is_in_doubt;
        // What it has called may be the interpreter, for a function that has no entry.
        self.may_be_incomplete |= !core::mem::replace(&mut self.is_in_block, true);
        Ok(flow)
    }

    /// Whether the inlined function `function` has itself gone on in the loop that it calls at `pc`.
    ///
    /// Once a callee has returned, its caller takes the callee's frame off the execution
    /// context, which is a store to the heap. A function that has moved to its own loop has
    /// nothing left to do, so its range ends with no such store.
    fn has_moved_on(&self, function: Function, pc: Pc) -> bool {
        let port = self.pypy.port;
        let outside_heap = [port.abi.sp, port.abi.fp, port.scratch].into_iter().fold(RegSet(0), RegSet::with);
        self.root == Some(function.id)
            && !function.is_root
            && pc.kind == PcKind::Returned
            && matches!(straight_line(port.abi, self.memory, pc, function.end), line if line.arrives && line.stores_through.0 & !outside_heap.0 == 0)
    }
}

fn first_jitted(mut entries: impl Iterator<Item = Result<Entry, Error>>) -> Result<Option<Address>, Error> {
    let found = entries.find_map(|entry| match entry {
        Ok(Entry::Jitted(address)) => Some(Ok(address)),
        other => other.err().map(Err),
    });
    found.transpose()
}
