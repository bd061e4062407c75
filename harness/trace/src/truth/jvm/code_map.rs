//! The bounds and entry points of HotSpot's generated code.
//!
//! This is the truth's own reader of the vmStructs tables. It reads no frame size,
//! scope or saved slot.

use std::collections::HashMap;
use std::ops::Range;

use framecheck_recording::{Arch, Memory, Module, Stop};
use object::{Object, ObjectSymbol};

use crate::Error;

/// Real tables have about a thousand entries, and interpreters some 300 codelets.
const MOST_ENTRIES: u64 = 50_000;
/// The entry for a rethrown exception is its codelet's first instruction, after a
/// header and padding of less than this.
const RETHROW_WITHIN: u64 = 96;

/// What runs at some address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Code of the interpreter that runs within a method's frame.
    Template(Purpose),
    /// Code that the interpreter jumps to in order to start a method.
    MethodEntry,
    /// Code that passes arguments between interpreted and compiled code.
    Adapter,
    /// A compiled Java method, its entries, and its deopt handlers.
    Compiled {
        entries: [u64; 3],
        deopt_handlers: [u64; 2],
    },
    /// A blob that replaces a compiled frame with interpreter frames.
    Rebuilder,
    /// A blob that a thread is sent to from a safepoint poll.
    Safepoint,
    /// The stubs that bring a virtual thread's frames back to the stack.
    Thaw,
    Stub,
    /// Anything outside the code cache.
    Native,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Calls return to it.
    Returns,
    Exceptions,
    Other,
}

/// A blob, or a codelet of the interpreter.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub kind: Kind,
    pub extent: Range<u64>,
}

impl Piece {
    pub const NATIVE: Self = Self { kind: Kind::Native, extent: 0..0 };

    /// Whether a method starts at `pc`.
    pub fn is_entry(&self, pc: u64) -> bool {
        matches!(&self.kind, Kind::Compiled { entries, .. } if entries.contains(&pc))
    }

    pub fn is_deopt_handler(&self, pc: u64) -> bool {
        matches!(&self.kind, Kind::Compiled { deopt_handlers, .. } if deopt_handlers.contains(&pc))
    }

    /// Whether an exception that a callee has thrown arrives at `pc`.
    pub fn is_rethrow(&self, pc: u64) -> bool {
        self.kind == Kind::Template(Purpose::Exceptions) && pc - self.extent.start < RETHROW_WITHIN
    }
}

/// A field's offset, or a static one's address, and whether it is a pointer.
#[derive(Clone, Copy)]
pub(super) struct Field {
    pub offset: u64,
    size: usize,
    is_pointer: bool,
}

/// The fields that are needed, each under the name that JDK 17 has for it, with
/// those of other releases.
const NEEDED: [&[&str]; 22] = [
    &["CodeCache::_heaps", "CodeCache::_heap"],
    &["CodeHeap::_memory"],
    &["CodeHeap::_segmap"],
    &["CodeHeap::_log2_segment_size"],
    &["VirtualSpace::_low"],
    &["VirtualSpace::_high"],
    &["CodeBlob::_name"],
    &["CodeBlob::_size"],
    &["CodeBlob::_code_begin", "CodeBlob::_code_offset"],
    &["nmethod::_entry_point", "nmethod::_entry_offset"],
    &["nmethod::_verified_entry_point", "nmethod::_verified_entry_offset"],
    &["nmethod::_osr_entry_point"],
    &["nmethod::_entry_bci"],
    &[
        "CompiledMethod::_deopt_handler_begin",
        "nmethod::_deoptimize_offset",
        "nmethod::_deopt_handler_offset",
    ],
    &[
        "CompiledMethod::_deopt_mh_handler_begin",
        "nmethod::_deoptimize_mh_offset",
        "nmethod::_deopt_mh_handler_offset",
    ],
    &["AbstractInterpreter::_code"],
    &["StubQueue::_stub_buffer"],
    &["StubQueue::_queue_begin"],
    &["StubQueue::_queue_end"],
    &["InterpreterCodelet::_size"],
    &["InterpreterCodelet::_description"],
    &["HeapBlock"],
];
/// Those of the list of heaps, which JDK 8 does not have.
const LIST: [&[&str]; 2] =
    [&["GrowableArrayBase::_len", "GenericGrowableArray::_len"], &["GrowableArray<int>::_data"]];

pub(super) struct CodeMap {
    arch: Arch,
    fields: HashMap<&'static str, Field>,
    has_one_heap: bool,
    /// The variable that holds the return address of calls from C++ into Java.
    call_stub_return: Option<u64>,
    /// In address order, once the interpreter has run.
    codelets: Vec<Piece>,
}

