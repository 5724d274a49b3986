//! The calls that each thread is inside, which make the stack of a block that it allocates.

use super::Record;
use crate::trace::origins::Origins;

/// Calls deeper than this are passed over. Python itself stops at 1,000.
const DEPTH: usize = 2048;

struct Span {
    end: u64,
    frame: u32,
    is_operator: bool,
    /// The stack from here outwards, once a block has needed it.
    origin: Option<u32>,
}

/// By the thread's number, the outermost first.
#[derive(Default)]
pub(super) struct Spans(Vec<Vec<Span>>);

impl Spans {
    pub(super) fn begin(&mut self, record: &Record) {
        let (open, is_operator) = (self.open_at(record), record.bytes > 0);
        // What an operator calls to get its result, such as `aten::empty`, says less than its own name.
        let is_detail = is_operator && open.last().is_some_and(|outer| outer.is_operator);
        if !is_detail && open.len() < DEPTH {
            open.push(Span { end: record.id.unwrap_or(0), frame: record.origin, is_operator, origin: None });
        }
    }

    /// `None` outside every call.
    pub(super) fn origin(&mut self, record: &Record, origins: &mut Origins) -> Option<u32> {
        let open = self.open_at(record);
        let known = open.last()?.origin;
        let origin = known.unwrap_or_else(|| origins.stack(open.iter().rev().map(|span| span.frame)));
        open.last_mut()?.origin = Some(origin);
        Some(origin)
    }

    fn open_at(&mut self, record: &Record) -> &mut Vec<Span> {
        let thread = usize::from(record.thread);
        self.0.resize_with(self.0.len().max(thread + 1), Vec::new);
        let open = &mut self.0[thread];
        // A call that ends just as another begins is not around it.
        let is_over = |span: &mut Span| {
            span.end < record.time || (span.end == record.time && record.kind == super::Kind::Span)
        };
        while open.pop_if(is_over).is_some() {}
        open
    }
}
