//! The framework around the code under test. Its calls obey the machine's rules, but are not counted,
//! hooked or failed, and what it holds is no leak. Methods that return no `Result` panic on an error.

use std::ffi::{CStr, c_void};

use couloir_sim_machine::Caller;

use crate::Sim;

const DEVICE_WINDOW: std::ops::Range<u64> = 16 << 40..24 << 40;

fn result(code: i32) -> Result<(), i32> {
    if code == 0 { Ok(()) } else { Err(code) }
}

impl Sim {
    /// Makes any call that returns a code, by its C name, as the framework.
    ///
    /// # Safety
    /// The arguments, each widened to 64 bits, must meet the call's C contract. Handles and device addresses
    /// are checked and may have any value.
    pub unsafe fn raw(&self, name: &str, args: &[u64]) -> i32 {
        // SAFETY: passed on from our caller.
        unsafe { self.call(Caller::Framework, name, args) as i32 }
    }

    /// For calls whose arguments are numbers, handles, or addresses that the machine checks.
    fn attempt(&self, name: &str, args: &[u64]) -> Result<(), i32> {
        // SAFETY: the only host pointers that this module passes are to buffers that it holds meanwhile.
        result(unsafe { self.raw(name, args) })
    }

    #[track_caller]
    fn must(&self, name: &str, args: &[u64]) {
        if let Err(code) = self.attempt(name, args) {
            // SAFETY: the call takes no argument, and after a failure returns a string.
            let why = unsafe { CStr::from_ptr(self.call(Caller::Framework, "aclGetRecentErrMsg", &[]) as _) };
            panic!("error {code}: {}", why.to_string_lossy());
        }
    }

    /// Makes a call whose output comes between these arguments.
    #[track_caller]
    fn output(&self, name: &str, before: &[u64], after: &[u64]) -> u64 {
        let mut out = 0u64;
        self.must(name, &[before, &[&raw mut out as u64], after].concat());
        out
    }

    /// Runs `action` under a context, and leaves the calling thread as it was.
    fn under<T: Send>(&self, context: u64, action: impl FnOnce() -> T + Send) -> T {
        let run = || {
            self.set_context(context);
            action()
        };
        match self.current_context() {
            Some(before) => (run(), self.set_context(before)).0,
            None => std::thread::scope(|scope| scope.spawn(run).join().expect("the action succeeds")),
        }
    }

    /// Starts the runtime, as a framework that came first would have.
    #[track_caller]
    pub fn init(&self) {
        self.must("aclInit", &[0]);
    }

    /// Makes a device's default context current on this thread, and adds a reference to the device.
    #[track_caller]
    pub fn set_device(&self, device: u32) {
        self.must("aclrtSetDevice", &[device.into()]);
    }

    /// Drops a reference to a device. The last one takes its streams and memory with it.
    #[track_caller]
    pub fn reset_device(&self, device: u32) {
        self.must("aclrtResetDevice", &[device.into()]);
    }

    /// The calling thread's device.
    pub fn current_device(&self) -> Option<u32> {
        let mut device = 0u32;
        self.quietly("aclrtGetDevice", &raw mut device as u64).then_some(device)
    }

    /// The calling thread's context.
    pub fn current_context(&self) -> Option<u64> {
        let mut context = 0u64;
        self.quietly("aclrtGetCurrentContext", &raw mut context as u64).then_some(context)
    }

    /// Asks a question whose failure should leave no error text for the client to find.
    fn quietly(&self, name: &str, out: u64) -> bool {
        self.attempt(name, &[out]).inspect_err(|_| _ = self.attempt("aclGetRecentErrMsg", &[])).is_ok()
    }

    /// Makes a context on a device, and makes it current.
    #[track_caller]
    pub fn create_context(&self, device: u32) -> u64 {
        self.output("aclrtCreateContext", &[], &[device.into()])
    }

    /// Makes a context current on this thread.
    #[track_caller]
    pub fn set_context(&self, context: u64) {
        self.must("aclrtSetCurrentContext", &[context]);
    }

    /// Destroys a context, with its streams and events.
    #[track_caller]
    pub fn destroy_context(&self, context: u64) {
        self.must("aclrtDestroyContext", &[context]);
    }

    /// Runs all the work of the current device.
    #[track_caller]
    pub fn sync_device(&self) {
        self.drain_launch_queue();
        self.must("aclrtSynchronizeDevice", &[]);
    }

    /// A new stream of the current context.
    #[track_caller]
    pub fn stream(&self) -> Stream {
        self.adopt_stream(self.output("aclrtCreateStream", &[], &[]))
    }

    /// A handle to a stream that someone else made under the current context; 0 is its default stream.
    #[track_caller]
    pub fn adopt_stream(&self, address: u64) -> Stream {
        Stream {
            sim: self.clone(),
            address,
            context: self.current_context().expect("the thread has a context"),
        }
    }

    /// A plain allocation on the current device.
    #[track_caller]
    pub fn malloc(&self, size: u64) -> u64 {
        self.output("aclrtMalloc", &[], &[size, 0])
    }

    /// Frees a plain allocation at once.
    #[track_caller]
    pub fn free(&self, address: u64) {
        self.must("aclrtFree", &[address]);
    }

