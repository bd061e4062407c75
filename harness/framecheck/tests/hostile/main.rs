//! The core at real stops, with memory that is cut short, fails or lies.
//!
//! It must never panic or hang. While memory only fails, it must never be wrong either.

mod corruption;
mod failing;
mod scene;
mod site;
#[path = "../support/mod.rs"]
mod support;

use std::sync::{Arc, LazyLock};

use framecheck::{CaseFile, built_in_cases};
use framecheck_recording::Arch;
use framecheck_synth::{DIALECTS, Dialect};
use support::{Trials, is_thorough, runner};

use self::scene::Scene;
use self::site::{Run, Site};

type Property = fn(&mut dyn Iterator<Item = Site<'_>>);

const PROPERTIES: [(&str, Property); 9] = [
    ("needs_only_code_metadata_and_live_stack", failing::needs_only_code_metadata_and_live_stack),
    ("a_failing_read_at_most_truncates", failing::a_failing_read_at_most_truncates),
    ("an_unreadable_word_at_most_truncates", failing::an_unreadable_word_at_most_truncates),
    ("a_failing_read_does_not_spoil_attaching", failing::a_failing_read_does_not_spoil_attaching),
    ("survives_wild_registers", corruption::survives_wild_registers),
    ("survives_cycles", corruption::survives_cycles),
    ("survives_corrupt_words", corruption::survives_corrupt_words),
    ("survives_corrupt_tables", corruption::survives_corrupt_tables),
    ("survives_corrupt_files", corruption::survives_corrupt_files),
];

/// Cases that between them make each adapter read most of what it can.
fn usual_cases(runtime: &str) -> &'static [&'static str] {
    match runtime {
        "llvm" => &["frames/mixed", "safepoints/spills", "stripped/exits", "signals/nested"],
        "hotspot" => &["tiers/adapters", "replacement/lazy", "native/interpreted"],
        "dart" => &["inlining/nested", "native/round-trip", "exceptions/compiled"],
        _ => &["traces/call-assembler", "traces/bridge", "traces/arguments"],
    }
}

/// How many of a case's stops are tried, roughly.
fn stops(arch: Arch) -> usize {
    match runner() {
        Some(_) => 4,
        None if arch == Arch::HOST => 32,
        None => 12,
    }
}

/// A thorough run tries every fault in the usual cases, and a sample in all the others.
fn runs(dialect: &'static Dialect, arch: Arch) -> Vec<Run> {
    let usual = usual_cases(dialect.runtime);
    let (usual, is_thorough) = if runner().is_some() { (&usual[..1], false) } else { (usual, is_thorough()) };
    let run = |file: CaseFile| {
        let is_usual = usual.contains(&&*file.name);
        let case = (is_usual || is_thorough).then(|| file.parse().unwrap());
        let image =
            dialect.build(&case.filter(|case| dialect.obstacle(case).is_none())?, arch).unwrap().image;
        let scenes = Scene::all_of(&image, image.instructions.len().div_ceil(stops(arch)));
        Some(Run { name: file.name, image, scenes, is_exhaustive: is_usual && is_thorough })
    };
    built_in_cases().into_iter().filter_map(run).collect()
}

fn main() {
    let mut trials = Trials::default();
    for (index, dialect) in DIALECTS.iter().enumerate() {
        let is_newest = DIALECTS[index + 1..].iter().all(|later| later.runtime != dialect.runtime);
        for arch in Arch::ALL.into_iter().filter(|_| is_newest || is_thorough()) {
            let runs = Arc::new(LazyLock::new(move || runs(dialect, arch)));
            for (name, property) in PROPERTIES {
                let runs = runs.clone();
                trials.add_for(arch, format!("{arch}::{dialect}::{name}"), &[], move || {
                    property(&mut runs.iter().flat_map(Run::sites));
                });
            }
        }
    }
    trials.run()
}
