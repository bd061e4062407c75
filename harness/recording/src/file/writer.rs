//! Writes the stops of one run, each as its difference from the one before.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use object::{Object, ObjectSegment};

use super::format::{self, Item, LARGEST_FILES, LARGEST_MEMORY, Span};
use super::memory::all_of;
use super::{Member, Outgoing, Saved, Spool};
use crate::protocol::{Change, PAGE, page_of};
use crate::{Arch, Latest, Memory, Module, Process, RecordKind, Regions, Registers, Segment, Stop};

/// A page stays saved for this many stops after it was last wanted. That serves unwinders
/// which read it a little later, and plug-ins, whose pages are read again for as long.
const LINGER: u64 = 128;

/// A loaded file that has been written.
struct Written {
    module: Module,
    copies: Vec<(Span, u64)>,
}

/// Writes a run's stops.
pub struct StopWriter {
    run: usize,
    stream: Outgoing,
    files: Spool,
    /// By their numbers.
    written: Vec<Written>,
    process: Latest,
    tables: Latest,
    registers: Registers,
    /// Memory as a reader will have it.
    saved: Saved,
    /// A real program's pages, each with the latest stop that wanted it.
    watched: BTreeMap<u64, u64>,
    /// How many stops it has taken.
    pub stops: u64,
}

fn too_much(what: &str, largest: u64) -> io::Error {
    io::Error::other(format!("a run can hold no more than {} GiB of {what}", largest >> 30))
}

impl StopWriter {
    /// Starts the run with this number.
    ///
    /// # Errors
    /// Fails if there can be no temporary file.
    pub fn new(run: usize, arch: Arch) -> io::Result<Self> {
        let (stream, files, saved) = (Outgoing::new(run, Member::Stops)?, Spool::new()?, Saved::new(arch));
        let (written, process, tables, registers, watched, stops) = Default::default();
        Ok(Self { run, stream, files, written, process, tables, registers, saved, watched, stops })
    }

    /// Adds `stop`. `tables` is its process for unwinders that want those. Of a real program's
    /// memory it saves the pages that start at `wanted`.
    ///
    /// # Errors
    /// Fails if it cannot be written, or if the run has outgrown the format's limits.
    pub fn write(
        &mut self,
        stop: &Stop<'_>,
        tables: Option<&Arc<Process>>,
        wanted: &BTreeSet<u64>,
    ) -> io::Result<()> {
        self.stops += 1;
        if self.process.moves_to(stop.process) {
            let process = self.describe(stop.process, stop.memory)?;
            self.saved.lay_out(stop.process.regions.as_ref());
            for (described, module) in process.modules.iter().zip(&stop.process.modules) {
                let mut copies = described.copies.iter();
                copies.try_for_each(|&(span, offset)| self.saved.add_copy(span, &module.file, offset))?;
            }
            self.stream.send(&Item::Process(process))?;
        }
        if let Some(tables) = tables.filter(|tables| self.tables.moves_to(tables)) {
            let tables = self.describe(tables, stop.memory)?;
            self.stream.send(&Item::Tables(tables))?;
        }
        match &stop.process.regions {
            Some(regions) => self.save_all(regions, stop.memory)?,
            None => self.save_some(wanted, stop.memory)?,
        }
        let (before, now) = (std::mem::replace(&mut self.registers, *stop.registers), stop.registers);
        let general =
            (0..).zip(now.general).filter(|&(number, value)| before.general[usize::from(number)] != value);
        let status = (before.status != now.status).then_some(now.status);
        self.stream.send(&Item::Stop(format::Stop { pc: now.pc, status, general: general.collect() }))
    }

    /// Its members.
    ///
    /// # Errors
    /// Fails if they cannot be written.
    pub fn finish(self) -> io::Result<Vec<Spool>> {
        Ok(vec![self.stream.finish()?, self.files])
    }

    fn describe(&mut self, process: &Process, memory: &dyn Memory) -> io::Result<format::Process> {
        let span = |range: &Range<u64>| (range.start, range.end);
        let kind = |kind| match kind {
            RecordKind::Statepoint => "statepoint",
            RecordKind::Stackmap => "stackmap",
            RecordKind::Patchpoint => "patchpoint",
        };
        let memory = process.regions.is_none().then_some(memory);
        Ok(format::Process {
            modules: process.modules.iter().map(|it| self.module(it, memory)).collect::<Result<_, _>>()?,
            record_kinds: process.record_kinds.iter().map(|(id, it)| (*id, kind(*it).into())).collect(),
            dart_caches: (process.dart_caches.iter())
                .map(|it| (it.address, it.code_order_table, it.instructions_offset, it.header_size))
                .collect(),
            regions: process.regions.as_ref().map(|it| format::Regions {
                constant: span(&it.constant),
                variable: it.variable.iter().map(span).collect(),
                stack: span(&it.stack),
            }),
        })
    }

