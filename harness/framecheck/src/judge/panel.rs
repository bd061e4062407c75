//! One unwinder's score.

use std::rc::Rc;

use foldhash::HashMap;

use framecheck_recording::{CallPath, Frame};
use framecheck_trace::{Era, Stack};

use super::compare::{Claim, Finding, Hindsight, compare};
use super::java::{Older, Pair};
use super::{Aspect, LogicalCounts, Verdict, path};
use crate::unwinder::{Answer, Claims, End, Logical};

/// The truth at one stop.
pub(super) struct Moment {
    /// From 1.
    pub number: u64,
    /// The address by which its instruction is counted.
    pub site: u64,
    pub top: Frame,
    /// The frame of running or interrupted code that keeps a stack pointer apart from the machine's, and that one.
    pub own_sp: Option<(usize, u64)>,
    pub callers: Stack,
    /// The other callers that are right, during a handover.
    pub after: Option<Stack>,
    /// A throw was overwriting the callers' saved registers.
    pub is_damaged: bool,
    /// Inlined frames and values, where the format carries them.
    pub logical: Logical,
    /// The whole logical stack of a runtime for which that is judged in the place of inlined frames.
    pub path: Option<CallPath>,
}

impl Moment {
    /// The same, with the scopes and values of the frames that `after` shares with the
    /// callers, numbered as `after` has them.
    fn renumbered_for(&self, after: &Stack) -> Self {
        let [old, new] = [&self.callers, after].map(|stack| stack.callers().collect::<Vec<_>>());
        let renumber = |frame: usize| {
            let number = (frame + new.len()).checked_sub(old.len())?;
            (old.get(frame.checked_sub(1)?) == new.get(number.checked_sub(1)?)).then_some(number)
        };
        let Logical { scopes, values, .. } = &self.logical;
        let logical = Logical {
            scopes: scopes.iter().filter_map(|(frame, it)| Some((renumber(*frame)?, *it))).collect(),
            values: values.iter().filter_map(|(frame, it)| Some((renumber(*frame)?, *it))).collect(),
            ..Logical::default()
        };
        let (callers, after, path) = (self.callers.clone(), self.after.clone(), self.path.clone());
        Self { callers, after, logical, path, ..*self }
    }
}

/// Stops at one instruction that fared alike, with the first unless it passed.
pub(super) struct Group {
    pub stops: u64,
    pub first: Option<Rc<(Rc<Moment>, Answer)>>,
}

impl Group {
    pub fn first_stop(&self) -> u64 {
        self.first.as_ref().map_or(u64::MAX, |first| first.0.number)
    }
}

#[derive(Default)]
pub(super) struct Panel {
    pub claims: Claims,
    pub groups: HashMap<(u64, Aspect, Verdict), Group>,
    /// By claim, then by instruction.
    open: HashMap<Claim, HashMap<u64, Group>>,
    /// The same for answers that name Java methods.
    named: HashMap<Pair, HashMap<u64, Group>>,
    older: Older,
    pub inlined: LogicalCounts,
    pub values: LogicalCounts,
    pub partial: u64,
    pub unsaved: u64,
}

impl Panel {
    pub fn new(claims: Claims) -> Self {
        Self { claims, ..Self::default() }
    }

    /// Counts a stop at which the unwinder was not asked.
    pub fn pass_over(&mut self, moment: &Moment) {
        self.count_unjudged(moment, Verdict::Unclaimed, None);
    }

    /// Counts one at which it wanted memory that a recording lacks.
    pub fn spare(&mut self, moment: &Moment) {
        self.unsaved += 1;
        self.count_unjudged(moment, Verdict::Unknown, None);
    }

    fn count_unjudged(&mut self, moment: &Moment, verdict: Verdict, inlined: Option<bool>) {
        let group = self.groups.entry((moment.site, Aspect::Frames, verdict));
        group.or_insert(Group { stops: 0, first: None }).stops += 1;
        self.inlined.add(inlined);
        self.values.add(None);
    }

    /// Takes an answer that has no machine frames, and may have a call path.
    fn judge_path_alone(&mut self, moment: &Rc<Moment>, answer: Answer) {
        let given = answer.logical.as_ref().filter(|given| given.path.is_some());
        let inlined = moment.path.as_ref().zip(given).and_then(|(truth, given)| path::agrees(truth, given));
        self.count_unjudged(moment, Verdict::Unclaimed, inlined);
        if inlined == Some(false) {
            let first = || Group { stops: 0, first: Some(Rc::new((moment.clone(), answer))) };
            self.groups.entry((moment.site, Aspect::Inlined, Verdict::Wrong)).or_insert_with(first).stops +=
                1;
        }
    }

