//! vmprof, which is a part of PyPy. Its handler writes each sample at once.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::time::Duration;

use framecheck_pypy::PyPy;
use framecheck_recording::Stop;
use framecheck_trace::{Delivery, Guest};
use tempfile::TempDir;

use super::vmprof_file::{Records, Sample};
use super::{Sampler, ended, output, without_sample};
use crate::Error;
use crate::unwinder::{About, Answer, Called, End, Logical};

const STARTER: &str = include_str!("sitecustomize.py");

pub(super) struct Vmprof {
    folder: TempDir,
    is_native: bool,
    patience: Duration,
    version: String,
    /// As of the latest change in the loaded files.
    has_libunwind: bool,
    file: Option<File>,
    records: Records,
    answers: VecDeque<Answer>,
    failure: Option<Error>,
}

impl Vmprof {
    pub fn new(folder: TempDir, is_native: bool, patience: Duration) -> Result<Self, Error> {
        let starter = folder.path().join("sitecustomize.py");
        fs::write(&starter, STARTER).map_err(|error| Error::file("write", &starter, &error))?;
        let (version, file, records, answers, failure) = Default::default();
        Ok(Self {
            folder,
            is_native,
            patience,
            version,
            has_libunwind: false,
            file,
            records,
            answers,
            failure,
        })
    }

    /// The last sample that has been written since the last call.
    fn catch_up(&mut self) -> Option<Sample> {
        let mut more = Vec::new();
        let read = self.file.as_mut()?.read_to_end(&mut more).map_err(|error| error.to_string());
        let sample = read
            .and_then(|_| self.records.read(&more).map_err(|marker| format!("record {marker} is unknown")));
        sample.unwrap_or_else(|why| {
            (self.file, self.failure) =
                (None, Some(Error::Harness(format!("cannot read vmprof's profile: {why}"))));
            None
        })
    }
}

fn answer(sample: Sample) -> Answer {
    if sample.is_full {
        return ended(End::Stopped("the sample is full".into()));
    }
    let path = sample.functions.into_iter().map(|function| Called { function, frame: None }).collect();
    // It lists a function twice where the JIT has taken over a call, and its reader merges the two.
    let logical = Logical { path: Some(path), is_path_merged: true, ..Logical::default() };
    Answer { logical: Some(logical), ..ended(End::Unclaimed("it gives no machine frames".into())) }
}

impl Guest for Vmprof {
    fn name(&self) -> &str {
        if self.is_native { "vmprof-native" } else { "vmprof" }
    }

    fn environment(&self) -> Vec<(&'static str, OsString)> {
        let mut path = OsString::from(self.folder.path());
        if let Some(others) = std::env::var_os("PYTHONPATH").filter(|others| !others.is_empty()) {
            path.extend([":".into(), others]);
        }
        vec![("PYTHONPATH", path), ("FRAMECHECK_VMPROF_NATIVE", u8::from(self.is_native).to_string().into())]
    }

    fn patience(&self) -> Duration {
        self.patience
    }

    fn writes_at_exit(&self) -> bool {
        false
    }

    fn before_signal(&mut self, process: u32) {
        if self.file.is_none() && self.failure.is_none() {
            self.file = File::open(output(&self.folder, process)).ok();
        }
        self.catch_up();
    }

    fn after_signal(&mut self, delivery: Delivery) {
        let answer = match (self.catch_up(), delivery) {
            (Some(sample), Delivery::Handled) => answer(sample),
            // The handler is serving a profile of the program's own.
            (None, Delivery::Handled) if !self.records.is_open => without_sample(Delivery::Unhandled),
            _ => without_sample(delivery),
        };
        // vmprof would go on in the other mode.
        if self.is_native && !self.has_libunwind && answer.logical.is_some() {
            let why = "vmprof=native needs libunwind.so, which Debian has in libunwind-dev";
            self.failure = Some(Error::Input(why.into()));
        }
        self.answers.push_back(answer);
    }
}

impl Sampler for Vmprof {
    const NAMES_METHODS: bool = false;

    fn about(&self) -> About {
        let mode = if self.is_native { "on" } else { "off" };
        let given = format!(
            "SIGPROF at each stop, with native mode {mode}; it is judged on a published call path alone"
        );
        About { version: format!("that of PyPy {}", self.version), given }
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        let modules = &stop.process.modules;
        self.has_libunwind = modules.iter().any(|module| module.name.starts_with("libunwind"));
        if self.version.is_empty() {
            let pypy = modules.iter().find_map(|module| PyPy::attach(&module.file, module.bias).ok()?);
            let pypy = pypy
                .ok_or_else(|| Error::Input("vmprof needs PyPy, and the program has not loaded it".into()))?;
            self.version = pypy.version().unwrap_or("unknown").into();
        }
        Ok(())
    }

    fn next_answer(&mut self) -> Result<Answer, Error> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.answers.pop_front().ok_or_else(|| Error::Harness("vmprof was not signalled at a stop".into()))
    }
}
