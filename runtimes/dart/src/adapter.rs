//! All the snapshots of a process, as one runtime.

use alloc::sync::Arc;
use alloc::vec::Vec;

use framecheck_core::{
    Abi, Address, Code, Context, Convention, Error, Frame, Memory, Pc, PcKind, Precision, Rule, Runtime,
    Scope,
};

use crate::{Entry, Snapshot, Trampolines, conventions};

/// The Dart code of a process: its VM isolate and each loading unit.
#[derive(Clone, Default)]
pub struct Dart {
    pub(crate) snapshots: Vec<Arc<Snapshot>>,
}

impl FromIterator<Arc<Snapshot>> for Dart {
    fn from_iter<I: IntoIterator<Item = Arc<Snapshot>>>(snapshots: I) -> Self {
        Self { snapshots: snapshots.into_iter().collect() }
    }
}

impl Dart {
    /// The function or stub that holds the byte at `address`, and its snapshot.
    pub fn entry_at(&self, address: Address) -> Option<(&Snapshot, &Entry)> {
        self.snapshots.iter().find_map(|snapshot| Some((&**snapshot, snapshot.entry_at(address)?)))
    }

    /// The runtime for the code that the VM copies out of these snapshots.
    pub fn trampolines(&self) -> Trampolines {
        Trampolines(self.clone())
    }
}

/// A snapshot can be unloaded and another put in its place, and its table does not tell
/// the two apart. So a cached rule is checked against the code.
pub(crate) fn code(abi: &'static Abi, entry: &Entry) -> Code {
    Code {
        extent: entry.code.clone(),
        // The first byte may be a monomorphic entry's miss, or be jumped to with a frame.
        entries: [None; 3],
        likely_entry: None,
        abi,
        cookie: entry.first_safepoint.unwrap_or_default().0,
        patchable: true,
    }
}

impl Runtime for Dart {
    fn code_at(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        Ok(self.entry_at(pc.inside()).map(|(snapshot, entry)| code(conventions::abi(snapshot.arch), entry)))
    }

    /// Not even a call site has a fixed rule: a stub may call with no frame, and a call
    /// to C with two.
    ///
    /// The innermost frame record of a callback from C has the first byte of a VM stub
    /// in the place of a return address. Only a stub that lands in that frame reads it.
    fn landmark(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error> {
        let starts_stub = |snapshot: &Arc<Snapshot>| match snapshot.tables() {
            [vm, _] => vm.entry_at(pc.address).is_some_and(|stub| stub.code.start == pc.address),
            _ => false,
        };
        Ok((pc.kind == PcKind::Returned && self.snapshots.iter().any(starts_stub)).then_some(Rule::Patched))
    }

    /// The callback's true caller is two records further on.
    fn resume(&self, memory: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        let (snapshot, _) = self.entry_at(frame.pc.inside()).ok_or(Error::UnknownCode(frame.pc.address))?;
        let abi = conventions::abi(snapshot.arch);
        let older = |frame: &Context| conventions::frame(abi).apply(abi, memory, &frame.registers);
        older(&older(frame)?).map(Some)
    }

    fn convention(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Convention>, Error> {
        let found = self.entry_at(pc.inside());
        Ok(found.map(|(snapshot, entry)| conventions::convention(conventions::abi(snapshot.arch), entry)))
    }

    /// A scope's position is its line. Dart records scopes at calls and at instructions
    /// that can throw, and gives the rest those of the next such place. The DWARF does not
    /// show which return addresses are among the rest: those of calls to C and to barriers.
    fn scopes(
        &self,
        _memory: &dyn Memory,
        frame: &Frame,
        visit: &mut dyn FnMut(Scope),
    ) -> Result<Precision, Error> {
        let (pc, mut precision) = (frame.context.pc, Precision::Absent);
        let found = self.entry_at(pc.inside());
        for scope in found.into_iter().flat_map(|(snapshot, _)| snapshot.debug_info.scopes(pc.inside())) {
            visit(scope);
            precision = if pc.kind == PcKind::Returned { Precision::Exact } else { Precision::Nearest };
        }
        Ok(precision)
    }
}
