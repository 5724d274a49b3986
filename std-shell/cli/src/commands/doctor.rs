//! `couloir doctor`: what this machine has, whether couloir works on it, and how long the driver takes.

mod checks;

use std::time::{Duration, Instant};

use couloir::acl::{CallTime, Runtime};
use couloir::gmem::{self, Adapter};
use couloir::{BackendKind, Config, Error, format_size};
use couloir_cli::words::{count, printable};

use super::{Failure, print};
use checks::{Outcome, Verdict};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Test only this device [default: all]
    #[arg(long, value_name = "N")]
    device: Option<u32>,
}

/// Prints as it goes, so that a driver that hangs or crashes shows where.
#[derive(Default)]
struct Report {
    passed: u64,
    failed: u64,
}

pub(crate) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let wanted = Config::default().resolved().map_err(Failure::of_input)?;
    // The checks choose their own limits and modes.
    let mut config = Config::default();
    (config.acl_lib, config.gmem_lib, config.use_env) = (wanted.acl_lib, wanted.gmem_lib, false);
    let is_needed = |backend| wanted.backend == Some(backend);

    let mut report = Report::default();
    print("Host\n")?;
    report.backend(&config, BackendKind::Host)?;

    print("\nACL\n")?;
    match Runtime::load(config.acl_lib.as_deref()) {
        Ok(runtime) => report.acl(runtime, &config, arguments.device)?,
        Err(error) => {
            report.unavailable(&error, is_needed(BackendKind::Acl) || arguments.device.is_some())?
        }
    }

    print("\nGMem\n")?;
    config.device = arguments.device;
    match Adapter::load(config.gmem_lib.as_deref()) {
        Ok(adapter) => report.gmem(&adapter, &config)?,
        Err(error) => report.unavailable(&error, is_needed(BackendKind::Gmem))?,
    }

    // Only RDMA registration needs HCCL, and another transport can do that.
    print("\nHCCL\n")?;
    let hccl = couloir::manager::find_hccl(&Config::default());
    fact("library", &hccl.map_or_else(|error| error.to_string(), |path| path.display().to_string()))?;

    match report.failed {
        0 => print(&format!("\nAll {} checks passed.\n", report.passed)),
        failed => Err(Failure::of_run(format!("{failed} of {} checks failed", failed + report.passed))),
    }
}

impl Report {
    fn acl(&mut self, runtime: Runtime, config: &Config, only: Option<u32>) -> Result<(), Failure> {
        let unknown = || "unknown".to_owned();
        fact("library", &runtime.path().display().to_string())?;
        fact("API version", &runtime.version().map_or_else(unknown, |[x, y, z]| format!("{x}.{y}.{z}")))?;
        fact("devices", &runtime.device_count().to_string())?;
        let missing = runtime.missing_calls();
        fact("calls it lacks", &if missing.is_empty() { "none".to_owned() } else { missing.join("\n") })?;
        if let Some(Err(error @ Error::NoSuchDevice { .. })) = only.map(|device| runtime.memory_info(device))
        {
            return Err(Failure::of_input(error));
        }

        let devices: Vec<u32> = only.map_or_else(|| (0..runtime.device_count()).collect(), |one| vec![one]);
        let (printed, times) = runtime.time_calls(|| {
            devices.iter().zip(devices.iter().cycle().skip(1)).try_for_each(|(&device, &next)| {
                let mut config = config.clone();
                config.device = Some(device);
                self.device(runtime, &config, device, Some(next).filter(|&next| next != device))
            })
        });
        printed?;
        print("\nTime in ACL's calls\n")?;
        print(&format!("  {:<42}{:>8}{:>14}{:>14}\n", "call", "count", "mean", "longest"))?;
        times.iter().try_for_each(|&CallTime { call, count: calls, total, longest, .. }| {
            let mean = micros(total.div_f64(calls as f64));
            print(&format!("  {call:<42}{:>8}{mean:>14}{:>14}\n", count(calls), micros(longest)))
        })
    }

