//! The stacks of a live process.

use std::fmt::{self, Display};

use crate::{ProcessStacks, PythonStack, SourceFrame, StackFrame};

/// A line for each native function and for each function of a runtime, thread by thread.
pub fn stacks(process: &ProcessStacks) -> impl Display {
    fmt::from_fn(move |f| {
        for (index, thread) in process.threads.iter().enumerate() {
            writeln!(f, "{}thread {} {}", if index > 0 { "\n" } else { "" }, thread.id, thread.name)?;
            thread.frames.iter().enumerate().try_for_each(|(number, frame)| write_frame(f, number, frame))?;
            thread.truncated.iter().try_for_each(|why| writeln!(f, "  (truncated: {why})"))?;
            thread.python.iter().try_for_each(|python| write_python(f, python))?;
        }
        Ok(())
    })
}

fn write_frame(f: &mut fmt::Formatter<'_>, number: usize, frame: &StackFrame) -> fmt::Result {
    let start = format!("  {:<4} {:#014x}", format!("#{number}"), frame.pc);
    let Some((own, inlined)) = frame.methods.split_last() else {
        return writeln!(f, "{start}  {}  {}", frame.at, frame.module);
    };
    inlined.iter().try_for_each(|method| writeln!(f, "{start}  {}  [inlined]", source(method)))?;
    writeln!(f, "{start}  {}  {}", source(own), frame.module)
}

fn write_python(f: &mut fmt::Formatter<'_>, python: &PythonStack) -> fmt::Result {
    if python.frames.is_empty() && !python.may_be_incomplete {
        return Ok(());
    }
    writeln!(f, "  Python{}:", if python.may_be_incomplete { " (functions may be missing)" } else { "" })?;
    python.frames.iter().try_for_each(|call| match call.frame {
        Some(frame) => writeln!(f, "    {}  [jitted, in #{frame}]", source(&call.source)),
        None => writeln!(f, "    {}  [interpreted]", source(&call.source)),
    })
}

fn source(SourceFrame { name, file, line }: &SourceFrame) -> String {
    match (file, line) {
        (Some(file), Some(line)) => format!("{name}({file}:{line})"),
        (Some(file), None) => format!("{name}({file})"),
        (None, Some(line)) => format!("{name}:{line}"),
        (None, None) => name.clone(),
    }
}
