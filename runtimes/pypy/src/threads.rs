//! Threads and their shadow stacks (`translator/c/src/threadlocal.c` and
//! `rlib/rvmprof/src/vmprof_stack.h`, 7.3).
//!
//! Each thread has a block in a ring: `ready`, `stack_end`, `prev`, `next`, then fields whose
//! order each build chooses. One of those leads to the thread's newest shadow stack entry.

use core::ops::Range;

use framecheck_core::{Address, Error, Memory};

use crate::port::Port;
use crate::search;

const READY_IN_HEAD: u32 = u32::MAX;
const READY_IN_THREAD: u32 = 42;
/// The words of a block among which `vmprof_tl_stack` is sought.
const FIELDS: Range<u64> = 4..32;
/// Linux has no more threads than this.
const MOST_THREADS: usize = 1 << 22;
/// A stack of 1 GiB has room for fewer Python frames than this.
const MOST_ENTRIES: u32 = 1 << 22;
/// `stack_end` is the highest stack pointer at any check for overflow, so a thread that has
/// returned from all such checks may be this far above it.
const ABOVE_STACK_END: u64 = 16 << 10;
/// No heap lies within this many bytes below a stack pointer.
const GUARD: u64 = 4096;

pub(crate) const CODE_TAG: u64 = 1;
pub(crate) const JITTED_TAG: u64 = 3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Threads {
    port: Port,
    /// `linkedlist_head`.
    head: Address,
    /// The index of `vmprof_tl_stack` in a block.
    field: u64,
}

/// A thread that PyPy knows.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    port: Port,
    /// Its `vmprof_tl_stack`.
    slot: Address,
    stack_end: u64,
}

/// An entry of a shadow stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// The interpreter has begun this code object.
    Code(u64),
    /// A JIT frame, which holds the entry at this address.
    Jitted(Address),
    /// It has a tag that no walker acts on.
    Other,
}

impl Threads {
    /// Finds the ring in `data`. That takes a thread which is running Python code.
    pub fn find(port: Port, memory: &dyn Memory, data: &Range<Address>) -> Option<Self> {
        let as_head = |head: Address, [ready, stack_end, prev]: [u64; 3]| {
            let is_ring = || {
                ready as u32 == READY_IN_HEAD
                    && stack_end == 0
                    && port.read(memory, Address(prev), 3) == Ok(head.0)
            };
            let leads_to_stacks = |&field: &u64| Self { port, head, field }.has_shadow_stacks(memory);
            is_ring().then(|| Some((head, { FIELDS }.find(leads_to_stacks)?)))
        };
        let (head, field) = search::confirmed(|| search::from_the_end(port, memory, data, as_head)?)?;
        Some(Self { port, head, field })
    }

    fn has_shadow_stacks(self, memory: &dyn Memory) -> bool {
        let is_known = |entry| match entry {
            Ok(Entry::Code(id)) => id % 4 == 0,
            other => matches!(other, Ok(Entry::Jitted(_))),
        };
        self.each(memory).any(|thread| {
            let mut entries = thread.entries(memory, Address(u64::MAX)).peekable();
            entries.peek().is_some() && entries.all(is_known)
        })
    }

    /// Threads that come and go meanwhile may cut it short.
    fn each(self, memory: &dyn Memory) -> impl Iterator<Item = Thread> {
        let (port, mut cycle) = (self.port, Cycle::default());
        let mut next = port.read(memory, self.head, 3).map_or(self.head, Address);
        let blocks = core::iter::from_fn(move || {
            let block = Some(next).filter(|block| *block != self.head && !cycle.returns_to(*block))?;
            let [ready, stack_end, _, after] = port.words(memory, block).ok()?;
            next = Address(after);
            let slot = block.offset((self.field * port.word()).cast_signed()).ok()?;
            Some((ready as u32 == READY_IN_THREAD).then_some(Thread { port, slot, stack_end }))
        });
        blocks.take(MOST_THREADS).flatten()
    }

    /// The thread whose frames lie in `stack`.
    pub fn on(self, memory: &dyn Memory, stack: &Range<Address>) -> Option<Thread> {
        let ends = stack.start.0.saturating_sub(ABOVE_STACK_END)..=stack.end.0;
        self.each(memory).filter(|it| ends.contains(&it.stack_end)).max_by_key(|it| it.stack_end)
    }

    /// The thread whose stack holds `sp`, given that some thread's does.
    pub fn above(self, memory: &dyn Memory, sp: Address) -> Option<Thread> {
        self.each(memory).filter(|it| it.stack_end >= sp.0).min_by_key(|it| it.stack_end)
    }
}

impl Thread {
    /// Its shadow stack, newest first. An entry is `next`, `value` and `kind`.
    ///
    /// Only a JIT frame's is on the machine stack, which is in use down to `sp`. Anything else there
    /// is what a switch of greenlets has copied over one.
    pub(crate) fn entries(
        self,
        memory: &dyn Memory,
        sp: Address,
    ) -> impl Iterator<Item = Result<Entry, Error>> + Clone {
        let (lowest, highest) = (sp.0.saturating_sub(GUARD), self.stack_end);
        let (mut next, mut cycle) = (self.port.link(memory, self.slot, 0).transpose(), Cycle::default());
        core::iter::from_fn(move || {
            Some(next.take()?.and_then(|address| {
                if cycle.returns_to(address) || cycle.steps > MOST_ENTRIES {
                    return Err(Error::Metadata(address));
                }
                let [older, value, kind] = self.port.words(memory, address)?;
                let entry = match kind {
                    JITTED_TAG => Entry::Jitted(address),
                    _ if (lowest..highest).contains(&address.0) => return Err(Error::Metadata(address)),
                    CODE_TAG => Entry::Code(value),
                    _ => Entry::Other,
                };
                next = (older != 0).then_some(Ok(Address(older)));
                Ok(entry)
            }))
        })
    }
}

/// Notices a list that runs in a circle, by Brent's method.
#[derive(Clone, Copy, Default)]
struct Cycle {
    steps: u32,
    mark: Option<Address>,
}

impl Cycle {
    fn returns_to(&mut self, node: Address) -> bool {
        let is_marked = self.mark == Some(node);
        self.steps = self.steps.saturating_add(1);
        if self.steps.is_power_of_two() {
            self.mark = Some(node);
        }
        is_marked
    }
}
