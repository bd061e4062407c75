//! All the ELF files of a process, as one runtime.

use alloc::sync::Arc;
use alloc::vec::Vec;

use framecheck_core::{Address, Code, Context, Error, Memory, Pc, Rule, Runtime, Watched};

use crate::Module;
use crate::trampoline::Trampoline;

/// The native code of a process.
#[derive(Clone, Default)]
pub struct Native {
    /// In address order.
    modules: Vec<Arc<Module>>,
}

impl FromIterator<Arc<Module>> for Native {
    fn from_iter<I: IntoIterator<Item = Arc<Module>>>(modules: I) -> Self {
        let mut modules: Vec<_> = modules.into_iter().collect();
        modules.sort_by_key(|module| module.extent().end);
        Self { modules }
    }
}

impl Native {
    /// The module whose code spans `address`.
    pub fn module_at(&self, address: Address) -> Option<&Module> {
        let module =
            self.modules.get(self.modules.partition_point(|module| module.extent().end <= address))?;
        module.extent().contains(&address).then_some(module)
    }

    fn trampoline(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Trampoline>, Error> {
        let Some(first) = self.modules.first() else { return Ok(None) };
        let nearby = Nearby { native: self, memory, code: Watched::new(memory) };
        nearby.code.vouch_for(Trampoline::at(first.arch(), &nearby, pc))
    }
}

/// The memory around a pc. Beyond the code nothing need be mapped, but unreadable code may be a
/// trampoline, whose module would give a wrong rule for it.
struct Nearby<'a> {
    native: &'a Native,
    memory: &'a dyn Memory,
    code: Watched<'a>,
}

impl Memory for Nearby<'_> {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), Error> {
        let is_code = |address| self.native.module_at(address).is_some_and(|it| it.has_code_at(address));
        let last = address.offset(buffer.len() as i64 - 1)?;
        let memory: &dyn Memory = if is_code(address) && is_code(last) { &self.code } else { self.memory };
        memory.read(address, buffer)
    }
}

impl Runtime for Native {
    fn code_at(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        if let Some(trampoline) = self.trampoline(memory, pc)? {
            return Ok(Some(trampoline.code()));
        }
        self.module_at(pc.inside()).map_or(Ok(None), |module| module.code_at(memory, pc))
    }

    fn landmark(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error> {
        if self.trampoline(memory, pc)?.is_some() {
            return Ok(Some(Rule::Resume));
        }
        self.module_at(pc.inside()).map_or(Ok(None), |module| module.landmark(memory, pc))
    }

    fn resume(&self, memory: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        if let Some(trampoline) = self.trampoline(memory, frame.pc)? {
            return trampoline.resume(memory, frame).map(Some);
        }
        self.module_at(frame.pc.inside()).ok_or(Error::UnknownCode(frame.pc.address))?.resume(memory, frame)
    }
}
