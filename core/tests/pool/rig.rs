//! A pool on the model device, used as an application would use it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use couloir_core::{
    Awaited, Block, Budget, Capabilities, Check, Error, Event, Extent, ExtentKind, Finding, Inspector,
    MemoryKind, Mode, Platform, Pool, PoolConfig, Pressure, Range, Refusal, Request, Shortage, Sibling,
    Stream, TableSource,
};

use super::device::{Device, Heir, Injected};
use super::inspector::Eyes;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;
pub(crate) const PAGE: u64 = 2 * MIB;
pub(crate) const MODES: [Mode; 2] = [Mode::Tight, Mode::Steady];
pub(crate) const A: Stream = Stream::new(0);
pub(crate) const B: Stream = Stream::new(1);
pub(crate) const C: Stream = Stream::new(2);

type Lock = spin::mutex::SpinMutex<()>;
pub(crate) type TestPool = Pool<Device, Surroundings>;

pub(crate) struct SystemTables;

// SAFETY: it passes the calls on to the system allocator.
unsafe impl TableSource for SystemTables {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        assert!(layout.size() > 0);
        // SAFETY: the size is not zero.
        NonNull::new(unsafe { System.alloc(layout) })
    }

    unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller passes what `allocate` returned.
        unsafe { System.dealloc(ptr.as_ptr(), layout) }
    }
}

/// A budget, and the pools that draw on it.
pub(crate) struct Family {
    pub(crate) budget: Budget<Lock>,
    pools: Mutex<Vec<Weak<TestPool>>>,
}

impl Family {
    pub(crate) fn new(limit: Option<u64>) -> Arc<Self> {
        Arc::new(Self { budget: Budget::new(limit), pools: Mutex::default() })
    }
}

thread_local! {
    static SLOW_PATHS: Cell<u32> = const { Cell::new(0) };
}

type Relief = Box<dyn FnMut(Pressure) -> bool + Send>;

pub(crate) struct Surroundings {
    device: Device,
    family: Arc<Family>,
    /// A budget of its own, inside the family's.
    pub(crate) own_budget: OnceLock<Budget<Lock>>,
    pub(crate) relief: Mutex<Option<Relief>>,
    pub(crate) eyes: Eyes,
    pub(crate) events: Mutex<Vec<Event>>,
    pub(crate) long_waits: Mutex<Vec<(Awaited, u64)>>,
}

impl Platform for Surroundings {
    type Lock = Lock;

    fn budget(&self) -> &Budget<Lock> {
        self.own_budget.get().unwrap_or(&self.family.budget)
    }

    fn device_budget(&self) -> &Budget<Lock> {
        &self.family.budget
    }

    fn relieve(&self, pressure: Pressure) -> bool {
        self.relief.lock().unwrap().as_mut().is_some_and(|relief| relief(pressure))
    }

    fn for_each_sibling(&self, visit: &mut dyn FnMut(&dyn Sibling)) {
        let pools = self.family.pools.lock().unwrap().clone();
        let others =
            pools.iter().filter_map(Weak::upgrade).filter(|pool| !std::ptr::eq(pool.platform(), self));
        others.for_each(|pool| visit(&*pool));
    }

    fn pause(&self, time: Duration) -> bool {
        std::thread::sleep(time);
        true
    }

    /// Only the device's waits take any time.
    fn now(&self) -> Duration {
        self.device.machine().clock
    }

    fn thread(&self) -> usize {
        self.device.machine().thread
    }

    fn note_long_wait(&self, what: Awaited, time: Duration) {
        self.long_waits.lock().unwrap().push((what, time.as_secs()));
    }

    fn enter_slow_path(&self) -> bool {
        SLOW_PATHS.replace(SLOW_PATHS.get() + 1) > 0
    }

    fn leave_slow_path(&self) {
        SLOW_PATHS.set(SLOW_PATHS.get() - 1);
    }

    fn emit(&self, event: Event) {
        self.events.lock().unwrap().push(event);
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        (self.eyes.level != Check::Off).then_some(&self.eyes)
    }
}

/// Tells the device, just before the pool is dropped, that the blocks left live are no longer wanted.
struct Teardown(Device);

impl Drop for Teardown {
    fn drop(&mut self) {
        self.0.machine().live.clear();
        self.0.machine().captured.clear();
        self.0.machine().bad.clear();
    }
}

/// A request, or the size of a block that has no work but what the test declares.
pub(crate) trait Wanted {
    fn request(self) -> Request;
}

impl Wanted for Request {
    fn request(self) -> Request {
        self
    }
}

impl Wanted for u64 {
    fn request(self) -> Request {
        Request::new(self).declared()
    }
}

#[derive(Clone)]
pub(crate) struct Rig {
    teardown: Arc<Teardown>,
    pub(crate) pool: Arc<TestPool>,
    pub(crate) device: Device,
}

impl Rig {
    /// A pool with a limit, on a device that never runs out.
    pub(crate) fn new(kind: MemoryKind, mode: Mode, limit: Option<u64>) -> Self {
        Self::on(&Device::new(kind, u64::MAX), PoolConfig::new(mode), &Family::new(limit))
    }

    pub(crate) fn paged(mode: Mode, limit: Option<u64>) -> Self {
        Self::new(MemoryKind::Pages, mode, limit)
    }

    /// A steady pool that stitches, with a limit.
    pub(crate) fn stitching(limit: Option<u64>) -> Self {
        Self::on(&Device::aliasing(u64::MAX), PoolConfig::new(Mode::Steady), &Family::new(limit))
    }

    pub(crate) fn on(device: &Device, config: PoolConfig, family: &Arc<Family>) -> Self {
        let pool = Self::pool_on(device, config, family);
        Self { teardown: Arc::new(Teardown(device.clone())), pool, device: device.clone() }
    }

