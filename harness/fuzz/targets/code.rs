//! The lifters and the analysis: a walk through arbitrary code, under each convention.
//!
//! An input has eight bytes of choices, and then the code. Every word of the stack is a return
//! address in that code.

#![no_main]

use std::cell::RefCell;
use std::hint::black_box;

use framecheck_core::{
    Abi, Address, Arch, Arrivals, Base, Bounded, Cache, Code, Context, Convention, Error, Layout, Memory,
    Mode, Pc, PcKind, Reg, Region, Rule, Runtime, Source, Stated, Walk, Workspace, discover_entries,
    frame_pointer_delta, stack_switch, straight_line,
};
use framecheck_fuzz::{Input, built_in, sow};
use framecheck_synth::DIALECTS;

const ARCHES: [Arch; 3] = [Arch::X86_64, Arch::Aarch64, Arch::Arm];
const STACK: u64 = 0x7000_0000;
const LONGEST_SEED: usize = 160;

/// One piece of code, with a second after it for jumps and calls to land in.
struct Piece {
    abi: &'static Abi,
    bounds: [Address; 3],
    mode: Mode,
    /// Chooses the convention by its low bits, and each option by a higher one.
    traits: u64,
}

impl Piece {
    fn has(&self, bit: u32) -> bool {
        self.traits >> (2 + bit) & 1 == 1
    }

    fn pc(&self, address: Address) -> Pc {
        Pc { mode: self.mode, ..Pc::interrupted(address) }
    }

    fn frame(&self) -> Layout {
        let word = i32::from(self.abi.word);
        let saved = |words: i32| Source::Memory(Base::CallerSp, -words * word);
        let mut layout =
            Layout::new(self.abi, Source::Value(Base::Register(self.abi.fp), 2 * word), saved(1));
        layout.set(self.abi.fp, saved(2));
        layout
    }

    fn stated(&self) -> Stated {
        let (entry, unknown) = (self.abi.entry_layout(), Source::Unknown);
        let frames = [entry.clone(), self.frame(), Layout::new(self.abi, unknown, unknown)];
        Stated {
            arrivals: frames.get((self.traits >> 14) as usize).map(|frame| Arrivals {
                start: self.pc(self.bounds[0]),
                repeated: self.has(4),
                frame: frame.clone(),
                otherwise: self.has(5).then(|| self.frame()),
            }),
            exit: self.has(6).then_some(entry),
            throw: self.has(7).then(|| (Reg(1), self.frame())),
            jumps_show_nothing: self.has(8),
            usual: self.has(9).then(|| Rule::Layout(self.frame())),
        }
    }
}

impl Runtime for Piece {
    fn code_at(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        let extent = self.bounds.windows(2).map(|it| it[0]..it[1]).find(|it| it.contains(&pc.inside()));
        Ok(extent.map(|extent| Code {
            entries: [self.has(0).then(|| self.pc(extent.start)), None, None],
            likely_entry: self.has(1).then(|| self.pc(extent.start)),
            extent,
            abi: self.abi,
            cookie: 0,
            patchable: true,
        }))
    }

    fn landmark(&self, _memory: &dyn Memory, pc: Pc) -> Result<Option<Rule>, Error> {
        Ok(self.has(if pc.kind == PcKind::Returned { 2 } else { 3 }).then(|| Rule::Layout(self.frame())))
    }

    fn convention(&self, _memory: &dyn Memory, _pc: Pc) -> Result<Option<Convention>, Error> {
        Ok(match self.traits % 4 {
            0 => None,
            1 => Some(Convention::Stated(self.stated())),
            2 => Some(Convention::Bounded(Bounded {
                called_until: self.bounds[0],
                frame: self.frame(),
                body: self.has(4).then(|| Pc { kind: PcKind::Returned, ..self.pc(self.bounds[1]) }),
                throw: self.has(5).then_some(Reg(5)),
            })),
            _ => Some(Convention::Chained { scratch: Reg(if self.has(4) { 11 } else { 12 }) }),
        })
    }
}

thread_local! {
    static SCRATCH: RefCell<(Cache, Workspace)> = RefCell::default();
}

fn analyse(mut input: Input<'_>, (cache, workspace): &mut (Cache, Workspace)) {
    let (arch, status, traits) = (*input.pick(1, &ARCHES), input.number(1), input.number(2));
    let (abi, [top, caller, border]) = (arch.abi(), [(); 3].map(|()| input.number(1)));
    let (length, highest) = (input.0.len().saturating_sub(1) as u64, u64::MAX >> (64 - 8 * abi.word));
    let start = *input.pick(1, &[0x1000_0000, 0, highest - length]);
    // Bit 0 is Thumb's. The others are the flags and the state of an IT block.
    let mode = Mode::of_status(arch, (status & 1) << 5 | (status & 0xe) << 28 | (status & 0xf0) << 8);
    let at = |offset: u64| Address(start + offset.min(length));
    let bounds = [at(0), at(length.saturating_sub(border)), at(length)];
    let piece = Piece { abi, bounds, mode: Mode::arm(mode.is_thumb()), traits };

    let return_address = at(caller).0 | u64::from(mode.is_thumb());
    let stack = return_address.to_le_bytes()[..abi.word.into()].repeat(64);
    let code = Region { start: at(0), bytes: input.0 };
    let memory = [code, Region { start: Address(STACK), bytes: &stack }];
    let mut context =
        Context { pc: Pc { mode, ..piece.pc(at(top)) }, registers: [STACK + 64; 32].into_iter().collect() };
    abi.link.into_iter().for_each(|link| context.registers.set(link, return_address));
    context.registers.set(Reg(11), return_address);

    cache.clear();
    let runtimes = [&piece as &dyn Runtime];
    let mut walk = Walk::new(arch, &runtimes, &memory, cache, context);
    black_box((0..4).all(|_| matches!(walk.next_frame(), Ok(Some(_)))));
    if let Ok(Some(whole)) = piece.code_at(&memory, context.pc) {
        black_box(frame_pointer_delta(&memory, &whole, context.pc, workspace));
    }
    black_box(stack_switch(abi, &memory, context.pc).ok());
    black_box(straight_line(abi, &memory, context.pc, at(length)));
    black_box(discover_entries(arch, code, [piece.pc(at(0))].into_iter()));
}

/// Stretches of each dialect's code, under each convention in turn.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    let cases = ["frames/mixed", "frames/probes-loop", "exceptions/compiled", "traces/bridge", "arm/thumb"];
    for (case, dialect) in cases.map(built_in).iter().flat_map(|it| DIALECTS.iter().map(move |by| (it, by))) {
        for (number, arch) in (0..).zip(framecheck_recording::Arch::ALL) {
            let Ok(built) = dialect.build(case, arch) else { continue };
            let image = built.image;
            for it in image.instructions.iter().step_by(24) {
                let lengths = (1..=LONGEST_SEED).rev();
                let mut codes =
                    lengths.flat_map(|n| [&image.text, &image.code].map(|s| s.slice(it.address, n)));
                let [traits, more] = (seeds.len() as u16).wrapping_mul(0x9e37).to_le_bytes();
                let choices = [number, it.thumb.into(), traits, more, it.length, 16, 0, 0];
                seeds.extend(codes.find_map(|code| Some([&choices, code?].concat())));
            }
        }
    }
    seeds
}

libfuzzer_sys::fuzz_target!(init: sow("code", seeds()), |input: &[u8]| {
    SCRATCH.with_borrow_mut(|scratch| analyse(Input(input), scratch));
});
