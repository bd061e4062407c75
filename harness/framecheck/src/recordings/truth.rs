//! Turns the truth at each stop into the format's messages, and back.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::rc::Rc;

use framecheck_recording::file::format::{self, Edit, LONGEST_LIST, Span};
use framecheck_recording::file::{Incoming, damaged, require};
use framecheck_recording::{Activation, CallPath, Frame};
use framecheck_synth::Placement;
use framecheck_trace::{Base, Confirmed, Era, Handover, Origin, Seen, Stack};

use crate::unwinder::{Logical, Scope};

type Question = Rc<OnceCell<Option<u64>>>;

/// What messages give only the changes of. Stacks are oldest first.
#[derive(Default)]
struct Lists {
    scopes: Vec<(usize, u64, Option<i64>)>,
    values: Vec<(usize, Option<u64>)>,
    activations: Vec<(u64, Option<usize>)>,
    placed: Vec<(Span, u64)>,
    visible: Rc<HashSet<u64>>,
    unannounced: Rc<HashSet<u64>>,
}

/// Makes `list` be `new`, and returns how, unless it was already.
fn edit<T: Clone + PartialEq>(list: &mut Vec<T>, new: impl Iterator<Item = T>) -> Option<Edit<T>> {
    let old = std::mem::replace(list, new.collect());
    let kept = old.iter().zip(&*list).take_while(|(old, new)| old == new).count();
    (kept < old.len().max(list.len())).then(|| Edit(kept, list[kept..].into()))
}

/// Checks that `edit` can be made to a list of this length.
fn fitting<T>(edit: Option<Edit<T>>, length: usize) -> io::Result<Edit<T>> {
    let Edit(kept, added) = edit.unwrap_or(Edit(length, Vec::new()));
    require(kept <= length && kept + added.len() <= LONGEST_LIST, "a stack of the truth is impossible")?;
    Ok(Edit(kept, added))
}

fn apply<T>(list: &mut Vec<T>, edit: Option<Edit<T>>) -> io::Result<()> {
    let Edit(kept, added) = fitting(edit, list.len())?;
    list.truncate(kept);
    list.extend(added);
    Ok(())
}

/// As [`edit`], for a set.
fn renew(set: &mut Rc<HashSet<u64>>, new: &Rc<HashSet<u64>>) -> Option<Vec<u64>> {
    (std::mem::replace(set, new.clone()) != *new).then(|| {
        let mut items = Vec::from_iter(new.iter().copied());
        items.sort_unstable();
        items
    })
}

fn older(stack: &Stack) -> Option<(usize, usize)> {
    if let Base::Older { era, returned } = stack.base { Some((era, returned)) } else { None }
}

fn oldest_first(stack: &Stack) -> impl Iterator<Item = format::Frame> {
    Vec::from_iter(stack.callers().map(|frame| (frame.pc, frame.sp))).into_iter().rev()
}

/// Follows the truth through a run.
#[derive(Default)]
pub(super) struct Encoder {
    callers: Vec<format::Frame>,
    lists: Lists,
    /// Those without an answer, by their numbers.
    open: Vec<(u64, Question)>,
    asked: u64,
}

impl Encoder {
    /// The message for the next stop.
    pub fn encode(&mut self, seen: &Seen<'_>, logical: &Logical, placed: &[Placement]) -> format::Truth {
        let callers = edit(&mut self.callers, oldest_first(seen.stack));
        let depth = |frame: usize| self.callers.len() - frame;
        let scopes = logical.scopes.iter().rev().map(|(frame, it)| (depth(*frame), it.function, it.position));
        let values = logical.values.iter().rev().map(|(frame, value)| (depth(*frame), *value));
        let placed = placed.iter().map(|it| ((it.home.start, it.home.end), it.address));
        format::Truth {
            callers,
            older: older(seen.stack),
            own_sp: seen.own_sp,
            own_sp_frame: seen.own_sp_frame,
            handover: seen.handover.as_ref().map(|Handover { stops, after, damaged }| format::Handover {
                stops: *stops,
                damaged: *damaged,
                callers: edit(&mut self.callers.clone(), oldest_first(after)),
                older: older(after),
            }),
            event: seen.event.map(|event| event.name().into()),
            scopes: edit(&mut self.lists.scopes, scopes),
            values: edit(&mut self.lists.values, values),
            placed: edit(&mut self.lists.placed, placed),
            path: seen.path.as_ref().map(|path| self.path(path)),
            tables_read: None,
        }
    }

    fn path(&mut self, path: &CallPath) -> format::Path {
        let entering = path.entering.as_ref().map(|question| {
            let known =
                self.open.iter().find(|(_, open)| Rc::ptr_eq(open, question)).map(|(number, _)| *number);
            known.unwrap_or_else(|| {
                self.asked += 1;
                self.open.push_mut((self.asked, question.clone())).0
            })
        });
        let answered = self.open.extract_if(.., |(_, it)| it.get().is_some() || Rc::strong_count(it) == 1);
        let activations = path.activations.iter().rev().map(|it| (it.function, it.uncarried));
        format::Path {
            activations: edit(&mut self.lists.activations, activations),
            leaving: path.leaving,
            entering,
            entered: answered.filter_map(|(number, question)| Some((number, *question.get()?))).collect(),
            is_partial: path.visible.is_some(),
            visible: path.visible.as_ref().and_then(|visible| renew(&mut self.lists.visible, visible)),
            unannounced: renew(&mut self.lists.unannounced, &path.unannounced),
        }
    }
}

