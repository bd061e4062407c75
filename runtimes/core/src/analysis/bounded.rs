//! Finds frames in code of which a runtime publishes only the bounds.
//!
//! Control comes into such code at its start, and after any jump, return or trap that
//! nothing earlier leads past. It comes by a call, or by a jump that leaves a frame in
//! place: to a handler, to a continuation, or to a stub that finishes a function. How
//! the code then leaves shows which it was.

use super::Analysis;
use super::blocks::{Block, Role};
use super::explore::Quest;
use super::layouts;
use super::state::State;
use super::value::{Symbol, Value};
use crate::lift::TEMPORARY;
use crate::{Base, Bounded, Found, Layout, Mode, Pc, PcKind, Reg, Source};

/// How control arrives somewhere.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// By a call, from code whose stack pointer is this register.
    Called(Reg),
    /// By a jump, with the frame built.
    Joined,
    /// By a call from the platform's own code. It goes on in an older frame.
    Unwinding,
}

impl Analysis<'_> {
    /// The layout at `pc`, in code that `bounded` describes.
    pub fn follow_bounded(&mut self, pc: Pc, bounded: &Bounded) -> Option<(Layout, Found)> {
        // On arm, a second entry after a conditional jump is reached with any flags.
        let any_flags = Pc { mode: Mode::arm(pc.mode.is_thumb()), ..pc };
        let first = Pc::interrupted(self.home.extent.start);
        let mut tried = [pc].into_iter().chain((any_flags != pc).then_some(any_flags));
        let Some((start, pc)) = tried.find_map(|pc| Some((self.first_to_reach(pc, first)?, pc))) else {
            // No call returns here, so the runtime has redirected one to a handler.
            let is_handler = pc.kind == PcKind::Returned && self.home.extent.contains(&pc.address);
            return is_handler.then(|| (self.body_frame(bounded), Found::FromEntry));
        };
        let way = self.way_in(start, bounded);
        let frame = match way {
            Way::Called(sp) => self.called_frame(sp),
            Way::Unwinding => self.called_frame(self.home.abi.arch.abi().sp),
            Way::Joined => self.body_frame(bounded),
        };
        match self.follow_frame(start, &frame, pc).filter(|layout| self.is_whole(layout)) {
            Some(layout) => Some((layout, Found::FromEntry)),
            // The code has let go of its caller, and is on its way to an older frame.
            None => Some((
                self.frame_ahead(pc, (way == Way::Unwinding).then_some(&bounded.frame))?,
                Found::RunAhead,
            )),
        }
    }

    fn called_frame(&self, sp: Reg) -> Layout {
        let mut layout = self.home.abi.entry_layout();
        layout.caller_sp = Source::Value(Base::Register(sp), self.home.abi.pushed_by_call());
        layout
    }

    /// The frame that the function's body runs in.
    fn body_frame(&mut self, bounded: &Bounded) -> Layout {
        let (abi, start) = (self.home.abi, Pc::interrupted(self.home.extent.start));
        let at_call = bounded.body.and_then(|body| {
            let Way::Called(sp) = self.way_in(start, bounded) else { return None };
            self.follow_frame(start, &self.called_frame(sp), body)
        });
        let by_fp = |layout: &Layout| matches!(layout.caller_sp, Source::Value(base, _) if base == Base::Register(abi.fp));
        at_call.filter(by_fp).unwrap_or_else(|| bounded.frame.clone())
    }

    /// Whether `layout` has all that the caller's own frame may be found from, and counts
    /// from nothing that a callee of another convention may have overwritten.
    fn is_whole(&self, layout: &Layout) -> bool {
        let abi = self.home.abi;
        let (Source::Value(Base::Register(base), _) | Source::Memory(Base::Register(base), _)) =
            layout.caller_sp
        else {
            return false;
        };
        [abi.fp, abi.sp, abi.arch.abi().sp].contains(&base) && layout.get(abi.fp) != Source::Unknown
    }

    fn way_in(&mut self, start: Pc, bounded: &Bounded) -> Way {
        let (abi, is_entry) = (self.home.abi, start.address <= bounded.called_until);
        let mut state = State::at_entry(abi);
        state.watch(Value::initial(abi.link.unwrap_or(TEMPORARY)));
        let explored = self.explore(Quest::Returns, [start].into_iter(), &state);
        let shown = self.workspace.blocks.ends().find_map(|end| self.shown_by(end, is_entry));
        shown.filter(|_| explored.is_ok()).unwrap_or(if is_entry { Way::Called(abi.sp) } else { Way::Joined })
    }

    /// What one way out of the code shows of the way in, if anything.
    fn shown_by(&self, end: &Block, is_entry: bool) -> Option<Way> {
        let (abi, state) = (self.home.abi, &end.state);
        let Value { symbol: Symbol::Register(sp), offset } = state.sp()? else { return None };
        let is_own_stack = sp == abi.sp || sp == abi.arch.abi().sp;
        let target = match end.role {
            Role::Return => state.get(TEMPORARY),
            Role::Throw => state.get(self.convention.as_ref()?.throw()?.0),
            _ => return None,
        };
        let is_loaded = target.is_some_and(|target| matches!(target.symbol, Symbol::Loaded(_)));
        match end.role {
            _ if !is_own_stack && sp != abi.fp => is_entry.then_some(Way::Unwinding),
            // A stub that removes its caller's frame has first saved its own return address.
            Role::Return if sp == abi.fp => {
                let is_called = is_entry && abi.link.is_some_and(|link| state.saved().contains(link));
                Some(if is_called { Way::Called(abi.sp) } else { Way::Joined })
            }
            // It goes on at an address that the runtime has left in memory.
            _ if is_loaded && sp == abi.sp && offset == 0 && state.saved().0 == 0 => Some(Way::Joined),
            Role::Return => (offset == abi.pushed_by_call()).then_some(Way::Called(sp)),
            _ => None,
        }
    }

    /// The layout at `pc` according to a return ahead, or to the `landing` that the code
    /// leaves for by any means.
    fn frame_ahead(&mut self, pc: Pc, landing: Option<&Layout>) -> Option<Layout> {
        let mut state = State::initial(self.home.abi);
        if pc.kind == PcKind::Returned {
            state.call();
        }
        self.explore(Quest::Returns, [pc].into_iter(), &state).ok()?;
        let (target, memory, (blocks, loads)) = (self.target, &self.memory, self.workspace.parts());
        blocks.ends().find_map(|end| match landing {
            Some(landing) => layouts::before(&end.state, landing, loads),
            None => {
                super::layout_through(target, memory, None, end, loads).filter(|_| end.role == Role::Return)
            }
        })
    }
}
