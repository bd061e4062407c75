//! A shared library that is loaded at run time.

#![allow(unsafe_code)]

use std::error::Error;
use std::process::Command;
use std::{env, fs};

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::Failure;

/// Looks a symbol up, as the type that is written at the place of use.
macro_rules! symbol {
    ($library:expr, $name:literal) => {
        // SAFETY: each use has the type that the library's header declares.
        unsafe { $library.symbol($name) }?
    };
}
pub(crate) use symbol;

/// It stays loaded until the process ends.
pub(crate) struct Library {
    handle: &'static unix::Library,
    name: &'static str,
}

impl Library {
    /// Loads `name` from where the dynamic linker finds it. Its own symbols go ahead of those
    /// that another unwinder has brought.
    pub fn open(name: &'static str) -> Result<Self, Failure> {
        // SAFETY: it is one of the system's unwinders, whose initialisers do no harm.
        let handle = unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | libc::RTLD_DEEPBIND) };
        Ok(Self { handle: Box::leak(handle.map_err(|error| explain(&error))?.into()), name })
    }

    /// The address of `name`.
    ///
    /// # Safety
    /// `F` must be a pointer to something of its type.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Result<F, Failure> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        Ok(*unsafe { self.handle.get::<F>(name) }.map_err(|error| explain(&error))?)
    }

    /// The version of `package`, if the library is the system's, and otherwise its path. These
    /// libraries have no call that tells.
    pub fn version(&self, package: &str) -> String {
        let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let path = maps
            .lines()
            .filter_map(|line| line.find('/').map(|at| &line[at..]))
            .find(|it| it.contains(self.name));
        let path = path.unwrap_or(self.name);
        let query = || {
            let native = format!("{package}:{}", env::consts::ARCH.replace("x86_64", "amd64"));
            Command::new("dpkg-query").args(["-W", "-f", "${Version}", &native]).output().ok()
        };
        let output = path.starts_with("/usr/lib/").then(query).flatten().filter(|it| it.status.success());
        output.map_or(path.into(), |output| String::from_utf8_lossy(&output.stdout).into())
    }
}

/// The dynamic linker's own words are in the error's source.
fn explain(error: &libloading::Error) -> String {
    error.source().unwrap_or(error).to_string()
}
