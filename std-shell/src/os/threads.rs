//! Waiting for other threads, and making them see our writes.

use std::time::{Duration, Instant};

use couloir_core::Refusal;
use rustix::thread::{MembarrierCommand, membarrier};

use crate::DriverError;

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

/// Calls `work` on a thread of its own each `period`, until it returns `false`. The thread takes no signal.
pub(crate) fn repeat(
    period: Duration,
    mut work: impl FnMut() -> bool + Send + 'static,
) -> Result<(), DriverError> {
    let thread = std::thread::Builder::new().name("couloir-decay".into()).stack_size(256 << 10);
    let run = move || loop {
        std::thread::sleep(period);
        if !work() {
            break;
        }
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
    spawned.map(drop).map_err(|error| DriverError::os("pthread_create", &error))
}

/// Runs a full memory barrier on every thread of the process, and returns whether the kernel allowed that.
pub fn barrier() -> bool {
    // Registering can take milliseconds, so it waits until the first barrier fails for lack of it.
    let run = || membarrier(MembarrierCommand::PrivateExpedited);
    run().or_else(|_| membarrier(MembarrierCommand::RegisterPrivateExpedited).and_then(|()| run())).is_ok()
}
