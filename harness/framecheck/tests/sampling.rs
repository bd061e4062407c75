//! The core as a profiler uses it: inside the handler of a real timer signal, on
//! a small guarded stack, where any allocation aborts.

// An allocator cannot be written without it.
#![allow(unsafe_code)]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, process};

use framecheck::unwinder::{Core, Target, Unwinder};
use framecheck::{Job, run_case};
use framecheck_core::{Cache, Runtime, Walk};
use framecheck_hotspot::HotSpot;
use framecheck_llvm::{Kinds, Llvm};
use framecheck_native::{Module, Native, SignalContext};
use framecheck_recording::{Arch, Frame, Image, Memory, Registers};
use framecheck_synth::{Built, Case, DIALECTS, Role};
use framecheck_trace::{Error, Seen, Stepper, sample_image, step_image};
use support::{Ran, Trials, built_program, runner};

/// Only ever set in a forked child.
static FORBIDDEN: AtomicBool = AtomicBool::new(false);

struct Strict;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Strict {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if FORBIDDEN.load(Ordering::Relaxed) {
            process::abort();
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Strict = Strict;

/// All that is set up before the first signal.
struct Profiler {
    arch: framecheck_core::Arch,
    /// The adapter for the generated code.
    jit: Box<dyn Runtime>,
    native: Native,
    cache: Cache,
}

impl Profiler {
    fn attach(image: &Image) -> Self {
        let file = &image.process.modules[0].file;
        let (module, mut llvm) = (Arc::new(Module::parse(file, 0).unwrap()), Llvm::default());
        llvm.attach(&module, file, 0, &Kinds::default()).unwrap();
        let jit: Box<dyn Runtime> = match HotSpot::attach(file, 0, &Target(&image.data)).unwrap() {
            Some(jvm) => Box::new(jvm),
            None => Box::new(llvm),
        };
        Self { arch: module.arch(), jit, native: [module].into_iter().collect(), cache: Cache::new() }
    }

