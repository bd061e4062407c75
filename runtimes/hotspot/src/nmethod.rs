//! Compiled methods (`code/nmethod.hpp`), in each of their layouts.

use core::ops::Range;

use framecheck_core::{Address, Error, Memory};

use crate::field::{Field, Locator, past};
use crate::tables::{AttachError, Tables};
use crate::{Blob, HotSpot};

/// `InvocationEntryBci`: the method was compiled to be called.
const NOT_OSR: i64 = -1;

/// A compiled method. Its code is its body, then its call stubs, then its
/// exception and deopt handlers.
#[derive(Clone, Debug)]
pub struct Nmethod {
    /// The method, as in [`Scope::function`](framecheck_core::Scope).
    pub method: u64,
    /// Differs from that of any other compilation.
    pub compile_id: u64,
    /// 1 to 3 for C1, and 4 for C2.
    pub level: u8,
    /// Where a call arrives that still needs its inline cache check.
    pub entry: Address,
    /// Where other calls arrive.
    pub verified_entry: Address,
    /// Where the interpreter jumps to, if this is for on-stack replacement.
    pub osr_entry: Option<Address>,
    /// The end of the first prologue, and of an entry barrier after it.
    pub frame_complete: Address,
    /// The stubs through which its calls reach distant or interpreted methods.
    pub call_stubs: Range<Address>,
    /// What a return address into an invalidated frame is replaced with, at ordinary
    /// calls and at those of method handles.
    pub(crate) deopt_handlers: [Address; 2],
}

/// Where an nmethod's debug information is.
pub(crate) struct DebugInfo {
    pub pc_descs: Range<Address>,
    pub scopes: Address,
    pub metadata: Address,
}

#[derive(Clone)]
enum Storage {
    /// Up to JDK 22, all is in the blob.
    Inline { metadata: Field, dependencies: Field },
    /// From JDK 23 the scopes have an allocation of their own. The metadata follows the
    /// code, or from JDK 25 the relocations in a third allocation.
    Split { immutable: Field, data: Locator, metadata: Field },
}

#[derive(Clone)]
pub(crate) struct Nmethods {
    method: Field,
    compile_id: Field,
    level: Field,
    entry: Locator,
    verified_entry: Locator,
    entry_bci: Field,
    osr_entry: Field,
    frame_complete: Field,
    stubs: Field,
    exception_handler: Field,
    deopt_handlers: [Locator; 2],
    orig_pc: Field,
    pc_descs: Field,
    scopes: Locator,
    storage: Storage,
}

impl Nmethods {
    pub fn new(tables: &Tables) -> Result<Self, AttachError> {
        let storage = if tables.has("nmethod::_immutable_data") {
            Storage::Split {
                immutable: tables.field(&["nmethod::_immutable_data"])?,
                data: tables.locator(&["CodeBlob::_mutable_data", "CodeBlob::_data_offset"])?,
                metadata: if tables.has("CodeBlob::_mutable_data") {
                    tables.field(&["CodeBlob::_relocation_size"])?
                } else {
                    tables.field(&["nmethod::_metadata_offset"])?
                },
            }
        } else {
            Storage::Inline {
                metadata: tables.field(&["nmethod::_metadata_offset"])?,
                dependencies: tables.field(&["nmethod::_dependencies_offset"])?,
            }
        };
        Ok(Self {
            method: tables.field(&["nmethod::_method", "CompiledMethod::_method"])?,
            compile_id: tables.field(&["nmethod::_compile_id"])?,
            level: tables.field(&["nmethod::_comp_level"])?,
            entry: tables.locator(&["nmethod::_entry_point", "nmethod::_entry_offset"])?,
            verified_entry: tables
                .locator(&["nmethod::_verified_entry_point", "nmethod::_verified_entry_offset"])?,
            entry_bci: tables.field(&["nmethod::_entry_bci"])?,
            osr_entry: tables.field(&["nmethod::_osr_entry_point"])?,
            frame_complete: tables.field(&["CodeBlob::_frame_complete_offset"])?,
            stubs: tables.field(&["nmethod::_stub_offset"])?,
            exception_handler: tables.field(&["nmethod::_exception_offset"])?,
            deopt_handlers: [
                tables.locator(&[
                    "nmethod::_deoptimize_offset",
                    "CompiledMethod::_deopt_handler_begin",
                    "nmethod::_deopt_handler_offset",
                ])?,
                tables.locator(&[
                    "nmethod::_deoptimize_mh_offset",
                    "CompiledMethod::_deopt_mh_handler_begin",
                    "nmethod::_deopt_mh_handler_offset",
                ])?,
            ],
            orig_pc: tables.field(&["nmethod::_orig_pc_offset"])?,
            pc_descs: tables.field(&["nmethod::_scopes_pcs_offset"])?,
            scopes: tables
                .locator(&["nmethod::_scopes_data_offset", "CompiledMethod::_scopes_data_begin"])?,
            storage,
        })
    }

