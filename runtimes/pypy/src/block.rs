//! One loop or bridge, and what is inlined where in it (`llsupport/codemap.py`, 7.3).
//!
//! `bytecode_info` is a tree in pre-order. A record is four words: the id of a code object,
//! the start and end of its range in the block, and the index of the word after its subtree.

use core::ops::{ControlFlow, Range};

use framecheck_core::{Address, Error, Memory};

use crate::port::Port;

/// Words in a record.
const RECORD: u64 = 4;
/// A trace has at most 32,768 operations, and a loop holds it twice.
const MOST_RECORDS: u64 = 1 << 16;
/// The tree is read from its root, so each pass can turn only this many records around.
const BATCH: usize = 64;

/// A loop or a bridge.
#[derive(Clone, Debug)]
pub struct Block {
    /// Its constants, its code, its slow paths and its guards' stubs.
    pub code: Range<Address>,
    port: Port,
    info: Address,
    words: u64,
}

/// A function that runs in some part of a block.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Record {
    /// Zero for a loop that runs no Python code of its own, and for a stand-in for a loop.
    pub id: u64,
    /// The trace began in it.
    pub is_root: bool,
    /// Where its part ends.
    pub end: Address,
}

impl Block {
    /// Reads the payload of a skiplist's `node`: two 32-bit sizes, then a pointer.
    pub(crate) fn read(port: Port, memory: &dyn Memory, node: Address) -> Result<Self, Error> {
        let [key, payload] = port.words(memory, node)?;
        let sizes = memory.unsigned(Address(payload), 8)?;
        let info = Address(port.read(memory, Address(payload).offset(8)?, 0)?);
        let (start, words) = (Address(key), sizes >> 32);
        if words % RECORD != 0 || words > RECORD * MOST_RECORDS {
            return Err(Error::Metadata(start));
        }
        Ok(Self { code: start..start.offset((sizes as u32).into())?, port, info, words })
    }

    /// Whether it has a root whose range lies within it.
    pub(crate) fn is_sound(&self, memory: &dyn Memory) -> Result<bool, Error> {
        let [_, start, stop, skip] = self.record(memory, 0)?;
        Ok(start < stop
            && stop <= self.code.end.0 - self.code.start.0
            && (RECORD..=self.words).contains(&skip))
    }

    /// Tells it from most blocks that had its address before.
    pub(crate) fn cookie(&self) -> u64 {
        self.info.0 ^ self.words.rotate_right(24)
    }

    /// The id of the function that the trace began in, unless that is 0.
    ///
    /// # Errors
    /// Fails if the record is unreadable.
    pub fn root(&self, memory: &dyn Memory) -> Result<Option<u64>, Error> {
        let id = (self.words > 0).then(|| self.record(memory, 0)).transpose()?.map(|[id, ..]| id);
        Ok(id.filter(|id| *id != 0))
    }

    fn record(&self, memory: &dyn Memory, index: u64) -> Result<[u64; 4], Error> {
        self.port.words(memory, self.info.offset((index * self.port.word()).cast_signed())?)
    }

    /// Visits the records that hold `address`, oldest first. A trace that returns closes
    /// its root ahead of its stubs, though that function runs them too.
    fn oldest_first(
        &self,
        memory: &dyn Memory,
        address: Address,
        visit: &mut dyn FnMut(Record),
    ) -> Result<(), Error> {
        let (offset, mut index) = (address.0.wrapping_sub(self.code.start.0), 0);
        while index < self.words {
            let [id, start, stop, skip] = self.record(memory, index)?;
            if start > offset && index > 0 {
                break;
            } else if skip <= index || skip > self.words || skip % RECORD != 0 {
                return Err(Error::Metadata(address));
            }
            if id != 0 && (offset < stop || index == 0) {
                visit(Record {
                    id,
                    is_root: index == 0,
                    end: Address(self.code.start.0.saturating_add(stop)),
                });
            }
            index = if offset < stop { index + RECORD } else { skip };
        }
        Ok(())
    }

    /// Visits the functions that run at `address`, newest first, however many there are.
    pub(crate) fn functions(
        &self,
        memory: &dyn Memory,
        address: Address,
        visit: &mut dyn FnMut(Record) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, Error> {
        let (mut ring, mut left) = ([Record::default(); BATCH], usize::MAX);
        while left > 0 {
            let mut depth = 0;
            self.oldest_first(memory, address, &mut |record| {
                if depth < left {
                    ring[depth % BATCH] = record;
                    depth += 1;
                }
            })?;
            left = depth.saturating_sub(BATCH);
            if (left..depth).rev().try_for_each(|level| visit(ring[level % BATCH])).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
