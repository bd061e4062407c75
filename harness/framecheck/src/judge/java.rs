//! Compares the Java frames that a profiler names with those of the true machine frames.
//!
//! Both are in [`Logical::java`](crate::unwinder::Logical::java). Frames that are older than the
//! trace are treated as they are among machine frames: those that were seen to return must match,
//! and the rest must be what the profiler usually says.

use std::collections::{BTreeSet, HashMap};

use framecheck_trace::{Base, Era, JavaFrame};

use super::Verdict;
use super::panel::Moment;
use crate::unwinder::{Answer, End};

/// The truth and an answer at one stop, without the frames that are not Java's.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Pair {
    pub known: Vec<JavaFrame>,
    pub base: Base,
    /// One without a method is a frame that the profiler admits it cannot name.
    pub given: Vec<JavaFrame>,
    pub is_whole: bool,
}

impl Pair {
    /// That of an answer which names Java methods.
    pub fn of(moment: &Moment, answer: &Answer) -> Option<Self> {
        let (known, given) = (moment.logical.java.as_ref()?, answer.logical.as_ref()?.java.as_ref()?);
        let [known, given] = [known, given].map(|frames| frames.iter().flatten().cloned().collect());
        Some(Self { known, base: moment.callers.base, given, is_whole: answer.end == End::Outermost })
    }

    /// A virtual thread is yielding, and the answer starts where the carrier will go on. The VM declares
    /// that frame the newest while it copies the others, at a moment that execution does not show.
    fn has_unmounted(&self) -> bool {
        let starts_in = |frames: &[JavaFrame], name| {
            let method = frames.first().and_then(|frame| frame.method.as_deref());
            method
                .and_then(|it| it.strip_prefix("jdk.internal.vm.Continuation.")?.strip_prefix(name))
                .is_some()
        };
        starts_in(&self.known, "doYield(") && starts_in(&self.given, "enterSpecial(")
    }

    fn named(&self) -> Vec<JavaFrame> {
        self.given.iter().filter(|frame| frame.method.is_some()).cloned().collect()
    }
}

/// What is known of the frames that are older than the trace, by era.
#[derive(Default)]
pub(super) struct Older {
    /// Those that control came back to, newest first.
    returned: HashMap<usize, Vec<Option<JavaFrame>>>,
    /// The rest, where most whole answers agree on them.
    usual: HashMap<usize, Vec<JavaFrame>>,
}

pub(super) fn matches(truth: &JavaFrame, given: &JavaFrame) -> bool {
    if truth.method.is_some() { truth.method == given.method } else { truth.is_compiled == given.is_compiled }
}

/// How many frames of `given` can be those of `truth`, and whether all of `given` can be a prefix.
fn readings(truth: &[JavaFrame], given: &[JavaFrame]) -> (BTreeSet<usize>, bool) {
    let (mut taken, mut is_prefix) = (BTreeSet::from([0]), given.is_empty());
    for frame in truth {
        let matched = taken.iter().filter(|at| given.get(**at).is_some_and(|given| matches(frame, given)));
        taken = matched.map(|at| at + 1).chain(taken.iter().copied().filter(|_| frame.is_optional)).collect();
        is_prefix |= taken.contains(&given.len());
    }
    (taken, is_prefix)
}

impl Older {
    /// Takes each stop. Where an older frame has just come to light, it is the last that is known.
    pub fn learn(&mut self, moment: &Moment) {
        if let (Some(frames), Base::Older { era, returned }) = (&moment.logical.java, moment.callers.base) {
            let seen = self.returned.entry(era).or_default();
            seen.extend(frames.last().cloned().filter(|_| returned == seen.len() + 1));
        }
    }

    /// The frames that execution has shown.
    fn shown(&self, pair: &Pair) -> Vec<JavaFrame> {
        let older = match pair.base {
            Base::Older { era, returned } => self.returned.get(&era).and_then(|seen| seen.get(returned..)),
            Base::Outermost => None,
        };
        pair.known.iter().chain(older.into_iter().flatten().flatten()).cloned().collect()
    }

    /// The frames beneath those, unless nothing says what they are.
    fn rest(&self, base: Base) -> Option<&[JavaFrame]> {
        match base {
            Base::Older { era, .. } => self.usual.get(&era).map(Vec::as_slice),
            Base::Outermost => Some(&[]),
        }
    }

    /// The best account of the whole stack.
    pub fn expected(&self, pair: &Pair) -> Vec<JavaFrame> {
        [&self.shown(pair), self.rest(pair.base).unwrap_or_default()].concat()
    }

