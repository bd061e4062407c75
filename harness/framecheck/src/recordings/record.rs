//! Writes a recording while its runs go on.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use framecheck_recording::file::format::{Notes, Run, Truth};
use framecheck_recording::file::{Member, Outgoing, StopWriter, Writer};
use framecheck_recording::{Arch, Process, Stop};
use framecheck_synth::Placement;
use framecheck_trace::{Era, Seen};

use super::truth::{Encoder, encode_era};
use super::wanted::{Scouts, Watched};
use crate::judge::Subject;
use crate::tables::Published;
use crate::unwinder::Logical;
use crate::{Error, Output};

/// A recording that is being written. Whatever was at its path stays whole until [`Recorder::finish`].
pub struct Recorder<'a> {
    path: &'a Path,
    writer: Mutex<Writer>,
}

impl<'a> Recorder<'a> {
    /// Starts one for `path`.
    ///
    /// # Errors
    /// Fails if that cannot be written.
    pub fn create(path: &'a Path) -> Result<Self, Error> {
        Output::check(path)?;
        Ok(Self {
            path,
            writer: Mutex::new(Writer::new().map_err(|error| Error::file("write", path, &error))?),
        })
    }

    /// The place for a run. Runs may go on side by side, and their numbers must count from 0.
    pub fn track(&self, number: usize) -> Track<'_> {
        Track { recorder: self, number, open: None }
    }

    /// Puts the file in its place.
    ///
    /// # Errors
    /// As [`Recorder::create`].
    pub fn finish(self) -> Result<(), Error> {
        let writer = self.writer.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut output = Output::create(self.path)?;
        writer.finish(&mut output).map_err(|error| Error::file("write", self.path, &error))?;
        output.finish()
    }
}

/// One run of a recording.
pub struct Track<'a> {
    recorder: &'a Recorder<'a>,
    number: usize,
    /// From the first stop on.
    open: Option<Box<Open>>,
}

struct Open {
    arch: Arch,
    traced: bool,
    stops: StopWriter,
    truth: Outgoing,
    encoder: Encoder,
    scouts: Scouts,
}

impl Open {
    fn new(number: usize, process: &Process) -> io::Result<Box<Self>> {
        let (arch, traced) = (process.arch, process.regions.is_none());
        let (stops, truth) = (StopWriter::new(number, arch)?, Outgoing::new(number, Member::Truth)?);
        Ok(Box::new(Self { arch, traced, stops, truth, encoder: Encoder::default(), scouts: Scouts::new() }))
    }
}

impl Track<'_> {
    /// Adds a stop of a case.
    pub(crate) fn add(
        &mut self,
        seen: &Seen<'_>,
        logical: &Logical,
        placed: &[Placement],
        published: Option<&Published>,
    ) -> Result<(), Error> {
        self.write(&seen.stop, |open| {
            open.stops.write(&seen.stop, published.map(|it| &it.process), &BTreeSet::new())?;
            let tables_read = published.and_then(|it| it.registers);
            open.truth.send(&Truth { tables_read, ..open.encoder.encode(seen, logical, placed) })
        })
    }

    /// Adds a stop of a real program, with all that `hear` reads of its memory.
    pub(crate) fn add_heard(
        &mut self,
        seen: Seen<'_>,
        hear: impl FnOnce(&Seen<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (stop, watched) = (seen.stop, Watched::new(seen.stop.memory));
        let seen = Seen { stop: Stop { memory: &watched, ..stop }, ..seen };
        hear(&seen)?;
        self.write(&stop, |open| {
            open.scouts.explore(&seen, &watched);
            open.stops.write(&stop, None, &watched.pages.borrow())?;
            open.truth.send(&open.encoder.encode(&seen, &Logical::default(), &[]))
        })
    }

    fn write(
        &mut self,
        stop: &Stop<'_>,
        write: impl FnOnce(&mut Open) -> io::Result<()>,
    ) -> Result<(), Error> {
        let open = self.open.take().map_or_else(|| Open::new(self.number, stop.process), Ok);
        let written = open.and_then(|open| write(self.open.insert(open)));
        written.map_err(|error| Error::file("write", self.recorder.path, &error))
    }

    /// Ends the run. `notes` has the names that a case's witness gives.
    pub(crate) fn finish(self, subject: &Subject<'_>, eras: &[Era], notes: Notes) -> Result<(), Error> {
        let Open { arch, traced, stops, truth, .. } =
            *self.open.ok_or_else(|| Error::Harness("there was no stop to record".into()))?;
        let run = Run {
            case: subject.case.into(),
            arch: arch.name().into(),
            runtime: subject.runtime.into(),
            version: subject.version.into(),
            traced,
            stops: stops.stops,
        };
        let (unmet_expects, eras) = (subject.unmet_expects.clone(), eras.iter().map(encode_era).collect());
        let add = || {
            let (mut spools, mut last) = (stops.finish()?, Outgoing::new(self.number, Member::Notes)?);
            last.send(&Notes { unmet_expects, eras, ..notes })?;
            spools.extend([truth.finish()?, last.finish()?]);
            self.recorder.writer.lock().unwrap_or_else(PoisonError::into_inner).add(self.number, run, spools)
        };
        add().map_err(|error| Error::file("write", self.recorder.path, &error))
    }
}
