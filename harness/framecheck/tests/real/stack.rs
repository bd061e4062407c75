//! `framecheck stack`, on processes that the trials start.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{fs, io, thread};

use framecheck_recording::Arch;
use framecheck_trace::Attached;
use serde_json::Value;

use crate::build::{Build, HOST_BUILD, cc};
use crate::jdk::{Jdk, classes};
use crate::support::{Ran, Trials, framecheck, is_thorough, run, runner};

pub fn add(trials: &mut Trials) {
    let native = [
        ("a-native-process-goes-on-undisturbed", undisturbed as fn()),
        ("it-goes-on-even-if-we-are-killed", killed),
        ("a-stopped-process-stays-stopped", stopped),
        ("a-missing-process", missing),
        ("no-permission", no_permission),
        ("a-process-that-exits-midway", exits_midway),
    ];
    for (name, test) in native {
        let name = format!("{}::stack::{name}", Arch::HOST);
        if runner().is_some() {
            trials.skip(name, HOST_BUILD)
        } else {
            trials.add(name, &[cc(Arch::HOST)], test)
        }
    }
    for jdk in Jdk::native() {
        jdk.add(trials, "stack-agrees-with-jstack", move || agrees_with_jstack(jdk));
    }
    let jdk = Jdk { version: 17, arch: Arch::HOST };
    jdk.add(trials, "stack-leaves-a-busy-jvm-right", move || busy(jdk));
}

