//! A JVM's generated code as a runtime.

use alloc::string::String;

use framecheck_core::{
    Address, Code, Context, Convention, Error, Frame, Memory, Pc, PcKind, Precision, Rule, Runtime, Scope,
};

use crate::code_cache::CodeCache;
use crate::continuation::Continuations;
use crate::field::c_string;
use crate::interpreter::Interpreter;
use crate::method::Methods;
use crate::nmethod::Nmethods;
use crate::port::Port;
use crate::scopes::PcDescs;
use crate::stream::Stream;
use crate::tables::Tables;
use crate::thread::Threads;
use crate::{AttachError, Blob, BlobKind};

/// The code cache of one JVM.
///
/// It holds only the layout of the JVM's structures, and reads their contents at
/// each question. So it stays right as methods are compiled and freed.
///
/// A [`Scope`]'s function is the address of a `Method`, and its position a bytecode
/// index. [`HotSpot::method`] and [`HotSpot::line`] translate them.
#[derive(Clone)]
pub struct HotSpot {
    release: String,
    major: u32,
    pub(crate) port: Port,
    pub(crate) code_cache: CodeCache,
    pub(crate) nmethods: Nmethods,
    pub(crate) pc_descs: PcDescs,
    pub(crate) methods: Methods,
    pub(crate) interpreter: Interpreter,
    pub(crate) threads: Threads,
    pub(crate) continuations: Option<Continuations>,
}

impl HotSpot {
    /// Attaches to the JVM in `file`, which is loaded `bias` bytes above its link
    /// address in `memory`. Returns `None` if `file` is anything else.
    ///
    /// # Errors
    /// Names the field that is missing, if any is. A JVM that is still being loaded
    /// gives [`AttachError::NotReady`].
    pub fn attach(file: &[u8], bias: u64, memory: &dyn Memory) -> Result<Option<Self>, AttachError> {
        let Some(tables) = Tables::read(file, bias, memory)? else { return Ok(None) };
        let code_cache = CodeCache::new(&tables)?;
        let release = tables.field(&["Abstract_VM_Version::_s_vm_release"])?.global(memory)?;
        let release: String = String::from_utf8_lossy(c_string(memory, release, &mut [0; 64])?).into();
        // JDK 8, the last with a single heap, calls its VM 25.
        let number =
            release.split(|c: char| !c.is_ascii_digit()).next().and_then(|number| number.parse().ok());
        let major = if tables.has("CodeCache::_heaps") { number } else { Some(8) };
        let major = major
            .ok_or_else(|| AttachError::Missing("a version in Abstract_VM_Version::_s_vm_release".into()))?;
        Ok(Some(Self {
            release,
            major,
            port: Port::new(tables.arch, major),
            code_cache,
            nmethods: Nmethods::new(&tables)?,
            pc_descs: PcDescs::new(&tables)?,
            methods: Methods::new(&tables)?,
            interpreter: Interpreter::new(&tables)?,
            threads: Threads::new(&tables)?,
            continuations: Continuations::new(&tables),
        }))
    }

    /// The JDK's release, such as 17.
    pub fn major_version(&self) -> u32 {
        self.major
    }

    /// The VM's own version string.
    pub fn release(&self) -> &str {
        &self.release
    }

    pub(crate) fn stream<'a>(&self, memory: &'a dyn Memory, at: Address) -> Stream<'a> {
        Stream { memory, at, excluded: (self.major >= 20).into() }
    }

    fn blob_of(&self, memory: &dyn Memory, pc: Pc) -> Result<Blob, Error> {
        self.blob_at(memory, pc.inside())?.ok_or(Error::UnknownCode(pc.address))
    }
}

impl Runtime for HotSpot {
    fn code_at(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        let Some(blob) = self.blob_at(memory, pc.inside())? else { return Ok(None) };
        let mut code = Code {
            extent: blob.code.clone(),
            entries: [None; 3],
            likely_entry: None,
            abi: self.abi(blob.kind),
            cookie: blob.kind as u64,
            // The interpreter is written once. Patches to an nmethod leave its frames
            // as they were. Other blobs are refilled, and have no identity.
            patchable: !matches!(blob.kind, BlobKind::Interpreter | BlobKind::Nmethod),
        };
        if blob.kind == BlobKind::Nmethod {
            let nmethod = self.nmethod(memory, &blob)?;
            let bounds = [blob.code.start, nmethod.call_stubs.start, nmethod.call_stubs.end, blob.code.end];
            let part =
                bounds.windows(2).map(|pair| pair[0]..pair[1]).find(|part| part.contains(&pc.inside()));
            code.extent = part.ok_or(Error::Metadata(pc.address))?;
            code.cookie = nmethod.compile_id;
            code.entries = [Some(nmethod.verified_entry), Some(nmethod.entry), nmethod.osr_entry]
                .map(|entry| entry.filter(|entry| code.extent.contains(entry)).map(Pc::interrupted));
        }
        Ok(Some(code))
    }

    fn landmark(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error> {
        if pc.kind == PcKind::Interrupted {
            return Ok(None);
        }
        let blob = self.blob_of(memory, pc)?;
        // The frame size holds at safepoints. Around a call of a leaf routine, or in a
        // stub, there may be more on the stack.
        let is_complete = match blob.kind {
            BlobKind::Nmethod if self.nmethod(memory, &blob)?.deopt_handlers.contains(&pc.address) => {
                return Ok(Some(Rule::Patched));
            }
            BlobKind::Continuations if self.barrier_offset(memory, pc.address)?.is_some() => {
                return Ok(Some(Rule::Patched));
            }
            BlobKind::Nmethod => self.has_pc_desc(memory, &blob, pc.address)?,
            kind => kind == BlobKind::Exception,
        };
        Ok(is_complete.then(|| Rule::Layout(self.compiled_frame(&blob))))
    }

    fn convention(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Convention>, Error> {
        self.convention_in(memory, &self.blob_of(memory, pc)?, pc)
            .map(|stated| Some(Convention::Stated(stated)))
    }

    fn resume(&self, memory: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        let (blob, abi) = (self.blob_of(memory, frame.pc)?, self.port.java);
        match blob.kind {
            BlobKind::Nmethod => {}
            BlobKind::Continuations => return self.mounting_frame(memory, frame).map(Some),
            _ => return self.deoptimized_caller(memory, frame).map(Some),
        }
        let slot = self.nmethods.original_pc_slot(memory, &blob, Address(frame.registers.get(abi.sp)?))?;
        let pc = abi.return_address(memory.word(abi.arch, slot)?);
        if !blob.code.contains(&pc.inside()) {
            return Err(Error::Metadata(frame.pc.address));
        }
        Ok(Some(Context { pc, ..*frame }))
    }

    fn scopes(
        &self,
        memory: &dyn Memory,
        frame: &Frame,
        visit: &mut dyn FnMut(Scope),
    ) -> Result<Precision, Error> {
        let pc = frame.context.pc;
        let blob = self.blob_of(memory, pc)?;
        let scope = match blob.kind {
            BlobKind::Interpreter => self.interpreted_scope(memory, frame)?,
            BlobKind::NativeWrapper => {
                Some(Scope { function: self.nmethod(memory, &blob)?.method, position: None })
            }
            // A call stub runs on the way to the callee. Its own method is its caller.
            BlobKind::Nmethod if !self.nmethod(memory, &blob)?.call_stubs.contains(&pc.inside()) => {
                return self.compiled_scopes(memory, &blob, pc, visit);
            }
            _ => None,
        };
        Ok(scope.map(visit).map_or(Precision::Absent, |()| Precision::Exact))
    }
}
