//! Puts a failed stop into words.

use super::compare::Hindsight;
use super::java::{self, Pair};
use super::outcome::{Aspect, Comparison};
use super::panel::{Moment, carried};
use super::path;
use crate::names::{Names, follows_call, printable};
use crate::unwinder::{Answer, End, JavaFrame, Scope};
use framecheck_recording::Frame;

/// Items that are shown before the first difference, and from it on.
const BEFORE: usize = 2;
const AFTER: usize = 4;

/// Names the function that metadata identifies by a number.
pub(crate) type FunctionNames<'a> = &'a dyn Fn(u64) -> Option<String>;

pub(super) struct Describer<'a> {
    pub names: &'a Names,
    pub functions: FunctionNames<'a>,
    pub hindsight: &'a Hindsight<'a>,
    /// The unwinder gives stack pointers.
    pub has_sp: bool,
}

impl Describer<'_> {
    pub fn comparison(&self, aspect: Aspect, moment: &Moment, answer: &Answer) -> Comparison {
        let given = answer.logical.clone().unwrap_or_default();
        match aspect {
            Aspect::Frames if let Some(pair) = Pair::of(moment, answer) => self.java(&pair, &answer.end),
            Aspect::Frames => self.frames(moment, answer),
            Aspect::Inlined
                if let Some(truth) = &moment.path
                    && path::agrees(truth, &given) == Some(false) =>
            {
                let (expected, actual) = (path::whole(truth, &given), path::visible(truth, &given));
                window(&expected, &actual, ["(no more)"; 2], |_, &function| {
                    scope_text(&Scope { function, position: None }, self.functions)
                })
            }
            Aspect::Inlined => {
                let actual: Vec<_> = carried(&moment.logical.scopes, &given.scopes).copied().collect();
                window(&moment.logical.scopes, &actual, ["(no more)"; 2], |_, (frame, scope)| {
                    format!("{} in frame {frame}", scope_text(scope, self.functions))
                })
            }
            Aspect::Values => {
                let actual: Vec<_> = carried(&moment.logical.values, &given.values).copied().collect();
                window(&moment.logical.values, &actual, ["(no more)"; 2], |_, (frame, value)| match value {
                    Some(value) => format!("{value:#x} in frame {frame}"),
                    None => format!("unreadable in frame {frame}"),
                })
            }
        }
    }

    fn java(&self, pair: &Pair, end: &End) -> Comparison {
        let mut expected = Vec::new();
        for frame in self.hindsight.java.expected(pair) {
            // What the truth allows is not to show as the difference.
            match pair.given.get(expected.len()).filter(|it| it.method.is_some() && java::matches(&frame, it))
            {
                Some(given) => expected.push(given.clone()),
                None if frame.is_optional => {}
                None => expected.push(frame),
            }
        }
        let end = if let End::Stopped(why) = end {
            format!("(stopped: {})", printable(why))
        } else {
            "(no more)".into()
        };
        window(
            &expected,
            &pair.given,
            ["(no more)", &end],
            |_, JavaFrame { method, is_compiled, is_optional }| {
                let tier = if *is_compiled { "" } else { " (interpreted)" };
                match method {
                    Some(method) => printable(method) + tier,
                    None if *is_optional => "unknown".into(),
                    None => format!("a method{tier}"),
                }
            },
        )
    }

    fn frames(&self, moment: &Moment, answer: &Answer) -> Comparison {
        let older = self.hindsight.beneath(moment.callers.base);
        let expected: Vec<_> =
            std::iter::once(moment.top).chain(moment.callers.callers()).chain(older).collect();
        let end = match &answer.end {
            End::TimedOut => "(no answer in time)".to_owned(),
            End::Outermost => "(outermost)".to_owned(),
            End::Stopped(why) | End::Unclaimed(why) => format!("(stopped: {})", printable(why)),
            End::Crashed(why) => format!("(crashed: {})", printable(why)),
        };
        let known_end = if moment.callers.base == framecheck_trace::Base::Outermost {
            "(outermost)"
        } else {
            "(up to the thread's first frame)"
        };
        let counted =
            |frames: &[Frame]| Vec::from_iter(frames.iter().map(|it| (it.pc, self.has_sp.then_some(it.sp))));
        window(&counted(&expected), &counted(&answer.frames), [known_end, &end], |index, &(pc, sp)| {
            let is_true = expected.get(index).is_some_and(|frame| frame.pc == pc);
            let follows_call = if is_true { follows_call(&moment.callers, index) } else { index > 0 };
            let place = self.names.place(pc, follows_call);
            let Some(sp) = sp else { return place };
            match i32::try_from(sp.wrapping_sub(moment.top.sp).cast_signed()) {
                Ok(offset) => format!("{place} sp{offset:+}"),
                Err(_) => format!("{place} sp={sp:#x}"),
            }
        })
    }
}

/// A logical frame as `name:position`.
pub(crate) fn scope_text(scope: &Scope, functions: FunctionNames<'_>) -> String {
    let name = functions(scope.function).unwrap_or_else(|| format!("#{}", scope.function));
    scope.position.map_or(name.clone(), |position| format!("{name}:{position}"))
}

/// Both lists around their first difference, each closed by its entry in `ends`.
fn window<T: PartialEq>(
    expected: &[T],
    actual: &[T],
    ends: [&str; 2],
    show: impl Fn(usize, &T) -> String,
) -> Comparison {
    let equal = expected.iter().zip(actual).take_while(|(a, b)| a == b).count();
    let skipped = equal.saturating_sub(BEFORE);
    let side = |items: &[T], end: &str| {
        let shown =
            items.iter().enumerate().take(equal + AFTER).skip(skipped).map(|(index, item)| show(index, item));
        let more = items.len().saturating_sub(equal + AFTER);
        shown.chain([if more > 0 { format!("... {more} more {end}") } else { end.to_owned() }]).collect()
    };
    Comparison {
        skipped,
        expected: side(expected, ends[0]),
        actual: side(actual, ends[1]),
        differs_at: equal - skipped,
    }
}
