//! Follows code from a place at which its frame is known, whatever shape that
//! frame has, and tracks where the caller's values go.

use super::Analysis;
use super::blocks::Role;
use super::explore::Quest;
use super::layouts::evaluate;
use super::state::State;
use super::value::{Loads, Value};
use crate::lift::{Flow, Place, TEMPORARY};
use crate::{Arrivals, Base, Convention, Layout, Pc, RegSet, Source};

impl Analysis<'_> {
    /// The layout at `pc`, from the first of `arrivals` that leads there.
    pub fn follow_arrivals(&mut self, pc: Pc, arrivals: &Arrivals) -> Option<Layout> {
        let start = if arrivals.repeated { self.first_to_reach(pc, arrivals.start)? } else { arrivals.start };
        let frame = self.frame_at(start, arrivals)?;
        self.follow_frame(start, &frame, pc)
    }

    /// The layout at `pc` in a function that keeps its caller's values off its own frame.
    pub fn follow_caller(&mut self, pc: Pc) -> Option<Layout> {
        let (abi, entry) = (self.home.abi, self.home.entries[0]?);
        self.follow_frame(entry, &abi.entry_layout(), pc)
            .filter(|layout| layout.get(abi.fp) != Source::Unknown)
    }

    /// The earliest arrival sees most: it alone knows of a frame that is removed
    /// before a later one.
    pub(super) fn first_to_reach(&mut self, pc: Pc, first: Pc) -> Option<Pc> {
        let (mut at, mut is_arrival) = (first, true);
        while at.address <= pc.inside() {
            if is_arrival && self.state_at(pc, &[Some(at)]).is_some() {
                return Some(at);
            }
            let instruction = self.fetch(self.home, Place { address: at.address, mode: at.mode })?;
            is_arrival = instruction.condition.is_none()
                && !matches!(instruction.flow, Flow::Next | Flow::Call | Flow::Branch { .. });
            at.address = Some(instruction.next.address).filter(|next| *next > at.address)?;
        }
        None
    }

    /// The frame at `start`, of those that it may have, which agrees with the way in
    /// which the code returns.
    fn frame_at(&mut self, start: Pc, arrivals: &Arrivals) -> Option<Layout> {
        let (abi, initial) = (self.home.abi, State::initial(self.home.abi));
        self.explore(Quest::Returns, [start].into_iter(), &initial).ok()?;
        let (blocks, loads) = self.workspace.parts();
        let returns = || {
            let ends = blocks.ends().filter(|end| end.role == Role::Return);
            ends.filter_map(|end| Some((end.state.sp()?, end.state.get(TEMPORARY))))
        };
        let first_sp = Value::initial(abi.sp);
        let is_called = returns().any(|(sp, target)| {
            sp.minus(first_sp) == Some(abi.pushed_by_call())
                && abi.link.is_none_or(|link| target == Some(Value::initial(link)))
        });
        if is_called {
            return Some(abi.entry_layout());
        }
        let stated = evaluate(&initial, arrivals.frame.caller_sp, None, loads)?;
        let agrees = stated.minus(first_sp).is_none()
            || returns().next().is_none()
            || returns().any(|(sp, _)| sp == stated);
        if agrees { Some(arrivals.frame.clone()) } else { arrivals.otherwise.clone() }
    }

    pub(super) fn follow_frame(&mut self, start: Pc, frame: &Layout, pc: Pc) -> Option<Layout> {
        // A loop that pushes leaves the stack pointer unknown. The first pass finds
        // where, and the second gives it a new name there.
        self.renamed.clear();
        let mut layout = None;
        let has_unseen_paths = matches!(self.convention, Some(Convention::Bounded(_)));
        for _ in 0..2 {
            self.reset();
            let mut state = State::initial(self.home.abi);
            let caller = Caller::hold(frame, &mut state, &mut self.workspace.loads)?;
            self.run(Quest::Reach(pc), [start].into_iter(), &state).ok()?;
            layout = caller.locate(self.goal(pc)?, has_unseen_paths);
            let lost = self.workspace.blocks.joins().filter(|join| join.state.sp().is_none());
            self.renamed = lost.map(|join| join.place.address).take(self.renamed.capacity()).collect();
            if self.renamed.is_empty() {
                break;
            }
        }
        self.renamed.clear();
        layout
    }
}

