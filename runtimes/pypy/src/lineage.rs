//! Works out the functions that a bridge really starts in.
//!
//! A bridge inherits the records that hold its guard's jump. But the optimiser lets a guard
//! share the state of an earlier one if no side effect lies between, and entering or leaving
//! a function is none (`optimizeopt/optimizer.py`, 7.3). The bridge then starts at the earlier
//! guard, and enters and leaves those functions again. Its records are out of step from there
//! to its end, and so are those of each bridge that comes out of it.
//!
//! How a trace ends gives its true depth at the start: a jump leaves only the root open, and
//! a return nothing. The ids are then those of the true stack at the guard, in the parent.

use alloc::boxed::Box;
use alloc::vec;
use core::cell::Cell;

use framecheck_core::{Address, Arch, Error, Line, Memory, Pc, Watched, straight_line};

use crate::block::{Block, Record};
use crate::codemap::Codemap;

/// Inherited functions above this depth are taken as they are written.
const LEVELS: usize = 32;
/// No chain of bridges is followed further than this.
const MOST_ANCESTORS: usize = 256;
/// The searches for one block's ancestors give up after this many reads. A codemap with 20,000
/// blocks of 40 records takes a million for each ancestor.
const MOST_READS: u32 = 1 << 25;
const SLOTS: usize = 1024;
/// Bytes in one read of code.
const CHUNK: usize = 512;

/// How to read a block's inherited records.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lineage {
    /// How many more there are than functions. One fewer stands for any shortfall.
    pub surplus: i64,
    /// The oldest functions, unless the records are right. An unknown one is 0.
    pub ids: Option<[u64; LEVELS]>,
    /// A function may be missing or misnamed.
    pub is_in_doubt: bool,
}

/// What has been worked out about bridges. That takes a search of the whole codemap, so keep
/// one of these for each thread that takes samples.
pub struct Bridges(Box<[Option<(u64, Lineage)>]>);

impl Bridges {
    /// An empty one. It never allocates again.
    pub fn new() -> Self {
        Self(vec![None; SLOTS].into())
    }

    pub(crate) fn lineage(
        &mut self,
        codemap: Codemap,
        memory: &dyn Memory,
        block: &Block,
    ) -> Result<Lineage, Error> {
        // Another block may come to have this address, and even the same `bytecode_info`.
        let mix = |hash: u64, value: u64| (hash ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
        let start = mix(mix(0, block.code.start.0), block.cookie());
        let key = block
            .inherited(memory)
            .try_fold(start, |key, it| it.map(|it| mix(mix(key, it.id), it.range.end.0)))?;
        Ok(match &mut self.0[key as usize % SLOTS] {
            Some((known, lineage)) if *known == key => *lineage,
            slot => slot.insert((key, Lineage::of(codemap, memory, block)?)).1,
        })
    }
}

impl Default for Bridges {
    fn default() -> Self {
        Self::new()
    }
}

impl Lineage {
    pub fn of(codemap: Codemap, memory: &dyn Memory, block: &Block) -> Result<Self, Error> {
        // No other backend records inlined functions.
        if block.port.abi.arch != Arch::X86_64 {
            return Ok(Self::default());
        }
        // The result is kept, so a search that has passed over unreadable code must not stand.
        let metered = Metered { memory, left: Cell::new(MOST_READS) };
        let memory = Watched::new(&metered);
        memory.vouch_for(Self::from_ancestors(codemap, &memory, block))?
    }

    fn from_ancestors(codemap: Codemap, memory: &dyn Memory, block: &Block) -> Result<Self, Error> {
        let mut guard = guard_of(codemap, memory, block)?;
        let own = Self::from_ending(memory, block, guard.is_some())?;
        let (mut ids, mut unnamed, mut is_in_doubt, mut oldest) =
            ([0; LEVELS], LEVELS, own.is_in_doubt, block.clone());
        for _ in 0..MOST_ANCESTORS {
            let Some((parent, jump)) = guard.take() else { break };
            guard = guard_of(codemap, memory, &parent)?;
            let lineage = Self::from_ending(memory, &parent, guard.is_some())?;
            let depth = lineage.depth(memory, &parent, jump)?;
            let entered =
                parent.holding(memory, jump).filter(|it| !it.as_ref().is_ok_and(|it| it.is_inherited));
            fill(ids.iter_mut().take(unnamed).skip(depth), entered)?;
            (unnamed, oldest) = (unnamed.min(depth), parent);
            is_in_doubt |= lineage.is_in_doubt;
        }
        fill(ids.iter_mut().take(unnamed), oldest.inherited(memory))?;
        let is_too_deep =
            own.surplus != 0 && block.record(memory, LEVELS as u64)?.is_some_and(|it| it.is_inherited);
        Ok(Self { ids: Some(ids), is_in_doubt: is_in_doubt || is_too_deep || guard.is_some(), ..own })
    }

