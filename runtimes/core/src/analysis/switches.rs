//! Coroutines that share one stack, and copy their frames off it and back.
//!
//! A *switch* is a short function that calls something to save the stack, moves the stack
//! pointer, calls something to restore the stack there, and returns through what has been
//! restored. It is written in assembly, so its table is not believed.
//!
//! Nearly all code is neither a switch nor the base of a coroutine. Finding that out adds
//! nothing to the footprint, so it costs a cached rule nothing.

use core::ops::RangeInclusive;

use arrayvec::ArrayVec;

use super::Analysis;
use super::explore::Quest;
use super::state::State;
use crate::lift::{Flow, Instruction, Op, Place, lift};
use crate::{Abi, Address, Arch, Code, Error, Found, Memory, Pc, RegSet, Rule};

/// No larger function is searched, in bytes. PyPy's have under 128.
const LARGEST: u64 = 512;

struct Switch {
    /// The first instruction that has the new stack pointer.
    moved: Address,
    /// The return address of the call that restores.
    resumes: Address,
}

/// What one pass over a function shows.
#[derive(Default)]
struct Outline {
    switch: Option<Switch>,
    /// The target of each call if it is direct, and its return address.
    calls: ArrayVec<(Option<Place>, Place), 16>,
}

impl Analysis<'_> {
    /// The rule at `pc`, if that is in a switch or at the base of a coroutine.
    pub fn in_coroutine(&mut self, pc: Pc) -> Option<Result<(Rule, Found), Error>> {
        let Outline { switch, calls } = outline(&self.memory, self.home);
        let Some(Switch { moved, resumes }) = switch else {
            let is_base = self.base(&calls)?.contains(&pc.address);
            return is_base.then_some(Ok((Rule::Outermost, Found::FromEntry)));
        };
        let (layout, found) = if pc.inside() < moved {
            (self.follow_entries(pc)?, Found::FromEntry)
        } else if pc.inside() >= resumes {
            (self.run_through_calls(pc)?, Found::RunAhead)
        } else if pc.address == resumes && self.callee.is_some_and(|callee| self.has_copied(callee)) {
            self.depends_on_sample = true;
            (self.run_through_calls(pc)?, Found::Guessed)
        } else {
            return Some(Err(Error::Switching(pc.address)));
        };
        Some(Ok((Rule::Layout(layout), found)))
    }

    /// Where a function with these `calls` is the oldest frame of a coroutine.
    ///
    /// Such a function calls a switch that comes back twice. Its creator returns. The coroutine
    /// calls its body and then switches away for good, so what lies beneath is not its own:
    /// the creator has long since left those frames, and may have built others over them.
    fn base(&mut self, calls: &[(Option<Place>, Place)]) -> Option<RangeInclusive<Address>> {
        calls.iter().enumerate().skip(2).find_map(|(index, &(callee, last))| {
            let (_, first) = *calls[..index - 1].iter().find(|(other, _)| *other == callee)?;
            let (_, body) = calls[index - 1];
            outline(&self.memory, &self.function_at(callee?.address)?).switch?;
            let repeats = self.state_at(returned(body), &[Some(returned(last))]).is_some();
            (!repeats && self.can_return(first)? && !self.can_return(body)?)
                .then_some(body.address..=last.address)
        })
    }

    /// The function that a call to `entry` runs. A compiler may leave a jump where it has specialised one.
    fn function_at(&self, entry: Address) -> Option<Code> {
        let entered = |entry| self.code_at(entry).filter(|code| code.is_entry(entry));
        let code = entered(entry)?;
        let first = sweep(&self.memory, &code).next()?;
        if let Flow::Jump(target) = first.flow { entered(target.address) } else { Some(code) }
    }

    fn can_return(&mut self, from: Place) -> Option<bool> {
        self.explore(Quest::Returns, [returned(from)].into_iter(), &State::initial(self.home.abi)).ok()?;
        Some(self.workspace.blocks.ends().next().is_some())
    }

    /// Whether the function that restores a stack has done so by `pc`. The copy is taken to be
    /// the last call on its main line that is given a source and a length.
    fn has_copied(&self, pc: Pc) -> bool {
        let Some(code) = self.code_at(pc.inside()) else { return false };
        let arguments = RegSet::of(if code.abi.arch == Arch::X86_64 { &[4, 1] } else { &[1, 2] });
        let (mut given, mut copied) = (RegSet(0), None);
        for instruction in sweep(&self.memory, &code) {
            given = arguments.iter().filter(|reg| instruction.writes(*reg)).fold(given, RegSet::with);
            let next = instruction.next.address;
            match instruction.flow {
                Flow::Call if core::mem::take(&mut given) == arguments => copied = Some(next),
                // A loop may copy in parts.
                Flow::Branch { target, .. } if target.address < next => copied = None,
                Flow::Next | Flow::Call | Flow::Branch { .. } => {}
                Flow::Return(_) => return copied.is_some_and(|copied| (copied..next).contains(&pc.inside())),
                _ => return false,
            }
        }
        false
    }
}

