//! Keeps a stepped thread on the CPU of the thread that steps it.
//!
//! Only one of the two runs at a time. Left alone, the kernel wakes each on an idle CPU, which
//! takes far longer than the step.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// After this many steps the pair is let go for one, so that the kernel can move it off a CPU
/// that another pair is using.
const STEPS: u32 = 256;
const THIS_THREAD: Pid = Pid::from_raw(0);

/// Dropping it gives both threads their own CPUs back.
#[derive(Default)]
pub(crate) struct Lockstep {
    /// The threads that are pinned, and where each may run otherwise.
    pinned: Vec<(Pid, CpuSet)>,
    steps: u32,
}

impl Lockstep {
    /// Call it ahead of each step of `task`. A system call runs unpinned, so that the program
    /// cannot see the pinning, or pass it on to a thread that it starts.
    pub fn prepare(&mut self, task: Pid, is_system_call: bool) {
        self.steps += 1;
        if is_system_call || self.steps > STEPS {
            *self = Self::default();
        } else if self.steps == 1 {
            // It is only quicker, so a sandbox may refuse it.
            let _ = self.pin(task);
        }
    }

    fn pin(&mut self, task: Pid) -> nix::Result<()> {
        let (cpu, mut only) = (sched_getcpu()?, CpuSet::new());
        only.set(cpu)?;
        for thread in [task, THIS_THREAD] {
            let allowed = sched_getaffinity(thread)?;
            if !allowed.is_set(cpu)? {
                break;
            }
            sched_setaffinity(thread, &only)?;
            self.pinned.push((thread, allowed));
        }
        Ok(())
    }
}

impl Drop for Lockstep {
    fn drop(&mut self) {
        self.pinned.iter().for_each(|(thread, allowed)| _ = sched_setaffinity(*thread, allowed));
    }
}
