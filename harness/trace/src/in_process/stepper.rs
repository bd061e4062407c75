//! Steps an image in a forked child, with a real signal at each instruction.
//!
//! Every instruction starts with a trap, except the one that is about to run.
//! Wherever that goes, it meets the next trap, so no decoder is needed and each
//! instruction runs at its true address.
//!
//! The child only reports: registers, and the memory that changed. The parent
//! keeps a copy of the memory, so an unwinder cannot harm the run and never sees
//! the traps.

use std::io::{self, Write};

use framecheck_recording::{Arch, Image, Instruction, Segment};
use libc::ucontext_t;

use super::child::Child;
use super::wire::{self, Message};
use super::{Mirror, Worker, context};
use crate::Error;
use crate::image::Sink;
use crate::poison::{self, Reaper};

pub(crate) fn run(image: &Image, sink: &mut Sink<'_>) -> Result<(), Error> {
    let mut stepping = Stepping {
        image,
        mirror: Mirror::new(image),
        reaper: Reaper::new(image),
        started: false,
        open: None,
    };
    let mut worker =
        Worker::start(image, &mut |child, signal, context| stepping.stop(child, signal, context))?;
    let mut mirror = stepping.mirror;
    while sink(&worker.next_stop(&mut mirror)?, &mirror)? {}
    Ok(())
}

/// The child's state.
struct Stepping<'a> {
    image: &'a Image,
    /// What the parent believes.
    mirror: Mirror<'a>,
    reaper: Reaper<'a>,
    started: bool,
    /// The instruction that has no trap.
    open: Option<Instruction>,
}

impl Stepping<'_> {
    fn stop(
        &mut self,
        child: &mut Child<'_>,
        signal: i32,
        context: &mut ucontext_t,
    ) -> io::Result<Option<Message>> {
        let image = self.image;
        if !std::mem::replace(&mut self.started, true) {
            self.mirror.writable.iter().chain([&image.text]).try_for_each(|segment| child.load(segment))?;
            image.instructions.iter().try_for_each(|instruction| child.patch(*instruction, true))?;
            context::write(context, &image.start);
            return Ok(None);
        }
        let mut registers = context::read(context);
        let fault = Message::Fault { signal, pc: registers.pc };
        registers.pc = registers.pc.wrapping_sub(Arch::HOST.pc_after_trap());
        let found = image.instructions.binary_search_by_key(&registers.pc, |instruction| instruction.address);
        let (libc::SIGTRAP, Ok(index)) = (signal, found) else { return Ok(Some(fault)) };
        context::write(context, &registers);
        if let Some(previous) = self.open.replace(image.instructions[index]) {
            child.patch(previous, true)?;
        }
        child.patch(image.instructions[index], false)?;

        let dead = self.reaper.dead(&registers, child);
        poison::fill(image, dead.start, child.memory(dead.start, (dead.end - dead.start) as usize)?.0);
        let [stack, data] = &mut self.mirror.writable;
        report_changes(child, stack, dead.start)?;
        report_changes(child, data, data.address)?;
        if registers.pc == image.last {
            return Ok(Some(Message::Stop(registers)));
        }
        wire::send(&mut child.out, &Message::Stop(registers)).map(|()| None)
    }
}

/// Brings `known` up to date from `from` on, and reports what differed.
fn report_changes(child: &mut Child<'_>, known: &mut Segment, from: u64) -> io::Result<()> {
    let known = &mut known.bytes[(from - known.address) as usize..];
    let (actual, out) = child.memory(from, known.len())?;
    report_differences(out, known, actual, from)
}

/// Halves the range, since an instruction changes little of it.
fn report_differences(out: &mut impl Write, known: &mut [u8], actual: &[u8], address: u64) -> io::Result<()> {
    if known == actual {
        return Ok(());
    }
    if known.len() <= 128 {
        known.copy_from_slice(actual);
        return wire::send_change(out, address, actual);
    }
    let half = known.len() / 2;
    report_differences(out, &mut known[..half], &actual[..half], address)?;
    report_differences(out, &mut known[half..], &actual[half..], address + half as u64)
}
