//! The Java methods in a machine frame: from `PcDesc`s and their scopes in compiled
//! code (`code/pcDesc.hpp`, `code/scopeDesc.cpp`), and from the frame itself in the
//! interpreter.

use core::ops::RangeInclusive;

use framecheck_core::{Address, Base, Error, Frame, Memory, Pc, PcKind, Precision, Rule, Scope, Source};

use crate::field::{Field, past};
use crate::nmethod::DebugInfo;
use crate::port::{METHOD_SLOT, SENDER_SP_SLOT};
use crate::tables::{AttachError, Tables};
use crate::{Blob, HotSpot};

/// `invokevirtual` to `invokedynamic`. HotSpot rewrites some to bytecodes of its own.
const INVOKES: RangeInclusive<u64> = 0xb6..=0xba;
const LAST_STANDARD_BYTECODE: u64 = 0xc9;

#[derive(Clone)]
pub(crate) struct PcDescs {
    size: u64,
    pc: Field,
    scope: Field,
}

impl PcDescs {
    pub fn new(tables: &Tables) -> Result<Self, AttachError> {
        Ok(Self {
            size: tables.size("PcDesc")?.max(1),
            pc: tables.field(&["PcDesc::_pc_offset"])?,
            scope: tables.field(&["PcDesc::_scope_decode_offset"])?,
        })
    }

    /// The first entry at or after `offset`, as its own offset and that of its scope.
    /// The sentinels at both ends have no scope.
    fn from(&self, memory: &dyn Memory, info: &DebugInfo, offset: i64) -> Result<Option<(i64, u64)>, Error> {
        let count = info.pc_descs.end.0.saturating_sub(info.pc_descs.start.0) / self.size;
        let entry = |index| Address(info.pc_descs.start.0 + index * self.size);
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            if self.pc.number(memory, entry(middle))? < offset { low = middle + 1 } else { high = middle }
        }
        if low == count {
            return Ok(None);
        }
        let scope = self.scope.count(memory, entry(low))?;
        Ok(Some((self.pc.number(memory, entry(low))?, scope)).filter(|_| scope != 0))
    }
}

/// One record of the scope stream.
struct Record {
    scope: Scope,
    /// The offset of the record that it is inlined in, or 0.
    caller: u64,
    /// It lists locals, operands or monitors, as only a safepoint's does.
    has_state: bool,
}

fn offset_in(blob: &Blob, address: Address) -> i64 {
    address.0.wrapping_sub(blob.code.start.0).cast_signed()
}

impl HotSpot {
    /// Whether the nmethod in `blob` describes a call that returns to `address`.
    pub(crate) fn has_pc_desc(
        &self,
        memory: &dyn Memory,
        blob: &Blob,
        address: Address,
    ) -> Result<bool, Error> {
        let (info, offset) = (self.nmethods.debug_info(memory, blob)?, offset_in(blob, address));
        Ok(self.pc_descs.from(memory, &info, offset)?.is_some_and(|(found, _)| found == offset))
    }

    fn record(&self, memory: &dyn Memory, info: &DebugInfo, offset: u64) -> Result<Record, Error> {
        let (abi, at) = (self.port.java, past(info.scopes, offset)?);
        let mut stream = self.stream(memory, at);
        let (caller, index, bci) = (stream.unsigned()?.into(), stream.unsigned()?, stream.unsigned()?);
        let has_state = stream.unsigned()? | stream.unsigned()? | stream.unsigned()? != 0;
        // A caller is written first, so a chain of them ends.
        let index = index.checked_sub(1).filter(|_| caller < offset).ok_or(Error::Metadata(at))?;
        let function = memory.word(abi.arch, past(info.metadata, u64::from(index) * u64::from(abi.word))?)?;
        Ok(Record { scope: Scope { function, position: Some(i64::from(bci) - 1) }, caller, has_state })
    }

    /// Whether a record is that of a safepoint at an instruction, such as a poll,
    /// and not that of the call before it.
    fn is_poll(&self, memory: &dyn Memory, record: &Record) -> Result<bool, Error> {
        let start = self.methods.bytecodes(memory, Address(record.scope.function))?.start;
        let bytecode = memory.unsigned(start.offset(record.scope.position.unwrap_or(0).max(0))?, 1)?;
        Ok(record.has_state && !INVOKES.contains(&bytecode) && bytecode <= LAST_STANDARD_BYTECODE)
    }

    /// A `PcDesc` marks the end of the range that it describes, so an interrupted
    /// pc belongs to the first that lies beyond it. Only a poll's is at its start.
    pub(crate) fn compiled_scopes(
        &self,
        memory: &dyn Memory,
        blob: &Blob,
        pc: Pc,
        visit: &mut dyn FnMut(Scope),
    ) -> Result<Precision, Error> {
        let (info, offset) = (self.nmethods.debug_info(memory, blob)?, offset_in(blob, pc.address));
        let mut found = self.pc_descs.from(memory, &info, offset)?;
        let mut precision = Precision::Nearest;
        if let Some((_, scope)) = found.filter(|(at, _)| *at == offset) {
            if pc.kind == PcKind::Returned || self.is_poll(memory, &self.record(memory, &info, scope)?)? {
                precision = Precision::Exact;
            } else {
                found = self.pc_descs.from(memory, &info, offset + 1)?;
            }
        }
        let Some((_, mut next)) = found else {
            visit(Scope { function: self.nmethod(memory, blob)?.method, position: None });
            return Ok(Precision::Nearest);
        };
        while next != 0 {
            let record = self.record(memory, &info, next)?;
            visit(record.scope);
            next = record.caller;
        }
        Ok(precision)
    }

    /// The method of an interpreter frame. The interpreter's own subroutines have
    /// none, nor has the end of a return, once the frame is gone.
    pub(crate) fn interpreted_scope(
        &self,
        memory: &dyn Memory,
        frame: &Frame,
    ) -> Result<Option<Scope>, Error> {
        let (port, registers) = (&self.port, &frame.context.registers);
        let (Rule::Layout(layout), _, abi) = frame.rule()? else { return Ok(None) };
        // A method entry's rule tracks the method, whose slot may not be there yet. That of
        // a subroutine may track the same register, but counts from the stack pointer.
        if layout.get(port.method) != Source::Unknown {
            let is_called =
                matches!(layout.caller_sp, Source::Value(Base::Register(reg), _) if reg == abi.sp);
            let function = layout.apply(abi, memory, registers)?.registers.get(port.method)?;
            return Ok((!is_called).then_some(Scope { function, position: None }));
        }
        if layout.caller_sp != Source::Memory(Base::Register(abi.fp), port.words(SENDER_SP_SLOT)) {
            return Ok(None);
        }
        let slot =
            |index| memory.word(abi.arch, Address(registers.get(abi.fp)?).offset(port.words(index).into())?);
        let function = slot(METHOD_SLOT)?;
        let bytecodes = self.methods.bytecodes(memory, Address(function))?;
        // The register is newer, but is put to other uses once the slot has been written.
        // Only what a template calls is sure to preserve it.
        let (pc, saved) = (frame.context.pc, slot(port.bcp_slot)?);
        let is_live = |bcp: &u64| {
            pc.kind == PcKind::Interrupted
                || (*bcp != saved && self.codelet_at(memory, pc.inside()).is_ok_and(|it| it.is_template))
        };
        let running = registers.get(port.bcp).ok().filter(is_live);
        let bcp = running.into_iter().chain([saved]).find(|bcp| bytecodes.contains(&Address(*bcp)));
        Ok(Some(Scope { function, position: bcp.map(|bcp| (bcp - bytecodes.start.0).cast_signed()) }))
    }
}
