//! Memory as a recording has it at one stop.
//!
//! A case's is all there. A real program's page is saved, or known to be unreadable, or as in a
//! loaded file. Reading any other is a *miss*: nobody can say what the program had there.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::format::{LARGEST_MEMORY, Span};
use super::require;
use crate::protocol::{PAGE, Pages, page_of};
use crate::{Arch, Memory, Regions, Segment};

/// Counts the reads that have failed only because the memory was not saved.
#[derive(Clone, Debug, Default)]
pub struct Misses(Rc<Cell<u64>>);

impl Misses {
    /// What `action` returns, and whether it has had one.
    pub fn during<T>(&self, action: impl FnOnce() -> T) -> (T, bool) {
        let before = self.0.get();
        (action(), self.0.get() != before)
    }
}

/// Pages that are as in a file.
struct Copy {
    end: u64,
    file: Arc<[u8]>,
    offset: usize,
}

/// The memory of a recorded stop.
pub struct Saved {
    arch: Arch,
    /// What each page held when it was last saved.
    pub(super) pages: Pages,
    ever_saved: BTreeSet<u64>,
    /// A real program's pages that are known at this stop, and whether each is readable.
    pub(super) known: BTreeMap<u64, bool>,
    /// By their starts.
    copies: BTreeMap<u64, Copy>,
    /// All of a case's memory.
    regions: Option<Vec<Range<u64>>>,
    /// Its misses.
    pub misses: Misses,
}

pub(super) fn all_of(regions: &Regions) -> impl Iterator<Item = &Range<u64>> {
    [&regions.constant, &regions.stack].into_iter().chain(&regions.variable)
}

impl Saved {
    pub(super) fn new(arch: Arch) -> Self {
        let (pages, ever_saved, known, copies, regions, misses) = Default::default();
        Self { arch, pages, ever_saved, known, copies, regions, misses }
    }

    /// Starts on another process, which has no copies yet.
    pub(super) fn lay_out(&mut self, regions: Option<&Regions>) {
        self.regions = regions.map(|regions| all_of(regions).cloned().collect());
        self.copies.clear();
    }

    pub(super) fn add_copy(&mut self, (start, end): Span, file: &Arc<[u8]>, offset: u64) -> io::Result<()> {
        let last = end.checked_sub(start).and_then(|length| length.checked_add(offset));
        let is_whole = start.is_multiple_of(PAGE) && end.is_multiple_of(PAGE);
        require(
            is_whole && last.is_some_and(|last| last <= file.len() as u64),
            "a copy lies outside its file",
        )?;
        self.copies.insert(start, Copy { end, file: file.clone(), offset: offset as usize });
        Ok(())
    }

    /// Counts `page` towards the limit on memory, and says whether that still holds.
    pub(super) fn has_room_for(&mut self, page: u64) -> bool {
        self.ever_saved.insert(page);
        self.ever_saved.len() as u64 <= LARGEST_MEMORY / PAGE
    }

    /// What a loaded file has for `page`.
    pub(super) fn copy_of(&self, page: u64) -> Option<&[u8]> {
        let (start, copy) = self.copies.range(..=page).next_back().filter(|(_, copy)| page < copy.end)?;
        copy.file.get(copy.offset + (page - start) as usize..)?.get(..PAGE as usize)
    }

    /// Linux maps nothing in the first page or the kernel's half. aarch64 ignores the top byte.
    fn can_be_mapped(&self, page: u64) -> bool {
        match self.arch {
            Arch::X86_64 => (PAGE..1 << 56).contains(&page),
            Arch::Aarch64 => (PAGE..1 << 52).contains(&(page << 8 >> 8)),
            Arch::Arm => (PAGE..1 << 32).contains(&page),
        }
    }

    /// All that can be read: a case's regions, or each page of a real program.
    pub fn segments(&self) -> Vec<Segment> {
        let ranges = self.regions.clone().unwrap_or_else(|| {
            let copied =
                self.copies.iter().flat_map(|(start, copy)| (*start..copy.end).step_by(PAGE as usize));
            BTreeSet::from_iter(copied.chain(self.known.keys().copied())).into_iter().map(page_of).collect()
        });
        let segment = |range: Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            self.read(range.start, &mut bytes).map(|()| Segment { address: range.start, bytes })
        };
        ranges.into_iter().filter(|range| !range.is_empty()).filter_map(segment).collect()
    }
}

impl Memory for Saved {
    fn read(&self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        let end = address.checked_add(buffer.len() as u64)?;
        if let Some(regions) = &self.regions {
            regions.iter().find(|region| region.start <= address && end <= region.end)?;
            return self.pages.read(address, buffer);
        }
        while address < end {
            let (page, offset) = (page_of(address).start, (address % PAGE) as usize);
            let part = buffer.split_off_mut(..buffer.len().min(PAGE as usize - offset))?;
            match (self.known.get(&page), self.copy_of(page)) {
                (Some(true), _) => self.pages.read(address, part)?,
                (Some(false), _) => return None,
                (None, Some(copy)) => part.copy_from_slice(&copy[offset..][..part.len()]),
                (None, None) => {
                    self.misses.0.update(|count| count + u64::from(self.can_be_mapped(page)));
                    return None;
                }
            }
            address += part.len() as u64;
        }
        Some(())
    }
}
