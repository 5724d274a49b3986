//! Graph capture: work is stored instead of run, and whatever would wait for it is refused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::args::{Args, Outcome, refuse, require};
use crate::code::*;
use crate::queue::{Point, Work};
use crate::report::{Resource, Rule};
use crate::state::{State, calls, serial_number};

/// `aclmdlRICaptureMode`: which threads may make blocking copies and fills during a capture.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    fn from_c(value: i32) -> Outcome<Self> {
        let mode = [Self::Global, Self::ThreadLocal, Self::Relaxed].get(value as usize).copied();
        mode.map_or_else(|| refuse(INVALID_PARAM, "no such capture mode"), Ok)
    }
}

pub(crate) struct Capture {
    graph: u64,
    origin: u64,
    thread: u64,
    mode: Mode,
    invalidated: bool,
    /// The order of submission, which is one of the orders that the graph's waits allow.
    nodes: Vec<Node>,
    /// The streams taking part, each with how far it has come. Positions count the capture's work alone.
    streams: BTreeMap<u64, Point>,
    unjoined: BTreeSet<u64>,
}

/// Work in a graph, and its place in the branch that captured it.
#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) work: Work,
    pub(crate) point: Point,
}

/// Where in a capture an event was recorded.
#[derive(Clone)]
pub(crate) struct CapturedPoint {
    pub(crate) graph: u64,
    point: Point,
}

impl Capture {
    pub(crate) fn includes(&self, stream: u64) -> bool {
        self.streams.contains_key(&stream)
    }

    fn branch(&mut self, stream: u64) -> &mut Point {
        self.streams.entry(stream).or_insert_with(|| Point { stream, position: 0, clock: Arc::default() })
    }

    pub(crate) fn add(&mut self, stream: u64, work: Work) {
        let branch = self.branch(stream);
        branch.position += 1;
        let point = branch.clone();
        self.nodes.push(Node { work, point });
        self.unjoined.insert(stream);
    }

    pub(crate) fn point(&self, stream: u64) -> CapturedPoint {
        CapturedPoint { graph: self.graph, point: self.streams[&stream].clone() }
    }
}

calls!(capture_call(s, a) {
    "aclmdlRICaptureBegin" => s.begin_capture(a.nonzero(0)?, Mode::from_c(a.int(1))?),
    "aclmdlRICaptureEnd" => s.end_capture(a),
    "aclmdlRICaptureGetInfo" => s.capture_info(a),
    "aclmdlRICaptureThreadExchangeMode" => {
        let mode = Mode::from_c(a.read(0, 0)?)?;
        a.out(0)?.put(std::mem::replace(&mut s.this_thread().capture_mode, mode) as i32)
    },
    "aclmdlRIExecuteAsync" => s.execute_graph(a.nonzero(0)?, a[1]),
    "aclmdlRIGetId" => {
        let graph = a.nonzero(0)?;
        if !s.captures.contains_key(&graph) && !s.graphs.contains_key(&graph) {
            return s.stale("graph", graph);
        }
        a.out(1)?.put(serial_number(graph))
    },
    "aclmdlRIDestroy" => s.destroy_graph(a.nonzero(0)?),
});

impl State {
    pub(crate) fn capture_of(&mut self, stream: u64) -> Option<&mut Capture> {
        self.captures.values_mut().find(|capture| capture.includes(stream))
    }

    /// Refuses to wait for or query a capturing stream, and spoils its capture.
    pub(crate) fn forbid_if_capturing(&mut self, stream: u64) -> Outcome {
        let Some(capture) = self.capture_of(stream) else { return Ok(()) };
        capture.invalidated = true;
        self.misuse(Rule::DuringCapture, RT_STREAM_CAPTURED, "the stream is capturing".into())
    }

    pub(crate) fn forbid_captured_event<T>(&mut self, graph: u64) -> Outcome<T> {
        if let Some(capture) = self.captures.get_mut(&graph) {
            capture.invalidated = true;
        }
        self.misuse(Rule::DuringCapture, RT_EVENT_CAPTURED, "the event was recorded in a capture".into())
    }

