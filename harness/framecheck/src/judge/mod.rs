//! Asks each unwinder at each stop, and keeps the score.

mod compare;
mod describe;
mod java;
mod oracle;
mod outcome;
mod panel;
mod path;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;

use framecheck_recording::file::Misses;
use framecheck_recording::{Arch, Frame, Latest, Process, Stop};
use framecheck_trace::{Decoder, Era, Handover, Seen};

use self::describe::Describer;
pub(crate) use self::describe::{FunctionNames, scope_text};
pub(crate) use self::oracle::{Observed, Oracle};
pub(crate) use self::outcome::Comparison;
use self::outcome::ModuleCounts;
pub use self::outcome::{Aspect, Failure, FrameCounts, LogicalCounts, Outcome, Verdict};
use self::panel::{Moment, Panel};
use crate::Error;
use crate::names::Names;
use crate::tables::Published;
use crate::unwinder::{Answer, Claims, End, Logical, Unwinder};

/// From a function's start to its first mark, a published call path takes fewer stops than this.
const LONGEST_ENTRY: usize = 20_000;

/// What was run.
pub(crate) struct Subject<'a> {
    pub case: &'a str,
    pub runtime: &'a str,
    pub version: &'a str,
    pub unmet_expects: Vec<u32>,
    pub functions: FunctionNames<'a>,
}

/// One unwinder's outcome, and its worst verdict at each instruction.
pub(crate) type Graded = (Outcome, HashMap<u64, Verdict>);

/// What is kept of one unwinder, apart from its score.
#[derive(Clone, Default)]
struct Seat {
    /// The process that it has attached to.
    shown: Latest,
    /// As it attached, it wanted memory that a recording lacks. Any later answer may show that.
    is_misled: bool,
}

pub(crate) struct Judge<'a> {
    pub unwinders: &'a mut [Box<dyn Unwinder>],
    pub names: Names,
    /// The disassembly of each instruction that has run, by its [home](Names::home).
    pub disassembly: BTreeMap<u64, String>,
    attached: Option<(Arc<Process>, Decoder)>,
    seats: Vec<Seat>,
    panels: Vec<Panel>,
    /// Stops that may yet turn out to be in a handover.
    waiting: VecDeque<(Moment, Vec<Reply>)>,
    /// No answer may be put off.
    pub is_eager: bool,
    /// Those of the stops' memory, if it comes from a recording.
    pub misses: Misses,
    /// The newest caller at the latest stop.
    caller: Option<Frame>,
    patience: usize,
    stops: u64,
    handover: u64,
    events: BTreeMap<String, u64>,
}

impl<'a> Judge<'a> {
    /// A stop is judged `patience` stops later, so that hindsight can reach it.
    pub fn new(unwinders: &'a mut [Box<dyn Unwinder>], patience: usize) -> Self {
        let panels = unwinders.iter().map(|unwinder| Panel::new(unwinder.claims())).collect();
        Self {
            seats: vec![Seat::default(); unwinders.len()],
            unwinders,
            names: Names::default(),
            disassembly: BTreeMap::new(),
            attached: None,
            panels,
            waiting: VecDeque::new(),
            is_eager: false,
            misses: Misses::default(),
            caller: None,
            patience,
            stops: 0,
            handover: 0,
            events: BTreeMap::new(),
        }
    }

    /// The process, as of the latest stop.
    pub fn process(&self) -> Option<&Process> {
        self.attached.as_ref().map(|(process, _)| &**process)
    }

    /// Asks each unwinder about a stop, and returns the first one's answer. `logical` is
    /// what they should say beyond machine frames. `published` is for those that want tables.
    pub fn hear(
        &mut self,
        seen: &Seen<'_>,
        logical: Logical,
        published: Option<&Published>,
    ) -> Result<Option<&Answer>, Error> {
        // A real program has no witness of its logical frames, unless it publishes them.
        if self.stops == 0 && seen.stop.process.regions.is_none() && seen.path.is_none() {
            self.unwinders.iter_mut().for_each(|unwinder| unwinder.frames_only());
        }
        self.prepare(&seen.stop)?;
        if let Some(Handover { stops, after, damaged }) = &seen.handover {
            for (moment, _) in self.waiting.iter_mut().rev().take(*stops) {
                moment.after = Some(after.clone());
            }
            for (moment, _) in self.waiting.iter_mut().rev().take(*damaged) {
                moment.is_damaged = true;
            }
        }
        seen.event.iter().for_each(|event| self.count(event.name()));
        self.pronounce(self.patience)?;
        self.stops += 1;
        let moment = Moment {
            number: self.stops,
            site: self.names.home(seen.stop.registers.pc),
            top: seen.stop.frame(),
            own_sp: seen.own_sp.map(|sp| (seen.own_sp_frame, sp)),
            callers: seen.stack.clone(),
            after: None,
            is_damaged: false,
            logical,
            path: seen.path.clone(),
        };
        let is_call_site =
            std::mem::replace(&mut self.caller, seen.stack.callers().next()) == Some(moment.top);
        let replies = self.ask_all(&seen.stop, is_call_site, published)?;
        // Other callers have been named as newest frames, unless they are older than the trace.
        if self.stops == 1 {
            let frames = replies.iter().filter_map(Reply::answer).flat_map(|answer| &answer.frames);
            frames.for_each(|frame| self.names.note(&seen.stop, frame.pc));
        }
        Ok(self.waiting.push_back_mut((moment, replies)).1.first().and_then(Reply::answer))
    }