    /// What device memory holds now. It needs no context, runs no queued work and races with nothing.
    #[track_caller]
    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.peek(address, bytes.as_mut_ptr() as u64, address, len);
        bytes
    }

    /// Writes device memory, in the manner of [`Sim::read`].
    #[track_caller]
    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.peek(address, address, bytes.as_ptr() as u64, bytes.len());
    }

    #[track_caller]
    fn peek(&self, on_device: u64, to: u64, from: u64, len: usize) {
        assert!(DEVICE_WINDOW.contains(&on_device), "{on_device:#x} is not a device address");
        if len > 0 {
            self.must("couloirSimPeek", &[to, from, len as u64]);
        }
    }

    /// Has another process hold this much of a device, or all that is free if that is less. 0 gives it back.
    #[track_caller]
    pub fn other_process_takes(&self, device: u32, bytes: u64) {
        self.must("couloirSimTakeMemory", &[device.into(), bytes]);
    }

    /// Moves every kernel in the launch queue to its stream. The framework's own waits and captures do this
    /// first, as torch_npu's do; the client's calls do not.
    #[track_caller]
    pub fn drain_launch_queue(&self) {
        self.must("couloirSimDrainLaunchQueue", &[]);
    }
}

/// A stream. Its methods work on any thread and under any context. Dropping the handle leaves it alive.
#[derive(Clone)]
pub struct Stream {
    sim: Sim,
    address: u64,
    context: u64,
}

/// Captured work.
#[derive(Debug)]
pub struct Graph(u64);

impl Stream {
    /// The `aclrtStream`.
    pub fn raw(&self) -> *mut c_void {
        self.address as *mut c_void
    }

    /// The `aclrtStream`, as a number.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The `aclrtContext` that it belongs to.
    pub fn context(&self) -> u64 {
        self.context
    }

    #[track_caller]
    fn must(&self, name: &str, rest: &[u64]) {
        self.sim.must(name, &[&[self.address], rest].concat());
    }

    /// Queues a kernel that fills memory with a little-endian word, repeated.
    #[track_caller]
    pub fn fill(&self, address: u64, len: u64, word: u64) {
        self.must("couloirSimFill", &[address, len, word]);
    }

    /// Queues a kernel that reports [`Rule::WrongData`](crate::Rule) unless it finds what `fill` writes.
    #[track_caller]
    pub fn check(&self, address: u64, len: u64, word: u64) {
        self.must("couloirSimCheck", &[address, len, word]);
    }

    /// Queues a kernel that copies bytes.
    #[track_caller]
    pub fn copy(&self, to: u64, from: u64, len: u64) {
        self.must("couloirSimCopy", &[to, from, len]);
    }

    /// Queues a kernel that adds two arrays of `count` `f32`s.
    #[track_caller]
    pub fn add(&self, to: u64, left: u64, right: u64, count: u64) {
        self.must("couloirSimAdd", &[to, left, right, count]);
    }

    /// Runs an operator whose workspace comes from the allocator registered for the stream, through its
    /// advise callback if there is a hint. Returns the workspace's address, already freed, or an error code.
    pub fn run_operator(&self, size: u64, hint: Option<u64>) -> Result<u64, i32> {
        let mut workspace = 0u64;
        let args = [self.address, size, hint.unwrap_or(0), &raw mut workspace as u64];
        self.sim.attempt("couloirSimRunOperator", &args).map(|()| workspace)
    }

    /// Stops the stream: no work finishes, no new event passes, and host waits block or time out.
    #[track_caller]
    pub fn stall(&self) {
        self.must("couloirSimStall", &[1]);
    }

    /// Ends a stall. The work still runs only when someone waits for it.
    #[track_caller]
    pub fn release(&self) {
        self.must("couloirSimStall", &[0]);
    }

    /// How many kernels, copies, records and waits have not run yet.
    #[track_caller]
    pub fn queued(&self) -> u64 {
        self.sim.output("couloirSimQueued", &[self.address], &[])
    }

    /// Runs the stream's work.
    #[track_caller]
    pub fn sync(&self) {
        self.sim.drain_launch_queue();
        self.must("aclrtSynchronizeStream", &[]);
    }

    /// Runs the stream's work, or gives the code of a fault or of a timeout.
    pub fn try_sync(&self, timeout_ms: u16) -> Result<(), i32> {
        self.sim.drain_launch_queue();
        self.sim.attempt("aclrtSynchronizeStreamWithTimeout", &[self.address, timeout_ms.into()])
    }

    /// Orders this stream's later work after what `other` has been given so far.
    pub fn wait_for(&self, other: &Stream) {
        self.sim.drain_launch_queue();
        let sim = &self.sim;
        let event = sim.under(other.context, || {
            let event = sim.output("aclrtCreateEvent", &[], &[]);
            sim.must("aclrtRecordEvent", &[event, other.address]);
            event
        });
        sim.under(self.context, || self.must("aclrtStreamWaitEvent", &[event]));
        sim.must("aclrtDestroyEvent", &[event]);
    }

    /// Begins a capture in the global mode, the strictest. The stream's context must be current.
    #[track_caller]
    pub fn begin_capture(&self) {
        self.sim.drain_launch_queue();
        self.must("aclmdlRICaptureBegin", &[0]);
    }

    /// Ends the capture, or gives the code of what spoiled it. The stream's context must be current.
    pub fn end_capture(&self) -> Result<Graph, i32> {
        self.sim.drain_launch_queue();
        let mut graph = 0u64;
        self.sim.attempt("aclmdlRICaptureEnd", &[self.address, &raw mut graph as u64]).map(|()| Graph(graph))
    }

    /// Queues a graph's work, or gives an error code if its memory is gone.
    pub fn execute(&self, graph: &Graph) -> Result<(), i32> {
        self.sim.drain_launch_queue();
        self.sim.under(self.context, || self.sim.attempt("aclmdlRIExecuteAsync", &[graph.0, self.address]))
    }

    /// Runs the stream's work and destroys it. The next stream made may get its address.
    pub fn destroy(self) {
        self.sim.drain_launch_queue();
        self.sim.under(self.context, || self.must("aclrtDestroyStream", &[]));
    }
}
