//! `libascendcl.so`, simulated, with the simulator's kernels and controls (`include/couloir_sim.h`).

couloir_sim_machine::export! {
    home: Own;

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
    aclrtGetPhyDevIdByLogicDevId(device: i32, physical: Ptr);
    aclrtGetPhyDevIdByUserDevId(device: i32, physical: Ptr);
    aclrtGetPrimaryCtxState(device: i32, flags: Ptr, active: Ptr);
    aclrtResetDevice(device: i32);
    aclrtResetDeviceForce(device: i32);
    aclrtSynchronizeDevice();
    aclrtSynchronizeDeviceWithTimeout(timeout: i32);
    aclrtCreateContext(context: Ptr, device: i32);
    aclrtDestroyContext(context: Ptr);
    aclrtSetCurrentContext(context: Ptr);
    aclrtGetCurrentContext(context: Ptr);

    aclsysGetCANNVersion(package: i32, version: Ptr);
    aclsysGetVersionStr(package: Ptr, version: Ptr);
    aclGetDeviceCapability(device: u32, property: i32, value: Ptr);
    aclrtGetDeviceInfo(device: u32, attribute: i32, value: Ptr);
    aclrtGetDeviceResLimit(device: i32, kind: i32, value: Ptr);
    aclrtGetResInCurrentThread(kind: i32, value: Ptr);
    aclrtDeviceGetUuid(device: i32, uuid: Ptr);

    aclSetCompileopt(option: i32, value: Ptr);
    aclGetCompileopt(option: i32, value: Ptr, room: usize);
    aclGetCompileoptSize(option: i32) -> usize;
    aclrtSetSysParamOpt(option: i32, value: i64);
    aclrtCtxSetSysParamOpt(option: i32, value: i64);
    aclrtGetSysParamOpt(option: i32, value: Ptr);
    aclrtSetDeviceSatMode(mode: i32);
    aclrtSetOpExecuteTimeOut(seconds: u32);
    aclrtSetOpExecuteTimeOutV2(microseconds: u64, actual: Ptr);
    aclrtSetOpWaitTimeout(seconds: u32);
    aclrtSetStreamFailureMode(stream: Ptr, mode: u64);
    aclrtSetStreamOverflowSwitch(stream: Ptr, on: u32);
    aclrtSetStreamAttribute(stream: Ptr, attribute: i32, value: Ptr);

    aclrtMalloc(out: Ptr, size: usize, policy: i32);
    aclrtMallocAlign32(out: Ptr, size: usize, policy: i32);
    aclrtFree(address: Ptr);
    aclrtFreeWithDevSync(address: Ptr);
    aclrtMallocHost(out: Ptr, size: usize);
    aclrtFreeHost(address: Ptr);
    aclrtHostRegister(address: Ptr, size: u64, kind: i32, out: Ptr);
    aclrtHostRegisterV2(address: Ptr, size: u64, flags: u32);
    aclrtHostGetDevicePointer(address: Ptr, out: Ptr, flags: u32);
    aclrtHostUnregister(address: Ptr);
    aclrtGetMemInfo(attribute: i32, free: Ptr, total: Ptr);
    aclrtGetMemUsageInfo(device: i32, modules: Ptr, room: usize, count: Ptr);
    aclrtPointerGetAttributes(address: Ptr, attributes: Ptr);
    aclrtMemcpy(to: Ptr, room: usize, from: Ptr, count: usize, kind: i32);
    aclrtMemcpyAsync(to: Ptr, room: usize, from: Ptr, count: usize, kind: i32, stream: Ptr);
    aclrtMemcpyAsyncWithCondition(to: Ptr, room: usize, from: Ptr, count: usize, kind: i32, stream: Ptr);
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
    aclrtCtxGetCurrentDefaultStream(out: Ptr);
    aclrtStreamGetId(stream: Ptr, id: Ptr);
    aclrtStreamWaitEvent(stream: Ptr, event: Ptr);
    aclrtCreateEvent(out: Ptr);
    aclrtCreateEventWithFlag(out: Ptr, flags: u32);
    aclrtCreateEventExWithFlag(out: Ptr, flags: u32);
    aclrtDestroyEvent(event: Ptr);
    aclrtRecordEvent(event: Ptr, stream: Ptr);
    aclrtResetEvent(event: Ptr, stream: Ptr);
    aclrtQueryEventStatus(event: Ptr, status: Ptr);
    aclrtQueryEvent(event: Ptr, status: Ptr);
    aclrtEventElapsedTime(milliseconds: Ptr, start: Ptr, end: Ptr);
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
    aclrtIpcMemGetExportKey(address: Ptr, size: usize, key: Ptr, room: usize, flags: u64);
    aclrtIpcMemSetImportPid(key: Ptr, pids: Ptr, count: usize);
    aclrtIpcMemImportByKey(out: Ptr, key: Ptr, flags: u64);
    aclrtIpcMemClose(key: Ptr);
    aclrtIpcGetEventHandle(event: Ptr, out: Ptr);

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
    aclmdlRIGetId(graph: Ptr, id: Ptr);
    aclmdlRIDestroy(graph: Ptr);

    // The vendor has these in `libopapi.so`. Ours is empty, and leads a look-up here.
    aclCreateTensor(
        shape: Ptr, rank: u64, data_type: i32, strides: Ptr, offset: i64, format: i32,
        storage_shape: Ptr, storage_rank: u64, storage: Ptr
    ) -> Ptr;
    aclDestroyTensor(tensor: Ptr);
    aclCreateScalar(value: Ptr, data_type: i32) -> Ptr;
    aclDestroyScalar(scalar: Ptr);
    aclnnInplaceZeroGetWorkspaceSize(tensor: Ptr, size: Ptr, executor: Ptr);
    aclnnInplaceZero(workspace: Ptr, size: u64, executor: Ptr, stream: Ptr);
    aclnnInplaceOneGetWorkspaceSize(tensor: Ptr, size: Ptr, executor: Ptr);
    aclnnInplaceOne(workspace: Ptr, size: u64, executor: Ptr, stream: Ptr);
    aclnnInplaceFillScalarGetWorkspaceSize(tensor: Ptr, value: Ptr, size: Ptr, executor: Ptr);
    aclnnInplaceFillScalar(workspace: Ptr, size: u64, executor: Ptr, stream: Ptr);
    aclnnInplaceAddGetWorkspaceSize(tensor: Ptr, other: Ptr, scale: Ptr, size: Ptr, executor: Ptr);
    aclnnInplaceAdd(workspace: Ptr, size: u64, executor: Ptr, stream: Ptr);
    aclnnInplaceAddsGetWorkspaceSize(tensor: Ptr, other: Ptr, scale: Ptr, size: Ptr, executor: Ptr);
    aclnnInplaceAdds(workspace: Ptr, size: u64, executor: Ptr, stream: Ptr);
    aclnnAddGetWorkspaceSize(tensor: Ptr, other: Ptr, scale: Ptr, out: Ptr, size: Ptr, executor: Ptr);
    aclnnAdd(workspace: Ptr, size: u64, executor: Ptr, stream: Ptr);
    aclnnAddsGetWorkspaceSize(tensor: Ptr, other: Ptr, scale: Ptr, out: Ptr, size: Ptr, executor: Ptr);
    aclnnAdds(workspace: Ptr, size: u64, executor: Ptr, stream: Ptr);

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
    couloirSimResetCounts();
    couloirSimResetPeaks();
    couloirSimRefuse(call: Ptr);
}

/// `aclrtIpcEventHandle`. Only its first word is used.
#[repr(C)]
pub struct IpcEventHandle([u8; 8], [u8; 56]);

/// This call takes a structure by value, which `export!` cannot widen to a word.
///
/// # Safety
/// `out` must be null or valid for writing a pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtIpcOpenEventHandle(handle: IpcEventHandle, out: Ptr) -> i32 {
    let args = [u64::from_ne_bytes(handle.0), out as u64];
    // SAFETY: passed on from our caller.
    unsafe { couloir_sim_machine::export::forward(HOME, "aclrtIpcOpenEventHandle", &args) as i32 }
}
