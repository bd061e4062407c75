//! Derives frame layouts from machine code, by abstract interpretation.
//!
//! Code is only ever decoded forwards, from an instruction that is known to be
//! one. No prologue is matched against a pattern, so any order of saves and
//! stack adjustments is understood. A layout holds for every visit to its pc,
//! whatever a sample's registers are, so it can be cached. The exceptions are a
//! pc in the middle of a far jump or of a large step of the stack pointer, and a call that restores a coroutine's stack.

mod arrivals;
mod blocks;
mod bounded;
mod chained;
mod explore;
mod layouts;
mod queries;
mod state;
mod switches;
mod value;

use arrayvec::ArrayVec;

use self::blocks::{Block, Blocks, Role};
use self::explore::Quest;
pub use self::queries::{Line, frame_pointer_delta, stack_switch, straight_line};
use self::state::State;
use self::value::Loads;
use crate::lift::{Op, Place, TEMPORARY};
use crate::runtime::{Owned, Target};
use crate::spans::Spans;
use crate::{Address, Base, Code, Context, Convention, Error, Layout, Pc, PcKind, Rule, Source, Watched};

/// The addresses of the code that an analysis has read.
pub(crate) type Footprint = Spans<u64, 8>;

/// Working memory for analysing code: about 4 MiB of address space, of which a
/// typical function touches a few pages.
pub struct Workspace {
    blocks: Blocks,
    loads: Loads,
}

impl Workspace {
    /// Sets the memory aside. Analysis then never allocates.
    pub fn new() -> Self {
        Self { blocks: Blocks::new(), loads: Loads::default() }
    }

    fn parts(&mut self) -> (&Blocks, &mut Loads) {
        (&self.blocks, &mut self.loads)
    }
}

impl Default for Workspace {
    fn default() -> Self {
        Self::new()
    }
}

/// The analysis of one piece of code.
pub(crate) struct Analysis<'a> {
    target: Target<'a>,
    home: &'a Code,
    workspace: &'a mut Workspace,
    /// The most instructions that one exploration may run, and how many are left.
    pub effort: u32,
    budget: u32,
    /// The latest exploration left the code by a jump that it could not follow,
    /// with a frame built. What runs there may come back with another frame.
    pub lost_paths: bool,
    /// It moved the stack pointer, or saved the frame pointer or the link register.
    pub changed_frame: bool,
    /// At a return address: the bytes of arguments that the call in progress will remove.
    pub released: u16,
    /// At a return address: where that call has got to.
    pub callee: Option<Pc>,
    /// The rule holds only for the registers of one sample, so it must not be cached.
    pub depends_on_sample: bool,
    /// What the runtime vouches for, if the code does not follow C's convention.
    pub convention: Option<Convention>,
    /// Where the stack pointer gets a new name, even if it has a known value.
    renamed: ArrayVec<Address, 8>,
    /// Some of the constants that lie among the code. They may follow a call
    /// that never returns.
    literals: ArrayVec<Address, 32>,
    footprint: Footprint,
    /// Any path may be the one that decides, so a read that fails spoils the whole analysis.
    memory: Watched<'a>,
}

impl<'a> Analysis<'a> {
    pub fn new(target: Target<'a>, owner: &'a Owned<'_>, workspace: &'a mut Workspace) -> Self {
        Self::of_code(target, &owner.code, workspace)
    }

    fn of_code(target: Target<'a>, home: &'a Code, workspace: &'a mut Workspace) -> Self {
        Self {
            target,
            home,
            workspace,
            effort: 100_000,
            budget: 0,
            lost_paths: false,
            changed_frame: false,
            released: 0,
            callee: None,
            depends_on_sample: false,
            convention: None,
            renamed: ArrayVec::new(),
            literals: ArrayVec::new(),
            footprint: Footprint::default(),
            memory: Watched::new(target.memory),
        }
    }

    /// The code that was read, or the error if some of it could not be.
    pub fn finish(self) -> Result<Footprint, Error> {
        self.memory.vouch_for(self.footprint)
    }

    /// Runs ahead to a return, a tail call or a call site with a published rule.
    pub fn run_ahead(&mut self, pc: Pc) -> Option<Layout> {
        let abi = self.home.abi;
        let mut layouts = self.layouts_ahead(Quest::Landmarks, pc)?;
        let mut layout = layouts.next()?;
        while layout.gaps(abi).0 != 0
            && let Some(other) = layouts.next()
        {
            layout.fill_gaps(abi, &other);
        }
        Some(layout)
    }

