//! The naive unwinder: it takes every frame to have a frame record.

use framecheck_recording::{Frame, Stop};

use super::{Answer, End, MOST_FRAMES, Unwinder};

pub(super) struct FramePointer;

impl FramePointer {
    pub const NAME: &str = "frame-pointer";
}

impl Unwinder for FramePointer {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let arch = stop.process.arch;
        let word = arch.word() as u64;
        let mut answer = Answer { frames: vec![stop.frame()], ..Answer::default() };
        let (mut fp, mut floor) = (stop.registers.general[arch.fp()], stop.frame().sp);
        // Start-up code ends the chain with a null pointer.
        while fp != 0 {
            let record = || {
                Some((
                    stop.memory.word(arch, fp)?,
                    stop.memory.word(arch, fp.checked_add(word)?)?,
                    fp.checked_add(2 * word)?,
                ))
            };
            let Some((older, return_address, sp)) =
                record().filter(|_| fp >= floor && answer.frames.len() < MOST_FRAMES)
            else {
                answer.end = End::Stopped("the frame pointer leads out of the stack".into());
                break;
            };
            answer.frames.push(Frame { pc: arch.strip(return_address), sp });
            (fp, floor) = (older, sp);
        }
        answer
    }

    fn explain(&mut self, stop: &Stop<'_>) -> String {
        let word = stop.process.arch.word();
        format!("cfa=fp+{} ra=[cfa-{word}] fp=[cfa-{}]", 2 * word, 2 * word)
    }
}
