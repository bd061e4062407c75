//! Reads the stops of one run, and checks all that others will rely on.

use std::io;
use std::sync::Arc;

use super::format::{self, Item, LARGEST_FILES, LARGEST_MEMORY, Span};
use super::memory::all_of;
use super::{Archive, Incoming, Member, Saved, damaged, require};
use crate::protocol::{PAGE, page_of};
use crate::{Arch, DartCache, Module, Process, RecordKind, Regions, Registers, Stop};

/// A case has a handful of regions.
const MOST_REGIONS: usize = 64;

/// Reads a run's stops.
pub struct StopReader<'a> {
    run: usize,
    stream: Incoming<'a>,
    archive: Archive,
    /// By their numbers.
    files: Vec<Arc<[u8]>>,
    process: Arc<Process>,
    registers: Registers,
    /// The latest stop's process for unwinders that want exact tables.
    pub tables: Option<Arc<Process>>,
    /// Its memory.
    pub memory: Saved,
}

impl<'a> StopReader<'a> {
    /// Starts ahead of the first stop of the run with this number.
    ///
    /// # Errors
    /// Fails if `archive` lacks it.
    pub fn new(archive: &'a mut Archive, run: usize, arch: Arch) -> io::Result<Self> {
        Ok(Self {
            run,
            archive: archive.clone(),
            stream: archive.messages(run, Member::Stops)?,
            files: Vec::new(),
            process: Arc::new(Process::new(arch)),
            registers: Registers::default(),
            tables: None,
            memory: Saved::new(arch),
        })
    }

    /// The latest stop.
    pub fn stop(&self) -> Stop<'_> {
        Stop { process: &self.process, registers: &self.registers, memory: &self.memory }
    }

    /// Moves to the next stop.
    ///
    /// # Errors
    /// Fails if there is none, or if it breaks the format.
    pub fn advance(&mut self) -> io::Result<()> {
        loop {
            match self.stream.receive()? {
                Item::Process(process) => self.enter(&process)?,
                Item::Tables(tables) => self.tables = Some(self.load(&tables)?),
                Item::Memory(address, bytes) => {
                    require(address % PAGE + bytes.len() as u64 <= PAGE, "a change spans two pages")?;
                    require(self.memory.has_room_for(page_of(address).start), "it has too much memory")?;
                    self.memory.pages.write(address, &bytes);
                }
                Item::Saved(page) => self.learn(page, true)?,
                Item::Unreadable(page) => self.learn(page, false)?,
                Item::Dropped(page) => _ = self.memory.known.remove(&page),
                Item::Stop(stop) => {
                    // Without them, a peer would be blamed for what it was never told.
                    require(self.process.regions.is_some() == self.tables.is_some(), "a case has no tables")?;
                    return self.take_registers(stop);
                }
            }
        }
    }

    /// Checks that the latest stop was the last.
    ///
    /// # Errors
    /// Fails if more follows.
    pub fn finish(&mut self) -> io::Result<()> {
        self.stream.finish()
    }

    fn learn(&mut self, page: u64, is_readable: bool) -> io::Result<()> {
        self.memory.known.insert(page, is_readable);
        require(page.is_multiple_of(PAGE), "a page is not aligned")?;
        require(self.memory.known.len() as u64 <= 2 * LARGEST_MEMORY / PAGE, "it has too many pages")
    }

    fn take_registers(&mut self, stop: format::Stop) -> io::Result<()> {
        self.registers.pc = stop.pc;
        self.registers.status = stop.status.unwrap_or(self.registers.status);
        for (number, value) in stop.general {
            let register =
                self.registers.general[..self.process.arch.registers()].get_mut(usize::from(number));
            *register.ok_or_else(|| damaged("a register does not exist"))? = value;
        }
        Ok(())
    }

    fn enter(&mut self, process: &format::Process) -> io::Result<()> {
        self.process = self.load(process)?;
        self.memory.lay_out(self.process.regions.as_ref());
        let mut copied = 0;
        for module in &process.modules {
            for &(span, offset) in &module.copies {
                self.memory.add_copy(span, &self.files[module.file], offset)?;
                copied += span.1 - span.0;
                require(copied <= LARGEST_FILES, "it has too many copies")?;
            }
        }
        Ok(())
    }

    fn load(&mut self, process: &format::Process) -> io::Result<Arc<Process>> {
        let kind = |(id, kind): &(u64, String)| match &**kind {
            "statepoint" => Ok((*id, RecordKind::Statepoint)),
            "stackmap" => Ok((*id, RecordKind::Stackmap)),
            "patchpoint" => Ok((*id, RecordKind::Patchpoint)),
            _ => Err(damaged("a kind of stack map record is unknown")),
        };
        let cache = |&(address, code_order_table, instructions_offset, header_size)| DartCache {
            address,
            code_order_table,
            instructions_offset,
            header_size,
        };
        Ok(Arc::new(Process {
            arch: self.process.arch,
            modules: process.modules.iter().map(|it| self.module(it)).collect::<Result<_, _>>()?,
            record_kinds: process.record_kinds.iter().map(kind).collect::<Result<_, _>>()?,
            dart_caches: process.dart_caches.iter().map(cache).collect(),
            regions: process.regions.as_ref().map(regions).transpose()?,
        }))
    }

    fn module(&mut self, module: &format::Module) -> io::Result<Module> {
        if module.file == self.files.len() {
            let room = LARGEST_FILES - self.files.iter().map(|file| file.len() as u64).sum::<u64>();
            self.files.push(self.archive.read(self.run, Member::File(module.file), room)?.into());
        }
        let file = self.files.get(module.file).ok_or_else(|| damaged("its files are out of order"))?;
        Ok(Module { name: module.name.clone(), file: file.clone(), bias: module.bias })
    }
}

fn regions(regions: &format::Regions) -> io::Result<Regions> {
    let range = |(start, end): Span| start..end;
    let regions = Regions {
        constant: range(regions.constant),
        variable: regions.variable.iter().copied().map(range).collect(),
        stack: range(regions.stack),
    };
    let size = all_of(&regions).try_fold(0_u64, |sum, it| sum.checked_add(it.end.checked_sub(it.start)?));
    let is_small = regions.variable.len() <= MOST_REGIONS && size.is_some_and(|size| size <= LARGEST_MEMORY);
    require(is_small, "a case's memory is too large").map(|()| regions)
}
