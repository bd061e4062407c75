//! What a runtime's calling conventions say of code that its metadata does not
//! describe.

use crate::{Address, Layout, Pc, Reg, Rule};

/// How control enters and leaves code that a runtime wrote by its own rules: an
/// interpreter, a stub, an adapter, or a compiler's output between safepoints.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a walk cannot allocate")]
pub enum Convention {
    /// The frame is known at some ways in or out.
    Stated(Stated),
    /// Not even the way in is known.
    Bounded(Bounded),
    /// The code is one of many pieces that jump to each other and share a frame, as a tracing
    /// compiler's do. A call comes back, unless it runs straight to its caller's return.
    Chained {
        /// A far jump's target is put in this register, as a constant.
        scratch: Reg,
    },
}

impl Convention {
    /// The register through which a jump carries an exception, and the frame at that jump.
    pub(crate) fn throw(&self) -> Option<(Reg, &Layout)> {
        match self {
            Self::Stated(stated) => stated.throw.as_ref().map(|(reg, frame)| (*reg, frame)),
            Self::Bounded(bounded) => Some((bounded.throw?, &bounded.frame)),
            Self::Chained { .. } => None,
        }
    }
}

/// Code whose frame is known at some ways in or out.
///
/// By giving one, a runtime also vouches that
/// - each call either has a published rule, comes back, or is followed by a trap;
/// - a direct jump out of the code's extent is a tail call, unless `jumps_show_nothing`.
///
/// The rule for a pc is derived from the `arrivals`, else by running ahead, else
/// from the code's entries. If all fail, it is the `usual` one.
#[derive(Clone, Debug, Default)]
pub struct Stated {
    /// Where the frame is known without any analysis.
    pub arrivals: Option<Arrivals>,
    /// The frame at an indirect jump. With `None`, such a jump shows nothing.
    pub exit: Option<Layout>,
    /// The frame at a jump to this register, if that differs from `exit`.
    pub throw: Option<(Reg, Layout)>,
    /// A direct jump out of the code may be made with any frame.
    pub jumps_show_nothing: bool,
    /// The frame wherever the code itself gives no rule. Without `arrivals`, a layout is
    /// taken only where nothing close ahead changes the frame.
    pub usual: Option<Rule>,
}

/// Code of which only the bounds are known. It holds no data, and each part of it is
/// either called or jumped to with a frame in place.
#[derive(Clone, Debug)]
pub struct Bounded {
    /// Where the code does not show which, a part that starts no later than this is called.
    pub called_until: Address,
    /// The frame that a jump leaves in place, and that a throw lands in. It counts from
    /// the frame pointer.
    pub frame: Layout,
    /// A return address at which this code has the frame that its own later parts are
    /// entered with, in case that is larger than `frame`.
    pub body: Option<Pc>,
    /// A throw lands by a jump to this register, if not by a return.
    pub throw: Option<Reg>,
}

/// The places at which control comes into some code.
#[derive(Clone, Debug)]
pub struct Arrivals {
    /// The first.
    pub start: Pc,
    /// Whether control also comes in after each jump, return or trap, where
    /// nothing earlier leads. The code from `start` on must then hold no data.
    pub repeated: bool,
    /// The frame on arrival. Code that returns to what a call would have left is
    /// taken to be called instead, as a local subroutine is. If its caller's stack
    /// pointer is unknown, only such code is followed, and only where no return lies ahead.
    pub frame: Layout,
    /// The frame on arrival if `frame` counts from the stack pointer, and the code
    /// returns with another.
    pub otherwise: Option<Layout>,
}
