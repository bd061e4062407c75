//! Finds the blob that holds an address (`code/codeCache.cpp`, `memory/heap.cpp`).

use core::ops::Range;

use framecheck_core::{Address, Arch, Error, Memory};

use crate::field::{Field, Locator, c_string, past};
use crate::tables::{AttachError, Tables};
use crate::{HotSpot, Text};

/// A segment map's mark for a segment that belongs to no block.
const FREE: u64 = 0xff;
/// HotSpot has at most three.
const MOST_HEAPS: u64 = 16;

/// What a blob is, as far as that decides how its code is entered and left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlobKind {
    /// A compiled Java method.
    Nmethod,
    /// The compiled wrapper of a native method, or a method handle's linker.
    NativeWrapper,
    /// All of the template interpreter.
    Interpreter,
    /// Converts calls between interpreted and compiled code.
    Adapters,
    /// The interpreter's entries for method handles.
    MethodHandleAdapters,
    /// Finds the handler of an exception in a C2 frame.
    Exception,
    /// Replaces an invalidated compiled frame with interpreter frames.
    Deoptimization,
    /// Does the same for a frame that calls it.
    UncommonTrap,
    /// Stops compiled code at a safepoint poll.
    Safepoint,
    /// The stubs that bring a virtual thread's frames back to the stack.
    Continuations,
    /// Any other stub that has a blob to itself.
    Stub,
    /// Many stubs, whose bounds are not recorded.
    Stubs,
}

/// One piece of the code cache.
#[derive(Clone, Debug)]
pub struct Blob {
    /// The address of its `CodeBlob`.
    pub address: Address,
    /// What it is.
    pub kind: BlobKind,
    /// Its instructions.
    pub code: Range<Address>,
    /// Its name, such as `nmethod` or `vtable chunks`.
    pub name: Text,
    /// Bytes from its stack pointer to its caller's, once its frame is built.
    pub frame_size: i32,
}

#[derive(Clone)]
enum Heaps {
    One(Field),
    List { list: Field, length: Field, data: Field },
}

#[derive(Clone)]
pub(crate) struct CodeCache {
    arch: Arch,
    heaps: Heaps,
    low: Field,
    high: Field,
    segment_map: Field,
    log2_segment_size: Field,
    block_used: Field,
    block_size: u64,
    name: Field,
    code_begin: Locator,
    code_end: Field,
    frame_size: Field,
    /// Where a `DeoptimizationBlob` has the offsets of its entries. The tables list
    /// only the first. JDK 8's list none, but have the first field of a sibling class.
    deopt_entries: u64,
}

