//! The way in: counting, logging, hooks, injected failures, blocking and fork detection.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::args::{Args, Outcome, Stop, refuse, require};
use crate::code::*;
use crate::config::Config;
use crate::host::OsMapping;
use crate::report::{CallRecord, Copied, Leak, Rule, Usage, Violation};
use crate::state::State;

const LOG_LENGTH: usize = 1 << 16;
const MAX_PENDING_ERRORS: usize = 16;
/// How often a machine looks at the card while it waits for another process, or another may wait for it.
const CARD_POLL: Duration = Duration::from_millis(1);

/// Who makes a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// The code under test. Its calls are counted, logged, hooked and failed, and what it holds can leak.
    Client,
    /// The test itself, playing the framework around that code. None of this applies to it.
    Framework,
}

/// Calls that are to fail, with no effect on the machine.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The call's name, or `None` for calls of any name.
    pub call: Option<String>,
    /// How many such calls succeed first.
    pub skip: u64,
    /// How many then fail.
    pub times: u64,
    /// Their code, or `None` for the one that each most likely fails with.
    pub code: Option<i32>,
}

type Hook = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
struct Inner {
    state: State,
    counts: BTreeMap<Arc<str>, u64>,
    log: VecDeque<CallRecord>,
    hooks: BTreeMap<String, Hook>,
    failures: Vec<Failure>,
    injected: u64,
    blocked: u64,
    /// The thread of `serve_other_processes`, from the first record that one of them could wait for.
    server: Option<JoinHandle<()>>,
}

/// One simulated host with its devices.
pub struct Machine {
    inner: Arc<Mutex<Inner>>,
    changed: Condvar,
    /// The process that first called the runtime.
    owner: AtomicU32,
    /// A counter that forked children share with their parent.
    calls_after_fork: OsMapping,
}

/// Names the calling thread. It has no destructor, so calls work while a thread or the process exits.
fn thread_token() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    thread_local!(static TOKEN: Cell<u64> = const { Cell::new(0) });
    if TOKEN.get() == 0 {
        TOKEN.set(LAST.fetch_add(1, Relaxed) + 1);
    }
    TOKEN.get()
}

/// Whether a call returns a pointer or a number, and so 0 when it fails.
fn returns_value(name: &str) -> bool {
    matches!(
        name,
        "aclGetRecentErrMsg"
            | "aclrtGetSocName"
            | "aclrtAllocatorCreateDesc"
            | "aclCreateTensor"
            | "aclCreateScalar"
            | "aclGetCompileoptSize"
            | "HcclGetCommConfigCapability"
    )
}

fn failed(name: &str, code: i32) -> u64 {
    if returns_value(name) { 0 } else { code as u64 }
}

fn likely_failure(name: &str) -> i32 {
    match name {
        _ if name.starts_with("aclrtMalloc") || name == "aclrtReserveMemAddress" => RT_MEMORY_ALLOCATION,
        _ if name.starts_with("gmem") => -1,
        _ if name.starts_with("Hc") => HCCL_E_INTERNAL,
        _ => RT_DRV_INTERNAL_ERROR,
    }
}

/// Runs what other processes wait for, as a real device would while this process makes no call.
fn serve_other_processes(inner: &Mutex<Inner>) {
    loop {
        std::thread::sleep(CARD_POLL);
        let mut inner = inner.lock().unwrap_or_else(PoisonError::into_inner);
        if inner.server.is_none() {
            return;
        }
        if !inner.state.ipc.records.is_empty() {
            inner.state.run_demanded_records();
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if !self.is_forked_child() {
            self.stop_serving();
        }
    }
}

impl Inner {
    /// Counts a call, and returns its name in a form that the log can keep.
    fn count(&mut self, name: &str) -> Arc<str> {
        let name = self.counts.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone());
        *self.counts.entry(name.clone()).or_default() += 1;
        name
    }

    fn inject(&mut self, name: &str) -> Outcome {
        let mut code = None;
        let applies = |failure: &&mut Failure| match &failure.call {
            Some(call) => call == name,
            None => name != "aclGetRecentErrMsg",
        };
        for failure in self.failures.iter_mut().filter(applies) {
            if failure.skip > 0 {
                failure.skip -= 1;
            } else if failure.times > 0 {
                failure.times -= 1;
                code = Some(failure.code.unwrap_or_else(|| likely_failure(name)));
            }
        }
        self.injected += u64::from(code.is_some());
        code.map_or(Ok(()), |code| refuse(code, "injected failure"))
    }
}