    /// Counts an event, by its name.
    pub fn count(&mut self, event: &str) {
        *self.events.entry(event.into()).or_default() += 1;
    }

    fn ask_all(
        &mut self,
        stop: &Stop<'_>,
        is_call_site: bool,
        published: Option<&Published>,
    ) -> Result<Vec<Reply>, Error> {
        let mut replies = Vec::new();
        let seats = self.unwinders.iter_mut().zip(&self.panels).zip(&mut self.seats);
        for ((unwinder, Panel { claims, .. }), seat) in seats {
            let published = published.filter(|_| claims.tables);
            let stop = Stop { process: published.map_or(stop.process, |it| &it.process), ..*stop };
            let has_arch = claims.arches.contains(&stop.process.arch);
            if has_arch && seat.shown.moves_to(stop.process) {
                let (attached, has_missed) = self.misses.during(|| unwinder.attach(&stop));
                seat.is_misled |= has_missed;
                attached.or_else(|error| if seat.is_misled { Ok(()) } else { Err(error) })?;
            }
            replies.push(if !has_arch || !is_claimed(claims, is_call_site, published) {
                Reply::Unclaimed
            } else if seat.is_misled {
                Reply::Unsaved { is_put_off: false }
            } else {
                match self.misses.during(|| ask(unwinder.as_mut(), &stop, self.is_eager)) {
                    (reply, false) => reply?,
                    (reply, true) => Reply::Unsaved { is_put_off: matches!(reply?, Reply::PutOff) },
                }
            });
        }
        Ok(replies)
    }

    fn prepare(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        let decoder = match &self.attached {
            Some((process, decoder)) if Arc::ptr_eq(process, stop.process) => decoder,
            _ => {
                self.names.learn(stop);
                &self.attached.insert((stop.process.clone(), Decoder::new(stop.process.arch)?)).1
            }
        };
        self.names.note(stop, stop.registers.pc);
        self.disassembly.entry(self.names.home(stop.registers.pc)).or_insert_with(|| {
            let name = |address| {
                self.names
                    .function(address)
                    .map(|_| self.names.place(address, false).trim_end_matches("+0x0").to_owned())
            };
            decoder.text(stop, &name).unwrap_or_else(|| "(not decoded)".into())
        });
        Ok(())
    }

    /// Judges all but the latest `keep` stops, and those at which a function may be starting.
    fn pronounce(&mut self, keep: usize) -> Result<(), Error> {
        let is_due = |moment: &Moment, later: usize| {
            let entering = moment.path.as_ref().and_then(|path| path.entering.as_ref());
            later >= keep
                && (keep == 0 || later >= LONGEST_ENTRY || entering.is_none_or(|it| it.get().is_some()))
        };
        while let later @ 1.. = self.waiting.len()
            && let Some((moment, replies)) =
                self.waiting.pop_front_if(|(moment, _)| is_due(moment, later - 1))
        {
            self.handover += u64::from(moment.after.is_some());
            let moment = Rc::new(moment);
            for ((panel, unwinder), reply) in self.panels.iter_mut().zip(&mut *self.unwinders).zip(replies) {
                match reply {
                    Reply::Given(answer) => panel.judge(&moment, answer),
                    Reply::PutOff => panel.judge(&moment, unwinder.collect()?),
                    Reply::Unclaimed => panel.pass_over(&moment),
                    Reply::Unsaved { is_put_off } => {
                        is_put_off.then(|| unwinder.collect()).transpose()?;
                        panel.spare(&moment);
                    }
                }
            }
        }
        Ok(())
    }

    /// Closes the score, with what the run has shown of older frames.
    pub fn finish(&mut self, eras: &[Era], subject: &Subject<'_>) -> Result<Vec<Graded>, Error> {
        self.pronounce(0)?;
        let panels = std::mem::take(&mut self.panels).into_iter().zip(&*self.unwinders);
        let grade = |(panel, unwinder): (Panel, &_)| {
            panel.close(eras, |panel, hindsight| {
                let describer = Describer {
                    names: &self.names,
                    functions: subject.functions,
                    hindsight,
                    has_sp: panel.claims.caller_sp,
                };
                self.grade(panel, Box::as_ref(unwinder), subject, &describer)
            })
        };
        Ok(panels.map(grade).collect())
    }

