//! What kind of machine to simulate. Each setting has one name for Rust, C and the environment.

use std::path::PathBuf;

/// A chip and a release of its runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// A 910B with a current runtime (`910b`).
    Ascend910B,
    /// The 910B with `aliasing` off, whatever that setting says (`no_alias`).
    NoAlias,
    /// A 310P: 1,023 events, no host registration and no 1 GiB pages (`310p`).
    Ascend310P,
    /// A 910 with only the long-standing calls, so no virtual memory (`old`).
    Old,
}

impl Profile {
    /// The calls that this runtime does not have.
    pub fn missing_calls(self) -> impl Iterator<Item = &'static str> {
        const NEWER: &str = "aclrtMallocAlign32 aclrtStreamQuery aclrtCreateEventExWithFlag \
            aclrtReserveMemAddress aclrtReleaseMemAddress aclrtMallocPhysical aclrtFreePhysical aclrtMapMem \
            aclrtUnmapMem aclrtMemGetAllocationGranularity aclrtMemSetAccess aclrtDeviceGetBareTgid \
            aclrtMemExportToShareableHandle aclrtMemSetPidToShareableHandle \
            aclrtMemImportFromShareableHandle aclrtHostRegister aclrtHostUnregister \
            aclrtPointerGetAttributes aclrtResetDeviceForce aclrtFreeWithDevSync aclFinalizeReference \
            aclrtAllocatorCreateDesc aclrtAllocatorDestroyDesc aclrtAllocatorSetObjToDesc \
            aclrtAllocatorSetAllocFuncToDesc aclrtAllocatorSetFreeFuncToDesc \
            aclrtAllocatorSetAllocAdviseFuncToDesc aclrtAllocatorSetGetAddrFromBlockFuncToDesc \
            aclrtAllocatorRegister aclrtAllocatorUnregister aclrtAllocatorGetByStream \
            aclmdlRICaptureBegin aclmdlRICaptureEnd aclmdlRICaptureGetInfo \
            aclmdlRICaptureThreadExchangeMode aclmdlRIExecuteAsync aclmdlRIDestroy \
            aclrtSynchronizeDeviceWithTimeout aclrtGetLogicDevIdByUserDevId \
            aclsysGetCANNVersion aclsysGetVersionStr aclrtGetPhyDevIdByUserDevId aclrtGetPrimaryCtxState \
            aclrtMemcpyAsyncWithCondition aclrtHostRegisterV2 aclrtHostGetDevicePointer aclmdlRIGetId \
            aclrtIpcMemGetExportKey aclrtIpcMemSetImportPid aclrtIpcMemImportByKey aclrtIpcMemClose \
            aclrtIpcGetEventHandle aclrtIpcOpenEventHandle aclrtGetPhyDevIdByLogicDevId";
        if self == Self::Old { NEWER } else { "" }.split_whitespace()
    }

    pub(crate) fn is_910b(self) -> bool {
        matches!(self, Self::Ascend910B | Self::NoAlias)
    }

    pub(crate) fn event_limit(self) -> u64 {
        match self {
            Self::Ascend910B | Self::NoAlias => 65_536,
            Self::Ascend310P => 1023,
            Self::Old => 65_535,
        }
    }

    pub(crate) fn stream_limit(self) -> u64 {
        match self {
            Self::Ascend910B | Self::NoAlias => 1984,
            Self::Ascend310P => 1024,
            Self::Old => 2048,
        }
    }
}

trait Setting: Sized {
    fn parse(text: &str) -> Option<Self>;
    fn show(&self) -> String;
}

impl Setting for u64 {
    fn parse(text: &str) -> Option<Self> {
        let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let shift = match unit {
            "" => 0,
            "K" | "KiB" => 10,
            "M" | "MiB" => 20,
            "G" | "GiB" => 30,
            _ => return None,
        };
        digits.parse::<u64>().ok()?.checked_mul(1 << shift)
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Setting for bool {
    fn parse(text: &str) -> Option<Self> {
        ["0", "1"].contains(&text).then_some(text == "1")
    }

    fn show(&self) -> String {
        u8::from(*self).to_string()
    }
}

impl Setting for Vec<u64> {
    fn parse(text: &str) -> Option<Self> {
        text.split_terminator(',').map(|number| number.parse().ok()).collect()
    }

    fn show(&self) -> String {
        self.iter().map(u64::to_string).collect::<Vec<_>>().join(",")
    }
}

impl Setting for PathBuf {
    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }

    fn show(&self) -> String {
        self.display().to_string()
    }
}

impl Setting for Profile {
    fn parse(text: &str) -> Option<Self> {
        [Self::Ascend910B, Self::NoAlias, Self::Ascend310P, Self::Old]
            .into_iter()
            .find(|p| p.show().eq_ignore_ascii_case(text))
    }

