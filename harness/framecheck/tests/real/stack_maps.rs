//! The LLVM adapter and dialect against llc, the linkers and `llvm-readobj`.

use std::fs;
use std::ops::ControlFlow;
use std::process::Command;

use framecheck::unwinder::{Core, Scope, Unwinder};
use framecheck_core::{Address, Pc, Workspace};
use framecheck_llvm::{CallSites, Kind, Kinds, Loaded, Place, load};
use framecheck_native::Module;
use framecheck_recording::Arch;
use framecheck_synth::DIALECTS;
use framecheck_trace::{Launch, Start, step_program};

use crate::build::{Build, HOST_BUILD, LLC, RUNNABLE, cc};
use crate::support::{Ran, Trials, llvm_cases, run, runner};

const READOBJ: &str = "llvm-readobj-19";

pub fn add(trials: &mut Trials) {
    if runner().is_some() {
        return trials.skip("readobj-and-adapter", HOST_BUILD);
    }
    for arch in Arch::ALL {
        trials.add(format!("{arch}::readobj::agrees-on-our-sections"), &[READOBJ], move || {
            agrees_on_ours(arch)
        });
        let with_llc = [
            ("readobj::agrees-on-llc-sections", agrees_on_llc as fn(Arch)),
            ("adapter::relocates-every-kind-of-file", relocates),
            ("adapter::splits-statepoints", splits_statepoints),
            ("adapter::finds-a-patchpoint-by-its-return-address", patchpoints),
            ("adapter::reads-fp-deltas-from-the-code", fp_deltas),
            ("adapter::reads-values-and-inlined-frames-live", reads_live),
        ];
        // llc has no stack maps for arm.
        for (name, test) in with_llc.into_iter().filter(|_| arch != Arch::Arm) {
            trials.add_for(
                arch,
                format!("{arch}::{name}"),
                &[LLC, READOBJ, cc(arch), "ld.lld-19"],
                move || test(arch),
            );
        }
    }
}

/// The numbers in `text`, each as `llvm-readobj` would print it.
fn numbers(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    let number = |word: &str| match word.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok().map(i128::from),
        None => word.trim_end_matches("-bytes").parse().ok(),
    };
    words.filter_map(number).map(|number| number.to_string()).collect()
}

/// The kind of location that `text` starts with, then its numbers.
fn location(text: &str) -> String {
    format!("{} {}", text.split(' ').next().unwrap(), numbers(text).join(" "))
}

/// The functions, constants and records in `llvm-readobj`'s output.
fn facts_of_readobj(text: &str) -> [Vec<String>; 3] {
    let [mut functions, mut constants, mut records] = [Vec::new(), Vec::new(), Vec::new()];
    for line in text.lines().map(str::trim) {
        match line.split_once(": ") {
            Some(("Function address", rest)) => functions.push(numbers(rest).join(" ")),
            Some(("Record ID", rest)) => records.push(numbers(rest).join(" ")),
            Some((head, rest)) if head.starts_with('#') && records.is_empty() => constants.push(rest.into()),
            Some((head, rest)) if head.starts_with('#') => records.push(location(rest)),
            Some((head, rest)) if head.ends_with("live-outs") => {
                records.extend(numbers(rest).chunks(2).map(|pair| format!("live {}", pair.join(" "))))
            }
            _ => {}
        }
    }
    [functions, constants, records]
}

/// The same from `inspect`'s. `llvm-readobj` applies no relocation, and prints
/// constants and sizes unsigned.
fn facts_of_inspect(text: &str, is_linked: bool) -> [Vec<String>; 3] {
    let [mut functions, mut constants, mut records] = [Vec::new(), Vec::new(), Vec::new()];
    for (head, rest) in text.lines().filter_map(|line| line.trim().split_once(": ")) {
        match head.split(' ').next().unwrap() {
            "function" => {
                let address = if is_linked { numbers(head).pop().unwrap() } else { "0".into() };
                functions.push(format!(
                    "{address} {}",
                    numbers(&rest.replace("dynamic", &u64::MAX.to_string()))[..2].join(" ")
                ));
            }
            "constant" => constants.push(rest.into()),
            "record" => records.push(numbers(head).join(" ")),
            "location" if rest.starts_with("Constant ") => {
                let numbers = numbers(rest);
                records.push(format!(
                    "Constant {} {}",
                    numbers[0].parse::<i32>().unwrap().cast_unsigned(),
                    numbers[1]
                ));
            }
            "location" => records.push(location(rest)),
            "live-out" => records.push(format!("live {}", numbers(rest).join(" "))),
            _ => {}
        }
    }
    [functions, constants, records]
}

