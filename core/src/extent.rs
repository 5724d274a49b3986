//! What a placer or a pool tells a caller about its blocks and holes.

use crate::{Block, PrivateSet, Range, Stream};

/// What is known of a live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockInfo {
    /// Its handle.
    pub block: Block,
    /// The bytes asked for. A [`Placer`](crate::Placer) knows only the rounded size.
    pub size: u64,
    /// Its size with padding and rounding. A stitched block can take up to 4 KiB more.
    pub len: u64,
    /// The private set that it is in, if any.
    pub set: Option<PrivateSet>,
    /// The stream it was allocated on.
    pub stream: Option<Stream>,
    /// The tag it was allocated with.
    pub tag: u16,
    /// Whether it can be freed by its address alone.
    pub addressed: bool,
}

/// One step of a walk over a managed range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The addresses, with any rounding and padding.
    pub range: Range,
    /// What they are used for.
    pub kind: ExtentKind,
    /// The private set that has this block or hole, if any.
    pub set: Option<PrivateSet>,
}

/// What an [`Extent`] is used for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExtentKind {
    /// Opens a fixed range, segment or reservation, which the extents up to the next `Region` tile.
    Region,
    /// A live block.
    Live(BlockInfo),
    /// Free, with memory behind it.
    Free,
    /// Freed, but queued work may still use it. Also what [checks](crate::Check) keep: red zones and the quarantine.
    Pending,
    /// Free addresses with no memory behind them.
    #[default]
    Unbacked,
    /// Addresses whose memory is reported at others: the pages of a stitched block, or a view that no block uses.
    Aliased,
    /// Bad memory that has been [retired](crate::Pool::retire_range), and that no block has any more.
    Retired,
}
