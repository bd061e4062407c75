//! What a Java thread knows of its own stack (`runtime/thread.hpp`, `runtime/vframeArray.hpp`).

use framecheck_core::{Address, Context, Error, Memory, Registers};

use crate::HotSpot;
use crate::field::{Field, past};
use crate::tables::{AttachError, Tables};

/// A `frame` has at most nine words.
const LARGEST_FRAME: u64 = 32;

#[derive(Clone)]
pub(crate) struct Threads {
    pub saved_exception_pc: u64,
    pub exception_pc: u64,
    vframe_array: Field,
    caller: u64,
    frame_size: u64,
}

impl Threads {
    pub fn new(tables: &Tables) -> Result<Self, AttachError> {
        Ok(Self {
            saved_exception_pc: tables.offset(&["JavaThread::_saved_exception_pc"])?,
            exception_pc: tables.offset(&["JavaThread::_exception_pc"])?,
            vframe_array: tables.field(&["JavaThread::_vframe_array_head"])?,
            caller: tables.offset(&["vframeArray::_caller"])?,
            frame_size: tables.size("frame")?,
        })
    }
}

impl HotSpot {
    /// The caller of the compiled frame that is being replaced with interpreter frames.
    ///
    /// The tables have no fields of a `frame`. It starts with the stack pointer and the
    /// pc. Later come the frame pointer and then `_unextended_sp`, which for the caller
    /// of a compiled frame is the stack pointer again.
    pub(crate) fn deoptimized_caller(&self, memory: &dyn Memory, frame: &Context) -> Result<Context, Error> {
        let (threads, abi) = (&self.threads, self.port.java);
        let array = threads.vframe_array.pointer(memory, Address(frame.registers.get(self.port.thread)?))?;
        if array.0 == 0 {
            return Err(Error::NoLandmark(frame.pc.address));
        }
        let word = |index: u64| {
            memory.word(abi.arch, past(past(array, threads.caller)?, index * u64::from(abi.word))?)
        };
        let (sp, words) = (word(0)?, LARGEST_FRAME.min(threads.frame_size / u64::from(abi.word)));
        let is_sp = |index| word(index).map(|word| (word == sp).then_some(index)).transpose();
        let unextended = (3..words).rev().find_map(is_sp).ok_or(Error::Metadata(array))??;
        let mut registers = Registers::default();
        registers.set(self.port.thread, frame.registers.get(self.port.thread)?);
        registers.set(abi.sp, sp);
        registers.set(abi.fp, word(unextended - 1)?);
        Ok(Context { pc: abi.return_address(word(1)?), registers })
    }
}
