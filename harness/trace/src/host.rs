//! What this machine can run, and by what means.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use framecheck_recording::Arch;
use object::{Architecture, Object, ObjectSection, ObjectSegment, ReadCache};

use crate::Error;

/// The `qemu-user` program for `arch`.
///
/// # Errors
/// Names the package, if it is missing.
pub(crate) fn emulator(arch: Arch) -> Result<PathBuf, Error> {
    if arch == Arch::X86_64 {
        return Err(Error::Unsupported("x86_64 code can be stepped only on an x86_64 host".into()));
    }
    let found = [format!("qemu-{arch}"), format!("qemu-{arch}-static")]
        .into_iter()
        .find_map(|name| which::which(name).ok());
    found.ok_or_else(|| {
        Error::Unsupported(format!(
            "{arch} code needs qemu-{arch}, which is not on the PATH; install the package qemu-user"
        ))
    })
}

fn with_elf<T>(path: &Path, read: impl FnOnce(&object::File<'_, &ReadCache<File>>) -> T) -> io::Result<T> {
    if !path.is_file() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let cache = ReadCache::new(File::open(path)?);
    Ok(read(&object::File::parse(&cache).map_err(io::Error::other)?))
}

/// The architecture of an ELF file, if it is one of ours.
pub(crate) fn arch_of_file(path: &Path) -> Option<Arch> {
    match with_elf(path, |file| file.is_little_endian().then(|| file.architecture())).ok()?? {
        Architecture::X86_64 => Some(Arch::X86_64),
        Architecture::Aarch64 => Some(Arch::Aarch64),
        Architecture::Arm => Some(Arch::Arm),
        _ => None,
    }
}

/// The link address that a file's first byte would have.
pub(crate) fn link_base<'a>(file: &impl Object<'a>) -> u64 {
    file.segments().next().map_or(0, |first| first.address().wrapping_sub(first.file_range().0))
}

/// How far a program's entry point lies from its first byte, once loaded.
pub(crate) fn entry_offset(path: &Path) -> io::Result<u64> {
    let arch = arch_of_file(path).ok_or(io::ErrorKind::InvalidData)?;
    with_elf(path, |file| arch.strip(file.entry()).wrapping_sub(link_base(file)))
}

/// The nearest folder above `program`, short of `/`, that has its dynamic linker where `/` would.
pub(crate) fn own_root(program: &Path) -> Option<PathBuf> {
    let program = program.canonicalize().ok()?;
    let linker =
        with_elf(&program, |file| Some(file.section_by_name(".interp")?.data().ok()?.to_vec())).ok()??;
    let linker = CStr::from_bytes_until_nul(&linker).ok()?.to_str().ok()?.strip_prefix('/')?;
    program
        .ancestors()
        .find(|folder| folder.parent().is_some() && folder.join(linker).is_file())
        .map(Into::into)
}
