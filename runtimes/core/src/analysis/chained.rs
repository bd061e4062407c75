//! Finds frames in pieces of code that jump to each other and share one frame.
//!
//! No entry is known, so the rule comes from the nearest way out. All ways out of a
//! frame agree, so the search goes depth first and stops soon after it has found one.

use super::Analysis;
use super::blocks::{Exhausted, Role};
use super::explore::Quest;
use super::state::State;
use super::value::{Loads, Symbol, Value};
use crate::lift::{Flow, Instruction, Op, Place, TEMPORARY};
use crate::{Convention, Layout, Memory, Pc, PcKind, Reg, Source};

/// A subroutine may also leave by dropping its return address and finishing its caller's
/// frame. Its own return is then within this many instructions of the other.
const AFTER_FIRST_RETURN: u32 = 200;
/// A subroutine that ends in any but the usual way does so within this many instructions.
const LONGEST_PROBE: usize = 256;

/// What a call comes to.
enum Outcome {
    /// It comes back, having removed this many bytes of arguments.
    Returns(u16),
    /// It runs straight to its caller's return. With a link register, a call is as good as
    /// a jump for getting to such code.
    FinishesCaller,
}

impl Analysis<'_> {
    /// The layout at `pc`. `sampled` is what the chain's scratch register holds there.
    pub fn follow_chain(&mut self, pc: Pc, scratch: Reg, sampled: Option<u64>) -> Option<Layout> {
        let mut state = State::initial(self.home.abi);
        if pc.kind == PcKind::Returned {
            self.come_back(&mut state, self.released);
        }
        let layout = self.nearest_return(pc, &state);
        if !self.depends_on_sample {
            return layout;
        }
        state.execute(Op::Constant { to: scratch, value: sampled?.cast_signed() }, &mut self.workspace.loads);
        self.nearest_return(pc, &state)
    }

    fn nearest_return(&mut self, pc: Pc, state: &State) -> Option<Layout> {
        self.reset();
        self.workspace.blocks.depth_first = true;
        // Each state holds for some path, however early the search ends.
        let _ = self.run(Quest::WayOut, [pc].into_iter(), state);
        let (target, memory, (blocks, loads)) = (self.target, &self.memory, self.workspace.parts());
        let layouts = blocks
            .ends()
            .filter_map(|end| Some((super::layout_through(target, memory, None, end, loads)?, end.place)));
        let (mut layout, end) = layouts.min_by_key(|(layout, _)| match layout.caller_sp {
            Source::Value(_, offset) => offset,
            _ => i32::MAX,
        })?;
        layout.released = self.fetch(&self.code_at(end.address)?, end)?.released;
        Some(layout)
    }

    /// Takes the flow of an instruction, whose operations have run, for [`Quest::WayOut`].
    pub(super) fn chain(
        &mut self,
        (at, next): (Place, Place),
        (instruction, flow): (&Instruction, Flow),
        state: &mut State,
    ) -> Result<Option<Place>, Exhausted> {
        let target = match flow {
            Flow::Next => return Ok(Some(next)),
            // A branch most often leads out, so it is taken first.
            Flow::Branch { target, .. } => {
                self.workspace.blocks.arrive(next, Role::Join, state)?;
                Some(target)
            }
            Flow::Jump(target) => Some(target),
            Flow::JumpIndirect(Some(reg)) => self.held_in(reg, state),
            Flow::JumpThrough(slot) => {
                let abi = self.home.abi;
                self.footprint.insert(slot.0..slot.0.saturating_add(abi.word.into()));
                self.memory.word(abi.arch, slot).ok().map(|address| self.place(address))
            }
            Flow::Call => {
                let callee = instruction.callee.or_else(|| self.held_in(instruction.callee_in?, state));
                if let Outcome::Returns(released) =
                    callee.map_or(Outcome::Returns(0), |callee| self.probe(callee))
                {
                    self.come_back(state, released);
                    return Ok(Some(next));
                }
                let link = self.home.abi.link.into_iter();
                link.for_each(|link| state.execute(Op::Clobber(link), &mut self.workspace.loads));
                callee
            }
            Flow::Return(from) => {
                state.execute(Op::Set { to: TEMPORARY, from, offset: 0 }, &mut self.workspace.loads);
                self.budget = self.budget.min(AFTER_FIRST_RETURN);
                self.workspace.blocks.arrive(at, Role::Return, state)?;
                None
            }
            Flow::JumpIndirect(None) | Flow::Table(_) | Flow::Stop => None,
        };
        let Some(target) = target else { return Ok(None) };
        let is_entry = !self.home.extent.contains(&target.address)
            && self.code_at(target.address).is_some_and(|code| code.is_entry(target.address));
        self.workspace.blocks.arrive(target, if is_entry { Role::TailCall } else { Role::Join }, state)?;
        Ok(None)
    }

    fn come_back(&mut self, state: &mut State, released: u16) {
        let sp = self.home.abi.sp;
        state.call();
        state.execute(Op::Set { to: sp, from: sp, offset: released.into() }, &mut self.workspace.loads);
    }

    /// Notes if the address of a far jump in `reg` was begun before the first instruction.
    pub(super) fn note_use(&mut self, reg: Reg, state: &State) {
        let is_scratch = matches!(self.convention, Some(Convention::Chained { scratch }) if scratch == reg);
        self.depends_on_sample |=
            is_scratch && state.get(reg).is_some_and(|it| it.symbol == Symbol::Register(reg));
    }

    fn held_in(&mut self, reg: Reg, state: &State) -> Option<Place> {
        self.note_use(reg, state);
        Some(self.place(state.get(reg)?.as_number()?.cast_unsigned()))
    }

    fn place(&self, address: u64) -> Place {
        let Pc { address, mode, .. } = self.home.abi.return_address(address);
        Place { address, mode }
    }

    /// How `callee` comes back, by one path through it.
    fn probe(&mut self, callee: Place) -> Outcome {
        let abi = self.home.abi;
        let Some(code) = self.code_at(callee.address).filter(|code| code.abi == abi) else {
            return Outcome::Returns(0);
        };
        let (mut state, mut loads, mut at) = (State::initial(abi), Loads::default(), callee);
        for _ in 0..LONGEST_PROBE {
            let Some(instruction) = self.fetch(&code, at) else { break };
            instruction.ops.iter().for_each(|op| state.execute(*op, &mut loads));
            let is_straight = instruction.condition.is_none()
                && !matches!(instruction.flow, Flow::Call | Flow::Branch { .. });
            at = match instruction.flow {
                // Only a return by the stack can remove arguments.
                _ if !is_straight && abi.link.is_some() => break,
                Flow::Next | Flow::Call | Flow::Branch { .. } => instruction.next,
                Flow::Jump(target) => target,
                Flow::Return(from)
                    if abi.link.is_some_and(|link| state.get(from) != Some(Value::initial(link))) =>
                {
                    return Outcome::FinishesCaller;
                }
                Flow::Return(_) => return Outcome::Returns(instruction.released),
                _ => break,
            };
        }
        Outcome::Returns(0)
    }
}
