//! A stop: the registers and memory before one instruction.

use std::ops::Range;
use std::sync::Arc;

use crate::Arch;

/// A thread's general registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// The instruction that is about to run.
    pub pc: u64,
    /// By DWARF number. Those that the architecture lacks are zero.
    pub general: [u64; 32],
    /// The status register.
    pub status: u64,
}

/// A machine frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    /// Where it goes on, without authentication or Thumb bits.
    pub pc: u64,
    /// Its stack pointer. For a caller, that is the value just before the call.
    pub sp: u64,
}

/// The memory of a stopped program.
pub trait Memory {
    /// Fills `buffer` from `address`, or returns `None` if any of it is
    /// unreadable.
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()>;

    /// Reads one of `arch`'s machine words.
    fn word(&self, arch: Arch, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes[..arch.word()])?;
        Some(u64::from_le_bytes(bytes))
    }
}

/// A loaded ELF file.
#[derive(Clone, Debug)]
pub struct Module {
    /// Its file name, without the folder.
    pub name: String,
    /// Its contents.
    pub file: Arc<[u8]>,
    /// Loaded address minus link address.
    pub bias: u64,
}

impl Module {
    /// Whether both are one loading of one file.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && self.bias == other.bias
    }
}

/// The intrinsic behind an LLVM stack map record. The record does not say, so
/// its producer tells every unwinder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    /// `llvm.experimental.gc.statepoint`.
    Statepoint,
    /// `llvm.experimental.stackmap`.
    Stackmap,
    /// `llvm.experimental.patchpoint`.
    Patchpoint,
}

/// Where a Dart VM of 2018 has built an isolate's table of code. No file or symbol
/// says, so its embedder tells every unwinder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DartCache {
    /// The `ReversePcLookupCache`.
    pub address: u64,
    /// The tagged pointer to its Array of Code objects.
    pub code_order_table: u64,
    /// The offset of the pointer from a Code object to its Instructions.
    pub instructions_offset: u16,
    /// The offset of the code in those.
    pub header_size: u16,
}

/// All the memory of a generated program.
#[derive(Clone, Debug)]
pub struct Regions {
    /// What it never writes to.
    pub constant: Range<u64>,
    /// The rest, apart from the stack.
    pub variable: Vec<Range<u64>>,
    /// Its stack.
    pub stack: Range<u64>,
}

/// What an unwinder attaches to. It looks the same for an image and for a real
/// program.
#[derive(Clone, Debug)]
pub struct Process {
    /// The instruction set.
    pub arch: Arch,
    /// The files that are loaded.
    pub modules: Vec<Module>,
    /// Stack map ids and their kinds. Any other id is a statepoint.
    pub record_kinds: Vec<(u64, RecordKind)>,
    /// The tables of a Dart VM of 2018.
    pub dart_caches: Vec<DartCache>,
    /// Its memory, if that is small enough to copy.
    pub regions: Option<Regions>,
}

impl Process {
    /// One that has loaded nothing yet.
    pub fn new(arch: Arch) -> Self {
        Self { arch, modules: Vec::new(), record_kinds: Vec::new(), dart_caches: Vec::new(), regions: None }
    }
}

/// The state before one instruction. It is all that an unwinder sees.
#[derive(Clone, Copy)]
pub struct Stop<'a> {
    /// The process. The `Arc` is another one whenever its modules have changed.
    pub process: &'a Arc<Process>,
    /// The stopped thread's registers.
    pub registers: &'a Registers,
    /// Its memory.
    pub memory: &'a dyn Memory,
}

impl Stop<'_> {
    /// Whether the thread is in arm's Thumb instruction set.
    pub fn is_thumb(&self) -> bool {
        self.registers.status & self.process.arch.thumb_bit() != 0
    }

    /// The newest frame.
    pub fn frame(&self) -> Frame {
        Frame { pc: self.registers.pc, sp: self.registers.general[self.process.arch.sp()] }
    }
}
