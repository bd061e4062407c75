//! Starts and ends `qemu-user`, and finds the guest's files in its memory.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::Permissions;
use std::io::{self, IsTerminal};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use framecheck_recording::Arch;
use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, killpg};

use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::debugger::{Backing, Mapping};
use crate::error::Doing;
use crate::host::{arch_of_file, emulator, own_root};
use crate::{Error, procfs};

const PATIENCE: Duration = Duration::from_secs(60);

/// A running QEMU. Dropping it ends its process group.
pub(super) struct Emulator(Child);

impl Emulator {
    /// Starts `program`, stopped before its first instruction, and connects to
    /// its stub. The socket lies in a folder that only we can enter.
    pub fn start(arch: Arch, program: &Path, arguments: &[OsString]) -> Result<(Self, UnixStream), Error> {
        let folder = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .doing("make a private folder")?;
        let socket = std::path::absolute(folder.path().join("gdb")).doing("name the socket")?;
        let mut command = Command::new(emulator(arch)?);
        let libraries = own_root(program).unwrap_or_else(|| Path::new("/usr").join(arch.gnu_triple()));
        if env::var_os("QEMU_LD_PREFIX").is_none() && libraries.is_dir() {
            command.arg("-L").arg(libraries);
        }
        // The seed fixes the keys of pointer authentication.
        command
            .args(["-seed", "1", "-g"])
            .arg(&socket)
            .arg("--")
            .arg(program)
            .args(arguments)
            .process_group(0);
        // Outside the terminal's process group, reading it would stop QEMU.
        if io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        // SAFETY: the hook makes one system call and nothing else.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        let failed = |error| Error::Start(program.display().to_string(), error);
        let (mut this, start) = (Self(command.spawn().map_err(failed)?), Instant::now());
        loop {
            match (UnixStream::connect(&socket), this.0.try_wait().map_err(failed)?) {
                (Ok(stream), _) => return Ok((this, stream)),
                (_, Some(status)) => {
                    return Err(failed(io::Error::other(format!("QEMU ended at once, with {status}"))));
                }
                (Err(error), _)
                    if start.elapsed() > PATIENCE || error.kind() == io::ErrorKind::InvalidInput =>
                {
                    return Err(Error::System("reach QEMU", error));
                }
                _ => thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id().cast_signed())
    }

    /// Where QEMU has put the start of `program`.
    pub fn host_address_of(&self, program: &Path) -> io::Result<u64> {
        let program = program.canonicalize()?;
        let is_it =
            |mapping: &Mapping| matches!(&mapping.backing, Backing::File { path, .. } if *path == program);
        let first = procfs::mappings(self.pid())?.into_iter().find(is_it);
        first.map(|mapping| mapping.range.start).ok_or_else(|| io::Error::other("QEMU has not mapped it"))
    }

    /// The guest's mappings, given that its address 0 is QEMU's `base`.
    ///
    /// QEMU maps guest code without permission to execute, so any of
    /// them may be code, and a file is known by its first mapping.
    /// `is_guest` remembers which files are not QEMU's own.
    pub fn mappings(
        &self,
        arch: Arch,
        base: u64,
        is_guest: &mut HashMap<PathBuf, bool>,
    ) -> io::Result<Vec<Mapping>> {
        let mut mappings = procfs::mappings(self.pid())?;
        let mut previous = None;
        for mapping in &mut mappings {
            mapping.range = mapping.range.start.wrapping_sub(base)..mapping.range.end.wrapping_sub(base);
            mapping.executable = true;
            mapping.backing = match std::mem::replace(&mut mapping.backing, Backing::Anonymous) {
                Backing::File { path, inode, offset } => {
                    let starts = offset == 0 && previous.replace(inode) != Some(inode);
                    let is_guest =
                        *is_guest.entry(path.clone()).or_insert_with(|| arch_of_file(&path) == Some(arch));
                    if starts && is_guest { Backing::FileStart { path, inode } } else { Backing::FileRest }
                }
                _ => Backing::Anonymous,
            };
        }
        Ok(mappings)
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // Once QEMU has been waited for, its id may be another process's.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        if waitid(Id::Pid(self.pid()), flags) != Err(Errno::ECHILD) {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.0.wait();
        }
    }
}