    fn pool_on(device: &Device, config: PoolConfig, family: &Arc<Family>) -> Arc<TestPool> {
        let (level, queues) = device.check;
        let surroundings = Surroundings {
            eyes: Eyes { device: device.clone(), level, queues, line: 0.into(), findings: Mutex::default() },
            device: device.clone(),
            own_budget: OnceLock::new(),
            relief: Mutex::default(),
            family: family.clone(),
            events: Mutex::default(),
            long_waits: Mutex::default(),
        };
        let pool = Arc::new(Pool::new(device.clone(), surroundings, config, &SystemTables));
        family.pools.lock().unwrap().push(Arc::downgrade(&pool));
        pool
    }

    /// A new pool on the same device, after this one has vanished without a call.
    pub(crate) fn restart(&self, limit: Option<u64>) -> Self {
        self.pool.before_fork();
        // SAFETY: this thread has just called `before_fork`.
        unsafe { self.pool.after_fork(true, false) };
        self.device.machine().forget_fences();
        let pool = Self::pool_on(&self.device, *self.pool.config(), &Family::new(limit));
        Self { pool, ..self.clone() }
    }

    /// Retires `range`, and has the device watch it.
    pub(crate) fn retire(&self, range: Range) -> Result<(), Refusal> {
        self.pool.retire_range(range)?;
        let unit = self.device.properties.alignment;
        self.device.machine().spoil(range.addr / unit * unit, range.end().next_multiple_of(unit));
        Ok(())
    }

    pub(crate) fn can(&self, capability: Capabilities) -> bool {
        self.device.properties.capabilities.contains(capability)
    }

    /// Allocates, and has the device check the block.
    pub(crate) fn try_allocate(&self, request: impl Wanted) -> Result<Block, Error<Injected>> {
        let request = request.request();
        Ok(self.accept(self.pool.allocate(request)?, request))
    }

    /// Has the device check a block that the pool has just given for `request`.
    pub(crate) fn accept(&self, block: Block, request: Request) -> Block {
        assert_eq!(block.addr() % self.device.properties.alignment, 0);
        self.hand_out(
            block.addr(),
            block.addr() + request.size() + self.device.properties.tail_padding,
            request,
        );
        block
    }

    pub(crate) fn hand_out(&self, start: u64, end: u64, request: Request) {
        let stream = request.stream().map(|stream| stream.handle);
        let may_inherit = !self.can(Capabilities::CPU_ACCESS) && request != request.declared();
        let mut machine = self.device.machine();
        machine.hand_out(start, end, stream.filter(|_| may_inherit), may_inherit.then_some(Heir(stream)));
        assert!(
            self.device.properties.kind == MemoryKind::Fixed || machine.is_backed(start, end),
            "not backed"
        );
    }

    pub(crate) fn allocate(&self, request: impl Wanted) -> Block {
        self.try_allocate(request).unwrap()
    }

    /// Allocates on `stream` and queues work on the block there.
    pub(crate) fn busy(&self, size: u64, stream: Stream) -> Block {
        let block = self.allocate(Request::new(size).on(stream));
        self.device.machine().launch(stream.handle, block.addr(), size);
        block
    }

    /// Queues work on the block on another stream, and tells the pool.
    pub(crate) fn share(&self, block: Block, stream: Stream) {
        let size = self.pool.info(block).unwrap().size;
        self.device.machine().launch(stream.handle, block.addr(), size);
        self.pool.use_on(block, stream).unwrap();
    }

    /// Queues work on the block on `stream`, and does not tell the pool.
    pub(crate) fn use_undeclared(&self, block: Block, stream: Stream) {
        let info = self.pool.info(block).unwrap();
        let heir = Heir(info.stream.map(|own| own.handle));
        self.device.machine().launch_for(Some(heir), stream.handle, block.addr(), info.size);
    }

    pub(crate) fn disown(&self, block: Block) {
        assert!(self.device.machine().live.remove(&block.addr()).is_some());
    }

    pub(crate) fn free(&self, block: Block) {
        self.disown(block);
        self.pool.free(block).unwrap();
    }

    pub(crate) fn shortage(&self, request: impl Wanted) -> Shortage {
        match self.try_allocate(request) {
            Err(Error::OutOfMemory(figures)) => figures.cause,
            other => panic!("expected to run out of memory, and got {other:?}"),
        }
    }

    pub(crate) fn extents(&self) -> Vec<Extent> {
        let mut extents = vec![Extent::default(); self.pool.walk(0, &mut []).extents];
        self.pool.walk(0, &mut extents);
        extents
    }

    /// The addresses at which a walk shows memory, with neighbours joined.
    pub(crate) fn memory(&self) -> Vec<Range> {
        let has_memory =
            |it: &Extent| matches!(it.kind, ExtentKind::Live(_) | ExtentKind::Free | ExtentKind::Pending);
        let mut runs = Vec::<Range>::new();
        for Extent { range, .. } in self.extents().into_iter().filter(has_memory) {
            match runs.last_mut() {
                Some(last) if last.end() == range.addr => last.len += range.len,
                _ => runs.push(range),
            }
        }
        runs
    }

    /// What the checks have found since the last call.
    pub(crate) fn findings(&self) -> Vec<Finding> {
        std::mem::take(&mut self.pool.platform().eyes.findings.lock().unwrap())
    }

    pub(crate) fn held(&self) -> u64 {
        self.pool.stats().held_bytes
    }

    pub(crate) fn calls(&self) -> usize {
        self.device.machine().calls.len()
    }

    /// Checks the pool, drops it, and checks that the device got everything back.
    pub(crate) fn finish(self) {
        self.pool.check().unwrap();
        drop((self.teardown, self.pool));
        self.device.machine().assert_empty();
    }
}
