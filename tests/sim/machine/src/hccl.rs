//! HCCL's two ways to register memory for remote access. Neither can be undone.

use crate::addresses::WINDOW;
use crate::args::{Args, Outcome, require};
use crate::code::*;
use crate::state::{State, calls};

const MAX_RDMA_RANGES: u64 = 32;
const MAX_TAG_LEN: usize = 255;

#[derive(Clone, Copy)]
#[repr(C)]
struct CommMem {
    /// 0 is device memory, and 1 host memory.
    kind: i32,
    addr: u64,
    size: u64,
}

calls!(hccl_call(s, a) {
    "HcomRegRemoteAccessMem" => s.register_remote(a),
    "HcclCommMemReg" => s.register_with_communicator(a),
});

impl State {
    /// Any value but null is a communicator.
    fn register_with_communicator(&mut self, args: Args) -> Outcome {
        require((0..4).all(|index| args[index] != 0), HCCL_E_PTR, "an argument is null")?;
        let (key, memory) = ((args[0], args.text(1)?), args.read::<CommMem>(2, 0)?);
        require((1..=MAX_TAG_LEN).contains(&key.1.len()), HCCL_E_PARA, "the tag is empty or too long")?;
        require(memory.addr != 0, HCCL_E_PTR, "the address is null")?;
        require(memory.size != 0, HCCL_E_PARA, "the range is empty")?;
        let kind = i32::from(!WINDOW.contains(&memory.addr));
        require(memory.kind == kind, HCCL_E_PARA, "the memory is not of that type")?;
        require(self.config.hccl_answer == 0, self.config.hccl_answer as i32, "the configured answer")?;
        require(self.hccl_tags.insert(key), HCCL_E_PARA, "the communicator has that tag already")?;
        self.rdma_ranges.push((memory.addr, memory.size));
        args.out(3)?.put(self.new_handle())
    }

    /// The entries of all calls count against the limit, as they do in the strictest known release.
    fn register_remote(&mut self, args: Args) -> Outcome {
        // The vendor's source returns at once on this chip.
        if self.config.profile.is_910b() {
            return Ok(());
        }
        let count = u64::from(args[1] as u32);
        require(args[0] != 0, HCCL_E_PTR, "the list is null")?;
        let fits = count > 0 && self.rdma_ranges.len() as u64 + count <= MAX_RDMA_RANGES;
        require(fits, HCCL_E_PARA, "between 1 and 32 ranges can be registered")?;
        let ranges = (0..count).map(|index| args.read::<[u64; 2]>(0, index)).collect::<Outcome<Vec<_>>>()?;
        let valid = |&[start, len]: &[u64; 2]| start != 0 && len != 0 && start.checked_add(len).is_some();
        require(ranges.iter().all(valid), HCCL_E_PARA, "a range is null, empty or wraps")?;
        require(self.config.hccl_answer == 0, self.config.hccl_answer as i32, "the configured answer")?;
        self.rdma_ranges.extend(ranges.into_iter().map(<(u64, u64)>::from));
        Ok(())
    }
}
