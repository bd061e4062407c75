//! Keeps PyPy's adapter in step with a process, and asks it for Python frames.

use std::ops::ControlFlow;

use framecheck_core::Memory;
use framecheck_pypy::{Bridges, MachineFrame, PyPy, Running, Sample};
use framecheck_recording::Process;

use super::{Called, MOST_FRAMES};

/// The adapter for the PyPy that `process` has loaded, if there is one.
pub(crate) fn attach(process: &Process) -> Option<PyPy> {
    // The native adapter reports a file that cannot be read.
    process.modules.iter().find_map(|module| PyPy::attach(&module.file, module.bias).ok()?)
}

/// The Python frames of the thread that has `frames`, and whether some may be missing.
/// `is_jitted` says that one of those is in PyPy's generated code.
pub(super) fn path(
    pypy: &mut PyPy,
    bridges: &mut Bridges,
    memory: &dyn Memory,
    frames: &[MachineFrame],
    is_jitted: bool,
) -> (Vec<Called>, bool) {
    let mut path = Vec::new();
    pypy.find_threads(memory);
    if is_jitted {
        pypy.find_codemap(memory);
    }
    let stack = frames.first().zip(frames.last()).map(|(newest, oldest)| newest.sp..oldest.sp);
    let Some(thread) = stack.and_then(|stack| pypy.thread(memory, &stack)) else { return (path, is_jitted) };
    let written = pypy.python_frames(Sample { memory, thread, frames }, bridges, &mut |python| {
        let frame = match python.running {
            Running::Jitted { frame, .. } => Some(frame),
            Running::Interpreted => None,
        };
        path.push(Called { function: python.id, frame });
        if path.len() < MOST_FRAMES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    (path, written.map_or(true, |written| written.is_cut || written.may_be_incomplete))
}
