//! Virtual threads (`runtime/continuationEntry.hpp`).
//!
//! A thaw may leave a virtual thread's older frames in the heap. The oldest frame on the
//! stack then returns to a barrier, which thaws more. A walk stays on the stack: it goes
//! from that frame to the one that mounted the thread.

use framecheck_core::{Address, Base, Context, Error, Memory, Pc, Registers, Source, stack_switch};

use crate::HotSpot;
use crate::field::past;
use crate::tables::Tables;

/// JDK 21 lists neither variable in its tables, but has symbols for them.
pub(crate) const RETURN_PC: &str = "_ZN17ContinuationEntry10_return_pcE";
pub(crate) const RETURN_BARRIER: &str = "_ZN12StubRoutines19_cont_returnBarrierE";

#[derive(Clone, Copy)]
enum Entry {
    /// The offset of `JavaThread::_cont_entry`.
    Field(u64),
    /// The variable that points to the barrier, which begins by loading that field.
    Barrier(Address),
}

#[derive(Clone)]
pub(crate) struct Continuations {
    return_pc: Address,
    entry: Entry,
}

impl Continuations {
    /// `None` for a JVM that has none, or does not say where they are.
    pub fn new(tables: &Tables) -> Option<Self> {
        let listed = |name| tables.offset(&[name]).ok();
        let barrier = || tables.symbol(RETURN_BARRIER).map(Entry::Barrier);
        Some(Self {
            return_pc: listed("ContinuationEntry::_return_pc").map(Address).or(tables.symbol(RETURN_PC))?,
            entry: listed("JavaThread::_cont_entry").map(Entry::Field).or_else(barrier)?,
        })
    }
}

impl HotSpot {
    /// The offset in the thread from which the code at `address` first takes a new stack
    /// pointer, as only a return barrier does.
    pub(crate) fn barrier_offset(&self, memory: &dyn Memory, address: Address) -> Result<Option<u64>, Error> {
        Ok(match stack_switch(self.port.java, memory, Pc::interrupted(address))? {
            Some(Source::Memory(Base::Register(base), offset)) if base == self.port.thread => {
                offset.try_into().ok()
            }
            _ => None,
        })
    }

    /// The frame that mounted the virtual thread which `frame` is in or is thawing. Its
    /// stack pointer is the address of the `ContinuationEntry`.
    pub(crate) fn mounting_frame(&self, memory: &dyn Memory, frame: &Context) -> Result<Context, Error> {
        let (abi, lost) = (self.port.java, Error::NoLandmark(frame.pc.address));
        let (fields, thread) =
            (self.continuations.as_ref().ok_or(lost)?, frame.registers.get(self.port.thread)?);
        let offset = match fields.entry {
            Entry::Field(offset) => offset,
            Entry::Barrier(variable) => {
                self.barrier_offset(memory, Address(memory.word(abi.arch, variable)?))?.ok_or(lost)?
            }
        };
        let sp = memory.word(abi.arch, past(Address(thread), offset)?)?;
        let pc = abi.return_address(memory.word(abi.arch, fields.return_pc)?);
        // The thread knows only the innermost of nested continuations.
        let blob = self
            .blob_at(memory, pc.inside())?
            .filter(|_| frame.registers.get(abi.sp).is_ok_and(|own| own <= sp));
        let fp =
            Address(sp).offset(i64::from(blob.ok_or(lost)?.frame_size) - i64::from(self.port.words(2)))?;
        let mut registers = Registers::default();
        for (reg, value) in [(abi.sp, sp), (abi.fp, fp.0), (self.port.thread, thread)] {
            registers.set(reg, value);
        }
        Ok(Context { pc, registers })
    }
}
