//! The settings of a pool, and their twins in the environment.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use couloir_core::{Mode, PoolConfig};

use crate::{Budget, Error, HostMemory, Result, parse_size};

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

/// The settings of a pool. A field left at `None` takes the environment variable named beside it, if that is
/// set, and otherwise its default.
///
/// ```
/// let mut config = couloir::Config::default();
/// config.limit = Some(24 << 30);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// `COULOIR_BACKEND`. Default: ACL if a device answers, and the host if ACL is not installed. A backend that
    /// is named never falls back. `MS_ENABLE_GMEM=1` names GMem too.
    pub backend: Option<BackendKind>,
    /// The device's number. Default: the calling thread's current device, or 0.
    pub device: Option<u32>,
    /// `COULOIR_MODE`. Default: `Tight` on the host, `Steady` on a device.
    pub mode: Option<Mode>,
    /// `COULOIR_LIMIT`: the most that the pool may hold. Default: no limit.
    pub limit: Option<u64>,
    /// Device memory to leave to others, even if a request is refused for it. The host backend cannot tell what is
    /// free, and refuses it. Default: 0.
    pub headroom: u64,
    /// `COULOIR_HEADROOM`. See [`PoolConfig::soft_headroom`]. It means nothing where the backend cannot tell what is free.
    pub soft_headroom: Option<u64>,
    /// A budget to share with other pools, in place of `limit` and `headroom`.
    pub budget: Option<Budget>,
    /// `COULOIR_STITCH`. See [`PoolConfig::stitch`].
    pub stitch: Option<bool>,
    /// See [`PoolConfig::page_size`]. The backend's is 2 MiB.
    pub page_size: Option<u64>,
    /// See [`PoolConfig::large_pages`].
    pub large_pages: bool,
    /// See [`PoolConfig::align_large_blocks`].
    pub align_large_blocks: bool,
    /// See [`PoolConfig::idle_budget`].
    pub idle_budget: Option<u64>,
    /// See [`PoolConfig::timeout`].
    pub timeout: Duration,
    /// See [`PoolConfig::alignment`].
    pub alignment: Option<u64>,
    /// See [`PoolConfig::tail_padding`].
    pub tail_padding: bool,
    /// See [`PoolConfig::undeclared_uses`].
    pub undeclared_uses: bool,
    /// For the host backend: its NUMA node, locking and huge pages, which are `COULOIR_HUGE_PAGES` unless it chooses.
    pub host_memory: HostMemory,
    /// `COULOIR_ACL_LIB`: the ACL library, in place of the search.
    pub acl_lib: Option<PathBuf>,
    /// `COULOIR_GMEM_LIB`: the GMem library, in place of the search.
    pub gmem_lib: Option<PathBuf>,
    /// `COULOIR_HCCL_LIB`: the HCCL library, in place of the search.
    pub hccl_lib: Option<PathBuf>,
    /// `COULOIR_TRACE`: a file to [record](crate::Pool::record) to. Where several pools or processes name
    /// `trace.csv`, the first gets it and each of the others `trace.<process id>-<number>.csv`.
    pub trace: Option<PathBuf>,
    /// Whether the environment is read at all. Default: `true`.
    pub use_env: bool,
}

impl Default for Config {
    fn default() -> Self {
        let pool = PoolConfig::new(Mode::Steady);
        Self {
            backend: None,
            device: None,
            mode: None,
            limit: None,
            headroom: 0,
            soft_headroom: None,
            budget: None,
            stitch: None,
            large_pages: pool.large_pages,
            align_large_blocks: pool.align_large_blocks,
            page_size: pool.page_size,
            idle_budget: pool.idle_budget,
            timeout: pool.timeout,
            alignment: pool.alignment,
            tail_padding: pool.tail_padding,
            undeclared_uses: pool.undeclared_uses,
            host_memory: HostMemory::new(),
            acl_lib: None,
            gmem_lib: None,
            hccl_lib: None,
            trace: None,
            use_env: true,
        }
    }
}

impl Config {
    /// These settings with the environment's filled in, so that it is not read again.
    #[doc(hidden)]
    pub fn resolved(&self) -> Result<Self> {
        let mut config = Self { use_env: false, ..self.clone() };
        if !self.use_env {
            return Ok(config);
        }
        fill(&mut config.backend, "COULOIR_BACKEND", str::parse)?;
        if config.backend.is_none() && std::env::var_os("MS_ENABLE_GMEM").is_some_and(|value| value == "1") {
            config.backend = Some(BackendKind::Gmem);
        }
        fill(&mut config.mode, "COULOIR_MODE", parse_mode)?;
        fill(&mut config.stitch, "COULOIR_STITCH", parse_switch)?;
        fill(&mut config.soft_headroom, "COULOIR_HEADROOM", parse_size)?;
        fill(&mut config.host_memory.huge_pages, "COULOIR_HUGE_PAGES", str::parse)?;
        if config.budget.is_none() {
            fill(&mut config.limit, "COULOIR_LIMIT", parse_size)?;
        }
        fill_path(&mut config.acl_lib, "COULOIR_ACL_LIB");
        fill_path(&mut config.gmem_lib, "COULOIR_GMEM_LIB");
        fill_path(&mut config.hccl_lib, "COULOIR_HCCL_LIB");
        fill_path(&mut config.trace, "COULOIR_TRACE");
        Ok(config)
    }

    pub(crate) fn for_core(&self, default_mode: Mode) -> PoolConfig {
        let mut pool = PoolConfig::new(self.mode.unwrap_or(default_mode));
        pool.soft_headroom = self.soft_headroom;
        pool.stitch = self.stitch.unwrap_or(pool.stitch);
        pool.page_size = self.page_size;
        pool.large_pages = self.large_pages;
        pool.align_large_blocks = self.align_large_blocks;
        pool.idle_budget = self.idle_budget;
        pool.timeout = self.timeout;
        pool.alignment = self.alignment;
        pool.tail_padding = self.tail_padding;
        pool.undeclared_uses = self.undeclared_uses;
        pool
    }
}

fn parse_mode(text: &str) -> Result<Mode, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "tight" => Ok(Mode::Tight),
        "steady" => Ok(Mode::Steady),
        _ => Err("expected tight or steady"),
    }
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err("expected 0 or 1"),
    }
}

/// An empty variable counts as unset, as shell scripts expect.
fn fill<T, E: ToString>(
    field: &mut Option<T>,
    name: &'static str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<()> {
    let value = std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    if field.is_none() && !value.trim().is_empty() {
        *field = Some(parse(&value).map_err(|reason| Error::Setting {
            name,
            reason: reason.to_string(),
            value,
        })?);
    }
    Ok(())
}

fn fill_path(field: &mut Option<PathBuf>, name: &str) {
    *field =
        field.take().or_else(|| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from));
}
