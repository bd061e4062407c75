//! The stacks of a live process, with their names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use framecheck_pypy::Profile;
use framecheck_recording::Stop;
use framecheck_trace::Attached;
use serde::Serialize;

use crate::names::Names;
use crate::unwinder::{Answer, Called, Core, End, Logical, Unwinder};
use crate::{Error, printable};

/// Every thread of one process.
#[derive(Clone, Debug, Serialize)]
pub struct ProcessStacks {
    /// The id of the process.
    pub pid: i32,
    /// The oldest first.
    pub threads: Vec<ThreadStack>,
}

/// One thread's stack.
#[derive(Clone, Debug, Serialize)]
pub struct ThreadStack {
    /// The kernel's id for the thread.
    pub id: i32,
    /// The kernel's name for it.
    pub name: String,
    /// Its machine frames, newest first.
    pub frames: Vec<StackFrame>,
    /// Why they end before the outermost, if they do.
    pub truncated: Option<String>,
    /// Its Python frames, if the process is a PyPy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub python: Option<PythonStack>,
}

/// The Python frames of a thread. An interpreted one belongs to no known machine frame.
#[derive(Clone, Debug, Serialize)]
pub struct PythonStack {
    /// Newest first.
    pub frames: Vec<PythonCall>,
    /// PyPy's metadata may have left out what is inlined in some machine frame.
    pub may_be_incomplete: bool,
}

/// One call of a Python function.
#[derive(Clone, Debug, Serialize)]
pub struct PythonCall {
    /// PyPy's id for its code object.
    pub id: u64,
    /// Its name, or `#` and the id. The line is that of its definition.
    #[serde(flatten)]
    pub source: SourceFrame,
    /// The index of the machine frame that runs it, unless it is interpreted.
    pub frame: Option<usize>,
}

/// A machine frame.
#[derive(Clone, Debug, Serialize)]
pub struct StackFrame {
    /// Where it goes on.
    #[serde(serialize_with = "in_hex")]
    pub pc: u64,
    /// Its stack pointer.
    #[serde(serialize_with = "in_hex")]
    pub sp: u64,
    /// Its code, as `function+0x1c`.
    pub at: String,
    /// The file that holds the code, or its kind in square brackets.
    pub module: String,
    /// The runtime's own functions in it, the most deeply inlined first.
    pub methods: Vec<SourceFrame>,
}

/// A function of a runtime's own language, and the line that it is at.
#[derive(Clone, Debug, Serialize)]
pub struct SourceFrame {
    /// Its full name.
    pub name: String,
    /// Its source file, without the folder.
    pub file: Option<String>,
    /// Its line there.
    pub line: Option<i64>,
}

impl SourceFrame {
    fn unnamed(function: u64, line: Option<i64>) -> Self {
        Self { name: format!("#{function}"), file: None, line }
    }
}

/// A JSON number cannot hold every address.
fn in_hex<S: serde::Serializer>(address: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{address:#x}"))
}

/// Walks every thread of the process `pid` with the core. Each is stopped only for
/// its own walk, so the stacks are not of one instant.
///
/// Python functions get their names from the vmprof `profile`, or else from one that the
/// process has open.
///
/// # Errors
/// Fails if there is no such process, if it may not be traced or exits meanwhile, or
/// if its metadata or `profile` is unusable.
pub fn stacks_of(pid: i32, profile: Option<&Path>) -> Result<ProcessStacks, Error> {
    let given = profile.map(read_profile).transpose()?;
    let process = Attached::open(pid)?;
    let (mut core, mut names) = (Core::default(), Names::default());
    process.while_running(|stop| {
        names.learn(stop);
        core.attach(stop).map(|()| core.prepare(stop))
    })??;
    let is_pypy = names.runtime().is_some_and(|(runtime, _)| runtime == "pypy");
    let open = || process.open_files().iter().find_map(|path| read_profile(path).ok());
    let profile = given.or_else(|| is_pypy.then(open).flatten()).unwrap_or_default();
    // What a runtime has generated must be named before the thread can leave it.
    let walks = process.each_thread(|stop| {
        let answer = core.unwind(stop);
        let generated = frames(&answer, stop, &mut names);
        (generated, answer.end, answer.logical.and_then(|logical| python_stack(logical, &profile)))
    })?;
    let threads = walks.into_iter().map(|(thread, walk)| {
        let (frames, end, python) = walk.unwrap_or((
            Vec::new(),
            End::Stopped("the thread is in an uninterruptible wait".into()),
            None,
        ));
        let truncated = match end {
            End::Outermost | End::TimedOut => None,
            End::Stopped(why) | End::Unclaimed(why) | End::Crashed(why) => Some(why),
        };
        ThreadStack { id: thread.id, name: printable(&thread.name), frames, truncated, python }
    });
    Ok(ProcessStacks { pid: process.pid(), threads: threads.collect() })
}

/// Only a file that opens as a profile does is read further.
fn read_profile(path: &Path) -> Result<Profile, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|mut file| {
        (&file).take(Profile::OPENING as u64).read_to_end(&mut bytes)?;
        if Profile::is_opening(&bytes) { file.read_to_end(&mut bytes) } else { Ok(0) }
    });
    read.map_err(|error| Error::file("read", path, &error))?;
    Profile::parse(&bytes).map_err(|error| Error::Input(format!("{}: {error}", path.display())))
}

fn python_stack(logical: Logical, profile: &Profile) -> Option<PythonStack> {
    let frames = logical.path?.into_iter().map(|Called { function: id, frame }| {
        let source = profile.get(id).map_or_else(
            || SourceFrame::unnamed(id, None),
            |code| SourceFrame {
                name: printable(&code.name),
                file: code.file.rsplit('/').next().map(printable),
                line: Some(code.first_line.into()),
            },
        );
        PythonCall { id, source, frame }
    });
    Some(PythonStack { frames: frames.collect(), may_be_incomplete: logical.is_path_in_doubt })
}

fn frames(answer: &Answer, stop: &Stop<'_>, names: &mut Names) -> Vec<StackFrame> {
    let mut scopes = answer.logical.iter().flat_map(|logical| &logical.scopes).peekable();
    let frames = answer.frames.iter().enumerate().map(|(index, frame)| {
        let inside = frame.pc.saturating_sub((index > 0).into());
        names.renew(stop, inside);
        let own = std::iter::from_fn(|| scopes.next_if(|(owner, _)| *owner == index));
        let methods = own.map(|(_, scope)| match names.method(stop, inside, scope.function) {
            Some((name, file)) => SourceFrame { name, file, line: scope.position },
            None => SourceFrame::unnamed(scope.function, scope.position),
        });
        StackFrame {
            pc: frame.pc,
            sp: frame.sp,
            at: names.place(frame.pc, index > 0),
            module: names.module(inside).into(),
            methods: methods.collect(),
        }
    });
    frames.collect()
}
