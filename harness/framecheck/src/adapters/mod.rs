//! What joins each runtime's adapter to the harness: attaching it to a stop's process, and
//! naming what it finds.

mod dart;
mod files;
mod hotspot;
mod pypy;

use std::ops::Range;

use framecheck_core::{Address, Context, Memory, Pc, Runtime, Scope};
use framecheck_recording::Stop;

pub(crate) use self::files::Files;
pub(crate) use self::hotspot::attach as attach_hotspot;
use crate::Error;
use crate::unwinder::Logical;

/// The adapter of each runtime. The core asks them in this order, and [`Files`] after the first.
pub(crate) fn of_runtimes() -> Vec<Box<dyn Adapter>> {
    vec![
        Box::new(dart::Snapshots::default()),
        Box::new(hotspot::Jvm::default()),
        Box::new(pypy::Python::default()),
    ]
}

/// A piece of generated code.
pub(crate) struct Piece {
    pub range: Range<u64>,
    pub name: String,
    /// What reports group it with, in the place of a file.
    pub kind: String,
}

/// A frame of a walk that has ended.
pub(crate) struct Walked {
    pub pc: Pc,
    pub sp: Address,
    /// The index of the adapter that owns its code.
    pub adapter: Option<usize>,
    pub is_outermost: bool,
}

/// One adapter, kept in step with one process. It has nothing to say until its runtime is loaded.
pub(crate) trait Adapter {
    /// Called ahead of the first stop, and of each at which the loaded files have changed.
    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error>;

    /// Does now what would otherwise hold a thread up at its first walk.
    fn prepare(&mut self, _memory: &dyn Memory) {}

    /// What a walk asks for code that metadata lists.
    fn runtimes(&self) -> Vec<&dyn Runtime> {
        Vec::new()
    }

    /// What it asks last, for code that nothing lists.
    fn fallback(&self) -> Option<&dyn Runtime> {
        None
    }

    /// The line of one of its scopes.
    fn line(&self, _memory: &dyn Memory, scope: Scope) -> Option<i64> {
        scope.position
    }

    /// The values that are recorded for one of its frames.
    fn values(&self, _memory: &dyn Memory, _frame: &Context) -> Vec<Option<u64>> {
        Vec::new()
    }

    /// Adds what takes the whole stack to work out. `own` is its index in `frames`.
    fn finish(&mut self, _memory: &dyn Memory, _frames: &[Walked], _own: usize, _logical: &mut Logical) {}

    /// The name and version of its runtime.
    fn release(&self) -> Option<(&'static str, String)> {
        None
    }

    /// The generated code at `pc`.
    fn piece_at(&mut self, _memory: &dyn Memory, _pc: Address) -> Option<Piece> {
        None
    }

    /// The name and source file of `function`, which the code at `address` has a part of.
    fn function(
        &self,
        _memory: &dyn Memory,
        _address: Address,
        _function: u64,
    ) -> Option<(String, Option<String>)> {
        None
    }
}

/// Names the file whose metadata is at fault.
fn unusable(module: &framecheck_recording::Module, error: impl std::fmt::Display) -> Error {
    Error::Input(format!("{}: {error}", module.name))
}