/// Returns how many facts were compared.
fn assert_agreement(path: &str, is_linked: bool) -> usize {
    let theirs = facts_of_readobj(&Ran::of(Command::new(READOBJ).args(["--stackmap", path])).exits(0).stdout);
    assert_eq!(facts_of_inspect(&run(["inspect", path]).exits(0).stdout, is_linked), theirs, "{path}");
    theirs.iter().map(Vec::len).sum()
}

fn agrees_on_ours(arch: Arch) {
    let build = Build::new(arch);
    let compare = |file: &framecheck::CaseFile| {
        let path = build.path(&file.name.replace('/', "-"));
        fs::write(
            &path,
            &DIALECTS[0].build(&file.parse().unwrap(), arch).unwrap().image.process.modules[0].file,
        )
        .unwrap();
        assert_agreement(&path, true)
    };
    assert!(llvm_cases().iter().map(compare).sum::<usize>() > 1000);
}

fn agrees_on_llc(arch: Arch) {
    let build = Build::new(arch);
    let modules =
        ["01_locations", "02_constants", "03_patchpoint"].iter().chain(RUNNABLE.into_iter().flatten());
    let objects = modules
        .flat_map(|module| ["-O1", "-O2"].map(|level| assert_agreement(&build.llc(module, &[level]), false)));
    assert!(objects.sum::<usize>() > 500);
}

/// Whatever is on disk, each function must come out at its symbol.
fn relocates(arch: Arch) {
    let build = Build::new(arch);
    let lld = ["-fuse-ld=lld", "-B/usr/lib/llvm-19/bin", "-Wl,-z,notext"];
    for flags in [
        vec!["-no-pie"],
        vec!["-pie"],
        vec!["-shared", "-fPIC"],
        [&["-pie"], &lld[..]].concat(),
        [&["-shared", "-fPIC"], &lld[..]].concat(),
    ] {
        let file = fs::read(build.corpus(RUNNABLE[7], "-O2", &flags)).unwrap();
        let (maps, module) = (load(&file).unwrap().maps, Module::parse(&file, 0).unwrap());
        let constants: Vec<_> = maps.iter().map(|map| map.constants.clone()).collect();
        assert_eq!(constants, [[1_111_111_111_111], [2_222_222_222_222]]);
        let symbol = |function: &framecheck_llvm::Function| {
            module
                .symbols()
                .iter()
                .find(|symbol| symbol.start == function.address)
                .map(|symbol| &*symbol.name)
        };
        let names: Vec<_> = maps.iter().flat_map(|map| &map.functions).map(symbol).collect();
        assert_eq!(names, ["in_both", "entry", "in_both", "other_module", "local"].map(Some), "{flags:?}");
    }
    let object = fs::read(build.llc("12_multi_b", &["-function-sections"])).unwrap();
    let maps = load(&object).unwrap().maps;
    assert!(
        maps[0].functions.iter().map(|function| function.name.as_deref()).eq([
            "in_both",
            "other_module",
            "local"
        ]
        .map(Some))
    );
}

/// The records of one corpus module, as if its text were loaded at 0x5000, and
/// the address of each by its id.
fn call_sites(arch: Arch, module: &str, kinds: &Kinds) -> (CallSites, impl Fn(u64) -> Address + use<>) {
    let object = fs::read(Build::new(arch).llc(module, &["-O2"])).unwrap();
    let Loaded { arch, mut maps, .. } = load(&object).unwrap();
    maps[0].relocate(Address(0), Address(0x5000));
    let functions = maps[0].functions.clone();
    let address = move |id| {
        let mut all = functions
            .iter()
            .flat_map(|function| function.records.iter().map(move |record| (function, record)));
        all.find(|(_, record)| record.id == id)
            .map(|(function, record)| Address(function.address.0 + u64::from(record.offset)))
            .unwrap()
    };
    (CallSites::new(arch, maps, kinds), address)
}