impl Machine {
    /// A machine on which nothing has happened yet.
    pub fn new(config: Config) -> Self {
        Self {
            inner: Arc::new(Mutex::new(Inner { state: State::new(config), ..Inner::default() })),
            changed: Condvar::new(),
            owner: AtomicU32::new(0),
            calls_after_fork: OsMapping::new(8, libc::MAP_SHARED).expect("one page can be mapped"),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.lock().state)
    }

    /// Ends the machine's own thread, which must not outlive the library that has its code.
    pub(crate) fn stop_serving(&self) {
        let server = self.lock().server.take();
        if let Some(server) = server {
            let _ = server.join();
        }
    }

    fn calls_after_fork(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned, zeroed, used only here, and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.calls_after_fork.start as *mut u64) }
    }

    pub(crate) fn is_forked_child(&self) -> bool {
        ![0, std::process::id()].contains(&self.owner.load(Relaxed))
    }

    /// Makes the call with this C name. Returns its result code, sign-extended, or its pointer.
    ///
    /// # Safety
    /// The arguments, each widened to 64 bits, must meet the call's C contract. Handles and device addresses
    /// are checked and may have any value.
    pub unsafe fn call(&self, caller: Caller, name: &str, args: &[u64]) -> u64 {
        // The version queries only read files. torch_npu makes one as it is imported, and programs fork after that.
        if !name.starts_with("aclsys") {
            let _ = self.owner.compare_exchange(0, std::process::id(), Relaxed, Relaxed);
        }
        // A thread that is gone may have held the lock at the fork, so a child must not take it.
        if self.is_forked_child() {
            self.calls_after_fork().fetch_add(1, Relaxed);
            return failed(name, likely_failure(if name.starts_with("acl") { "" } else { name }));
        }
        // SAFETY: passed on from our caller.
        let args = unsafe { Args::new(args) };
        let counted = caller == Caller::Client && !name.starts_with("couloirSim");
        let outcome = match name {
            "couloirSimRunOperator" => return self.run_operator(args) as u64,
            "couloirSimGet" => self.get(args),
            "couloirSimFail" => self.fail_from_c(args),
            "couloirSimResetCounts" => {
                self.reset_counts();
                Ok(0)
            }
            "couloirSimResetPeaks" => {
                self.reset_peaks();
                Ok(0)
            }
            _ if counted => self.client_call(name, args),
            _ => self.run(self.lock(), name, args, false).1,
        };
        outcome.unwrap_or_else(|stop| {
            let Stop::Refused(code, why) = stop else { unreachable!("`run` waits out a blocked call") };
            let mut inner = self.lock();
            let errors = &mut inner.state.threads.entry(thread_token()).or_default().errors;
            if errors.len() == MAX_PENDING_ERRORS {
                errors.remove(0);
            }
            errors.push(format!("{name}: {why}"));
            failed(name, code)
        })
    }

    fn client_call(&self, name: &str, args: Args) -> Outcome<u64> {
        let mut inner = self.lock();
        let kept_name = inner.count(name);
        if let Some(hook) = inner.hooks.get(name).cloned() {
            drop(inner);
            hook();
            drop(hook);
            inner = self.lock();
        }
        let (mut inner, outcome) = match inner.inject(name) {
            Ok(()) => self.run(inner, name, args, true),
            Err(stop) => (inner, Err(stop)),
        };
        if inner.log.len() == LOG_LENGTH {
            inner.log.pop_front();
        }
        let code = if let Err(Stop::Refused(code, _)) = outcome { code } else { 0 };
        inner.log.push_back(CallRecord { name: kept_name, args: args.for_log(), code });
        outcome
    }

    /// Makes the call, again and again for as long as it is blocked and has not timed out.
    fn run<'a>(
        &'a self,
        mut inner: MutexGuard<'a, Inner>,
        name: &str,
        args: Args,
        counted: bool,
    ) -> (MutexGuard<'a, Inner>, Outcome<u64>) {
        let (timeout_ms, timeout_code) = match name {
            "aclrtSynchronizeStreamWithTimeout" => (args.int(1), RT_STREAM_SYNC_TIMEOUT),
            "aclrtSynchronizeDeviceWithTimeout" => (args.int(0), RT_STREAM_SYNC_TIMEOUT),
            "aclrtSynchronizeEventWithTimeout" => (args.int(1), RT_EVENT_SYNC_TIMEOUT),
            _ => (-1, 0),
        };
        let mut blocked_since = None;
        loop {
            let state = &mut inner.state;
            name.clone_into(&mut state.call);
            (state.thread, state.counted) = (thread_token(), counted);
            let outcome = require(timeout_ms >= -1, RT_PARAM_INVALID, "the timeout is below -1")
                .and_then(|()| state.dispatch(name, args));
            if !matches!(outcome, Err(Stop::Blocked)) {
                if inner.server.is_none() && !inner.state.ipc.records.is_empty() {
                    let shared = self.inner.clone();
                    inner.server = Some(std::thread::spawn(move || serve_other_processes(&shared)));
                }
                if inner.blocked > 0 {
                    self.changed.notify_all();
                }
                return (inner, outcome);
            }
            let limit = u64::try_from(timeout_ms).map_or(u64::MAX, |ms| ms.min(state.config.max_timeout_ms));
            let waited = blocked_since.get_or_insert_with(Instant::now).elapsed();
            let Some(left) = Duration::from_millis(limit).checked_sub(waited) else {
                return (inner, refuse(timeout_code, "the wait timed out"));
            };
            let left = if state.card.is_some() { left.min(CARD_POLL) } else { left };
            inner.blocked += 1;
            inner = self.changed.wait_timeout(inner, left).unwrap_or_else(PoisonError::into_inner).0;
            inner.blocked -= 1;
        }
    }

    fn fail_from_c(&self, args: Args) -> Outcome<u64> {
        let code = Some(args.int(3)).filter(|&code| code != 0);
        match args[2] {
            0 => self.stop_failing(),
            times => self.fail(Failure { call: args.text(0).ok(), skip: args[1], times, code }),
        }
        Ok(0)
    }

    fn read_card(&self, gauge: impl FnOnce(&State) -> Outcome<u64>) -> Outcome<u64> {
        self.change(|state| state.join_card().and_then(|()| gauge(state)))
    }

    #[track_caller]
    fn card_gauge(&self, gauge: impl FnOnce(&State) -> Outcome<u64>) -> u64 {
        match self.read_card(gauge) {
            Ok(value) => value,
            Err(Stop::Refused(_, why)) => panic!("{why}"),
            Err(Stop::Blocked) => unreachable!("a gauge waits for no work"),
        }
    }

    fn get(&self, args: Args) -> Outcome<u64> {
        let device = || self.change(|state| state.device_index(args.int(1)));
        let value = match args.text(0)?.as_str() {
            "calls" => self.calls(),
            "acl_calls" => {
                self.counts().iter().filter(|(name, _)| name.starts_with("acl")).map(|(_, n)| n).sum()
            }
            "driver_ns" => {
                self.counts().iter().map(|(name, count)| count * crate::costs::cost_of(name)).sum()
            }
            "copied_to_device" => self.copied().to_device,
            "copied_to_host" => self.copied().to_host,
            "violations" => self.violations().len() as u64,
            "leaks" => self.leaks().len() as u64,
            "pinned" => self.pinned().now,
            "peak_pinned" => self.pinned().peak,
            "reserved_addresses" => self.reserved_addresses().now,
            "peak_reserved_addresses" => self.reserved_addresses().peak,
            "mappings" => self.mappings().now,
            "peak_mappings" => self.mappings().peak,
            "blocked_threads" => self.blocked_threads(),
            "launch_queue" => self.launches_waiting(),
            "eagerly_freed" => self.eagerly_freed(),
            "rdma_ranges" => self.rdma_ranges().len() as u64,
            "physical" => self.physical(device()? as u32).now,
            "peak_physical" => self.physical(device()? as u32).peak,
            "card_physical" => {
                let device = device()?;
                self.read_card(|state| state.used_bytes(device))?
            }
            "card_exports" => self.read_card(State::live_exports)?,
            "references" => self.device_references(device()? as u32),
            "events" => self.events(device()? as u32).now,
            name if ["acl", "gmem", "Hc"].iter().any(|prefix| name.starts_with(prefix)) => self.count(name),
            name => return refuse(INVALID_PARAM, format!("there is no gauge {name}")),
        };
        args.out(2)?.put(value).map(|()| 0)
    }
}

