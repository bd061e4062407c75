//! Runs an image at full speed under a profiling timer, and lets a walker work
//! inside the signal handler.

use std::time::Duration;

use framecheck_recording::{Frame, Image, Memory, Registers};
use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

use super::child::{Child, bytes_of};
use super::wire::{self, Message};
use super::{Mirror, Worker, context};
use crate::Error;

/// The most frames that a sample can hold.
const DEEPEST: usize = 512;

/// Runs in a `SIGPROF` handler, on a small guarded stack, in a forked child. So
/// it must not allocate or lock.
///
/// It gets the bytes of the `ucontext_t`, which it may change, and the image's
/// memory. It fills in frames and returns how many.
pub type Walker<'a> = dyn FnMut(&mut [u8], &dyn Memory, &mut [Frame]) -> usize + 'a;

/// What one signal found.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The registers that it interrupted.
    pub registers: Registers,
    /// What the walker made of them.
    pub frames: Vec<Frame>,
}

/// Runs `image` over and over until `count` samples are taken. Each signal comes
/// `interval` after the last handler.
///
/// # Errors
/// Fails if the image is not for this host, or if it or the walker crashes.
pub fn sample_image(
    image: &Image,
    interval: Duration,
    count: usize,
    walker: &mut Walker<'_>,
) -> Result<Vec<Sample>, Error> {
    let mut mirror = Mirror::new(image);
    let (mut timer, mut frames) = (None, vec![Frame { pc: 0, sp: 0 }; DEEPEST]);
    let mut handler = |child: &mut Child<'_>, signal, context: &mut libc::ucontext_t| {
        let registers = context::read(context);
        if timer.is_none() {
            child.load(&image.text)?;
            image
                .instructions
                .iter()
                .filter(|it| it.address == image.last)
                .try_for_each(|last| child.trap(last))?;
        }
        match signal {
            libc::SIGTRAP => {
                mirror.writable.iter().try_for_each(|segment| child.load(segment))?;
                context::write(context, &image.start);
            }
            libc::SIGPROF => {
                let depth = walker(bytes_of(context), child, &mut frames);
                wire::send(&mut child.out, &Message::Stop(registers))?;
                wire::send_frames(&mut child.out, &frames[..depth])?;
            }
            _ => return Ok(Some(Message::Fault { signal, pc: registers.pc })),
        }
        // The timer is armed last, so that the signal lands in the image and not
        // as this handler returns.
        if timer.is_none() || signal == libc::SIGPROF {
            let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGPROF, si_value: 0 });
            let timer: &mut Timer = match &mut timer {
                Some(timer) => timer,
                none => none.insert(Timer::new(ClockId::CLOCK_MONOTONIC, event)?),
            };
            timer.set(Expiration::OneShot(interval.into()), TimerSetTimeFlags::empty())?;
        }
        Ok(None)
    };
    let mut worker = Worker::start(image, &mut handler)?;
    (0..count)
        .map(|_| Ok(Sample { registers: worker.next_stop(&mut mirror)?, frames: worker.next_frames()? }))
        .collect()
}
