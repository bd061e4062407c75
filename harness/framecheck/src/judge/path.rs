//! Compares an answer's flat logical stack with the truth.
//!
//! The truth is a [`CallPath`], which comes to [`Judge::hear`](super::Judge::hear) in
//! [`Seen::path`](framecheck_trace::Seen::path). The answer is [`Logical::path`].

use framecheck_recording::{Activation, CallPath};

use crate::unwinder::Logical;

/// The functions of `given` that `truth` can see, newest first.
pub(super) fn visible(truth: &CallPath, given: &Logical) -> Vec<u64> {
    let functions = given.path.iter().flatten().map(|called| called.function);
    read_as(given, functions.filter(|it| truth.visible.as_ref().is_none_or(|all| all.contains(it))))
}

/// The functions of `truth`, as `given` would list them.
pub(super) fn whole(truth: &CallPath, given: &Logical) -> Vec<u64> {
    read_as(given, truth.activations.iter().map(|activation| activation.function))
}

fn read_as(given: &Logical, functions: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut functions: Vec<_> = functions.collect();
    if given.is_path_merged {
        functions.dedup();
    }
    functions
}

/// Whether `given` is right. An answer that lacks only what the metadata may lack is
/// neither right nor wrong, and nor is one whose newest function was never seen to start.
pub(super) fn agrees(truth: &CallPath, given: &Logical) -> Option<bool> {
    let (is_merged, whole, given) = (given.is_path_merged, whole(truth, given), visible(truth, given));
    let entering = truth.entering.as_ref().map_or(Some(None), |cell| cell.get().copied());
    let without_newest = given.split_first().and_then(|(newest, older)| {
        let is_changing = [truth.leaving, entering.flatten()].contains(&Some(*newest));
        (is_changing || entering.is_none() || truth.unannounced.contains(newest))
            .then_some((older, is_changing))
    });
    let readings = || [(&given[..], true)].into_iter().chain(without_newest);
    if readings().any(|(functions, is_known)| is_known && whole == functions) {
        return Some(true);
    }
    readings().all(|(functions, _)| !fits(&truth.activations, functions, is_merged)).then_some(false)
}

/// Whether `given` is `activations`, less the newest of any run that is not carried.
fn fits(activations: &[Activation], given: &[u64], is_merged: bool) -> bool {
    // What is left of `given` once the next newer function has been matched.
    let take = |left: usize, function: u64| {
        let is_repeat = is_merged && given.get(left) == Some(&function);
        if is_repeat { Some(left) } else { left.checked_sub(1).filter(|left| given[*left] == function) }
    };
    // How much of `given` may be left to match. Recursion can allow several readings.
    let mut lefts = vec![given.len()];
    for run in activations.chunk_by(|a, b| a.uncarried == b.uncarried).rev() {
        let rests = lefts.iter().flat_map(|&left| {
            let mut newer = run.iter().rev();
            let fewest = if run[0].uncarried.is_some() { 0 } else { run.len() };
            std::iter::successors(Some(left), move |left| take(*left, newer.next()?.function)).skip(fewest)
        });
        lefts = rests.collect();
        lefts.sort_unstable();
        lefts.dedup();
    }
    lefts.contains(&0)
}

#[cfg(test)]
mod tests {
    use std::cell::OnceCell;
    use std::rc::Rc;

    use super::*;
    use crate::unwinder::Called;

    fn truth(activations: &[(u64, Option<usize>)]) -> CallPath {
        let activations = activations.iter().map(|&(function, uncarried)| Activation { function, uncarried });
        CallPath { activations: activations.collect(), ..CallPath::default() }
    }

    fn given(functions: &[u64]) -> Logical {
        let path = functions.iter().map(|&function| Called { function, frame: None }).collect();
        Logical { path: Some(path), ..Logical::default() }
    }

    fn judge(truth: &CallPath, functions: &[u64]) -> Option<bool> {
        agrees(truth, &given(functions))
    }

    #[test]
    fn a_merged_path_may_repeat_a_function_but_not_a_chain() {
        let truth = truth(&[(12, Some(1)), (8, None), (8, None), (4, None)]);
        let answers = [&[12, 8, 4, 4][..], &[8, 8, 8, 4], &[12, 8, 12, 8, 4], &[12, 4]];
        assert_eq!(
            answers.map(|it| agrees(&truth, &Logical { is_path_merged: true, ..given(it) })),
            [Some(true), None, Some(false), Some(false)]
        );
    }

    #[test]
    fn recursion_may_be_neither_merged_nor_repeated() {
        let truth = truth(&[(8, None), (8, None), (4, None)]);
        let verdicts = [&[8, 8, 4][..], &[8, 4], &[8, 8, 8, 4], &[8, 8]].map(|given| judge(&truth, given));
        assert_eq!(verdicts, [Some(true), Some(false), Some(false), Some(false)]);
    }

    #[test]
    fn only_the_newest_of_a_machine_frame_may_be_missing_and_that_is_not_exact() {
        let truth = truth(&[(16, None), (12, Some(1)), (8, Some(1)), (4, None)]);
        let answers = [&[16, 12, 8, 4][..], &[16, 8, 4], &[16, 4], &[16, 12, 4], &[12, 8, 4]];
        assert_eq!(
            answers.map(|given| judge(&truth, given)),
            [Some(true), None, None, Some(false), Some(false)]
        );
    }

    #[test]
    fn a_function_on_top_must_be_the_one_that_is_left_or_entered() {
        let next = Rc::new(OnceCell::new());
        let truth = CallPath { leaving: Some(8), entering: Some(next.clone()), ..truth(&[(4, None)]) };
        let verdicts =
            || [&[4][..], &[8, 4], &[12, 4], &[16, 4], &[12, 8, 4]].map(|given| judge(&truth, given));
        assert_eq!(verdicts(), [Some(true), Some(true), None, None, Some(false)]);
        next.set(Some(12)).unwrap();
        assert_eq!(verdicts(), [Some(true), Some(true), Some(true), Some(false), Some(false)]);
    }
}
