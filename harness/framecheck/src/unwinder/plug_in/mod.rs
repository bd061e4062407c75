//! An unwinder in a process of its own, which speaks the protocol of `docs/plug-ins.md`.
//!
//! A case's memory is small, so all its changes are sent and the answers are collected later.
//! A real program's is not: the plug-in asks for pages, and each stop waits for its answer.
//! If the plug-in fails at a stop, a new one is brought to where it was, and takes the next.

mod child;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use framecheck_recording::protocol::{
    self, Change, Features, Pages, Reply, Request, encode_changes, page_of,
};
use framecheck_recording::{Frame, Memory, Process, Registers, Stop};

use self::child::{Child, garbled};
use super::{About, Answer, Called, Claims, End, Logical, Scope, Unwinder};
use crate::{Error, printable};

/// It may have to be compiled first.
const TIME_TO_START: Duration = Duration::from_secs(60);
/// Failures in a row may take this many times the time limit. Then the run is given up.
const PATIENCE: u32 = 10;
/// The pages that were asked for are compared at each stop, so they are dropped after this many.
const STOPS_TO_KEEP_PAGES: u64 = 64;
/// A red zone, and whatever has just been popped and poisoned.
const BELOW_SP: u64 = 256;

/// A stop that has been sent and not answered.
struct Pending {
    number: u64,
    process: Arc<Process>,
    changes: Vec<Change>,
    registers: Registers,
}

/// An unwinder that is another program.
pub struct PlugIn {
    words: Vec<OsString>,
    limit: Duration,
    name: String,
    pub(super) about: Option<About>,
    /// It can take a real program's stops.
    pub(super) traces: bool,
    claims: Claims,
    child: Option<Child>,
    process: Option<Arc<Process>>,
    /// Memory as of the latest stop that was sent, and of the latest that was answered.
    sent: Pages,
    answered: Pages,
    pending: VecDeque<Pending>,
    stops: u64,
    /// The stack pointer at the latest stop that was sent.
    sp: u64,
    /// The time that the latest failures in a row have taken.
    lost: Duration,
}

impl PlugIn {
    /// Starts `command`, which is split into words as a shell would split it. It may take up
    /// to `limit` for a stop.
    ///
    /// # Errors
    /// Fails if it cannot be started, or does not state its claims.
    pub fn start(command: &str, limit: Duration) -> Result<Self, Error> {
        let words = shlex::split(command).filter(|words| !words.is_empty());
        let words = words.ok_or_else(|| {
            Error::Input(format!("`{command}` is no command: it is empty, or a quote is not closed"))
        })?;
        Self::run(words.iter().map(Into::into).collect(), limit)
            .map_err(|why| Error::Input(format!("cannot start the plug-in `{}`: {why}", words.join(" "))))
    }

    pub(super) fn run(words: Vec<OsString>, limit: Duration) -> Result<Self, String> {
        let (child, name, claims) = greet(&words)?;
        let (name, version) =
            name.split_once('\n').map_or((&*name, None), |(name, version)| (name, Some(version)));
        let given = if claims.tables { "ELF files with `.eh_frame` and symbols" } else { "the loaded files" };
        let about = version.map(|version| About {
            version: version.into(),
            given: format!("{given}; registers and memory"),
        });
        let (process, sent, answered, pending, stops, sp, lost) = Default::default();
        Ok(Self {
            words,
            limit,
            name: printable(name),
            about,
            traces: true,
            claims,
            child: Some(child),
            process,
            sent,
            answered,
            pending,
            stops,
            sp,
            lost,
        })
    }

    /// The process, which is started afresh and told all that it has missed if it has failed.
    fn child(&mut self) -> Result<&mut Child, Error> {
        if let Some(child) = self.child.take() {
            return Ok(self.child.insert(child));
        }
        let (mut child, ..) = greet(&self.words)
            .map_err(|why| Error::Input(format!("cannot start {} again: {why}", self.name)))?;
        let mut told = self.pending.front().map(|it| &it.process).or(self.process.as_ref());
        told.iter().for_each(|process| describe(None, process, &mut child.outbox));
        self.answered.encode(&mut child.outbox);
        for Pending { number, process, changes, registers } in &self.pending {
            describe(told.replace(process).map(Arc::as_ref), process, &mut child.outbox);
            encode_changes(changes, &mut child.outbox);
            Request::Stop { number: *number, may_read: false, registers }.encode(&mut child.outbox);
        }
        self.process.iter().for_each(|process| describe(told.map(Arc::as_ref), process, &mut child.outbox));
        Ok(self.child.insert(child))
    }

