//! Compares an answer's machine frames with the truth.

use std::collections::{HashMap, HashSet};

use framecheck_recording::Frame;
use framecheck_trace::{Base, Confirmed, Era, Stack};

use super::Verdict;
use super::java::Older;
use crate::unwinder::{Answer, End};

/// What an answer says of the frames that are older than the trace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Claim {
    era: usize,
    returned: usize,
    older: Vec<Frame>,
    /// The outermost frame, if the answer is said to be whole.
    ends_at: Option<Frame>,
    /// Its stack pointers count.
    has_sp: bool,
    /// Some caller has been compared already.
    compared: bool,
    /// During a handover, what the same answer says beneath the other stack.
    alternative: Option<Box<Claim>>,
}

pub(super) enum Finding {
    Settled(Verdict),
    /// Right so far. The rest needs hindsight.
    Open(Claim),
}

impl Finding {
    /// The more favourable of the two findings of a handover.
    pub fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Settled(a), Self::Settled(b)) => Self::Settled(a.min(b)),
            (exact @ Self::Settled(Verdict::Exact), _) | (_, exact @ Self::Settled(Verdict::Exact)) => exact,
            (Self::Open(a), Self::Open(b)) => Self::Open(Claim { alternative: Some(b.into()), ..a }),
            (open @ Self::Open(_), _) | (_, open @ Self::Open(_)) => open,
        }
    }
}

/// Compares `answer` with the frame `top` and its `callers`. Unless it `has_sp`, only pcs count.
pub(super) fn compare(top: Frame, callers: &Stack, answer: &Answer, has_sp: bool) -> Finding {
    let whole = match answer.end {
        End::Outermost => true,
        End::Stopped(_) => false,
        End::Crashed(_) => return Finding::Settled(Verdict::Crash),
        End::Unclaimed(_) => return Finding::Settled(Verdict::Unclaimed),
        End::TimedOut => return Finding::Settled(Verdict::Timeout),
    };
    let counted = |frame: &Frame| Frame { sp: if has_sp { frame.sp } else { 0 }, ..*frame };
    let mut given = answer.frames.iter();
    for expected in std::iter::once(top).chain(callers.callers()) {
        match given.next() {
            Some(frame) if frame.pc == expected.pc && (!has_sp || frame.sp == expected.sp) => {}
            None if !whole => return Finding::Settled(Verdict::Truncated),
            _ => return Finding::Settled(Verdict::Wrong),
        }
    }
    match (callers.base, given.as_slice()) {
        (Base::Outermost, []) => Finding::Settled(if whole { Verdict::Exact } else { Verdict::Truncated }),
        (Base::Outermost, _) => Finding::Settled(Verdict::Wrong),
        (Base::Older { era, returned }, older) => Finding::Open(Claim {
            era,
            returned,
            older: older.iter().map(counted).collect(),
            ends_at: answer.frames.last().map(counted).filter(|_| whole),
            has_sp,
            compared: callers.callers().next().is_some(),
            alternative: None,
        }),
    }
}

/// Settles claims once the trace has ended.
///
/// Older frames that were seen to return must match. The rest must end at the
/// thread's outermost frame and must not change, so they must be what the
/// unwinder said at most stops.
pub(super) struct Hindsight<'a> {
    eras: &'a [Era],
    /// For each era, the usual account of its unconfirmed frames.
    usual: HashMap<usize, &'a [Frame]>,
    /// The eras whose usual account was also given beneath a caller that was compared.
    backed: HashSet<usize>,
    /// For answers that name Java methods.
    pub java: Older,
}

impl<'a> Hindsight<'a> {
    /// `claims` come with the number of stops at which each was made.
    pub fn new(eras: &'a [Era], claims: impl Iterator<Item = (&'a Claim, u64)>) -> Self {
        let mut hindsight =
            Self { eras, usual: HashMap::new(), backed: HashSet::new(), java: Older::default() };
        let mut backed = HashSet::new();
        let mut votes: HashMap<(usize, &[Frame]), u64> = HashMap::new();
        for (claim, stops) in
            claims.filter(|(claim, _)| claim.ends_at.is_some() && claim.alternative.is_none())
        {
            if let Some(rest) = hindsight.unconfirmed(claim) {
                *votes.entry((claim.era, rest)).or_default() += stops;
                backed.extend(claim.compared.then_some((claim.era, rest)));
            }
        }
        let mut ranked: Vec<_> = votes.into_iter().map(|(account, stops)| (stops, account)).collect();
        ranked.sort_unstable();
        hindsight.usual = ranked.into_iter().map(|(_, account)| account).collect();
        hindsight.backed = backed
            .into_iter()
            .filter(|(era, rest)| hindsight.usual[era] == *rest)
            .map(|(era, _)| era)
            .collect();
        hindsight
    }

    fn confirmed(&self, era: usize, returned: usize) -> &'a [Confirmed] {
        self.eras[era].confirmed.get(returned..).unwrap_or_default()
    }

    /// The part of `claim` that execution says nothing of, or `None` if
    /// execution contradicts it.
    fn unconfirmed(&self, claim: &'a Claim) -> Option<&'a [Frame]> {
        let confirmed = self.confirmed(claim.era, claim.returned);
        if claim.has_sp && !claim.ends_at.is_none_or(|last| self.eras[claim.era].can_end_at(last)) {
            return None;
        }
        let fits = confirmed.iter().zip(&claim.older).all(|(seen, frame)| {
            seen.fits(if claim.has_sp { *frame } else { Frame { sp: seen.frame.sp, ..*frame } })
        });
        claim.older.get(confirmed.len()..).or(claim.ends_at.is_none().then_some(&[])).filter(|_| fits)
    }

    /// The verdict, and whether it rests in part on unconfirmed frames.
    pub fn settle(&self, claim: &'a Claim) -> (Verdict, bool) {
        let own = self.settle_one(claim);
        claim.alternative.as_ref().map_or(own, |other| own.min(self.settle(other)))
    }

    fn settle_one(&self, claim: &'a Claim) -> (Verdict, bool) {
        let Some(rest) = self.unconfirmed(claim) else { return (Verdict::Wrong, false) };
        let has_origin = self.eras[claim.era].origin.is_some();
        let confirmed = self.confirmed(claim.era, claim.returned).len();
        let compared = claim.compared || confirmed > 0 || self.backed.contains(&claim.era);
        let steady = self.usual.get(&claim.era).is_none_or(|usual| {
            if claim.ends_at.is_some() { rest == *usual } else { usual.starts_with(rest) }
        });
        let verdict = match claim.ends_at {
            // Nobody knows what lies at the base of a stack of the program's own,
            // or how far a walk there should get.
            _ if !has_origin && claim.older.len() >= confirmed && (!steady || claim.ends_at.is_none()) => {
                Verdict::Unknown
            }
            _ if !steady => Verdict::Wrong,
            None if compared || claim.older.is_empty() => Verdict::Truncated,
            Some(_) if compared => Verdict::Exact,
            _ => Verdict::Unknown,
        };
        (verdict, verdict == Verdict::Exact && !(rest.is_empty() && has_origin))
    }

    /// The best account of the frames beneath `base`, for a report.
    pub fn beneath(&self, base: Base) -> Vec<Frame> {
        let Base::Older { era, returned } = base else { return Vec::new() };
        let confirmed = self.confirmed(era, returned).iter().map(|seen| seen.frame);
        confirmed.chain(self.usual.get(&era).copied().unwrap_or_default().iter().copied()).collect()
    }
}
