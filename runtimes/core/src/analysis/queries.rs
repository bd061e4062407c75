//! Questions about code that an adapter may ask, apart from a frame's rule.

use super::state::State;
use super::value::{Loads, Symbol, Value};
use super::{Analysis, Workspace, layouts};
use crate::lift::{Flow, Op, Place, lift};
use crate::runtime::Target;
use crate::{Abi, Address, Base, Code, Error, Memory, Pc, RegSet, Source, Watched};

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
///
/// # Errors
/// Fails if they are unreadable.
pub fn stack_switch(abi: &'static Abi, memory: &dyn Memory, pc: Pc) -> Result<Option<Source>, Error> {
    let memory = Watched::new(memory);
    memory.vouch_for(new_stack(abi, &memory, pc))
}

fn new_stack(abi: &'static Abi, memory: &dyn Memory, pc: Pc) -> Option<Source> {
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

/// What some code does if it takes no branch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Line {
    /// The registers through which it stores.
    pub stores_through: RegSet,
    /// It calls.
    pub calls: bool,
    /// It ends in a return.
    pub returns: bool,
    /// It gets to the end that was asked about.
    pub arrives: bool,
}

/// Follows the code from `start` towards `end`, for at most 256 instructions.
pub fn straight_line(abi: &Abi, memory: &dyn Memory, start: Pc, end: Address) -> Line {
    const LONGEST: usize = 256;
    let (mut at, mut line) = (Place { address: start.address, mode: start.mode }, Line::default());
    for _ in 0..LONGEST {
        if at.address >= end {
            return Line { arrives: true, ..line };
        }
        let Ok(instruction) = lift(abi.arch, memory, at, &(start.address..end)) else { break };
        for op in &instruction.ops {
            if let Op::Store { base, .. } | Op::Overwrite { base, .. } = *op {
                line.stores_through = line.stores_through.with(base);
            }
        }
        line.calls |= instruction.flow == Flow::Call;
        at = match instruction.flow {
            Flow::Next | Flow::Call | Flow::Branch { .. } => instruction.next,
            Flow::Jump(target) if (at.address..=end).contains(&target.address) => target,
            flow => return Line { returns: matches!(flow, Flow::Return(_)), ..line },
        };
    }
    line
}
