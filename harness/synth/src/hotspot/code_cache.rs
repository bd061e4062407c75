//! Puts the routines into blobs and the blobs into heaps, and writes the headers
//! of both (`memory/heap.cpp`, `code/codeBlob.cpp`, `code/stubs.cpp`).

use std::ops::Range;

use super::jvm::Jvm;
use super::machine::Version;
use super::memory::Word;
use super::routine::{Kind, Routine};
use crate::case::Tier;
use crate::elf::Symbol;
use crate::emit::{Assembled, Label, Masm, Op, Origin};

/// `CodeOffsets::frame_never_safe`, and `Bytecodes::_illegal`.
const NONE: u64 = u64::MAX;
/// In a segment map: a segment that was never allocated.
const FREE_SEGMENT: u8 = 0xff;

/// The labels that part a heap block. [`Extent`] names them.
struct Blob {
    /// `None` for a block that has been freed.
    first: Option<Routine>,
    frame_size: i32,
    labels: [Label; 6],
}

/// The addresses that part a heap block.
pub(super) struct Extent {
    block: u64,
    pub blob: u64,
    pub code: u64,
    pub code_end: u64,
    pub data: u64,
    pub end: u64,
}

struct Heap {
    bounds: [Label; 2],
    blobs: Vec<Blob>,
}

/// Where everything went.
pub(super) struct CodeCache {
    /// The end of the native code.
    pub start: Label,
    natives: Vec<(String, [Label; 2])>,
    heaps: Vec<Heap>,
    /// Each codelet's first routine and its bounds.
    codelets: Vec<(Routine, [Label; 2])>,
    /// The operations in their final order.
    runs: Vec<Range<usize>>,
}

impl CodeCache {
    pub fn symbols(&self, code: &Assembled) -> Vec<Symbol> {
        let symbol = |(name, [start, end]): &(String, [Label; 2])| Symbol {
            name: name.clone(),
            range: code.address(*start)..code.address(*end),
            thumb: false,
        };
        self.natives.iter().map(symbol).collect()
    }
}

