//! Checks frames against the return addresses that they have left in memory.

use framecheck_recording::Stop;

use crate::truth::Stack;

/// With a link register, a return address is saved within this many words of an end of its frame.
const NEAR_AN_END: usize = 32;
/// No more words of a frame than this are searched.
const LARGEST_FRAME: usize = 1 << 14;

fn holds(stop: &Stop<'_>, address: u64, pc: u64) -> bool {
    let arch = stop.process.arch;
    stop.memory.word(arch, address).is_some_and(|value| arch.strip(value) == pc)
}

/// The places at which a function with the stack pointer `sp` may keep its return address,
/// from the highest.
fn places(stop: &Stop<'_>, sp: u64, caller_sp: u64) -> impl DoubleEndedIterator<Item = u64> + Clone {
    let (arch, word) = (stop.process.arch, stop.process.arch.word() as u64);
    let most = if arch.link().is_some() { LARGEST_FRAME as u64 } else { 1 };
    (1..=most.min(caller_sp.saturating_sub(sp) / word)).map(move |index| caller_sp - index * word)
}

/// `stop` is the first of a function, so its caller has saved its own return address.
pub(super) fn note(stop: &Stop<'_>, stack: &Stack) {
    let mut homes = stack.homes();
    if let (Some((caller, _)), Some((older, home))) = (homes.next(), homes.next())
        && home.get().is_none()
    {
        let places = places(stop, caller.sp, older.sp);
        let mut ends = places.clone().take(NEAR_AN_END).chain(places.rev().take(NEAR_AN_END));
        home.set(ends.find(|place| holds(stop, *place, older.pc)));
    }
}

/// For each of `callers` in turn, whether its return address has gone from memory. `sp` is that
/// of the function which the newest has called, and `is_in_call` says that this is in a call too.
pub(super) fn are_gone(
    stop: &Stop<'_>,
    mut sp: u64,
    is_in_call: bool,
    callers: &Stack,
) -> impl Iterator<Item = bool> {
    let are_in_calls = std::iter::once(is_in_call).chain(callers.interruptions().map(|it| !it));
    callers.homes().zip(are_in_calls).map(move |((frame, home), is_callee_in_call)| {
        let callee_sp = std::mem::replace(&mut sp, frame.sp);
        let may_be_in_link = stop.process.arch.link().is_some() && !is_callee_in_call;
        if may_be_in_link || home.get().is_none_or(|place| holds(stop, place, frame.pc)) {
            return false;
        }
        // What was found at first may have been a leftover of an earlier call.
        let found = places(stop, callee_sp, frame.sp).find(|place| holds(stop, *place, frame.pc));
        home.set(found.or(home.get()));
        found.is_none()
    })
}
