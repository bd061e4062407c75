//! Turns a settled state into a frame layout.

use super::state::State;
use super::value::{Loads, Symbol, Value};
use crate::lift::TEMPORARY;
use crate::{Base, Layout, Reg, RegSet, Source};

/// The layout where a path *began*, given the layout `end` where it ended in
/// `state`.
pub(super) fn before(state: &State, end: &Layout, loads: &mut Loads) -> Option<Layout> {
    let abi = state.abi();
    let caller_sp = evaluate(state, end.caller_sp, None, loads)?.plus(end.bias)?;
    let mut locate = |source, origin: Option<Reg>| {
        let value = evaluate(state, source, Some(caller_sp), loads)?;
        let Some(address) = loads.address(value.symbol) else {
            return relative(value, None).map(|(base, offset)| Source::Value(base, offset));
        };
        let not_yet_saved = origin.is_some_and(|reg| state.possibly_stored_at(address).contains(reg));
        let (base, offset) =
            relative(address, Some(caller_sp)).filter(|_| value.offset == 0 && !not_yet_saved)?;
        Some(Source::Memory(base, offset))
    };

    let mut layout = Layout::new(abi, Source::Unknown, locate(end.return_address, abi.link)?);
    for reg in abi.preserved.iter() {
        layout.set(reg, locate(end.get(reg), Some(reg)).unwrap_or(Source::Unknown));
    }
    layout.caller_sp = match loads.address(caller_sp.symbol) {
        None => relative(caller_sp, None).map(|(base, offset)| Source::Value(base, offset))?,
        // Ahead of a stack switch, the stack is still the old one.
        Some(address) if !state.is_on_stack(address) => return None,
        Some(address) if state.possibly_stored_at(address).0 != 0 => return None,
        Some(address) => {
            layout.bias = caller_sp.offset;
            relative(address, None).map(|(base, offset)| Source::Memory(base, offset))?
        }
    };
    Some(layout)
}

pub(super) fn evaluate(
    state: &State,
    source: Source,
    caller_sp: Option<Value>,
    loads: &mut Loads,
) -> Option<Value> {
    let sum = |base, offset| match base {
        Base::Register(reg) => state.get(reg)?.plus(offset),
        Base::CallerSp => caller_sp?.plus(offset),
    };
    match source {
        Source::Unknown => None,
        Source::Value(base, offset) => sum(base, offset),
        Source::Memory(base, offset) => state.load(sum(base, offset)?, loads),
    }
}

/// Expresses `value` by the caller's stack pointer if it can, or by a register.
fn relative(value: Value, caller_sp: Option<Value>) -> Option<(Base, i32)> {
    match (caller_sp.and_then(|sp| value.minus(sp)), value.symbol) {
        (Some(offset), _) => Some((Base::CallerSp, offset)),
        (None, Symbol::Register(reg)) if reg != TEMPORARY => Some((Base::Register(reg), value.offset)),
        _ => None,
    }
}

/// The caller's stack pointer, in a state that began at a function's entry.
pub(super) fn caller_sp(state: &State) -> Value {
    Value { symbol: Symbol::Register(state.abi().sp), offset: state.abi().pushed_by_call() }
}

/// The register that points at a saved copy of itself or of the return address,
/// in a state that began at a function's entry.
pub(super) fn frame_pointer(state: &State) -> Option<Reg> {
    state.abi().frame_pointers.iter().find(|reg| {
        let mut record = core::iter::once(*reg).chain(state.abi().link);
        record.any(|saved| {
            state.slot_holding(Value::initial(saved)).is_some_and(|slot| Some(slot) == state.get(*reg))
        })
    })
}

/// The layout where a path *ended* in `state`, given that it began at a
/// function's entry.
pub(super) fn after(state: &State) -> Option<Layout> {
    let abi = state.abi();
    let caller_sp = caller_sp(state);
    let all = || RegSet(u32::MAX).iter();
    // An unseen path may move the stack pointer, but not a frame pointer.
    let (base, offset) = frame_pointer(state)
        .into_iter()
        .chain([abi.sp])
        .chain(abi.frame_pointers.iter())
        .chain(all())
        .find_map(|reg| Some((reg, caller_sp.minus(state.get(reg)?)?)))?;
    let locate = |origin: Reg| {
        let wanted = Value::initial(origin);
        let slot = state.slot_holding(wanted).and_then(|address| address.minus(caller_sp));
        let holder = || {
            let own = core::iter::once(origin).filter(|reg| *reg != TEMPORARY);
            own.chain(all()).find(|reg| state.get(*reg) == Some(wanted))
        };
        slot.map(|offset| Source::Memory(Base::CallerSp, offset))
            .or_else(|| Some(Source::Value(Base::Register(holder()?), 0)))
    };

    let return_address = locate(abi.link.unwrap_or(TEMPORARY))?;
    let mut layout = Layout::new(abi, Source::Value(Base::Register(base), offset), return_address);
    for reg in abi.preserved.iter() {
        layout.set(reg, locate(reg).unwrap_or(Source::Unknown));
    }
    Some(layout)
}
