//! Waiting for other threads, and making them see our writes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use couloir_core::Refusal;
use rustix::thread::{MembarrierCommand, Pid, membarrier};

use crate::DriverError;

/// The name of the threads of [`repeat`].
const REPEATER: &str = "couloir-decay";
/// The longest that such a thread keeps alive a process whose own threads have ended.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Calls `attempt` until it gives a value, sleeping in between, or until `timeout` is over.
pub fn wait_until<T>(timeout: Duration, mut attempt: impl FnMut() -> Option<T>) -> Result<T, Refusal> {
    let mut started = None;
    loop {
        if let Some(value) = attempt() {
            return Ok(value);
        }
        let waited =
            Some(started.get_or_insert_with(Instant::now).elapsed()).filter(|&waited| waited < timeout);
        pause((waited.ok_or(Refusal::Busy)? / 8).clamp(Duration::from_micros(20), Duration::from_millis(1)));
    }
}

/// Returns `true`, as a [`Platform`](couloir_core::Platform) does that can let other threads run.
pub(crate) fn pause(time: Duration) -> bool {
    // The C library's call would let a thread be cancelled inside `malloc`.
    let _ = time.try_into().map(|time| rustix::thread::nanosleep(&time));
    true
}

/// A number, not zero, that no other running thread has. A forked child's one thread keeps the number that it had.
#[inline]
pub(crate) fn current() -> usize {
    // SAFETY: the call has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// The time on one of the kernel's clocks. Unlike `rustix`'s, the C library's call works under valgrind.
pub(crate) fn now(clock: libc::clockid_t) -> Duration {
    // SAFETY: zeros are a valid `timespec`, which the call only writes to.
    let now = unsafe {
        let mut now: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(clock, &mut now);
        now
    };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// The CPUs that this thread may run on. Unlike the standard library's count, this does not allocate.
pub(crate) fn cpus() -> usize {
    rustix::thread::sched_getaffinity(None).map_or(usize::MAX, |set| set.count() as usize)
}

/// Calls `work` on a thread of its own each `period`, until it returns `false` or the program's own threads have all
/// ended. The thread takes no signal.
pub(crate) fn repeat(
    period: Duration,
    work: impl FnMut() -> bool + Send + 'static,
) -> Result<(), DriverError> {
    Repeater::start(period, period, work).map(drop)
}

/// A thread as of [`repeat`] that can be stopped. Dropping this leaves it running.
pub(crate) struct Repeater {
    /// It returns its id.
    thread: Option<JoinHandle<Pid>>,
    is_stopped: Arc<AtomicBool>,
    process: u32,
}

impl Repeater {
    /// The first call comes after `first`.
    pub(crate) fn start(
        first: Duration,
        period: Duration,
        mut work: impl FnMut() -> bool + Send + 'static,
    ) -> Result<Self, DriverError> {
        let thread = std::thread::Builder::new().name(REPEATER.into()).stack_size(256 << 10);
        let (is_stopped, mut time) = (Arc::new(AtomicBool::new(false)), first);
        let stop = is_stopped.clone();
        let run = move || {
            while sleep_in_company(time, &stop) && work() {
                time = period;
            }
            rustix::thread::gettid()
        };
        // SAFETY: zeros are a valid set of signals. The new thread inherits the mask, and this one gets its own back.
        let spawned = unsafe {
            let [mut all, mut before]: [libc::sigset_t; 2] = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            let spawned = thread.spawn(run);
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            spawned
        };
        let thread = Some(spawned.map_err(|error| DriverError::os("pthread_create", &error))?);
        Ok(Self { thread, is_stopped, process: std::process::id() })
    }

    /// Waits until the kernel no longer counts the thread, which is a moment after it can be joined.
    pub(crate) fn stop(mut self) {
        let Some(thread) = self.thread.take_if(|_| self.process == std::process::id()) else { return };
        self.is_stopped.store(true, Relaxed);
        thread.thread().unpark();
        if let Ok(id) = thread.join() {
            let task = format!("/proc/self/task/{}", id.as_raw_nonzero());
            let _ = wait_until(LONGEST_SLEEP, || rustix::fs::stat(&task).err());
        }
    }
}

impl Drop for Repeater {
    fn drop(&mut self) {
        // In a forked child the handle may name another thread by now.
        std::mem::forget(self.thread.take_if(|_| self.process != std::process::id()));
    }
}

/// Sleeps for `time` and returns `true`, unless it is stopped or only threads of [`repeat`] are left.
fn sleep_in_company(time: Duration, is_stopped: &AtomicBool) -> bool {
    let (started, mut left) = (Instant::now(), time);
    while !left.is_zero() {
        std::thread::park_timeout(left.min(LONGEST_SLEEP));
        if is_stopped.load(Relaxed) || only_repeaters_are_left() {
            return false;
        }
        left = time.saturating_sub(started.elapsed());
    }
    true
}

/// A process whose first thread has called `pthread_exit` ends with its last one.
fn only_repeaters_are_left() -> bool {
    // The link goes with the first thread. Asking takes neither memory nor a file descriptor.
    if rustix::fs::stat(c"/proc/self/exe").err() != Some(rustix::io::Errno::NOENT) {
        return false;
    }
    let is_repeater = |task: std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.trim_end() == REPEATER)
    };
    // The first thread stays listed, ahead of the others.
    std::fs::read_dir("/proc/self/task")
        .is_ok_and(|tasks| tasks.skip(1).all(|task| task.is_ok_and(is_repeater)))
}

/// Runs a full memory barrier on every thread of the process, and returns whether the kernel allowed that.
pub fn barrier() -> bool {
    // Registering can take milliseconds, so it waits until the first barrier fails for lack of it.
    let run = || membarrier(MembarrierCommand::PrivateExpedited);
    run().or_else(|_| membarrier(MembarrierCommand::RegisterPrivateExpedited).and_then(|()| run())).is_ok()
}
