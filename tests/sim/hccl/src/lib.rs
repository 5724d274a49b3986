//! `libhccl.so`, simulated: collectives of one rank, and the registration of memory for remote access.

couloir_sim_machine::export! {
    home: BesideAcl;

    HcclGetRootInfo(root: Ptr);
    HcclCommInitRootInfo(ranks: u32, root: Ptr, rank: u32, out: Ptr);
    HcclCommInitRootInfoConfig(ranks: u32, root: Ptr, rank: u32, config: Ptr, out: Ptr);
    HcclCommDestroy(comm: Ptr);
    HcclGetCommAsyncError(comm: Ptr, error: Ptr);
    HcclGetCommName(comm: Ptr, name: Ptr);
    HcclGetCommConfigCapability() -> u32;
    HcclSetConfig(option: i32, value: i32);

    HcclAllReduce(from: Ptr, to: Ptr, count: u64, data_type: i32, reduction: i32, comm: Ptr, stream: Ptr);
    HcclReduceScatter(from: Ptr, to: Ptr, count: u64, data_type: i32, reduction: i32, comm: Ptr, stream: Ptr);
    HcclAllGather(from: Ptr, to: Ptr, count: u64, data_type: i32, comm: Ptr, stream: Ptr);
    HcclBroadcast(buffer: Ptr, count: u64, data_type: i32, root: u32, comm: Ptr, stream: Ptr);

    HcomRegRemoteAccessMem(list: Ptr, count: u32);
    HcclCommMemReg(comm: Ptr, tag: Ptr, memory: Ptr, handle: Ptr);
}
