//! Turns the frames of a walk into an answer.

use framecheck_core::{Frame, Memory, Rule, Runtime};
use framecheck_recording as recording;

use super::{Answer, End, Logical, MOST_FRAMES, Scope};
use crate::adapters::{Adapter, Walked};

/// The frames so far, with what their metadata says.
pub(super) struct Transcript {
    pub walked: Vec<Walked>,
    /// `None` if only machine frames are wanted.
    pub logical: Option<Logical>,
}

impl Transcript {
    pub fn new(frames_only: bool) -> Self {
        Self { walked: Vec::new(), logical: (!frames_only).then(Logical::default) }
    }

    pub fn is_full(&self) -> bool {
        self.walked.len() == MOST_FRAMES
    }

    /// Adds the next older frame. `owners` has the index in `adapters` for each of the walk's `runtimes`.
    pub fn add(
        &mut self,
        memory: &dyn Memory,
        frame: &Frame,
        adapters: &[Box<dyn Adapter>],
        owners: &[usize],
        runtimes: &[&dyn Runtime],
    ) {
        let index = self.walked.len();
        self.walked.push(Walked {
            pc: frame.context.pc,
            sp: frame.sp,
            is_outermost: matches!(frame.rule(), Ok((Rule::Outermost, ..))),
            adapter: frame.runtime.map(|it| owners[it]),
        });
        let (Some(runtime), Some(logical)) = (frame.runtime, &mut self.logical) else { return };
        let adapter = &adapters[owners[runtime]];
        // After a failure the scopes are short, and are judged as such.
        let _ = runtimes[runtime].scopes(memory, frame, &mut |scope| {
            let position = adapter.line(memory, scope);
            logical.scopes.push((index, Scope { function: scope.function, position }));
        });
        logical.values.extend(adapter.values(memory, &frame.context).into_iter().map(|value| (index, value)));
    }

    pub fn finish(mut self, memory: &dyn Memory, adapters: &mut [Box<dyn Adapter>], end: End) -> Answer {
        if let Some(logical) = &mut self.logical {
            for (own, adapter) in adapters.iter_mut().enumerate() {
                adapter.finish(memory, &self.walked, own, logical);
            }
        }
        let frames = self.walked.iter().map(|it| recording::Frame { pc: it.pc.address.0, sp: it.sp.0 });
        Answer { frames: frames.collect(), end, logical: self.logical }
    }
}