    fn show(&self) -> String {
        match self {
            Self::Ascend910B => "910b",
            Self::NoAlias => "no_alias",
            Self::Ascend310P => "310p",
            Self::Old => "old",
        }
        .into()
    }
}

fn variable(setting: &str) -> String {
    format!("COULOIR_SIM_{}", setting.to_uppercase())
}

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr,)*) => {
        /// The machine's settings. In the environment, `capacity` is `COULOIR_SIM_CAPACITY`, and so on.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Config {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl Config {
            $($(#[$doc])* #[must_use] pub fn $name(self, $name: $type) -> Self {
                Self { $name, ..self }
            })*

            /// The environment variables that give a child process these settings.
            pub fn variables(&self) -> Vec<(String, String)> {
                vec![$((variable(stringify!($name)), self.$name.show()),)*]
            }

            pub(crate) fn set(&mut self, name: &str, text: &str) -> Result<(), String> {
                let bad = || format!("{text:?} is not a value for the setting {name}");
                match name {
                    $(stringify!($name) => self.$name = Setting::parse(text).ok_or_else(bad)?,)*
                    _ => return Err(format!("there is no setting {name}")),
                }
                Ok(())
            }

            pub(crate) fn from_environment() -> Result<Self, String> {
                let mut config = Self::default();
                for name in [$(stringify!($name),)*] {
                    if let Some(text) = std::env::var_os(variable(name)) {
                        config.set(name, &text.to_string_lossy())?;
                    }
                }
                if let Some(text) = std::env::var_os("ASCEND_RT_VISIBLE_DEVICES")
                    && config.visible_devices.is_empty()
                {
                    config.set("visible_devices", &text.to_string_lossy())?;
                }
                Ok(config)
            }
        }
    };
}

settings! {
    /// The chip and its runtime.
    profile: Profile = Profile::Ascend910B,
    /// How many devices there are, up to 64. With 0 the library loads and no device answers.
    devices: u64 = 2,
    /// The driver's numbers of the devices that the process sees as 0, 1 and so on. Empty is all of them.
    visible_devices: Vec<u64> = Vec::new(),
    /// The machine's numbers of the devices that the process's container numbers 0, 1 and so on. Empty is all of them.
    container_devices: Vec<u64> = Vec::new(),
    /// Whether device 0 is the default device, as torch_npu makes it. On a thread with no context,
    /// `aclrtGetDevice` then names it, and `aclrtFreeHost` opens it.
    default_device: bool = false,
    /// The bytes of memory on each device.
    capacity: u64 = 64 << 30,
    /// The most that this process may take of each device, as a container's quota. Beyond it the answer is 300000.
    quota: u64 = u64::MAX,
    /// A folder. Machines that name the same one are processes on the same devices. Empty is a machine that
    /// is alone. A machine stays on the first card that it joins.
    card: PathBuf = PathBuf::new(),
    /// Whether the driver has virtual memory. Without it the calls exist and answer 207000.
    virtual_memory: bool = true,
    /// Whether the granularity query works. Without it the call answers 207000.
    granularity_query: bool = true,
    /// Whether a handle that is mapped can be mapped again. Without it `aclrtMapMem` answers 507899.
    aliasing: bool = true,
    /// Whether a handle's mappings agree. Without it, writes through any but the oldest are silently lost.
    coherent_aliases: bool = true,
    /// Whether the device's page tables have a second mapping right. Without it, only queued work loses those writes.
    device_aliases: bool = true,
    /// The largest reservation of addresses that succeeds; 0 refuses them all.
    max_reservation: u64 = 128 << 30,
    /// How many unmaps answer 507899 after a queued host copy has used the mapping. A wait for the copy's
    /// stream or device ends that sooner, and a wait for an event does not.
    busy_unmaps: u64 = 0,
    /// The largest pinned allocation that succeeds.
    max_pinned: u64 = 64 << 30,
    /// The longest copy between the host and a device that moves its bytes. A longer one is checked and
    /// counted, and leaves its destination as it was, so it takes no time and no resident memory.
    max_moved_copy: u64 = u64::MAX,
    /// Whether devices can reach each other's memory.
    peer_access: bool = true,
    /// Whether enabling peer access works. Without it the answer is 507899, as between the chips of a 300I Duo.
    peer_enabling: bool = true,
    /// Whether a peer needs `aclrtMemSetAccess` to reach virtual memory. torch_npu never makes that call.
    peer_grants: bool = true,
    /// Whether a new stream takes the address of the last one destroyed.
    recycle_streams: bool = true,
    /// Whether plain and pinned allocations are aligned to the promised 64 bytes and no more.
    minimal_alignment: bool = true,
    /// How many queries of unfinished work answer "not ready" before it runs; `u64::MAX` is for ever.
    patience: u64 = 8,
    /// Shortens every finite timeout to this many milliseconds, so that a test of one is quick.
    max_timeout_ms: u64 = u64::MAX,
    /// Whether kernels wait in a queue on the host until it is drained, as torch_npu's do.
    launch_queue: bool = false,
    /// The bytes of workspace that each `aclnn` operator asks for, and overwrites.
    operator_workspace: u64 = 0,
    /// Whether the kernel has GMem. Without it the library loads and every call fails.
    gmem: bool = true,
    /// What a valid registration with HCCL answers; 5 is "not supported".
    hccl_answer: u64 = 0,
}
