//! Other people's unwinders: each departs only as `expectations/` says, and reads the tables.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use framecheck::unwinder::{Answer, Arch, Claims, Module, PEERS, Process, Stop, Unwinder};
use framecheck::{Error, Job, built_in_cases, run_case};
use framecheck_synth::{Case, DIALECTS};
use object::{Object, ObjectSection};

use crate::build::{Build, HOST_BUILD, cc};
use crate::support::{Ran, Trials, framecheck, is_thorough, results, root, run, runner};

/// A peer, the release that its expectations are of, its architectures and the programs that it needs.
type Graded = (&'static str, &'static str, &'static [Arch], &'static [&'static str]);

const GRADED: [Graded; 7] = [
    ("framehop", "0.16.", &[Arch::X86_64, Arch::Aarch64], &[]),
    ("libunwind", "1.6.2", &[Arch::X86_64], &[]),
    ("libunwind-backtrace", "1.6.2", &[Arch::X86_64], &[]),
    ("libdw", "0.188", &Arch::ALL, &[]),
    ("libgcc", "12.", &[Arch::X86_64], &[]),
    ("gdb", "13.1", &Arch::ALL, &["gdb-multiarch"]),
    ("lldb", "19.", &[Arch::X86_64], &["lldb-19"]),
];

/// Between them they show most findings. The nightly jobs run every case.
const SAMPLE: [(&str, &[&str]); 5] = [
    ("llvm", &["frames/dynamic", "frames/probes-loop", "arm/interworking", "arm/signed"]),
    ("llvm", &["signals/alternate-stack", "switching/above"]),
    ("hotspot@25", &["tiers/adapters"]),
    ("dart@3", &["boundaries/abutting", "native/round-trip"]),
    ("pypy", &["code/reuse"]),
];

pub fn add(trials: &mut Trials) {
    for (peer, release, arches, tools) in GRADED {
        let started = (runner().is_none() && Arch::HOST == Arch::X86_64).then(|| start(peer));
        let version = started.as_ref().and_then(|it| Some(it.as_ref().ok()?.about()?.version));
        for &arch in arches {
            let [expected, control] =
                ["departs-as-expected", "reads-the-tables"].map(|it| format!("{arch}::peers::{peer}::{it}"));
            match &version {
                _ if started.is_none() => {
                    trials.skip(control, "peers are graded by an x86_64 host's own build")
                }
                None => trials.add(control, &[tools, &[peer]].concat(), move || drop(start(peer).unwrap())),
                Some(version) => {
                    trials.add_for(arch, control, tools, move || reads_the_tables(peer, arch));
                    if version.starts_with(release) {
                        trials.add_for(arch, expected, tools, move || departs_as_expected(peer, arch));
                    } else {
                        trials.skip(expected, "the expectations are of the release that Debian 12 has");
                    }
                }
            }
        }
    }
    let name = |test| format!("{}::peers::{test}", Arch::HOST);
    if runner().is_some() || Arch::HOST != Arch::X86_64 {
        return trials.skip(name("the-rest"), HOST_BUILD);
    }
    trials.add(name("a-missing-one-names-its-package"), &[], missing);
    trials.add(
        name("those-that-take-saved-stops-walk-a-real-program"),
        &[cc(Arch::HOST), "eu-stack"],
        real_program,
    );
}

fn start(name: &str) -> Result<Box<dyn Unwinder>, Error> {
    let peer = PEERS.iter().find(|peer| peer.name == name).unwrap();
    peer.start(Path::new(env!("CARGO_BIN_EXE_framecheck")), Duration::from_secs(60))
}

fn departs_as_expected(peer: &str, arch: Arch) {
    let path = root().join(format!("expectations/{peer}.toml"));
    let [known, findings] =
        [&path, &root().join("docs/findings.md")].map(|it| fs::read_to_string(it).unwrap());
    for reason in known.lines().filter_map(|line| line.strip_prefix("reason = ")) {
        let heading = format!("\n### {}\n", reason.trim_matches('"'));
        assert!(findings.contains(&heading), "{reason} is no heading of docs/findings.md");
    }
    let options = ["--unwinder", peer, "--arch", arch.name(), "--expect", path.to_str().unwrap()];
    let all = built_in_cases();
    // A debugger takes a tenth of a second for each stop of the deep recursion.
    let is_quick = |name: &&str| *name != "recursion/deep" || !peer.ends_with("db");
    let all = Vec::from_iter(all.iter().map(|case| &*case.name).filter(is_quick));
    let runs = if is_thorough() {
        vec![all]
    } else {
        SAMPLE.map(|(it, cases)| [&["--runtime", it], cases].concat()).into()
    };
    let results =
        Vec::from_iter(runs.iter().flat_map(|cases| results(0, "run", &[&options[..], cases].concat()).0));
    let sum = |pointer| results.iter().map(|it| it.pointer(pointer).unwrap().as_u64().unwrap()).sum::<u64>();
    // framehop follows few registers, and on aarch64 the sample dwells on its findings.
    let (unclaimed, exact) = if peer == "framehop" { (20, 20) } else { (5, 80) };
    let percent = |pointer| sum(pointer) * 100 / sum("/stops");
    assert!(percent("/frames/unclaimed") < unclaimed, "{}% are unclaimed", percent("/frames/unclaimed"));
    assert!(percent("/frames/exact") > exact, "{}% are exact", percent("/frames/exact"));
    // Rows must lead across a change of stacks, or no peer would be asked there.
    let mut switches = results.iter().filter(|it| it["case"] == "switching/above" && it["runtime"] == "llvm");
    assert!(switches.all(|it| it["frames"]["unclaimed"] == 0));
    assert!(results.iter().all(|it| it["about"]["given"].as_str().unwrap().contains(".eh_frame")));
}

/// A peer whose tables say that a frame of 80 bytes has 96.
struct Misled {
    peer: Box<dyn Unwinder>,
    process: Option<Arc<Process>>,
}

impl Unwinder for Misled {
    fn name(&self) -> &str {
        "misled"
    }

    fn claims(&self) -> Claims {
        self.peer.claims()
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        const DW_CFA_DEF_CFA_OFFSET: u8 = 0x0e;
        let module = &stop.process.modules[0];
        let table =
            object::File::parse(&*module.file).unwrap().section_by_name(".eh_frame").unwrap().file_range();
        let (mut file, (start, size)) = (module.file.to_vec(), table.unwrap());
        let table = &mut file[start as usize..][..size as usize];
        let is_large = |pair: &[u8]| pair[0] == DW_CFA_DEF_CFA_OFFSET && (80..100).contains(&pair[1]);
        table[table.windows(2).position(is_large).unwrap() + 1] += 16;
        let modules = vec![Module { file: file.into(), ..module.clone() }];
        let process = self.process.insert(Process { modules, ..Process::clone(stop.process) }.into());
        self.peer.attach(&Stop { process, ..*stop })
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        self.peer.unwind(&Stop { process: self.process.as_ref().unwrap(), ..*stop })
    }
}

/// A debugger would get this stack right from the code alone.
fn reads_the_tables(peer: &str, arch: Arch) {
    let case =
        Case::parse("test", "fn main { call middle }\nfn middle frame=72 { call leaf }\nfn leaf { work 2 }")
            .unwrap();
    let job = Job { name: "test", case: &case, arch, dialect: &DIALECTS[0], detailed: false };
    let misled = Box::new(Misled { peer: start(peer).unwrap(), process: None });
    let outcomes = run_case(job, &mut [start(peer).unwrap(), misled], &|| {}).unwrap().outcomes;
    let fails_in = |index: usize, name| outcomes[index].failures.iter().any(|it| it.at.starts_with(name));
    assert_eq!([fails_in(0, "leaf"), fails_in(1, "leaf"), fails_in(1, "main")], [false, true, false]);
    assert_eq!(outcomes[0].frames.unclaimed, 0);
}

/// The dynamic linker stops at a file of the right name that is no library.
fn missing() {
    let folder = tempfile::tempdir().unwrap();
    for library in ["libdw.so.1", "libunwind.so.8", "libunwind-x86_64.so.8"] {
        fs::write(folder.path().join(library), "").unwrap();
    }
    let without = |command: &mut Command| {
        Ran::of(command.env("PATH", folder.path()).env("LD_LIBRARY_PATH", folder.path()))
    };
    for (peer, package) in [
        ("libunwind", "libunwind8"),
        ("libunwind-backtrace", "libunwind8"),
        ("libdw", "libdw1"),
        ("gdb", "gdb-multiarch"),
        ("lldb", "lldb-19"),
    ] {
        without(framecheck().args(["run", "frames/leaf", "--unwinder", peer]))
            .complains(2, &format!("has it in {package}"));
    }
}

fn real_program() {
    let build = Build::new(Arch::HOST);
    let program = build.c("frames", &["-O2", "-Wl,-z,now"]);
    let peers = ["framehop", "libunwind", "libdw"].map(|peer| ["--unwinder", peer]).concat();
    // These end ahead of `realigned`, where GCC's own table is at fault.
    for result in results(0, "trace", &[&peers[..], &["--stops", "100", "--", &program]].concat()).0 {
        assert_eq!(result["frames"]["exact"], 100);
    }
    run(["trace", "--unwinder", "libgcc", "--", &program])
        .complains(2, "libgcc can be graded on cases, but not");
}
