//! The memory that a plug-in has been sent, as either side keeps it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{PAGE, Request};
use crate::{Memory, Segment};

/// Bytes within one page, at their address.
pub type Change = (u64, Vec<u8>);

/// Whole pages, by their addresses.
#[derive(Default)]
pub struct Pages(BTreeMap<u64, Box<[u8; PAGE as usize]>>);

impl Pages {
    /// Brings `range` up to date, and adds to `changes` what differed. Returns whether all of
    /// it could be read.
    pub fn update(&mut self, memory: &dyn Memory, range: Range<u64>, changes: &mut Vec<Change>) -> bool {
        let (mut buffer, mut start) = ([0; PAGE as usize], range.start);
        while start < range.end {
            let (page, offset) = (start - start % PAGE, (start % PAGE) as usize);
            let now = &mut buffer[..(range.end - start).min(PAGE - start % PAGE) as usize];
            if memory.read(start, now).is_none() {
                return false;
            }
            let part = match self.0.get(&page).map(|known| &known[offset..][..now.len()]) {
                Some(known) if known == now => 0..0,
                Some(known) => {
                    let differing = || known.iter().zip(&*now).map(|(known, now)| known != now);
                    differing().position(|it| it).unwrap_or(0)
                        ..differing().rposition(|it| it).map_or(0, |last| last + 1)
                }
                None => 0..now.len(),
            };
            if !part.is_empty() {
                let (address, bytes) = changes.push_mut((start + part.start as u64, now[part].to_vec()));
                self.write(*address, bytes);
            }
            start += now.len() as u64;
        }
        true
    }

    /// Stores `bytes`, which lie within one page.
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        let page = self.0.entry(address - address % PAGE).or_insert_with(|| Box::new([0; PAGE as usize]));
        page[(address % PAGE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// The highest pages that follow one another. In an image, that is the stack.
    pub fn last_run(&self) -> Option<Segment> {
        let last = *self.0.keys().next_back()?;
        let pages = self.0.keys().rev().zip(0..).take_while(|(start, index)| last - **start == index * PAGE);
        let address = *pages.last()?.0;
        Some(Segment {
            address,
            bytes: Vec::from_iter(self.0.range(address..).map(|(_, page)| &page[..])).concat(),
        })
    }

    /// The addresses of each page.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        self.0.keys().map(|start| page_of(*start)).collect()
    }

    /// Appends all of it, as requests.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.0
            .iter()
            .for_each(|(address, page)| Request::Memory { address: *address, bytes: &page[..] }.encode(out));
    }
}

impl Memory for Pages {
    fn read(&self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        while !buffer.is_empty() {
            let rest = &self.0.get(&page_of(address).start)?[(address % PAGE) as usize..];
            let part = buffer.split_off_mut(..rest.len().min(buffer.len()))?;
            part.copy_from_slice(&rest[..part.len()]);
            address = address.checked_add(part.len() as u64)?;
        }
        Some(())
    }
}

/// The page that holds `address`.
pub fn page_of(address: u64) -> Range<u64> {
    let start = address - address % PAGE;
    start..start.saturating_add(PAGE)
}

/// Appends `changes`, as requests.
pub fn encode_changes(changes: &[Change], out: &mut Vec<u8>) {
    changes.iter().for_each(|(address, bytes)| Request::Memory { address: *address, bytes }.encode(out));
}
