//! Opens a recording, and grades unwinders on its runs.

use std::io;
use std::path::{Path, PathBuf};

use framecheck_recording::Arch;
use framecheck_recording::file::format::{Notes, Run};
use framecheck_recording::file::{Archive, Member, StopReader, damaged, require};
use framecheck_trace::{Era, Handover, Seen};

use super::truth::{Decoder, decode_era};
use crate::judge::{Judge, Subject};
use crate::names::Names;
use crate::tables::Published;
use crate::unwinder::Unwinder;
use crate::{Error, Outcome, printable};

/// One case in one dialect on one architecture, or one trace.
#[derive(Clone, Debug)]
pub struct RecordedRun {
    pub(super) number: usize,
    /// The case's name, or the program's.
    pub case: String,
    /// The instruction set.
    pub arch: Arch,
    /// The runtime.
    pub runtime: String,
    /// Its version, or `unknown`.
    pub version: String,
    /// It is of a real program.
    pub traced: bool,
    /// How many stops it has.
    pub stops: u64,
}

/// A file that a [`Recorder`](super::Recorder) has written.
pub struct Recording {
    path: PathBuf,
    pub(super) archive: Archive,
    runs: Vec<RecordedRun>,
}

/// What the truth says of a whole run.
pub(super) struct Known {
    notes: Notes,
    pub eras: Vec<Era>,
}

impl Known {
    pub fn function(&self, id: u64) -> Option<String> {
        self.notes.functions.get(&id).map(|name| printable(name))
    }

    pub fn teach(&self, names: &mut Names) {
        names.learn_pieces(
            self.notes.names.iter().map(|((start, end), name)| (*start..*end, printable(name))),
        );
    }
}

impl Recording {
    /// Whether the file at `path` starts as one does.
    pub fn is_at(path: &Path) -> bool {
        Archive::is_at(path)
    }

    /// Opens one, and checks the runs that are `wanted` for damage. It leaves out the others.
    ///
    /// # Errors
    /// Says what is wrong with the file.
    pub fn open(path: &Path, wanted: impl Fn(&RecordedRun) -> bool) -> Result<Self, Error> {
        let listed = |(number, Run { case, arch, runtime, version, traced, stops })| {
            let arch = Arch::ALL.into_iter().find(|known| known.name() == arch);
            let arch = arch.ok_or_else(|| damaged("an architecture is unknown"))?;
            require(stops > 0, "a run has no stops")?;
            Ok(RecordedRun { number, case, arch, runtime, version, traced, stops })
        };
        let open = || {
            let (mut archive, runs) = Archive::open(path)?;
            let mut runs: Vec<_> = runs.into_iter().enumerate().map(listed).collect::<io::Result<_>>()?;
            runs.retain(wanted);
            archive.verify(|number| runs.binary_search_by_key(&number, |run| run.number).is_ok())?;
            Ok(Self { path: path.into(), archive, runs })
        };
        open().map_err(|error| Error::file("read", path, &error))
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The runs that were wanted, in the order of the original command.
    pub fn runs(&self) -> &[RecordedRun] {
        &self.runs
    }

    pub(super) fn unreadable(&self, error: io::Error) -> Error {
        Error::file("read", &self.path, &error)
    }

    /// The truth of `run`, unless it has been taken out. `archive` is a clone of this one's.
    pub(super) fn truth<'a>(
        archive: &'a mut Archive,
        run: &RecordedRun,
    ) -> io::Result<Option<(Known, Decoder<'a>)>> {
        if !archive.has(run.number, Member::Truth) {
            return Ok(None);
        }
        let notes: Notes = archive.messages(run.number, Member::Notes)?.receive()?;
        let eras = Vec::from_iter(notes.eras.iter().map(decode_era));
        let decoder = Decoder::new(archive.messages(run.number, Member::Truth)?, eras.len());
        Ok(Some((Known { notes, eras }, decoder)))
    }

    /// Grades `unwinders` on one of its runs, and returns an outcome for each. `on_stop` is
    /// called at each stop, to show progress.
    ///
    /// # Errors
    /// Fails if the run breaks the format or has no truth, or if an unwinder cannot take it.
    pub fn replay(
        &self,
        run: &RecordedRun,
        unwinders: &mut [Box<dyn Unwinder>],
        on_stop: &dyn Fn(),
    ) -> Result<Vec<Outcome>, Error> {
        let ([one, other], unreadable) =
            (&mut [(); 2].map(|()| self.archive.clone()), |it| self.unreadable(it));
        let mut stops = StopReader::new(one, run.number, run.arch).map_err(unreadable)?;
        let (known, mut truth) = Self::truth(other, run).map_err(unreadable)?.ok_or_else(|| {
            let path = self.path.display();
            Error::Input(format!("{path} has no truth to grade by; `export` can still take its stops"))
        })?;
        let mut judge = Judge::new(unwinders, Handover::HINDSIGHT);
        judge.misses = stops.memory.misses.clone();
        known.teach(&mut judge.names);
        for _ in 0..run.stops {
            let told = stops.advance().and_then(|()| truth.next()).map_err(unreadable)?;
            let (stack, own_sp, handover, path) = (&told.stack, told.own_sp, told.handover, told.path);
            let seen = Seen {
                stop: stops.stop(),
                own_sp,
                own_sp_frame: told.own_sp_frame,
                stack,
                handover,
                event: None,
                path,
            };
            let published =
                stops.tables.clone().map(|process| Published { process, registers: told.tables_read });
            judge.names.placed = told.placed;
            told.event.iter().for_each(|event| judge.count(event));
            judge.hear(&seen, told.logical, published.as_ref())?;
            on_stop();
        }
        stops.finish().and_then(|()| truth.messages.finish()).map_err(unreadable)?;
        let subject = Subject {
            case: &run.case,
            runtime: &run.runtime,
            version: &run.version,
            unmet_expects: known.notes.unmet_expects.clone(),
            functions: &|id| known.function(id),
        };
        Ok(judge.finish(&known.eras, &subject)?.into_iter().map(|(outcome, _)| outcome).collect())
    }
}