/// The caller's values, in terms of the state on arrival.
struct Caller {
    sp: Value,
    return_address: Value,
    registers: [Option<Value>; 32],
}

impl Caller {
    /// Reads them from `frame`, and notes in `state` the slots that hold them.
    fn hold(frame: &Layout, state: &mut State, loads: &mut Loads) -> Option<Self> {
        let mut held = |source, sp| {
            let value = evaluate(state, source, sp, loads)?;
            if let Some(address) =
                loads.address(value.symbol).filter(|_| matches!(source, Source::Memory(..)))
            {
                state.note_slot(address, value);
            }
            Some(value)
        };
        let sp = held(frame.caller_sp, None)?.plus(frame.bias)?;
        let return_address = held(frame.return_address, Some(sp))?;
        let mut registers = [None; 32];
        for (reg, value) in RegSet(u32::MAX).iter().zip(&mut registers) {
            *value = held(frame.get(reg), Some(sp));
        }
        state.watch(return_address);
        Some(Self { sp, return_address, registers })
    }

    /// Where they are in `state`.
    fn locate(&self, state: &State, has_unseen_paths: bool) -> Option<Layout> {
        let abi = state.abi();
        // An unseen path may move the stack pointer, but not the frame pointer.
        let bases = || [abi.fp, abi.sp].into_iter().chain(RegSet(u32::MAX).iter());
        let by_register =
            |value: Value| bases().find_map(|reg| Some((Base::Register(reg), value.minus(state.get(reg)?)?)));
        let in_slot = |value, sp: Option<Value>| {
            let by_sp = state.slots_holding(value).find_map(|slot| Some((Base::CallerSp, slot.minus(sp?)?)));
            let (base, offset) = by_sp.or_else(|| state.slots_holding(value).find_map(by_register))?;
            Some(Source::Memory(base, offset))
        };
        let in_register = |value| by_register(value).map(|(base, offset)| Source::Value(base, offset));
        let place = |value| in_slot(value, Some(self.sp)).or_else(|| in_register(value));

        // Only what a callee preserves can be read at a return address.
        // A slot that any other register leads to may be in a frame that is gone.
        let is_kept = |source: &Source| match source {
            Source::Value(Base::Register(reg), _) | Source::Memory(Base::Register(reg), _) => {
                [abi.fp, abi.sp].contains(reg)
            }
            _ => false,
        };
        // A frame that is nested at an unknown depth has saved the outer frame pointer.
        let by_saved_fp = || {
            let saved = state.slot_contents(state.get(abi.fp)?)?;
            Some((Source::Memory(Base::Register(abi.fp), 0), self.sp.minus(saved)?))
        };
        let places = [in_register(self.sp), in_slot(self.sp, None)].into_iter().flatten();
        let places = places.map(|source| (source, 0)).chain(by_saved_fp());
        let (caller_sp, bias) =
            places.clone().find(|(source, _)| is_kept(source)).or(places.clone().next())?;
        // A slot dies unseen if the stack pointer is loaded with a value above it.
        let link = abi.link.filter(|link| state.get(*link) == Some(self.return_address));
        // But a path from a handler may have overwritten the link register.
        let link =
            link.filter(|_| !has_unseen_paths || in_slot(self.return_address, Some(self.sp)).is_none());
        let return_address = link.map(|link| Source::Value(Base::Register(link), 0));
        let mut layout = Layout::new(abi, caller_sp, return_address.or_else(|| place(self.return_address))?);
        layout.bias = bias;
        for (reg, value) in RegSet(u32::MAX).iter().zip(self.registers) {
            // Code that saves a register and then leaves it alone does so for a callee of another convention.
            let is_for_callee = reg != abi.fp && abi.preserved.contains(reg);
            let source = match value {
                Some(value) if is_for_callee && let Some(slot) = in_slot(value, Some(self.sp)) => Some(slot),
                Some(value) if state.get(reg) == Some(value) => Some(Source::Value(Base::Register(reg), 0)),
                value => value.and_then(place),
            };
            layout.set(reg, source.unwrap_or(Source::Unknown));
        }
        Some(layout)
    }
}