fn splits_statepoints(arch: Arch) {
    let (sites, address) = call_sites(arch, "04_statepoint_gc", &Kinds::default());
    let operands = |id| sites.at(Pc::returned(address(id))).next().unwrap().operands().unwrap();
    let constants: Vec<_> = operands(400).deopt.iter().map(framecheck_llvm::Location::constant).collect();
    assert_eq!(constants, [Some(11), None, Some(1 << 32)]);
    let pairs = operands(400).gc_pairs;
    assert_eq!((pairs.len(), pairs.iter().filter(|[base, derived]| base == derived).count()), (2, 1));
    assert_eq!(operands(401).gc_pairs[0][0].size, 16);
    assert!(
        matches!((operands(402).gc_pairs, operands(402).gc_allocas), ([], [only]) if matches!(only.place, Place::Direct(..)))
    );
    assert_eq!((operands(403).convention, operands(403).flags), (8, 2));
    assert!(sites.at(Pc::interrupted(address(400))).next().is_none());
}

fn patchpoints(arch: Arch) {
    let (sites, address) =
        call_sites(arch, "03_patchpoint", &[(300, Kind::Patchpoint)].into_iter().collect());
    let call_length = if arch == Arch::X86_64 { 13 } else { 16 };
    let site = sites.at(Pc::returned(Address(address(300).0 + call_length))).next().unwrap();
    assert_eq!((site.record.id, site.operands().unwrap().deopt.len()), (300, 1));
    assert!(!site.record.live_outs.is_empty());
}

fn fp_deltas(arch: Arch) {
    let deltas = |module| {
        load(&fs::read(Build::new(arch).llc(module, &["-O2"])).unwrap())
            .unwrap()
            .fp_deltas(0, &mut Workspace::new())
    };
    assert_eq!(deltas("06_fixed_frames"), [None, Some(16), None]);
    // On aarch64, two of them save registers above the frame record.
    let expected = if arch == Arch::X86_64 { [16, 16, 16] } else { [16, 32, 32] };
    assert_eq!(deltas("08_dynamic_realign"), expected.map(Some));
}

/// What the core reports at each instruction of `hook`, whose callers are at
/// safepoints of llc's.
fn inside_hook(arch: Arch, module: &str) -> Vec<framecheck::unwinder::Logical> {
    let build = Build::new(arch);
    let program = build.corpus(&[module], "-O2", &["-no-pie"]);
    let symbols = Module::parse(&fs::read(&program).unwrap(), 0).unwrap().symbols().clone();
    let launch = Launch {
        program: program.into(),
        arguments: Vec::new(),
        start: Start::Main,
        stops: 400,
        record_kinds: Vec::new(),
    };
    let (mut core, mut found) = (Core::default(), Vec::new());
    let mut visit = |seen: framecheck_trace::Seen<'_>| {
        if symbols.at(Address(seen.stop.registers.pc)).is_some_and(|symbol| symbol.name == "hook") {
            core.attach(&seen.stop).unwrap();
            found.extend(core.unwind(&seen.stop).logical);
        }
        ControlFlow::Continue(())
    };
    step_program(&launch, &mut visit).unwrap();
    found.dedup();
    found
}

/// The driver passes 2, which the programs record as a deopt operand.
fn reads_live(arch: Arch) {
    let scope = |function, position| (1, Scope { function, position: Some(position) });
    let inlined = inside_hook(arch, "05_deopt_inline");
    assert_eq!(inlined[0].scopes, [scope(1000, 4)]);
    assert_eq!(inlined[1].scopes, [scope(1 << 40, 3), scope(2000, 17), scope(1000, 9)]);
    assert_eq!(inlined[1].values.last(), Some(&(1, Some(2))));
    // These slots count from the frame pointer, the stack pointer and the base
    // pointer, and then from beneath pushed arguments.
    assert_eq!(inside_hook(arch, "08_dynamic_realign")[0].values, [(1, Some(2)), (2, Some(2)), (3, Some(2))]);
    assert_eq!(inside_hook(arch, "10_stack_args")[0].values, [(1, Some(2)), (2, Some(2))]);
}
