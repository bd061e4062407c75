//! `framecheck inspect`.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use clap::Args;
use framecheck::unwinder::Core;
use framecheck::{Error, report};
use framecheck_dart::{Snapshot, appended_snapshot};
use framecheck_llvm::{Printout, load, parse};
use framecheck_native::Symbols;

use super::options::RecordKinds;
use super::output::print;

/// The most bytes that are read.
const LARGEST: u64 = 8 << 30;

#[derive(Args)]
pub struct Inspect {
    /// An ELF object, executable or library, the bytes of a .llvm_stackmaps
    /// section, or a Dart AOT snapshot or compiled program
    file: PathBuf,
    #[command(flatten)]
    kinds: RecordKinds,
}

impl Inspect {
    pub fn execute(self) -> Result<(), Error> {
        let bad = |cause: &dyn Display| Error::Input(format!("{}: {cause}", self.file.display()));
        let unreadable = |error| Error::file("read", &self.file, &error);
        let (mut file, mut bytes) = (File::open(&self.file).map_err(unreadable)?, Vec::new());
        file.by_ref().take(4).read_to_end(&mut bytes).map_err(unreadable)?;
        let is_elf = bytes == object::elf::ELFMAG;
        match parse(&bytes) {
            // The first field is the version, so anything else fails there.
            Err(error) if !is_elf && error.offset == 0 => {
                return Err(bad(&format_args!("neither an ELF file nor a usable section: {error}")));
            }
            _ => file.take(LARGEST).read_to_end(&mut bytes).map_err(unreadable)?,
        };
        if bytes.len() as u64 > LARGEST {
            return Err(bad(&format_args!("a file may have at most {} GiB", LARGEST >> 30)));
        }
        let kinds = Core::kinds(&self.kinds.kind);
        if !is_elf {
            return print(Printout::of_section(&parse(&bytes).map_err(|error| bad(&error))?, &kinds));
        }
        let inner = appended_snapshot(&bytes).unwrap_or(&bytes);
        if let Some(snapshot) = Snapshot::parse(inner, 0).map_err(|error| bad(&error))? {
            let file = object::File::parse(inner).map_err(|error| bad(&error))?;
            return print(report::dart_tables(&snapshot, &Symbols::read(&file, 0)));
        }
        let loaded = load(&bytes).map_err(|error| bad(&error))?;
        if loaded.maps.is_empty() {
            return Err(bad(
                &"it is no Dart snapshot, and there is no .llvm_stackmaps section; linking with --gc-sections drops it",
            ));
        }
        print(Printout::of_file(&loaded, &kinds))
    }
}
