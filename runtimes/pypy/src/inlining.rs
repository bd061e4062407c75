//! The functions that run at one address of a block.

use core::ops::ControlFlow;

use framecheck_core::{Address, Error, Memory};

use crate::block::Block;
use crate::lineage::Lineage;

/// The tree is read from its root, so each pass can turn only this many functions around.
const BATCH: usize = 64;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Function {
    pub id: u64,
    /// The loop's trace began in it.
    pub is_root: bool,
    /// Where its part of the block ends.
    pub end: Address,
}

impl Lineage {
    fn oldest_first(
        &self,
        memory: &dyn Memory,
        block: &Block,
        address: Address,
        visit: &mut dyn FnMut(Function),
    ) -> Result<(), Error> {
        let inherited =
            |level| Ok::<_, Error>(block.record(memory, level)?.filter(|record| record.is_inherited));
        for level in 0..self.depth(memory, block, address)? {
            let id = match self.ids.as_ref().and_then(|ids| ids.get(level)) {
                Some(id) => *id,
                None => inherited(level as u64)?.map_or(0, |record| record.id),
            };
            let closing = (level as u64).checked_add_signed(self.surplus).map_or(Ok(None), inherited)?;
            visit(Function {
                id,
                is_root: level == 0,
                end: closing.map_or(block.code.end, |it| it.range.end),
            });
        }
        for record in block.holding(memory, address) {
            let record = record?;
            if !record.is_inherited {
                visit(Function { id: record.id, is_root: false, end: record.range.end });
            }
        }
        Ok(())
    }

    /// Visits the Python functions that run at `address`, newest first, however many there are.
    pub fn functions(
        &self,
        memory: &dyn Memory,
        block: &Block,
        address: Address,
        visit: &mut dyn FnMut(Function) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, Error> {
        let (mut ring, mut left) = ([Function::default(); BATCH], usize::MAX);
        while left > 0 {
            let mut depth = 0;
            self.oldest_first(memory, block, address, &mut |function| {
                if function.id != 0 && depth < left {
                    ring[depth % BATCH] = function;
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
