//! Attaches the core to a damaged stop of one runtime, and walks it.
//!
//! An input is one of two things.
//! - **An ELF file**, which takes the place of an image's. Three bytes of the header's padding
//!   choose the run and some of its stops. A fourth says that the zeros between its segments have
//!   been left out, since most mutations would fall there.
//! - **Edits**: two bytes that choose a stop, one that says whether the core has walked it whole
//!   before, then overwrites of registers and of the words that the core reads there.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use framecheck::unwinder::{Answer, Core, Unwinder};
use framecheck_recording::{Arch, Memory, Process};
use framecheck_synth::DIALECTS;
use framecheck_trace::Stepper;
use object::elf::ELFMAG;

use crate::scene::{Scene, View};
use crate::{Input, built_in, sow};

/// `EI_PAD`.
const PADDING: usize = 9;
/// About this many stops of each run are kept.
const STOPS_OF_A_RUN: usize = 48;
/// Every seed is run before the first mutation, so only one stop in this many has one.
const STOPS_OF_A_SEED: usize = 5;
/// A file is walked at this many.
const STOPS_OF_A_FILE: usize = 4;
/// More edits than this only slow each read down.
const MOST_EDITS: usize = 16;
/// Most fields of metadata have this many bytes, or twice as many.
const FIELD: usize = 4;

