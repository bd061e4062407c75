//! The JDKs that `ci/setup` installs, and the programs in `cases/real/java`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use framecheck_recording::Arch;

use crate::build::{Build, HOST_BUILD, cc, source};
use crate::support::{Ran, Trials, beside, is_thorough, runner};

/// Compiles the workloads for every JDK, and is the one with the C headers for ARM.
const COMPILER: Jdk = Jdk { version: 17, arch: Arch::HOST };

/// A JDK, whose launcher is on the `PATH` as `java-VERSION` or `java-VERSION-ARCH`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Jdk {
    pub version: u32,
    pub arch: Arch,
}

impl Jdk {
    /// Those that run on this machine without an emulator.
    pub fn native() -> [Self; 5] {
        [8, 11, 17, 21, 25].map(|version| Self { version, arch: Arch::HOST })
    }

    pub fn emulated() -> impl Iterator<Item = Self> {
        [Arch::Aarch64, Arch::Arm]
            .into_iter()
            .filter(|arch| *arch != Arch::HOST)
            .map(|arch| Self { version: 17, arch })
    }

    fn command(self) -> String {
        let suffix = if self.arch == Arch::HOST { String::new() } else { format!("-{}", self.arch) };
        format!("java-{}{suffix}", self.version)
    }

    /// The path of one of its programs.
    pub fn tool(self, name: &str) -> PathBuf {
        beside(&self.command(), name)
    }

    /// Adds a trial that needs this JDK.
    pub fn add(self, trials: &mut Trials, name: &str, test: impl FnOnce() + Send + 'static) {
        let name = format!("{}::jdk{}::{name}", self.arch, self.version);
        if runner().is_some() {
            trials.skip(name, HOST_BUILD);
        } else if is_thorough() || (self.arch == Arch::HOST && [17, 25].contains(&self.version)) {
            trials.add_for(self.arch, name, &[&self.command(), &COMPILER.command(), cc(self.arch)], test);
        } else {
            trials.skip(
                name,
                "other JDKs than the host's 17 and 25 run only if FRAMECHECK_ALL_VERSIONS is set",
            );
        }
    }
}

/// Compiles the class `name` and those that it uses, and returns their folder.
pub fn classes(build: &Build, names: &[&str]) -> String {
    let folder = build.path("classes");
    fs::create_dir(&folder).unwrap();
    let sources = names.iter().map(|name| source(&format!("java/{name}.java")));
    let mut javac = Command::new(COMPILER.tool("javac"));
    javac.args(["-J-XX:TieredStopAtLevel=1", "-encoding", "UTF-8", "--release", "8", "-d", &folder]);
    Ran::of(javac.args(["-sourcepath", &source("java")]).args(sources)).exits(0);
    folder
}

/// Compiles a C library that the JVM is to load.
pub fn library(build: &Build, arch: Arch, name: &str) -> String {
    let include = COMPILER.tool("../include").display().to_string();
    let flags = ["-shared", "-fPIC", "-O2", &format!("-I{include}"), &format!("-I{include}/linux")];
    build.make(&format!("{name}.so"), cc(arch), &[&flags[..], &[&source(&format!("java/{name}.c"))]].concat())
}
