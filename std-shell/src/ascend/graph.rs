//! Graph capture: ACL's calls and the pool's, made in the right order.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use couloir_core::PrivateSet;

use super::Stream;
use crate::drivers::acl::api::Handle;
use crate::drivers::acl::captures::{end_abandoned, end_later};
use crate::drivers::acl::card::{Context, RawStream, is_capturing};
use crate::drivers::acl::code::insist;
use crate::logging::say;
use crate::os::lock::Mutex;
use crate::{DriverError, Pool, Result};

/// `ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL`: other threads may go on making blocking copies.
const THREAD_LOCAL: u32 = 1;

/// The memory that captured graphs allocate, their freed temporaries included. Nothing else gets it until this
/// and its graphs are dropped. Graphs may share it if they never run at the same time.
#[derive(Clone, Debug)]
pub struct GraphMemory(Arc<Set>);

#[derive(Debug)]
struct Set {
    pool: Pool,
    set: PrivateSet,
    /// A graph was dropped without its launches having been seen to finish.
    may_be_running: AtomicBool,
}

impl GraphMemory {
    /// An empty private set of `pool`.
    pub fn new(pool: &Pool) -> Result<Self> {
        Ok(Self(Arc::new(Set {
            set: pool.create_private_set()?,
            pool: pool.clone(),
            may_be_running: false.into(),
        })))
    }

    /// Begins to capture the work queued on `stream`. What the pool allocates there comes from this memory, and
    /// until the capture ends a pool that cannot stitch can only grow: trim it first if memory is short.
    pub fn capture(&self, stream: &Stream) -> Result<Capture> {
        let Set { pool, set, .. } = &*self.0;
        stream.runtime().check_process()?;
        end_abandoned();
        pool.begin_capture(stream.id(), *set)?;
        // SAFETY: `run_alone` keeps the stream alive.
        let begun = stream.raw().run_alone(|api, stream| unsafe { api.begin_capture(stream, THREAD_LOCAL) });
        begun.inspect_err(|_| _ = pool.end_capture(stream.id()))?;
        Ok(Capture { memory: self.clone(), stream: stream.clone(), is_open: true, one_thread: PhantomData })
    }
}

impl Drop for Set {
    fn drop(&mut self) {
        if *self.may_be_running.get_mut() || self.pool.release_finished_set(self.set).is_err() {
            // It fails only in a pool that is closed or forked, which has nothing left to release.
            let _ = self.pool.release_private_set(self.set);
        }
    }
}

/// A capture under way. Dropping it abandons the capture. If ACL refuses to end it, the same thread's next capture,
/// blocking copy or [`clear`](super::DeviceAllocator::clear) tries again.
#[derive(Debug)]
#[must_use = "dropping it abandons the capture"]
pub struct Capture {
    memory: GraphMemory,
    stream: Stream,
    is_open: bool,
    /// ACL wants the capture ended by the thread that began it.
    one_thread: PhantomData<*const ()>,
}

impl Capture {
    /// Ends the capture.
    pub fn finish(mut self) -> Result<Graph> {
        let mut handle = 0;
        // After an error, `drop` finds out whether the capture is over.
        // SAFETY: `run` keeps the stream alive.
        self.stream.run(|api, stream| unsafe { api.end_capture(stream, &mut handle) })?;
        self.is_open = false;
        // The pool refuses only a stream that is not capturing.
        let _ = self.memory.0.pool.end_capture(self.stream.id());
        Ok(Graph { handle, streams: Mutex::new(vec![self.stream.clone()]), memory: self.memory.clone() })
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if !self.is_open || self.stream.runtime().check_process().is_err() {
            return;
        }
        let (memory, id, raw) = (self.memory.clone(), self.stream.id(), Arc::clone(self.stream.raw()));
        let end = move || {
            // An orphan's capture is its owner's to end.
            if !raw.is_orphan() {
                abandon(&raw)?;
            }
            // The pool refuses only a stream that is not capturing.
            let _ = memory.0.pool.end_capture(id);
            Ok(())
        };
        if let Err(error) = insist(&end) {
            end_later(&error, end);
        }
    }
}

/// Ends the capture on `raw`, if there is one, and destroys its graph.
fn abandon(raw: &RawStream) -> Result<(), DriverError> {
    // SAFETY: `run` keeps the stream alive, and nobody else knows the new graph.
    let ended = raw.run(|api, stream| unsafe {
        let mut graph = 0;
        match is_capturing(api, stream)?.then(|| api.end_capture(stream, &mut graph)) {
            Some(Ok(())) => destroy(raw.context, graph),
            // A spoiled capture ends with an error too.
            Some(Err(error)) if is_capturing(api, stream)? => return Err(error),
            _ => {}
        }
        Ok(())
    });
    ended.map(drop)
}

/// # Safety
/// The graph must be the caller's and not running, and its context alive.
unsafe fn destroy(context: Context, graph: Handle) {
    // SAFETY: passed on from the caller.
    context.release(move || context.run(|api| unsafe { api.destroy_graph(graph) }));
}

/// Captured work, with the memory that it runs in. Dropping it waits for its launches.
#[derive(derive_more::Debug)]
#[debug("Graph({handle:#x})")]
pub struct Graph {
    handle: Handle,
    /// The stream that it was captured on, then the others that it was launched on.
    streams: Mutex<Vec<Stream>>,
    memory: GraphMemory,
}

impl Graph {
    /// Queues the captured work on `stream`.
    ///
    /// # Safety
    /// Memory that the work uses and that was allocated before the capture must still be there, and stay until
    /// the work is done. The pool must not be suspended.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let mut streams = self.streams.lock();
        stream.check_runtime(streams[0].runtime())?;
        if !streams.contains(stream) {
            streams.push(stream.clone());
        }
        drop(streams);
        // SAFETY: the graph is alive, `run` keeps the stream so, and the caller vouches for the memory.
        stream.run(|api, stream| unsafe { api.execute_graph(self.handle, stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let (graph, streams) = (self.handle, &*self.streams.get_mut());
        let (runtime, context) = (streams[0].runtime(), streams[0].context());
        if runtime.check_process().is_err() {
            return;
        }
        let raws: Vec<_> = streams.iter().map(|stream| Arc::clone(stream.raw())).collect();
        let release = move |timeout| {
            raws.iter().try_for_each(|raw| raw.wait_unless_capturing(timeout))?;
            // SAFETY: the graph is ours and is not running. Its stream is alive, or its context the default.
            unsafe { destroy(context, graph) };
            Ok(())
        };
        let released = insist(|| release(runtime.timeout()));
        self.memory.0.may_be_running.fetch_or(released.is_err(), Relaxed);
        match released {
            Ok(()) => {}
            Err(error) if context.is_default() => {
                context.device.unfinished.keep(&error, move || release(Duration::ZERO));
            }
            Err(error) => {
                say!(Warn, "a graph was not destroyed, since its launches were not waited for: {error}")
            }
        }
    }
}