    fn walk(&mut self, context: &[u8], memory: &dyn Memory, frames: &mut [Frame]) -> usize {
        FORBIDDEN.store(true, Ordering::Relaxed);
        let (memory, runtimes): (_, [&dyn Runtime; 2]) = (Target(memory), [&*self.jit, &self.native]);
        let top = SignalContext::new(self.arch, context).unwrap().context();
        let mut walk = Walk::new(self.arch, &runtimes, &memory, &mut self.cache, top);
        let mut depth = 0;
        while let Ok(Some(frame)) = walk.next_frame() {
            frames[depth] = Frame { pc: frame.context.pc.address.0, sp: frame.sp.0 };
            let _ = self.jit.scopes(&memory, frame, &mut |_| {});
            depth += 1;
        }
        depth
    }
}

fn build(text: &str) -> Built {
    DIALECTS[0].build(&Case::parse("test", text).unwrap(), Arch::HOST).unwrap()
}

/// The true stack of every stop, by a key that tells the stops' stacks apart.
fn truth<K: std::hash::Hash + Eq>(image: &Image, key: impl Fn(&Registers) -> K) -> HashMap<K, Vec<Frame>> {
    let mut stacks = HashMap::new();
    let mut visit = |Seen { stop, stack, .. }: Seen<'_>| {
        let frames: Vec<_> = [stop.frame()].into_iter().chain(stack.callers()).collect();
        assert_eq!(
            stacks.entry(key(stop.registers)).or_insert(frames.clone()),
            &frames,
            "the key is ambiguous"
        );
        ControlFlow::Continue(())
    };
    step_image(image, Stepper::InProcess, &mut visit).unwrap();
    stacks
}

/// In these cases each function has one call site, or one for each depth.
fn place(registers: &Registers) -> (u64, u64) {
    (registers.pc, registers.general[Arch::HOST.sp()])
}

const BUSY: &str = "
    fn main frame=16 { loop ROUNDS { inline helper { call framed }; call bare } }
    fn framed frame=40 frame-pointer=#true saves=3 sign-return=#true { work 1; call dynamic }
    fn dynamic thumb=#true saves=2 { alloca 24; if every=2 { return }; call leaf }
    fn bare frame=300 saves=4 unwind-table=#false { work 1; tail-call last }
    fn leaf frame=200 saves=2 { work 2 }
    fn last thumb=#true saves=1 { work 1 }";

fn every_sample_equals_the_truth() {
    // A count that takes as many bytes keeps the code where it is.
    let (short, long) = (build(&BUSY.replace("ROUNDS", "4")), build(&BUSY.replace("ROUNDS", "60000")));
    assert_eq!(short.image.instructions, long.image.instructions);
    let (truth, mut profiler) = (truth(&short.image, place), Profiler::attach(&long.image));
    let mut walker = |context: &mut [u8], memory: &dyn Memory, frames: &mut [Frame]| {
        profiler.walk(context, memory, frames)
    };
    let samples = sample_image(&long.image, Duration::from_micros(300), 3000, &mut walker).unwrap();
    let mut hit = HashSet::new();
    for sample in &samples {
        assert_eq!(sample.frames, truth[&place(&sample.registers)], "at {:#x}", sample.registers.pc);
        hit.insert(long.witness.index_of(sample.registers.pc).unwrap());
    }
    // A function's first instruction starts a translation block anyway.
    let inside = |role| {
        hit.iter()
            .filter(|index| {
                [index.saturating_sub(1), **index].iter().all(|index| long.witness.notes[*index].role == role)
            })
            .count()
    };
    println!(
        "{} instructions hit, {} inside prologues, {} inside epilogues",
        hit.len(),
        inside(Role::Prologue),
        inside(Role::Epilogue)
    );
    assert!(inside(Role::Prologue) > 0 && inside(Role::Epilogue) > 0);
}

const JAVA: &str = "
    fn main { loop ROUNDS { try { call slow via=itable }; call fast } }
    fn slow tier=interpreted { loop 2 osr=1 { call bridge }; throw }
    fn bridge tier=native saves=2 { call fast }
    fn fast { inline helper { call culprit; work 1 } }
    fn culprit tier=baseline { invalidate }";

/// In a handover either of two stacks is right, so samples are compared with the
/// answers at stops, which are judged first.
fn a_jvm_is_sampled_as_it_is_stepped() {
    let dialect = DIALECTS.iter().rfind(|dialect| dialect.runtime == "hotspot").unwrap();
    let [short, long] =
        ["7", "60000"].map(|rounds| Case::parse("test", &JAVA.replace("ROUNDS", rounds)).unwrap());
    let job = Job { name: "test", case: &short, arch: Arch::HOST, dialect, detailed: false };
    assert!(run_case(job, &mut [Box::new(Core::default())], &|| {}).unwrap().outcomes[0].passed());
    let [short, long] = [short, long].map(|case| dialect.build(&case, Arch::HOST).unwrap().image);
    assert_eq!(short.instructions, long.instructions);

    let (mut core, mut stacks) = (Core::default(), HashSet::new());
    let mut visit = |seen: Seen<'_>| {
        core.attach(&seen.stop).unwrap();
        stacks.insert(core.unwind(&seen.stop).frames);
        ControlFlow::Continue(())
    };
    step_image(&short, Stepper::InProcess, &mut visit).unwrap();
    let mut profiler = Profiler::attach(&long);
    let mut walker = |context: &mut [u8], memory: &dyn Memory, frames: &mut [Frame]| {
        profiler.walk(context, memory, frames)
    };
    let samples = sample_image(&long, Duration::from_micros(300), 2000, &mut walker).unwrap();
    assert!(samples.iter().all(|sample| stacks.contains(&sample.frames)));
    assert!(samples.iter().map(|sample| sample.registers.pc).collect::<HashSet<_>>().len() > 20);
}

fn an_allocation_in_the_handler_is_fatal() {
    let mut walker = |_: &mut [u8], _: &dyn Memory, _: &mut [Frame]| {
        FORBIDDEN.store(true, Ordering::Relaxed);
        std::hint::black_box(vec![0_u8; 1]).len()
    };
    let outcome =
        sample_image(&build("fn main { sleep 60000 }").image, Duration::from_millis(1), 1, &mut walker);
    assert!(matches!(outcome, Err(Error::System(..))), "{outcome:?}");
}

const BLOCKED: &str = "
    fn main frame=16 { call middle; sleep TIME }
    fn middle frame=32 frame-pointer=#true { call nap }
    fn nap THUMB { sleep TIME; sleep TIME }";

