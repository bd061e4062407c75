//! The codemap: a node of a skiplist for each block, and the code that adds and removes one.
//!
//! The layout is that of `llsupport/src/{skiplist,codemap}.c`, and the records are those of
//! `llsupport/codemap.py`.

use super::memory::{FOREIGN_ID, WILD};
use super::unit::{Kind, Unit};
use crate::emit::{Label, Masm, Op, Operand, Test};

/// With what a block comes and goes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Owner {
    /// The function, if `compile` and `free` act on it.
    pub function: Option<usize>,
    /// The guard that must fail before it is compiled.
    pub guard: Option<usize>,
}

/// A function, and the range of a block in which it runs.
struct Record {
    id: u32,
    start: Label,
    /// With the number of records up to the end of its subtree.
    stop: Option<(Label, usize)>,
}

/// A loop or a bridge.
pub(super) struct Block {
    pub owner: Owner,
    /// The GC table, from its last word back.
    pub table: Vec<u32>,
    /// Where that ends.
    pub entry: Label,
    /// The table may be out of the reach of a load on ARM.
    pub is_long: bool,
    /// Its node, and the payload in that.
    pub node: (u32, u32),
    records: Vec<Record>,
    open: Vec<usize>,
}

impl Block {
    /// `SKIPLIST_HEIGHT`.
    pub const HEIGHT: usize = 8;

    pub fn new(owner: Owner, entry: Label, is_long: bool) -> Self {
        Self { owner, table: Vec::new(), entry, is_long, node: (0, 0), records: Vec::new(), open: Vec::new() }
    }

    pub fn enter_portal_frame(&mut self, id: u32, start: Label) {
        self.open.push(self.records.len());
        self.records.push(Record { id, start, stop: None });
    }

    pub fn leave_portal_frame(&mut self, stop: Label) {
        if let Some(index) = self.open.pop() {
            self.records[index].stop = Some((stop, self.records.len()));
        }
    }
}

/// Heights for the nodes that are there at first, and for those that are added. The latter are
/// mostly tall, since only a node with several links can be half in the list.
const HEIGHTS: [[usize; 7]; 2] = [[1, 2, 1, 3, 1, 8, 1], [4, 8, 2, 1, 6, 3, 5]];

