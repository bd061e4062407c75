//! Chooses between what the metadata says and what the code shows.

use crate::analysis::Analysis;
use crate::runtime::Owned;
use crate::{Context, Convention, Error, Found, Layout, Memory, Pc, PcKind, Rule, Source, Stated};

/// Published rules go wrong in prologues and epilogues, which are close to a
/// call or a return. So a check of one need not run far.
const EFFORT_TO_CHECK: u32 = 600;

/// Finds the rule for `frame`.
///
/// Metadata is written for call sites, so it is believed there unless the code
/// copies stacks. Elsewhere it can be false (an epilogue without rows, say), and
/// the code wins.
pub(crate) fn resolve(
    analysis: &mut Analysis<'_>,
    memory: &dyn Memory,
    owner: &Owned<'_>,
    frame: &Context,
) -> Result<(Rule, Found), Error> {
    let pc = frame.pc;
    let published = match owner.runtime.landmark(memory, pc)? {
        Some(rule @ (Rule::Outermost | Rule::Resume | Rule::Patched)) => return Ok((rule, Found::Published)),
        other => other,
    };
    if let Some(found) = analysis.in_coroutine(pc)
        && owner.runtime.convention(memory, pc)?.is_none()
    {
        return found;
    }
    let published = match published {
        Some(rule) if pc.kind == PcKind::Returned => return Ok((rule, Found::Published)),
        other => other,
    };
    if let Some(convention) = owner.runtime.convention(memory, pc)? {
        return by_convention(analysis, frame, convention).ok_or(Error::NoLandmark(pc.address));
    }
    if published.is_some() {
        analysis.effort = EFFORT_TO_CHECK;
    }
    let derived = match pc.kind {
        PcKind::Interrupted => at_interruption(analysis, pc, published.as_ref(), owner),
        // The call may never return, so what follows it is weaker evidence
        // than what leads to it.
        PcKind::Returned => analysis.follow_entries(pc).map(|layout| (layout, Found::FromEntry)),
    };
    derived
        .map(|(layout, found)| (Rule::Layout(layout), found))
        .or(published.map(|rule| (rule, Found::Published)))
        .or_else(|| Some((Rule::Layout(analysis.follow_caller(pc)?), Found::FromEntry)))
        .or_else(|| Some((Rule::Layout(analysis.guess(pc)?), Found::Guessed)))
        .ok_or(Error::NoLandmark(pc.address))
}

fn by_convention(
    analysis: &mut Analysis<'_>,
    frame: &Context,
    convention: Convention,
) -> Option<(Rule, Found)> {
    analysis.convention = Some(convention.clone());
    let (layout, found) = match convention {
        Convention::Stated(stated) => match as_stated(analysis, frame.pc, stated) {
            None => (analysis.run_ahead_by_sample(frame)?, Found::RunAhead),
            found => return found,
        },
        Convention::Bounded(bounded) => analysis.follow_bounded(frame.pc, &bounded)?,
        Convention::Chained { scratch } => {
            (analysis.follow_chain(frame.pc, scratch, frame.registers.get(scratch).ok())?, Found::RunAhead)
        }
    };
    Some((Rule::Layout(layout), found))
}

fn as_stated(
    analysis: &mut Analysis<'_>,
    pc: Pc,
    Stated { arrivals, mut usual, .. }: Stated,
) -> Option<(Rule, Found)> {
    if let Some(usual) = usual.take_if(|usual| arrivals.is_none() && matches!(usual, Rule::Layout(_))) {
        // Far from any change to the frame, there is no need to run to the end of a long function.
        // Near one, the usual frame may be wrong.
        let effort = core::mem::replace(&mut analysis.effort, EFFORT_TO_CHECK);
        match analysis.run_ahead(pc) {
            Some(layout) => return Some((Rule::Layout(layout), Found::RunAhead)),
            None if !analysis.changed_frame => return Some((usual, Found::Published)),
            None => analysis.effort = effort,
        }
    }
    if arrivals.as_ref().is_some_and(|it| it.frame.caller_sp == Source::Unknown) {
        // A return ahead shows more: it also reloads what a callee of another convention has overwritten.
        let stated = analysis.convention.replace(Convention::Stated(Stated::default()));
        if let Some(layout) = analysis.run_ahead(pc) {
            return Some((Rule::Layout(layout), Found::RunAhead));
        }
        analysis.convention = stated;
    }
    let derived = arrivals
        .and_then(|arrivals| Some((analysis.follow_arrivals(pc, &arrivals)?, Found::FromEntry)))
        .or_else(|| Some((analysis.run_ahead(pc)?, Found::RunAhead)))
        .or_else(|| Some((analysis.follow_entries(pc)?, Found::FromEntry)));
    derived
        .map(|(layout, found)| (Rule::Layout(layout), found))
        .or(usual.map(|rule| (rule, Found::Published)))
}

fn at_interruption(
    analysis: &mut Analysis<'_>,
    pc: Pc,
    published: Option<&Rule>,
    owner: &Owned<'_>,
) -> Option<(Layout, Found)> {
    let abi = owner.code.abi;
    let (mut layout, found) = match analysis.run_ahead(pc) {
        Some(layout) => (layout, Found::RunAhead),
        // Any one path ahead is proof, but paths from the entry prove only as
        // much as they cover.
        None => (
            analysis.follow_entries(pc).filter(|_| published.is_none() || !analysis.lost_paths)?,
            Found::FromEntry,
        ),
    };
    if layout.gaps(abi).0 != 0
        && found == Found::RunAhead
        && let Some(other) = analysis.follow_entries(pc)
    {
        layout.fill_gaps(abi, &other);
    }
    match published {
        Some(Rule::Layout(other)) => layout.fill_gaps(abi, other),
        // An expression cannot fill gaps, but it has none.
        Some(_) if layout.gaps(abi).0 != 0 => return None,
        None if layout.get(abi.fp) == Source::Unknown
            && let Some(other) = analysis.follow_caller(pc) =>
        {
            layout.fill_gaps(abi, &other)
        }
        _ => {}
    }
    Some((layout, found))
}
