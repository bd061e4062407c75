//! `framecheck export`.

use std::path::{Path, PathBuf};

use clap::Args;
use framecheck::{Error, Expected, Exported, Job, Recorder, Recording, find_cases, printable, record_case};
use framecheck_recording::Arch;
use framecheck_synth::DIALECTS;

use super::output::{applicable, print, progress, quoted};
use super::replay::Selection;

/// Runs that are named when there are too many, and frames that are printed.
const LISTED: usize = 12;

#[derive(Args)]
pub struct Export {
    /// A recording, a case file, or the name of a built-in case
    #[arg(value_name = "CASE-OR-RECORDING")]
    source: PathBuf,
    /// Where to write the core, its files and expected.json
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The stop, counted from 1 as a failure's `first_stop` is
    #[arg(long, value_name = "N")]
    stop: u64,
    #[command(flatten)]
    selection: Selection,
}

impl Export {
    pub fn execute(self) -> Result<u8, Error> {
        let recording =
            if Recording::is_at(&self.source) { self.selection.open(&self.source)? } else { self.record()? };
        let run = self.only(recording.runs(), |it| title(&it.case, it.arch, &it.runtime, &it.version))?;
        let Exported { program, expected } = recording.export(run, self.stop, &self.folder)?;
        let title = title(&run.case, run.arch, &run.runtime, &run.version);
        print(format_args!("{}: stop {} of {}\n", printable(&title), self.stop, run.stops))?;
        print(
            expected
                .as_ref()
                .map_or("The recording has no truth, so no frames are expected.\n".into(), frames),
        )?;
        print(commands(&self.folder, &program))?;
        Ok(0)
    }

    /// A case goes through a recording, so that both give the same files.
    fn record(&self) -> Result<Recording, Error> {
        let files = find_cases(std::slice::from_ref(&self.source))?;
        let file = self.only(&files, |file| file.name.clone())?;
        let case = file.parse()?;
        let arches =
            Arch::ALL.into_iter().filter(|arch| self.selection.arch.is_some() || *arch == Arch::HOST);
        let cells = arches.flat_map(|arch| DIALECTS.iter().map(move |dialect| (arch, dialect)));
        let jobs = Vec::from_iter(
            (cells.filter(|(arch, it)| self.selection.has(&file.name, *arch, it.runtime, it.version)))
                .map(|(arch, dialect)| Job { name: &file.name, case: &case, arch, dialect, detailed: false }),
        );
        let jobs = if jobs.is_empty() { jobs } else { applicable(jobs)? };
        let job = self.only(&jobs, |it| title(it.name, it.arch, it.dialect.runtime, it.dialect.version))?;

        let folder = std::env::temp_dir();
        let file =
            tempfile::NamedTempFile::new().map_err(|error| Error::file("write in", &folder, &error))?;
        let (recorder, bar) = (Recorder::create(file.path())?, progress());
        let run = record_case(*job, &mut [], Some(recorder.track(0)), &|| bar.inc(1));
        bar.finish_and_clear();
        run.and_then(|_| recorder.finish())?;
        Recording::open(file.path(), |_| true)
    }

    fn only<'a, T>(&self, choices: &'a [T], name: impl Fn(&T) -> String) -> Result<&'a T, Error> {
        let source = self.source.display();
        match choices {
            [only] => Ok(only),
            [] => Err(Error::Input(format!("{source} has no run with that --case, --arch and --runtime"))),
            _ => Err(Error::Input(format!(
                "a stop is of one run, and {source} has {}; choose by --case, --arch and --runtime among {}{}",
                choices.len(),
                Vec::from_iter(choices.iter().take(LISTED).map(name)).join(", "),
                if choices.len() > LISTED { " and more" } else { "" },
            ))),
        }
    }
}

fn title(case: &str, arch: Arch, runtime: &str, version: &str) -> String {
    let version = if version == "unknown" { String::new() } else { format!("@{version}") };
    format!("{case} [{arch} {runtime}{version}]")
}

fn frames(expected: &Expected) -> String {
    let listed = expected.frames.iter().enumerate().take(LISTED);
    let lines =
        listed.map(|(index, frame)| format!("  #{index:<3} {}  sp={}  {}\n", frame.pc, frame.sp, frame.at));
    let notes = [
        (expected.frames.len() > LISTED, "  ... and more\n"),
        (!expected.whole, "Older frames follow, which the trace has not seen.\n"),
        (expected.handover.is_some(), "This is a handover, so a second stack is right too.\n"),
        (expected.damaged, "The runtime is overwriting this stack, so no unwinder need find it.\n"),
        (
            expected.tables == Some(false),
            "No unwind table can give this stack, so a debugger may not find it.\n",
        ),
    ];
    lines.chain(notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note.into())).collect()
}

/// The core names its libraries by their paths within the folder.
fn commands(folder: &Path, program: &str) -> String {
    let (folder, program, core) = (Path::new(".").join(folder), quoted(program), Exported::CORE);
    format!(
        "\nOpen it with:\n  cd {}\n  gdb-multiarch {program} {core} -ex 'set backtrace past-main' -ex bt\n  \
         lldb {program} --core {core} -o bt\n  eu-stack --executable {program} --core {core} -n 0\n",
        quoted(&folder.to_string_lossy())
    )
}