impl Unit<'_> {
    /// The block that is being added to.
    pub fn block(&mut self) -> &mut Block {
        let piece = self.piece();
        match &mut self.pieces[piece].kind {
            Kind::Block(block) => block,
            _ => unreachable!("only traces have tables and records"),
        }
    }

    pub fn is_there_at_first(&self, owner: Owner) -> bool {
        owner.guard.is_none() && owner.function.is_none_or(|function| self.starts_compiled(function))
    }

    /// Allocates every node, and links those of the blocks that are there at first.
    pub fn write_codemap(&mut self) {
        let (mut counts, mut linked) = ([0; 2], Vec::new());
        for piece in 0..self.pieces.len() {
            let Kind::Block(block) = &self.pieces[piece].kind else { continue };
            let is_late = !self.is_there_at_first(block.owner);
            let (heights, count) = (HEIGHTS[usize::from(is_late)], &mut counts[usize::from(is_late)]);
            let (key, height) =
                (self.address(self.pieces[piece].frames.start), heights[*count % heights.len()]);
            *count += 1;
            let (size, info) = self.bytecode_info(piece, block);
            let (node, payload) = self.add_node(key, height, size, &info);
            if is_late {
                self.spoil(node, key, height, *count);
            } else {
                linked.push((key, node, height));
            }
            if let Kind::Block(block) = &mut self.pieces[piece].kind {
                block.node = (node, payload);
            }
        }
        linked.sort_unstable();
        for level in 0..Block::HEIGHT {
            let (link, mut next) = ((2 + level as u32) * self.m.word as u32, 0);
            for &(_, node, _) in linked.iter().rev().filter(|(.., height)| level < *height) {
                self.heap.set(node + link, &[std::mem::replace(&mut next, node)]);
            }
            self.data.set(self.codemap_head + link, &[next]);
        }
    }

    /// The size of a block, and its records. Those that are still open stop at its end.
    fn bytecode_info(&self, piece: usize, block: &Block) -> (u32, Vec<u32>) {
        let frames = &self.pieces[piece].frames;
        let offset =
            |label| self.draft.map_or(0, |it| it.code.address(label) - it.code.address(frames.start)) as u32;
        let words = block.records.iter().flat_map(|record| {
            let (stop, skip) = record.stop.unwrap_or((frames.end, block.records.len()));
            [record.id, offset(record.start), offset(stop), 4 * skip as u32]
        });
        (offset(frames.end), words.collect())
    }

    /// Returns the node and its payload, which are one allocation.
    fn add_node(&mut self, key: u32, height: usize, size: u32, info: &[u32]) -> (u32, u32) {
        let records = self.heap.add(info);
        let node = self.heap.add(&vec![0; 2 + height]);
        let payload = self.heap.reserve(8);
        self.heap.write(payload, &[size, info.len() as u32].map(u32::to_le_bytes).concat());
        self.heap.add(&[records]);
        self.heap.set(node, &[key, payload]);
        (node, payload)
    }

    /// Leaves in a node what `malloc` might: wild pointers, and pointers to a freed node that
    /// claims all the code above `key`.
    fn spoil(&mut self, node: u32, key: u32, height: usize, seed: usize) {
        let size = 1 << 24;
        let (stale, _) = self.add_node(key + 1, Block::HEIGHT, size, &[FOREIGN_ID, 0, size, 4]);
        let links = (0..height).map(|level| if (level + seed).is_multiple_of(2) { WILD } else { stale });
        self.heap.set(node, &Vec::from_iter([WILD; 2].into_iter().chain(links)));
    }

    /// `pypy_jit_codemap_add`, for a node, its key and its payload.
    pub fn generate_codemap_add(&mut self) {
        let ([node, key, payload, next], [level, _, links_end, ..]) = (self.m.args, self.m.kept);
        self.store(key, node, 0);
        self.store(payload, node, self.m.word);
        self.mov(links_end, payload);
        self.emit(Op::Subtract { to: links_end, right: node });
        self.descend(|unit, advance, down| {
            let (link, own) = (payload, unit.m.ip);
            unit.emit(Op::Branch(Test::AtMost, advance));
            unit.branch(links_end, Test::AtMost, Operand::Register(level), down);
            unit.sum(own, node, level);
            unit.store(next, own, 0);
            unit.store(node, link, 0);
        });
    }

    /// `pypy_jit_codemap_del`, for a key. The list may not have it.
    pub fn generate_codemap_del(&mut self) {
        let ([found, _, link, next], level) = (self.m.args, self.m.kept[0]);
        let nothing = self.heap.add(&[0; 2]);
        self.emit(Op::Constant { to: found, value: nothing });
        self.descend(|unit, advance, down| {
            unit.emit(Op::Branch(Test::Above, down));
            unit.emit(Op::Branch(Test::NotEqual, advance));
            unit.mov(found, next);
            unit.sum(next, found, level);
            unit.load(next, next, 0);
            unit.store(next, link, 0);
        });
        // As `free` does.
        self.emit(Op::Constant { to: next, value: WILD });
        self.store(next, found, 0);
        self.store(next, found, self.m.word);
    }

    /// Walks the list from its top level down, for the key in the second argument. `at_link`
    /// finds the address of a link and its value in the last two, its offset in the first kept
    /// register, and the next key compared. It is given the ways along and down.
    fn descend(&mut self, at_link: impl FnOnce(&mut Self, Label, Label)) {
        let ([_, key, link, next], [level, current, ..], word) = (self.m.args, self.m.kept, self.m.word);
        let (next_key, beyond_all) = (self.m.ip, self.heap.add(&[u32::MAX]));
        self.emit(Op::Constant { to: level, value: (1 + Block::HEIGHT as u32) * word as u32 });
        self.emit(Op::Constant { to: next, value: self.codemap_head });
        let (advance, down) = (self.program.here(), self.program.new_label());
        self.mov(current, next);
        let look = self.program.here();
        self.sum(link, current, level);
        self.load(next, link, 0);
        self.emit(Op::Constant { to: next_key, value: beyond_all });
        self.emit(Op::Compare(next, Operand::Number(0)));
        self.emit(Op::Select { test: Test::NotEqual, to: next_key, from: next });
        self.load(next_key, next_key, 0);
        self.emit(Op::Compare(next_key, Operand::Register(key)));
        at_link(self, advance, down);
        self.emit(Op::Label(down));
        self.add(level, level, -word);
        self.branch(level, Test::Above, Operand::Number(word as u32), look);
    }
}
