//! What the test programs share. Each uses a part of it.

#![allow(dead_code)]

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use framecheck::unwinder::{Answer, Core, Unwinder};
use framecheck::{CaseFile, CaseRun, Error, Job, built_in_cases, find_cases, run_case};
use framecheck_recording::{Arch, Stop};
use framecheck_synth::{Case, DIALECTS};
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

/// The repository's root.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn built_in(name: &str) -> Case {
    find_cases(&[name.into()]).unwrap()[0].parse().unwrap()
}

/// The built-in cases of one file that the LLVM dialect can express.
pub fn llvm_cases() -> Vec<CaseFile> {
    let is_applicable = |file: &CaseFile| {
        file.parse().is_ok_and(|it| !it.has_libraries() && DIALECTS[0].obstacle(&it).is_none())
    };
    built_in_cases().into_iter().filter(is_applicable).collect()
}

/// Whether a built-in case differs from `mixed/order-123` only in the order of its runtimes.
pub fn is_reordered(name: &str) -> bool {
    name.strip_prefix("mixed/order-").is_some_and(|order| order != "123")
}

/// Runs a case in the LLVM dialect on the host.
pub fn run_on_host(case: &Case, unwinder: impl Unwinder + 'static) -> CaseRun {
    let job = Job { name: "test", case, arch: Arch::HOST, dialect: &DIALECTS[0], detailed: true };
    run_case(job, &mut [Box::new(unwinder)], &|| {}).unwrap()
}

/// A finished command.
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn complains(self, status: i32, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no `{text}` in:\n{}", self.stderr);
        self.exits(status)
    }
}

/// Whether to run what is left to the nightly jobs.
pub fn is_thorough() -> bool {
    env::var_os("FRAMECHECK_ALL_VERSIONS").is_some()
}

/// The emulator that cargo runs this program in, if it is a cross build.
pub fn runner() -> Option<String> {
    let prefix = format!("CARGO_TARGET_{}", env::consts::ARCH.to_uppercase());
    let runner = env::vars().find(|(name, _)| name.starts_with(&prefix) && name.ends_with("_RUNNER"));
    runner.map(|(_, runner)| runner)
}

pub fn framecheck() -> Command {
    built_program(env!("CARGO_BIN_EXE_framecheck"))
}

/// A program that was built for the same target as this one.
pub fn built_program(path: &str) -> Command {
    let runner = runner().unwrap_or_default();
    let mut words = runner.split_whitespace().chain([path]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

pub fn run<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Ran {
    Ran::of(framecheck().args(arguments))
}

/// Runs a command with `--json`, checks its status, and returns the results.
#[track_caller]
pub fn results(status: i32, command: &str, arguments: &[&str]) -> (Vec<Value>, Ran) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.json");
    let ran = Ran::of(framecheck().args([command, "--json"]).arg(&path).args(arguments)).exits(status);
    let document: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert_eq!(document["format"], 1);
    let results = document["results"].as_array().unwrap().clone();
    for (result, group) in
        results.iter().flat_map(|result| ["frames", "inlined", "values"].map(|group| (result, group)))
    {
        let sum: u64 = result[group].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum();
        assert_eq!(result["stops"], sum, "{group} does not add up in {result}");
    }
    (results, ran)
}

pub fn is_installed(tool: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(tool).is_file())
}

/// The file `name` in the folder that the link `tool` on the `PATH` leads to.
pub fn beside(tool: &str, name: &str) -> PathBuf {
    let folders = env::var_os("PATH").unwrap();
    let target = env::split_paths(&folders).find_map(|folder| folder.join(tool).canonicalize().ok());
    target.unwrap().with_file_name(name)
}

/// Trials, some of which need tools.
#[derive(Default)]
pub struct Trials {
    trials: Vec<Trial>,
    skipped: Vec<(String, String)>,
}

impl Trials {
    /// Adds a trial. If one of `tools` is missing it is skipped, or fails where
    /// `FRAMECHECK_REQUIRE_TOOLS` is set.
    pub fn add(&mut self, name: impl Into<String>, tools: &[&str], test: impl FnOnce() + Send + 'static) {
        let name = name.into();
        let missing = tools
            .iter()
            .find(|tool| !is_installed(tool))
            .map(|tool| format!("{tool} is not installed; ci/setup installs it"));
        let is_skipped = missing.is_some() && env::var_os("FRAMECHECK_REQUIRE_TOOLS").is_none();
        self.skipped.extend(missing.clone().filter(|_| is_skipped).map(|reason| (name.clone(), reason)));
        let trial = Trial::test(name, move || {
            missing.map_or(Ok(()), Err)?;
            test();
            Ok(())
        });
        self.trials.push(trial.with_ignored_flag(is_skipped));
    }

    /// Adds a trial that steps code for `arch`.
    pub fn add_for(
        &mut self,
        arch: Arch,
        name: impl Into<String>,
        tools: &[&str],
        test: impl FnOnce() + Send + 'static,
    ) {
        if arch == Arch::HOST {
            self.add(name, tools, test);
        } else if runner().is_some() {
            self.skip(name, "a cross build steps only its own architecture");
        } else if arch == Arch::X86_64 {
            self.skip(name, "x86_64 code needs an x86_64 host");
        } else {
            self.add(name, &[&[&*format!("qemu-{arch}")], tools].concat(), test);
        }
    }

    /// Lists a trial that cannot run on this kind of host.
    pub fn skip(&mut self, name: impl Into<String>, reason: &'static str) {
        let name = name.into();
        self.skipped.push((name.clone(), reason.into()));
        self.trials.push(Trial::test(name, move || Err(reason.into())).with_ignored_flag(true));
    }

    pub fn run(self) -> ! {
        let arguments = Arguments::from_args();
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for (name, reason) in self.skipped.iter().filter(|_| !arguments.list && !arguments.exact) {
            by_reason.entry(reason).or_default().push(name);
        }
        for (reason, names) in by_reason {
            eprintln!("skipping {} of these, such as {}: {reason}", names.len(), names[0]);
        }
        libtest_mimic::run(&arguments, self.trials).exit()
    }
}

/// The core, with each answer of two or more frames changed afterwards.
pub struct Spoiled<F>(Core, F);

impl<F: FnMut(&mut Answer)> Spoiled<F> {
    pub fn new(spoil: F) -> Self {
        Self(Core::default(), spoil)
    }
}

impl<F: FnMut(&mut Answer)> Unwinder for Spoiled<F> {
    fn name(&self) -> &str {
        "spoiled"
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        self.0.attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let mut answer = self.0.unwind(stop);
        if answer.frames.len() > 1 {
            self.1(&mut answer);
        }
        answer
    }
}
