//! gdb and lldb. One process of the debugger opens a core file for each stop.
//!
//! A script inside it takes lines on its standard input, `program PATH` or `core PATH`. It
//! answers in lines that start with a mark, which sets them apart from the debugger's own.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::process::{self, Child, ChildStdin, ChildStdout, Command, Stdio};

use framecheck_recording::{Arch, Frame, Registers, Segment, core_file};

use crate::target::{Target, file_of};
use crate::{Failure, MOST_FRAMES, Walk, Walker};

const MARK: &str = "framecheck: ";

pub(crate) struct Debugger {
    process: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
    version: String,
    /// The debugger may read these at any time. It tells files apart by their paths, so none is
    /// closed whose number could come again.
    files: Vec<File>,
}

fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd())
}

impl Debugger {
    pub fn gdb() -> Result<Self, Failure> {
        let program = which::which("gdb-multiarch").map_err(|error| format!("gdb-multiarch: {error}"))?;
        let mut command = Command::new(program);
        command.args(["-nx", "-batch", "-ex"]);
        Self::start(command, "python", include_str!("with_gdb.py"))
    }

    pub fn lldb() -> Result<Self, Failure> {
        let program = which::which("lldb").or_else(|_| which::which("lldb-19"));
        let mut command = Command::new(program.map_err(|error| format!("lldb: {error}"))?);
        command.args(["--no-lldbinit", "--batch", "--one-line"]);
        Self::start(command, "script", include_str!("with_lldb.py"))
    }

    /// `runs_python` is the debugger's command for a line of Python.
    fn start(mut command: Command, runs_python: &str, script: &str) -> Result<Self, Failure> {
        let files = vec![file_of(include_bytes!("session.py"))?, file_of(script.as_bytes())?];
        let (session, script) = (path_of(&files[0]), path_of(&files[1]));
        command.arg(format!(
            "{runs_python} import sys; session = sys.modules['session'] = type(sys)('session'); \
             exec(open('{session}').read(), vars(session)); exec(open('{script}').read())"
        ));
        // Neither may look for symbols elsewhere, and both warn about each core.
        command
            .env_remove("DEBUGINFOD_URLS")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut process = command.spawn()?;
        let (requests, replies) = process.stdin.take().zip(process.stdout.take()).ok_or("it has no pipes")?;
        let replies = BufReader::new(replies);
        let mut this = Self { process, requests, replies, version: String::new(), files };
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

    fn ask(&mut self, request: &str, file: &File) -> Result<String, Failure> {
        self.requests.write_all(format!("{request} {} {MOST_FRAMES}\n", path_of(file)).as_bytes())?;
        self.reply()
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
        &Arch::ALL
    }

    fn load(&mut self, target: &Target) -> Result<(), Failure> {
        let file = file_of(&target.files.first().ok_or("no file is loaded")?.module.file)?;
        self.ask("program", &file)?;
        self.files.push(file);
        Ok(())
    }

    /// The code is in the program's file, and the tables read nothing but the stack.
    fn walk(&mut self, target: &Target, registers: &Registers) -> Result<Walk, Failure> {
        let program = &target.files.first().ok_or("no file is loaded")?.module;
        let stack: Vec<Segment> = target.pages.borrow().last_run().into_iter().collect();
        let core = file_of(&core_file(target.arch, registers, program, &stack)?)?;
        let reply = self.ask("core", &core)?;
        let (frames, why) = reply.split_once(';').ok_or("the debugger's script has failed")?;
        let numbers = frames.split_whitespace().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let frames = numbers.as_chunks().0.iter().map(|&[pc, sp]| Frame { pc, sp }).collect();
        Ok(Walk { frames, stopped: (!why.is_empty()).then(|| why.into()) })
    }
}
