//! `libascendcl.so`, simulated, with the simulator's kernels and controls (`include/couloir_sim.h`).

couloir_sim_machine::export! {
    aclInit(config_path: Ptr);
    aclFinalize();
    aclFinalizeReference(count: Ptr);
    aclGetRecentErrMsg() -> Ptr;
    aclrtGetVersion(major: Ptr, minor: Ptr, patch: Ptr);
    aclrtGetRunMode(mode: Ptr);
    aclrtGetSocName() -> Ptr;
    aclrtGetDeviceCount(count: Ptr);
    aclrtSetDevice(device: i32);
    aclrtGetDevice(device: Ptr);
    aclrtGetLogicDevIdByUserDevId(device: i32, logic: Ptr);
    aclrtResetDevice(device: i32);
    aclrtResetDeviceForce(device: i32);
    aclrtSynchronizeDevice();
    aclrtSynchronizeDeviceWithTimeout(timeout: i32);
    aclrtCreateContext(context: Ptr, device: i32);
    aclrtDestroyContext(context: Ptr);
    aclrtSetCurrentContext(context: Ptr);
    aclrtGetCurrentContext(context: Ptr);

    aclrtMalloc(out: Ptr, size: usize, policy: i32);
    aclrtMallocAlign32(out: Ptr, size: usize, policy: i32);
    aclrtFree(address: Ptr);
    aclrtFreeWithDevSync(address: Ptr);
    aclrtMallocHost(out: Ptr, size: usize);
    aclrtFreeHost(address: Ptr);
    aclrtHostRegister(address: Ptr, size: u64, kind: i32, out: Ptr);
    aclrtHostUnregister(address: Ptr);
    aclrtGetMemInfo(attribute: i32, free: Ptr, total: Ptr);
    aclrtPointerGetAttributes(address: Ptr, attributes: Ptr);
    aclrtMemcpy(to: Ptr, room: usize, from: Ptr, count: usize, kind: i32);
    aclrtMemcpyAsync(to: Ptr, room: usize, from: Ptr, count: usize, kind: i32, stream: Ptr);
    aclrtMemset(to: Ptr, room: usize, value: i32, count: usize);
    aclrtMemsetAsync(to: Ptr, room: usize, value: i32, count: usize, stream: Ptr);
    aclrtDeviceCanAccessPeer(can: Ptr, device: i32, peer: i32);
    aclrtDeviceEnablePeerAccess(peer: i32, flags: u32);
    aclrtDeviceDisablePeerAccess(peer: i32);

    aclrtCreateStream(out: Ptr);
    aclrtCreateStreamWithConfig(out: Ptr, priority: u32, flags: u32);
    aclrtDestroyStream(stream: Ptr);
    aclrtDestroyStreamForce(stream: Ptr);
    aclrtSynchronizeStream(stream: Ptr);
    aclrtSynchronizeStreamWithTimeout(stream: Ptr, timeout: i32);
    aclrtStreamQuery(stream: Ptr, status: Ptr);
    aclrtStreamWaitEvent(stream: Ptr, event: Ptr);
    aclrtCreateEvent(out: Ptr);
    aclrtCreateEventWithFlag(out: Ptr, flags: u32);
    aclrtCreateEventExWithFlag(out: Ptr, flags: u32);
    aclrtDestroyEvent(event: Ptr);
    aclrtRecordEvent(event: Ptr, stream: Ptr);
    aclrtResetEvent(event: Ptr, stream: Ptr);
    aclrtQueryEventStatus(event: Ptr, status: Ptr);
    aclrtQueryEvent(event: Ptr, status: Ptr);
    aclrtSynchronizeEvent(event: Ptr);
    aclrtSynchronizeEventWithTimeout(event: Ptr, timeout: i32);

    aclrtReserveMemAddress(out: Ptr, size: usize, alignment: usize, expected: Ptr, flags: u64);
    aclrtReleaseMemAddress(address: Ptr);
    aclrtMallocPhysical(out: Ptr, size: usize, properties: Ptr, flags: u64);
    aclrtFreePhysical(handle: Ptr);
    aclrtMapMem(address: Ptr, size: usize, offset: usize, handle: Ptr, flags: u64);
    aclrtUnmapMem(address: Ptr);
    aclrtMemGetAllocationGranularity(properties: Ptr, option: i32, out: Ptr);
    aclrtMemSetAccess(address: Ptr, size: usize, grants: Ptr, count: usize);
    aclrtMemExportToShareableHandle(handle: Ptr, kind: i32, flags: u64, out: Ptr);
    aclrtMemSetPidToShareableHandle(shared: u64, pids: Ptr, count: usize);
    aclrtMemImportFromShareableHandle(shared: u64, device: i32, out: Ptr);
    aclrtDeviceGetBareTgid(pid: Ptr);

    aclrtAllocatorCreateDesc() -> Ptr;
    aclrtAllocatorDestroyDesc(descriptor: Ptr);
    aclrtAllocatorSetObjToDesc(descriptor: Ptr, object: Ptr);
    aclrtAllocatorSetAllocFuncToDesc(descriptor: Ptr, function: Ptr);
    aclrtAllocatorSetFreeFuncToDesc(descriptor: Ptr, function: Ptr);
    aclrtAllocatorSetAllocAdviseFuncToDesc(descriptor: Ptr, function: Ptr);
    aclrtAllocatorSetGetAddrFromBlockFuncToDesc(descriptor: Ptr, function: Ptr);
    aclrtAllocatorRegister(stream: Ptr, descriptor: Ptr);
    aclrtAllocatorUnregister(stream: Ptr);
    aclrtAllocatorGetByStream(
        stream: Ptr, descriptor: Ptr, object: Ptr, alloc: Ptr, free: Ptr, advise: Ptr, get_address: Ptr
    );

    aclmdlRICaptureBegin(stream: Ptr, mode: i32);
    aclmdlRICaptureEnd(stream: Ptr, graph: Ptr);
    aclmdlRICaptureGetInfo(stream: Ptr, status: Ptr, graph: Ptr);
    aclmdlRICaptureThreadExchangeMode(mode: Ptr);
    aclmdlRIExecuteAsync(graph: Ptr, stream: Ptr);
    aclmdlRIDestroy(graph: Ptr);

    couloirSimFill(stream: Ptr, address: Ptr, size: usize, word: u64);
    couloirSimCheck(stream: Ptr, address: Ptr, size: usize, word: u64);
    couloirSimCopy(stream: Ptr, to: Ptr, from: Ptr, size: usize);
    couloirSimAdd(stream: Ptr, to: Ptr, left: Ptr, right: Ptr, count: usize);
    couloirSimRunOperator(stream: Ptr, size: usize, hint: Ptr, workspace: Ptr);
    couloirSimDrainLaunchQueue();
    couloirSimStall(stream: Ptr, stalled: i32);
    couloirSimQueued(stream: Ptr, count: Ptr);
    couloirSimTakeMemory(device: i32, bytes: u64);
    couloirSimPeek(to: Ptr, from: Ptr, size: usize);
    couloirSimShareHost(address: Ptr, size: usize);
}
