//! Images are what they claim to be: hostile to guessing, true in their tables,
//! and the same under every stepper.

mod support;

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use framecheck::unwinder::{Answer, Core, Target, Unwinder};
use framecheck_core::{Rule, Runtime};
use framecheck_native::Module;
use framecheck_recording::{Arch, Frame, Image, Memory, Stop};
use framecheck_synth::{Case, DIALECTS};
use framecheck_trace::{Error, Seen, Stepper, step_image};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SectionKind, SymbolKind};
use support::{built_in, llvm_cases, run_on_host};

fn image(case: &Case) -> Image {
    DIALECTS[0].build(case, Arch::HOST).unwrap().image
}

fn pypy_image(name: &str, arch: Arch) -> Image {
    DIALECTS.iter().find(|it| it.runtime == "pypy").unwrap().build(&built_in(name), arch).unwrap().image
}

fn each_stop(image: &Image, mut visit: impl FnMut(&Seen<'_>)) {
    let mut visit = |seen: Seen<'_>| {
        visit(&seen);
        ControlFlow::Continue(())
    };
    step_image(image, Stepper::InProcess, &mut visit).unwrap();
}

/// The core prefers the code at an interrupted pc, so a false row would pass
/// the suite unseen. arm's tables say nothing of such a pc.
#[test]
fn the_unwind_tables_alone_are_right_at_every_instruction() {
    let mut rows = 0;
    for file in llvm_cases() {
        let image = image(&file.parse().unwrap());
        let module = Module::parse(&image.process.modules[0].file, 0).unwrap();
        each_stop(&image, |seen| {
            let ((arch, top), memory) = (Core::context(&seen.stop), Target(seen.stop.memory));
            let Some(Rule::Layout(layout)) = module.landmark(&memory, top.pc).unwrap() else { return };
            let caller = layout.apply(arch.abi(), &memory, &top.registers).unwrap();
            let found = Frame { pc: caller.pc.address.0, sp: caller.registers.get(arch.abi().sp).unwrap() };
            assert_eq!(Some(found), seen.stack.callers().next(), "{} at {}", file.name, top.pc.address);
            rows += 1;
        });
    }
    assert_eq!(rows > 4000, Arch::HOST != Arch::Arm, "{rows}");
}

#[test]
fn a_slot_that_is_not_yet_written_never_holds_the_last_visits_value() {
    let case = Case::parse("test", "fn main { loop 3 { call f } }\nfn f saves=2 { call g }\nfn g { work 1 }")
        .unwrap();
    let (image, mut at_entry) = (image(&case), Vec::new());
    let module = Module::parse(&image.process.modules[0].file, 0).unwrap();
    let entry = module.symbols().iter().find(|symbol| symbol.name == "f").unwrap().start.0;
    each_stop(&image, |seen| {
        let below = |words: u64| {
            seen.stop
                .memory
                .word(Arch::HOST, seen.stop.frame().sp - words * Arch::HOST.word() as u64)
                .unwrap()
        };
        if seen.stop.registers.pc == entry {
            at_entry.push((1..=8).map(below).collect::<Vec<_>>());
        }
    });
    assert_eq!(at_entry, vec![at_entry[0].clone(); 3]);
    assert_eq!(at_entry[0].iter().filter(|word| image.decoys.contains(word)).count(), 4);
}

#[test]
fn a_run_past_its_budget_is_stopped() {
    let image = Image { budget: 10, ..image(&built_in("frames/leaf")) };
    let error = step_image(&image, Stepper::InProcess, &mut |_| ControlFlow::Continue(())).unwrap_err();
    assert!(matches!(error, Error::Astray(ref what) if what.contains("budget")), "{error}");
}

#[test]
fn code_that_faults_takes_only_the_worker_down() {
    let mut image = image(&built_in("frames/leaf"));
    image.start.general[Arch::HOST.sp()] = 64;
    let error = step_image(&image, Stepper::InProcess, &mut |_| ControlFlow::Continue(())).unwrap_err();
    assert!(error.to_string().contains("raised signal 11"), "{error}");
}

/// One core, whose cache outlives each run.
struct Kept(Arc<std::sync::Mutex<Core>>);

impl Unwinder for Kept {
    fn name(&self) -> &str {
        "kept"
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), framecheck::Error> {
        self.0.lock().unwrap().attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        self.0.lock().unwrap().unwind(stop)
    }
}

/// Every image loads at one address, so each replaces the code of the last.
#[test]
fn cached_rules_do_not_outlive_their_code() {
    let core = Arc::default();
    for file in llvm_cases() {
        for case in [file.parse().unwrap(), file.parse().unwrap().without_unwind_tables()] {
            assert!(run_on_host(&case, Kept(Arc::clone(&core))).outcomes[0].passed(), "{}", file.name);
        }
    }
}

