//! Logs that profilers write. Each reader turns its rows into [`Record`]s, which are sorted by time and then become
//! the events of one allocator.

pub(super) mod chrome;
mod collect;
mod follow;
mod ledger;
pub(super) mod memscope;
pub(super) mod modules;
pub(super) mod operators;
mod sorter;
mod spans;

/// One allocator of one process, on one device.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Source {
    /// Of the allocators in a log, the one with the lowest rank is read.
    rank: u8,
    allocator: &'static str,
    process: u64,
    /// `None` for the host, or where the log does not say.
    device: Option<usize>,
    is_npu: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    Alloc,
    Free,
    Fail,
    /// A step of the process `id` ends or begins. If a log has several `origin`s of steps, the lowest counts.
    Step,
    /// The call `origin` begins on a thread, and lasts until the time `id`.
    Span,
}

impl Kind {
    const ALL: [Self; 5] = [Self::Alloc, Self::Free, Self::Fail, Self::Step, Self::Span];
}

/// Something that happened, at a `time` in the log's own unit.
#[derive(Clone, Copy, Default)]
struct Record {
    time: u64,
    kind: Kind,
    /// Its [`Source`]'s number.
    source: u16,
    /// What a block's allocation and free have in common. With none, they are matched by size.
    id: Option<u64>,
    bytes: u64,
    stream: u64,
    /// The number of the thread whose spans give the origin, from 1.
    thread: u16,
    origin: u32,
    /// The allocator's own counters after it.
    allocated: Option<u64>,
    reserved: Option<u64>,
}

/// A record as numbers that sort by time, and then by the order given.
type Packed = [u64; 8];

/// Stands for `None`. No address or size is this large, and a time that is counts as the one before it.
const ABSENT: u64 = u64::MAX;

impl Record {
    fn pack(self, order: u64) -> Packed {
        let Self { time, kind, source, id, bytes, stream, thread, origin, allocated, reserved } = self;
        let names = u64::from(origin) << 32 | u64::from(thread) << 16 | u64::from(source);
        let [id, allocated, reserved] =
            [id, allocated, reserved].map(|value| value.map_or(ABSENT, |value| value.min(ABSENT - 1)));
        [time, order << 3 | kind as u64, names, id, bytes, stream, allocated, reserved]
    }

    fn unpack([time, order, names, id, bytes, stream, allocated, reserved]: Packed) -> Self {
        let [id, allocated, reserved] =
            [id, allocated, reserved].map(|value| (value != ABSENT).then_some(value));
        let (origin, thread, source) = ((names >> 32) as u32, (names >> 16) as u16, names as u16);
        let kind = Kind::ALL[order as usize & 7];
        Self { time, kind, source, id, bytes, stream, thread, origin, allocated, reserved }
    }
}
