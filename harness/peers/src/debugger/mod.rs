//! gdb and lldb. One process of the debugger opens a core file for each stop.
//!
//! A script inside it takes lines on its standard input, `program PATH` or `core PATH`. It
//! answers in lines that start with a mark, which sets them apart from the debugger's own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use framecheck_recording::{Arch, Frame, Registers, Segment, core_file};
use tempfile::TempDir;

use crate::target::Target;
use crate::{Failure, MOST_FRAMES, Walk, Walker};

const MARK: &str = "framecheck: ";

pub(crate) struct Debugger {
    process: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
    version: String,
    arches: &'static [Arch],
    /// lldb takes a file at a path that it knows for the one that it has cached, so each has a number.
    folder: TempDir,
    files: u64,
}

impl Debugger {
    pub fn gdb() -> Result<Self, Failure> {
        let program = which::which("gdb-multiarch").map_err(|error| format!("gdb-multiarch: {error}"))?;
        let mut command = Command::new(program);
        command.args(["-nx", "-batch", "-ex"]);
        Self::start(command, "python", include_str!("with_gdb.py"), &Arch::ALL)
    }

    pub fn lldb() -> Result<Self, Failure> {
        let program = which::which("lldb").or_else(|_| which::which("lldb-19"));
        let mut command = Command::new(program.map_err(|error| format!("lldb: {error}"))?);
        command.args(["--no-lldbinit", "--batch", "--one-line"]);
        Self::start(command, "script", include_str!("with_lldb.py"), &[Arch::X86_64])
    }

    /// `runs_python` is the debugger's command for a line of Python.
    fn start(
        mut command: Command,
        runs_python: &str,
        script: &str,
        arches: &'static [Arch],
    ) -> Result<Self, Failure> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("session.py"), include_str!("session.py"))?;
        fs::write(folder.path().join("walker.py"), script)?;
        command
            .arg(format!("{runs_python} import sys; sys.path.insert(0, '.'); import walker"))
            .current_dir(&folder);
        // Neither may look for symbols elsewhere, and both warn about each core.
        command
            .env_remove("DEBUGINFOD_URLS")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut process = command.spawn()?;
        let (requests, replies) = process.stdin.take().zip(process.stdout.take()).ok_or("it has no pipes")?;
        let replies = BufReader::new(replies);
        let mut this = Self { process, requests, replies, version: String::new(), arches, folder, files: 0 };
        this.version = this.reply().map_err(|error| format!("{error}; it needs its Python support"))?;
        Ok(this)
    }

    fn reply(&mut self) -> Result<String, Failure> {
        for line in (&mut self.replies).split(b'\n') {
            if let Some((_, reply)) = String::from_utf8_lossy(&line?).split_once(MARK) {
                return Ok(reply.into());
            }
        }
        Err(format!("the debugger ended with {}", self.process.wait()?).into())
    }

    /// Returns the file that it has made for `contents`, and the reply.
    fn ask(&mut self, request: &str, contents: &[u8]) -> Result<(PathBuf, String), Failure> {
        self.files += 1;
        let name = format!("{request}-{}", self.files);
        let path = self.folder.path().join(&name);
        fs::write(&path, contents)?;
        self.requests.write_all(format!("{request} {name} {MOST_FRAMES}\n").as_bytes())?;
        Ok((path, self.reply()?))
    }
}

impl Drop for Debugger {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Walker for Debugger {
    fn version(&self) -> String {
        self.version.clone()
    }

    fn arches(&self) -> &'static [Arch] {
        self.arches
    }

    fn load(&mut self, target: &Target) -> Result<(), Failure> {
        self.ask("program", &target.files.first().ok_or("no file is loaded")?.module.file).map(drop)
    }

    /// The code is in the program's file, and the tables read nothing but the stack.
    fn walk(&mut self, target: &Target, registers: &Registers) -> Result<Walk, Failure> {
        let program = &target.files.first().ok_or("no file is loaded")?.module;
        let stack: Vec<Segment> = target.pages.borrow().last_run().into_iter().collect();
        let (core, reply) = self.ask("core", &core_file(target.arch, registers, program, &stack)?)?;
        fs::remove_file(core)?;
        let (frames, why) = reply.split_once(';').ok_or("the debugger's script has failed")?;
        let numbers = frames.split_whitespace().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let frames = numbers.as_chunks().0.iter().map(|&[pc, sp]| Frame { pc, sp }).collect();
        Ok(Walk { frames, stopped: (!why.is_empty()).then(|| why.into()), unclaimed: None })
    }
}
