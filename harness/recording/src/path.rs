//! The true logical stack of a runtime whose interpreted functions belong to no
//! known machine frame, as PyPy's do.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::rc::Rc;

/// One call of a function, that has not ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activation {
    /// The number by which the metadata identifies the function.
    pub function: u64,
    /// Set if the metadata may lack it at this stop. Neighbours with the same number
    /// shared a machine frame, and only the newest of them may be missing.
    pub uncarried: Option<usize>,
}

/// The functions that are running at one stop.
#[derive(Clone, Debug, Default)]
pub struct CallPath {
    /// Newest first.
    pub activations: Rc<[Activation]>,
    /// A function that is being left. An answer may still have it on top.
    pub leaving: Option<u64>,
    /// A function that is being entered. An answer may already have it on top instead.
    /// The cell is empty until execution has shown which, if any.
    pub entering: Option<Rc<OnceCell<Option<u64>>>>,
    /// The functions that the truth can see, if it cannot see all. An answer's others are ignored.
    pub visible: Option<Rc<HashSet<u64>>>,
    /// Those that can start and end unseen, as a generator does that is closed before its first step.
    pub unannounced: Rc<HashSet<u64>>,
}
