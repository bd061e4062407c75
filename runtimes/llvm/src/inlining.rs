//! Reads inlined frames from deopt operands, as ArkCompiler keys them.
//!
//! Operands are (key, value) pairs. The key -1 holds the greatest depth D. With
//! `shift` the bit length of D, any other key is
//! `sign(index) * (abs(index) << shift | depth)`. Depth 0 is the machine
//! frame's own function (`ecmascript/deoptimizer/deoptimizer.cpp`).

use crate::Location;

const DEPTH_KEY: i64 = -1;
const BYTECODE_OFFSET_INDEX: i64 = 2;
const FUNCTION_INDEX: i64 = 5;

/// Where one logical frame's function and bytecode offset are.
pub(crate) struct Inlined<'a> {
    pub function: Option<&'a Location>,
    pub position: Option<&'a Location>,
}

/// The logical frames, the most deeply inlined first, or `None` if the operands
/// do not follow this scheme.
pub(crate) fn frames(deopt: &[Location]) -> Option<impl Iterator<Item = Inlined<'_>>> {
    let (pairs, []) = deopt.as_chunks::<2>() else { return None };
    let find =
        move |wanted| pairs.iter().find(|[key, _]| key.constant() == Some(wanted)).map(|[_, value]| value);
    // Each depth names its function, so there are fewer depths than pairs.
    let deepest = find(DEPTH_KEY)?.constant().filter(|depth| (0..pairs.len() as i64).contains(depth))?;
    let shift = i64::BITS - deepest.leading_zeros();
    Some((0..=deepest).rev().map(move |depth| Inlined {
        function: find(-(FUNCTION_INDEX << shift | depth)),
        position: find(-(BYTECODE_OFFSET_INDEX << shift | depth)),
    }))
}
