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

use framecheck_recording::{Arch, Frame, Process, Stop};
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
    pub runtime: &'static str,
    pub version: &'a str,
    pub unmet_expects: Vec<u32>,
    pub functions: FunctionNames<'a>,
}

/// One unwinder's outcome, and its worst verdict at each instruction.
pub(crate) type Graded = (Outcome, HashMap<u64, Verdict>);

pub(crate) struct Judge<'a> {
    pub unwinders: &'a mut [Box<dyn Unwinder>],
    pub names: Names,
    /// The disassembly of each instruction that has run, by its [home](Names::home).
    pub disassembly: BTreeMap<u64, String>,
    attached: Option<(Arc<Process>, Decoder)>,
    /// The process that each unwinder has attached to.
    shown: Vec<Option<Arc<Process>>>,
    panels: Vec<Panel>,
    /// Stops that may yet turn out to be in a handover.
    waiting: VecDeque<(Moment, Vec<Reply>)>,
    /// No answer may be put off.
    pub is_eager: bool,
    /// The newest caller at the latest stop.
    caller: Option<Frame>,
    patience: usize,
    stops: u64,
    handover: u64,
    events: BTreeMap<&'static str, u64>,
}

impl<'a> Judge<'a> {
    /// A stop is judged `patience` stops later, so that hindsight can reach it.
    pub fn new(unwinders: &'a mut [Box<dyn Unwinder>], patience: usize) -> Self {
        let panels = unwinders.iter().map(|unwinder| Panel::new(unwinder.claims())).collect();
        Self {
            shown: vec![None; unwinders.len()],
            unwinders,
            names: Names::default(),
            disassembly: BTreeMap::new(),
            attached: None,
            panels,
            waiting: VecDeque::new(),
            is_eager: false,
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
        self.prepare(&seen.stop)?;
        if let Some(Handover { stops, after, damaged }) = &seen.handover {
            for (moment, _) in self.waiting.iter_mut().rev().take(*stops) {
                moment.after = Some(after.clone());
            }
            for (moment, _) in self.waiting.iter_mut().rev().take(*damaged) {
                moment.is_damaged = true;
            }
        }
        if let Some(event) = seen.event {
            *self.events.entry(event.name()).or_default() += 1;
        }
        self.pronounce(self.patience)?;
        self.stops += 1;
        let moment = Moment {
            number: self.stops,
            site: self.names.home(seen.stop.registers.pc),
            top: seen.stop.frame(),
            own_sp: seen.own_sp,
            callers: seen.stack.clone(),
            after: None,
            is_damaged: false,
            logical,
            path: seen.path.clone(),
        };
        let is_call_site =
            std::mem::replace(&mut self.caller, seen.stack.callers().next()) == Some(moment.top);
        let mut replies = Vec::new();
        let seats = self.unwinders.iter_mut().zip(&self.panels).zip(&mut self.shown);
        for ((unwinder, Panel { claims, .. }), shown) in seats {
            let published = published.filter(|_| claims.tables);
            let stop = Stop { process: published.map_or(seen.stop.process, |it| &it.process), ..seen.stop };
            let has_arch = claims.arches.contains(&stop.process.arch);
            if has_arch
                && shown.replace(stop.process.clone()).is_none_or(|it| !Arc::ptr_eq(&it, stop.process))
            {
                unwinder.attach(&stop)?;
            }
            replies.push(if has_arch && is_claimed(claims, is_call_site, published) {
                ask(unwinder.as_mut(), &stop, self.is_eager)?
            } else {
                Reply::Unclaimed
            });
        }
        // Other callers have been named as newest frames, unless they are older than the trace.
        if self.stops == 1 {
            let frames = replies.iter().filter_map(Reply::answer).flat_map(|answer| &answer.frames);
            frames.for_each(|frame| self.names.note(&seen.stop, frame.pc));
        }
        Ok(self.waiting.push_back_mut((moment, replies)).1.first().and_then(Reply::answer))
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
            handover: self.handover,
            events: self.events.iter().map(|(name, count)| ((*name).into(), *count)).collect(),
            instructions,
            modules: modules.into_values().collect(),
            unmet_expects: subject.unmet_expects.clone(),
            failures: self.failures(panel, describer),
            unexpected_passes: Vec::new(),
            traced: false,
            stepped: HashSet::new(),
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
    pub fn stepped(&self) -> HashSet<String> {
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
