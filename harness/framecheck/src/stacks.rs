//! The stacks of a live process, with their names.

use framecheck_recording::Stop;
use framecheck_trace::Attached;
use serde::Serialize;

use crate::names::Names;
use crate::unwinder::{Answer, Core, End, Unwinder};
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

/// A JSON number cannot hold every address.
fn in_hex<S: serde::Serializer>(address: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{address:#x}"))
}

/// Walks every thread of the process `pid` with the core. Each is stopped only for
/// its own walk, so the stacks are not of one instant.
///
/// # Errors
/// Fails if there is no such process, if it may not be traced or exits meanwhile, or
/// if its metadata is unusable.
pub fn stacks_of(pid: i32) -> Result<ProcessStacks, Error> {
    let process = Attached::open(pid)?;
    let (mut core, mut names) = (Core::default(), Names::default());
    process.while_running(|stop| {
        names.learn(stop);
        core.attach(stop)
    })??;
    // What a runtime has generated must be named before the thread can leave it.
    let walks = process.each_thread(|stop| {
        let answer = core.unwind(stop);
        let generated = frames(&answer, stop, &mut names);
        (generated, answer.end)
    })?;
    let threads = walks.into_iter().map(|(thread, walk)| {
        let (frames, end) =
            walk.unwrap_or((Vec::new(), End::Stopped("the thread is in an uninterruptible wait".into())));
        let truncated = match end {
            End::Outermost => None,
            End::Stopped(why) | End::Crashed(why) => Some(why),
        };
        ThreadStack { id: thread.id, name: printable(&thread.name), frames, truncated }
    });
    Ok(ProcessStacks { pid: process.pid(), threads: threads.collect() })
}

fn frames(answer: &Answer, stop: &Stop<'_>, names: &mut Names) -> Vec<StackFrame> {
    let mut scopes = answer.logical.iter().flat_map(|logical| &logical.scopes).peekable();
    let frames = answer.frames.iter().enumerate().map(|(index, frame)| {
        let inside = frame.pc.saturating_sub((index > 0).into());
        names.renew(stop, inside);
        let own = std::iter::from_fn(|| scopes.next_if(|(owner, _)| *owner == index));
        let methods = own.map(|(_, scope)| {
            let (name, file) = names
                .method(stop, inside, scope.function)
                .unwrap_or_else(|| (format!("#{}", scope.function), None));
            SourceFrame { name, file, line: scope.position }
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