/// The handler makes `nap` return from its first sleep, so the second signal must
/// find `main` asleep.
fn a_thread_in_a_system_call_is_walked_and_sent_back(thumb: &str) {
    let [quick, blocked] =
        ["0", "60000"].map(|time| build(&BLOCKED.replace("TIME", time).replace("THUMB", thumb)));
    let (truth, mut profiler) = (truth(&quick.image, place), Profiler::attach(&blocked.image));
    let mut walker = |bytes: &mut [u8], memory: &dyn Memory, frames: &mut [Frame]| {
        let depth = profiler.walk(bytes, memory, frames);
        let (mut context, memory) = (SignalContext::new(profiler.arch, bytes).unwrap(), Target(memory));
        // The first argument of `nanosleep` is gone by now, and the second is null.
        if !context.has_interrupted_system_call(&memory)
            || context.is_at_system_call(&memory)
            || context.argument(1) != Some(0)
        {
            return 0;
        }
        if depth == 4 {
            context.return_from_leaf(&memory).unwrap();
            context.set_return_value(42);
            context.set_register(context.argument_register(3).unwrap(), 77);
        }
        depth
    };
    let samples = sample_image(&blocked.image, Duration::from_millis(100), 6, &mut walker).unwrap();
    let asleep: Vec<_> = samples.iter().filter(|sample| !sample.frames.is_empty()).collect();
    assert!(asleep.iter().all(|sample| sample.frames == truth[&place(&sample.registers)]));
    assert_eq!([asleep[0].frames.len(), asleep[1].frames.len()], [4, 2]);
    // x86_64's `syscall` overwrites the fourth argument's register.
    assert!(Arch::HOST == Arch::X86_64 || asleep[1].registers.general[3] == 77);
}

/// The adapter reads a context by offsets, and the harness through libc's types.
fn a_context_reads_as_the_kernel_wrote_it() {
    let built = build(&BUSY.replace("ROUNDS", "60000"));
    let arch = Profiler::attach(&built.image).arch;
    let mut walker = |bytes: &mut [u8], _: &dyn Memory, out: &mut [Frame]| {
        let context = SignalContext::new(arch, bytes).unwrap();
        let read = [
            context.pc().address.0,
            context.sp(),
            context.fp(),
            context.link().unwrap_or(0),
            context.return_value(),
        ];
        let arguments = (0..).map_while(|index| context.argument(index));
        read.into_iter().chain(arguments).zip(out).map(|(value, frame)| frame.pc = value).count()
    };
    for sample in sample_image(&built.image, Duration::from_micros(300), 50, &mut walker).unwrap() {
        let (host, general) = (Arch::HOST, sample.registers.general);
        let arguments: &[usize] = match host {
            Arch::X86_64 => &[5, 4, 1, 2, 8, 9],
            Arch::Aarch64 => &[0, 1, 2, 3, 4, 5, 6, 7],
            Arch::Arm => &[0, 1, 2, 3],
        };
        let expected = [
            sample.registers.pc,
            general[host.sp()],
            general[host.fp()],
            host.link().map_or(0, |link| general[link]),
            general[0],
        ];
        assert!(
            sample
                .frames
                .iter()
                .map(|frame| frame.pc)
                .eq(expected.into_iter().chain(arguments.iter().map(|number| general[*number])))
        );
    }
}

/// QEMU takes a signal only between translation blocks, so under it the test runs
/// again with one instruction in each.
fn with_one_instruction_per_block(name: &str, test: fn()) {
    if runner().is_none() || env::var_os("QEMU_SINGLESTEP").is_some() {
        return test();
    }
    let mut again = built_program(env::current_exe().unwrap().to_str().unwrap());
    // QEMU 8.1 renamed the first variable to the second.
    let ran =
        Ran::of(again.env("QEMU_SINGLESTEP", "1").env("QEMU_ONE_INSN_PER_TB", "1").args(["--exact", name]))
            .exits(0);
    assert!(ran.stdout.contains("1 passed"));
    print!("{}", ran.stdout.lines().find(|line| line.contains("instructions hit")).unwrap());
}

fn main() {
    let mut trials = Trials::default();
    let name = |test| format!("{}::sampling::{test}", Arch::HOST);
    trials.add(name("every-sample-equals-the-truth"), &[], move || {
        with_one_instruction_per_block(&name("every-sample-equals-the-truth"), every_sample_equals_the_truth)
    });
    trials.add(name("a-jvm-is-sampled-as-it-is-stepped"), &[], a_jvm_is_sampled_as_it_is_stepped);
    trials.add(name("an-allocation-in-the-handler-is-fatal"), &[], an_allocation_in_the_handler_is_fatal);
    trials.add(name("a-context-reads-as-the-kernel-wrote-it"), &[], a_context_reads_as_the_kernel_wrote_it);
    trials
        .add(name("blocked-in-a-system-call"), &[], || a_thread_in_a_system_call_is_walked_and_sent_back(""));
    trials.add(name("blocked-in-a-system-call-in-thumb"), &[], || {
        a_thread_in_a_system_call_is_walked_and_sent_back("thumb=#true")
    });
    trials.run()
}
