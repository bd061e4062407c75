//! A plug-in's process. Nothing that it does, or fails to do, can hold the harness up.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel, sync_channel};
use std::time::{Duration, Instant};
use std::{fs, thread};

use framecheck_recording::protocol::Reply;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::unwinder::End;

/// Requests are sent, and replies read, in pieces of this size.
const BATCH: usize = 64 << 10;
/// A worker that was forked while this process started may hold its pipe open. So its end is
/// also looked for this often.
const POLL: Duration = Duration::from_millis(20);

/// It may write out coverage or a summary at the end of its input.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

pub(super) struct Child {
    process: process::Child,
    /// Requests that have not been sent yet.
    pub outbox: Vec<u8>,
    requests: Sender<Vec<u8>>,
    replies: Receiver<Vec<u8>>,
    inbox: Vec<u8>,
    /// How much of `inbox` has been decoded.
    taken: usize,
}

impl Child {
    /// The thread that writes to it is also its parent, since the ptrace stepper waits for
    /// all children of its own thread.
    pub fn start(words: &[OsString]) -> io::Result<Self> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        let ((requests, to_write), (started, has_started)) = (channel::<Vec<u8>>(), channel());
        thread::Builder::new().spawn(move || {
            let mut process = command.spawn();
            let mut input = process.as_mut().ok().and_then(|process| process.stdin.take());
            let _ = started.send(process);
            for bytes in to_write {
                input.take_if(|input| bytes.is_empty() || input.write_all(&bytes).is_err());
            }
        })?;
        let mut process = has_started.recv().map_err(io::Error::other)??;
        let (output, (read, replies)) = (process.stdout.take(), sync_channel(16));
        let this = Self { process, outbox: Vec::new(), requests, replies, inbox: Vec::new(), taken: 0 };
        thread::Builder::new().spawn(move || {
            let (Some(mut output), mut buffer) = (output, vec![0; BATCH]) else { return };
            while let Ok(length @ 1..) = output.read(&mut buffer)
                && read.send(buffer[..length].to_vec()).is_ok()
            {}
        })?;
        Ok(this)
    }

    /// Sends the outbox if it holds a whole batch.
    pub fn send_batch(&mut self) {
        if self.outbox.len() >= BATCH {
            self.send();
        }
    }

    fn send(&mut self) {
        if !self.outbox.is_empty() {
            let _ = self.requests.send(std::mem::take(&mut self.outbox));
        }
    }

    /// Ends its input, and gives it a moment to exit.
    pub fn dismiss(mut self) {
        let (start, _) = (Instant::now(), self.requests.send(Vec::new()));
        while matches!(self.process.try_wait(), Ok(None)) && start.elapsed() < TIME_TO_EXIT {
            thread::sleep(start.elapsed() / 4);
        }
    }

    /// The next reply, or what has become of the process instead.
    pub fn receive(&mut self, deadline: Instant) -> Result<Reply, End> {
        let mut status = None;
        loop {
            let mut unread = &self.inbox[self.taken..];
            if let Some(reply) = Reply::decode(&mut unread).map_err(garbled)? {
                self.taken = self.inbox.len() - unread.len();
                return Ok(reply);
            }
            self.inbox.drain(..std::mem::take(&mut self.taken));
            let arrived = self.replies.try_recv().or_else(|_| {
                self.send();
                self.replies.recv_timeout(POLL)
            });
            match (arrived, status) {
                (Ok(bytes), _) => self.inbox.extend(bytes),
                // What it wrote before it ended has had time to arrive.
                (Err(_), Some(status)) => return Err(End::Crashed(format!("it ended with {status}"))),
                (Err(error), None) => {
                    if error == RecvTimeoutError::Disconnected {
                        thread::sleep(Duration::from_millis(1));
                    }
                    status = self.process.try_wait().ok().flatten();
                }
            }
            if status.is_none() && Instant::now() > deadline {
                return Err(End::TimedOut);
            }
        }
    }
}

pub(super) fn garbled(how: String) -> End {
    End::Crashed(format!("its reply is garbled: {how}"))
}

/// A wrapper, such as a shell script, may have started the real plug-in. It stays in our process
/// group so that an interrupt from the terminal reaches it, and is found by its parent instead.
fn descendants(pid: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String =
        tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    let children = lists.split_whitespace().filter_map(|child| child.parse().ok());
    children.flat_map(|child| descendants(child).into_iter().chain([child])).collect()
}

impl Drop for Child {
    fn drop(&mut self) {
        if matches!(self.process.try_wait(), Ok(None)) {
            for pid in descendants(self.process.id()) {
                let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
            }
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