/// The truth at one stop.
pub(super) struct Told {
    pub stack: Stack,
    pub own_sp: Option<u64>,
    pub own_sp_frame: usize,
    pub handover: Option<Handover>,
    pub event: Option<String>,
    pub logical: Logical,
    pub path: Option<CallPath>,
    pub placed: Vec<Placement>,
    /// See [`Published::registers`](crate::tables::Published::registers).
    pub tables_read: Option<u32>,
}

/// Reads the truth of a run.
pub(super) struct Decoder<'a> {
    pub messages: Incoming<'a>,
    /// How many the run has.
    eras: usize,
    /// The latest stop's callers: none of them, the oldest, the two oldest, and so on.
    stacks: Vec<Stack>,
    lists: Lists,
    open: HashMap<u64, Question>,
}

impl<'a> Decoder<'a> {
    pub fn new(messages: Incoming<'a>, eras: usize) -> Self {
        let (lists, open) = Default::default();
        Self { messages, eras, stacks: vec![Stack::new(Base::Outermost)], lists, open }
    }

    /// That of the next stop.
    pub fn next(&mut self) -> io::Result<Told> {
        let truth: format::Truth = self.messages.receive()?;
        let Edit(kept, added) = fitting(truth.callers, self.depth())?;
        self.stacks.truncate(kept + 1);
        for (pc, sp) in added {
            self.stacks.push(self.stacks[self.depth()].with(Frame { pc, sp }, false));
        }
        apply(&mut self.lists.scopes, truth.scopes)?;
        apply(&mut self.lists.values, truth.values)?;
        apply(&mut self.lists.placed, truth.placed)?;
        let handover = truth.handover.map(|it| {
            let after = self.stack(it.callers, it.older);
            after.map(|after| Handover { stops: it.stops, after, damaged: it.damaged })
        });
        let placed = self.lists.placed.iter();
        Ok(Told {
            stack: self.stack(None, truth.older)?,
            own_sp: truth.own_sp,
            own_sp_frame: truth.own_sp_frame,
            handover: handover.transpose()?,
            event: truth.event,
            logical: self.logical().ok_or_else(|| damaged("the truth has a scope or a value of no frame"))?,
            placed: placed
                .map(|&((start, end), address)| Placement { home: start..end, address, from: None })
                .collect(),
            path: truth.path.map(|path| self.path(path)).transpose()?,
            tables_read: truth.tables_read,
        })
    }

    fn depth(&self) -> usize {
        self.stacks.len() - 1
    }

    /// The latest stop's callers after `edit`.
    fn stack(&self, edit: Option<Edit<format::Frame>>, older: Option<(usize, usize)>) -> io::Result<Stack> {
        require(older.is_none_or(|(era, _)| era < self.eras), "the truth refers to an era that it lacks")?;
        let Edit(kept, added) = fitting(edit, self.depth())?;
        let mut stack = self.stacks[kept].clone();
        stack.base = older.map_or(Base::Outermost, |(era, returned)| Base::Older { era, returned });
        Ok(added.into_iter().fold(stack, |stack, (pc, sp)| stack.with(Frame { pc, sp }, false)))
    }

    fn logical(&self) -> Option<Logical> {
        let frame = |depth: usize| self.depth().checked_sub(depth);
        let scope = |&(depth, function, position)| Some((frame(depth)?, Scope { function, position }));
        let value = |&(depth, value)| Some((frame(depth)?, value));
        Some(Logical {
            scopes: self.lists.scopes.iter().rev().map(scope).collect::<Option<_>>()?,
            values: self.lists.values.iter().rev().map(value).collect::<Option<_>>()?,
            ..Logical::default()
        })
    }

    fn path(&mut self, path: format::Path) -> io::Result<CallPath> {
        let Lists { activations, visible, unannounced, .. } = &mut self.lists;
        apply(activations, path.activations)?;
        for (set, items) in [(&mut *visible, path.visible), (&mut *unannounced, path.unannounced)] {
            items.into_iter().for_each(|items| *set = Rc::new(items.into_iter().collect()));
        }
        let entering = path.entering.map(|number| self.open.entry(number).or_default().clone());
        for (number, function) in path.entered {
            self.open.remove(&number).into_iter().for_each(|question| _ = question.set(function));
        }
        self.open.retain(|_, question| Rc::strong_count(question) > 1);
        let activations = activations.iter().rev();
        Ok(CallPath {
            activations: activations
                .map(|&(function, uncarried)| Activation { function, uncarried })
                .collect(),
            leaving: path.leaving,
            entering,
            visible: path.is_partial.then(|| visible.clone()),
            unannounced: unannounced.clone(),
        })
    }
}

pub(super) fn encode_era(era: &Era) -> format::Era {
    let confirmed = |Confirmed { frame, pc, sp }: &Confirmed| {
        ((frame.pc, frame.sp), (pc.start, pc.end), (sp.start, sp.end))
    };
    format::Era {
        confirmed: era.confirmed.iter().map(confirmed).collect(),
        origin: era.origin.map(|origin| (origin.lowest, origin.highest)),
    }
}

pub(super) fn decode_era(era: &format::Era) -> Era {
    let confirmed = |&((pc, sp), pcs, sps): &(_, Span, Span)| Confirmed {
        frame: Frame { pc, sp },
        pc: pcs.0..pcs.1,
        sp: sps.0..sps.1,
    };
    Era {
        confirmed: era.confirmed.iter().map(confirmed).collect(),
        origin: era.origin.map(|(lowest, highest)| Origin { lowest, highest }),
    }
}
