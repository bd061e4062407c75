//! Format 1, field for field.
//!
//! Recordings outlive releases, so these types hold none of the harness's own, and none may be
//! renamed or changed in meaning. A new field needs a default that describes older files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The format that is written, and the newest that can be read.
pub const FORMAT: u64 = 1;
/// The most bytes in one message, or in the manifest.
pub const LARGEST_MESSAGE: u64 = 64 << 20;
/// The most bytes in the files of one run.
pub const LARGEST_FILES: u64 = 2 << 30;
/// The most bytes of memory that one run may ever save.
pub const LARGEST_MEMORY: u64 = 1 << 30;
/// The most items in an [`Edit`]ed list.
pub const LONGEST_LIST: usize = 1 << 20;

/// A start, and the end that follows the last byte.
pub type Span = (u64, u64);
/// A pc and a stack pointer.
pub type Frame = (u64, u64);

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// `recording.json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// [`FORMAT`].
    pub format: u64,
    /// The program and its version.
    pub written_by: String,
    /// A run's index is the name of its folders.
    pub runs: Vec<Run>,
}

/// One case in one dialect on one architecture, or one trace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    /// The case's name, or the program's.
    pub case: String,
    /// `x86_64`, `aarch64` or `arm`.
    pub arch: String,
    /// The runtime.
    pub runtime: String,
    /// Its version.
    pub version: String,
    /// It is of a real program.
    pub traced: bool,
    /// How many stops it has.
    pub stops: u64,
}

/// One message of `stops/N/stream`. All but the last kind prepare the next stop.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    /// What unwinders attach to from now on.
    Process(Process),
    /// The same for those that want exact unwind tables.
    Tables(Process),
    /// Bytes within one page have changed. A page starts out as zeros.
    Memory(u64, ByteBuf),
    /// A real program's page is from now on as `Memory` has left it.
    Saved(u64),
    /// It cannot be read.
    Unreadable(u64),
    /// It is no longer either.
    Dropped(u64),
    /// A stop.
    Stop(Stop),
}

/// The registers at a stop. They start out as zero.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stop {
    /// The program counter.
    pub pc: u64,
    /// The status register, if it has changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub status: Option<u64>,
    /// The general registers that have changed, by their DWARF numbers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub general: Vec<(u8, u64)>,
}

/// The loaded files, and what the runtime tells every unwinder.
#[derive(Debug, Serialize, Deserialize)]
pub struct Process {
    /// The files.
    pub modules: Vec<Module>,
    /// Stack map ids, each with `statepoint`, `stackmap` or `patchpoint`.
    pub record_kinds: Vec<(u64, String)>,
    /// The address, code order table, instructions offset and header size of each.
    pub dart_caches: Vec<(u64, u64, u16, u16)>,
    /// All of a case's memory.
    pub regions: Option<Regions>,
}

/// A loaded ELF file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Module {
    /// Its name, without the folder.
    pub name: String,
    /// The `K` of `stops/N/file-K`.
    pub file: usize,
    /// Loaded address minus link address.
    pub bias: u64,
    /// Whole pages that are as in the file unless they are `Saved` or `Unreadable`, each run of
    /// them with its offset there.
    pub copies: Vec<(Span, u64)>,
}

/// The memory of a case.
#[derive(Debug, Serialize, Deserialize)]
pub struct Regions {
    /// What it never writes to.
    pub constant: Span,
    /// The rest, apart from the stack.
    pub variable: Vec<Span>,
    /// Its stack.
    pub stack: Span,
}

/// A change to a list: how many items stay at its start, and those that follow them. Stacks are
/// listed oldest first, so that it is short.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit<T>(pub usize, pub Vec<T>);

