//! The skiplist of code blocks (`llsupport/src/skiplist.c` and `codemap.c`, 7.3).
//!
//! A node is a key, a pointer to its payload, and one link for each of its levels.
//! PyPy links a new node in from its top level down, and writes each of the node's own
//! links only then. So at any stop one node may be reachable whose lower links are junk.

use core::ops::Range;

use framecheck_core::{Address, Error, Memory};

use crate::block::Block;
use crate::port::Port;
use crate::search;

const LEVELS: u64 = 8;
/// Words ahead of a node's links.
const HEADER: u64 = 2;
/// No search passes more nodes than this on one level. They would take over 100 MiB of code.
const MOST_NODES: u32 = 1 << 20;
/// Level by level, a search expects to pass three nodes, and passes this many once in 10^8.
const MOST_BETWEEN: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Codemap {
    port: Port,
    /// `jit_codemap_head`.
    head: Address,
}

/// The last node on some level whose key is not above the address, and the one before it.
#[derive(Clone, Copy)]
struct Cursor {
    node: Address,
    key: u64,
    before: Option<Address>,
}

impl Codemap {
    /// Finds the head in `data`. It is all zeros until something has been compiled.
    pub fn find(port: Port, memory: &dyn Memory, data: &Range<Address>) -> Option<Self> {
        let as_head = |head, words: [u64; 3]| match words {
            [0, 0, first] if first != 0 => {
                (Self { port, head }.starts_with(memory, Address(first)) == Ok(true)).then_some(head)
            }
            _ => None,
        };
        search::confirmed(|| search::from_the_end(port, memory, data, as_head))
            .map(|head| Self { port, head })
    }

    /// Whether `first` is a node, and the head leads to it on each of its levels.
    fn starts_with(self, memory: &dyn Memory, first: Address) -> Result<bool, Error> {
        let [key, payload] = self.port.words(memory, first)?;
        let height = (payload.wrapping_sub(first.0) / self.port.word()).wrapping_sub(HEADER);
        if !(1..=LEVELS).contains(&height) || payload % self.port.word() != 0 {
            return Ok(false);
        }
        for level in 0..LEVELS {
            if (self.next(memory, self.head, level)? == Some(first)) != (level < height) {
                return Ok(false);
            }
        }
        memory.unsigned(Address(key), 1)?;
        let block = Block::read(self.port, memory, first)?;
        block.record(memory, 0).map(|_| !block.code.is_empty())
    }

    fn next(self, memory: &dyn Memory, node: Address, level: u64) -> Result<Option<Address>, Error> {
        self.port.link(memory, node, HEADER + level)
    }

    /// Every block, in order.
    pub fn blocks(self, memory: &dyn Memory) -> impl Iterator<Item = Result<Block, Error>> {
        let after = move |node| self.next(memory, node, 0).transpose();
        let nodes = core::iter::successors(after(self.head), move |node| after(node.ok()?));
        let mut latest = Address(0);
        nodes.map(move |node| {
            let block = Block::read(self.port, memory, node?)?;
            let is_in_order = core::mem::replace(&mut latest, block.code.start) < latest;
            if is_in_order { Ok(block) } else { Err(Error::Metadata(latest)) }
        })
    }

    /// The block that holds the byte at `address`.
    pub fn block_at(self, memory: &dyn Memory, address: Address) -> Result<Option<Block>, Error> {
        let head = Cursor { node: self.head, key: 0, before: None };
        let last = match self.descend(memory, head, address) {
            Some(last) => last,
            // The lowest level is whole at every instruction.
            None => self.advance(memory, head, 0, address)?,
        };
        let block =
            (last.node != self.head).then(|| Block::read(self.port, memory, last.node)).transpose()?;
        Ok(block.filter(|block| block.code.contains(&address)))
    }

    /// Searches from the top, or gives up if it meets a node that is half linked.
    fn descend(self, memory: &dyn Memory, mut at: Cursor, address: Address) -> Option<Cursor> {
        for level in (0..LEVELS).rev() {
            if let Some(before) = at.before {
                at.before = Some(self.just_before(memory, before, at.node, level)?);
            }
            at = self.advance(memory, at, level, address).ok()?;
        }
        Some(at)
    }

    /// Follows `level` from `from` to `node`. Both are on the level above, and at most one is
    /// half linked. If `from` is whole, arriving shows that `node` is on this level. If it is
    /// not, then `node` is whole.
    fn just_before(
        self,
        memory: &dyn Memory,
        mut from: Address,
        node: Address,
        level: u64,
    ) -> Option<Address> {
        for _ in 0..MOST_BETWEEN {
            match self.next(memory, from, level).ok()?? {
                next if next == node => return Some(from),

                next => from = next,
            }
        }
        None
    }

    fn advance(
        self,
        memory: &dyn Memory,
        mut at: Cursor,
        level: u64,
        address: Address,
    ) -> Result<Cursor, Error> {
        for _ in 0..MOST_NODES {
            let Some(node) = self.next(memory, at.node, level)? else { return Ok(at) };
            match self.port.read(memory, node, 0)? {
                key if key > address.0 => return Ok(at),
                key if key > at.key => at = Cursor { node, key, before: Some(at.node) },
                _ => break,
            }
        }
        Err(Error::Metadata(address))
    }
}
