//! Faults beyond the walk: in inlined frames, in recorded values, and in how a stack is stored.

use framecheck_core::{Abi, Address, Error, Frame, Memory, Pc, PcKind, Precision, Runtime, Scope};
use framecheck_llvm::{Location, Place};

use crate::unwinder::{Answer, Called};

/// The frames that fit a buffer.
const DEPTH: usize = 128;

type Visit<'a> = &'a mut dyn FnMut(Scope);

pub fn no_inlined_frames(
    runtime: &dyn Runtime,
    memory: &dyn Memory,
    frame: &Frame,
    visit: Visit<'_>,
) -> Result<Precision, Error> {
    let mut oldest = None;
    let precision = runtime.scopes(memory, frame, &mut |scope| oldest = Some(scope))?;
    oldest.into_iter().for_each(visit);
    Ok(precision)
}

/// The scopes at `pc`, or the frame's own if the metadata has none there.
fn scopes_at(
    pc: Pc,
    runtime: &dyn Runtime,
    memory: &dyn Memory,
    frame: &Frame,
    visit: Visit<'_>,
) -> Result<Precision, Error> {
    let mut moved = frame.clone();
    moved.context.pc = pc;
    match runtime.scopes(memory, &moved, visit) {
        Ok(Precision::Absent) | Err(_) => runtime.scopes(memory, frame, visit),
        found => found,
    }
}

pub fn scope_after_the_call(
    runtime: &dyn Runtime,
    memory: &dyn Memory,
    frame: &Frame,
    visit: Visit<'_>,
) -> Result<Precision, Error> {
    scopes_at(Pc { kind: PcKind::Interrupted, ..frame.context.pc }, runtime, memory, frame, visit)
}

/// Takes the first record beyond an interrupted pc, even where the instruction has its own.
pub fn scope_of_next_record(
    runtime: &dyn Runtime,
    memory: &dyn Memory,
    frame: &Frame,
    visit: Visit<'_>,
) -> Result<Precision, Error> {
    let pc = frame.context.pc;
    let address = Address(pc.address.0.saturating_add((pc.kind == PcKind::Interrupted).into()));
    scopes_at(Pc { address, ..pc }, runtime, memory, frame, visit)
}

pub fn constant_as_offset(abi: &Abi, location: Location) -> Location {
    let Place::Constant(value) = location.place else { return location };
    Location { place: Place::Indirect(abi.sp.0.into(), value), ..location }
}

/// A slot that does not count from the stack pointer is taken to count from the frame pointer.
pub fn ignores_base_pointer(abi: &Abi, location: Location) -> Location {
    let base = |base: u16| {
        let is_usual = abi.frame_pointers.with(abi.sp).iter().any(|reg| base == u16::from(reg.0));
        if is_usual { base } else { abi.fp.0.into() }
    };
    let place = match location.place {
        Place::Direct(reg, offset) => Place::Direct(base(reg), offset),
        Place::Indirect(reg, offset) => Place::Indirect(base(reg), offset),
        other => other,
    };
    Location { place, ..location }
}

/// A function that the interpreter has begun is on the shadow stack, and at its trace's root.
pub fn lists_roots_twice(answer: &mut Answer) {
    let Some(path) = answer.logical.as_mut().and_then(|logical| logical.path.as_mut()) else { return };
    let mut listed = Vec::new();
    for (index, called) in path.iter().enumerate() {
        listed.push(*called);
        let older = path.get(index + 1).and_then(|older| older.frame);
        // Only the interpreter puts frames between a trace and the next.
        if called.frame.is_some_and(|frame| older.is_none_or(|older| older > frame + 1)) {
            listed.push(Called { frame: None, ..*called });
        }
    }
    *path = listed;
}

pub fn merges_recursion(answer: &mut Answer) {
    answer.frames.dedup_by_key(|frame| frame.pc);
}

pub fn silent_depth_limit(answer: &mut Answer) {
    answer.frames.truncate(DEPTH);
}

pub fn keeps_oldest_frames(answer: &mut Answer) {
    answer.frames.drain(..answer.frames.len().saturating_sub(DEPTH));
}
