//! The settings of a pool, and their twins in the environment.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use couloir_core::{Check, Mode, PoolConfig};

use crate::{Budget, Error, HostMemory, HugePages, Result, parse_size};

/// A source of memory that couloir can open by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendKind {
    /// An Ascend device, through ACL.
    Acl,
    /// Memory that host and device share, through GMem.
    Gmem,
    /// This process's own memory.
    Host,
}

impl FromStr for BackendKind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "acl" => Ok(Self::Acl),
            "gmem" => Ok(Self::Gmem),
            "host" => Ok(Self::Host),
            _ => Err("expected acl, gmem or host"),
        }
    }
}

/// The settings of a pool. A field that is left at its default takes its environment variable, if that is set: `COULOIR_`
/// and the name in capitals, such as `COULOIR_PAGE_SIZE`.
///
/// ```
/// let mut config = couloir::Config::default();
/// config.limit = Some(24 << 30);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Default: ACL if a device answers, and the host if ACL is not installed. A backend that
    /// is named never falls back. `MS_ENABLE_GMEM=1` names GMem too.
    pub backend: Option<BackendKind>,
    /// The device's number. Default: the calling thread's current device, or 0.
    pub device: Option<u32>,
    /// Default: `Tight` on the host, `Steady` on a device.
    pub mode: Option<Mode>,
    /// The most that the pool may hold, or an allocator's pools on each device. `COULOIR_LIMIT` bounds all the pools of a
    /// [device](crate::Device) together, beside this. Default: no limit.
    pub limit: Option<u64>,
    /// See [`PoolConfig::headroom`]. It means nothing where the backend cannot tell what is free.
    pub headroom: Option<u64>,
    /// A budget to share with other pools, in place of `limit`. It has no variable.
    pub budget: Option<Budget>,
    /// See [`PoolConfig::stitch`].
    pub stitch: Option<bool>,
    /// See [`PoolConfig::page_size`]. The backend's is 2 MiB.
    pub page_size: Option<u64>,
    /// See [`PoolConfig::large_pages`].
    pub large_pages: bool,
    /// Takes an Ascend device's pages from its memory for peers. A 310P needs that for another device to reach them.
    pub p2p_pages: bool,
    /// See [`PoolConfig::idle_budget`].
    pub idle_budget: Option<u64>,
    /// See [`PoolConfig::timeout`]. Its variable is in seconds.
    pub timeout: Duration,
    /// See [`PoolConfig::alignment`].
    pub alignment: Option<u64>,
    /// See [`PoolConfig::tail_padding`].
    pub tail_padding: bool,
    /// See [`PoolConfig::undeclared_uses`].
    pub undeclared_uses: bool,
    /// How hard the pool looks for memory bugs in the code that uses its blocks. Its variable takes `1` for
    /// [`Check::Blocks`], `2` for [`Check::Operators`], or `sample`. Default: not at all.
    pub check: Option<Check>,
    /// For the host backend: `COULOIR_HUGE_PAGES`, `COULOIR_NUMA_NODE`, `COULOIR_HUGETLB` and `COULOIR_LOCKED`.
    pub host_memory: HostMemory,
    /// The ACL library, in place of the search.
    pub acl_lib: Option<PathBuf>,
    /// The GMem library, in place of the search.
    pub gmem_lib: Option<PathBuf>,
    /// The HCCL library, in place of the search.
    pub hccl_lib: Option<PathBuf>,
    /// A file to [record](crate::Pool::record) to. Where several pools or processes name
    /// `trace.csv`, the first gets it and each of the others `trace.<process id>-<number>.csv`.
    pub trace: Option<PathBuf>,
    /// Whether the environment is read at all. Default: `true`.
    pub use_env: bool,
    /// What `COULOIR_LIMIT` said.
    pub(crate) device_limit: Option<u64>,
}

impl Default for Config {
    fn default() -> Self {
        let pool = PoolConfig::new(Mode::Steady);
        Self {
            backend: None,
            device: None,
            mode: None,
            limit: None,
            headroom: None,
            budget: None,
            stitch: None,
            large_pages: pool.large_pages,
            p2p_pages: false,
            page_size: pool.page_size,
            idle_budget: pool.idle_budget,
            timeout: pool.timeout,
            alignment: pool.alignment,
            tail_padding: pool.tail_padding,
            undeclared_uses: pool.undeclared_uses,
            check: None,
            host_memory: HostMemory::new(),
            acl_lib: None,
            gmem_lib: None,
            hccl_lib: None,
            trace: None,
            use_env: true,
            device_limit: None,
        }
    }
}