    fn device(
        &mut self,
        runtime: Runtime,
        config: &Config,
        device: u32,
        peer: Option<u32>,
    ) -> Result<(), Failure> {
        print(&format!("\nDevice {device}\n"))?;
        let memory = match runtime.memory_info(device) {
            Ok(memory) => memory,
            Err(error) => return self.check("open", || Err(error.into())),
        };
        fact("chip", runtime.chip().as_deref().unwrap_or("unknown"))?;
        fact("memory", &format!("{} free of {}", format_size(memory.free), format_size(memory.total)))?;
        let paging = match runtime.probe_virtual_memory(device) {
            Ok(page) => format!("yes, in pages of {}", format_size(page)),
            Err(error) => format!("no, so pools use segments: {error}"),
        };
        fact("virtual memory", &paging)?;
        let is_peer = |&other: &u32| other != device && runtime.can_access_peer(device, other) == Ok(true);
        let peers: Vec<_> =
            (0..runtime.device_count()).filter(is_peer).map(|peer| peer.to_string()).collect();
        fact("peers", &if peers.is_empty() { "none".to_owned() } else { peers.join(", ") })?;

        self.backend(config, BackendKind::Acl)?;
        self.check("fence", || checks::fence(config, device))?;
        self.check("capture", || checks::capture(config, device))?;
        peer.map_or(Ok(()), |peer| {
            self.check(&format!("copy to device {peer}"), || checks::copy_between(config, device, peer))
        })
    }

    fn gmem(&mut self, adapter: &Adapter, config: &Config) -> Result<(), Failure> {
        fact("library", &adapter.path().map(|path| path.display().to_string()).unwrap_or_default())?;
        self.backend(config, BackendKind::Gmem)?;
        let timed = adapter.allocate(gmem::PAGE_SIZE).and_then(|mut page| {
            // SAFETY: the page is mapped, and ours alone.
            unsafe { page.as_ptr().write_bytes(1, gmem::PAGE_SIZE as usize) };
            let started = Instant::now();
            page.eager_free(0, gmem::PAGE_SIZE).map(|_| started.elapsed())
        });
        match timed {
            Ok(took) => fact("gmemFreeEager", &format!("{} for one page", micros(took))),
            Err(error) => self.check("gmemFreeEager", || Err(error.into())),
        }
    }

    /// The checks that any backend can take.
    fn backend(&mut self, config: &Config, backend: BackendKind) -> Result<(), Failure> {
        let mut config = config.clone();
        config.backend = Some(backend);
        checks::OF_ANY_POOL.iter().try_for_each(|(name, check)| self.check(name, || check(&config)))
    }

    /// A driver that is simply absent is no fault, unless it was asked for.
    fn unavailable(&mut self, error: &Error, is_needed: bool) -> Result<(), Failure> {
        match error {
            Error::Load(load) if !load.is_installed() && !is_needed => fact("library", &load.to_string()),
            _ => self.check("library", || Err(error.clone().into())),
        }
    }

    fn check(&mut self, name: &str, check: impl FnOnce() -> Outcome) -> Result<(), Failure> {
        print(&label(name))?;
        let verdict = match check() {
            Ok(Verdict::Passed) => {
                self.passed += 1;
                "ok".to_owned()
            }
            Ok(Verdict::Skipped(reason)) => format!("skipped: {reason}"),
            Err(cause) => {
                self.failed += 1;
                format!("FAILED: {cause}")
            }
        };
        print(&value(&verdict))
    }
}

const LABEL_WIDTH: usize = 22;

fn fact(name: &str, text: &str) -> Result<(), Failure> {
    print(&(label(name) + &value(text)))
}

fn label(name: &str) -> String {
    format!("{:LABEL_WIDTH$}", format!("  {name}"))
}

fn value(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join(&format!("\n{}", label(""))) + "\n"
}

fn micros(time: Duration) -> String {
    format!("{:.1} µs", time.as_secs_f64() * 1e6)
}