fn returned(place: Place) -> Pc {
    Pc { mode: place.mode, ..Pc::returned(place.address) }
}

/// The instructions of a short function, in the order of their addresses.
fn sweep(memory: &dyn Memory, code: &Code) -> impl Iterator<Item = Instruction> + Clone {
    let is_short = code.extent.end.0.saturating_sub(code.extent.start.0) <= LARGEST;
    let mut at = code.entries[0].filter(|_| is_short).map(|pc| Place { address: pc.address, mode: pc.mode });
    core::iter::from_fn(move || {
        let here = at.filter(|at| code.extent.contains(&at.address))?;
        let instruction = lift(code.abi.arch, memory, here, &code.extent).ok()?;
        at = Some(instruction.next);
        Some(instruction)
    })
}

fn outline(memory: &dyn Memory, code: &Code) -> Outline {
    let (mut outline, mut rest) = (Outline::default(), sweep(memory, code));
    while let Some(instruction) = rest.next() {
        if instruction.flow == Flow::Call {
            let _ = outline.calls.try_push((instruction.callee, instruction.next));
        } else if !outline.calls.is_empty()
            && instruction.ops.iter().any(|op| takes_foreign_sp(code.abi, *op))
            && let Some(resumes) = restores_and_returns(code.abi, rest.clone())
        {
            outline.switch = Some(Switch { moved: instruction.next.address, resumes });
            break;
        }
    }
    outline
}

/// A function gets its own stack pointer back from its frame or from a register that callees preserve.
fn takes_foreign_sp(abi: &Abi, op: Op) -> bool {
    match op {
        Op::Set { to, from, .. } => to == abi.sp && !abi.preserved.with(abi.sp).contains(from),
        Op::Load { to, base, .. } => to == abi.sp && !abi.frame_pointers.with(abi.sp).contains(base),
        Op::Combine { to, subtract, .. } => to == abi.sp && !subtract,
        _ => false,
    }
}

/// The return address of the only call in `line`, if that goes on to return without going back
/// to the stack that it has left, as `alloca` or a call on a spare stack would.
fn restores_and_returns(abi: &Abi, line: impl Iterator<Item = Instruction>) -> Option<Address> {
    let (mut resumes, mut renewed) = (None, RegSet(0).with(abi.sp));
    for instruction in line {
        for op in &instruction.ops {
            match *op {
                Op::Store { .. } if resumes.is_none() => return None,
                Op::Set { to, from, .. } if to == abi.sp && !renewed.contains(from) => return None,
                Op::Load { to, .. } | Op::Combine { to, .. } | Op::Clobber(to) if to == abi.sp => {
                    return None;
                }
                Op::Load { to, .. } | Op::Combine { to, .. } if abi.frame_pointers.contains(to) => {
                    renewed = renewed.with(to)
                }
                _ => {}
            }
        }
        match (instruction.flow, resumes) {
            (Flow::Call, None) => resumes = Some(instruction.next.address),
            (Flow::Next, _) | (Flow::Branch { .. }, Some(_)) => {}
            (Flow::Return(_), _) => return resumes,
            _ => return None,
        }
    }
    None
}