    /// The surplus of `block`, from how many of its inherited records are open at its end.
    fn from_ending(memory: &dyn Memory, block: &Block, has_parent: bool) -> Result<Self, Error> {
        let (mut inherited, mut open, mut last_closed) = (0, 0, None::<Record>);
        for record in block.inherited(memory) {
            let record = record?;
            inherited += 1;
            open += i64::from(record.range.end == block.code.end);
            last_closed = last_closed.or((record.range.end < block.code.end).then_some(record));
        }
        if inherited == 1 && !has_parent {
            return Ok(Self::default());
        }
        let rest = |record: &Record| {
            straight_line(block.port.abi, memory, Pc::interrupted(record.range.end), block.code.end)
        };
        let surplus = match last_closed.as_ref().map(|record| (rest(record), record.after)) {
            // With none open, the root's record may have been closed by a function that had none.
            Some((Line { returns: true, calls, .. }, after))
                if open > 0 || (!calls && block.record(memory, after)?.is_none()) =>
            {
                open
            }
            _ => open - 1,
        };
        Ok(Self { surplus, ids: None, is_in_doubt: surplus < 0 || !has_parent })
    }

    /// How many of the functions that `block` starts in are still running at `address`. A trace
    /// that returns closes its root ahead of its stubs, though that function runs them too.
    pub fn depth(&self, memory: &dyn Memory, block: &Block, address: Address) -> Result<usize, Error> {
        let open = block
            .inherited(memory)
            .try_fold(0, |open, it| it.map(|it| open + i64::from(address < it.range.end)))?;
        Ok((open - self.surplus).max(1) as usize)
    }
}

/// Memory that can be read only so many times, which bounds loops within loops.
struct Metered<'a> {
    memory: &'a dyn Memory,
    left: Cell<u32>,
}

impl Memory for Metered<'_> {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), Error> {
        self.left.set(self.left.get().checked_sub(1).ok_or(Error::Metadata(address))?);
        self.memory.read(address, buffer)
    }
}

fn fill<'a>(
    ids: impl Iterator<Item = &'a mut u64>,
    records: impl Iterator<Item = Result<Record, Error>>,
) -> Result<(), Error> {
    ids.zip(records).try_for_each(|(id, record)| record.map(|record| *id = record.id))
}

/// The block that `bridge` comes out of, and the displacement of the guard's jump there.
/// Nothing points from one to the other, so it is sought wherever the records are those that
/// the bridge has inherited.
fn guard_of(
    codemap: Codemap,
    memory: &dyn Memory,
    bridge: &Block,
) -> Result<Option<(Block, Address)>, Error> {
    let id = |record: Result<Record, Error>| record.map(|record| record.id);
    let newest = bridge.inherited(memory).map(id).last().transpose()?;
    for block in codemap.blocks(memory).filter(|it| !it.as_ref().is_ok_and(|it| it.code == bridge.code)) {
        let block = block?;
        let is_guard = |jump| block.holding(memory, jump).map(id).eq(bridge.inherited(memory).map(id));
        let mut found = None;
        if newest.is_none() {
            found = jump_into(memory, block.code.start, block.code.end, bridge, &is_guard)?;
        }
        for record in block.records(memory) {
            let record = record?;
            if found.is_none() && Some(record.id) == newest {
                found = jump_into(memory, record.range.start, record.range.end, bridge, &is_guard)?;
            }
        }
        if let Some(jump) = found {
            return Ok(Some((block, jump)));
        }
    }
    Ok(None)
}

/// The 32-bit displacement of a conditional jump into `bridge`, between `start` and `end`.
/// This reads bytes, not instructions, so `is_guard` must confirm it.
fn jump_into(
    memory: &dyn Memory,
    start: Address,
    end: Address,
    bridge: &Block,
    is_guard: &dyn Fn(Address) -> bool,
) -> Result<Option<Address>, Error> {
    const LENGTH: usize = 6;
    let mut buffer = [0; CHUNK];
    for first in (start.0..end.0).step_by(CHUNK - LENGTH + 1) {
        let bytes = &mut buffer[..(end.0 - first).min(CHUNK as u64) as usize];
        memory.read(Address(first), bytes)?;
        for (at, &[escape, opcode, ref displacement @ ..]) in (first..).zip(bytes.array_windows::<LENGTH>()) {
            let target = (at + LENGTH as u64).wrapping_add_signed(i32::from_le_bytes(*displacement).into());
            if (escape, opcode >> 4) == (0x0f, 8)
                && bridge.code.contains(&Address(target))
                && is_guard(Address(at + 2))
            {
                return Ok(Some(Address(at + 2)));
            }
        }
    }
    Ok(None)
}