fn text(memory: &dyn Memory, address: u64) -> Option<String> {
    let byte = |at| {
        let mut byte = [0];
        memory.read(at, &mut byte).map(|()| byte[0])
    };
    let bytes = (0..128).map(|index| byte(address.checked_add(index)?)).take_while(|byte| *byte != Some(0));
    Some(String::from_utf8_lossy(&bytes.collect::<Option<Vec<_>>>()?).into())
}

/// Every field of the JVM in `module`, and each type with its size as an offset. It
/// is `None` for another file, and until the JVM has filled in its tables.
pub(super) fn exported(module: &Module, stop: &Stop<'_>) -> Option<HashMap<String, Field>> {
    let (arch, file) = (stop.process.arch, object::File::parse(&*module.file).ok()?);
    let word = |address| stop.memory.word(arch, address);
    let variables: HashMap<_, _> = (file.dynamic_symbols().chain(file.symbols()))
        .filter(|symbol| !symbol.is_undefined())
        .filter_map(|symbol| {
            Some((
                symbol.name().ok()?.strip_prefix("gHotSpotVM")?,
                word(symbol.address().wrapping_add(module.bias))?,
            ))
        })
        .collect();
    let variable = |name: String| variables.get(&*name).copied();
    let cell = |table, entry: u64, column| {
        word(entry.checked_add(variable(format!("{table}Entry{column}Offset"))?)?)
    };
    let name =
        |table, entry, column| text(stop.memory, cell(table, entry, column).filter(|name| *name != 0)?);
    let entries = |table| {
        let (first, stride) = (variable(format!("{table}s"))?, variable(format!("{table}EntryArrayStride"))?);
        let addresses = (0..MOST_ENTRIES).map(move |index| first.wrapping_add(index.wrapping_mul(stride)));
        Some(addresses.map_while(move |entry| Some((entry, name(table, entry, "TypeName")?))))
    };
    let mut fields = HashMap::new();
    for (entry, owner) in entries("Struct")? {
        let place = if cell("Struct", entry, "IsStatic")? as u32 == 0 { "Offset" } else { "Address" };
        let spelled = name("Struct", entry, "TypeString").unwrap_or_default();
        let is_pointer = spelled == "address" || spelled.contains('*');
        let size = if is_pointer {
            arch.word()
        } else if ["u2", "uint16_t"].contains(&&*spelled) {
            2
        } else {
            4
        };
        let field = Field { offset: cell("Struct", entry, place)?, size, is_pointer };
        fields.insert(format!("{owner}::{}", name("Struct", entry, "FieldName")?), field);
    }
    if fields.is_empty() {
        return None;
    }
    for (entry, name) in entries("Type")? {
        fields.insert(name, Field { offset: cell("Type", entry, "Size")?, size: 0, is_pointer: false });
    }
    Some(fields)
}