impl Config {
    /// These settings with the environment's filled in, so that it is not read again.
    pub fn resolved(&self) -> Result<Self> {
        let mut config = Self { use_env: false, ..self.clone() };
        if !self.use_env {
            return Ok(config);
        }
        let default = Self::default();
        macro_rules! fill {
            ($($($field:ident).+ = $name:literal, $parse:expr;)*) => {
                $(if config$(.$field)+ == default$(.$field)+ {
                    config$(.$field)+ = variable($name, $parse)?.map_or(default$(.$field)+, Into::into);
                })*
            };
        }
        fill! {
            backend = "COULOIR_BACKEND", str::parse::<BackendKind>;
            device = "COULOIR_DEVICE", str::parse::<u32>;
            mode = "COULOIR_MODE", parse_mode;
            device_limit = "COULOIR_LIMIT", parse_size;
            headroom = "COULOIR_HEADROOM", parse_size;
            stitch = "COULOIR_STITCH", parse_switch;
            page_size = "COULOIR_PAGE_SIZE", parse_size;
            large_pages = "COULOIR_LARGE_PAGES", parse_switch;
            p2p_pages = "COULOIR_P2P_PAGES", parse_switch;
            idle_budget = "COULOIR_IDLE_BUDGET", parse_size;
            timeout = "COULOIR_TIMEOUT", parse_seconds;
            alignment = "COULOIR_ALIGNMENT", parse_size;
            tail_padding = "COULOIR_TAIL_PADDING", parse_switch;
            undeclared_uses = "COULOIR_UNDECLARED_USES", parse_switch;
            check = "COULOIR_CHECK", parse_check;
            host_memory.huge_pages = "COULOIR_HUGE_PAGES", str::parse::<HugePages>;
            host_memory.node = "COULOIR_NUMA_NODE", str::parse::<u32>;
            host_memory.is_hugetlb = "COULOIR_HUGETLB", parse_switch;
            host_memory.is_locked = "COULOIR_LOCKED", parse_switch;
        }
        if config.backend.is_none() && std::env::var_os("MS_ENABLE_GMEM").is_some_and(|value| value == "1") {
            config.backend = Some(BackendKind::Gmem);
        }
        fill_path(&mut config.acl_lib, "COULOIR_ACL_LIB");
        fill_path(&mut config.gmem_lib, "COULOIR_GMEM_LIB");
        fill_path(&mut config.hccl_lib, "COULOIR_HCCL_LIB");
        fill_path(&mut config.trace, "COULOIR_TRACE");
        Ok(config)
    }

    /// The limit of a pool that is on no device, for which the variable stands in. The settings must be
    /// [resolved](Self::resolved).
    #[must_use]
    pub fn limit_without_device(&self) -> Option<u64> {
        self.budget.as_ref().map_or(self.limit.or(self.device_limit), Budget::limit)
    }

    pub(crate) fn for_core(&self, default_mode: Mode) -> PoolConfig {
        let mut pool = PoolConfig::new(self.mode.unwrap_or(default_mode));
        pool.headroom = self.headroom;
        pool.stitch = self.stitch.unwrap_or(pool.stitch);
        pool.page_size = self.page_size;
        pool.large_pages = self.large_pages;
        pool.idle_budget = self.idle_budget;
        pool.timeout = self.timeout;
        pool.alignment = self.alignment;
        pool.tail_padding = self.tail_padding;
        pool.undeclared_uses = self.undeclared_uses;
        pool
    }
}

fn parse_mode(text: &str) -> Result<Mode, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "tight" => Ok(Mode::Tight),
        "steady" => Ok(Mode::Steady),
        _ => Err("expected tight or steady"),
    }
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err("expected 0 or 1"),
    }
}

fn parse_check(text: &str) -> Result<Check, &'static str> {
    match (text.to_ascii_lowercase().as_str(), parse_switch(text)) {
        (_, Ok(false)) => Ok(Check::Off),
        ("blocks", _) | (_, Ok(true)) => Ok(Check::Blocks),
        ("operators" | "2", _) => Ok(Check::Operators),
        ("sample", _) => Ok(Check::Sample),
        _ => Err("expected 0, 1, 2 or sample"),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.parse::<f64>().ok().filter(|&seconds| seconds >= 0.0).ok_or("expected a number of seconds")?;
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// An empty variable counts as unset, as shell scripts expect.
fn variable<T, E: ToString>(name: &'static str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let parsed = Some(value.trim()).filter(|text| !text.is_empty()).map(parse).transpose();
    parsed.map_err(|reason| Error::Setting { name, reason: reason.to_string(), value })
}

fn fill_path(field: &mut Option<PathBuf>, name: &str) {
    *field =
        field.take().or_else(|| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from));
}
