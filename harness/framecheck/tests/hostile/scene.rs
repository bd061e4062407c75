//! Stops that outlive their run, and damage to their memory. The fuzz targets use this file too.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use framecheck_recording::{Arch, Frame, Image, Memory, Process, Registers, Segment, Stop};
use framecheck_trace::{Seen, Stepper, step_image};

/// A copy of one stop of an image.
pub struct Scene {
    /// What unwinders attach to.
    pub process: Arc<Process>,
    /// The thread's registers.
    pub registers: Registers,
    /// The true stack.
    pub frames: Vec<Frame>,
    /// A frame whose code keeps a stack pointer of its own, and that pointer.
    pub own_sp: Option<(usize, u64)>,
    /// The part of the stack that the program may no longer use.
    pub dead: Range<u64>,
    /// The image's text, data, heap, code and stack. Neighbouring scenes share what is the same.
    segments: Vec<Arc<Segment>>,
}

impl Scene {
    /// The first stop at every `stride`th instruction that `image` reaches. Stops within a
    /// handover are left out, since they have two true stacks or none.
    pub fn all_of(image: &Image, stride: usize) -> Vec<Self> {
        let (mut scenes, mut reached, mut number) = (Vec::<(usize, Self)>::new(), HashSet::new(), 0);
        step_image(image, Stepper::best_for(image.process.arch).unwrap(), &mut |seen| {
            let doubtful = seen.handover.as_ref().map_or(0, |it| it.stops.max(it.damaged));
            while scenes.pop_if(|(at, _)| *at + doubtful >= number).is_some() {}
            if reached.insert(seen.stop.registers.pc) && reached.len().is_multiple_of(stride) {
                scenes.push((number, Self::copy(image, &seen, scenes.last().map(|(_, scene)| scene))));
            }
            number += 1;
            ControlFlow::Continue(())
        })
        .unwrap();
        scenes.into_iter().map(|(_, scene)| scene).collect()
    }

    fn copy(image: &Image, seen: &Seen<'_>, previous: Option<&Self>) -> Self {
        let ranges = [&image.text, &image.data, &image.heap, &image.code].map(Segment::range);
        let segment = |(index, range): (usize, Range<u64>)| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            seen.stop.memory.read(range.start, &mut bytes).unwrap();
            let same = previous.map(|it| &it.segments[index]).filter(|it| it.bytes == bytes);
            same.cloned().unwrap_or_else(|| Arc::new(Segment { address: range.start, bytes }))
        };
        let ranges = ranges.into_iter().chain([image.stack.clone()]).filter(|range| !range.is_empty());
        let sp = image.stack_pointer(seen.stop.registers);
        let floor = image.stack_borders.iter().copied().rfind(|border| *border < sp);
        Self {
            process: seen.stop.process.clone(),
            registers: *seen.stop.registers,
            frames: std::iter::once(seen.stop.frame()).chain(seen.stack.callers()).collect(),
            own_sp: seen.own_sp.map(|sp| (seen.own_sp_frame, sp)),
            dead: floor.unwrap_or(image.stack.start)..sp - image.process.arch.red_zone(),
            segments: ranges.enumerate().map(segment).collect(),
        }
    }

    /// Its instruction set.
    pub fn arch(&self) -> Arch {
        self.process.arch
    }

    /// A view of it that has no damage yet.
    pub fn view(&self) -> View<'_> {
        let (patches, holes, failing, reads, hits) = Default::default();
        let (process, registers) = (self.process.clone(), self.registers);
        View { scene: self, process, registers, patches, holes, failing, reads, hits }
    }
}

impl Memory for Scene {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.segments.iter().find_map(|segment| segment.read(address, buffer))
    }
}

/// A scene as an unwinder is shown it.
pub struct View<'a> {
    scene: &'a Scene,
    /// In the place of the scene's.
    pub process: Arc<Process>,
    /// Likewise.
    pub registers: Registers,
    /// Bytes that differ.
    pub patches: Vec<Segment>,
    /// Addresses that cannot be read.
    pub holes: Vec<Range<u64>>,
    /// The number of a read that fails, from 0.
    pub failing: Option<usize>,
    /// Every read so far.
    pub reads: RefCell<Vec<Range<u64>>>,
    /// How many of them have met damage.
    pub hits: Cell<usize>,
}

impl View<'_> {
    /// An unwinder that reads more often than this is taken to hang.
    const MOST_READS: usize = 1 << 22;

    /// As a stop.
    pub fn stop(&self) -> Stop<'_> {
        Stop { process: &self.process, registers: &self.registers, memory: self }
    }

    /// Overwrites `size` bytes with the start of `value`.
    pub fn patch(&mut self, address: u64, size: usize, value: u64) {
        self.patches.push(Segment { address, bytes: value.to_le_bytes()[..size].into() });
    }

    /// The aligned pieces of `size` bytes of which something has been read.
    pub fn words_read(&self, size: usize) -> Vec<u64> {
        let reads = self.reads.borrow();
        let starts = reads.iter().flat_map(|it| (it.start - it.start % size as u64..it.end).step_by(size));
        let words = BTreeSet::from_iter(starts).into_iter();
        words.filter(|address| self.scene.read(*address, &mut [0; 8][..size]).is_some()).collect()
    }
}

impl Memory for View<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let (range, mut reads) =
            (address..address.checked_add(buffer.len() as u64)?, self.reads.borrow_mut());
        let number = reads.len();
        assert!(number < Self::MOST_READS, "the unwinder is going round in circles");
        reads.push(range.clone());
        self.scene.read(address, buffer)?;
        let shared = |other: &Range<u64>| range.start.max(other.start)..range.end.min(other.end);
        if self.failing == Some(number) || self.holes.iter().any(|hole| !shared(hole).is_empty()) {
            self.hits.update(|hits| hits + 1);
            return None;
        }
        for patch in &self.patches {
            for at in shared(&patch.range()) {
                buffer[(at - address) as usize] = patch.bytes[(at - patch.address) as usize];
            }
            self.hits.update(|hits| hits + usize::from(!shared(&patch.range()).is_empty()));
        }
        Some(())
    }
}
