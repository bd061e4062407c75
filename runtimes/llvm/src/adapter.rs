//! LLVM-compiled functions as a runtime.

use alloc::sync::Arc;
use alloc::vec::Vec;

use framecheck_core::{Address, Code, Context, Error, Frame, Memory, Pc, Precision, Rule, Runtime, Scope};
use framecheck_native::Module;

use crate::{CallSite, CallSites, Kinds, LoadError, Location, inlining, load};

/// The functions that have stack map records, in any number of loaded files.
///
/// Put it ahead of the native adapter, which owns all other code.
#[derive(Clone, Default)]
pub struct Llvm {
    files: Vec<(Arc<Module>, Arc<CallSites>)>,
}

impl Llvm {
    /// Adds the stack maps of `file`, from which `module` was parsed with the
    /// same `bias`. Returns whether it has any.
    ///
    /// # Errors
    /// Fails if the file or its section is malformed.
    pub fn attach(
        &mut self,
        module: &Arc<Module>,
        file: &[u8],
        bias: u64,
        kinds: &Kinds,
    ) -> Result<bool, LoadError> {
        let mut maps = load(file)?.maps;
        if maps.is_empty() {
            return Ok(false);
        }
        for map in &mut maps {
            map.relocate(Address(0), Address(bias));
        }
        self.files.push((module.clone(), Arc::new(CallSites::new(module.arch(), maps, kinds))));
        Ok(true)
    }

    /// Forgets the stack maps of a file that was unloaded.
    pub fn detach(&mut self, module: &Arc<Module>) {
        self.files.retain(|(other, _)| !Arc::ptr_eq(other, module));
    }

    /// The first record that describes a frame at `pc`.
    pub fn call_site(&self, pc: Pc) -> Option<CallSite<'_>> {
        self.file_at(pc)?.1.at(pc).next()
    }

    fn file_at(&self, pc: Pc) -> Option<(&Module, &CallSites)> {
        let (module, sites) = self.files.iter().find(|(module, _)| module.extent().contains(&pc.inside()))?;
        Some((module, sites))
    }

    fn module_at(&self, pc: Pc) -> Result<&Module, Error> {
        self.file_at(pc).map(|(module, _)| module).ok_or(Error::UnknownCode(pc.address))
    }
}

impl Runtime for Llvm {
    fn code_at(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        // In a stripped file no function has a length, but its records still
        // show which call sites are ours.
        let ours =
            |sites: &CallSites| sites.function_at(pc.inside()).is_some() || sites.at(pc).next().is_some();
        match self.file_at(pc) {
            Some((module, sites)) if ours(sites) => module.code_at(memory, pc),
            _ => Ok(None),
        }
    }

    fn landmark(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error> {
        self.module_at(pc)?.landmark(memory, pc)
    }

    fn resume(&self, memory: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        self.module_at(frame.pc)?.resume(memory, frame)
    }

    fn scopes(
        &self,
        memory: &dyn Memory,
        frame: &Frame,
        visit: &mut dyn FnMut(Scope),
    ) -> Result<Precision, Error> {
        let frame = &frame.context;
        let operands = self.call_site(frame.pc).and_then(|site| site.operands());
        let Some(frames) = operands.and_then(|operands| inlining::frames(operands.deopt)) else {
            return Ok(Precision::Absent);
        };
        for inlined in frames {
            let read = |location: Option<&Location>| {
                location.map(|it| it.read(memory, &frame.registers)).transpose()
            };
            let function = read(inlined.function)?.ok_or(Error::Metadata(frame.pc.address))?;
            visit(Scope { function, position: read(inlined.position)?.map(u64::cast_signed) });
        }
        Ok(Precision::Exact)
    }
}
