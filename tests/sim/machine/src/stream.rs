//! Making, finding, waiting for and destroying streams.

use std::sync::Arc;

use crate::args::{Args, Outcome, require};
use crate::code::*;
use crate::queue::{Clock, Queue};
use crate::report::{Resource, Rule};
use crate::state::{State, calls, serial_number};

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) address: u64,
    pub(crate) context: u64,
    pub(crate) device: usize,
    pub(crate) queue: Queue,
    pub(crate) clock: Arc<Clock>,
    pub(crate) stalled: bool,
    pub(crate) faulted: bool,
    /// Whether it has waited for a record whose process died first. A real stream would wait for ever.
    pub(crate) abandoned: bool,
    queries: u64,
}

calls!(stream_call(s, a) {
    "aclrtCreateStream" => s.create_stream(a),
    "aclrtCreateStreamWithConfig" => {
        require(a[1] <= 7 && a[2] < 0x40, RT_PARAM_INVALID, "bad priority or flags")?;
        s.create_stream(a)
    },
    "aclrtDestroyStream" => s.destroy_stream(a.nonzero(0)?, true),
    "aclrtDestroyStreamForce" => s.destroy_stream(a.nonzero(0)?, false),
    "aclrtSynchronizeStream" | "aclrtSynchronizeStreamWithTimeout" => s.synchronize_stream(a[0]),
    "aclrtStreamQuery" => s.query_stream(a),
    "aclrtCtxGetCurrentDefaultStream" => a.out(0)?.put(s.streams[&s.context()?.default_stream].address),
    "aclrtStreamGetId" => a.out(1)?.put(serial_number(s.find_stream(a[0])?)),
});

impl State {
    pub(crate) fn stream(&mut self, id: u64) -> &mut Stream {
        self.streams.get_mut(&id).expect("the id came from a live stream")
    }

    pub(crate) fn streams_where(&self, test: impl Fn(&Stream) -> bool) -> Vec<u64> {
        self.streams.iter().filter(|(_, stream)| test(stream)).map(|(&id, _)| id).collect()
    }

    /// The id of the stream at an address; null is the current context's default stream.
    pub(crate) fn find_stream(&mut self, address: u64) -> Outcome<u64> {
        match self.stream_ids.get(&address) {
            Some(&id) => Ok(id),
            None if address == 0 => Ok(self.context()?.default_stream),
            None => self.stale("stream", address),
        }
    }

    /// As `find_stream`, for calls that need the stream's context to be current.
    pub(crate) fn own_stream(&mut self, address: u64) -> Outcome<u64> {
        let (context, id) = (self.context()?, self.find_stream(address)?);
        if self.streams[&id].context != context.handle {
            let detail = format!("stream {address:#x} is not of the current context");
            return self.misuse(Rule::WrongContext, RT_STREAM_CONTEXT, detail);
        }
        Ok(id)
    }

    pub(crate) fn open_stream(&mut self, context: u64, device: usize) -> Outcome<u64> {
        let room = self.devices[device].streams < self.config.profile.stream_limit();
        require(room, RT_NO_STREAM_RESOURCE, "the device has no more streams")?;
        self.devices[device].streams += 1;
        let id = self.new_handle();
        let address = self.spare_stream_addresses.pop().filter(|_| self.config.recycle_streams).unwrap_or(id);
        self.streams.insert(id, Stream { address, context, device, ..Stream::default() });
        self.stream_ids.insert(address, id);
        Ok(id)
    }

    /// Discards a stream and its work. An allocator registered at its address stays, as in the runtime.
    pub(crate) fn close_stream(&mut self, id: u64) {
        while self.dequeue(id).is_some() {}
        self.recycle_copies(id);
        self.captures.retain(|_, capture| !capture.includes(id));
        let Stream { address, device, .. } = self.streams.remove(&id).expect("the stream is live");
        self.devices[device].streams -= 1;
        self.stream_ids.remove(&address);
        self.spare_stream_addresses.push(address);
        self.let_go(Resource::Stream, address);
    }

    pub(crate) fn report_fault(&mut self, id: u64) -> Outcome {
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        let (faulted, abandoned) =
            (std::mem::take(&mut stream.faulted), std::mem::take(&mut stream.abandoned));
        require(!abandoned, RT_STREAM_SYNC_TIMEOUT, "the stream waited for a process that has died")?;
        require(!faulted, RT_AICORE_EXCEPTION, "a kernel touched memory that it cannot reach")
    }

    fn create_stream(&mut self, args: Args) -> Outcome {
        let (out, context) = (args.out(0)?, self.context()?);
        let id = self.open_stream(context.handle, context.device)?;
        let address = self.streams[&id].address;
        self.hold(Resource::Stream, address, 0);
        out.put(address)
    }

    fn destroy_stream(&mut self, address: u64, wait: bool) -> Outcome {
        let id = self.own_stream(address)?;
        if id == self.context()?.default_stream {
            return self.stale("stream of the caller's making", address);
        }
        if wait {
            self.forbid_if_capturing(id)?;
            self.run_all(id)?;
        }
        self.close_stream(id);
        Ok(())
    }

    pub(crate) fn synchronize_stream(&mut self, address: u64) -> Outcome {
        let id = self.find_stream(address)?;
        self.forbid_if_capturing(id)?;
        self.run_all(id)?;
        self.recycle_copies(id);
        self.report_fault(id)
    }

    fn query_stream(&mut self, args: Args) -> Outcome {
        let (out, id, patience) = (args.out(1)?, self.find_stream(args[0])?, self.config.patience);
        self.forbid_if_capturing(id)?;
        let stream = self.stream(id);
        let due = stream.queue.len() == 0 || stream.queries >= patience;
        let done = due && self.run_all(id).is_ok();
        let stream = self.stream(id);
        stream.queries = if done { 0 } else { stream.queries + 1 };
        out.put(u32::from(!done))
    }
}