/// An adapter gets no help from the file that a stripped libpypy would not give.
#[test]
fn pypys_library_has_no_symbol_for_its_data_and_no_segment_for_its_traces() {
    for arch in Arch::ALL {
        let image = pypy_image("code/reuse", arch);
        let file = object::File::parse(&*image.process.modules[0].file).unwrap();
        let exports = Vec::from_iter(file.dynamic_symbols().map(|symbol| symbol.name().unwrap()));
        assert_eq!(exports, ["rpython_startup_code", "vmprof_enter_signal", "vmprof_exit_signal"]);
        assert_eq!(
            Vec::from_iter(file.segments().map(|it| it.address())),
            [image.text.address, image.data.address]
        );
        assert!(file.symbols().all(|symbol| image.text.range().contains(&symbol.address())));
        assert!(
            image.instructions.iter().filter(|it| image.code.range().contains(&it.address)).count() > 100
        );
    }
}

/// The unwinders see what the image has written there, and none of the stepper's traps.
#[test]
fn reused_code_changes_at_one_address_and_changes_back() {
    let image = pypy_image("code/reuse", Arch::HOST);
    // The others are patches.
    let loops = Vec::from_iter(image.rewrites.iter().filter(|rewrite| rewrite.instructions.len() > 30));
    let (address, mut versions) = (loops[0].range.start, Vec::new());
    let first = image.code.slice(address, 128).unwrap();
    each_stop(&image, |seen| {
        if loops.iter().any(|it| (it.ends, it.range.start) == (seen.stop.registers.pc, address)) {
            let mut bytes = [0; 128];
            seen.stop.memory.read(address, &mut bytes).unwrap();
            versions.push(bytes == first);
        }
    });
    assert_eq!(versions, [false, true]);
}

#[test]
fn a_stack_bang_shows_far_below_the_stack_pointer() {
    let dialect = DIALECTS.iter().rfind(|it| it.runtime == "hotspot").unwrap();
    let (image, mut versions) =
        (dialect.build(&built_in("frames/leaf"), Arch::HOST).unwrap().image, Vec::new());
    each_stop(&image, |seen| {
        let mut bytes = vec![0; (image.stack.end - image.stack.start) as usize - 0x4000];
        seen.stop.memory.read(image.stack.start, &mut bytes).unwrap();
        versions.push(bytes);
        versions.dedup();
    });
    assert!(versions.len() > 1);
}

/// PyPy's own search starts at the top level. It must go astray in both ways while a node is
/// half in the list, or the case would not show that a reader avoids that.
#[test]
fn a_search_from_the_top_of_a_skiplist_fails_during_an_insertion() {
    let (image, size) = (pypy_image("code/insertion", Arch::HOST), Arch::HOST.word() as u64);
    let is_head = |at: &u64| {
        let [key, data, first] =
            [0, 1, 2].map(|index| image.data.word(Arch::HOST, at + index * size).unwrap_or(0));
        (key, data) == (0, 0)
            && image.heap.word(Arch::HOST, first).is_some_and(|key| image.code.range().contains(&key))
    };
    let head = image.data.range().step_by(size as usize).find(is_head).unwrap();
    let (mut keys, mut faults) = (HashMap::<_, HashSet<_>>::new(), 0);
    each_stop(&image, |seen| {
        let word = |address| seen.stop.memory.word(Arch::HOST, address);
        for pc in seen.stack.callers().map(|frame| frame.pc).filter(|pc| image.code.range().contains(pc)) {
            let found = (2..10).rev().try_fold(head, |mut node, link| {
                while let next @ 1.. = word(node + link * size)?
                    && word(next)? <= pc
                {
                    node = next;
                }
                Some(node)
            });
            match found {
                Some(node) => _ = keys.entry(pc).or_default().insert(word(node)),
                None => faults += 1,
            }
        }
    });
    assert!(faults > 0 && keys.values().any(|found| found.len() > 1), "{faults} {keys:x?}");
}

/// An adapter gets no help from the file that libjvm.so would not give.
#[test]
fn a_jvms_generated_code_has_no_symbols_and_no_tables() {
    let case = built_in("native/interpreted");
    for (arch, dialect) in Arch::ALL
        .into_iter()
        .flat_map(|arch| DIALECTS.iter().filter(|it| it.runtime == "hotspot").map(move |it| (arch, it)))
    {
        let image = dialect.build(&case, arch).unwrap().image;
        let file = object::File::parse(&*image.process.modules[0].file).unwrap();
        let code: Vec<_> = file.sections().filter(|section| section.kind() == SectionKind::Text).collect();
        let native = code[0].address()..code[0].address() + code[0].size();
        let generated = image.instructions.iter().filter(|it| !native.contains(&it.address));
        assert!(code.len() == 1 && generated.count() > 100);
        assert!([".eh_frame", ".ARM.exidx"].iter().all(|name| file.section_by_name(name).is_none()));
        for symbol in file.symbols() {
            let is_table =
                symbol.kind() == SymbolKind::Data && symbol.name().unwrap().starts_with("gHotSpotVM");
            assert!(is_table || native.contains(&symbol.address()), "{symbol:?}");
        }
    }
}
