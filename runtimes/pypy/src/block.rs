//! One loop or bridge, and its records as PyPy wrote them (`llsupport/codemap.py`, 7.3).
//!
//! `bytecode_info` is a tree in pre-order. A record is four words: the id of a code object,
//! the start and end of its range in the block, and the index of the word after its subtree.
//! The records that start at 0 are *inherited*: a loop's root, or the stack at a bridge's guard.
//! No other does, since a loop opens with its prologue and a bridge with a check of the frame's depth.

use core::ops::Range;

use framecheck_core::{Address, Error, Memory};

use crate::port::Port;

/// Words in a record.
const RECORD: u64 = 4;
/// A trace has at most 32,768 operations, and a loop holds it twice.
const MOST_RECORDS: u64 = 1 << 16;

/// A loop or a bridge.
#[derive(Clone, Debug)]
pub struct Block {
    /// Its constants, its code, its slow paths and its guards' stubs.
    pub code: Range<Address>,
    pub(crate) port: Port,
    info: Address,
    records: u64,
}

/// A function's part of a block.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    /// Zero for a loop that runs no Python code of its own, and for a stand-in for a loop.
    pub id: u64,
    pub range: Range<Address>,
    pub is_inherited: bool,
    /// The number of the first record after those inside it.
    pub after: u64,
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
        Ok(Self { code: start..start.offset((sizes as u32).into())?, port, info, records: words / RECORD })
    }

    /// Tells it from most blocks that had its address before.
    pub(crate) fn cookie(&self) -> u64 {
        self.info.0 ^ self.records.rotate_right(16)
    }

    /// The id in its first record. For a loop, that is the function in which the trace began.
    ///
    /// # Errors
    /// Fails if the record is unreadable or malformed.
    pub fn first_id(&self, memory: &dyn Memory) -> Result<Option<u64>, Error> {
        Ok(self.record(memory, 0)?.map(|record| record.id))
    }

    pub(crate) fn record(&self, memory: &dyn Memory, number: u64) -> Result<Option<Record>, Error> {
        if number >= self.records {
            return Ok(None);
        }
        let at = self.info.offset((number * RECORD * self.port.word()).cast_signed())?;
        let [id, start, stop, skip] = self.port.words(memory, at)?;
        let (base, after) = (self.code.start.0, skip / RECORD);
        if start > stop
            || stop > self.code.end.0 - base
            || skip % RECORD != 0
            || !(number + 1..=self.records).contains(&after)
        {
            return Err(Error::Metadata(self.code.start));
        }
        Ok(Some(Record {
            id,
            range: Address(base + start)..Address(base + stop),
            is_inherited: start == 0,
            after,
        }))
    }

    /// The records from the first on, as far as `next` leads. It gives the number to go on at.
    fn follow<'a>(
        &'a self,
        memory: &'a dyn Memory,
        next: impl Fn(u64, &Record) -> Option<u64> + 'a,
    ) -> impl Iterator<Item = Result<Record, Error>> + 'a {
        let mut number = Some(0);
        core::iter::from_fn(move || {
            let own = number.take()?;
            Some(self.record(memory, own).transpose()?.inspect(|record| number = next(own, record)))
        })
    }

    pub(crate) fn records<'a>(
        &'a self,
        memory: &'a dyn Memory,
    ) -> impl Iterator<Item = Result<Record, Error>> + 'a {
        self.follow(memory, |number, _| Some(number + 1))
    }

    /// Oldest first.
    pub(crate) fn inherited<'a>(
        &'a self,
        memory: &'a dyn Memory,
    ) -> impl Iterator<Item = Result<Record, Error>> + 'a {
        self.records(memory).take_while(|record| record.as_ref().map_or(true, |record| record.is_inherited))
    }

    /// The records that hold `address`, oldest first.
    pub(crate) fn holding<'a>(
        &'a self,
        memory: &'a dyn Memory,
        address: Address,
    ) -> impl Iterator<Item = Result<Record, Error>> + 'a {
        let path = self.follow(memory, move |number, record| {
            (record.range.start <= address).then_some(if address < record.range.end {
                number + 1
            } else {
                record.after
            })
        });
        path.filter(move |record| record.as_ref().map_or(true, |record| record.range.contains(&address)))
    }
}
