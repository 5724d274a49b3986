//! What a pool needs in order to look for memory bugs, and what it tells of them.

use crate::{Range, Stream};

/// How hard a pool looks for memory bugs in the code that uses its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Check {
    /// Not at all.
    #[default]
    Off,
    /// A few blocks at a time lie against an unmapped page, and their addresses stay unmapped after the free.
    Sample,
    /// Every block is poisoned, lies between red zones, and rests in a quarantine after its free.
    Blocks,
    /// As `Blocks`, and the host also waits before and after each [operator](crate::Pool::note_operator) to read the red
    /// zones of its operands.
    Operators,
}

/// Reads and writes a pool's memory for its checks. A [`Platform`](crate::Platform) supplies it.
///
/// The pool holds no lock during these calls, names only memory that is backed, and makes none during a capture that it
/// knows of. A call that returns `false` has failed, and that block goes unchecked.
pub trait Inspector {
    /// The level, which never changes.
    fn level(&self) -> Check;

    /// Writes `byte` to all of `range` before it returns, without waiting for queued work.
    fn fill(&self, range: Range, byte: u8) -> bool;

    /// Queues the same, after the work so far on `stream`.
    fn fill_on(&self, range: Range, byte: u8, stream: Stream) -> bool;

    /// Shows `visit` the bytes of `range`, in order and in parts of any length, without waiting for queued work.
    fn read(&self, range: Range, visit: &mut dyn FnMut(&[u8])) -> bool;

    /// Makes any access to these whole pages fault, or with `false` undoes that. It is far cheaper than poison for a large
    /// freed block, and stops at the access itself. Their contents do not matter.
    #[allow(unused_variables)]
    fn seal(&self, pages: Range, is_sealed: bool) -> bool {
        false
    }

    /// Where the calling thread is in the program.
    fn site(&self) -> Site;

    /// Hears of a bug, once.
    fn report(&self, finding: &Finding);
}

/// A place in the program, such as a stack. The value means something to the [`Inspector`] alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site(pub u64);

/// A block that an operator is given or returns; see [`Pool::note_operator`](crate::Pool::note_operator).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Any address in the block.
    pub addr: u64,
    /// The stream that the operator runs on.
    pub stream: Option<Stream>,
    /// Whether the operator has certainly queued a write to the block on that stream.
    pub is_written: bool,
}

/// What is known of a checked block, live or freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Story {
    /// Its address, and the bytes asked for.
    pub block: Range,
    /// The stream that it was allocated on.
    pub stream: Option<Stream>,
    /// Where it was allocated.
    pub allocated: Site,
    /// Where it was freed, if it has been.
    pub freed: Option<Site>,
    /// The last operators that had it, the latest first.
    pub operators: [Option<Site>; 4],
    /// The last other stream that was [declared](crate::Pool::use_on) for it.
    pub declared: Option<Stream>,
    /// The last other stream on which an operator had it, if that was not declared.
    pub undeclared: Option<Stream>,
}

/// Bytes that have changed where nothing may write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// Where they lie.
    pub kind: FindingKind,
    /// From the first byte that has changed to the last.
    pub changed: Range,
    /// What is there now, from the first on. Only as many count as `changed` has.
    pub bytes: [u8; 8],
    /// When they were found.
    pub moment: Moment,
    /// The block that they belong to.
    pub story: Story,
}

/// Where the bytes of a [`Finding`] lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FindingKind {
    /// In the red zone after the block.
    Overflow,
    /// In the red zone before it.
    Underflow,
    /// In the block, after its free.
    LateWrite,
}

/// When a [`Finding`] was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moment {
    /// As the calling thread's operator began.
    BeforeOperator,
    /// As it ended.
    AfterOperator,
    /// Once the block had been freed.
    AfterFree,
    /// In a pass over the blocks: all at once, or one at a time as others are allocated.
    Sweep,
}