    /// Waits for the answer to the stop `number`. It is given pages of `memory` meanwhile.
    fn await_answer(&mut self, number: u64, memory: Option<&dyn Memory>) -> Result<Answer, Error> {
        let start = Instant::now();
        self.child()?;
        let deadline = Instant::now() + self.limit;
        let end = loop {
            match (self.child()?.receive(deadline), memory) {
                (Ok(Reply::Answer { number: given, frames, scopes, stopped }), _) if given == number => {
                    self.lost = Duration::ZERO;
                    return Ok(self.answer(frames, &scopes, stopped));
                }
                (Ok(Reply::Unclaimed { number: given, why }), _) if given == number => {
                    self.lost = Duration::ZERO;
                    return Ok(Answer { end: End::Unclaimed(why), ..Answer::default() });
                }
                (Ok(Reply::Read(_)), Some(_)) if Instant::now() > deadline => break End::TimedOut,
                (Ok(Reply::Read(address)), Some(memory)) => {
                    let mut changes = Vec::new();
                    self.sent.update(memory, page_of(address), &mut changes);
                    encode_changes(&changes, &mut self.child()?.outbox);
                    Request::Done.encode(&mut self.child()?.outbox);
                }
                (Ok(Reply::Answer { number: given, .. } | Reply::Unclaimed { number: given, .. }), _) => {
                    break garbled(format!("it answers stop {given}, not {number}"));
                }
                (Ok(Reply::Read(_)), None) => {
                    break garbled("it asks for memory at a stop that has it all".into());
                }
                (Ok(Reply::Claims { .. }), _) => break garbled("it states its claims again".into()),
                (Err(end), _) => break end,
            }
        };
        (self.child, self.lost) = (None, self.lost + start.elapsed());
        if self.lost > PATIENCE * self.limit {
            return Err(Error::Input(format!(
                "{} has failed at every stop for {:.0?}; the last time {}",
                self.name,
                self.lost,
                why(&end)
            )));
        }
        Ok(Answer { end, ..Answer::default() })
    }

    fn answer(&self, frames: Vec<Frame>, scopes: &[protocol::Scope], stopped: Option<String>) -> Answer {
        let logical = self.claims.inlined.then(|| Logical {
            scopes: scopes
                .iter()
                .filter_map(|it| Some((it.frame?, Scope { function: it.function, position: it.position })))
                .collect(),
            path: Some(scopes.iter().map(|it| Called { function: it.function, frame: it.frame }).collect()),
            ..Logical::default()
        });
        Answer { frames, end: stopped.map_or(End::Outermost, End::Stopped), logical }
    }

    fn submit_real(&mut self, stop: &Stop<'_>) -> Result<Answer, Error> {
        let (number, mut changes) = (self.stops, Vec::new());
        let is_current = self.child.is_some()
            && !number.is_multiple_of(STOPS_TO_KEEP_PAGES)
            && self.sent.ranges().into_iter().all(|page| self.sent.update(stop.memory, page, &mut changes));
        if is_current {
            encode_changes(&changes, &mut self.child()?.outbox);
        } else {
            self.sent = Pages::default();
            Request::Forget.encode(&mut self.child()?.outbox);
        }
        Request::Stop { number, may_read: true, registers: stop.registers }.encode(&mut self.child()?.outbox);
        self.await_answer(number, Some(stop.memory))
    }
}

impl Drop for PlugIn {
    fn drop(&mut self) {
        self.child.take().into_iter().for_each(Child::dismiss);
    }
}

fn why(end: &End) -> &str {
    if let End::Crashed(why) = end { why } else { "it gave no reply in time; it must flush each one" }
}

