//! Faults in the shape of one frame: while it is built or removed, in stubs, and where its size varies.

use framecheck_core::PcKind::{Interrupted, Returned};
use framecheck_core::{Base, Convention, Pc, Rule, Source, straight_line};
use framecheck_hotspot::BlobKind;

use super::site::{Site, Step, frame_record, framed};

/// Goes by HotSpot's frame size for the method where the frame is smaller, on one side of the
/// point at which it counts as complete.
fn by_method_size(site: &Site<'_>, is_past_prologue: bool) -> Option<Step> {
    let ((blob, nmethod), (_, abi)) = (site.nmethod()?, site.layout()?);
    let is_complete = site.pc().address >= nmethod.frame_complete;
    (site.frame_size()? < blob.frame_size && is_complete == is_past_prologue)
        .then(|| site.by(&framed(abi, abi.sp, blob.frame_size), abi))
}

pub fn ignores_prologues(site: &mut Site<'_>) -> Option<Step> {
    by_method_size(site, false)
}

pub fn ignores_epilogues(site: &mut Site<'_>) -> Option<Step> {
    by_method_size(site, true)
}

/// Dart's frames form a chain, so a walk of them needs no rules but for the newest.
pub fn assumes_a_whole_frame(site: &mut Site<'_>) -> Option<Step> {
    site.pc_if(Interrupted)?;
    let ((_, abi), Convention::Bounded(bounded)) = (site.layout()?, site.convention()?) else { return None };
    site.frame_pointer().is_none().then(|| site.by(&bounded.frame, abi))
}

pub fn gives_up_in_method_entries(site: &mut Site<'_>) -> Option<Step> {
    let pc = site.pc_if(Interrupted)?;
    site.blob().filter(|blob| blob.kind == BlobKind::Interpreter)?;
    let codelet = site.jvm?.codelet_at(site.memory, pc.address).ok()?;
    (codelet.is_method_entry && site.frame_pointer().is_none())
        .then(|| Step::give_up("the frame has no method yet"))
}

/// Takes the link register to be saved as soon as the stack pointer has moved.
pub fn reads_unwritten_slot(site: &mut Site<'_>) -> Option<Step> {
    let (layout, abi) = site.layout()?;
    let is_in_link = layout.return_address == Source::Value(Base::Register(abi.link?), 0);
    let mut layout = Some(layout.clone()).filter(|_| is_in_link && site.frame_size() > Some(0))?;
    layout.return_address = Source::Memory(Base::CallerSp, -i32::from(abi.word));
    Some(site.by(&layout, abi))
}

/// The native adapter offers `.ARM.exidx` only for calls, so this asks as if for one at the pc.
pub fn trusts_tables(site: &mut Site<'_>) -> Option<Step> {
    let pc = site.pc_if(Interrupted).filter(|_| site.convention().is_none())?;
    let after = Pc { address: pc.address.offset(1).ok()?, kind: Returned, ..pc };
    let Rule::Layout(published) = site.published(after)? else { return None };
    Some(site.by(&published, site.layout()?.1))
}

/// Reads on from the entry and takes no branch, so that a return on the way has removed the frame.
pub fn scans_linearly(site: &mut Site<'_>) -> Option<Step> {
    let (pc, (_, abi)) = (site.pc_if(Interrupted)?, site.layout()?);
    let entry = site.code_at(pc)?.entries[0]?;
    straight_line(abi, site.memory, entry, pc.address).returns.then(|| site.by(&abi.entry_layout(), abi))
}

pub fn gives_up_in_stubs(site: &mut Site<'_>) -> Option<Step> {
    site.pc_if(Interrupted)?;
    let blob = site.blob()?;
    (blob.kind == BlobKind::Stubs && blob.frame_size <= 0)
        .then(|| Step::give_up("the stub has no frame size"))
}

pub fn stops_at_middle_stubs(site: &mut Site<'_>) -> Option<Step> {
    site.pc_if(Returned)?;
    (site.blob()?.kind == BlobKind::Stub).then(|| Step::give_up("the stub's frame is not marked as complete"))
}

/// A leaf that leaves its return address in the link register is taken to have a frame record.
pub fn skips_leaf_callers(site: &mut Site<'_>) -> Option<Step> {
    let (pc, (layout, abi)) = (site.pc_if(Interrupted)?, site.layout()?);
    let code = site.code_at(pc)?;
    let line = straight_line(abi, site.memory, code.entries[0]?, code.extent.end);
    let is_in_link = layout.return_address == Source::Value(Base::Register(abi.link?), 0);
    (is_in_link && line.returns && !line.calls).then(|| site.by(&frame_record(abi), abi))
}

pub fn ignores_pushed_arguments(site: &mut Site<'_>) -> Option<Step> {
    let size = site.files.call_site(site.pc_if(Returned)?)?.function.stack_size?;
    let (_, abi) = site.layout()?;
    let pushed_by_call = if abi.link.is_some() { 0 } else { abi.word.into() };
    site.by_size(i32::try_from(size).ok()?.checked_add(pushed_by_call)?)
}

/// Keeps the size that a frame first had at each call.
pub fn ignores_alloca(site: &mut Site<'_>) -> Option<Step> {
    let pc = site.pc_if(Returned).filter(|_| site.convention().is_none())?;
    let size = site.distance_to(&site.caller()?)?;
    let first = *site.memo.frame_sizes.entry(pc).or_insert(size);
    site.by_size(first)
}

/// Of an aarch64 frame's size, only what fits an unshifted immediate is seen.
pub fn drops_shifted_immediates(site: &mut Site<'_>) -> Option<Step> {
    let size = site.frame_size().filter(|_| site.arch == framecheck_core::Arch::Aarch64)?;
    site.by_size(size & 0xfff)
}

/// Dart's `.eh_frame` has one rule for all of its code.
pub fn trusts_darts_eh_frame(site: &mut Site<'_>) -> Option<Step> {
    let (own, (_, abi)) = (site.frame.runtime?, site.layout()?);
    let published =
        site.runtimes[own + 1..].iter().find_map(|it| it.landmark(site.memory, site.pc()).ok()?)?;
    let (Rule::Layout(layout), Convention::Bounded(_)) = (published, site.convention()?) else { return None };
    Some(site.by(&layout, abi))
}

/// Each function is taken to reach to the next multiple of 16, and its last rule with it.
pub fn rounds_ranges_up(site: &mut Site<'_>) -> Option<Step> {
    let pc = site.pc();
    let start = site.code_at(pc).filter(|_| site.convention().is_none())?.extent.start;
    let last = Pc { address: start, kind: Returned, ..pc };
    site.code_at(last).filter(|_| pc.inside().0 < start.0.next_multiple_of(16))?;
    let Rule::Layout(layout) = site.published(last)? else { return None };
    Some(site.by(&layout, site.layout()?.1))
}
