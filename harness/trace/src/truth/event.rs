//! Changes to the stack that are no plain call or return.

/// Something that the truth has seen happen. Counts of these show what a trace has
/// covered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A signal handler was entered.
    Signal,
    /// A `longjmp`, the landing of a C++ throw, or a switch of stacks.
    NonLocalJump,
    /// An interpreter called a method by jumping to it.
    InterpreterCall,
    /// A Java or Dart exception left a frame.
    Throw,
    /// Compiled code took over an interpreter frame.
    Osr,
    /// A compiled frame was replaced with interpreter frames.
    Deoptimization,
    /// A return went to a deopt handler.
    PatchedReturn,
    /// A poll in a loop stopped the thread for a safepoint.
    Safepoint,
    /// A virtual thread left its carrier.
    Yield,
    /// Frames of a virtual thread came back to the stack.
    Thaw,
    /// A stub removed the frame of the Dart function that it has suspended.
    Suspension,
    /// PyPy's shared code finished the frame that had called it.
    AbandonedCall,
    /// A coroutine's frames were copied onto the stack.
    StackCopy,
}

impl Event {
    /// Its name in results.
    pub fn name(self) -> &'static str {
        match self {
            Self::Signal => "signal",
            Self::NonLocalJump => "non-local-jump",
            Self::InterpreterCall => "interpreter-call",
            Self::Throw => "throw",
            Self::Osr => "osr",
            Self::Deoptimization => "deoptimization",
            Self::PatchedReturn => "patched-return",
            Self::Safepoint => "safepoint",
            Self::Yield => "yield",
            Self::Thaw => "thaw",
            Self::Suspension => "suspension",
            Self::AbandonedCall => "abandoned-call",
            Self::StackCopy => "stack-copy",
        }
    }
}
