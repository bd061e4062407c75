//! Compiles the programs in `cases/real`.

use std::process::Command;

use framecheck_recording::Arch;
use tempfile::TempDir;

use crate::support::{Ran, root, runner};

pub const LLC: &str = "llc-19";

/// Why a cross build leaves out what needs LLVM's tools.
pub const HOST_BUILD: &str = "the host's build runs these for every architecture";

/// The programs of the LLVM corpus that run, as the modules of each.
pub const RUNNABLE: [&[&str]; 8] = [
    &["04_statepoint_gc"],
    &["05_deopt_inline"],
    &["06_fixed_frames"],
    &["07_shrinkwrap_tail"],
    &["08_dynamic_realign"],
    &["09_probes"],
    &["10_stack_args"],
    &["11_multi_a", "12_multi_b"],
];

/// A folder to build in, for one architecture.
pub struct Build {
    arch: Arch,
    folder: TempDir,
}

pub fn source(path: &str) -> String {
    root().join("cases/real").join(path).display().to_string()
}

/// The C compiler for `arch`.
pub fn cc(arch: Arch) -> &'static str {
    match arch {
        _ if arch == Arch::HOST && runner().is_none() => "cc",
        Arch::X86_64 => "x86_64-linux-gnu-gcc",
        Arch::Aarch64 => "aarch64-linux-gnu-gcc",
        Arch::Arm => "arm-linux-gnueabihf-gcc",
    }
}

impl Build {
    pub fn new(arch: Arch) -> Self {
        Self { arch, folder: tempfile::tempdir().unwrap() }
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Runs `tool` with `-o` and a file called `name`, and returns that file.
    pub fn make(&self, name: &str, tool: &str, arguments: &[&str]) -> String {
        let path = self.path(name);
        Ran::of(Command::new(tool).args(arguments).args(["-o", &path])).exits(0);
        path
    }

    pub fn llc(&self, module: &str, flags: &[&str]) -> String {
        let (triple, source) =
            (format!("-mtriple={}", self.arch.gnu_triple()), source(&format!("llvm/{module}.ll")));
        self.make(
            &format!("{module}.o"),
            LLC,
            &[&[&triple, "-relocation-model=pic", "-filetype=obj", &source], flags].concat(),
        )
    }

    /// Links corpus modules with their driver. GlobalISel, aarch64's default at
    /// -O0, would drop the record of a plain call with a deopt bundle.
    pub fn corpus(&self, modules: &[&str], level: &str, link_flags: &[&str]) -> String {
        let mut inputs: Vec<_> =
            modules.iter().map(|module| self.llc(module, &[level, "-global-isel=0"])).collect();
        inputs.push(source("llvm/main.c"));
        let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
        self.make("program", cc(self.arch), &[&["-O1"], link_flags, &inputs].concat())
    }

    /// Compiles a program of `cases/real/c`.
    pub fn c(&self, name: &str, flags: &[&str]) -> String {
        self.make(
            "program",
            cc(self.arch),
            &[&[&*source(&format!("c/{name}.c")), "-pthread"], flags].concat(),
        )
    }
}
