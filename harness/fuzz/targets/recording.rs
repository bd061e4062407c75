//! Recordings: opened, replayed and exported.
//!
//! An input's first byte chooses a member of a short recording, and the rest takes its place, with
//! a true checksum. An input that starts as a ZIP archive is the whole file.

#![no_main]

use std::fs::{self, File, Permissions};
use std::io::{Cursor, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::LazyLock;

use framecheck::record_program;
use framecheck::unwinder::Core;
use framecheck_fuzz::{built_in, record, record_on_host, replay, sow};
use framecheck_recording::Arch;
use framecheck_synth::{Case, DIALECTS};
use framecheck_trace::{Launch, Start};
use tempfile::{NamedTempFile, TempDir};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const SIGNATURE: &[u8] = b"PK\x03\x04";
/// Exporting waits for the disk, so only inputs with this bit in their first byte do it.
const EXPORT: u8 = 0x80;

struct Member {
    /// The number of its recording.
    of: usize,
    name: String,
    bytes: Vec<u8>,
}

static MEMBERS: LazyLock<Vec<Member>> = LazyLock::new(|| {
    let short = Case::parse("seed", "fn main { inline a { call f } }\nfn f { work 1 }").unwrap();
    let recordings =
        [record_on_host("llvm", &short), record_on_host("pypy", &short), trace(&built_in("frames/leaf"))];
    sow("archive", [fs::read(recordings[0].path()).unwrap()]);
    let mut members = Vec::new();
    for (of, recording) in recordings.iter().enumerate() {
        let mut zip = ZipArchive::new(File::open(recording.path()).unwrap()).unwrap();
        for index in 0..zip.len() {
            let (mut file, mut bytes) = (zip.by_index(index).unwrap(), Vec::new());
            file.read_to_end(&mut bytes).unwrap();
            members.push(Member { of, name: file.name().unwrap().into(), bytes });
        }
    }
    members
});

/// A recording of an image that is traced as a real program is, from within a call.
fn trace(case: &Case) -> NamedTempFile {
    let folder = TempDir::new().unwrap();
    let program = folder.path().join("program");
    fs::write(&program, DIALECTS[0].build(case, Arch::HOST).unwrap().image.executable).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o700)).unwrap();
    let (program, start) = (program.into(), Start::Function("leaf".into()));
    let launch = Launch { program, arguments: Vec::new(), start, stops: 12, record_kinds: Vec::new() };
    record(|track| _ = record_program(&launch, &mut [], Some(track), &|| {}).unwrap())
}

fn archive(replaced: &Member, bytes: &[u8]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for member in MEMBERS.iter().filter(|member| member.of == replaced.of) {
        zip.start_file(&*member.name, stored).unwrap();
        zip.write_all(if member.name == replaced.name { bytes } else { &member.bytes }).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    MEMBERS
        .iter()
        .zip(0..)
        .flat_map(|(it, number)| [number, number | EXPORT].map(|n| [&[n], &*it.bytes].concat()))
}

libfuzzer_sys::fuzz_target!(init: sow("member", seeds()), |input: &[u8]| {
    let Some((choice, bytes)) = input.split_first() else { return };
    let mut file = NamedTempFile::new().unwrap();
    let member = &MEMBERS[usize::from(choice & !EXPORT) % MEMBERS.len()];
    file.write_all(&if input.starts_with(SIGNATURE) { input.into() } else { archive(member, bytes) }).unwrap();
    if let Some(recording) = replay(file.path(), Core::default()).filter(|_| choice & EXPORT != 0) {
        let run = &recording.runs()[0];
        drop(recording.export(run, run.stops.min(3), TempDir::new().unwrap().path()));
    }
});
