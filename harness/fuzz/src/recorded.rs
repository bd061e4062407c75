//! Short recordings, and replaying them as the command does.

use std::hint::black_box;
use std::path::Path;

use framecheck::unwinder::Unwinder;
use framecheck::{Job, Recorder, Recording, Track, record_case, report};
use framecheck_recording::Arch;
use framecheck_synth::{Case, DIALECTS};
use tempfile::NamedTempFile;

/// A recording of the one run that `run` makes.
pub fn record(run: impl FnOnce(Track<'_>)) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let recorder = Recorder::create(file.path()).unwrap();
    run(recorder.track(0));
    recorder.finish().unwrap();
    file
}

/// A recording of `case` in the newest dialect of `runtime`.
pub fn record_on_host(runtime: &str, case: &Case) -> NamedTempFile {
    let dialect = DIALECTS.iter().rfind(|dialect| dialect.runtime == runtime).unwrap();
    let job = Job { name: "seed", case, arch: Arch::HOST, dialect, detailed: false };
    record(|track| _ = record_case(job, &mut [], Some(track), &|| {}).unwrap())
}

/// Grades `unwinder` on the first run at `path` and words the reports. Returns the recording if it opens.
pub fn replay(path: &Path, unwinder: impl Unwinder + 'static) -> Option<Recording> {
    let recording = Recording::open(path, |_| true).ok()?;
    if let Ok(outcomes) = recording.replay(recording.runs().first()?, &mut [Box::new(unwinder)], &|| {}) {
        black_box((report::summary(&outcomes).to_string(), report::junit(&outcomes)));
        black_box(report::failures(&outcomes, true, &|_, _| String::new()).to_string());
    }
    Some(recording)
}