    fn grade(
        &self,
        panel: &Panel,
        unwinder: &dyn Unwinder,
        subject: &Subject<'_>,
        describer: &Describer<'_>,
    ) -> Graded {
        let (mut frames, mut instructions) = (FrameCounts::default(), FrameCounts::default());
        let (mut worst, mut modules) = (HashMap::new(), BTreeMap::new());
        for (&(pc, _, verdict), group) in
            panel.groups.iter().filter(|((_, aspect, _), _)| *aspect == Aspect::Frames)
        {
            frames.add(verdict, group.stops);
            worst.entry(pc).and_modify(|worst: &mut Verdict| *worst = verdict.max(*worst)).or_insert(verdict);
            let module = self.names.module(pc);
            let counts = modules
                .entry(module)
                .or_insert_with(|| ModuleCounts { module: module.into(), ..ModuleCounts::default() });
            counts.stops += group.stops;
            counts.frames.add(verdict, group.stops);
        }
        worst.values().for_each(|verdict| instructions.add(*verdict, 1));
        let traced = self.process().is_some_and(|process| process.regions.is_none());
        let outcome = Outcome {
            case: subject.case.into(),
            arch: self.process().map_or(Arch::HOST, |process| process.arch),
            runtime: subject.runtime.into(),
            version: subject.version.into(),
            unwinder: unwinder.name().into(),
            about: unwinder.about(),
            stops: self.stops,
            frames,
            inlined: panel.inlined,
            values: panel.values,
            partial: panel.partial,
            unsaved: panel.unsaved,
            handover: self.handover,
            events: self.events.clone(),
            instructions,
            modules: modules.into_values().collect(),
            unmet_expects: subject.unmet_expects.clone(),
            failures: self.failures(panel, describer),
            unexpected_passes: Vec::new(),
            traced,
            stepped: if traced { self.stepped() } else { HashSet::new() },
        };
        (outcome, worst)
    }

    fn failures(&self, panel: &Panel, describer: &Describer<'_>) -> Vec<Failure> {
        let failed = panel.groups.iter().filter(|((.., verdict), _)| verdict.is_failure());
        let mut failures: Vec<_> = failed
            .filter_map(|(&(pc, aspect, verdict), group)| {
                let (moment, answer) = &**group.first.as_ref()?;
                Some(Failure {
                    at: self.names.place(pc, false),
                    instruction: self.disassembly.get(&pc)?.clone(),
                    aspect,
                    verdict,
                    stops: group.stops,
                    first_stop: moment.number,
                    expected: None,
                    context: self.context(pc),
                    comparison: describer.comparison(aspect, moment, answer),
                })
            })
            .collect();
        failures
            .sort_by_key(|failure| (std::cmp::Reverse(failure.verdict), failure.first_stop, failure.aspect));
        failures
    }

    /// The labels of the instructions that have run.
    fn stepped(&self) -> HashSet<String> {
        self.disassembly.keys().map(|pc| outcome::label(&self.names.place(*pc, false)).into()).collect()
    }

    /// The instructions around `pc` that have run, in its own function.
    fn context(&self, pc: u64) -> Vec<(String, String)> {
        let first = self.disassembly.range(..=pc).rev().take(3).last().map_or(pc, |(address, _)| *address);
        let (before, from) = (self.disassembly.range(first..pc), self.disassembly.range(pc..).take(2));
        (before.chain(from))
            .filter(|(address, _)| {
                address.abs_diff(pc) < 48 && self.names.function(**address) == self.names.function(pc)
            })
            .map(|(address, text)| (self.names.place(*address, false), text.clone()))
            .collect()
    }
}

/// What an unwinder has made of a stop so far.
enum Reply {
    Given(Answer),
    PutOff,
    Unclaimed,
    /// It wanted memory that a recording lacks, so its answer does not count.
    Unsaved {
        is_put_off: bool,
    },
}

impl Reply {
    fn answer(&self) -> Option<&Answer> {
        if let Self::Given(answer) = self { Some(answer) } else { None }
    }
}

fn is_claimed(claims: &Claims, is_call_site: bool, published: Option<&Published>) -> bool {
    (claims.every_instruction || is_call_site)
        && published.is_none_or(|it| it.can_be_walked(claims.all_registers))
}

/// A panic is the unwinder's crash, and the run goes on.
fn ask(unwinder: &mut dyn Unwinder, stop: &Stop<'_>, is_eager: bool) -> Result<Reply, Error> {
    let submitted = catch_unwind(AssertUnwindSafe(|| unwinder.submit(stop))).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Ok(Some(Answer { end: End::Crashed(message.unwrap_or("a panic").into()), ..Answer::default() }))
    });
    Ok(match submitted? {
        Some(answer) => Reply::Given(answer),
        None if is_eager => Reply::Given(unwinder.collect()?),
        None => Reply::PutOff,
    })
}
