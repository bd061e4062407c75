//! The code in ELF files, and LLVM's stack maps for some of it.

use std::sync::Arc;

use framecheck_core::{Context, Memory, Pc, Runtime};
use framecheck_llvm::{CallSite, Llvm, Location};
use framecheck_native::{Module, Native};
use framecheck_recording::{self as recording, Stop};

use super::{Adapter, unusable};
use crate::Error;
use crate::unwinder::Core;

#[derive(Default)]
pub(crate) struct Files {
    modules: Vec<(recording::Module, Arc<Module>)>,
    native: Native,
    llvm: Llvm,
}

impl Files {
    /// The stack map record for a frame at `pc`.
    pub fn call_site(&self, pc: Pc) -> Option<CallSite<'_>> {
        self.llvm.call_site(pc)
    }

    /// Where that record says the frame's values are.
    pub fn locations(&self, pc: Pc) -> impl Iterator<Item = &Location> {
        let operands = self.call_site(pc).and_then(|site| site.operands()).unwrap_or_default();
        operands.deopt.iter().chain(operands.gc_pairs.as_flattened()).chain(operands.gc_allocas)
    }
}

impl Adapter for Files {
    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        let process = stop.process;
        for (_, gone) in
            self.modules.extract_if(.., |(old, _)| !process.modules.iter().any(|new| old.is_same(new)))
        {
            self.llvm.detach(&gone);
        }
        let kinds = Core::kinds(&process.record_kinds);
        for new in &process.modules {
            if self.modules.iter().any(|(old, _)| old.is_same(new)) {
                continue;
            }
            let module = Arc::new(Module::parse(&new.file, new.bias).map_err(|error| unusable(new, error))?);
            self.llvm.attach(&module, &new.file, new.bias, &kinds).map_err(|error| unusable(new, error))?;
            self.modules.push((new.clone(), module));
        }
        self.native = self.modules.iter().map(|(_, module)| module.clone()).collect();
        Ok(())
    }

    fn runtimes(&self) -> Vec<&dyn Runtime> {
        vec![&self.llvm, &self.native]
    }

    fn values(&self, memory: &dyn Memory, frame: &Context) -> Vec<Option<u64>> {
        self.locations(frame.pc).map(|location| location.read(memory, &frame.registers).ok()).collect()
    }
}
