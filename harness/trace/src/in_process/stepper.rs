//! Steps an image in a forked child, with a real signal at each instruction.
//!
//! Every instruction starts with a trap, except the one that is about to run.
//! Wherever that goes, it meets the next trap, so no decoder is needed and each
//! instruction runs at its true address.
//!
//! The child only reports: registers, and the memory that changed. The parent
//! keeps a copy of the memory, so an unwinder cannot harm the run and never sees
//! the traps. Code that the image overwrites loses its traps for as long as that takes.

use std::io::{self, Write};
use std::ops::Range;

use framecheck_recording::{Arch, Image, Instruction, Rewrite, Segment};
use libc::ucontext_t;
use nix::errno::Errno;

use super::child::Child;
use super::wire::{self, Message};
use super::{Mirror, Worker, context};
use crate::Error;
use crate::image::Sink;
use crate::kernel::Kernel;
use crate::poison::{self, Reaper};

/// Writes this far below the stack pointer are reported at once. HotSpot's stack bang goes furthest.
const LOWEST_WRITE: u64 = 128 << 10;

pub(crate) fn run(image: &Image, sink: &mut Sink<'_>) -> Result<(), Error> {
    let mut stepping = Stepping {
        image,
        mirror: Mirror::new(image),
        reaper: Reaper::new(image),
        kernel: Kernel::new(image),
        started: false,
        open: None,
        rewrite: None,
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
    kernel: Kernel<'a>,
    started: bool,
    /// The instruction that has no trap.
    open: Option<Instruction>,
    /// The one that is under way.
    rewrite: Option<&'a Rewrite>,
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
            image.instructions.iter().try_for_each(|instruction| child.trap(instruction))?;
            let start = self.kernel.start(context::read(context).status);
            context::write(context, &start);
            return Ok(None);
        }
        let mut registers = context::read(context);
        let fault = Message::Fault { signal, pc: registers.pc };
        registers.pc = registers.pc.wrapping_sub(Arch::HOST.pc_after_trap());
        let (libc::SIGTRAP, Some(next)) = (signal, instruction_at(image, registers.pc)) else {
            return Ok(Some(fault));
        };
        context::write(context, &registers);
        if let Some(previous) = self.open.replace(next) {
            child.trap(&previous)?;
        }
        self.follow_rewrite(child, registers.pc)?;
        self.restore(child, next.address..next.address + Arch::HOST.trap(next.thumb).len() as u64)?;

        let dead = self.reaper.dead(&registers, child);
        poison::fill(image, dead.start, child.memory(dead.start, (dead.end - dead.start) as usize)?.0);
        let [stack, data, heap, _] = &mut self.mirror.writable;
        report_changes(child, stack, (dead.start - LOWEST_WRITE).max(stack.address)..image.stack.end)?;
        report_changes(child, data, image.data.range())?;
        report_changes(child, heap, image.heap.range())?;
        if registers.pc == image.last {
            return Ok(Some(Message::Stop(registers)));
        }
        if !self.kernel.has_resumed() {
            wire::send(&mut child.out, &Message::Stop(registers))?;
        }
        let store =
            &mut |address, value: u64| child.write(address, &value.to_le_bytes()[..Arch::HOST.word()]);
        self.kernel.divert(&registers, store)?.iter().for_each(|next| context::write(context, next));
        Ok(None)
    }

    /// Takes away the traps in `range`.
    fn restore(&self, child: &mut Child<'_>, range: Range<u64>) -> io::Result<()> {
        let ([.., code], length) = (&self.mirror.writable, (range.end - range.start) as usize);
        let original = [self.mirror.text, code].into_iter().find_map(|it| it.slice(range.start, length));
        child.write(range.start, original.ok_or(Errno::EFAULT)?)
    }

    fn follow_rewrite(&mut self, child: &mut Child<'_>, pc: u64) -> io::Result<()> {
        if let Some(rewrite) = self.rewrite {
            let [.., code] = &mut self.mirror.writable;
            report_changes(child, code, rewrite.range.clone())?;
            if pc != rewrite.ends {
                return Ok(());
            }
            rewrite.instructions.iter().try_for_each(|instruction| child.trap(instruction))?;
        }
        self.rewrite = self.image.rewrites.iter().find(|rewrite| rewrite.starts == pc);
        self.rewrite.map_or(Ok(()), |rewrite| self.restore(child, rewrite.range.clone()))
    }
}

/// An instruction that starts at `address` at some time.
fn instruction_at(image: &Image, address: u64) -> Option<Instruction> {
    let later = image.rewrites.iter().map(|rewrite| &rewrite.instructions);
    (std::iter::once(&image.instructions).chain(later))
        .find_map(|all| Some(all[all.binary_search_by_key(&address, |it| it.address).ok()?]))
}

/// Brings `range` of `known` up to date, and reports what differed.
fn report_changes(child: &mut Child<'_>, known: &mut Segment, range: Range<u64>) -> io::Result<()> {
    let known = known.slice_mut(range.start, (range.end - range.start) as usize).ok_or(Errno::EFAULT)?;
    let (actual, out) = child.memory(range.start, known.len())?;
    report_differences(out, known, actual, range.start)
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