/// Asks an adapter what the core does not, given the core's answer.
pub type Probe = fn(&View<'_>, &Answer);

/// Stops of one runtime's cases, in each of its versions and on each architecture.
pub struct Subject {
    runs: Vec<Vec<Scene>>,
    /// For each run, the longest stretch of zeros in its file.
    gaps: Vec<Range<usize>>,
    /// For each stop, in the order of `runs`: the words that a walk reads, and those that attaching does.
    words: Vec<OnceLock<[Vec<u64>; 2]>>,
}

impl Subject {
    /// Runs those of `cases` that `runtime` can express, and sows seeds for them. On ARM every
    /// second case has Thumb or signed functions.
    pub fn new(runtime: &str, cases: &[&str]) -> Self {
        let mut runs = Vec::new();
        for dialect in DIALECTS.iter().filter(|dialect| dialect.runtime == runtime) {
            for (number, name) in cases.iter().enumerate() {
                let plain = built_in(name);
                let varied = plain.clone().with_arm_variants(|function| (function & number) % 2 == 1);
                let case = [varied, plain].into_iter().find(|case| dialect.obstacle(case).is_none());
                let arches = Arch::ALL.into_iter().filter(|arch| Stepper::best_for(*arch).is_ok());
                for (case, arch) in arches.filter_map(|arch| Some((case.as_ref()?, arch))) {
                    let image = dialect.build(case, arch).unwrap().image;
                    runs.push(Scene::all_of(&image, image.instructions.len().div_ceil(STOPS_OF_A_RUN)));
                }
            }
        }
        runs.retain(|run| !run.is_empty());
        let words = Vec::from_iter(runs.iter().flatten().map(|_| OnceLock::new()));
        eprintln!("{} stops of {} runs", words.len(), runs.len());
        // An edit that adds nothing is there for the fuzzer to change.
        let edits = |stop: u16| [&stop.to_le_bytes()[..], &[0; 12]].concat();
        sow("edits", (0..words.len().try_into().unwrap()).step_by(STOPS_OF_A_SEED).map(edits));
        let mut this = Self { runs, gaps: Vec::new(), words };
        this.gaps = this.files().map(longest_gap).collect();
        let shortened = |((file, gap), run): ((&[u8], &Range<usize>), u16)| {
            let mut file = [&file[..gap.start], &file[gap.end..]].concat();
            file[PADDING..][..4].copy_from_slice(&[run.to_le_bytes(), [0, 1]].concat());
            file
        };
        sow("file", this.files().zip(&this.gaps).zip(0..).map(shortened));
        this
    }

    /// The file of each run.
    pub fn files(&self) -> impl Iterator<Item = &[u8]> {
        self.runs.iter().map(|run| &*run[0].process.modules[0].file)
    }

    /// Tries one input. If that is a file, `inspect` gets it first.
    pub fn fuzz(&self, input: &[u8], inspect: fn(&[u8]), probe: Probe) {
        if !input.starts_with(&ELFMAG) {
            return self.with_edits(input, probe);
        }
        let mut padding = Input(input.get(PADDING..).unwrap_or_default());
        let (run, first) = (padding.number(2) as usize % self.runs.len(), padding.number(1) as usize);
        let gap = if padding.number(1) == 0 { 0..0 } else { self.gaps[run].clone() };
        let (before, after) = input.split_at(gap.start.min(input.len()));
        let file = [before, &vec![0; gap.len()], after].concat();
        inspect(&file);
        Self::with_file(&self.runs[run], first, &file, probe);
    }

    fn with_file(run: &[Scene], first: usize, file: &[u8], probe: Probe) {
        let mut process = Process::clone(&run[0].process);
        process.modules[0].file = file.into();
        let (process, mut core) = (Arc::new(process), Core::default());
        for count in 0..STOPS_OF_A_FILE {
            let mut view = run[(first + count * run.len() / STOPS_OF_A_FILE) % run.len()].view();
            view.process = process.clone();
            if core.attach(&view.stop()).is_err() {
                return;
            }
            let answer = core.unwind(&view.stop());
            if count == STOPS_OF_A_FILE / 2 {
                probe(&view, &answer);
            }
        }
    }

    fn with_edits(&self, input: &[u8], probe: Probe) {
        let (mut input, mut core) = (Input(input), Core::default());
        let number = input.number(2) as usize % self.words.len();
        let scene = self.runs.iter().flatten().nth(number).unwrap();
        let (words, mut view) = (self.words[number].get_or_init(|| words_of(scene)), scene.view());
        if input.number(1) % 2 == 1 {
            core.attach(&view.stop()).unwrap();
            core.unwind(&view.stop());
        }
        for _ in 0..MOST_EDITS {
            if !input.0.is_empty() {
                edit(&mut input, scene, words, &mut view);
            }
        }
        // PyPy's adapter finds its codemap in the first walk, and uses it in the second.
        if core.attach(&view.stop()).is_ok() {
            core.unwind(&view.stop());
            probe(&view, &core.unwind(&view.stop()));
        }
    }
}

fn longest_gap(file: &[u8]) -> Range<usize> {
    let mut end = 0;
    let stretches = file.split_inclusive(|byte| *byte != 0).map(|stretch| {
        end += stretch.len();
        end - stretch.len()..end - 1
    });
    stretches.max_by_key(Range::len).unwrap()
}

fn words_of(scene: &Scene) -> [Vec<u64>; 2] {
    let (mut core, first, second) = (Core::default(), scene.view(), scene.view());
    core.attach(&first.stop()).unwrap();
    core.unwind(&first.stop());
    core.forget();
    core.unwind(&second.stop());
    // The stack pointer keeps a list from being empty.
    [second, first].map(|view| [view.words_read(FIELD), vec![scene.frames[0].sp]].concat())
}

/// Takes 11 bytes: what to do, to which word, and an operand.
fn edit(input: &mut Input<'_>, scene: &Scene, words: &[Vec<u64>; 2], view: &mut View<'_>) {
    let (arch, kind) = (scene.arch(), input.number(1));
    let words = &words[usize::from(kind >= 0xc0)];
    let (index, operand) = (input.number(2) as usize, input.number(8));
    let [address, other] = [index, operand as usize].map(|index| words[index % words.len()]);
    let [old, others] = [address, other].map(|address| scene.word(arch, address).unwrap_or(0));
    let word = |value: u64| value & u64::MAX >> (64 - 8 * arch.word());
    match kind % 12 {
        0 => view.patch(address, arch.word(), old.wrapping_add(operand)),
        1 => view.patch(address, arch.word(), old ^ operand),
        2 => view.patch(address + operand % 4, 1, operand >> 8),
        3 => view.patch(address, FIELD, operand),
        4 => view.patch(address, arch.word(), operand),
        // These two make cycles.
        5 => view.patch(address, arch.word(), other),
        6 => view.patch(address, arch.word(), others),
        7 => view.holes.push(address..address + FIELD as u64),
        8 => view.registers.general[index % arch.registers()] ^= word(operand),
        9 => view.registers.general[index % arch.registers()] = other,
        10 => view.registers.pc ^= word(operand),
        _ => view.registers.status ^= operand,
    }
}
