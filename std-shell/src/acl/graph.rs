//! Graph capture: ACL's calls and the pool's, made in the right order.

use std::marker::PhantomData;
use std::sync::Arc;

use couloir_core::PrivateSet;

use super::Stream;
use crate::drivers::acl::{api::Handle, code::clean_up};
use crate::os::lock::Mutex;
use crate::{Pool, Result};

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
}

impl GraphMemory {
    /// An empty private set of `pool`.
    pub fn new(pool: &Pool) -> Result<Self> {
        Ok(Self(Arc::new(Set { set: pool.create_private_set()?, pool: pool.clone() })))
    }

    /// Begins to capture the work queued on `stream`. What the pool allocates there comes from this memory, and
    /// until the capture ends the pool can only grow: trim it first if memory is short.
    pub fn capture(&self, stream: &Stream) -> Result<Capture> {
        let Set { pool, set } = &*self.0;
        pool.begin_capture(stream.id(), *set)?;
        // SAFETY: `run` keeps the stream alive.
        if let Err(error) = stream.run(|api, stream| unsafe { api.begin_capture(stream, THREAD_LOCAL) }) {
            return pool.end_capture(stream.id()).and(Err(error));
        }
        Ok(Capture { memory: self.clone(), stream: stream.clone(), open: true, one_thread: PhantomData })
    }
}

impl Drop for Set {
    fn drop(&mut self) {
        // It fails only in a pool that is closed or forked, which has nothing left to release.
        let _ = self.pool.abandon_private_set(self.set);
    }
}

/// A capture under way. Dropping it abandons the capture.
#[derive(Debug)]
#[must_use = "dropping it abandons the capture"]
pub struct Capture {
    memory: GraphMemory,
    stream: Stream,
    open: bool,
    /// ACL wants the capture ended by the thread that began it.
    one_thread: PhantomData<*const ()>,
}

impl Capture {
    /// Ends the capture.
    pub fn finish(mut self) -> Result<Graph> {
        self.end()
    }

    fn end(&mut self) -> Result<Graph> {
        let mut handle = 0;
        // SAFETY: `run` keeps the stream alive.
        let ended = self.stream.run(|api, stream| unsafe { api.end_capture(stream, &mut handle) });
        // A spoiled capture ends with an error. One that ACL failed to end gets another try from `drop`.
        self.open = ended.is_err() && self.stream.is_capturing().unwrap_or(true);
        if !self.open {
            // The pool refuses only a stream that is not capturing.
            let _ = self.memory.0.pool.end_capture(self.stream.id());
        }
        ended?;
        Ok(Graph { handle, streams: Mutex::new(vec![self.stream.clone()]), _memory: self.memory.clone() })
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if self.open {
            let _ = self.end();
        }
    }
}

/// Captured work, with the memory that it runs in. Dropping it waits for its launches.
#[derive(derive_more::Debug)]
#[debug("Graph({handle:#x})")]
pub struct Graph {
    handle: Handle,
    /// The stream that it was captured on, then the others that it was launched on.
    streams: Mutex<Vec<Stream>>,
    _memory: GraphMemory,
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
        let streams = self.streams.lock();
        // Waiting would spoil a capture, and destroying a graph that may be running is worse than keeping it.
        let is_idle = |stream: &Stream| stream.is_capturing() == Ok(false) && stream.synchronize().is_ok();
        if streams.iter().all(|stream| is_idle(stream) || is_idle(stream)) {
            // SAFETY: the graph is ours, and is not running.
            clean_up(|| streams[0].context().run(|api| unsafe { api.destroy_graph(self.handle) }));
        } else {
            log::warn!("a graph was not destroyed, since its launches could not be waited for");
        }
    }
}
