//! The name by which callers know a private set.

/// The memory that one or more captured graphs use, freed temporaries included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PrivateSet(pub(crate) u64);

impl PrivateSet {
    /// A number that no other set of its pool has, and that is never 0.
    #[must_use]
    pub const fn number(self) -> u64 {
        self.0
    }
}
