//! Runs the abstract machine along every path until no state changes.

use super::blocks::{Exhausted, Role};
use super::state::State;
use super::value::Value;
use super::{Analysis, published_at};
use crate::lift::{Flow, Instruction, Op, Place, TEMPORARY, lift};
use crate::{Address, Code, Convention, Error, Memory, Pc, PcKind};

/// What an exploration looks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Quest {
    /// Returns, tail calls and call sites. A path ends at its first call or, under a
    /// convention, at the first that has a published rule.
    Landmarks,
    /// Returns and tail calls, taking every call to come back.
    Returns,
    /// This pc, without leaving the function.
    Reach(Pc),
    /// A return, by way of any code that is jumped to.
    WayOut,
}

impl Analysis<'_> {
    /// Leaves the settled states in the workspace's blocks.
    pub(super) fn explore(
        &mut self,
        quest: Quest,
        starts: impl Iterator<Item = Pc>,
        state: &State,
    ) -> Result<(), Exhausted> {
        self.reset();
        self.run(quest, starts, state)
    }

    pub(super) fn reset(&mut self) {
        self.workspace.blocks.clear();
        self.workspace.loads.clear();
        self.literals.clear();
        (self.lost_paths, self.changed_frame) = (false, false);
        self.budget = self.effort;
    }

    /// Explores from a `state` that was made since the last [`Analysis::reset`].
    pub(super) fn run(
        &mut self,
        quest: Quest,
        starts: impl Iterator<Item = Pc>,
        state: &State,
    ) -> Result<(), Exhausted> {
        for start in starts {
            self.workspace.blocks.arrive(
                Place { address: start.address, mode: start.mode },
                Role::Join,
                state,
            )?;
        }
        while let Some((place, state)) = self.workspace.blocks.next_pending() {
            if let Some(code) = self.code_at(place.address) {
                self.run_block(quest, &code, place, state)?;
            }
        }
        Ok(())
    }

    pub(super) fn code_at(&self, address: Address) -> Option<Code> {
        if self.home.extent.contains(&address) {
            return Some(self.home.clone());
        }
        Some(self.memory.note(self.target.owner(Pc::interrupted(address)))?.code)
    }

    fn run_block(
        &mut self,
        quest: Quest,
        code: &Code,
        mut at: Place,
        mut state: State,
    ) -> Result<(), Exhausted> {
        // Nothing but padding has run since a call, which may never return.
        let mut after_call = false;
        loop {
            state.rename_sp(at.address, self.renamed.contains(&at.address));
            if matches!(quest, Quest::Reach(pc) if pc.kind == PcKind::Interrupted && pc.address == at.address)
            {
                self.workspace.blocks.arrive(at, Role::Goal, &state)?;
            }
            self.budget = self.budget.checked_sub(1).ok_or(Exhausted)?;
            let Some(instruction) = self.fetch(code, at) else { return Ok(()) };
            // Only a prologue pushes the link register. If a call has overwritten
            // it, that call never returns and this is the next function.
            let abi = self.home.abi;
            self.changed_frame |= instruction.writes(abi.sp)
                || abi.link.into_iter().chain([abi.fp]).any(|reg| instruction.stores(reg));
            let is_prologue = |link| state.get(link).is_none() && instruction.pushes(link, abi.sp);
            if self.convention.is_none() && abi.link.is_some_and(is_prologue) {
                return Ok(());
            }
            let Some(next) = self.run_conditionally(quest, at, &instruction, &mut state)? else {
                return Ok(());
            };
            after_call = instruction.flow == Flow::Call || (after_call && instruction.ops.is_empty());
            at = next;
            if self.literals.contains(&at.address) {
                return Ok(());
            }
            if !code.extent.contains(&at.address) {
                return Ok(());
            }
            match self.workspace.blocks.state(at, Role::Join) {
                Some(known) if after_call && known.contradicts(&state) => return Ok(()),
                Some(_) => return self.workspace.blocks.arrive(at, Role::Join, &state),
                None => {}
            }
        }
    }

    /// Data that follows a call may look like a load from where nothing is mapped. So only a
    /// constant within the code has to be readable.
    fn literal(&self, code: &Code, address: Address) -> Result<u64, Error> {
        let memory: &dyn Memory =
            if code.extent.contains(&address) { &self.memory } else { self.target.memory };
        memory.word(self.home.abi.arch, address)
    }

    pub(super) fn fetch(&mut self, code: &Code, at: Place) -> Option<Instruction> {
        let mut instruction = lift(self.home.abi.arch, &self.memory, at, &code.extent).ok()?;
        self.footprint.insert(at.address.0..instruction.next.address.0);
        for op in &mut instruction.ops {
            if let Op::Literal { to, address } = *op
                && let Ok(value) = self.literal(code, address)
            {
                *op = Op::Constant { to, value: value.cast_signed() };
                self.footprint.insert(address.0..address.0.saturating_add(self.home.abi.word.into()));
                if !self.literals.contains(&address) {
                    let _ = self.literals.try_push(address);
                }
            }
        }
        Some(instruction)
    }

    /// Runs an instruction that arm's flags may skip, and returns where this
    /// path goes on.
    fn run_conditionally(
        &mut self,
        quest: Quest,
        at: Place,
        instruction: &Instruction,
        state: &mut State,
    ) -> Result<Option<Place>, Exhausted> {
        let (mut next, mut flow) = (instruction.next, instruction.flow);
        let possible = !at.mode.impossible_flags;
        match (instruction.condition, flow) {
            (None, _) => {}
            (Some(holds), _) if possible & holds == 0 => return Ok(Some(next)),
            (Some(holds), Flow::Branch { target, .. }) if possible & !holds == 0 => flow = Flow::Jump(target),
            (Some(holds), _) if possible & !holds == 0 => {}
            (Some(_), Flow::Branch { .. }) => {}
            // The two outcomes have different frames. Each keeps what it has
            // learned of the flags, so that the rest of an epilogue agrees.
            (Some(holds), _) if flow != Flow::Next || instruction.writes(state.abi().sp) => {
                let mut skipped = next;
                skipped.mode.impossible_flags |= holds;
                self.workspace.blocks.arrive(skipped, Role::Join, state)?;
                next.mode.impossible_flags |= !holds;
            }
            (Some(_), _) => {
                let skipped = state.clone();
                let next = self.run_instruction(quest, at, (instruction, flow), next, state)?;
                state.join(&skipped);
                return Ok(next);
            }
        }
        self.run_instruction(quest, at, (instruction, flow), next, state)
    }

    fn run_instruction(
        &mut self,
        quest: Quest,
        at: Place,
        (instruction, flow): (&Instruction, Flow),
        mut next: Place,
        state: &mut State,
    ) -> Result<Option<Place>, Exhausted> {
        for op in &instruction.ops {
            if let Op::Insert { to, .. } = *op {
                self.note_use(to, state);
            }
            state.execute(*op, &mut self.workspace.loads);
        }
        if flow == Flow::Call || instruction.ops.iter().any(|op| matches!(op, Op::Flags { .. })) {
            next.mode.impossible_flags = 0;
        }
        if quest == Quest::WayOut {
            return self.chain((at, next), (instruction, flow), state);
        }
        let is_followed = match flow {
            Flow::Jump(target) | Flow::Branch { target, .. } => self.home.extent.contains(&target.address),
            Flow::JumpIndirect(_) | Flow::JumpThrough(_) | Flow::Table(_) => false,
            _ => true,
        };
        self.lost_paths |= !is_followed && state.sp() != Some(Value::initial(state.abi().sp));
        match flow {
            Flow::Next => return Ok(Some(next)),
            Flow::Branch { target, if_equal: Some(true) } => {
                let mut taken = state.clone();
                taken.assume_equal();
                self.jump(quest, target, &taken)?;
                return Ok(Some(next));
            }
            Flow::Branch { target, if_equal } => {
                self.jump(quest, target, state)?;
                if if_equal.is_some() {
                    state.assume_equal();
                }
                return Ok(Some(next));
            }
            Flow::Call => return Ok(self.call(quest, next, state)?.then_some(next)),
            Flow::Jump(target) => self.jump(quest, target, state)?,
            // The table's length is unknown. Its arms share a frame, so the first
            // stands for all.
            Flow::Table(size) => {
                if let Ok(halfwords) = self.memory.unsigned(next.address, size.into()) {
                    self.footprint.insert(next.address.0..next.address.0 + u64::from(size));
                    self.jump(
                        quest,
                        Place { address: Address(next.address.0 + 2 * halfwords), ..next },
                        state,
                    )?;
                }
            }
            _ if matches!(quest, Quest::Reach(_)) => {}
            Flow::Return(from) => {
                state.execute(Op::Set { to: TEMPORARY, from, offset: 0 }, &mut self.workspace.loads);
                self.workspace.blocks.arrive(at, Role::Return, state)?;
            }
            Flow::JumpIndirect(_) | Flow::JumpThrough(_) if let Some(convention) = &self.convention => {
                let throws = convention.throw().is_some_and(|(reg, _)| flow == Flow::JumpIndirect(Some(reg)));
                self.workspace.blocks.arrive(at, if throws { Role::Throw } else { Role::Exit }, state)?
            }
            Flow::JumpThrough(slot) => {
                if let Some(target) = self.slot_target(slot) {
                    self.jump(quest, target, state)?;
                }
            }
            Flow::JumpIndirect(_) if state.has_popped_link(&self.workspace.loads) => {
                self.workspace.blocks.arrive(at, Role::TailCall, state)?
            }
            Flow::JumpIndirect(_) | Flow::Stop => {}
        }
        Ok(None)
    }

    fn call(&mut self, quest: Quest, next: Place, state: &mut State) -> Result<bool, Exhausted> {
        if quest == Quest::Landmarks
            && (self.convention.is_none() || published_at(self.target, &self.memory, next).is_some())
        {
            // A rule that names a free register vouches that this callee keeps it.
            state
                .abi()
                .link
                .into_iter()
                .for_each(|link| state.execute(Op::Clobber(link), &mut self.workspace.loads));
            return self.workspace.blocks.arrive(next, Role::CallSite, state).map(|()| false);
        }
        state.call();
        if matches!(quest, Quest::Reach(pc) if pc.kind == PcKind::Returned && pc.address == next.address) {
            self.workspace.blocks.arrive(next, Role::Goal, state)?;
        }
        Ok(true)
    }

    fn jump(&mut self, quest: Quest, target: Place, state: &State) -> Result<(), Exhausted> {
        let role = match quest {
            _ if self.home.extent.contains(&target.address) => Role::Join,
            Quest::Reach(_) => return Ok(()),
            _ if matches!(&self.convention, Some(Convention::Stated(it)) if it.jumps_show_nothing) => {
                return Ok(());
            }
            _ if self.convention.is_some() => Role::TailCall,
            // Any other outward jump goes to a cold part or a shared tail,
            // which runs in this frame.
            _ => match self.code_at(target.address) {
                Some(code) if code.is_entry(target.address) => Role::TailCall,
                Some(_) => Role::Join,
                None => return Ok(()),
            },
        };
        self.workspace.blocks.arrive(target, role, state)
    }

    /// Where a jump through a linkage slot goes, if that is the start of some
    /// code or a lazy-binding path in this code. A slot that holds anything
    /// else may hold a return address.
    fn slot_target(&self, slot: Address) -> Option<Place> {
        let abi = self.home.abi;
        let Pc { address: target, mode, .. } = abi.return_address(self.memory.word(abi.arch, slot).ok()?);
        let code = self.code_at(target)?;
        (code.extent.start == target || code.extent == self.home.extent)
            .then_some(Place { address: target, mode })
    }
}
