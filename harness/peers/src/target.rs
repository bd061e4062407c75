//! The stopped program, as far as framecheck has told of it.

use std::cell::RefCell;
use std::io;
use std::ops::Range;

use framecheck_recording::protocol::{self, PAGE, Pages, Reply, Request};
use framecheck_recording::{Arch, Memory, Module};
use object::{Object, ObjectSection, ObjectSegment};

use crate::Failure;

pub(crate) struct Target {
    pub arch: Arch,
    pub files: Vec<Loaded>,
    pub pages: RefCell<Pages>,
    /// It may ask for the pages that it lacks.
    pub may_read: bool,
}

/// A module, and where its parts are in memory.
pub(crate) struct Loaded {
    pub module: Module,
    pub code: Range<u64>,
    /// `.eh_frame_hdr` and `.eh_frame`, if it has them: their addresses, and their offsets in the file.
    tables: Option<[(u64, Range<usize>); 2]>,
}

impl Loaded {
    pub fn new(module: Module) -> Result<Self, Failure> {
        let file = object::File::parse(&*module.file)?;
        let section = |name| {
            let section = file.section_by_name(name)?;
            let (offset, size) = section.file_range()?;
            let offsets = offset as usize..offset.checked_add(size)? as usize;
            module.file.get(offsets.clone()).map(|_| (section.address().wrapping_add(module.bias), offsets))
        };
        let tables = section(".eh_frame_hdr").zip(section(".eh_frame")).map(Into::into);
        let code = || file.segments().filter(|segment| segment.permissions().executable());
        let [start, end] =
            [code().map(|it| it.address()).min(), code().map(|it| it.address() + it.size()).max()]
                .map(|address| address.unwrap_or(0).wrapping_add(module.bias));
        Ok(Self { code: start..end, tables, module })
    }

    /// The address and the bytes of `.eh_frame_hdr`, and then of `.eh_frame`.
    pub fn tables(&self) -> Option<[(u64, &[u8]); 2]> {
        Some(self.tables.clone()?.map(|(address, offsets)| (address, &self.module.file[offsets])))
    }
}

impl Target {
    /// Fetches the page that holds `address`.
    fn ask(&self, address: u64) -> io::Result<()> {
        Reply::Read(address).send(&mut io::stdout().lock())?;
        let mut body = Vec::new();
        while let Some(Request::Memory { address, bytes }) =
            protocol::receive(&mut io::stdin().lock(), &mut body, &mut Default::default())?
        {
            self.pages.borrow_mut().write(address, bytes);
        }
        Ok(())
    }

    /// The word at `address`. A case's tables are only in its file.
    pub fn word(&self, address: u64) -> Option<u64> {
        let mut tables = self.files.iter().filter_map(Loaded::tables).flatten();
        let in_file = tables.find_map(|(start, bytes)| {
            bytes.get(usize::try_from(address.checked_sub(start)?).ok()?..).filter(|it| !it.is_empty())
        });
        if let Some(bytes) = in_file {
            let (mut word, length) = ([0; 8], bytes.len().min(self.arch.word()));
            word[..length].copy_from_slice(&bytes[..length]);
            return Some(u64::from_le_bytes(word));
        }
        for address in [address, address.checked_add(self.arch.word() as u64 - 1)?] {
            if self.may_read && self.pages.borrow().read(address - address % PAGE, &mut [0]).is_none() {
                self.ask(address).ok()?;
            }
        }
        self.pages.borrow().word(self.arch, address)
    }
}
