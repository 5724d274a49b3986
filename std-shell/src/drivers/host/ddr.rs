//! Memory on a NUMA node, and memory that is taken up front. Each refusal says what the system lacks.

use couloir_core::{Range, Refusal};

use crate::os::limits::{huge_page, os_page};
use crate::os::memory::{self, READ_WRITE, pointer};
use crate::{DriverError, HostMemory, HugePages};

/// The most that Linux can be built for.
const MOST_NODES: usize = 1024;
const NO_NODE: Refusal =
    Refusal::Unsupported("that NUMA node: it has no memory, or this process may not bind to it");
const NO_HUGETLB: Refusal =
    Refusal::Unsupported("too few huge pages are free for hugetlbfs: raise vm.nr_hugepages");
const NO_LOCK: Refusal =
    Refusal::Unsupported("locking this much memory: raise `ulimit -l`, or lower the limit");

/// Gives new pages their node, and says whether they are huge.
pub(super) fn prepare(pages: Range, memory: HostMemory) -> Result<(), DriverError> {
    let is_huge = memory.huge_pages == Some(HugePages::Always);
    // SAFETY: the advice keeps the contents. A kernel without huge pages refuses it, which is fine.
    let _ =
        unsafe { memory::advise(pages, if is_huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE }) };
    memory.node.map_or(Ok(()), |node| bind(pages, node as usize))
}

fn bind(pages: Range, node: usize) -> Result<(), DriverError> {
    const WORD: usize = usize::BITS as usize;
    // Pages that `mlockall` has faulted in already are moved there.
    const MOVE: usize = 2;
    let mask: [usize; MOST_NODES / WORD] =
        std::array::from_fn(|word| usize::from(word == node / WORD) << (node % WORD));
    // SAFETY: the call keeps the contents, and reads one bit fewer than it is told.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            pointer(pages.addr),
            pages.len as usize,
            libc::MPOL_BIND,
            &mask,
            MOST_NODES + 1,
            MOVE,
        )
    };
    if result == 0 { Ok(()) } else { Err(DriverError::last_os("mbind")) }
}

pub(super) fn check_node(memory: HostMemory) -> Result<(), Refusal> {
    let Some(node) = memory.node else { return Ok(()) };
    let trial = Mapping(memory::map_anonymous(0, os_page(), 0).map_err(|_| Refusal::TablesFull)?);
    bind(trial.0, node as usize).map_err(|_| NO_NODE)
}

/// It is unmapped when it is dropped.
pub(super) struct Mapping(pub(super) Range);

impl Mapping {
    /// At least `len` bytes that are all resident.
    pub(super) fn up_front(len: u64, memory: HostMemory) -> Result<Self, Refusal> {
        let (unit, refusal) =
            if memory.is_hugetlb { (huge_page(), NO_HUGETLB) } else { (os_page(), NO_LOCK) };
        let len = len.checked_next_multiple_of(unit).ok_or(refusal)?;
        let mapped = if memory.is_hugetlb {
            let flags = libc::MAP_HUGETLB | (unit.ilog2() as i32) << libc::MAP_HUGE_SHIFT;
            // SAFETY: a new mapping disturbs nothing.
            unsafe { memory::map(Range::new(0, len), READ_WRITE, flags) }
        } else {
            memory::map_aligned(len, super::HOST_PAGE.max(unit), READ_WRITE, 0)
        };
        let mapping = Self(mapped.map_err(|_| refusal)?);
        // All of it is resident anyway, so huge pages cost nothing.
        let is_refused = memory.huge_pages == Some(HugePages::Never);
        prepare(mapping.0, if is_refused { memory } else { memory.huge_pages(HugePages::Always) })
            .map_err(|_| NO_NODE)?;
        // SAFETY: neither call changes the contents. Faulting in shows now, and not as a signal later, that the node has
        // too few huge pages. A kernel before 5.14 lacks that advice.
        let is_resident = unsafe {
            match memory.is_hugetlb {
                true => memory::advise(mapping.0, libc::MADV_POPULATE_WRITE)
                    .err()
                    .is_none_or(|it| it.code == libc::EINVAL.into()),
                false => libc::mlock(pointer(mapping.0.addr), len as usize) == 0,
            }
        };
        is_resident.then_some(mapping).ok_or(refusal)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its pool is gone.
        let _ = unsafe { memory::unmap(self.0) };
    }
}
