//! Another process's memory, in as few system calls as will do.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::IoSliceMut;
use std::ops::Range;

use foldhash::fast::FixedState;
use framecheck_recording::Memory;
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::debugger::{Backing, Mapping};

const BLOCK: usize = 1024;
type Blocks = RefCell<HashMap<u64, Option<Box<[u8; BLOCK]>>, FixedState>>;

/// Reads the memory of `task`, in less than half the time that its `/proc` file takes.
pub(crate) fn read_process(task: Pid, address: u64, buffer: &mut [u8]) -> nix::Result<()> {
    let wanted = RemoteIoVec { base: address.try_into().map_err(|_| Errno::ENOSYS)?, len: buffer.len() };
    let read = process_vm_readv(task, &mut [IoSliceMut::new(buffer)], &[wanted])?;
    if read == wanted.len { Ok(()) } else { Err(Errno::EFAULT) }
}

/// What has been read of the read-only parts of ELF files. It takes a system call to
/// change those, so this lasts until the stepped thread makes one.
#[derive(Default)]
pub(crate) struct Constant {
    ranges: Vec<Range<u64>>,
    blocks: Blocks,
}

impl Constant {
    /// `is_module` tells an ELF file from one that a JIT may write to by another mapping.
    pub fn new(mappings: &[Mapping], is_module: impl Fn(&Mapping) -> bool) -> Self {
        let file = |mapping: &Mapping| match mapping.backing {
            Backing::File { inode, .. } | Backing::FileStart { inode, .. } => Some(inode),
            _ => None,
        };
        let modules: Vec<_> = mappings.iter().filter(|mapping| is_module(mapping)).filter_map(file).collect();
        let constant = mappings
            .iter()
            .filter(|it| !it.writable && file(it).is_some_and(|inode| modules.contains(&inode)));
        Self { ranges: constant.map(|mapping| mapping.range.clone()).collect(), blocks: Blocks::default() }
    }
}

/// Memory at one stop. Each block is fetched once, so small reads are cheap.
pub(crate) struct Fetched<'a> {
    source: &'a dyn Memory,
    constant: Option<&'a Constant>,
    blocks: Blocks,
}

impl<'a> Fetched<'a> {
    pub fn new(source: &'a dyn Memory, constant: Option<&'a Constant>) -> Self {
        Self { source, constant, blocks: Blocks::default() }
    }

    fn blocks_for(&self, address: u64) -> &Blocks {
        let holds = |constant: &&Constant| {
            let range = constant.ranges.get(constant.ranges.partition_point(|range| range.end <= address));
            range.is_some_and(|range| range.contains(&address))
        };
        self.constant.filter(holds).map_or(&self.blocks, |constant| &constant.blocks)
    }
}

impl Memory for Fetched<'_> {
    fn read(&self, mut address: u64, mut buffer: &mut [u8]) -> Option<()> {
        while !buffer.is_empty() {
            let (mut blocks, offset) =
                (self.blocks_for(address).borrow_mut(), (address % BLOCK as u64) as usize);
            let block = blocks.entry(address - offset as u64).or_insert_with_key(|start| {
                let mut block = Box::new([0; BLOCK]);
                self.source.read(*start, &mut block[..]).map(|()| block)
            });
            let part = buffer.split_off_mut(..buffer.len().min(BLOCK - offset))?;
            part.copy_from_slice(&block.as_ref()?[offset..][..part.len()]);
            address = address.checked_add(part.len() as u64)?;
        }
        Some(())
    }
}