    /// The slot in which the frame at `sp` keeps its original return address.
    pub fn original_pc_slot(&self, memory: &dyn Memory, blob: &Blob, sp: Address) -> Result<Address, Error> {
        past(sp, self.orig_pc.count(memory, blob.address)?)
    }

    pub fn debug_info(&self, memory: &dyn Memory, blob: &Blob) -> Result<DebugInfo, Error> {
        let blob = blob.address;
        let from = |origin, field: Field| past(origin, field.count(memory, blob)?);
        Ok(match self.storage {
            Storage::Inline { metadata, dependencies } => DebugInfo {
                pc_descs: from(blob, self.pc_descs)?..from(blob, dependencies)?,
                scopes: self.scopes.read(memory, blob, blob)?,
                metadata: from(blob, metadata)?,
            },
            Storage::Split { immutable, data, metadata } => {
                let immutable = immutable.pointer(memory, blob)?;
                let scopes = self.scopes.read(memory, blob, immutable)?;
                let metadata = from(data.read(memory, blob, blob)?, metadata)?;
                DebugInfo { pc_descs: from(immutable, self.pc_descs)?..scopes, scopes, metadata }
            }
        })
    }
}

impl HotSpot {
    /// Reads the rest of a blob of the kind `Nmethod` or `NativeWrapper`.
    ///
    /// # Errors
    /// Fails if it is unreadable.
    pub fn nmethod(&self, memory: &dyn Memory, blob: &Blob) -> Result<Nmethod, Error> {
        let (fields, this, code) = (&self.nmethods, blob.address, &blob.code);
        let in_blob = |field: Field| this.offset(field.number(memory, this)?);
        let deopt_handler = |index: usize| fields.deopt_handlers[index].read(memory, this, this);
        // A part that a method lacks has an offset that lies outside its code.
        let first_of = |starts: &[Address]| starts.iter().copied().filter(|start| code.contains(start)).min();
        let deopt_handlers = [deopt_handler(0)?, deopt_handler(1)?];
        let handlers = first_of(&[in_blob(fields.exception_handler)?, deopt_handlers[0]]).unwrap_or(code.end);
        let is_osr = fields.entry_bci.number(memory, this)? != NOT_OSR;
        Ok(Nmethod {
            method: fields.method.pointer(memory, this)?.0,
            compile_id: fields.compile_id.number(memory, this)?.cast_unsigned(),
            level: fields.level.number(memory, this)? as u8,
            entry: fields.entry.read(memory, this, code.start)?,
            verified_entry: fields.verified_entry.read(memory, this, code.start)?,
            osr_entry: is_osr.then(|| fields.osr_entry.pointer(memory, this)).transpose()?,
            frame_complete: code.start.offset(fields.frame_complete.number(memory, this)?)?,
            call_stubs: first_of(&[in_blob(fields.stubs)?, handlers]).unwrap_or(code.end)..handlers,
            deopt_handlers,
        })
    }
}
