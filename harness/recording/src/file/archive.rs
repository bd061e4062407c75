//! The container: a ZIP archive with a manifest, and a few members for each run.
//!
//! ZIP takes one member at a time, and runs are made side by side. So each member is compressed
//! into a temporary file first, and copied when its run has ended.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::format::{FORMAT, LARGEST_MESSAGE, Manifest, Run};
use super::{Incoming, damaged, require};

const MANIFEST: &str = "recording.json";
const SIGNATURE: [u8; 4] = *b"PK\x03\x04";

/// A part of one run.
#[derive(Clone, Copy, Debug)]
pub enum Member {
    /// Its [`Item`](super::format::Item)s.
    Stops,
    /// An ELF file, by its number.
    File(usize),
    /// Its [`Truth`](super::format::Truth) at each stop.
    Truth,
    /// Its [`Notes`](super::format::Notes).
    Notes,
}

impl Member {
    fn name(self, run: usize) -> String {
        match self {
            Self::Stops => format!("stops/{run}/stream"),
            Self::File(number) => format!("stops/{run}/file-{number}"),
            Self::Truth => format!("truth/{run}/stream"),
            Self::Notes => format!("truth/{run}/notes"),
        }
    }
}

/// Members that wait, compressed, for their run to end. It writes to the latest.
pub struct Spool(ZipWriter<File>);

impl Spool {
    pub(super) fn new() -> io::Result<Self> {
        let folder = std::env::temp_dir();
        let named = |error: io::Error| {
            io::Error::other(format!("no temporary file in {}: {}", folder.display(), error.kind()))
        };
        tempfile::tempfile_in(&folder).map(|file| Self(ZipWriter::new(file))).map_err(named)
    }

    pub(super) fn start(&mut self, run: usize, member: Member) -> io::Result<()> {
        Ok(self.0.start_file(member.name(run), SimpleFileOptions::default().large_file(true))?)
    }

    pub(super) fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }
}

/// Gathers a recording's runs in a file that has no name, so that an interruption leaves nothing behind.
pub struct Writer {
    all: Spool,
    runs: BTreeMap<usize, Run>,
}

impl Writer {
    /// Starts one.
    ///
    /// # Errors
    /// Fails if there can be no temporary file.
    pub fn new() -> io::Result<Self> {
        Ok(Self { all: Spool::new()?, runs: BTreeMap::new() })
    }

    /// Adds a run. They may come in any order, but in the end their numbers must count from 0.
    ///
    /// # Errors
    /// Fails if it cannot be written.
    pub fn add(&mut self, number: usize, run: Run, spools: Vec<Spool>) -> io::Result<()> {
        self.runs.insert(number, run);
        spools
            .into_iter()
            .try_for_each(|spool| Ok(self.all.0.merge_archive(spool.0.finish_into_readable()?)?))
    }

    /// Adds the manifest, and copies the whole to `output`.
    ///
    /// # Errors
    /// Fails if it cannot be written.
    pub fn finish(self, output: &mut impl Write) -> io::Result<()> {
        let (Spool(mut zip), written_by) =
            (self.all, concat!("framecheck ", env!("CARGO_PKG_VERSION")).into());
        let manifest = Manifest { format: FORMAT, written_by, runs: self.runs.into_values().collect() };
        zip.start_file(MANIFEST, SimpleFileOptions::default())?;
        zip.write_all(&serde_json::to_vec_pretty(&manifest)?)?;
        let mut file = zip.finish()?;
        file.rewind()?;
        io::copy(&mut file, output).map(drop)
    }
}

/// A place in a file that several threads read.
#[derive(Clone)]
struct Cursor {
    file: Arc<File>,
    position: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.position).inspect(|length| self.position += *length as u64)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.file.metadata()?.len().checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// A recording that is being read. Each clone can read one member at a time.
#[derive(Clone)]
pub struct Archive(ZipArchive<Cursor>);

fn foreign(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is no recording: {why}"))
}

