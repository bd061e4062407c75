//! Runs the core's walk with a fault in it.

use framecheck_core::{
    Cache, Code, Context, Convention, Error, Frame, Memory, Pc, PcKind, Precision, Rule, Runtime, Scope, Walk,
};
use framecheck_hotspot::HotSpot;
use framecheck_recording::Stop;

use super::site::{Memo, Site, Step};
use super::{Fault, Mutant};
use crate::adapters::{Adapter, Files};
use crate::unwinder::core::runtimes;
use crate::unwinder::transcript::Transcript;
use crate::unwinder::{Answer, Core, End, Target, Unwinder};

/// A faulty step escapes the walk's own guard against cycles.
const MOST_FAULTY_STEPS: usize = 1 << 16;

pub(super) struct Mutated {
    mutant: &'static Mutant,
    core: Core,
    /// For a fault's own questions, since the walk holds the core's.
    spare_cache: Cache,
    files: Files,
    jvm: Option<HotSpot>,
    memo: Memo,
}

impl Mutated {
    pub fn new(mutant: &'static Mutant) -> Self {
        let mut core = Core::default();
        if let Fault::Cache(make) = mutant.fault {
            core.cache = make();
        }
        Self {
            mutant,
            core,
            spare_cache: Cache::new(),
            files: Files::default(),
            jvm: None,
            memo: Memo::default(),
        }
    }

    fn walk(&mut self, stop: &Stop<'_>, transcript: &mut Transcript) -> Result<End, Error> {
        let ((arch, top), memory, fault) = (Core::context(stop), &Target(stop.memory), self.mutant.fault);
        let (owners, sound) = runtimes(&self.core.adapters);
        let faulty = Vec::from_iter(sound.into_iter().map(|inner| Faulty { inner, fault }));
        let runtimes = Vec::from_iter(faulty.iter().map(|it| it as &dyn Runtime));
        let mut walk = Walk::new(arch, &runtimes, memory, &mut self.core.cache, top);
        let mut faulty_steps = 0;
        while let Some(frame) = walk.next_frame()? {
            if transcript.is_full() || faulty_steps == MOST_FAULTY_STEPS {
                return Ok(End::Stopped("too many frames".into()));
            }
            transcript.add(memory, frame, &self.core.adapters, &owners, &runtimes);
            if let (Fault::Location(change), Some(logical)) = (fault, &mut transcript.logical) {
                let Context { pc, registers } = &frame.context;
                let read =
                    self.files.locations(*pc).map(|it| change(arch.abi(), *it).read(memory, registers));
                let index = transcript.walked.len() - 1;
                logical.values.truncate(logical.values.partition_point(|(frame, _)| *frame < index));
                logical.values.extend(read.map(|value| (index, value.ok())));
            }
            let Fault::Step(step) = fault else { continue };
            let mut site = Site {
                arch,
                memory,
                frame,
                walked: &transcript.walked,
                runtimes: &runtimes,
                files: &self.files,
                jvm: self.jvm.as_ref(),
                cache: &mut self.spare_cache,
                memo: &mut self.memo,
            };
            match step(&mut site) {
                Some(Step::To(caller)) => {
                    faulty_steps += 1;
                    // A rule in chained code can depend on the callee, which a new walk has not seen.
                    // So this one caches the true caller's first.
                    let _ = walk.next_frame();
                    walk = Walk::new(arch, &runtimes, memory, &mut self.core.cache, caller);
                }
                Some(Step::End(end)) => return Ok(end),
                None => {}
            }
        }
        Ok(End::Outermost)
    }
}

impl Unwinder for Mutated {
    fn name(&self) -> &str {
        self.mutant.name
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), crate::Error> {
        self.core.attach(stop)?;
        if self.jvm.is_none() {
            self.jvm = Core::hotspot(stop)?;
        }
        self.files.attach(stop)
    }

    fn frames_only(&mut self) {
        self.core.frames_only();
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let mut transcript = Transcript::new(self.core.frames_only);
        let end = self.walk(stop, &mut transcript).unwrap_or_else(|error| End::Stopped(error.to_string()));
        let mut answer = transcript.finish(&Target(stop.memory), &mut self.core.adapters, end);
        if let Fault::Answer(store) = self.mutant.fault {
            store(&mut answer);
        }
        answer
    }
}

/// A runtime's adapter, as a fault lets the walk see it.
struct Faulty<'a> {
    inner: &'a dyn Runtime,
    fault: Fault,
}

impl Runtime for Faulty<'_> {
    fn code_at(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        let code = self.inner.code_at(memory, pc)?;
        Ok(if let Fault::Code(change) = self.fault { code.map(change) } else { code })
    }

    fn landmark(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error> {
        let rule = self.inner.landmark(memory, pc)?;
        Ok(if let Fault::Landmark(change) = self.fault { rule.and_then(change) } else { rule })
    }

    fn convention(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Convention>, Error> {
        self.inner.convention(memory, pc)
    }

    fn resume(&self, memory: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        match (self.fault, self.inner.resume(memory, frame)?) {
            (Fault::Signal(change), Some(caller)) if caller.pc.kind == PcKind::Interrupted => {
                Ok(self.inner.code_at(memory, frame.pc)?.map(|code| change(code.abi, caller)))
            }
            (_, caller) => Ok(caller),
        }
    }

    fn scopes(
        &self,
        memory: &dyn Memory,
        frame: &Frame,
        visit: &mut dyn FnMut(Scope),
    ) -> Result<Precision, Error> {
        match self.fault {
            Fault::Scopes(scopes) => scopes(self.inner, memory, frame, visit),
            _ => self.inner.scopes(memory, frame, visit),
        }
    }
}
