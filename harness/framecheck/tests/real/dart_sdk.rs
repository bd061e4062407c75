//! The Dart SDKs that `ci/setup` installs, and the programs in `cases/real/dart`.

use std::process::Command;

use framecheck_recording::Arch;

use crate::build::{Build, HOST_BUILD, source};
use crate::support::{Ran, Trials, beside, is_thorough, runner};

/// An SDK, whose `dart` is on the `PATH` as `dart-VERSION`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Sdk(pub &'static str);

impl Sdk {
    pub const OLD: Self = Self("2.18");
    pub const NEW: Self = Self("3.12");

    fn command(self) -> String {
        format!("dart-{}", self.0)
    }

    /// The path of a file in its `bin` folder.
    pub fn tool(self, name: &str) -> String {
        beside(&self.command(), name).display().to_string()
    }

    /// Adds a trial that needs this SDK.
    pub fn add(self, trials: &mut Trials, name: &str, test: impl FnOnce(Self) + Send + 'static) {
        let name = format!("x86_64::dart{}::{name}", self.0);
        if runner().is_some() {
            trials.skip(name, HOST_BUILD);
        } else if Arch::HOST != Arch::X86_64 {
            trials.skip(name, "ci/setup installs Dart only on x86_64");
        } else if self == Self::NEW || is_thorough() {
            trials.add(name, &[&self.command()], move || test(self));
        } else {
            trials.skip(name, "Dart 2.18 runs only if FRAMECHECK_ALL_VERSIONS is set");
        }
    }

    /// Runs `dart compile` for this `kind` of output. With `CI` set the tool sends no
    /// analytics, and it keeps its settings in a folder that is thrown away.
    pub fn compile(self, build: &Build, kind: &str, name: &str) -> String {
        let (mut command, output) = (Command::new(self.tool("dart")), build.path(name));
        command.envs([("CI", "true"), ("DART_SUPPRESS_ANALYTICS", "true"), ("HOME", &build.path(""))]);
        Ran::of(command.args(["compile", kind, &source(&format!("dart/{name}.dart")), "-o", &output]))
            .exits(0);
        output
    }

    /// Compiles a snapshot in two steps, so that `gen_snapshot` can be given `flags`.
    pub fn snapshot_with(self, build: &Build, name: &str, flags: &[&str]) -> String {
        let (kernel, output) = (build.path("kernel.dill"), build.path(name));
        let [runtime, front_end] = match self {
            Self::NEW => ["dartaotruntime", "snapshots/gen_kernel_aot.dart.snapshot"],
            _ => ["dart", "snapshots/gen_kernel.dart.snapshot"],
        };
        let platform =
            if self == Self::NEW { "vm_platform_product.dill" } else { "vm_platform_strong_product.dill" };
        let mut command = Command::new(self.tool(runtime));
        command.arg(self.tool(front_end)).args([
            "--aot",
            "--platform",
            &self.tool(&format!("../lib/_internal/{platform}")),
        ]);
        Ran::of(command.args(["-o", &kernel, &source(&format!("dart/{name}.dart"))])).exits(0);
        let mut command = Command::new(self.tool("utils/gen_snapshot"));
        Ran::of(
            command.args(["--snapshot-kind=app-aot-elf", &format!("--elf={output}")]).args(flags).arg(kernel),
        )
        .exits(0);
        output
    }
}
