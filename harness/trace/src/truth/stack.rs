//! A true stack. Stacks share their older frames, so keeping one costs nothing.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use framecheck_recording::Frame;

use super::damage::Slot;

/// What lies beneath the frames that were seen to be built.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    /// Nothing.
    Outermost,
    /// Frames that were there before we looked.
    Older {
        /// An index into the run's list of [`Era`]s.
        era: usize,
        /// How many of that era's frames have returned already.
        returned: usize,
    },
}

/// A frame from before the trace, as far as its end has shown it. A return shows all
/// of it. An exception shows only which code it was in.
#[derive(Clone, Debug)]
pub struct Confirmed {
    /// Where control arrived.
    pub frame: Frame,
    /// Its pc was one of these.
    pub pc: Range<u64>,
    /// The same for its stack pointer.
    pub sp: Range<u64>,
}

impl Confirmed {
    /// Whether it may have been `frame`.
    pub fn fits(&self, frame: Frame) -> bool {
        self.pc.contains(&frame.pc) && self.sp.contains(&frame.sp)
    }
}

impl From<Frame> for Confirmed {
    fn from(frame: Frame) -> Self {
        Self { frame, pc: frame.pc..frame.pc.saturating_add(1), sp: frame.sp..frame.sp.saturating_add(1) }
    }
}

/// Bounds on a thread's first stack pointer. They are equal where it is known.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// The lower bound.
    pub lowest: u64,
    /// The upper bound.
    pub highest: u64,
}

/// What hindsight has shown of some frames that were there before we looked.
#[derive(Clone, Debug, Default)]
pub struct Era {
    /// Those that were seen to return, newest first.
    pub confirmed: Vec<Confirmed>,
    /// The thread's first stack pointer, if they are on its own stack.
    pub origin: Option<Origin>,
}

impl Era {
    /// Whether `frame` can be the outermost. Start-up code pushes a few words
    /// before its first call; the function that it calls takes more.
    pub fn can_end_at(&self, frame: Frame) -> bool {
        self.origin.is_none_or(|origin| {
            (origin.lowest.saturating_sub(64)..=origin.highest.saturating_add(64)).contains(&frame.sp)
        })
    }
}

struct Node {
    frame: Frame,
    interrupted: bool,
    /// Where the return address was seen on the stack.
    slot: Cell<Slot>,
    /// Where it was last seen. It tells this frame from another that has been copied over it.
    home: Cell<Option<u64>>,
    older: Option<Rc<Node>>,
}

/// Dropping by recursion would overflow the stack on a deep one.
impl Drop for Node {
    fn drop(&mut self) {
        let mut older = self.older.take();
        while let Some(mut node) = older.and_then(Rc::into_inner) {
            older = node.older.take();
        }
    }
}

/// The callers of the running function.
#[derive(Clone)]
pub struct Stack {
    newest: Option<Rc<Node>>,
    /// What lies beneath them.
    pub base: Base,
}

impl Stack {
    /// One with no callers above `base`.
    pub fn new(base: Base) -> Self {
        Self { newest: None, base }
    }

    /// The callers, newest first.
    pub fn callers(&self) -> impl Iterator<Item = Frame> {
        self.nodes().map(|node| node.frame)
    }

    /// The callers, each with the place of its return address if that is known.
    pub(super) fn slots(&self) -> impl Iterator<Item = (Frame, &Cell<Slot>)> {
        self.nodes().map(|node| (node.frame, &node.slot))
    }

    /// The callers, each with the place at which its return address was last seen.
    pub(super) fn homes(&self) -> impl Iterator<Item = (Frame, &Cell<Option<u64>>)> {
        self.nodes().map(|node| (node.frame, &node.home))
    }

    /// For each caller, whether a signal has interrupted it.
    pub fn interruptions(&self) -> impl Iterator<Item = bool> {
        self.nodes().map(|node| node.interrupted)
    }

    /// The newest `count` callers, with `older` beneath them.
    pub(super) fn newest_upon(&self, count: usize, older: Self) -> Self {
        let newest: Vec<_> = self.nodes().take(count).collect();
        newest.into_iter().rev().fold(older, |Self { newest: older, base }, node| {
            let (slot, home) = (node.slot.clone(), node.home.clone());
            Self { newest: Some(Rc::new(Node { slot, home, older, ..*node })), base }
        })
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        std::iter::successors(self.newest.as_deref(), |node| node.older.as_deref())
    }

    /// Whether the newest caller was interrupted by a signal.
    pub(super) fn is_interrupted(&self) -> bool {
        self.newest.as_ref().is_some_and(|node| node.interrupted)
    }

    /// This stack with one more caller, which a signal may have `interrupted`.
    #[must_use]
    pub fn with(&self, frame: Frame, interrupted: bool) -> Self {
        Self {
            newest: Some(Rc::new(Node {
                frame,
                interrupted,
                slot: Cell::new(Slot::Unseen),
                home: Cell::new(None),
                older: self.newest.clone(),
            })),
            base: self.base,
        }
    }

    /// This stack with `new`, newest first, in the place of `old`.
    pub(super) fn replacing(&self, old: Frame, new: &[Frame]) -> Self {
        let Some((node, (_, older))) =
            self.nodes().zip(self.unwindings()).find(|(node, _)| node.frame == old)
        else {
            return self.clone();
        };
        let replaced = new.iter().rev().fold(older, |stack, frame| stack.with(*frame, node.interrupted));
        let newer: Vec<_> = self.nodes().take_while(|node| node.frame != old).collect();
        newer.iter().rev().fold(replaced, |stack, node| stack.with(node.frame, node.interrupted))
    }

    /// The newest caller, and the stack once it runs again.
    pub(super) fn split(&self) -> Option<(Frame, Self)> {
        let node = self.newest.as_ref()?;
        Some((node.frame, Self { newest: node.older.clone(), base: self.base }))
    }

    /// [`Stack::split`] for each caller in turn.
    pub(super) fn unwindings(&self) -> impl Iterator<Item = (Frame, Self)> + use<> {
        std::iter::successors(self.split(), |(_, older)| older.split())
    }
}
