//! What happens at each statement when a case runs, and in which form of its
//! function. A dialect reads this as a JIT reads its profile, to leave out code
//! that would never run.

/// Identifies a function or a statement in its case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Site(pub(super) usize);

/// The form in which an activation of a function is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Mode {
    Interpreted,
    /// As machine code that was entered by a call.
    Compiled,
    /// As machine code that was entered at this loop.
    Osr(Site),
}

/// Something that happens at a site.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Starts,
    /// Its first block runs to the end, or its callee returns to it.
    Ends,
    /// The test of this `if` passes, or the code of this `bridge` runs.
    Holds,
    /// This function returns, or a `return` leaves this `inline`.
    Returns,
    /// An exception comes out of this call, `throw`, `inline` or function.
    Throws,
    /// This `try` catches one.
    Catches,
    /// Machine code returns here, with no `interrupt` pending.
    ReturnsAtOnce,
    /// Machine code returns here, and serves an `interrupt`.
    ReturnsInterrupted,
    /// The callee returns to a frame that it has invalidated, or this `bridge` has no code yet.
    Deoptimises,
    /// The callee throws to a frame that it has invalidated.
    DeoptimisesThrowing,
    /// This loop moves to machine code.
    Replaced,
    /// The callee of this call starts in the interpreter.
    CallsInterpreted,
    /// It starts as machine code.
    CallsCompiled,
    /// It leaves that machine code before it has finished.
    CalleeExits,
}

/// For each site and mode, a set of events.
#[derive(Clone, Debug, Default)]
pub(crate) struct Profile(Vec<Vec<(Mode, u16)>>);

impl Profile {
    pub(super) fn new(sites: usize) -> Self {
        Self(vec![Vec::new(); sites])
    }

    pub(super) fn record(&mut self, site: Site, mode: Mode, event: Event) {
        let (modes, bit) = (&mut self.0[site.0], 1 << event as u16);
        match modes.iter_mut().find(|(known, _)| *known == mode) {
            Some((_, events)) => *events |= bit,
            None => modes.push((mode, bit)),
        }
    }

    pub fn is_reached(&self, site: Site) -> bool {
        !self.0[site.0].is_empty()
    }

    /// The forms in which `site` has been reached.
    pub fn modes(&self, site: Site) -> impl Iterator<Item = Mode> {
        self.0[site.0].iter().map(|(mode, _)| *mode)
    }

    pub fn has(&self, site: Site, mode: Mode, event: Event) -> bool {
        self.0[site.0].iter().any(|(known, events)| *known == mode && events & 1 << event as u16 != 0)
    }
}
