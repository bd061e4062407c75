//! Calls in PyPy's generated code that never return.
//!
//! On ARM a failing guard calls the shared code that finishes its frame. On every
//! architecture, a stub that finds an exception drops its return address and does the
//! same. Either shows when the stack pointer rises past the call.

use std::ops::Range;

use framecheck_recording::{Arch, Frame, Module, Stop};
use object::{Object, ObjectSegment, ObjectSymbol};

use super::{Event, Handover, Step, Truth};
use crate::decode::Kind;

/// The instructions of a call on aarch64: four that load its target, and a `blr`.
const FAR_CALL: usize = 5;

#[derive(Default)]
pub(super) struct PyPy {
    /// The code of the loaded files, if one of them is PyPy.
    in_files: Option<Vec<Range<u64>>>,
}

fn is_pypy(module: &Module) -> bool {
    object::File::parse(&*module.file).is_ok_and(|file| {
        file.dynamic_symbols().any(|it| it.is_definition() && it.name() == Ok("rpython_startup_code"))
    })
}

pub(super) fn code_in(module: &Module) -> Vec<Range<u64>> {
    let Ok(file) = object::File::parse(&*module.file) else { return Vec::new() };
    let code = file.segments().filter(|segment| segment.permissions().executable());
    let loaded = |address: u64| address.wrapping_add(module.bias);
    code.map(|segment| loaded(segment.address())..loaded(segment.address().saturating_add(segment.size())))
        .collect()
}

impl PyPy {
    /// Looks at the files that are loaded at `stop`.
    pub fn load(&mut self, stop: &Stop<'_>) {
        let modules = &stop.process.modules;
        self.in_files = modules.iter().any(is_pypy).then(|| modules.iter().flat_map(code_in).collect());
    }

    /// Whether `pc` is in code that PyPy has generated.
    pub fn holds(&self, pc: u64) -> bool {
        self.in_files.as_ref().is_some_and(|in_files| !in_files.iter().any(|code| code.contains(&pc)))
    }
}

impl Truth {
    /// Whether the call from `from` to `to` only leads a guard to its bridge, which goes on in
    /// the same frame. On aarch64 the guard's stub has then been overwritten with a far call,
    /// so a branch has led straight to that.
    pub(super) fn enters_bridge(&self, from: u64, to: u64) -> bool {
        self.arch == Arch::Aarch64
            && self.straight == FAR_CALL
            && self.recent.len() > FAR_CALL
            && self.pypy.holds(from)
            && self.pypy.holds(to)
    }

    /// Ends the newest call if the instruction `before` has given it up. Since the code
    /// last called or returned, it has been on its way there.
    pub(super) fn drop_abandoned_call(&mut self, before: &Step, now: Frame) {
        let Some((caller, older)) = self.stack.split().filter(|_| self.pypy.holds(before.frame.pc)) else {
            return;
        };
        let has_popped =
            self.arch.link().is_none() && now.sp == caller.sp && before.decoded.kind != Kind::Return;
        if self.pypy.holds(caller.pc) && (now.sp > caller.sp || has_popped) {
            let stops = self.unchanged.min(Handover::HINDSIGHT);
            self.change(older);
            self.end_window(stops);
            self.event = Some(Event::AbandonedCall);
        }
    }
}
