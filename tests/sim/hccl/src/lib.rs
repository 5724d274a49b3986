//! `libhccl.so`, simulated: the registration of memory for remote access.

couloir_sim_machine::export! {
    HcomRegRemoteAccessMem(list: Ptr, count: u32);
    HcclCommMemReg(comm: Ptr, tag: Ptr, memory: Ptr, handle: Ptr);
}