impl CodeMap {
    /// The map of the JVM that the process has loaded, if any.
    pub fn find(stop: &Stop<'_>) -> Result<Option<Self>, Error> {
        let Some((module, all)) =
            stop.process.modules.iter().find_map(|module| Some((module, exported(module, stop)?)))
        else {
            return Ok(None);
        };
        let field = |names: &'static [&'static str]| {
            let found = names.iter().find_map(|name| Some((names[0], *all.get(*name)?)));
            found.ok_or_else(|| {
                Error::Unsupported(format!("{}: the JVM's vmStructs tables lack {}", module.name, names[0]))
            })
        };
        let has_one_heap = !all.contains_key("CodeCache::_heaps");
        let needed = NEEDED.into_iter().chain(LIST.into_iter().filter(|_| !has_one_heap));
        Ok(Some(Self {
            arch: stop.process.arch,
            fields: needed.map(field).collect::<Result<_, _>>()?,
            has_one_heap,
            call_stub_return: all.get("StubRoutines::_call_stub_return_address").map(|field| field.offset),
            codelets: Vec::new(),
        }))
    }

    fn get(&self, memory: &dyn Memory, object: u64, name: &str) -> Option<u64> {
        let (Field { offset, size, .. }, mut bytes) = (self.fields[name], [0; 8]);
        memory.read(object.checked_add(offset)?, &mut bytes[..size])?;
        Some(u64::from_le_bytes(bytes))
    }

    /// A pointer, or in other releases an offset from `origin`.
    fn address(&self, memory: &dyn Memory, object: u64, name: &str, origin: u64) -> Option<u64> {
        self.get(memory, object, name)?.checked_add(if self.fields[name].is_pointer { 0 } else { origin })
    }

    /// Where Java code returns to when C++ has called it.
    pub fn call_stub_return(&self, memory: &dyn Memory) -> Option<u64> {
        memory.word(self.arch, self.call_stub_return?)
    }

    fn heaps(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        let root = self.get(memory, 0, "CodeCache::_heaps")?;
        if self.has_one_heap {
            return Some(vec![root]);
        }
        let data = self.get(memory, root, "GrowableArray<int>::_data")?;
        let count = self.get(memory, root, "GrowableArrayBase::_len")?.min(16);
        (0..count)
            .map(|index| memory.word(self.arch, data.checked_add(index * self.arch.word() as u64)?))
            .collect()
    }

    fn blob(&self, memory: &dyn Memory, pc: u64) -> Option<u64> {
        let bound =
            |heap: u64, space, end| self.get(memory, heap.checked_add(self.fields[space].offset)?, end);
        let (heap, low) = self.heaps(memory)?.into_iter().find_map(|heap| {
            let low = bound(heap, "CodeHeap::_memory", "VirtualSpace::_low")?;
            (low..bound(heap, "CodeHeap::_memory", "VirtualSpace::_high")?)
                .contains(&pc)
                .then_some((heap, low))
        })?;
        let shift = self.get(memory, heap, "CodeHeap::_log2_segment_size")?.min(32);
        let (map, mut segment) =
            (bound(heap, "CodeHeap::_segmap", "VirtualSpace::_low")?, (pc - low) >> shift);
        let mut back = [1];
        while back[0] != 0 {
            memory.read(map.checked_add(segment)?, &mut back)?;
            segment = segment.checked_sub(back[0].into())?;
        }
        (low + (segment << shift)).checked_add(self.fields["HeapBlock"].offset)
    }

    pub fn piece(&mut self, memory: &dyn Memory, pc: u64) -> Piece {
        self.codelet(pc).or_else(|| self.look_up(memory, pc)).unwrap_or(Piece::NATIVE)
    }

    /// The addresses of all the codelets.
    pub fn interpreter(&self) -> Range<u64> {
        self.codelets
            .first()
            .zip(self.codelets.last())
            .map_or(0..0, |(first, last)| first.extent.start..last.extent.end)
    }

    fn codelet(&self, pc: u64) -> Option<Piece> {
        let codelet = self.codelets.get(self.codelets.partition_point(|codelet| codelet.extent.end <= pc))?;
        codelet.extent.contains(&pc).then(|| codelet.clone())
    }

    fn look_up(&mut self, memory: &dyn Memory, pc: u64) -> Option<Piece> {
        let blob = self.blob(memory, pc)?;
        let kind = match &*text(memory, self.get(memory, blob, "CodeBlob::_name")?)? {
            "Interpreter" => {
                self.codelets = self.read_codelets(memory)?;
                return self.codelet(pc);
            }
            "nmethod" | "native nmethod" => self.compiled(memory, blob)?,
            "I2C/C2I adapters" => Kind::Adapter,
            "MethodHandles adapters" => Kind::MethodEntry,
            "DeoptimizationBlob" | "UncommonTrapBlob" => Kind::Rebuilder,
            "SafepointBlob" => Kind::Safepoint,
            name if name.starts_with("StubRoutines (continuation") => Kind::Thaw,
            _ => Kind::Stub,
        };
        Some(Piece { kind, extent: blob..blob.checked_add(self.get(memory, blob, "CodeBlob::_size")?)? })
    }

    fn compiled(&self, memory: &dyn Memory, blob: u64) -> Option<Kind> {
        let address = |name, origin| self.address(memory, blob, name, origin);
        let code = address("CodeBlob::_code_begin", blob)?;
        let is_osr = self.get(memory, blob, "nmethod::_entry_bci")? != u64::from(u32::MAX);
        Some(Kind::Compiled {
            entries: [
                address("nmethod::_entry_point", code)?,
                address("nmethod::_verified_entry_point", code)?,
                if is_osr { address("nmethod::_osr_entry_point", code)? } else { 0 },
            ],
            deopt_handlers: [
                address("CompiledMethod::_deopt_handler_begin", blob)?,
                address("CompiledMethod::_deopt_mh_handler_begin", blob)?,
            ],
        })
    }

    fn read_codelets(&self, memory: &dyn Memory) -> Option<Vec<Piece>> {
        let queue = self.get(memory, 0, "AbstractInterpreter::_code")?;
        let buffer = self.get(memory, queue, "StubQueue::_stub_buffer")?;
        let mut at = self.address(memory, queue, "StubQueue::_queue_begin", buffer)?;
        let (last, mut codelets) =
            (self.address(memory, queue, "StubQueue::_queue_end", buffer)?, Vec::new());
        while at < last && codelets.len() < MOST_ENTRIES as usize {
            let end = self.address(memory, at, "InterpreterCodelet::_size", at)?;
            let description = text(memory, self.get(memory, at, "InterpreterCodelet::_description")?)?;
            let kind = match &*description {
                entry if entry.contains("method entry point") => Kind::MethodEntry,
                "return entry points" | "invoke return entry points" | "deoptimization entry points" => {
                    Kind::Template(Purpose::Returns)
                }
                "exception handling" => Kind::Template(Purpose::Exceptions),
                _ => Kind::Template(Purpose::Other),
            };
            codelets.push(Piece { kind, extent: at..end });
            at = end;
        }
        Some(codelets)
    }
}
