//! The tables of real Dart snapshots, against their symbols.

use std::fs;
use std::process::Command;

use framecheck::unwinder::Target;
use framecheck_core::{Address, Arch as Port};
use framecheck_dart::{Snapshot, Table, appended_snapshot};
use framecheck_recording::Arch;
use framecheck_trace::Attached;
use object::{Object, ObjectSymbol, SymbolKind};

use crate::build::Build;
use crate::dart_sdk::Sdk;
use crate::stack::Running;
use crate::support::{Trials, run};

pub fn add(trials: &mut Trials) {
    for sdk in [Sdk::OLD, Sdk::NEW] {
        sdk.add(trials, "tables-of-a-program-and-of-its-process", program_and_process);
        sdk.add(trials, "tables-of-stripped-loading-units", loading_units);
        sdk.add(trials, "an-unknown-layout-is-named", unknown_layout);
    }
    Sdk::NEW.add(trials, "tables-of-dart2js", |sdk| {
        let file = fs::read(sdk.tool("snapshots/dart2js_aot.dart.snapshot")).unwrap();
        assert!(equals_symbols(&file, &file) > 30_000);
    });
}

/// Requires an entry of `file` for each function symbol of `symbols`, with nothing more than
/// padding added, and returns how many there are.
fn equals_symbols(file: &[u8], symbols: &[u8]) -> usize {
    let (snapshot, symbols) =
        (Snapshot::parse(file, 0).unwrap().unwrap(), object::File::parse(symbols).unwrap());
    let functions = symbols.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
    let mut functions = Vec::from_iter(functions.map(|it| (it.address(), it.address() + it.size())));
    functions.sort_unstable();
    let entries = Vec::from_iter(snapshot.tables().iter().flat_map(Table::entries));
    assert_eq!(entries.len(), functions.len());
    for (entry, (start, end)) in entries.iter().zip(functions) {
        assert_eq!(entry.code.start.0, start);
        assert!((end..end + 8).contains(&entry.code.end.0), "{entry:?} against {end:#x}");
        assert!(entry.first_safepoint.is_none_or(|at| start < at.0 && at.0 <= end), "{entry:?}");
    }
    println!("{} entries equal their symbols", entries.len());
    entries.len()
}

fn exported(file: &[u8], name: &str) -> u64 {
    let file = object::File::parse(file).unwrap();
    file.dynamic_symbols().find(|symbol| symbol.name() == Ok(name)).unwrap().address()
}

fn program_and_process(sdk: Sdk) {
    let build = Build::new(Arch::HOST);
    let path = sdk.compile(&build, "exe", "inlining");
    let bytes = fs::read(&path).unwrap();
    let file = appended_snapshot(&bytes).unwrap();
    let (entries, listing) = (equals_symbols(file, file), run(["inspect", &path]).exits(0).stdout);
    assert_eq!(listing.lines().filter(|line| line.starts_with("0x")).count(), entries);
    assert!(listing.contains("InstructionsTable 2 of 2") && listing.contains("  workload"), "{listing}");

    let program = Running::start(&mut Command::new(path));
    let compare = |stop: &framecheck_recording::Stop<'_>| {
        let bias = stop.process.modules.iter().find(|module| module.file.starts_with(file)).unwrap().bias;
        let live = ["Vm", "Isolate"].map(|isolate| {
            let [data, instructions] = ["Data", "Instructions"]
                .map(|part| Address(bias + exported(file, &format!("_kDart{isolate}Snapshot{part}"))));
            Table::read(&Target(stop.memory), Port::X86_64, data, instructions, false).unwrap()
        });
        assert!(live == Snapshot::parse(file, bias).unwrap().unwrap().tables());
    };
    Attached::open(program.pid().parse().unwrap()).unwrap().while_running(compare).unwrap();
    program.finish();
}

/// Without source maps, most entries also lose their Code objects.
fn loading_units(sdk: Sdk) {
    let build = Build::new(Arch::HOST);
    let manifest = format!("--loading-unit-manifest={}", build.path("units.json"));
    let debugging = format!("--save-debugging-info={}", build.path("debug"));
    let root =
        sdk.snapshot_with(&build, "deferred", &["--strip", "--dwarf-stack-traces", &manifest, &debugging]);
    for unit in ["", "-2.part.so"] {
        let [file, symbols] =
            [&root, &build.path("debug")].map(|path| fs::read(format!("{path}{unit}")).unwrap());
        assert!(object::File::parse(&*file).unwrap().symbol_table().is_none());
        assert!(equals_symbols(&file, &symbols) > 3);
    }
}

fn unknown_layout(sdk: Sdk) {
    let build = Build::new(Arch::HOST);
    let path = sdk.compile(&build, "aot-snapshot", "recursion");
    let good = fs::read(&path).unwrap();
    // A snapshot's file offsets equal its addresses.
    let [data, code] = ["Data", "Instructions"]
        .map(|part| exported(&good, &format!("_kDartIsolateSnapshot{part}")) as usize);
    let counts = data + 52 + good[data + 52..].iter().position(|byte| *byte == 0).unwrap() + 1;
    let changes = [
        (data, 0, "its data does not begin with the magic number"),
        (counts, 0x80, "its header does not lead to an InstructionsTable"),
        (code + 8, 3, "its instructions do not begin with a size and an alignment"),
    ];
    for (offset, byte, cause) in changes {
        let mut bad = good.clone();
        bad[offset] = byte;
        fs::write(&path, bad).unwrap();
        run(["inspect", &path]).complains(2, &format!("the Dart snapshot has an unknown layout: {cause}"));
    }
}
