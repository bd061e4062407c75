//! `--record`, `replay` and `export`.

#[allow(dead_code)]
#[path = "../real/build.rs"]
mod build;
mod damage;
mod export;
mod programs;
mod replay;
#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;

use tempfile::TempDir;

/// A folder for one trial's files.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}

/// A recording in format 1, or the results of the run that made it. Neither may ever be made again.
fn kept(extension: &str) -> PathBuf {
    support::root().join("harness/framecheck/tests/recordings/format-1").with_extension(extension)
}

fn main() {
    let mut trials = support::Trials::default();
    replay::add(&mut trials);
    damage::add(&mut trials);
    export::add(&mut trials);
    programs::add(&mut trials);
    trials.run()
}
