//! The plug-in's side of the protocol.

use std::io;

use framecheck_recording::protocol::{self, Features, Reply, Request};
use framecheck_recording::{Arch, Frame};

use crate::target::{Loaded, Target};
use crate::{Failure, Walk};

/// Answers on standard output, by the peer `name`, until standard input ends.
///
/// # Errors
/// Fails if the peer is not installed, or cannot take what it is given.
pub fn serve(name: &str) -> Result<(), Failure> {
    let mut walker = crate::open(name)?;
    let mut target =
        Target { arch: Arch::HOST, files: Vec::new(), pages: Default::default(), may_read: false };
    let (mut body, mut parsed, mut has_changed) = (Vec::new(), Default::default(), false);
    loop {
        let Some(request) = protocol::receive(&mut io::stdin().lock(), &mut body, &mut parsed)? else {
            return Ok(());
        };
        let reply = match request {
            Request::Hello => Reply::Claims {
                name: format!("{name}\n{}", walker.version()),
                arches: walker.arches().into(),
                features: Features {
                    every_instruction: true,
                    caller_sp: walker.gives_sp(),
                    inlined: false,
                    tables: true,
                },
            },
            Request::Stop { number, may_read, registers } => {
                if std::mem::take(&mut has_changed) {
                    walker.load(&target)?;
                }
                target.may_read = may_read;
                answer(number, target.arch, walker.walk(&target, registers)?)
            }
            other => {
                has_changed |= matches!(other, Request::Module(_) | Request::Unload { .. });
                if let Request::Memory { address, bytes } = other {
                    walker.write(address, bytes)?;
                }
                apply(other, &mut target)?;
                continue;
            }
        };
        reply.send(&mut io::stdout().lock())?;
    }
}

fn answer(number: u64, arch: Arch, walk: Walk) -> Reply {
    if let Some(why) = walk.unclaimed {
        return Reply::Unclaimed { number, why: why.into() };
    }
    // A Thumb or authentication bit in an answer is a matter of notation.
    let frames = walk.frames.iter().map(|frame| Frame { pc: arch.strip(frame.pc), ..*frame }).collect();
    Reply::Answer { number, frames, scopes: Vec::new(), stopped: walk.stopped }
}

fn apply(request: Request<'_>, target: &mut Target) -> Result<(), Failure> {
    match request {
        Request::Target(arch) => target.arch = arch,
        Request::Module(module) => target.files.push(Loaded::new(module.clone())?),
        Request::Unload { bias, name } => {
            target.files.retain(|it| (it.module.bias, &*it.module.name) != (bias, name))
        }
        Request::Memory { address, bytes } => target.pages.get_mut().write(address, bytes),
        Request::Forget => target.pages = Default::default(),
        Request::Hello | Request::Stop { .. } | Request::Hint(_) | Request::Done => {}
    }
    Ok(())
}