impl CodeCache {
    pub fn new(tables: &Tables) -> Result<Self, AttachError> {
        let list = tables.field(&["CodeCache::_heaps", "CodeCache::_heap"])?;
        let heaps = if tables.has("CodeCache::_heaps") {
            let length = tables.field(&["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?;
            Heaps::List { list, length, data: tables.field(&["GrowableArray<int>::_data"])? }
        } else {
            Heaps::One(list)
        };
        let (low, memory) = (tables.field(&["VirtualSpace::_low"])?, tables.offset(&["CodeHeap::_memory"])?);
        Ok(Self {
            arch: tables.arch,
            heaps,
            low: low.within(memory),
            high: tables.field(&["VirtualSpace::_high"])?.within(memory),
            segment_map: low.within(tables.offset(&["CodeHeap::_segmap"])?),
            log2_segment_size: tables.field(&["CodeHeap::_log2_segment_size"])?,
            block_used: tables.field(&["HeapBlock::Header::_used"])?,
            block_size: tables.size("HeapBlock")?,
            name: tables.field(&["CodeBlob::_name"])?,
            code_begin: tables.locator(&["CodeBlob::_code_begin", "CodeBlob::_code_offset"])?,
            code_end: tables.field(&["CodeBlob::_data_offset"])?,
            frame_size: tables.field(&["CodeBlob::_frame_size"])?,
            deopt_entries: tables.offset(&["DeoptimizationBlob::_unpack_offset"]).or_else(|_| {
                let sibling = tables.offset(&["RuntimeStub::_caller_must_gc_arguments"]);
                sibling.map(|it| it.checked_next_multiple_of(4).unwrap_or(u64::MAX))
            })?,
        })
    }

    /// The entries of the deoptimization blob: for a return, for an exception in
    /// registers, for re-execution, and for an exception in the thread.
    pub fn deopt_entries(&self, memory: &dyn Memory, blob: &Blob) -> Result<[Address; 4], Error> {
        let entry = |index: u64| {
            let offset =
                memory.unsigned(past(blob.address, self.deopt_entries.saturating_add(4 * index))?, 4)?;
            past(blob.code.start, offset)
        };
        Ok([entry(0)?, entry(1)?, entry(2)?, entry(3)?])
    }

    /// The heap that holds `address`, and where that starts. A JVM that is still
    /// starting has none.
    fn heap_at(&self, memory: &dyn Memory, address: Address) -> Result<Option<(Address, Address)>, Error> {
        let (slots, count) = match self.heaps {
            Heaps::One(heap) => (Address(heap.offset), 1),
            Heaps::List { list, length, data } => match list.global(memory)? {
                Address(0) => return Ok(None),
                list => (data.pointer(memory, list)?, length.count(memory, list)?),
            },
        };
        for index in 0..count.min(MOST_HEAPS) {
            let heap =
                Address(memory.word(self.arch, past(slots, index * u64::from(self.arch.abi().word))?)?);
            if heap.0 != 0 {
                let low = self.low.pointer(memory, heap)?;
                if (low..self.high.pointer(memory, heap)?).contains(&address) {
                    return Ok(Some((heap, low)));
                }
            }
        }
        Ok(None)
    }

    /// The `CodeBlob` of the block in use that holds `address`.
    fn blob_start(&self, memory: &dyn Memory, address: Address) -> Result<Option<Address>, Error> {
        let Some((heap, low)) = self.heap_at(memory, address)? else { return Ok(None) };
        let shift = Some(self.log2_segment_size.count(memory, heap)?).filter(|shift| *shift < 32);
        let (shift, map) = (shift.ok_or(Error::Metadata(address))?, self.segment_map.pointer(memory, heap)?);
        let mut segment = (address.0 - low.0) >> shift;
        loop {
            match memory.unsigned(past(map, segment)?, 1)? {
                FREE => return Ok(None),
                0 => break,
                back => segment = segment.checked_sub(back).ok_or(Error::Metadata(address))?,
            }
        }
        // A freed block keeps its part of the map.
        let block = past(low, segment << shift)?;
        let is_used = self.block_used.number(memory, block)? != 0;
        is_used.then(|| past(block, self.block_size)).transpose()
    }
}

impl HotSpot {
    /// The blob whose code holds `address`.
    ///
    /// # Errors
    /// Fails if the code cache is unreadable or contradicts itself.
    pub fn blob_at(&self, memory: &dyn Memory, address: Address) -> Result<Option<Blob>, Error> {
        let cache = &self.code_cache;
        let Some(blob) = cache.blob_start(memory, address)? else { return Ok(None) };
        let code =
            cache.code_begin.read(memory, blob, blob)?..blob.offset(cache.code_end.number(memory, blob)?)?;
        if !code.contains(&address) {
            return Ok(None);
        }
        let (name, words) = (cache.name.pointer(memory, blob)?, cache.frame_size.number(memory, blob)?);
        let kind = match c_string(memory, name, &mut [0; 32])? {
            b"nmethod" => BlobKind::Nmethod,
            b"native nmethod" => BlobKind::NativeWrapper,
            b"Interpreter" => BlobKind::Interpreter,
            b"I2C/C2I adapters" => BlobKind::Adapters,
            b"MethodHandles adapters" => BlobKind::MethodHandleAdapters,
            b"ExceptionBlob" => BlobKind::Exception,
            b"DeoptimizationBlob" => BlobKind::Deoptimization,
            b"UncommonTrapBlob" => BlobKind::UncommonTrap,
            b"SafepointBlob" => BlobKind::Safepoint,
            name if name.starts_with(b"StubRoutines (continuation") => BlobKind::Continuations,
            // Only a `BufferBlob` has no frame size at all.
            _ if words == 0 => BlobKind::Stubs,
            _ => BlobKind::Stub,
        };
        let frame_size =
            words.checked_mul(self.port.java.word.into()).and_then(|bytes| bytes.try_into().ok());
        let frame_size = frame_size.ok_or(Error::Metadata(address))?;
        Ok(Some(Blob { address: blob, kind, code, name: Text::terminated(name), frame_size }))
    }
}