/// Controls and gauges.
impl Machine {
    /// The settings in force.
    pub fn config(&self) -> Config {
        self.lock().state.config.clone()
    }

    /// Changes settings in mid-run.
    pub fn configure(&self, change: impl FnOnce(&mut Config)) {
        let mut config = self.config();
        change(&mut config);
        self.lock().state.config = config;
    }

    /// Arranges for calls to fail.
    pub fn fail(&self, failure: Failure) {
        self.lock().failures.push(failure);
    }

    /// Cancels the failures that have not happened yet.
    pub fn stop_failing(&self) {
        self.lock().failures.clear();
    }

    /// How many calls have failed by arrangement.
    pub fn injected_failures(&self) -> u64 {
        self.lock().injected
    }

    /// Runs `hook` on the calling thread, with no lock held, before each call of this name. It replaces
    /// any earlier hook for the name, and must not panic.
    pub fn on_call(&self, name: &str, hook: impl Fn() + Send + Sync + 'static) {
        let _replaced = self.lock().hooks.insert(name.into(), Arc::new(hook));
    }

    /// How many calls the client has made.
    pub fn calls(&self) -> u64 {
        self.lock().counts.values().sum()
    }

    /// How many calls of this name the client has made.
    pub fn count(&self, name: &str) -> u64 {
        self.lock().counts.get(name).copied().unwrap_or(0)
    }

