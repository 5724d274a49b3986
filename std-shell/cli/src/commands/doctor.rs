//! `couloir doctor`: what this machine has, whether couloir works on it, and how long the driver takes.

mod checks;
mod report;
mod sharing;
mod timing;

mod machine;
mod torch_npu;

use std::path::PathBuf;
use std::time::Instant;

use couloir::acl::Runtime;
use couloir::backend::Capabilities;
use couloir::gmem::{self, Adapter};
use couloir::{BackendKind, Config, Error, Pool, format_size};

use super::Failure;
use report::{Report, micros};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Test only this device [default: all]
    #[arg(long, value_name = "N")]
    device: Option<u32>,
    /// Fail unless a device was really checked through this driver
    #[arg(long, value_name = "DRIVER")]
    require: Option<Required>,
    /// Print one JSON object, which has all that a bug report needs
    #[arg(long)]
    json: bool,
    /// Be the second process of the check on sharing
    #[arg(long, hide = true)]
    importer: bool,
    /// A Python that has torch_npu and couloir's package
    #[arg(long, hide = true)]
    python: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Required {
    Acl,
    Gmem,
}

pub(crate) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let wanted = Config::default().resolved().map_err(Failure::of_input)?;
    // The checks choose their own limits and modes.
    let mut config = Config::default();
    (config.acl_lib, config.gmem_lib, config.use_env) = (wanted.acl_lib, wanted.gmem_lib, false);
    (config.stitch, config.p2p_pages) = (wanted.stitch, wanted.p2p_pages);
    if arguments.importer {
        return sharing::serve_parent(&config, arguments.device.unwrap_or(0)).map_err(Failure::of_run);
    }
    let required =
        arguments.require.map(|it| if it == Required::Acl { BackendKind::Acl } else { BackendKind::Gmem });
    let is_needed = |backend| [wanted.backend, required].contains(&Some(backend));

    let mut report = Report::new(arguments.json);
    report.section("Host")?;
    machine::describe(&mut report)?;
    check_backend(&mut report, &config, BackendKind::Host)?;

    report.section("ACL")?;
    match Runtime::load(config.acl_lib.as_deref()) {
        Ok(runtime) => check_acl(&mut report, runtime, &config, arguments)?,
        Err(error) => {
            unavailable(&mut report, &error, is_needed(BackendKind::Acl) || arguments.device.is_some())?
        }
    }

    report.section("GMem")?;
    config.device = arguments.device;
    match Adapter::load(config.gmem_lib.as_deref()) {
        Ok(adapter) => check_gmem(&mut report, &adapter, &config)?,
        Err(error) => unavailable(&mut report, &error, is_needed(BackendKind::Gmem))?,
    }

    // Only RDMA registration needs HCCL, and another transport can do that.
    report.section("HCCL")?;
    let hccl = couloir::manager::find_hccl(&Config::default());
    report
        .fact("library", &hccl.map_or_else(|error| error.to_string(), |path| path.display().to_string()))?;

    if let Some(python) = &arguments.python {
        report
            .checked_devices()
            .into_iter()
            .try_for_each(|device| torch_npu::check(&mut report, python, device))?;
    }
    report.finish(required == Some(BackendKind::Acl))
}

fn check_acl(
    report: &mut Report,
    runtime: Runtime,
    config: &Config,
    arguments: &Arguments,
) -> Result<(), Failure> {
    let only = arguments.device;
    let unknown = || "unknown".to_owned();
    report.fact("library", &runtime.path().display().to_string())?;
    report
        .fact("API version", &runtime.version().map_or_else(unknown, |[x, y, z]| format!("{x}.{y}.{z}")))?;
    report.fact("devices", &runtime.device_count().to_string())?;
    let missing = runtime.missing_calls();
    report
        .fact("calls it lacks", &if missing.is_empty() { "none".to_owned() } else { missing.join("\n") })?;
    if let Some(Err(error @ Error::NoSuchDevice { .. })) = only.map(|device| runtime.memory_info(device)) {
        return Err(Failure::of_input(error));
    }

    let devices: Vec<u32> = only.map_or_else(|| (0..runtime.device_count()).collect(), |one| vec![one]);
    let (printed, times) = runtime
        .time_calls(|| devices.iter().try_for_each(|&device| check_device(report, runtime, config, device)));
    printed?;
    // These count the driver's calls themselves, and timings do not nest.
    if devices.len() > 1 {
        report.section("Between devices")?;
        for (&device, &next) in devices.iter().zip(devices.iter().cycle().skip(1)) {
            report.check(&format!("copy to device {next}"), || checks::copy_between(config, device, next))?;
        }
    }
    report.call_times(&times)?;
    report.checked_devices().first().map_or(Ok(()), |&device| timing::report(report, config, device))
}

