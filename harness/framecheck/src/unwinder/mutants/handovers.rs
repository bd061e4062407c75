//! Faults in what one frame passes on to the next: registers, other runtimes, stacks and signals.

use framecheck_core::PcKind::{Interrupted, Returned};
use framecheck_core::{Abi, Code, Context, Convention, Reg, RegSet};

use super::site::{Site, Step, frame_record};
use crate::unwinder::Core;

/// How far a scan looks for a return address.
const SCANNED_WORDS: i64 = 1024;

pub fn sp_from_frame_pointer(site: &mut Site<'_>) -> Option<Step> {
    let (fp, (_, abi), mut caller) = (site.frame_pointer()?, site.layout()?, site.caller()?);
    let sp = site.frame.context.registers.get(fp).ok()?.checked_add(2 * u64::from(abi.word))?;
    caller.registers.get(abi.sp).ok().filter(|right| *right != sp)?;
    [abi.sp, abi.arch.abi().sp].into_iter().for_each(|reg| caller.registers.set(reg, sp));
    Some(Step::To(caller))
}

/// The caller gets this frame's values of `stale`.
fn without_restoring(site: &Site<'_>, stale: impl Iterator<Item = Reg>) -> Option<Step> {
    let (own, mut caller, mut differs) = (&site.frame.context.registers, site.caller()?, false);
    for (reg, value) in stale.filter_map(|reg| Some((reg, own.get(reg).ok()?))) {
        differs |= caller.registers.get(reg).is_ok_and(|right| right != value);
        caller.registers.set(reg, value);
    }
    differs.then_some(Step::To(caller))
}

/// Where a frame's rule does not count from the frame pointer, that register is taken to be unchanged.
pub fn forgets_frame_pointer(site: &mut Site<'_>) -> Option<Step> {
    site.frame_size()?;
    without_restoring(site, site.arch.abi().frame_pointers.iter())
}

pub fn forgets_saved_registers(site: &mut Site<'_>) -> Option<Step> {
    let (_, abi) = site.layout()?;
    without_restoring(site, RegSet(abi.preserved.0 & !site.arch.abi().frame_pointers.0).iter())
}

pub fn falls_back_on_frame_pointer(site: &mut Site<'_>) -> Option<Step> {
    let (_, abi) = site.layout()?;
    (site.published(site.pc()).is_none() && site.convention().is_none())
        .then(|| site.by(&frame_record(abi), abi))
}

pub fn knows_one_runtime(site: &mut Site<'_>) -> Option<Step> {
    let mut adapters = site.walked.iter().filter_map(|frame| frame.adapter).filter(|it| *it != Core::FILES);
    let own = site.walked.last()?.adapter.filter(|it| *it != Core::FILES)?;
    (adapters.next()? != own).then(|| Step::give_up("the code is another runtime's"))
}

pub fn needs_rising_stack(site: &mut Site<'_>) -> Option<Step> {
    let (pc, (_, abi)) = (site.pc(), site.layout()?);
    let falls = site.caller()?.registers.get(abi.sp).ok()? < site.frame.sp.0;
    (falls && pc.kind == Returned).then(|| Step::give_up("the caller lies below its callee"))
}

/// On aarch64 Dart keeps its stack pointer in x15.
pub fn uses_machine_sp(code: Code) -> Code {
    let machine = code.abi.arch.abi();
    if code.abi.sp == machine.sp { code } else { Code { abi: machine, ..code } }
}

pub fn stops_at_signals(site: &mut Site<'_>) -> Option<Step> {
    site.is_signal_frame().then(|| Step::give_up("no call leads to a signal handler"))
}

pub fn crosses_one_signal(site: &mut Site<'_>) -> Option<Step> {
    let has_crossed = || site.walked[1..].iter().any(|frame| frame.pc.kind == Interrupted);
    (site.is_signal_frame() && has_crossed()).then(|| Step::give_up("a second signal frame"))
}

pub fn loses_link_register(abi: &Abi, mut interrupted: Context) -> Context {
    abi.link.into_iter().for_each(|link| interrupted.registers.retain(RegSet(u32::MAX).without(link)));
    interrupted
}

/// A trace has no table and no frame pointer, so its caller is the first word that points into code.
pub fn scans_the_stack(site: &mut Site<'_>) -> Option<Step> {
    let ((_, abi), Convention::Chained { .. }) = (site.layout()?, site.convention()?) else { return None };
    let word = i64::from(abi.word);
    let caller = (0..SCANNED_WORDS).find_map(|index| {
        let slot = site.frame.sp.offset(index * word).ok()?;
        let pc = abi.return_address(site.memory.word(site.arch, slot).ok()?);
        // PyPy's adapter claims any readable address, but gives an identity only to its blocks.
        site.code_at(pc).filter(|code| code.cookie != 0)?;
        let mut registers = site.caller()?.registers;
        registers.set(abi.sp, slot.offset(word).ok()?.0);
        Some(Context { pc, registers })
    });
    Some(caller.map_or_else(|| Step::give_up("no return address is in sight"), Step::To))
}
