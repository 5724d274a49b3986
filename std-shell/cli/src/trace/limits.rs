//! What a file may hold. Past any of these it is refused; `docs/traces.md` lists them for users.

/// Bytes in a row.
pub const ROW_BYTES: u64 = 1 << 20;
/// Bytes in an id or a stream that is not a number.
pub const NAME_BYTES: usize = 256;
/// Bytes at the start of a text that tell what it is. A table's header must lie in them.
pub const HEAD_BYTES: u64 = 64 << 10;
/// Lines up to and including the header.
pub const TITLE_LINES: u64 = 1_000;
/// Blank lines in a row.
pub const BLANK_LINES: u64 = 1_000_000;
/// Lines in a table, whose rows need not all be events.
pub const LINES: u64 = 2_000_000_000;
/// Events in a trace.
pub const EVENTS: u64 = 1_000_000_000;
/// Blocks that are live at once.
pub const LIVE_BLOCKS: usize = 16_000_000;
/// Bytes that are live at once.
pub const LIVE_BYTES: u64 = 16 << 40;
/// Distinct streams.
pub const STREAMS: usize = 65_536;
/// Private sets, released or not.
pub const SETS: u16 = 65_000;
/// A block's alignment.
pub const ALIGNMENT: u64 = 1 << 40;
/// Distinct stacks, and distinct frames. Blocks from further ones have no origin.
pub const ORIGINS: usize = 1_000_000;
/// Allocators in a profiler's log, counting each process and device apart. Likewise its threads and modules.
pub const SOURCES: usize = 65_536;
/// Bytes in an event of a Chrome trace, and in what stands before or after the events.
pub const JSON_EVENT_BYTES: u64 = 16 << 20;
/// Bytes that gzip data may expand to whatever its ratio: ten million rows of a repeating workload fit.
pub const GZIP_ALLOWANCE: u64 = 512 << 20;
/// The same allowance in lines, since short lines take longer than their bytes say.
pub const GZIP_LINE_ALLOWANCE: u64 = 12_000_000;
/// How many times gzip data may expand beyond that. Recorded traces expand about five times.
pub const GZIP_RATIO: u64 = 100;
/// The same allowance for a pickle, which is held in memory.
pub const GZIP_PICKLE_ALLOWANCE: u64 = 32 << 20;
/// Blocks that wake from sleep in a snapshot, each time counted. One entry can wake any number.
pub const WAKINGS: usize = 4_000_000;
/// Bytes in a pickle.
pub const PICKLE_BYTES: u64 = 4 << 30;
/// Values in a pickle: about what 2 GiB of snapshot holds.
pub const PICKLE_VALUES: usize = 150_000_000;
/// Values that wait to be put in a container. Python writes them a thousand at a time.
pub const PICKLE_STACK: usize = 1_000_000;
/// Containers within containers. A snapshot nests seven deep.
pub const PICKLE_DEPTH: u8 = 100;