/// One message of `truth/N/stream`, for one stop. An [`Edit`] is left out if nothing has changed.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Truth {
    /// The callers.
    #[serde(skip_serializing_if = "is_default")]
    pub callers: Option<Edit<Frame>>,
    /// Unless they reach the outermost frame: the era of the frames beneath them, and how many
    /// of those have returned.
    #[serde(skip_serializing_if = "is_default")]
    pub older: Option<(usize, usize)>,
    /// The stack pointer that the running code keeps apart from the machine's.
    #[serde(skip_serializing_if = "is_default")]
    pub own_sp: Option<u64>,
    /// The frame that has it, if a signal has interrupted that code.
    #[serde(skip_serializing_if = "is_default")]
    pub own_sp_frame: usize,
    /// One that has just ended.
    #[serde(skip_serializing_if = "is_default")]
    pub handover: Option<Handover>,
    /// What has just happened to the stack, by its name in results.
    #[serde(skip_serializing_if = "is_default")]
    pub event: Option<String>,
    /// Inlined frames: the depth of the machine frame, from 0 for the oldest; the function; the position.
    #[serde(skip_serializing_if = "is_default")]
    pub scopes: Option<Edit<(usize, u64, Option<i64>)>>,
    /// Recorded values, each after such a depth.
    #[serde(skip_serializing_if = "is_default")]
    pub values: Option<Edit<(usize, Option<u64>)>>,
    /// The logical stack, where that is judged whole.
    #[serde(skip_serializing_if = "is_default")]
    pub path: Option<Path>,
    /// Code that is in place: the addresses by which it is named, and that at which it runs.
    #[serde(skip_serializing_if = "is_default")]
    pub placed: Option<Edit<(Span, u64)>>,
    /// A bit for each register that the exact tables read, if they lead to the true stack.
    #[serde(skip_serializing_if = "is_default")]
    pub tables_read: Option<u32>,
}

/// A second stack that is right at the stops before this one.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    /// At how many.
    pub stops: usize,
    /// At how many the runtime was overwriting the stack.
    pub damaged: usize,
    /// How it differs from this stop's callers.
    pub callers: Option<Edit<Frame>>,
    /// As [`Truth::older`].
    pub older: Option<(usize, usize)>,
}

/// The functions that are running.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Path {
    /// Each function, with its group if the metadata may lack it.
    #[serde(skip_serializing_if = "is_default")]
    pub activations: Option<Edit<(u64, Option<usize>)>>,
    /// One that is being left.
    #[serde(skip_serializing_if = "is_default")]
    pub leaving: Option<u64>,
    /// The number of a question: which function, if any, is being entered?
    #[serde(skip_serializing_if = "is_default")]
    pub entering: Option<u64>,
    /// The questions that this stop answers.
    #[serde(skip_serializing_if = "is_default")]
    pub entered: Vec<(u64, Option<u64>)>,
    /// The truth sees only the functions in `visible`.
    #[serde(skip_serializing_if = "is_default")]
    pub is_partial: bool,
    /// Those, if they have changed.
    #[serde(skip_serializing_if = "is_default")]
    pub visible: Option<Vec<u64>>,
    /// Those that can start and end unseen, if they have changed.
    #[serde(skip_serializing_if = "is_default")]
    pub unannounced: Option<Vec<u64>>,
}

/// The one message of `truth/N/notes`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// Names for code that no symbol or metadata names.
    pub names: Vec<(Span, String)>,
    /// Functions, by the numbers that the metadata has for them.
    pub functions: BTreeMap<u64, String>,
    /// The lines of the case whose `expect` does not hold.
    pub unmet_expects: Vec<u32>,
    /// What hindsight has shown of frames that are older than the trace.
    pub eras: Vec<Era>,
}

/// Some frames that are older than the trace.
#[derive(Debug, Serialize, Deserialize)]
pub struct Era {
    /// Those that were seen to end, newest first: where control arrived, and the pcs and stack
    /// pointers that the frame may have had.
    pub confirmed: Vec<(Frame, Span, Span)>,
    /// The lowest and the highest that the thread's first stack pointer can have been.
    pub origin: Option<(u64, u64)>,
}