    /// Runs ahead from an instruction that adds a register to the stack pointer, with the value
    /// that `frame` has there. A large frame's size is loaded by the instruction before.
    pub fn run_ahead_by_sample(&mut self, frame: &Context) -> Option<Layout> {
        let (pc, abi) = (Some(frame.pc).filter(|pc| pc.kind == PcKind::Interrupted)?, self.home.abi);
        let instruction = self.fetch(self.home, Place { address: pc.address, mode: pc.mode })?;
        let [Op::Combine { to, right, subtract: false, .. }, ..] = instruction.ops[..] else { return None };
        let value = frame.registers.get(right).ok().filter(|_| to == abi.sp)?.cast_signed();
        let mut state = State::initial(abi);
        state.execute(Op::Constant { to: right, value }, &mut self.workspace.loads);
        self.depends_on_sample = true;
        self.layouts_from(state, Quest::Landmarks, pc)?.next()
    }

    /// The last resorts, for code that has no table and no certain entry.
    pub fn guess(&mut self, pc: Pc) -> Option<Layout> {
        self.run_through_calls(pc).or_else(|| {
            let state = self.state_at(pc, &[self.home.likely_entry])?.clone();
            // Code that is entered by a jump may pop what the jumper pushed.
            let has_left = state.has_popped_link(&self.workspace.loads);
            layouts::after(&state).or_else(|| has_left.then(|| self.home.abi.entry_layout()))
        })
    }

    /// Runs ahead as if every call came back. What follows a call that does not
    /// can be anything, so all the returns that are found must agree.
    fn run_through_calls(&mut self, pc: Pc) -> Option<Layout> {
        let mut layouts = self.layouts_ahead(Quest::Returns, pc)?;
        let first = layouts.next()?;
        let agrees = |other: Layout| {
            (other.caller_sp, other.return_address) == (first.caller_sp, first.return_address)
        };
        layouts.all(agrees).then_some(first)
    }

    /// The layout at `pc` according to each place at which `quest` ends.
    fn layouts_ahead(&mut self, quest: Quest, pc: Pc) -> Option<impl Iterator<Item = Layout>> {
        self.layouts_from(State::initial(self.home.abi), quest, pc)
    }

    fn layouts_from(
        &mut self,
        mut state: State,
        quest: Quest,
        pc: Pc,
    ) -> Option<impl Iterator<Item = Layout>> {
        state.renames = self.convention.is_some();
        if pc.kind == PcKind::Returned {
            state.call();
        }
        if !self.home.extent.contains(&pc.address) {
            return None;
        }
        self.explore(quest, [pc].into_iter(), &state).ok()?;
        let (target, memory, convention, (blocks, loads)) =
            (self.target, &self.memory, self.convention.as_ref(), self.workspace.parts());
        Some(blocks.ends().filter_map(move |end| layout_through(target, memory, convention, end, loads)))
    }

    /// Follows the branches from the code's entries to `pc`.
    pub fn follow_entries(&mut self, pc: Pc) -> Option<Layout> {
        layouts::after(self.state_at(pc, &self.home.entries)?)
    }

    fn state_at(&mut self, pc: Pc, entries: &[Option<Pc>]) -> Option<&State> {
        let entries = entries.iter().flatten().copied();
        self.explore(Quest::Reach(pc), entries, &State::at_entry(self.home.abi)).ok()?;
        self.goal(pc)
    }

    /// The state in which the latest exploration reached `pc`.
    fn goal(&self, pc: Pc) -> Option<&State> {
        let fits_flags =
            |goal: &&Block| goal.place.mode.impossible_flags | pc.mode.impossible_flags != u16::MAX;
        self.workspace.blocks.ends().find(fits_flags).map(|goal| &goal.state)
    }
}

/// The layout that is published for a call which returns to `place`.
fn published_at(target: Target<'_>, memory: &Watched<'_>, place: Place) -> Option<Layout> {
    let pc = Pc { mode: place.mode, ..Pc::returned(place.address) };
    match memory.note(target.owner(pc).and_then(|owner| owner.runtime.landmark(target.memory, pc)))?? {
        Rule::Layout(layout) => Some(layout),
        _ => None,
    }
}

/// The layout at the start of the paths that lead to `end`.
fn layout_through(
    target: Target<'_>,
    memory: &Watched<'_>,
    convention: Option<&Convention>,
    end: &Block,
    loads: &mut Loads,
) -> Option<Layout> {
    let abi = end.state.abi();
    let own = |reg| Source::Value(Base::Register(reg), 0);
    let there = match end.role {
        Role::Return => Layout::new(abi, own(abi.sp), own(TEMPORARY)),
        Role::TailCall => abi.entry_layout(),
        Role::Exit if let Convention::Stated(stated) = convention? => stated.exit.clone()?,
        Role::Throw => convention?.throw()?.1.clone(),
        Role::CallSite => published_at(target, memory, end.place)?,
        Role::Exit | Role::Join | Role::Goal => return None,
    };
    layouts::before(&end.state, &there, loads)
}
