//! What `/proc` says of a task.

use std::fs::{self, File};
use std::io;

use nix::unistd::Pid;
use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps, Stat, Status};

use crate::debugger::{Backing, Mapping};

fn parse<T: FromRead>(task: Pid, file: &str) -> io::Result<T> {
    // Thread and file names may be any bytes.
    let text = fs::read(format!("/proc/{task}/task/{task}/{file}"))?;
    T::from_read(String::from_utf8_lossy(&text).as_bytes()).map_err(io::Error::other)
}

pub(crate) fn mappings(task: Pid) -> io::Result<Vec<Mapping>> {
    let maps = parse::<MemoryMaps>(task, "maps")?.into_iter().map(|map| Mapping {
        range: map.address.0..map.address.1,
        executable: map.perms.contains(MMPermissions::EXECUTE),
        writable: map.perms.contains(MMPermissions::WRITE),
        backing: match map.pathname {
            MMapPath::Path(path) => Backing::File { path, inode: map.inode, offset: map.offset },
            MMapPath::Vdso => Backing::Vdso,
            _ => Backing::Anonymous,
        },
    });
    Ok(maps.collect())
}

pub(crate) fn memory(task: Pid) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{task}/mem"))
}

/// Clock ticks of CPU time.
pub(crate) fn cpu_time(task: Pid) -> u64 {
    parse::<Stat>(task, "stat").map_or(0, |stat| stat.utime + stat.stime)
}

/// The first stack pointer of a process, if `task` is its first thread.
pub(crate) fn leader_origin(task: Pid) -> Option<u64> {
    let is_leader = parse::<Status>(task, "status").ok()?.tgid == task.as_raw();
    is_leader.then_some(parse::<Stat>(task, "stat").ok()?.startstack)
}

pub(crate) fn auxiliary_vector(task: Pid) -> io::Result<Vec<u8>> {
    fs::read(format!("/proc/{task}/auxv"))
}