    pub fn judge(&mut self, moment: &Rc<Moment>, mut answer: Answer) {
        self.older.learn(moment);
        if matches!(answer.end, End::Unclaimed(_)) {
            return self.judge_path_alone(moment, answer);
        } else if let Some(pair) = Pair::of(moment, &answer) {
            let first = || Group { stops: 0, first: Some(Rc::new((moment.clone(), answer))) };
            self.named.entry(pair).or_default().entry(moment.site).or_insert_with(first).stops += 1;
            self.inlined.add(None);
            return self.values.add(None);
        }
        // Where a runtime has a stack pointer of its own, a frame that is not in a call may give either.
        if let Some((index, own_sp)) = moment.own_sp
            && let Some(given) = answer.frames.get_mut(index).filter(|frame| frame.sp == own_sp)
            && let Some(truth) = std::iter::once(moment.top).chain(moment.callers.callers()).nth(index)
        {
            given.sp = truth.sp;
        }
        let mut finding = compare(moment.top, &moment.callers, &answer, self.claims.caller_sp);
        let mut moment = moment.clone();
        if let Some(after) = &moment.after.clone() {
            if !matches!(finding, Finding::Settled(Verdict::Exact)) {
                moment = Rc::new(moment.renumbered_for(after));
            }
            finding = finding.or(compare(moment.top, after, &answer, self.claims.caller_sp));
        }
        if moment.is_damaged && !matches!(answer.end, End::Crashed(_) | End::TimedOut) {
            let is_exact = matches!(finding, Finding::Settled(Verdict::Exact));
            finding = Finding::Settled(if is_exact { Verdict::Exact } else { Verdict::Unknown });
        }
        // Without the machine frames, nothing says which frame is which.
        let given = answer.logical.as_ref().filter(|_| matches!(finding, Finding::Settled(Verdict::Exact)));
        let scopes = given.and_then(|given| agrees(&moment.logical.scopes, &given.scopes));
        let inlined = match &moment.path {
            Some(_) if scopes == Some(false) => scopes,
            // An open finding is right as far as the trace has seen frames built, and so as far as the path goes.
            Some(truth) => (answer.logical.as_ref())
                .filter(|_| matches!(finding, Finding::Settled(Verdict::Exact) | Finding::Open(_)))
                .and_then(|given| path::agrees(truth, given)),
            None => scopes,
        };
        let inlined = inlined.filter(|_| self.claims.inlined);
        let values = given
            .filter(|_| self.claims.values)
            .and_then(|given| agrees(&moment.logical.values, &given.values));
        self.inlined.add(inlined);
        self.values.add(values);

        let (pc, example) = (moment.site, Rc::new((moment.clone(), answer)));
        let group = |keep: bool| Group { stops: 0, first: keep.then(|| example.clone()) };
        for (aspect, _) in [(Aspect::Inlined, inlined), (Aspect::Values, values)]
            .into_iter()
            .filter(|(_, exact)| *exact == Some(false))
        {
            self.groups.entry((pc, aspect, Verdict::Wrong)).or_insert_with(|| group(true)).stops += 1;
        }
        match finding {
            Finding::Settled(verdict) => self
                .groups
                .entry((pc, Aspect::Frames, verdict))
                .or_insert_with(|| group(verdict.is_failure())),
            Finding::Open(claim) => {
                self.open.entry(claim).or_default().entry(pc).or_insert_with(|| group(true))
            }
        }
        .stops += 1;
    }

    /// Settles what needed hindsight, and hands that to `report`.
    pub fn close<T>(mut self, eras: &[Era], report: impl FnOnce(&Self, &Hindsight<'_>) -> T) -> T {
        let open = std::mem::take(&mut self.open);
        let stops_in = |groups: &HashMap<u64, Group>| groups.values().map(|group| group.stops).sum();
        let votes = open.iter().map(|(claim, groups)| (claim, stops_in(groups)));
        let mut hindsight = Hindsight::new(eras, votes);
        let named = std::mem::take(&mut self.named);
        hindsight.java = std::mem::take(&mut self.older);
        hindsight.java.vote(named.iter().map(|(pair, groups)| (pair, stops_in(groups))));
        let by_address = open.iter().map(|(claim, groups)| (hindsight.settle(claim), groups));
        let by_name = named.iter().map(|(pair, groups)| (hindsight.java.settle(pair, eras), groups));
        for ((verdict, is_partial), groups) in by_address.chain(by_name) {
            for (pc, group) in groups {
                let settled = self
                    .groups
                    .entry((*pc, Aspect::Frames, verdict))
                    .or_insert(Group { stops: 0, first: None });
                settled.stops += group.stops;
                if group.first_stop() < settled.first_stop() {
                    settled.first.clone_from(&group.first);
                }
                self.partial += if is_partial { group.stops } else { 0 };
            }
        }
        report(&self, &hindsight)
    }
}

/// The items of `given` that belong to a frame for which any are expected.
pub(super) fn carried<'a, T>(
    expected: &'a [(usize, T)],
    given: &'a [(usize, T)],
) -> impl Iterator<Item = &'a (usize, T)> {
    let mut frames = expected.iter().map(|(frame, _)| *frame).peekable();
    given.iter().filter(move |(frame, _)| {
        while frames.next_if(|next| next < frame).is_some() {}
        frames.peek() == Some(frame)
    })
}

/// Whether `given` is right where the format carries anything, if it does.
fn agrees<T: PartialEq>(expected: &[(usize, T)], given: &[(usize, T)]) -> Option<bool> {
    (!expected.is_empty()).then(|| carried(expected, given).eq(expected))
}
