//! Virtual threads. A yield moves frames from the stack to the heap, and a thaw brings
//! some of them back, perhaps to other addresses.
//!
//! Only frames on the stack count. No call builds the thawed ones, so they are treated
//! like frames that are older than the trace.

use framecheck_recording::Stop;

use super::Jvm;
use super::code_map::Kind as Code;
use crate::decode::Kind;
use crate::truth::{Event, Step, Truth};

/// Compiled code undoes an alignment by less than this, and a yield drops more.
const SMALLEST_YIELD: u64 = 64;

impl Jvm {
    /// Both end by loading the stack pointer, once the VM has copied the frames.
    pub(super) fn follow_continuation(&mut self, truth: &mut Truth, stop: &Stop<'_>, before: &Step) {
        let sp = stop.frame().sp;
        let floor = truth.stack.callers().next().map_or(before.frame.sp + SMALLEST_YIELD, |caller| caller.sp);
        let (event, entry) = match self.piece.kind {
            _ if before.decoded.kind != Kind::LoadsSp => return,
            Code::Thaw if self.has_thawed => (Event::Thaw, None),
            Code::Compiled { .. } if sp > floor => {
                (Event::Yield, truth.stack.unwindings().find(|(frame, _)| frame.sp == sp))
            }
            _ => return,
        };
        let stops = truth.straight;
        match entry {
            Some((_, carrier)) => truth.change(carrier),
            None => truth.restart(truth.origin()),
        }
        truth.end_window(stops);
        truth.event = Some(event);
    }
}
