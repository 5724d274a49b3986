use couloir::acl::{Ascend, DeviceAllocator, MemoryType, Stream};
use couloir::{Config, Error, Pool, Refusal, Result, Shortage};
pub(crate) use couloir_sim::{Config as Machine, Profile, Sim};

pub(crate) use crate::child::in_child;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// An allocator on a machine of its own.
pub(crate) struct Rig {
    pub(crate) ascend: Ascend,
    pub(crate) sim: Sim,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::on(Machine::default())
    }

    pub(crate) fn on(machine: Machine) -> Self {
        Self::with(Sim::new(machine), |_| {})
    }

    pub(crate) fn with(sim: Sim, adjust: impl FnOnce(&mut Config)) -> Self {
        let mut config = config_for(&sim);
        adjust(&mut config);
        Self { ascend: Ascend::new(&config).unwrap(), sim }
    }

    pub(crate) fn pool(&self, device: u32) -> &Pool {
        self.ascend.pool(device, MemoryType::Hbm).unwrap()
    }

    /// A stream, and the simulator's handle for queueing kernels on it. The thread's context stays as it was.
    pub(crate) fn stream(&self, device: u32) -> (Stream, couloir_sim::Stream) {
        let stream = self.ascend.runtime().create_stream(device).unwrap();
        let before = self.sim.current_context();
        self.ascend.runtime().set_device(device).unwrap();
        let kernels = self.sim.adopt_stream(stream.as_raw() as u64);
        before.into_iter().for_each(|context| self.sim.set_context(context));
        (stream, kernels)
    }

    pub(crate) fn upload(&self, bytes: &[u8], to: u64) -> Result<()> {
        // SAFETY: the slice is valid, and the simulator checks device addresses.
        unsafe { self.ascend.copy_to_device(bytes.as_ptr(), to, bytes.len() as u64, None) }
    }

    pub(crate) fn download(&self, from: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        // SAFETY: as in `upload`.
        unsafe { self.ascend.copy_to_host(from, bytes.as_mut_ptr(), len, None) }.map(|()| bytes)
    }

    pub(crate) fn copy(&self, from: u64, to: u64, len: u64) -> Result<()> {
        let [from, to] = [from, to].map(|addr| couloir::Range::new(addr, len));
        // SAFETY: the simulator checks device addresses.
        unsafe { self.ascend.copy_between(from, to, None, None) }
    }

    /// Tears the allocator down, and checks that no rule was broken and nothing is left.
    #[track_caller]
    pub(crate) fn finish(self) {
        drop(self.ascend);
        self.sim.assert_clean();
    }
}

pub(crate) fn config_for(sim: &Sim) -> Config {
    let mut config = Config::default();
    // Any test can be run under `COULOIR_CHECK`, though those that count bytes or calls then fail.
    config.check = Config::default().resolved().unwrap().check;
    config.use_env = false;
    config.acl_lib = Some(sim.acl_path().into());
    config.gmem_lib = Some(sim.gmem_path().into());
    config
}

pub(crate) fn pattern(len: u64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub(crate) fn refusal<T: std::fmt::Debug>(result: Result<T>) -> Refusal {
    match result {
        Err(Error::Refused(refusal)) => refusal,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn shortage<T: std::fmt::Debug>(result: Result<T>) -> Shortage {
    match result {
        Err(Error::OutOfMemory(figures)) => figures.cause,
        other => panic!("expected to run out of memory, got {other:?}"),
    }
}