    /// Writes the file of `module` if it is new, and looks for its copies in `memory`.
    fn module(&mut self, module: &Module, memory: Option<&dyn Memory>) -> io::Result<format::Module> {
        let file = self.written.iter().position(|it| it.module.is_same(module)).unwrap_or(self.written.len());
        if file == self.written.len() {
            let copies = memory.map(|memory| copies(module, memory)).unwrap_or_default();
            self.written.push(Written { module: module.clone(), copies });
            if self.written.iter().map(|it| it.module.file.len() as u64).sum::<u64>() > LARGEST_FILES {
                return Err(too_much("files", LARGEST_FILES));
            }
            self.files.start(self.run, Member::File(file))?;
            self.files.write_all(&module.file)?;
        }
        let copies = self.written[file].copies.clone();
        Ok(format::Module { name: module.name.clone(), file, bias: module.bias, copies })
    }

    fn save_all(&mut self, regions: &Regions, memory: &dyn Memory) -> io::Result<()> {
        let mut changes = Vec::new();
        // A stack probe writes far below the stack pointer, so all of the stack is compared.
        for range in all_of(regions).filter(|range| self.stops == 1 || **range != regions.constant) {
            if !self.saved.pages.update(memory, range.clone(), &mut changes) {
                return Err(io::Error::other(format!(
                    "the case's memory at {:#x} is unreadable",
                    range.start
                )));
            }
        }
        self.send(changes)
    }

    fn save_some(&mut self, wanted: &BTreeSet<u64>, memory: &dyn Memory) -> io::Result<()> {
        self.watched.extend(wanted.iter().map(|page| (*page, self.stops)));
        let (mut now, mut changes) = (Segment { address: 0, bytes: vec![0; PAGE as usize] }, Vec::new());
        for (page, wanted_at) in std::mem::take(&mut self.watched) {
            let (copy, before) = (self.saved.copy_of(page), self.saved.known.get(&page).copied());
            // A page that has departed from its file must never be taken from there again.
            let is_kept = self.stops - wanted_at < LINGER || (copy.is_some() && before.is_some());
            now.address = page;
            let state = is_kept.then(|| memory.read(page, &mut now.bytes).is_some());
            let state = state.filter(|is_readable| !is_readable || copy != Some(&now.bytes));
            if state == Some(true) {
                self.saved.pages.update(&now, page_of(page), &mut changes);
            }
            self.watched.extend(state.map(|_| (page, wanted_at)));
            if state != before {
                self.saved.known.remove(&page);
                self.saved.known.extend(state.map(|is_readable| (page, is_readable)));
                self.stream.send(&match state {
                    Some(true) => Item::Saved(page),
                    Some(false) => Item::Unreadable(page),
                    None => Item::Dropped(page),
                })?;
            }
        }
        self.send(changes)
    }

    fn send(&mut self, changes: Vec<Change>) -> io::Result<()> {
        changes.into_iter().try_for_each(|(address, bytes)| {
            if !self.saved.has_room_for(page_of(address).start) {
                return Err(too_much("memory", LARGEST_MEMORY));
            }
            self.stream.send(&Item::Memory(address, bytes.into()))
        })
    }
}

/// The read-only pages of `module` that `memory` has as they are in its file.
fn copies(module: &Module, memory: &dyn Memory) -> Vec<(Span, u64)> {
    let Ok(file) = object::File::parse(&*module.file) else { return Vec::new() };
    let (mut copies, mut found) = (Vec::<(Span, u64)>::new(), [0; PAGE as usize]);
    for segment in file.segments().filter(|segment| !segment.permissions().writable()) {
        let (start, size) = segment.file_range();
        let base = segment.address().wrapping_add(module.bias).wrapping_sub(start);
        let pages = module.file.chunks_exact(PAGE as usize).zip((0..).step_by(PAGE as usize));
        for (bytes, offset) in
            pages.filter(|(_, at)| (page_of(start).start..start.saturating_add(size)).contains(at))
        {
            let page = page_of(base.wrapping_add(offset)).start;
            if memory.read(page, &mut found).is_none() || found != bytes {
                continue;
            }
            match copies.last_mut() {
                Some(((first, end), at)) if *end == page && *at + (page - *first) == offset => *end += PAGE,
                _ => copies.push(((page, page + PAGE), offset)),
            }
        }
    }
    copies
}