impl Jvm<'_> {
    fn log2_segment_size(&self) -> u32 {
        if self.m.version == Version::Jdk8 || self.m.word == 4 { 6 } else { 7 }
    }

    /// Adds `ops` to the layout, and returns a label for what follows them.
    fn place(&mut self, cache: &mut CodeCache, ops: impl IntoIterator<Item = Op>) -> Label {
        let start = self.program.len();
        ops.into_iter().for_each(|op| self.emit(op));
        let label = self.program.here();
        cache.runs.push(start..self.program.len());
        label
    }

    fn reserve(&self, class: &str) -> Op {
        Op::Reserve(self.memory.structs.size(class) as u32)
    }

    /// Where the deoptimisation blob has the offsets of its entries. vmStructs
    /// lists only the first. JDK 8's lists none, but shows where the fields of another
    /// subclass start, in the padding at the end of a `CodeBlob`.
    fn deopt_entries(&self) -> u64 {
        let structs = &self.memory.structs;
        let listed = structs.field("DeoptimizationBlob::_unpack_offset").and_then(|field| field.offset);
        listed.unwrap_or_else(|| {
            (structs.offset("RuntimeStub::_caller_must_gc_arguments") as u64).next_multiple_of(4)
        })
    }

    fn header_size(&self, kind: Kind) -> u64 {
        let entries = self.deopt_entries() + 4 * Routine::DEOPT_ENTRIES.len() as u64;
        self.memory.structs.size(kind.class()).max(if kind == Kind::Deoptimization { entries } else { 0 })
    }

    /// Puts the operations in their final order.
    pub fn lay_out(&mut self) -> CodeCache {
        let (version, (natives, heaps, codelets, runs)) = (self.m.version, Default::default());
        let mut cache = CodeCache { start: self.program.new_label(), natives, heaps, codelets, runs };
        self.program.origin = Origin::START_UP;
        let (generated, native): (Vec<Routine>, Vec<_>) =
            self.routines.keys().partition(|it| it.blob(version).is_some());
        for routine in native {
            let name = match routine {
                Routine::Native(function) => {
                    format!("Java_Case_{}", self.case.name(self.case.functions[function].name))
                }
                Routine::Vm(function) => function.name().into(),
                _ => self.case.start_name(),
            };
            let start = self.place(&mut cache, [Op::Align(16)]);
            cache.runs.push(self.routines[&routine].ops.clone());
            let end = self.place(&mut cache, []);
            cache.natives.push((name, [start, end]));
        }
        let segment = 1 << self.log2_segment_size();
        cache.start = self.place(&mut cache, [Op::Align(segment)]);
        for heap in 0..version.pick([1, 3, 3]) {
            let start = self.place(&mut cache, []);
            let members: Vec<_> = generated.iter().copied().filter(|it| self.heap_of(*it) == heap).collect();
            let blobs = [&[][..]].into_iter().chain(members.chunk_by(|a, b| a.shares_blob(*b, version)));
            let blobs = blobs.map(|routines| self.place_blob(&mut cache, routines)).collect();
            let end = self.place(&mut cache, [Op::Reserve(segment)]);
            cache.heaps.push(Heap { bounds: [start, end], blobs });
        }
        self.program.arrange(std::mem::take(&mut cache.runs));
        cache
    }

    /// From JDK 9 there are heaps for profiled code, for stubs and for the other
    /// nmethods.
    fn heap_of(&self, routine: Routine) -> usize {
        match routine {
            _ if self.m.version == Version::Jdk8 => 0,
            Routine::Nmethod(function, osr, _) if self.nmethods[&(function, osr)].tier == Tier::Baseline => 0,
            Routine::Nmethod(..) => 2,
            _ => 1,
        }
    }

    /// With no routines, this is the freed block that starts each heap.
    fn place_blob(&mut self, cache: &mut CodeCache, routines: &[Routine]) -> Blob {
        let (m, first) = (self.m, routines.first().copied());
        let kind = first.and_then(|first| first.blob(m.version)).map_or(Kind::Nmethod, |(_, kind)| kind);
        let (header, data_size) = match first {
            Some(Routine::Nmethod(function, osr, _)) => {
                let nmethod = &self.nmethods[&(function, osr)];
                (Some(Op::Label(nmethod.header)), nmethod.data_size(self))
            }
            _ => (None, 0),
        };
        let block = self.place(cache, []);
        let blob = self.place(cache, [self.reserve("HeapBlock")].into_iter().chain(header));
        let code =
            self.place(cache, [Op::Reserve(self.header_size(kind) as u32), Op::Align(m.code_alignment)]);
        let codelet = |routine: &Routine| routine.codelet(m.version);
        for group in routines.chunk_by(|a, b| codelet(a).is_some() && codelet(a) == codelet(b)) {
            self.place_routines(cache, group);
        }
        let code_end = self.place(cache, []);
        let data = self.place(cache, [Op::Align(m.word as u32)]);
        let end = self.place(cache, [Op::Reserve(data_size)]);
        self.place(cache, [Op::Align(1 << self.log2_segment_size())]);
        let frame_size = routines.iter().map(|routine| self.routines[routine].frame_size).max().unwrap_or(0);
        Blob { first, frame_size, labels: [block, blob, code, code_end, data, end] }
    }

    /// One routine with the header that it has inside its blob, or one codelet.
    fn place_routines(&mut self, cache: &mut CodeCache, routines: &[Routine]) {
        let (first, align) = (routines[0], Op::Align(self.m.code_alignment));
        let (start, is_codelet) = (self.place(cache, []), first.codelet(self.m.version).is_some());
        let header = match first {
            _ if is_codelet => vec![self.reserve("InterpreterCodelet"), align.clone()],
            // A VtableStub or an ICStub.
            Routine::VtableStub | Routine::ItableStub | Routine::InlineCacheStub(_) => {
                vec![Op::Align(self.m.word as u32), Op::Reserve(2 * self.m.word as u32)]
            }
            _ => vec![],
        };
        self.place(cache, header);
        cache.runs.extend(routines.iter().map(|routine| self.routines[routine].ops.clone()));
        if is_codelet {
            let end = self.place(cache, [align]);
            cache.codelets.push((first, [start, end]));
        }
    }

    pub fn write_code_cache(&mut self, cache: &CodeCache, code: &Assembled) {
        let heaps: Vec<_> =
            cache.heaps.iter().map(|heap| Word::Number(self.write_heap(heap, code))).collect();
        let (array, elements) =
            (self.memory.instance("GrowableArray<int>", 0), self.memory.add_words(&heaps));
        let count = heaps.len() as u64;
        self.memory.set(
            "GrowableArrayBase",
            array,
            &[("_len", count), ("_max", count), ("_capacity", count)],
        );
        self.memory.set("GrowableArray<int>", array, &[("_data", elements)]);
        let (Word::Number(only), Some(last)) = (heaps[0], cache.heaps.last()) else {
            unreachable!("there is a heap")
        };
        let (low, high) = (code.address(cache.start), code.address(last.bounds[1]));
        self.memory.set(
            "CodeCache",
            0,
            &[("_heap", only), ("_heaps", array), ("_low_bound", low), ("_high_bound", high)],
        );
        self.memory.set(
            "StubRoutines",
            0,
            &[("_call_stub_return_address", code.address(self.call_stub_return))],
        );
        self.write_codelets(&cache.codelets, code);
    }

    fn write_heap(&mut self, heap: &Heap, code: &Assembled) -> u64 {
        let ([low, high], shift) = (heap.bounds.map(|label| code.address(label)), self.log2_segment_size());
        let mut map = Vec::new();
        for blob in &heap.blobs {
            let [block, header, start, code_end, data, end] = blob.labels.map(|label| code.address(label));
            let extent = Extent { block, blob: header, code: start, code_end, data, end };
            let segments = (end - block).div_ceil(1 << shift);
            // Each entry says how far to hop back towards the block's start.
            map.extend([0].into_iter().chain((1..FREE_SEGMENT).cycle()).take(segments as usize));
            let fields = [("_length", segments), ("_used", blob.first.is_some().into())];
            self.memory.set("HeapBlock::Header", extent.block, &fields);
            self.write_blob(blob, &extent, code);
        }
        map.push(FREE_SEGMENT);
        let (address, segmap) = (self.memory.instance("CodeHeap", 0), self.memory.add_bytes(&map));
        self.memory.set("CodeHeap", address, &[("_log2_segment_size", shift.into())]);
        for (field, low, high) in
            [("CodeHeap::_memory", low, high), ("CodeHeap::_segmap", segmap, segmap + map.len() as u64)]
        {
            let fields = [("_low_boundary", low), ("_high_boundary", high), ("_low", low), ("_high", high)];
            self.memory.set("VirtualSpace", self.memory.address_of(address, field), &fields);
        }
        address
    }

    /// A freed block keeps the header of the nmethod that it held.
    fn write_blob(&mut self, blob: &Blob, extent: &Extent, code: &Assembled) {
        let (name, kind) =
            blob.first.and_then(|first| first.blob(self.m.version)).unwrap_or(("nmethod", Kind::Nmethod));
        let fields = [
            ("_name", self.memory.string(name)),
            ("_kind", kind as u64),
            ("_size", extent.end - extent.blob),
            ("_header_size", self.header_size(kind)),
            ("_content_offset", extent.code - extent.blob),
            ("_code_offset", extent.code - extent.blob),
            ("_data_offset", extent.data - extent.blob),
            ("_content_begin", extent.code),
            ("_code_begin", extent.code),
            ("_code_end", extent.data),
            ("_data_end", extent.end),
            ("_frame_size", (blob.frame_size / self.m.word) as u64),
            ("_frame_complete_offset", NONE),
        ];
        self.memory.set("CodeBlob", extent.blob, &fields);
        if kind == Kind::Deoptimization {
            for (entry, address) in
                Routine::DEOPT_ENTRIES.iter().zip((extent.blob + self.deopt_entries()..).step_by(4))
            {
                let generated =
                    self.routines.get(entry).unwrap_or(&self.routines[&Routine::UnusedDeoptEntry]);
                self.memory.put(address, 4, code.address(generated.label) - extent.code);
            }
        }
        if let Some(Routine::Nmethod(function, osr, _)) = blob.first
            && let Some(nmethod) = self.nmethods.remove(&(function, osr))
        {
            // Each has an id of its own, since the map shrinks.
            nmethod.write(self, code, extent, self.nmethods.len() as u64 + 1);
        }
    }

    fn write_codelets(&mut self, codelets: &[(Routine, [Label; 2])], code: &Assembled) {
        let (buffer, mut used) = (code.address(codelets[0].1[0]), 0);
        for (routine, bounds) in codelets {
            let [start, end] = bounds.map(|label| code.address(label));
            let bytecode = if let Routine::Template(opcode) = routine { *opcode as u64 } else { NONE };
            let description = self.memory.string(routine.codelet(self.m.version).unwrap_or_default());
            let fields = [("_size", end - start), ("_description", description), ("_bytecode", bytecode)];
            self.memory.set("InterpreterCodelet", start, &fields);
            used = end - buffer;
        }
        let (queue, count) = (self.memory.instance("StubQueue", 0), codelets.len() as u64);
        let fields = [
            ("_stub_buffer", buffer),
            ("_buffer_limit", used),
            ("_queue_end", used),
            ("_number_of_stubs", count),
        ];
        self.memory.set("StubQueue", queue, &fields);
        self.memory.set("AbstractInterpreter", 0, &[("_code", queue)]);
    }
}
