//! The runtime's result codes, under the vendor's names less their `ACL_ERROR_` prefix.
#![allow(missing_docs)]

pub const INVALID_PARAM: i32 = 100_000;
pub const UNINITIALIZE: i32 = 100_001;
pub const REPEAT_INITIALIZE: i32 = 100_002;
pub const REPEAT_FINALIZE: i32 = 100_037;
pub const RT_PARAM_INVALID: i32 = 107_000;
pub const RT_INVALID_DEVICEID: i32 = 107_001;
pub const RT_CONTEXT_NULL: i32 = 107_002;
pub const RT_STREAM_CONTEXT: i32 = 107_003;
pub const RT_INVALID_HANDLE: i32 = 107_017;
pub const RT_CAPTURE_DEPENDENCY: i32 = 107_024;
pub const RT_STREAM_UNJOINED: i32 = 107_025;
pub const RT_MODEL_CAPTURED: i32 = 107_026;
pub const RT_STREAM_CAPTURED: i32 = 107_027;
pub const RT_EVENT_CAPTURED: i32 = 107_028;
pub const RT_STREAM_NOT_CAPTURED: i32 = 107_029;
pub const RT_CAPTURE_MODE_NOT_SUPPORT: i32 = 107_030;
pub const FEATURE_UNSUPPORTED: i32 = 200_006;
pub const RT_FEATURE_NOT_SUPPORT: i32 = 207_000;
pub const RT_MEMORY_ALLOCATION: i32 = 207_001;
pub const RT_NO_EVENT_RESOURCE: i32 = 207_007;
pub const RT_NO_STREAM_RESOURCE: i32 = 207_008;
pub const RT_AICORE_EXCEPTION: i32 = 507_015;
pub const RT_STREAM_SYNC_TIMEOUT: i32 = 507_046;
pub const RT_EVENT_SYNC_TIMEOUT: i32 = 507_047;
pub const RT_DRV_INTERNAL_ERROR: i32 = 507_899;
pub const RT_STREAM_CAPTURE_INVALIDATED: i32 = 507_903;
pub const HOST_MEMORY_ALREADY_REGISTERED: i32 = 507_910;
pub const HOST_MEMORY_NOT_REGISTERED: i32 = 507_911;

pub const HCCL_E_PARA: i32 = 1;
pub const HCCL_E_PTR: i32 = 2;
pub const HCCL_E_INTERNAL: i32 = 4;
pub const HCCL_E_NOT_SUPPORT: i32 = 5;
