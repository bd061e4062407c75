//! Broken unwinders, which show that the judge and the cases can fail.
//!
//! Each is the core with one fault that real unwinders have had. It is put in from outside, through
//! the core's public interface, and changes an answer only where its mechanism comes into play.

mod addresses;
mod frames;
mod handovers;
mod logical;
mod mutated;
mod site;
mod table;

use framecheck_core::{Abi, Cache, Code, Context, Error, Frame, Memory, Precision, Rule, Runtime, Scope};
use framecheck_llvm::Location;
use framecheck_recording::Arch;

use self::mutated::Mutated;
use self::site::{Site, Step};
pub use self::table::MUTANTS;
use super::{Answer, Unwinder};
use crate::{Aspect, Verdict};

/// The core with one fault.
pub struct Mutant {
    /// Its name, which starts with `mutant:`.
    pub name: &'static str,
    /// What it gets wrong.
    pub summary: &'static str,
    /// Its kind of fault, from `A` to `J` as in `docs/faults.md`.
    pub kind: char,
    /// Where the fault is on record. `like` marks a report of a related fault.
    pub source: &'static str,
    /// What catches it.
    pub caught_by: Catch,
    fault: Fault,
}

impl Mutant {
    /// Makes one.
    pub fn make(&'static self) -> Box<dyn Unwinder> {
        Box::new(Mutated::new(self))
    }
}

/// A run that a [`Mutant`] fails.
#[derive(Clone, Copy, Debug)]
pub struct Catch {
    /// The name of a built-in case.
    pub case: &'static str,
    /// The dialect, as `--runtime` takes it.
    pub runtime: &'static str,
    /// The instruction set.
    pub arch: Arch,
    /// What it gets wrong there.
    pub aspect: Aspect,
    /// The verdict on that.
    pub verdict: Verdict,
}

type Scopes = fn(&dyn Runtime, &dyn Memory, &Frame, &mut dyn FnMut(Scope)) -> Result<Precision, Error>;

/// A fault, by the one place at which it enters a walk.
#[derive(Clone, Copy)]
enum Fault {
    /// It makes the rule cache.
    Cache(fn() -> Cache),
    /// It changes what a runtime says of some code.
    Code(fn(Code) -> Code),
    /// It changes a published rule.
    Landmark(fn(Rule) -> Option<Rule>),
    /// It changes the frame that a signal has interrupted.
    Signal(fn(&Abi, Context) -> Context),
    /// It finds a frame's caller. With `None`, the core does.
    Step(fn(&mut Site<'_>) -> Option<Step>),
    /// It asks a runtime for a frame's scopes.
    Scopes(Scopes),
    /// It changes a location in a stack map.
    Location(fn(&Abi, Location) -> Location),
    /// It stores the stack that was found.
    Answer(fn(&mut Answer)),
}
