//! PyPy's adapter as a profiler calls it: with buffers of any size, and on damaged memory.

use std::cell::Cell;
use std::ops::ControlFlow;

use framecheck::unwinder::{Core, Target};
use framecheck_core::{Address, Cache, Error, Memory, Runtime, Walk};
use framecheck_native::Module;
use framecheck_pypy::{Bridges, MachineFrame, PyPy, PythonFrame, Running, Sample, Written};
use framecheck_recording::Arch;
use framecheck_synth::{Case, DIALECTS, Role};
use framecheck_trace::{Stepper, step_image};

/// Runs the case up to its first compiled `work`, and gives `test` that sample and a way to name ids.
fn at_work(text: &str, mut test: impl FnMut(&PyPy, Sample<'_>, &dyn Fn(u64) -> String)) {
    let case = Case::parse("test", text).unwrap();
    let built = DIALECTS.iter().find(|it| it.runtime == "pypy").unwrap().build(&case, Arch::HOST).unwrap();

    let (file, mut is_reached) = (&built.image.process.modules[0].file, false);
    let (native, mut pypy) = (Module::parse(file, 0).unwrap(), PyPy::attach(file, 0).unwrap().unwrap());
    step_image(&built.image, Stepper::InProcess, &mut |seen| {
        let home = built.witness.placements.iter().find_map(|it| it.home_of(seen.stop.registers.pc));
        if home
            .and_then(|home| built.witness.instruction(home, false))
            .is_none_or(|note| note.role != Role::WorkStart)
        {
            return ControlFlow::Continue(());
        }
        let ((arch, top), memory, mut cache) =
            (Core::context(&seen.stop), Target(seen.stop.memory), Cache::new());
        assert!(pypy.find_threads(&memory) && pypy.find_codemap(&memory));
        let runtimes = [&native as &dyn Runtime, &pypy];
        let mut walk = Walk::new(arch, &runtimes, &memory, &mut cache, top);
        let frames: Vec<_> =
            std::iter::from_fn(|| walk.next_frame().unwrap().map(MachineFrame::from)).collect();
        let thread = pypy.thread(&memory, &(frames[0].sp..frames[frames.len() - 1].sp)).unwrap();
        let name = |id| case.name(built.witness.function(id).unwrap()).to_owned();
        test(&pypy, Sample { memory: &memory, thread, frames: &frames }, &name);
        is_reached = true;
        ControlFlow::Break(())
    })
    .unwrap();
    assert!(is_reached);
}

fn frames(pypy: &PyPy, sample: Sample<'_>, room: usize) -> Result<(Vec<PythonFrame>, Written), Error> {
    let mut buffer = vec![PythonFrame::default(); room];
    let written = pypy.python_stack(sample, &mut Bridges::new(), &mut buffer)?;
    buffer.truncate(written.length);
    Ok((buffer, written))
}

/// An interpreted function, a trace that it calls, and another trace that that one calls.
const MIXED: &str = "fn main tier=interpreted { call outer }
    fn outer { inline a { inline b { call inner } } }
    fn inner { inline c { work 1 } }";

#[test]
fn a_buffer_of_any_size_gets_the_newest_frames_and_says_if_it_is_cut() {
    for levels in [1, 63, 64, 65, 383, 384, 385, 1000] {
        let opening: String = (1..=levels).map(|level| format!("inline f{level} {{ ")).collect();
        let text = format!(
            "fn main tier=interpreted {{ call f0 }}\nfn f0 {{ {opening} work 1 {} }}",
            "}".repeat(levels)
        );
        let expected: Vec<_> =
            (0..=levels).rev().map(|level| format!("f{level}")).chain(["main".into()]).collect();
        at_work(&text, |pypy, sample, name| {
            for room in (0..=70).chain(levels - 1..levels + 4) {
                let (frames, written) = frames(pypy, sample, room).unwrap();
                let names: Vec<_> = frames.iter().map(|frame| name(frame.id)).collect();
                assert_eq!(
                    (&names[..], written.is_cut),
                    (&expected[..room.min(expected.len())], room < expected.len())
                );
            }
        });
    }
}

#[test]
fn vmprofs_form_has_whole_pairs_and_never_a_block_without_a_function() {
    at_work(MIXED, |pypy, sample, name| {
        let mut whole = [0; 64];
        let length = pypy.vmprof_stack(sample, &mut Bridges::new(), &mut whole).unwrap().length;
        let mut pcs = sample.frames.iter().map(|frame| frame.pc.inside());
        let spell = |&[tag, value]: &[u64; 2]| match tag {
            6 => format!(
                "6:{}",
                pypy.block_at(sample.memory, pcs.next().unwrap()).unwrap().unwrap().code.start.0 == value
            ),
            _ => format!("{tag}:{}", name(value)),
        };
        let pairs: Vec<_> = whole[..length].as_chunks().0.iter().map(spell).collect();
        assert_eq!(pairs.join(" "), "6:true 3:c 3:inner 6:true 3:b 3:a 3:outer 1:main");
        for room in 0..=length + 1 {
            let mut buffer = vec![u64::MAX; room];
            let written = pypy.vmprof_stack(sample, &mut Bridges::new(), &mut buffer).unwrap();
            let fitting = [0, 4, 6, 10, 12, 14, 16].into_iter().rfind(|end| *end <= room).unwrap();
            assert_eq!((written.length, written.is_cut), (fitting, room < length));
            assert!(
                buffer[..fitting] == whole[..fitting]
                    && buffer[fitting..].iter().all(|word| *word == u64::MAX)
            );
        }
    });
}

#[test]
fn a_frame_that_shows_only_its_root_or_calls_c_is_flagged() {
    for (text, is_flagged) in [
        (MIXED, false),
        (
            "fn main tier=interpreted { call f }\nfn f { inline a { call c } }\nfn c tier=native { call g }\nfn g { inline b { work 1 } }",
            true,
        ),
        ("fn main { work 1 }", true),
        ("fn main tier=interpreted { call f }\nfn f { call g }\nfn g { inline a { work 1 } }", true),
    ] {
        at_work(text, |pypy, sample, _| {
            assert_eq!(frames(pypy, sample, 16).unwrap().1.may_be_incomplete, is_flagged)
        });
    }
}

#[test]
fn machine_frames_that_end_early_give_a_prefix_that_is_cut() {
    at_work(MIXED, |pypy, sample, _| {
        let (whole, _) = frames(pypy, sample, 16).unwrap();
        assert!(matches!(whole[2].running, Running::Jitted { frame: 1, .. }));
        for (kept, length) in [(1, 0), (2, 2)] {
            let (part, written) =
                frames(pypy, Sample { frames: &sample.frames[..kept], ..sample }, 16).unwrap();
            assert!(written.is_cut && part == whole[..length]);
        }
    });
}

/// Memory in which the read number `at` fails, or has each word replaced.
struct Damaged<'a> {
    memory: &'a dyn Memory,
    reads: Cell<u64>,
    at: u64,
    word: Option<fn(Address) -> u64>,
}

