//! What `/proc` says of a task.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps, Stat, StatFlags, Status};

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
        source: None,
    });
    Ok(maps.collect())
}

/// `mappings`, each with a way to its file that works from outside the task's container.
/// Only a privileged caller can reach one that has been deleted, other than the program.
pub(crate) fn with_sources(task: Pid, mut mappings: Vec<Mapping>) -> Vec<Mapping> {
    for mapping in mappings.iter_mut().filter(|mapping| mapping.executable) {
        let Backing::File { path, inode, .. } = &mapping.backing else { continue };
        let mapped = PathBuf::from(format!(
            "/proc/{task}/map_files/{:x}-{:x}",
            mapping.range.start, mapping.range.end
        ));
        let named = Path::new(&format!("/proc/{task}/root")).join(path.strip_prefix("/").unwrap_or(path));
        let program = PathBuf::from(format!("/proc/{task}/exe"));
        let program = program.metadata().is_ok_and(|file| file.ino() == *inode).then_some(program);
        mapping.source = [mapped, named].into_iter().chain(program).find(|source| source.is_file());
    }
    mappings
}

pub(crate) fn status(task: Pid) -> io::Result<Status> {
    parse(task, "status")
}

pub(crate) fn name(task: Pid) -> String {
    parse::<Stat>(task, "stat").map(|stat| stat.comm).unwrap_or_default()
}

/// Whether `task` exists and has not begun to exit.
pub(crate) fn is_live(task: Pid) -> bool {
    parse::<Stat>(task, "stat").is_ok_and(|stat| stat.flags & StatFlags::PF_EXITING.bits() == 0)
}

/// The live threads of `process`, oldest first, as the kernel lists them. Ids wrap around,
/// so the lowest may be that of a thread which is about to end.
pub(crate) fn live_tasks(process: Pid) -> Vec<Pid> {
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| Some(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)));
    ids.filter(|task| is_live(*task)).collect()
}

pub(crate) fn open_files(task: Pid) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{task}/fd")).into_iter().flatten().flatten();
    // Reading one of the kernel's own files, which claim to be empty, may block or consume something.
    let has_contents = |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    entries.map(|entry| entry.path()).filter(has_contents).collect()
}

pub(crate) fn memory(task: Pid) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/{task}/mem"))
}

/// Clock ticks of CPU time, by task.
pub(crate) fn cpu_times<'a>(tasks: impl Iterator<Item = &'a Pid>) -> HashMap<Pid, u64> {
    tasks
        .map(|task| (*task, parse::<Stat>(*task, "stat").map_or(0, |stat| stat.utime + stat.stime)))
        .collect()
}

/// The task that has used most CPU time since `before`.
pub(crate) fn busiest<'a>(tasks: impl Iterator<Item = &'a Pid>, before: &HashMap<Pid, u64>) -> Option<Pid> {
    let since = |task: &Pid, total: u64| total.saturating_sub(before.get(task).copied().unwrap_or(0));
    let busiest = cpu_times(tasks)
        .into_iter()
        .max_by_key(|(task, total)| (since(task, *total), *total, Reverse(*task)));
    busiest.map(|(task, _)| task)
}

/// The first stack pointer of a process, if `task` is its first thread.
pub(crate) fn leader_origin(task: Pid) -> Option<u64> {
    let is_leader = status(task).ok()?.tgid == task.as_raw();
    is_leader.then_some(parse::<Stat>(task, "stat").ok()?.startstack)
}

pub(crate) fn auxiliary_vector(task: Pid) -> io::Result<Vec<u8>> {
    fs::read(format!("/proc/{task}/auxv"))
}
