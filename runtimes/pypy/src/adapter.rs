//! PyPy's generated code as a runtime.

use alloc::string::String;
use core::ops::Range;

use framecheck_core::{Address, Code, Convention, Error, Memory, Pc, Rule, Runtime};
use framecheck_native::{AttachError, arch_of};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};

use crate::codemap::Codemap;
use crate::port::Port;
use crate::threads::Threads;
use crate::{Block, MachineFrame, Thread};

/// Every program that RPython translates exports this.
const START_UP: &str = "rpython_startup_code";
/// The codemap's head starts as zeros, so it is in `.bss`. That takes about 200 KiB.
const LARGEST_BSS: u64 = 1 << 20;
/// A caller that is further away than this may be on another stack.
const LARGEST_FRAME: u64 = 1 << 20;
/// The smallest size of a page.
const PAGE: u64 = 4096;

/// One process's PyPy.
///
/// It reads the codemap at each question, so it stays right as code is compiled and freed.
/// It has no [`Runtime::scopes`]: one frame alone does not show which of its functions an older
/// one lists too. Use [`PyPy::python_stack`].
#[derive(Clone, Debug)]
pub struct PyPy {
    pub(crate) port: Port,
    version: Option<String>,
    /// The library's code and variables.
    text: Range<Address>,
    data: Range<Address>,
    pub(crate) codemap: Option<Codemap>,
    threads: Option<Threads>,
}

impl PyPy {
    /// Attaches to the PyPy in `file`, which is loaded `bias` bytes above its link address.
    /// Returns `None` if `file` is anything else.
    ///
    /// # Errors
    /// Fails if the file is damaged or for an unsupported architecture.
    pub fn attach(file: &[u8], bias: u64) -> Result<Option<Self>, AttachError> {
        let file = object::File::parse(file).map_err(AttachError::Elf)?;
        let is_pypy = file.dynamic_symbols().any(|it| it.is_definition() && it.name() == Ok(START_UP));
        let data = file.segments().filter(|it| it.permissions().writable()).max_by_key(|it| it.size());
        let Some(data) = data.filter(|_| is_pypy) else { return Ok(None) };
        let text = file.segments().filter(|it| it.permissions().executable()).max_by_key(|it| it.size());
        let loaded = |segment: &object::Segment<'_, '_>| {
            let start = segment.address().wrapping_add(bias);
            Address(start)..Address(start.saturating_add(segment.size()))
        };
        Ok(Some(Self {
            port: Port::new(arch_of(&file)?),
            version: version(&file),
            text: text.as_ref().map_or(Address(0)..Address(0), loaded),
            data: loaded(&data),
            codemap: None,
            threads: None,
        }))
    }

    /// PyPy's own release, such as `7.3.16`.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// Searches for the codemap unless it is known, and says whether it is known now. It
    /// can be found once some loop has been compiled, so call this when a walk has passed
    /// through our code.
    pub fn find_codemap(&mut self, memory: &dyn Memory) -> bool {
        let start = self.data.start.max(Address(self.data.end.0.saturating_sub(LARGEST_BSS)));
        self.codemap = self.codemap.or_else(|| Codemap::find(self.port, memory, &(start..self.data.end)));
        self.codemap.is_some()
    }

    /// The same for the shadow stacks, which can be found while any thread runs Python code.
    pub fn find_threads(&mut self, memory: &dyn Memory) -> bool {
        self.threads = self.threads.or_else(|| Threads::find(self.port, memory, &self.data));
        self.threads.is_some()
    }

    /// The thread whose frames lie in `stack`, from the newest one's stack pointer to the
    /// outermost one's. A thread that has never run Python code has none.
    pub fn thread(&self, memory: &dyn Memory, stack: &Range<Address>) -> Option<Thread> {
        self.threads?.on(memory, stack)
    }

    /// The thread of a whole walk. In a greenlet that ends in PyPy's own code, anywhere on the
    /// thread's stack, so [`PyPy::thread`] would find none.
    pub fn thread_of(&self, memory: &dyn Memory, frames: &[MachineFrame]) -> Option<Thread> {
        // The frames may lie on several stacks, such as a signal handler's, with other threads' between.
        let stacks = frames.chunk_by(|callee, caller| caller.sp.0.wrapping_sub(callee.sp.0) < LARGEST_FRAME);
        let oldest = frames.last()?;
        stacks.rev().find_map(|frames| self.thread(memory, &(frames.first()?.sp..frames.last()?.sp))).or_else(
            || self.threads.filter(|_| self.text.contains(&oldest.pc.address))?.above(memory, oldest.sp),
        )
    }

    /// The loop or bridge that holds the byte at `address`.
    ///
    /// # Errors
    /// Fails if the codemap is unreadable or out of order.
    pub fn block_at(&self, memory: &dyn Memory, address: Address) -> Result<Option<Block>, Error> {
        self.codemap.map_or(Ok(None), |codemap| codemap.block_at(memory, address))
    }
}

/// From the text of `sys.version`, which is among the prebuilt objects.
fn version(file: &object::File<'_>) -> Option<String> {
    const BANNER: &[u8] = b"[PyPy ";
    let data = file.section_by_name(".data")?.data().ok()?;
    memchr::memmem::find_iter(data, BANNER).find_map(|at| {
        let number = data[at + BANNER.len()..].iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.'));
        Some(number.map(|byte| char::from(*byte)).collect::<String>()).filter(|number| !number.is_empty())
    })
}

/// No table bounds the shared stubs. They are short, so they end within the readable pages nearby.
fn pages_from(memory: &dyn Memory, address: Address) -> Option<Range<Address>> {
    let first = address.0 - address.0 % PAGE;
    let pages = (0..4).map_while(|page| first.checked_add(page * PAGE));
    let last = pages.take_while(|page| memory.unsigned(Address(address.0.max(*page)), 1).is_ok()).last()?;
    Some(Address(first)..Address(last.saturating_add(PAGE)))
}

impl Runtime for PyPy {
    fn code_at(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        let found = match self.block_at(memory, pc.inside())? {
            Some(block) => Some((block.cookie(), block.code)),
            None => pages_from(memory, pc.inside()).map(|pages| (0, pages)),
        };
        // Constants come ahead of a loop's entry, and a bridge has none. Guards are patched,
        // and a freed block's address is used again.
        Ok(found.map(|(cookie, extent)| Code {
            extent,
            entries: [None; 3],
            likely_entry: None,
            abi: self.port.abi,
            cookie,
            patchable: true,
        }))
    }

    /// A frame has a fixed size, but a call to C may put its arguments below that.
    fn landmark(&self, _memory: &dyn Memory, _pc: Pc) -> Result<Option<Rule>, Error> {
        Ok(None)
    }

    fn convention(&self, _memory: &dyn Memory, _pc: Pc) -> Result<Option<Convention>, Error> {
        Ok(Some(Convention::Chained { scratch: self.port.scratch }))
    }
}