    pub(crate) fn forbid_blocking_call_in_capture(&mut self) -> Outcome {
        let own_mode = self.this_thread().capture_mode;
        let forbids = |capture: &Capture| match (capture.mode, own_mode) {
            (Mode::Relaxed, _) | (_, Mode::Relaxed) => false,
            (Mode::Global, Mode::Global) => true,
            _ => capture.thread == self.thread,
        };
        if self.captures.values().any(forbids) {
            let detail = "the capture's mode forbids blocking copies and fills".into();
            return self.misuse(Rule::DuringCapture, RT_CAPTURE_MODE_NOT_SUPPORT, detail);
        }
        Ok(())
    }

    /// A stream that waits for a captured event joins the capture.
    pub(crate) fn wait_in_capture(&mut self, stream: u64, captured: CapturedPoint) -> Outcome {
        let CapturedPoint { graph, point } = captured;
        let elsewhere = self.capture_of(stream).is_some_and(|capture| capture.graph != graph);
        let Some(capture) = self.captures.get_mut(&graph).filter(|_| !elsewhere) else {
            return self.forbid_captured_event(graph);
        };
        let branch = capture.branch(stream);
        branch.clock = Arc::new(point.merged_with(&branch.clock));
        if stream != point.stream
            && point.stream != capture.origin
            && capture.streams[&point.stream].position == point.position
            && capture.unjoined.remove(&point.stream)
        {
            capture.unjoined.insert(stream);
        }
        Ok(())
    }

    fn begin_capture(&mut self, address: u64, mode: Mode) -> Outcome {
        let origin = self.own_stream(address)?;
        require(self.capture_of(origin).is_none(), RT_STREAM_CAPTURED, "the stream is already capturing")?;
        let (graph, thread) = (self.new_handle(), self.thread);
        let (nodes, streams, unjoined) = Default::default();
        let mut capture =
            Capture { graph, origin, thread, mode, invalidated: false, nodes, streams, unjoined };
        capture.branch(origin);
        self.captures.insert(graph, capture);
        Ok(())
    }

    fn end_capture(&mut self, args: Args) -> Outcome {
        let (stream, out, thread) = (self.own_stream(args[0])?, args.out(1)?, self.thread);
        let Some(capture) = self.capture_of(stream).filter(|capture| capture.origin == stream) else {
            return refuse(RT_STREAM_NOT_CAPTURED, "no capture began on the stream");
        };
        let allowed = capture.mode == Mode::Relaxed || capture.thread == thread;
        require(allowed, RT_CAPTURE_MODE_NOT_SUPPORT, "the capture began on another thread")?;
        let graph = capture.graph;
        let capture = self.captures.remove(&graph).expect("just found");
        require(!capture.invalidated, RT_STREAM_CAPTURE_INVALIDATED, "a forbidden call spoiled the capture")?;
        let joined = capture.unjoined.iter().all(|&other| other == stream);
        require(joined, RT_STREAM_UNJOINED, "a stream did not rejoin the one that began the capture")?;
        self.graphs.insert(graph, capture.nodes);
        self.hold(Resource::Graph, graph, 0);
        out.put(graph)
    }

    fn capture_info(&mut self, args: Args) -> Outcome {
        require(args[1] != 0 || args[2] != 0, INVALID_PARAM, "both outputs are null")?;
        let stream = self.find_stream(args.nonzero(0)?)?;
        let (status, graph) =
            self.capture_of(stream).map_or((0, 0), |c| (1 + u32::from(c.invalidated), c.graph));
        args.put_optional(1, status);
        args.put_optional(2, graph);
        Ok(())
    }

    fn finished_graph(&mut self, graph: u64) -> Outcome<Vec<Node>> {
        require(!self.captures.contains_key(&graph), RT_MODEL_CAPTURED, "the capture has not ended")?;
        self.graphs.get(&graph).cloned().map_or_else(|| self.stale("graph", graph), Ok)
    }

    fn execute_graph(&mut self, graph: u64, address: u64) -> Outcome {
        let (nodes, stream) = (self.finished_graph(graph)?, self.own_stream(address)?);
        self.forbid_if_capturing(stream)?;
        self.check_branches(&nodes);
        nodes.into_iter().try_for_each(|node| self.submit(stream, node.work))
    }

    fn destroy_graph(&mut self, graph: u64) -> Outcome {
        self.finished_graph(graph)?;
        self.graphs.remove(&graph);
        self.let_go(Resource::Graph, graph);
        Ok(())
    }
}
