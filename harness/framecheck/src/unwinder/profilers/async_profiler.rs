//! async-profiler, as a JVM's agent. It writes its stacks when the JVM exits, so each sample is
//! matched with its stop by its time.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use framecheck_recording::Stop;
use framecheck_trace::{Delivery, Guest, JavaFrame};
use nix::sys::time::TimeValLike;
use nix::time::{ClockId, clock_gettime};
use object::{Object, ObjectSymbol};
use tempfile::TempDir;

use super::jfr::{Listed, Recording};
use super::{Sampler, ended, output, without_sample};
use crate::Error;
use crate::unwinder::{About, Answer, End, Logical};

/// Its timer would first fire after eleven days of CPU time.
const OPTIONS: &str = "event=itimer,interval=1000000s,cstack=vm,clock=monotonic,jfr";
/// What its recording must confirm, since it skips an option that it does not know. No other walker
/// than `vm` tells inlined frames from the rest.
const SETTINGS: [(&str, &str); 2] = [("cstack", "vm"), ("clock", "monotonic")];
/// Its default `jstackdepth`. It leaves out older frames with no note.
const MOST_FRAMES: usize = 2048;
/// What it lists for a frame that it cannot name, which may be a method's.
const NAMELESS: [&str; 2] = ["unknown", "stale_jmethodID"];
/// Our link to its library. The JVM would split the user's path at a space or an equals sign.
const LINK: &str = "libasyncProfiler.so";

pub(super) struct AsyncProfiler {
    folder: TempDir,
    patience: Duration,
    process: u32,
    signalled_at: i64,
    /// For each stop, when it was signalled, and what came of that.
    deliveries: VecDeque<(RangeInclusive<i64>, Delivery)>,
    recording: Option<Recording>,
}

fn now() -> i64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| time.num_nanoseconds())
}

/// Whether `library` has the C interface that came with version 3.0.
fn is_async_profiler(library: &Path) -> std::io::Result<bool> {
    let mut bytes = Vec::new();
    if fs::metadata(library)?.is_file() {
        fs::File::open(library)?.read_to_end(&mut bytes)?;
    }
    Ok(object::File::parse(&*bytes).is_ok_and(|file| {
        file.architecture() == object::Architecture::X86_64
            && file.dynamic_symbols().any(|it| it.is_definition() && it.name() == Ok("asprof_execute"))
    }))
}

impl AsyncProfiler {
    pub fn new(folder: TempDir, library: &Path, patience: Duration) -> Result<Self, Error> {
        let unreadable = |error| Error::file("read async-profiler's library", library, &error);
        if !is_async_profiler(library).map_err(unreadable)? {
            let library = library.display();
            return Err(Error::Input(format!(
                "{library} is no libasyncProfiler.so for x86_64, of version 3.0 or later"
            )));
        }
        let place = folder.path().to_string_lossy();
        if place.contains(|c: char| c.is_whitespace() || "=,%'\"".contains(c)) {
            return Err(Error::Input(format!("a JVM's options cannot hold the path {place}; set TMPDIR")));
        }
        let link = folder.path().join(LINK);
        std::os::unix::fs::symlink(library.canonicalize().map_err(unreadable)?, &link)
            .map_err(|error| Error::file("write", &link, &error))?;
        Ok(Self {
            folder,
            patience,
            process: 0,
            signalled_at: 0,
            deliveries: VecDeque::new(),
            recording: None,
        })
    }

    fn read(&self) -> Result<Recording, Error> {
        // A crash or a hang has then cost it every sample, and is the verdict.
        if let Some((_, Delivery::Crashed(_) | Delivery::TimedOut)) = self.deliveries.back() {
            return Ok(Recording::default());
        }
        let recording = Recording::read(&output(&self.folder, self.process)).map_err(|error| {
            Error::Input(format!(
                "async-profiler left no whole recording ({error}); the JVM must exit on SIGTERM"
            ))
        })?;
        match SETTINGS.iter().find(|(name, value)| recording.settings.get(*name).is_none_or(|it| it != value))
        {
            Some((name, value)) => {
                Err(Error::Input(format!("this async-profiler does not support {name}={value}")))
            }
            None => Ok(recording),
        }
    }
}

fn answer(frames: &[Listed]) -> Answer {
    // A whole walk ends at the oldest Java method. Anything else is a note, such as `break_compiled`,
    // or the code in which it lost its way.
    let end = match frames.last() {
        _ if frames.len() >= MOST_FRAMES => End::Stopped("the sample is full".into()),
        Some(Listed::Other(name)) => End::Stopped(format!("it ends at {name}")),
        _ => End::Outermost,
    };
    let physical = frames.iter().filter_map(|frame| match frame {
        Listed::Java(java) => Some(Some(java.clone())),
        Listed::Inlined => None,
        Listed::Other(name) => Some(NAMELESS.contains(&&**name).then_some(JavaFrame {
            method: None,
            is_compiled: false,
            is_optional: true,
        })),
    });
    Answer { logical: Some(Logical { java: Some(physical.collect()), ..Logical::default() }), ..ended(end) }
}

impl Guest for AsyncProfiler {
    fn name(&self) -> &str {
        "async-profiler"
    }

    fn environment(&self) -> Vec<(&'static str, OsString)> {
        let folder = self.folder.path().display();
        let mut options =
            OsString::from(format!("-agentpath:{folder}/{LINK}=start,quiet,{OPTIONS},file={folder}/%p.out"));
        if let Some(others) = std::env::var_os("JAVA_TOOL_OPTIONS") {
            options.extend([" ".into(), others]);
        }
        vec![("JAVA_TOOL_OPTIONS", options)]
    }

    fn patience(&self) -> Duration {
        self.patience
    }

    fn writes_at_exit(&self) -> bool {
        true
    }

    fn before_signal(&mut self, process: u32) {
        (self.process, self.signalled_at) = (process, now());
    }

    fn after_signal(&mut self, delivery: Delivery) {
        self.deliveries.push_back((self.signalled_at..=now(), delivery));
    }
}

impl Sampler for AsyncProfiler {
    const NAMES_METHODS: bool = true;

    fn about(&self) -> About {
        let version = self.recording.as_ref().and_then(|it| it.settings.get("version").cloned());
        let given =
            format!("SIGPROF at each stop, with {OPTIONS}; it is judged on Java methods' own frames alone");
        About { version: version.unwrap_or_else(|| "unknown".into()), given }
    }

    /// The truth's reader finds out whether there is a JVM.
    fn attach(&mut self, _: &Stop<'_>) -> Result<(), Error> {
        Ok(())
    }

    fn next_answer(&mut self) -> Result<Answer, Error> {
        let recording = self.recording.take().map_or_else(|| self.read(), Ok)?;
        let samples = &self.recording.insert(recording).samples;
        let Some((window, delivery)) = self.deliveries.pop_front() else {
            return Err(Error::Harness("async-profiler was not signalled at a stop".into()));
        };
        let next = samples.get(samples.partition_point(|(time, _)| time < window.start()));
        Ok(match (next, delivery) {
            (Some((time, frames)), Delivery::Handled) if window.contains(time) => answer(frames),
            // It stops while the JVM exits, and leaves its handler installed.
            (None, Delivery::Handled) => without_sample(Delivery::Unhandled),
            _ => without_sample(delivery),
        })
    }
}