    /// The count of each call that the client has made.
    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.lock().counts.iter().map(|(name, &count)| (name.to_string(), count)).collect()
    }

    /// The client's last 65,536 calls, in the order in which they returned.
    pub fn log(&self) -> Vec<CallRecord> {
        self.lock().log.iter().cloned().collect()
    }

    /// Zeroes the counts of calls and of bytes copied, and empties the log.
    pub fn reset_counts(&self) {
        let mut inner = self.lock();
        inner.counts.clear();
        inner.log.clear();
        inner.state.copied = Copied::default();
    }

    /// Lowers every peak to the quantity now.
    pub fn reset_peaks(&self) {
        let State { devices, pinned, reserved_addresses, virtual_mappings, .. } = &mut self.lock().state;
        let of_devices = devices.iter_mut().flat_map(|device| [&mut device.physical, &mut device.events]);
        for usage in of_devices.chain([pinned, reserved_addresses, virtual_mappings]) {
            usage.peak = usage.now;
        }
    }

    /// The bytes of the copies between the host and the devices that have run, whoever made them.
    pub fn copied(&self) -> Copied {
        self.lock().state.copied
    }

    /// How many threads are waiting for a stalled stream.
    pub fn blocked_threads(&self) -> u64 {
        self.lock().blocked
    }

    /// The bytes of a device's memory that this process holds.
    pub fn physical(&self, device: u32) -> Usage {
        self.lock().state.devices[device as usize].physical
    }

    /// The bytes taken with `aclrtMallocHost`.
    pub fn pinned(&self) -> Usage {
        self.lock().state.pinned
    }

    /// The bytes that all processes on the card hold on a device. Shared memory counts once.
    #[track_caller]
    pub fn card_physical(&self, device: u32) -> u64 {
        self.card_gauge(|state| state.used_bytes(device as usize))
    }

    /// How many shareable handles, keys and event handles are alive on the card.
    #[track_caller]
    pub fn card_exports(&self) -> u64 {
        self.card_gauge(State::live_exports)
    }

    /// The bytes of addresses taken with `aclrtReserveMemAddress`.
    pub fn reserved_addresses(&self) -> Usage {
        self.lock().state.reserved_addresses
    }

    /// How many mappings `aclrtMapMem` has made and not lost, on all devices.
    pub fn mappings(&self) -> Usage {
        self.lock().state.virtual_mappings
    }

    /// The events that exist on a device.
    pub fn events(&self, device: u32) -> Usage {
        self.lock().state.devices[device as usize].events
    }

    /// How many more times a device has been set than reset.
    pub fn device_references(&self, device: u32) -> u64 {
        self.lock().state.devices[device as usize].references
    }

    /// Whether device memory stands behind an address.
    pub fn is_mapped(&self, address: u64) -> bool {
        self.lock().state.mapping_around(address).is_some()
    }

    /// Whether an allocator is registered for the stream at this address.
    pub fn has_allocator(&self, stream: u64) -> bool {
        self.lock().state.allocators.contains_key(&stream)
    }

    /// How many kernels are in the launch queue.
    pub fn launches_waiting(&self) -> u64 {
        self.lock().state.launch_queue.queue.len()
    }

    /// The bytes that `gmemFreeEager` has dropped.
    pub fn eagerly_freed(&self) -> u64 {
        self.lock().state.eagerly_freed
    }

    /// The address and length of each range registered with HCCL, in order.
    pub fn rdma_ranges(&self) -> Vec<(u64, u64)> {
        self.lock().state.rdma_ranges.clone()
    }

    /// What the client has taken and not given back.
    pub fn leaks(&self) -> Vec<Leak> {
        self.lock().state.held.iter().map(|(&(resource, id), &bytes)| Leak { resource, id, bytes }).collect()
    }

    /// The rules broken so far, by the client or by the framework.
    pub fn violations(&self) -> Vec<Violation> {
        let mut all = self.lock().state.violations.clone();
        if let calls @ 1.. = self.calls_after_fork().load(Relaxed) {
            all.push(Violation {
                rule: Rule::CallAfterFork,
                detail: format!("{calls} calls in a forked child"),
            });
        }
        all
    }
}