/// A program that has said that it is ready, and runs until its input ends.
pub struct Running(Child, BufReader<ChildStdout>);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        assert_eq!((&mut output).lines().next().unwrap().unwrap(), "ready");
        Self(child, output)
    }

    fn waiting(arguments: &[&str]) -> Self {
        Self::start(Command::new(Build::new(Arch::HOST).c("waiting", &["-O2"]).as_str()).args(arguments))
    }

    pub fn pid(&self) -> String {
        self.0.id().to_string()
    }

    pub fn threads(&self) -> Vec<Value> {
        let document: Value =
            serde_json::from_str(&run(["stack", &self.pid(), "--json"]).exits(0).stdout).unwrap();
        assert_eq!([&document["format"], &document["pid"]], [1, self.0.id()]);
        document["threads"].as_array().unwrap().clone()
    }

    /// Waits until its first thread is reading its standard input.
    pub fn await_input(&self) {
        let path = format!("/proc/{}/syscall", self.pid());
        let read = format!("{} 0x0 ", if Arch::HOST == Arch::X86_64 { 0 } else { 63 });
        while !fs::read_to_string(&path).unwrap().starts_with(&read) {
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// Sends it a byte, and returns the line that it answers with.
    pub fn ask(&mut self) -> String {
        self.0.stdin.as_mut().unwrap().write_all(b"?").unwrap();
        (&mut self.1).lines().next().unwrap().unwrap()
    }

    fn signal(&self, name: &str) {
        Ran::of(Command::new("sh").args(["-c", "kill -s $0 $1", name, &self.pid()])).exits(0);
    }

    /// Requires it to succeed, and returns the rest of its output.
    pub fn finish(mut self) -> String {
        assert_eq!(self.0.wait().unwrap().code(), Some(0));
        io::read_to_string(&mut self.1).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Its file has been deleted by now, so its names must come from the process.
fn undisturbed() {
    let program = Running::waiting(&[]);
    for _ in 0..100 {
        let threads = program.threads();
        assert!(
            threads.len() == 3 && threads.iter().all(|thread| thread["truncated"].is_null()),
            "{threads:#?}"
        );
    }
    let text = run(["stack", &program.pid()]).exits(0).stdout;
    assert!(text.starts_with(&format!("thread {} a\\u{{1b}}[2Jname\n", program.pid())), "{text}");
    let places = ["await_input+", "main+", "_start+", "receive+", "send_signals+"]
        .map(|name| text.find(&format!(" {name}")));
    assert!(places[0].is_some() && places.is_sorted(), "{text}");
    program.finish();
}

fn killed() {
    let program = Running::waiting(&[]);

    let start = std::time::Instant::now();
    program.threads();
    let whole = start.elapsed();
    for part in 50..100 {
        let mut walker = framecheck().args(["stack", &program.pid()]).stdout(Stdio::null()).spawn().unwrap();
        thread::sleep(whole * part / 100);
        walker.kill().unwrap();
        walker.wait().unwrap();
    }
    program.finish();
}

fn stopped() {
    let program = Running::start(Command::new("sh").args(["-c", "echo ready; read line; exit 0"]));
    let is_stopped = || {
        (0..1000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            fs::read_to_string(format!("/proc/{}/status", program.pid())).unwrap().contains("T (stopped)")
        })
    };
    program.signal("STOP");
    assert!(is_stopped() && program.threads()[0]["frames"].as_array().unwrap().len() > 2 && is_stopped());
    program.signal("CONT");
    program.finish();
}

fn missing() {
    run(["stack", "2147483647"]).complains(2, "there is no process 2147483647");
    run(["stack", "0"]).complains(2, "invalid value '0'");
}

/// Only root may trace a process that is not dumpable, so root asks as another user.
fn no_permission() {
    const NOBODY: u32 = 65534;
    let (program, folder) = (Running::waiting(&["undumpable"]), tempfile::tempdir().unwrap());
    let mut command = framecheck();
    if fs::read_to_string("/proc/self/status").unwrap().contains("\nUid:\t0\t") {
        Ran::of(Command::new("cp").arg(command.get_program()).arg(folder.path())).exits(0);
        Ran::of(Command::new("chmod").args(["-R", "a+rx"]).arg(folder.path())).exits(0);
        command = Command::new(folder.path().join("framecheck"));
        command.uid(NOBODY).gid(NOBODY).current_dir("/");
    }
    Ran::of(command.args(["stack", &program.pid()])).complains(2, "no permission to trace process");
    program.finish();
}

fn exits_midway() {
    let mut program = Running::waiting(&[]);
    let (attached, pid) = (Attached::open(program.0.id().cast_signed()).unwrap(), program.pid());
    let error = attached.each_thread(|_| program.0.kill().unwrap()).unwrap_err();
    assert!(error.is_usage() && error.to_string().starts_with(&format!("process {pid} exited")), "{error}");
    run(["stack", &pid]).complains(2, "exited");
}

/// The Java frames of each of the program's own threads, by the thread's id.
fn parse_jstack(text: &str) -> BTreeMap<u64, Vec<String>> {
    let own = text.split("\n\"").filter(|thread| thread.starts_with("cold-") || thread.starts_with("warm-"));
    let threads = own.map(|thread| {
        let id = thread.split_once(" nid=").unwrap().1.split(' ').next().unwrap();
        let id = id.strip_prefix("0x").map_or_else(|| id.parse(), |digits| u64::from_str_radix(digits, 16));
        let frames = thread.lines().filter_map(|line| line.strip_prefix("\tat ")).map(|frame| {
            let (name, place) = frame.trim_end_matches(')').split_once('(').unwrap();
            let place = place.rsplit('/').next().filter(|place| place.contains(':'));
            format!("{} {}", without_hidden_class(name), place.unwrap_or_default())
        });
        (id.unwrap(), frames.collect())
    });
    threads.collect()
}

/// Each tool spells a lambda's class in its own way.
fn without_hidden_class(name: &str) -> String {
    name.split_once("$$Lambda")
        .map_or(name.into(), |(host, _)| format!("{host} {}", name.rsplit('.').next().unwrap()))
}

fn agrees_with_jstack(jdk: Jdk) {
    let build = Build::new(jdk.arch);
    let jvm = Running::start(Command::new(jdk.tool("java")).args([
        "-Xbatch",
        "-cp",
        &classes(&build, &["Parked"]),
        "Parked",
    ]));
    let threads = jvm.threads();
    let output = Command::new(jdk.tool("jstack")).arg(jvm.pid()).output().unwrap().stdout;
    // jstack garbles a character beyond 16 bits, and JDK 11's any that spans two of its reads.
    let in_ascii = |text: &str| text.replace(|c: char| !c.is_ascii(), "");
    let expected = parse_jstack(&in_ascii(&String::from_utf8_lossy(&output)));
    assert!(threads.iter().any(|thread| thread.to_string().contains("Parked.größe𝒳")));
    assert_eq!(expected.len(), 10, "{}", output.escape_ascii());
    let mut inlined = 0;
    for (id, expected) in expected {
        let thread = threads.iter().find(|thread| thread["id"] == id).unwrap();
        let frames =
            thread["frames"].as_array().unwrap().iter().map(|frame| frame["methods"].as_array().unwrap());
        inlined += frames.clone().filter(|methods| methods.len() > 1).count();
        let actual = frames.flatten().map(|method| {
            let place = method["file"]
                .as_str()
                .zip(method["line"].as_u64())
                .map(|(file, line)| format!("{file}:{line}"));
            format!(
                "{} {}",
                without_hidden_class(&in_ascii(method["name"].as_str().unwrap())),
                place.unwrap_or_default()
            )
        });
        assert_eq!(actual.collect::<Vec<_>>(), expected);
    }
    assert!(inlined >= 5 && threads.iter().all(|thread| thread["truncated"].is_null()), "{threads:#?}");
    jvm.finish();
}

fn busy(jdk: Jdk) {
    let build = Build::new(jdk.arch);
    let jvm =
        Running::start(Command::new(jdk.tool("java")).args(["-cp", &classes(&build, &["Busy"]), "Busy"]));
    let threads: Vec<_> = (0..if is_thorough() { 1000 } else { 30 }).flat_map(|_| jvm.threads()).collect();
    let truncated: Vec<_> = threads.iter().filter(|thread| !thread["truncated"].is_null()).collect();
    assert!(truncated.len() * 1000 <= threads.len(), "{truncated:#?}");
    println!("{} of {} stacks were truncated", truncated.len(), threads.len());
    assert!(jvm.finish().ends_with(" right\n"));
}
