//! Gives each piece its address.
//!
//! All code is assembled as one run, the library's first. That run is the *home* by which the
//! witness knows the generated pieces. They are position-independent, and run elsewhere.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use framecheck_recording::{Arch, Instruction};

use super::unit::{Kind, Piece, Unit};
use crate::elf::{Bases, CODE_ADDRESS, HEAP_ADDRESS, instructions};
use crate::emit::{Assembled, Label, assemble};
use crate::{Note, Placement};

/// Code is copied in words, and blocks are given room for that.
fn alignment(arch: Arch) -> u64 {
    if arch == Arch::X86_64 { 16 } else { arch.word() as u64 }
}

pub(super) struct Layout {
    pub code: Assembled,
    bases: Bases,
    /// Where the library's code ends.
    pub text_end: u64,
    /// The generated pieces, by the start of their homes.
    placed: BTreeMap<u64, Placement>,
    /// The bytes that those take.
    size: u64,
}

impl Layout {
    pub fn home(&self, piece: &Piece) -> Range<u64> {
        self.code.address(piece.frames.start)..self.code.address(piece.frames.end)
    }

    pub fn placement(&self, piece: &Piece) -> Placement {
        self.placed[&self.home(piece).start].clone()
    }

    fn locate(&self, home: u64) -> u64 {
        self.placed.range(..=home).next_back().and_then(|(_, it)| it.address_of(home)).unwrap_or(home)
    }

    /// Where the instruction at `label` runs.
    pub fn address(&self, label: Label) -> u64 {
        self.locate(self.code.address(label))
    }

    /// Where the instruction ahead of `label` ends.
    pub fn after(&self, label: Label) -> u64 {
        self.locate(self.code.address(label) - 1) + 1
    }

    pub fn bytes(&self, home: &Range<u64>) -> &[u8] {
        &self.code.bytes[(home.start - self.bases.text) as usize..(home.end - self.bases.text) as usize]
    }

    /// The notes that start in `home`.
    pub fn notes(&self, home: &Range<u64>) -> &[Note] {
        let index = |address| self.code.notes.partition_point(|note| note.address < address);
        &self.code.notes[index(home.start)..index(home.end)]
    }

    pub fn instructions(&self, placement: &Placement) -> impl Iterator<Item = Instruction> {
        instructions(self.notes(&placement.home))
            .filter_map(|it| Some(Instruction { address: placement.address_of(it.address)?, ..it }))
    }

    /// The memory for generated code, as the run finds it.
    pub fn first_code(&self, placements: &[Placement]) -> Vec<u8> {
        let mut code = vec![0; self.size as usize];
        for Placement { home, address, .. } in placements.iter().filter(|it| it.from.is_none()) {
            let bytes = self.bytes(home);
            code[(address - self.bases.code) as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        code
    }

    /// The instructions in that.
    pub fn first_instructions(&self, placements: &[Placement]) -> Vec<Instruction> {
        let mut all: Vec<Instruction> = Vec::new();
        for placement in placements.iter().filter(|it| it.from.is_none()) {
            all.retain(|it| placement.home_of(it.address).is_none());
            all.extend(self.instructions(placement));
        }
        all.sort_by_key(|it| it.address);
        all
    }
}

impl Unit<'_> {
    pub fn lay_out(&mut self) -> Result<Layout, String> {
        let (library, generated): (Vec<_>, Vec<_>) =
            self.pieces.iter().partition(|it| matches!(it.kind, Kind::C));
        self.program.arrange(library.iter().chain(&generated).flat_map(|piece| piece.parts.concat()));
        let code =
            assemble(self.m.arch, &self.program, self.case.bases.text).map_err(|error| error.to_string())?;
        let text_end = library.last().map_or(self.case.bases.text, |piece| code.address(piece.frames.end));
        let mut layout =
            Layout { code, bases: self.case.bases.clone(), text_end, placed: BTreeMap::new(), size: 0 };
        self.place_blocks(&mut layout);
        for piece in generated {
            if let Kind::Patch(over) = piece.kind {
                let (home, address) = (layout.home(piece), layout.address(over));
                layout.placed.insert(home.start, Placement { home, address, from: None });
            }
        }
        // The heap holds a template for each block.
        if layout.size > (HEAP_ADDRESS - CODE_ADDRESS) / 4 {
            return Err("its traces need too much memory".into());
        }
        Ok(layout)
    }

    /// A loop and its bridges follow each other. Those of functions that take turns at one
    /// address start together, and other pieces come in the order in which they were made.
    fn place_blocks(&self, layout: &mut Layout) {
        let (mut rooms, mut room_of, mut used) = (Vec::new(), HashMap::new(), HashMap::new());
        let mut offsets = Vec::new();
        for piece in &self.pieces {
            let family = match &piece.kind {
                Kind::Block(block) => block.owner.function,
                Kind::Stub => None,
                Kind::C | Kind::Patch(_) => continue,
            };
            let first = family.map(|function| self.case.functions[function].reuses.unwrap_or(function));
            let room = first.map_or(rooms.len(), |first| *room_of.entry(first).or_insert(rooms.len()));
            rooms.resize(rooms.len().max(room + 1), 0);
            let (home, end) = (layout.home(piece), used.entry((room, family)).or_insert(0));
            offsets.push((home.clone(), room, *end));
            *end += (home.end - home.start).next_multiple_of(alignment(self.m.arch));
            rooms[room] = rooms[room].max(*end);
        }
        let starts = Vec::from_iter(rooms.iter().map(|size| {
            layout.size += size;
            self.case.bases.code + layout.size - size
        }));
        for (home, room, offset) in offsets {
            layout.placed.insert(home.start, Placement { home, address: starts[room] + offset, from: None });
        }
    }

    /// All that is in place at some time: first what is there from the start.
    pub fn placements(&self, layout: &Layout) -> Vec<Placement> {
        let first = self.pieces.iter().filter(|piece| match &piece.kind {
            Kind::Block(block) => self.is_there_at_first(block.owner),
            kind => matches!(kind, Kind::Stub),
        });
        let redirects = self.callbacks.iter().filter(|(function, _)| self.starts_compiled(**function));
        let redirects = redirects.filter_map(|(_, callback)| Some(&self.pieces[callback.patch?]));
        let later = self.writes.iter().map(|write| write.placement(self, layout));
        first.chain(redirects).map(|piece| layout.placement(piece)).chain(later).collect()
    }
}
