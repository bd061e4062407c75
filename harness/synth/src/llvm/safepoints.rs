//! Decides what a stack map record holds.
//!
//! Deopt operands are (key, value) pairs in ArkCompiler's scheme
//! (`ecmascript/deoptimizer/deoptimizer.cpp`). They name each inlined function
//! and its position, for which we use the case's line, and each held value as a
//! virtual register.

use framecheck_recording::RecordKind;

use super::frame::{Frame, Home};
use crate::emit::{Label, Reg};
use crate::{Expected, LogicalFrame};

const INLINE_DEPTH: i64 = -1;
const BYTECODE_OFFSET: i64 = -2;
const FUNCTION: i64 = -5;

#[derive(Clone, Copy, Debug)]
pub(super) enum Location {
    Register(Reg),
    Direct(Reg, i32),
    Indirect(Reg, i32),
    Constant(i64),
}

/// A value that is live. The numbers are those of [`Expected::Held`].
#[derive(Clone, Copy)]
pub(super) enum Live {
    Constant(i64),
    Value(Home, u32),
    /// The address of this slot.
    Address(u32, u32),
    /// A base and a derived pointer, each with its slot.
    Pointer([(u32, u32); 2]),
}

pub(super) struct Record {
    pub id: u64,
    pub kind: RecordKind,
    /// What the record's offset points at.
    pub at: Label,
    /// The pcs for which it holds, and whether each is a return address.
    pub describes: Vec<(Label, bool)>,
    pub locations: Vec<Location>,
    pub live_outs: Vec<Reg>,
    pub expected: Vec<Expected>,
}

/// The state of a function at one place.
pub(super) struct Situation<'a> {
    pub frame: &'a Frame,
    /// The machine function first.
    pub logical: &'a [LogicalFrame],
    /// Each with the depth of the logical frame that holds it.
    pub live: &'a [(usize, Live)],
    /// Bytes of arguments on the stack.
    pub pushed: u32,
}

type Operand = (Location, Expected);

fn constant(value: i64) -> Operand {
    (Location::Constant(value), Expected::Constant(value.cast_unsigned()))
}

impl Situation<'_> {
    fn in_slot(&self, (slot, value): (u32, u32)) -> Operand {
        let (base, offset) = self.frame.slot(slot, self.pushed);
        (Location::Indirect(base, offset), Expected::Held(value))
    }

    fn operand(&self, live: Live) -> Operand {
        match live {
            Live::Constant(value) => constant(value),
            Live::Value(Home::Register(reg), value) => (Location::Register(reg), Expected::Held(value)),
            Live::Value(Home::Slot(slot), value) | Live::Pointer([_, (slot, value)]) => {
                self.in_slot((slot, value))
            }
            Live::Address(slot, value) => {
                let (base, offset) = self.frame.slot(slot, self.pushed);
                (Location::Direct(base, offset), Expected::Held(value))
            }
        }
    }

    fn deopt(&self) -> Vec<Operand> {
        let deepest = self.logical.len() as i64 - 1;
        let scale = (deepest as u64 + 1).next_power_of_two() as i64;
        let key = |index: i64, depth: usize| {
            constant(index * scale + if index < 0 { -(depth as i64) } else { depth as i64 })
        };
        let mut operands = vec![constant(INLINE_DEPTH), constant(deepest)];
        for (depth, frame) in self.logical.iter().enumerate() {
            operands.extend([key(BYTECODE_OFFSET, depth), constant(frame.line.into())]);
            operands.extend([key(FUNCTION, depth), constant(frame.name.id().cast_signed())]);
        }
        for ((depth, live), index) in self.live.iter().zip(0..) {
            operands.extend([key(index, *depth), self.operand(*live)]);
        }
        operands
    }

    /// GC pairs, then GC allocas.
    fn roots(&self) -> Vec<Operand> {
        let (mut pairs, mut allocas) = (Vec::new(), Vec::new());
        for (_, live) in self.live {
            match *live {
                Live::Pointer(pair) => pairs.extend(pair.map(|half| self.in_slot(half))),
                Live::Address(..) => allocas.push(self.operand(*live)),
                _ => {}
            }
        }
        [pairs, allocas].concat()
    }

    pub fn record(&self, id: u64, kind: RecordKind, at: Label, describes: Vec<(Label, bool)>) -> Record {
        let mut operands = self.deopt();
        let (mut locations, mut live_outs) = (Vec::new(), Vec::new());
        match kind {
            RecordKind::Statepoint => {
                // The C calling convention, no flags, and the deopt count.
                locations.extend([0, 0, operands.len() as i64].map(Location::Constant));
                operands.extend(self.roots());
            }
            RecordKind::Patchpoint => {
                live_outs.extend(self.frame.convention.preserved.iter().chain([&self.frame.convention.sp]));
                live_outs.sort_unstable();
            }
            RecordKind::Stackmap => {}
        }
        locations.extend(operands.iter().map(|(location, _)| *location));
        let expected = operands.into_iter().map(|(_, expected)| expected).collect();
        Record { id, kind, at, describes, locations, live_outs, expected }
    }
}
