//! The states at which paths meet, in memory that is set aside beforehand.

use alloc::vec;
use alloc::vec::Vec;

use super::state::State;
use crate::lift::Place;

/// An analysis that needs more blocks than this gives up.
const CAPACITY: usize = 4096;
const TABLE: usize = 4 * CAPACITY;

/// What a state is kept for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Paths meet here and go on.
    Join,
    /// The instruction that is asked about.
    Goal,
    /// A call that returns here.
    CallSite,
    /// A return to the address in the temporary register.
    Return,
    /// A jump to the entry of a function.
    TailCall,
    /// An indirect jump at which a convention states the frame.
    Exit,
    /// The same, for one that carries an exception.
    Throw,
}

pub(super) struct Block {
    pub place: Place,
    pub role: Role,
    pub state: State,
    pending: bool,
    bucket: usize,
}

/// The analysis has used up its instructions or blocks.
pub(super) struct Exhausted;

/// A hash table of blocks, and the list of those that must be run again.
pub(super) struct Blocks {
    blocks: Vec<Block>,
    /// Open addressing: an index into `blocks`, plus one.
    table: Vec<u16>,
    pending: Vec<u16>,
    /// Until the next [`Blocks::clear`], the latest block to change is the next to run.
    pub depth_first: bool,
}

impl Blocks {
    pub fn new() -> Self {
        Self {
            blocks: Vec::with_capacity(CAPACITY),
            table: vec![0; TABLE],
            pending: Vec::with_capacity(CAPACITY),
            depth_first: false,
        }
    }

    pub fn clear(&mut self) {
        for block in self.blocks.drain(..) {
            self.table[block.bucket] = 0;
        }
        self.pending.clear();
        self.depth_first = false;
    }

    /// The index of a block, or else the free bucket for it. The table is never
    /// more than a quarter full, so the search ends.
    fn find(&self, place: Place, role: Role) -> Result<usize, usize> {
        let mut bucket = place.address.0 as usize % TABLE;
        loop {
            let index = usize::from(self.table[bucket]).checked_sub(1).ok_or(bucket)?;
            if (self.blocks[index].place, self.blocks[index].role) == (place, role) {
                return Ok(index);
            }
            bucket = (bucket + 1) % TABLE;
        }
    }

    pub fn state(&self, place: Place, role: Role) -> Option<&State> {
        self.find(place, role).ok().map(|index| &self.blocks[index].state)
    }

    /// Notes that a path arrives at `place` in `state`.
    pub fn arrive(&mut self, place: Place, role: Role, state: &State) -> Result<(), Exhausted> {
        let index = match self.find(place, role) {
            Ok(index) if !self.blocks[index].state.join(state) => return Ok(()),
            Ok(index) => index,
            Err(_) if self.blocks.len() == CAPACITY => return Err(Exhausted),
            Err(bucket) => {
                self.blocks.push(Block { place, role, state: state.clone(), pending: false, bucket });
                self.table[bucket] = self.blocks.len() as u16;
                self.blocks.len() - 1
            }
        };
        if role == Role::Join && !core::mem::replace(&mut self.blocks[index].pending, true) {
            // Lowest address first: most branches go forwards, so a block then
            // seldom runs before all that leads to it.
            let runs_later = |other: &u16| {
                self.depth_first || self.blocks[usize::from(*other)].place.address > place.address
            };
            let at = self.pending.partition_point(runs_later);
            self.pending.insert(at, index as u16);
        }
        Ok(())
    }

    /// A block whose state has changed since it last ran.
    pub fn next_pending(&mut self) -> Option<(Place, State)> {
        let block = &mut self.blocks[usize::from(self.pending.pop()?)];
        block.pending = false;
        Some((block.place, block.state.clone()))
    }

    /// The blocks at which paths met.
    pub fn joins(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| block.role == Role::Join)
    }

    /// The blocks at which paths ended, in the order of their discovery.
    pub fn ends(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|block| block.role != Role::Join)
    }
}
