//! The memory that a plug-in has been sent.

use std::collections::BTreeMap;
use std::ops::Range;

use framecheck_recording::Memory;
use framecheck_recording::protocol::{PAGE, Request};

/// Bytes within one page, at their address.
pub(super) type Change = (u64, Vec<u8>);

#[derive(Default)]
pub(super) struct Pages(BTreeMap<u64, Box<[u8; PAGE as usize]>>);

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
                self.apply(changes.push_mut((start + part.start as u64, now[part].to_vec())));
            }
            start += now.len() as u64;
        }
        true
    }

    pub fn apply(&mut self, (address, bytes): &Change) {
        let page = self.0.entry(address - address % PAGE).or_insert_with(|| Box::new([0; PAGE as usize]));
        page[(address % PAGE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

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

pub(super) fn page_of(address: u64) -> Range<u64> {
    let start = address - address % PAGE;
    start..start.saturating_add(PAGE)
}

pub(super) fn encode(changes: &[Change], out: &mut Vec<u8>) {
    changes.iter().for_each(|(address, bytes)| Request::Memory { address: *address, bytes }.encode(out));
}
