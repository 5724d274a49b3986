use std::fmt::Debug;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use couloir::manager::{Error, ManagerConfig, MemManager, MemType, OutOfMemory, Result};
use couloir::{BackendKind, Config, Refusal};
pub(crate) use couloir_sim::{Config as Machine, Sim};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;
pub(crate) const HBM: MemType = MemType::HBM;

/// A job that no other test has.
pub(crate) fn new_job() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("test-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

pub(crate) fn host_config() -> ManagerConfig {
    let mut config = ManagerConfig::from(Config::default());
    // Any test can be run under `COULOIR_CHECK`, though those that count bytes or calls then fail.
    config.pool.check = couloir::Config::default().resolved().unwrap().check;
    (config.pool.use_env, config.pool.backend, config.job) =
        (false, Some(BackendKind::Host), Some(new_job()));
    config
}

pub(crate) fn sim_config(sim: &Sim) -> ManagerConfig {
    let mut config = host_config();
    config.pool.backend = Some(BackendKind::Acl);
    (config.pool.acl_lib, config.pool.hccl_lib) = (Some(sim.acl_path().into()), Some(sim.hccl_path().into()));
    config
}

pub(crate) fn started(config: ManagerConfig) -> MemManager {
    let manager = MemManager::new(config);
    manager.initialize(&[HBM, MemType::P2P_DDR]).unwrap();
    manager
}

pub(crate) fn on_host() -> MemManager {
    started(host_config())
}

/// A manager on a simulated machine of its own, whose devices have `capacity` bytes.
pub(crate) fn on_sim(capacity: u64) -> (Sim, MemManager) {
    let sim = Sim::new(Machine::default().capacity(capacity));
    let manager = started(sim_config(&sim));
    (sim, manager)
}

/// A stream of device 0, and the simulator's handle for queueing kernels on it.
pub(crate) fn stream(sim: &Sim) -> (couloir::acl::Stream, couloir_sim::Stream) {
    let runtime = couloir::acl::Runtime::load(Some(sim.acl_path())).unwrap();
    runtime.set_device(0).unwrap();
    let stream = runtime.create_stream(0).unwrap();
    let kernels = sim.adopt_stream(stream.as_raw() as u64);
    (stream, kernels)
}

/// Checks that finalizing keeps nothing, breaks no rule and leaks nothing.
#[track_caller]
pub(crate) fn finish(sim: &Sim, manager: MemManager) {
    assert_eq!(manager.finalize().unwrap().kept, []);
    drop(manager);
    sim.assert_clean();
}

#[track_caller]
pub(crate) fn refusal<T: Debug>(result: Result<T>) -> Refusal {
    match result {
        Err(Error::Pool(couloir::Error::Refused(refusal))) => refusal,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn out_of_memory<T: Debug>(result: Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(error)) => *error,
        other => panic!("expected to run out of memory, got {other:?}"),
    }
}

/// The calling test, running again in a second process, where [`peer_job`] has a value.
pub(crate) struct Peer(Child);

pub(crate) fn peer_job() -> Option<String> {
    std::env::var("TEST_IS_PEER").and_then(|_| std::env::var("COULOIR_JOB")).ok()
}

/// In the peer: lets [`Peer::start`] return, and waits for [`Peer::finish`].
pub(crate) fn hand_over() {
    println!("\npeer is ready");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

impl Peer {
    pub(crate) fn start(job: &str) -> Self {
        let mut command = crate::child::this_test();
        command.arg("--nocapture");
        command.envs([("TEST_IS_PEER", "1"), ("COULOIR_JOB", job), ("COULOIR_BACKEND", "host")]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "peer is ready"), "the peer failed");
        Self(child)
    }

    pub(crate) fn finish(mut self) {
        assert!(self.0.wait().unwrap().success());
    }

    /// With SIGKILL.
    pub(crate) fn kill(mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Whether `work` returns `true` in a forked child within ten seconds.
pub(crate) fn passes_in_fork(work: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child runs only `work`, and never returns into the test harness.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(10);
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or(false);
            libc::_exit(i32::from(!passed));
        }
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}
