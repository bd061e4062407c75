//! Faults in what a pc or a return address means.

use framecheck_core::PcKind::{Interrupted, Returned};
use framecheck_core::{Abi, Address, Context, Mode, Pc, Rule};

use super::site::{Site, Step};
use crate::unwinder::End;

/// Looks a caller up at its return address, which may be another function's, or nobody's.
pub fn no_pc_minus_one(site: &mut Site<'_>) -> Option<Step> {
    let pc = site.pc_if(Returned)?;
    let is_past_the_end = pc.address == site.code_at(pc)?.extent.end;
    is_past_the_end.then(|| site.as_if_at(Pc { kind: Interrupted, ..pc }))
}

/// One less than a return address with its Thumb bit is the return address itself.
pub fn forgets_thumb_bit(site: &mut Site<'_>) -> Option<Step> {
    site.pc().mode.is_thumb().then(|| no_pc_minus_one(site))?
}

pub fn minus_one_at_the_top(site: &mut Site<'_>) -> Option<Step> {
    let pc = site.pc_if(Interrupted).filter(|_| site.walked.len() == 1)?;
    let is_first = pc.address == site.code_at(pc)?.extent.start;
    is_first.then(|| site.as_if_at(Pc { kind: Returned, ..pc }))
}

pub fn minus_one_beneath_signals(_: &Abi, interrupted: Context) -> Context {
    Context { pc: Pc { kind: Returned, ..interrupted.pc }, ..interrupted }
}

/// A saved pc has no Thumb bit; the status register has.
pub fn ignores_saved_status(_: &Abi, interrupted: Context) -> Context {
    Context { pc: Pc { mode: Mode::default(), ..interrupted.pc }, ..interrupted }
}

/// Strips a return address that a table leads to, but not one from a frame record.
pub fn keeps_authentication_code(site: &mut Site<'_>) -> Option<Step> {
    let (_, (layout, abi)) = (site.frame_pointer()?, site.layout()?);
    let unstripped = Abi { return_address_mask: abi.return_address_mask | u64::MAX << 48, ..*abi };
    Some(site.by(layout, &unstripped))
}

pub fn ignores_original_pc(rule: Rule) -> Option<Rule> {
    Some(rule).filter(|rule| *rule != Rule::Patched)
}

/// Whichever use of an address comes first decides the rule for both.
pub fn shares_cache_entries(site: &mut Site<'_>) -> Option<Step> {
    let pc = site.pc();
    let kind = *site.memo.kinds.entry(pc.address).or_insert(pc.kind);
    (kind != pc.kind).then(|| site.as_if_at(Pc { kind, ..pc }))
}

/// Reads the byte before an interrupted pc, as a test for the end of a prologue does.
pub fn peeks_before_pc(site: &mut Site<'_>) -> Option<Step> {
    let before = Address(site.pc_if(Interrupted)?.address.0.wrapping_sub(1));
    let error = site.memory.unsigned(before, 1).err()?;
    Some(Step::End(End::Crashed(error.to_string())))
}
