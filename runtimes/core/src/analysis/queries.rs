//! Questions about code that an adapter may ask, apart from a frame's rule.

use super::state::State;
use super::value::{Loads, Symbol, Value};
use super::{Analysis, Workspace, layouts};
use crate::lift::{Flow, Op, Place, lift};
use crate::runtime::Target;
use crate::{Abi, Address, Base, Code, Memory, Pc, RegSet, Source};

/// The caller's stack pointer minus the frame pointer at `pc`, or `None` if
/// `code` keeps no frame pointer there.
///
/// A register is a frame pointer if it points at a saved copy of itself or of
/// the return address. It then need not be two words below the caller's stack
/// pointer: other registers may be saved above it.
pub fn frame_pointer_delta(
    memory: &dyn Memory,
    code: &Code,
    pc: Pc,
    workspace: &mut Workspace,
) -> Option<i32> {
    let mut analysis = Analysis::of_code(Target { runtimes: &[], memory }, code, workspace);
    let state = analysis.state_at(pc, &code.entries)?;
    layouts::caller_sp(state).minus(state.get(layouts::frame_pointer(state)?)?)
}

/// Where the code at `pc` takes a new stack pointer from, if that is what its first
/// instructions do.
pub fn stack_switch(abi: &'static Abi, memory: &dyn Memory, pc: Pc) -> Option<Source> {
    // With a link register it takes a load and a move.
    const LONGEST: usize = 2;
    let (mut state, mut loads) = (State::initial(abi), Loads::default());
    let mut at = Place { address: pc.address, mode: pc.mode };
    for _ in 0..LONGEST {
        let instruction = lift(abi.arch, memory, at, &(at.address..Address(u64::MAX))).ok()?;
        instruction.ops.iter().for_each(|op| state.execute(*op, &mut loads));
        if let Some(Value { symbol: Symbol::Register(base), offset }) = loads.address(state.sp()?.symbol) {
            return Some(Source::Memory(Base::Register(base), offset));
        }
        at = Some(instruction.next).filter(|_| instruction.flow == Flow::Next)?;
    }
    None
}

/// The registers through which the code from `start` stores, on its way to `end`. It
/// takes no branch, and looks at no more than 256 instructions.
///
/// Returns `None` if the code does not get to `end` that way.
pub fn stores_through(abi: &Abi, memory: &dyn Memory, start: Pc, end: Address) -> Option<RegSet> {
    const LONGEST: usize = 256;
    let (mut at, mut bases) = (Place { address: start.address, mode: start.mode }, RegSet::default());
    for _ in 0..LONGEST {
        if at.address >= end {
            return Some(bases);
        }
        let instruction = lift(abi.arch, memory, at, &(start.address..end)).ok()?;
        for op in &instruction.ops {
            if let Op::Store { base, .. } | Op::Overwrite { base, .. } = *op {
                bases = bases.with(base);
            }
        }
        at = match instruction.flow {
            Flow::Next | Flow::Call | Flow::Branch { .. } => instruction.next,
            Flow::Jump(target) if target.address <= end => target,
            _ => return None,
        };
    }
    None
}