impl Archive {
    /// Whether the file at `path` starts as a recording does.
    pub fn is_at(path: &Path) -> bool {
        path.is_file() && File::open(path).is_ok_and(|file| has_signature(&file))
    }

    /// Opens the recording at `path`, and lists its runs.
    ///
    /// # Errors
    /// Fails if it is unreadable, no recording, cut short, or in a newer format.
    pub fn open(path: &Path) -> io::Result<(Self, Vec<Run>)> {
        #[derive(Deserialize)]
        struct Opening {
            format: u64,
        }
        // Opening a pipe would wait for its writer.
        if !path.metadata()?.is_file() {
            return Err(foreign("it is not a regular file"));
        }
        let file = Arc::new(File::open(path)?);
        if !has_signature(&file) {
            return Err(foreign("it is not a ZIP archive"));
        }
        let zip = ZipArchive::new(Cursor { file, position: 0 });
        let mut this = Self(zip.map_err(|error| damaged(format_args!("it may be cut short ({error})")))?);
        this.0.index_for_name(MANIFEST).ok_or_else(|| foreign(&format!("it has no {MANIFEST}")))?;
        let text = this.read_named(MANIFEST, LARGEST_MESSAGE)?;
        let bad = |error| damaged(format_args!("{MANIFEST}: {error}"));
        match serde_json::from_slice(&text).map_err(bad)? {
            Opening { format: FORMAT } => {
                Ok((this, serde_json::from_slice::<Manifest>(&text).map_err(bad)?.runs))
            }
            Opening { format } => Err(io::Error::other(format!(
                "its format is {format}, and this release of framecheck reads only {FORMAT}"
            ))),
        }
    }

    /// Compares the members of each run that `is_wanted` with their checksums. Reading a member
    /// does that only at its end, by when its damage would have been acted on.
    ///
    /// # Errors
    /// Names the first that differs.
    pub fn verify(&mut self, is_wanted: impl Fn(usize) -> bool) -> io::Result<()> {
        let has_run =
            |name: &str| name.split('/').nth(1).and_then(|it| it.parse().ok()).is_some_and(&is_wanted);
        let names = self.0.file_names().filter_map(Result::ok).filter(|name| has_run(name));
        for name in Vec::from_iter(names.map(String::from)) {
            let copied = io::copy(&mut self.open_named(&name)?, &mut io::sink());
            copied.map_err(|error| damaged(format_args!("{name}: {error}")))?;
        }
        Ok(())
    }

    /// Whether it has that member.
    pub fn has(&self, run: usize, member: Member) -> bool {
        self.0.index_for_name(&member.name(run)).is_some()
    }

    /// The messages in a member.
    ///
    /// # Errors
    /// Fails if it is missing.
    pub fn messages(&mut self, run: usize, member: Member) -> io::Result<Incoming<'_>> {
        self.open_named(&member.name(run)).map(Incoming::new)
    }

    pub(super) fn read(&mut self, run: usize, member: Member, largest: u64) -> io::Result<Vec<u8>> {
        self.read_named(&member.name(run), largest)
    }

    fn read_named(&mut self, name: &str, largest: u64) -> io::Result<Vec<u8>> {
        let (member, mut bytes) = (self.open_named(name)?, Vec::new());
        let size = member.size();
        require(size <= largest, &format!("{name} is too large"))?;
        let read = member.take(size + 1).read_to_end(&mut bytes);
        let length = read.map_err(|error| damaged(format_args!("{name}: {error}")))?;
        require(length as u64 == size, &format!("{name} has the wrong length")).map(|()| bytes)
    }

    fn open_named(&mut self, name: &str) -> io::Result<zip::read::ZipFile<'_, Cursor>> {
        self.0.by_name(name).map_err(|error| match error {
            ZipError::FileNotFound => damaged(format_args!("it lacks {name}")),
            error => damaged(format_args!("{name}: {error}")),
        })
    }
}

fn has_signature(file: &File) -> bool {
    let mut start = [0; SIGNATURE.len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == SIGNATURE
}
