//! The truth of an image, whose signals we deliver ourselves.
//!
//! Each handler has a truth of its own, and that of the interrupted code waits. So a signal may
//! arrive in the middle of any sequence that the truth has to recognise.

use framecheck_recording::{Frame, Image, Signal, Stop};

use super::{Event, Seen, Truth};
use crate::Error;

/// A signal under way.
struct Delivered {
    sigreturn: u64,
    /// The own stack pointer of the code that it has interrupted, and that code's number of callers.
    own_sp: Option<(u64, usize)>,
}

pub(crate) struct Nested<'a> {
    image: &'a Image,
    /// The program's, and then one for each level of handlers. Those that are not in use are kept.
    truths: Vec<Truth>,
    delivered: Vec<Delivered>,
    /// The latest stop's frame, and its own stack pointer.
    latest: Option<(Frame, Option<u64>)>,
}

impl<'a> Nested<'a> {
    pub fn new(image: &'a Image) -> Result<Self, Error> {
        Ok(Self { image, truths: vec![Truth::new(image.process.arch)?], delivered: Vec::new(), latest: None })
    }

    pub fn observe<'b>(&'b mut self, stop: Stop<'b>) -> Result<Seen<'b>, Error> {
        let mut event = None;
        if let Some((frame, own_sp)) = self.latest
            && self.delivered.pop_if(|it| it.sigreturn == frame.pc).is_none()
            && let Some(signal) = self.image.signal_at(frame.pc)
        {
            self.enter(&stop, signal, frame, own_sp)?;
            event = Some(Event::Signal);
        }
        let mut seen = self.truths[self.delivered.len()].observe(stop, false)?;
        self.latest = Some((stop.frame(), seen.own_sp));
        if let Some((own_sp, older)) = self.delivered.first().and_then(|it| it.own_sp) {
            (seen.own_sp, seen.own_sp_frame) = (Some(own_sp), seen.stack.callers().count() - older);
        }
        seen.event = seen.event.or(event);
        Ok(seen)
    }

    /// `stop` is the handler's first.
    fn enter(
        &mut self,
        stop: &Stop<'_>,
        signal: &Signal,
        frame: Frame,
        own_sp: Option<u64>,
    ) -> Result<(), Error> {
        let older = self.truths[self.delivered.len()].stack.clone();
        let own_sp = own_sp.map(|sp| (sp, older.callers().count()));
        self.delivered.push(Delivered { sigreturn: signal.sigreturn, own_sp });
        if self.truths.len() == self.delivered.len() {
            self.truths.push(Truth::new(stop.process.arch)?);
        }
        let truth = &mut self.truths[self.delivered.len()];
        // A handler is C, so it need not look for runtimes.
        truth.searched = Some(stop.process.clone());
        truth.landings.clear();
        truth.change(older.with(frame, true));
        truth.enter(stop);
        Ok(())
    }
}
