//! Reads and writes the user's files.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

use crate::Error;

/// The text of a file of at most `largest` bytes, without a byte-order mark.
pub(crate) fn read_text(path: &Path, largest: u64) -> Result<String, Error> {
    let read = |file: File| match file.metadata()?.len() {
        length if length > largest => Err(io::ErrorKind::FileTooLarge.into()),
        _ => io::read_to_string(file.take(largest + 1)),
    };
    match File::open(path).and_then(read) {
        Ok(text) if text.len() as u64 <= largest => Ok(text.trim_start_matches('\u{feff}').into()),
        Err(error) if error.kind() != io::ErrorKind::FileTooLarge => Err(Error::file("read", path, &error)),
        _ => Err(Error::Input(format!("{} is larger than {} MiB", path.display(), largest >> 20))),
    }
}

/// A file that is being written. Whatever was at its path stays whole until [`Output::finish`].
pub struct Output<'a> {
    path: &'a Path,
    sink: Sink,
}

enum Sink {
    Replacement(NamedTempFile),
    /// A pipe or a terminal, which cannot be replaced.
    Stream(File),
}

impl<'a> Output<'a> {
    /// Starts a file for `path`.
    ///
    /// # Errors
    /// Fails if it cannot be written.
    pub fn create(path: &'a Path) -> Result<Self, Error> {
        let open = || {
            let old = path.exists().then(|| File::options().append(true).open(path)).transpose()?;
            let permissions =
                match old.map(|old| old.metadata().map(|metadata| (old, metadata))).transpose()? {
                    Some((stream, metadata)) if !metadata.is_file() => return Ok(Sink::Stream(stream)),
                    old => old.map_or(Permissions::from_mode(0o666), |(_, metadata)| metadata.permissions()),
                };
            let target = std::path::absolute(fs::canonicalize(path).unwrap_or(path.into()))?;
            let folder = target.parent().unwrap_or(&target);
            tempfile::Builder::new().permissions(permissions).tempfile_in(folder).map(Sink::Replacement)
        };
        // The name of the temporary file would only confuse.
        let plain = |error: io::Error| Error::file("write", path, &error.kind().into());
        open().map(|sink| Self { path, sink }).map_err(plain)
    }

    /// Fails now if `path` could not be written after a long run. It is left as it was.
    ///
    /// # Errors
    /// As [`Output::create`].
    pub fn check(path: &Path) -> Result<(), Error> {
        // Opening a pipe would wait for its reader, and then give that an end of file.
        let is_stream = path.exists() && !path.is_file() && !path.is_dir();
        if is_stream { Ok(()) } else { Output::create(path).map(drop) }
    }

    /// Gives `path` these contents in one step.
    ///
    /// # Errors
    /// As [`Output::create`].
    pub fn replace(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Error> {
        let mut output = Output::create(path)?;
        output.write_all(contents.as_ref()).map_err(|error| Error::file("write", path, &error))?;
        output.finish()
    }

    /// Puts the file in its place.
    ///
    /// # Errors
    /// As [`Output::create`].
    pub fn finish(self) -> Result<(), Error> {
        let Sink::Replacement(file) = self.sink else { return Ok(()) };
        let target = fs::canonicalize(self.path).unwrap_or(self.path.into());
        file.persist(target).map(drop).map_err(|failure| Error::file("write", self.path, &failure.error))
    }

    fn file(&mut self) -> &mut File {
        match &mut self.sink {
            Sink::Replacement(file) => file.as_file_mut(),
            Sink::Stream(file) => file,
        }
    }
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file().flush()
    }
}