    /// Finds the usual accounts. `pairs` come with the number of stops that had each.
    pub fn vote<'a>(&mut self, pairs: impl Iterator<Item = (&'a Pair, u64)>) {
        let (mut votes, mut voters) = (HashMap::<_, u64>::new(), HashMap::<_, u64>::new());
        for (pair, stops) in pairs.filter(|(pair, _)| pair.is_whole && !pair.has_unmounted()) {
            let (shown, given) = (self.shown(pair), pair.named());
            let Base::Older { era, .. } = pair.base else { continue };
            // An answer in which nothing could be checked vouches for nothing.
            if shown.iter().any(|frame| !frame.is_optional) {
                *voters.entry(era).or_default() += stops;
                for taken in readings(&shown, &given).0 {
                    *votes.entry((era, given[taken..].to_vec())).or_default() += stops;
                }
            }
        }
        let mut ranked: Vec<_> =
            votes.into_iter().filter(|((era, _), stops)| 2 * stops > voters[era]).collect();
        // Where a frame is optional at every stop, it may pass for the newest of the rest too.
        ranked.sort_by_key(|((_, rest), stops)| (*stops, std::cmp::Reverse(rest.len())));
        self.usual = ranked.into_iter().map(|(account, _)| account).collect();
    }

    /// The verdict, and whether it rests in part on frames that never returned.
    pub fn settle(&self, pair: &Pair, eras: &[Era]) -> (Verdict, bool) {
        let (expected, named) = (self.expected(pair), pair.named());
        if (expected.is_empty() && named.is_empty()) || pair.has_unmounted() {
            return (Verdict::Unknown, false);
        }
        let has_rest = self.rest(pair.base).is_some();
        if pair.is_whole && has_rest && readings(&expected, &named).0.contains(&named.len()) {
            return (Verdict::Exact, pair.base != Base::Outermost);
        }
        // It vouches for nothing beneath a frame that it cannot name.
        let vouched = pair.given.split(|frame| frame.method.is_none()).next().unwrap_or_default();
        let has_admitted = !pair.is_whole || vouched.len() < pair.given.len();
        let is_base_sure = match pair.base {
            Base::Older { era, .. } => has_rest && eras[era].origin.is_some(),
            Base::Outermost => true,
        };
        let verdict = match readings(&expected, vouched) {
            (_, true) if has_admitted => Verdict::Truncated,
            _ if is_base_sure || readings(&self.shown(pair), vouched).0.is_empty() => Verdict::Wrong,
            _ => Verdict::Unknown,
        };
        (verdict, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A word is a compiled method, `i` an interpreted one without a name, and `?` makes either optional.
    fn frames(text: &str) -> Vec<JavaFrame> {
        let frame = |word: &str| {
            let name = word.trim_end_matches('?');
            let method = (!["i", ""].contains(&name)).then(|| name.into());
            JavaFrame { is_compiled: method.is_some(), method, is_optional: name != word }
        };
        text.split_whitespace().map(frame).collect()
    }

    fn pair(known: &str, base: Base, given: &str) -> Pair {
        let whole = given.trim_end_matches("...");
        Pair { known: frames(known), base, given: frames(whole), is_whole: whole == given }
    }

    fn verdict(known: &str, given: &str) -> Verdict {
        Older::default().settle(&pair(known, Base::Outermost, given), &[]).0
    }

    #[test]
    fn a_short_stack_is_wrong_unless_the_profiler_admits_it() {
        let answers = ["c b a", "c b ...", "...", "c ? a", "c b", "c a", "c a ...", "d ? a", "c b b a"];
        let [exact, truncated, wrong] = [Verdict::Exact, Verdict::Truncated, Verdict::Wrong];
        assert_eq!(
            answers.map(|given| verdict("c b a", given)),
            [exact, truncated, truncated, truncated, wrong, wrong, wrong, wrong, wrong]
        );
    }

    #[test]
    fn a_frame_that_is_being_built_may_be_missing_but_not_misnamed() {
        let verdicts = ["b a", "a", "c a"].map(|given| verdict("b? a", given));
        assert_eq!(verdicts, [Verdict::Exact, Verdict::Exact, Verdict::Wrong]);
    }

    #[test]
    fn a_thread_without_java_frames_shows_nothing() {
        assert_eq!([verdict("", "..."), verdict("", "a")], [Verdict::Unknown, Verdict::Wrong]);
    }

    #[test]
    fn only_during_a_yield_may_the_carrier_be_on_top() {
        let [leaving, carrier] =
            ["doYield()", "enterSpecial()"].map(|it| format!("jdk.internal.vm.Continuation.{it}"));
        let verdicts =
            [format!("{leaving} a {carrier}"), format!("a {carrier}")].map(|it| verdict(&it, &carrier));
        assert_eq!(verdicts, [Verdict::Unknown, Verdict::Wrong]);
    }

    #[test]
    fn an_older_frame_that_has_returned_outweighs_any_number_of_answers() {
        let (base, mut older) = (Base::Older { era: 0, returned: 0 }, Older::default());
        older.returned.insert(0, vec![frames("b").pop()]);
        let pairs = ["c a", "c b a"].map(|given| pair("c", base, given));
        older.vote(pairs.iter().zip([100, 1]));
        // The true answer has no majority for its oldest frame.
        assert_eq!(
            pairs.map(|it| older.settle(&it, &[Era::default()]).0),
            [Verdict::Wrong, Verdict::Unknown]
        );
    }
}
