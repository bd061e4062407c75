//! Profilers that live in the traced process.
//!
//! Each is started unmodified, with its timer silent. The stepper gives it its signal after every
//! stop, and its answers are read from the file that it writes.

mod async_profiler;
mod jfr;
mod vmprof;
mod vmprof_file;

use std::cell::RefCell;
use std::fmt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use framecheck_recording::Stop;
use framecheck_trace::{Delivery, Guest};
use tempfile::TempDir;

use self::async_profiler::AsyncProfiler;
use self::vmprof::Vmprof;
use super::{About, Answer, End, Unwinder};
use crate::Error;

/// A profiler, as `--unwinder` names it.
#[derive(Clone, Debug)]
pub enum Profiler {
    /// PyPy's own.
    Vmprof {
        /// It walks native frames first, with libunwind.
        is_native: bool,
    },
    /// async-profiler, with the path of its library.
    Async(PathBuf),
}

impl Profiler {
    /// Each form of its name, with a summary.
    pub const LISTED: [(&str, &str); 3] = [
        ("vmprof", "PyPy's own profiler, within the process; only for trace"),
        ("vmprof=native", "the same in native mode, which needs libunwind.so"),
        ("async-profiler=PATH", "your libasyncProfiler.so, within the JVM; only for trace"),
    ];

    /// The one that `text` names.
    pub fn named(text: &str) -> Option<Self> {
        match text {
            "vmprof" => Some(Self::Vmprof { is_native: false }),
            "vmprof=native" => Some(Self::Vmprof { is_native: true }),
            _ => Some(Self::Async(text.strip_prefix("async-profiler=")?.into())),
        }
    }

    /// An unwinder for one call of [`run_program`](crate::run_program). Its signal handler may take `patience`.
    ///
    /// # Errors
    /// Fails if its library is missing, or is some other file.
    pub fn start(&self, patience: Duration) -> Result<Box<dyn Unwinder>, Error> {
        let folder = tempfile::Builder::new().prefix("framecheck").tempdir();
        let folder = folder.map_err(|error| Error::file("write to", &std::env::temp_dir(), &error))?;
        Ok(match self {
            Self::Vmprof { is_native } => InProcess::boxed(Vmprof::new(folder, *is_native, patience)?),
            Self::Async(library) => InProcess::boxed(AsyncProfiler::new(folder, library, patience)?),
        })
    }
}

impl fmt::Display for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vmprof { is_native: false } => f.write_str("vmprof"),
            Self::Vmprof { is_native: true } => f.write_str("vmprof=native"),
            Self::Async(library) => write!(f, "async-profiler={}", library.display()),
        }
    }
}

/// What a trace must do for a profiler.
pub struct Hosting {
    pub(crate) guest: Rc<RefCell<dyn Guest>>,
    /// It names Java methods, which the truth must then do too.
    pub(crate) names_methods: bool,
}

/// The judge's view of a [`Guest`].
trait Sampler: Guest + 'static {
    const NAMES_METHODS: bool;

    fn about(&self) -> About;

    /// As [`Unwinder::attach`]. It fails if the process cannot be running the profiler.
    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error>;

    /// Its answer at the oldest stop for which it has given none.
    fn next_answer(&mut self) -> Result<Answer, Error>;
}

/// Shares a sampler between the judge and the stepper, which take turns.
struct InProcess<S> {
    sampler: Rc<RefCell<S>>,
    name: String,
}

impl<S: Sampler> InProcess<S> {
    fn boxed(sampler: S) -> Box<dyn Unwinder> {
        Box::new(Self { name: sampler.name().into(), sampler: Rc::new(sampler.into()) })
    }
}

impl<S: Sampler> Unwinder for InProcess<S> {
    fn name(&self) -> &str {
        &self.name
    }

    fn about(&self) -> Option<About> {
        Some(self.sampler.borrow().about())
    }

    fn hosting(&self) -> Option<Hosting> {
        Some(Hosting { guest: self.sampler.clone(), names_methods: S::NAMES_METHODS })
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        // No stepper holds it.
        if Rc::strong_count(&self.sampler) == 1 {
            let name = &self.name;
            return Err(Error::Input(format!(
                "{name} lives in a real process, so only `trace` can grade it"
            )));
        }
        self.sampler.borrow_mut().attach(stop)
    }

    fn unwind(&mut self, _: &Stop<'_>) -> Answer {
        ended(End::Unclaimed("it answers only its signal".into()))
    }

    fn submit(&mut self, _: &Stop<'_>) -> Result<Option<Answer>, Error> {
        Ok(None)
    }

    fn collect(&mut self) -> Result<Answer, Error> {
        self.sampler.borrow_mut().next_answer()
    }
}

fn ended(end: End) -> Answer {
    Answer { end, ..Answer::default() }
}

/// The answer at a stop for which the profiler has written nothing.
fn without_sample(delivery: Delivery) -> Answer {
    ended(match delivery {
        Delivery::Handled => End::Stopped("no sample".into()),
        Delivery::Blocked => End::Unclaimed("the program has blocked SIGPROF".into()),
        Delivery::Unhandled => End::Unclaimed("it is not running".into()),
        Delivery::Crashed(ending) => End::Crashed(format!("in its handler, the program {ending}")),
        Delivery::TimedOut => End::TimedOut,
    })
}

/// Where the profiler in `process` writes. The program's children inherit its environment.
fn output(folder: &TempDir, process: u32) -> PathBuf {
    folder.path().join(format!("{process}.out"))
}
