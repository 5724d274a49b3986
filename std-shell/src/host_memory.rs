//! Which of the host's memory a pool or a heap is made of.

use std::str::FromStr;

/// When the host's memory is in transparent huge pages. One touch makes all 2 MiB of such a page resident.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Once the pages before have been used densely.
    #[default]
    Auto,
    /// Wherever the kernel has them.
    Always,
    /// Not even where the kernel would use them by itself.
    Never,
}

impl FromStr for HugePages {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let names = [("auto", Self::Auto), ("always", Self::Always), ("never", Self::Never)];
        let found = names.into_iter().find(|(name, _)| text.trim().eq_ignore_ascii_case(name));
        found.map(|(_, choice)| choice).ok_or("expected auto, always or never")
    }
}

/// Which of the host's memory a [`Pool`](crate::Pool) or a [`HostHeap`](crate::HostHeap) is made of.
///
/// ```
/// const DDR: couloir::HostMemory = couloir::HostMemory::new().on_node(0).locked();
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostMemory {
    pub(crate) huge_pages: Option<HugePages>,
    pub(crate) node: Option<u32>,
    pub(crate) is_hugetlb: bool,
    pub(crate) is_locked: bool,
}

impl HostMemory {
    /// Ordinary memory, which is taken as it is touched.
    #[must_use]
    pub const fn new() -> Self {
        Self { huge_pages: None, node: None, is_hugetlb: false, is_locked: false }
    }

    /// Chooses in place of `COULOIR_HUGE_PAGES`.
    #[must_use]
    pub const fn huge_pages(self, choice: HugePages) -> Self {
        Self { huge_pages: Some(choice), ..self }
    }

    /// Only from this NUMA node.
    #[must_use]
    pub const fn on_node(self, node: u32) -> Self {
        Self { node: Some(node), ..self }
    }

    /// From the huge pages that are set aside for hugetlbfs. The whole limit is taken up front, and never given back.
    #[must_use]
    pub const fn hugetlb(self) -> Self {
        Self { is_hugetlb: true, ..self }
    }

    /// Faulted in and locked, so that no touch waits. The whole limit is taken up front, and never given back.
    #[must_use]
    pub const fn locked(self) -> Self {
        Self { is_locked: true, ..self }
    }
}