fn check_device(report: &mut Report, runtime: Runtime, config: &Config, device: u32) -> Result<(), Failure> {
    report.section(&format!("Device {device}"))?;
    let memory = match runtime.memory_info(device) {
        Ok(memory) => memory,
        Err(error) => return report.check("open", || Err(error.into())),
    };
    report.fact("chip", runtime.chip().as_deref().unwrap_or("unknown"))?;
    report.fact("memory", &format!("{} free of {}", format_size(memory.free), format_size(memory.total)))?;
    let paging = match runtime.probe_virtual_memory(device) {
        Ok(page) => format!("yes, in pages of {}", format_size(page)),
        Err(error) => format!("no, so pools use segments: {error}"),
    };
    report.fact("virtual memory", &paging)?;
    let mut config = config.clone();
    config.device = Some(device);
    let (can_stitch, why) = second_mappings(&config);
    report.fact("second mappings", &why)?;
    let is_peer = |&other: &u32| other != device && runtime.can_access_peer(device, other) == Ok(true);
    let peers: Vec<_> = (0..runtime.device_count()).filter(is_peer).map(|peer| peer.to_string()).collect();
    report.fact("peers", &if peers.is_empty() { "none".to_owned() } else { peers.join(", ") })?;

    check_backend(report, &config, BackendKind::Acl)?;
    checks::OF_A_DEVICE.iter().try_for_each(|(name, check)| report.check(name, || check(&config, device)))?;
    report.check("share with a child", || sharing::with_child(&config, device))?;
    report.note_device(device, runtime.chip(), can_stitch);
    Ok(())
}

/// Whether the device's pools stitch, which one tries as it opens, and that in words.
fn second_mappings(config: &Config) -> (bool, String) {
    let mut trial = config.clone();
    (trial.backend, trial.stitch) = (Some(BackendKind::Acl), Some(true));
    match Pool::open(&trial).map(|pool| pool.properties().capabilities.contains(Capabilities::ALIAS)) {
        Ok(true) if config.stitch == Some(false) => {
            (false, "yes, but COULOIR_STITCH turns stitching off".to_owned())
        }
        Ok(true) => (true, "yes, so pools stitch".to_owned()),
        Ok(false) => (false, "no, so pools do not stitch".to_owned()),
        Err(error) => (false, format!("unknown: {error}")),
    }
}

fn check_gmem(report: &mut Report, adapter: &Adapter, config: &Config) -> Result<(), Failure> {
    report.fact("library", &adapter.path().map(|path| path.display().to_string()).unwrap_or_default())?;
    check_backend(report, config, BackendKind::Gmem)?;
    let timed = adapter.allocate(gmem::PAGE_SIZE).and_then(|mut page| {
        // SAFETY: the page is mapped, and ours alone.
        unsafe { page.as_ptr().write_bytes(1, gmem::PAGE_SIZE as usize) };
        let started = Instant::now();
        page.eager_free(0, gmem::PAGE_SIZE).map(|_| started.elapsed())
    });
    match timed {
        Ok(took) => report.fact("gmemFreeEager", &format!("{} for one page", micros(took))),
        Err(error) => report.check("gmemFreeEager", || Err(error.into())),
    }
}

/// The checks that any backend can take.
fn check_backend(report: &mut Report, config: &Config, backend: BackendKind) -> Result<(), Failure> {
    let mut config = config.clone();
    config.backend = Some(backend);
    checks::OF_ANY_POOL.iter().try_for_each(|(name, check)| report.check(name, || check(&config)))
}

/// A driver that is simply absent is no fault, unless it was asked for.
fn unavailable(report: &mut Report, error: &Error, is_needed: bool) -> Result<(), Failure> {
    match error {
        Error::Load(load) if !load.is_installed() && !is_needed => report.fact("library", &load.to_string()),
        _ => report.check("library", || Err(error.clone().into())),
    }
}