impl Memory for Damaged<'_> {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), Error> {
        assert!(self.reads.get() < 100_000, "the adapter is going round in circles");
        if self.reads.replace(self.reads.get() + 1) != self.at {
            return self.memory.read(address, buffer);
        }
        let bytes = self.word.ok_or(Error::Unreadable(address))?(address).to_le_bytes();
        buffer.chunks_mut(Arch::HOST.word()).for_each(|word| word.copy_from_slice(&bytes[..word.len()]));
        Ok(())
    }
}

#[test]
fn a_failing_read_never_gives_a_wrong_stack_and_junk_never_a_panic() {
    at_work(MIXED, |pypy, sample, _| {
        let with = |at, word| {
            let memory = Damaged { memory: sample.memory, reads: Cell::new(0), at, word };
            (frames(pypy, Sample { memory: &memory, ..sample }, 16), memory.reads.get())
        };
        let (whole, reads) = with(u64::MAX, None);
        let junk: [fn(Address) -> u64; 4] = [|_| 0, |_| 4, |_| u64::MAX, |address| address.0];
        let mut errors = 0;
        for at in 0..reads {
            let (answer, _) = with(at, None);
            assert!(answer.is_err() || answer == whole, "read {at}: {answer:?}");
            errors += u64::from(answer.is_err());
            junk.into_iter().for_each(|word| drop(with(at, Some(word))));
        }
        assert!(errors * 4 > reads, "{errors} of {reads}");
    });
}