fn greet(words: &[OsString]) -> Result<(Child, String, Claims), String> {
    let mut child = Child::start(words).map_err(|error| error.to_string())?;
    Request::Hello.encode(&mut child.outbox);
    match child.receive(Instant::now() + TIME_TO_START).map_err(|end| why(&end).to_owned())? {
        Reply::Claims { name, .. } if name.lines().next().is_none_or(str::is_empty) => {
            Err("it gives no name".into())
        }
        Reply::Claims {
            name,
            arches,
            features: Features { every_instruction, caller_sp, inlined, tables },
        } => {
            let claims =
                Claims { arches, every_instruction, caller_sp, inlined, tables, ..Claims::default() };
            Ok((child, name, Claims { values: false, ..claims }))
        }
        _ => Err("its first reply is not its claims".into()),
    }
}

/// Tells of how `new` differs from `old`.
fn describe(old: Option<&Process>, new: &Process, out: &mut Vec<u8>) {
    let known = old.map_or(&[][..], |old| &old.modules);
    if old.is_none() {
        Request::Target(new.arch).encode(out);
        let kinds =
            new.record_kinds.iter().map(|(id, kind)| format!("llvm-record {id} {kind:?}").to_lowercase());
        let caches = new.dart_caches.iter().map(|it| {
            format!(
                "dart-cache {} {} {} {}",
                it.address, it.code_order_table, it.instructions_offset, it.header_size
            )
        });
        kinds.chain(caches).for_each(|hint| Request::Hint(&hint).encode(out));
    }
    known
        .iter()
        .filter(|it| !new.modules.iter().any(|other| other.is_same(it)))
        .for_each(|it| Request::Unload { bias: it.bias, name: &it.name }.encode(out));
    new.modules
        .iter()
        .filter(|it| !known.iter().any(|other| other.is_same(it)))
        .for_each(|it| Request::Module(it).encode(out));
}

impl Unwinder for PlugIn {
    fn name(&self) -> &str {
        &self.name
    }

    fn about(&self) -> Option<About> {
        self.about.clone()
    }

    fn claims(&self) -> Claims {
        self.claims.clone()
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        if !self.traces && stop.process.regions.is_none() {
            return Err(Error::Input(format!(
                "{} can be graded on cases, but not on a real program",
                self.name
            )));
        }
        let old = self.process.replace(stop.process.clone());
        self.child.iter_mut().for_each(|child| describe(old.as_deref(), stop.process, &mut child.outbox));
        Ok(())
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let answer = self.submit(stop).and_then(|answer| answer.map_or_else(|| self.collect(), Ok));
        answer.unwrap_or_else(|error| Answer { end: End::Crashed(error.to_string()), ..Answer::default() })
    }

    fn submit(&mut self, stop: &Stop<'_>) -> Result<Option<Answer>, Error> {
        self.stops += 1;
        let Some(regions) = &stop.process.regions else { return self.submit_real(stop).map(Some) };
        let (sp, stack, mut changes) = (stop.frame().sp, &regions.stack, Vec::new());
        // At the first stop, the earlier stack pointer is 0.
        let lowest = sp.min(std::mem::replace(&mut self.sp, sp)).saturating_sub(BELOW_SP).max(stack.start);
        let constant = (self.stops == 1).then(|| regions.constant.clone());
        for range in
            constant.into_iter().chain(regions.variable.clone()).chain(std::iter::once(lowest..stack.end))
        {
            self.sent.update(stop.memory, range, &mut changes);
        }
        let (number, child) = (self.stops, self.child()?);
        encode_changes(&changes, &mut child.outbox);
        Request::Stop { number, may_read: false, registers: stop.registers }.encode(&mut child.outbox);
        child.send_batch();
        self.pending.push_back(Pending {
            number,
            process: stop.process.clone(),
            changes,
            registers: *stop.registers,
        });
        Ok(None)
    }

    fn collect(&mut self) -> Result<Answer, Error> {
        let number = self.pending.front().ok_or_else(|| Error::Harness("no stop is pending".into()))?.number;
        let answer = self.await_answer(number, None)?;
        self.pending
            .pop_front()
            .iter()
            .flat_map(|it| &it.changes)
            .for_each(|(address, bytes)| self.answered.write(*address, bytes));
        Ok(answer)
    }
}
