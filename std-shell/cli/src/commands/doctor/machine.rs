//! What a bug report needs to say of the machine.

use super::report::Report;
use crate::commands::Failure;

const DRIVER_VERSION: &str = "/usr/local/Ascend/driver/version.info";
/// Only variables that bear on memory, since the report may be posted.
const PREFIXES: [&str; 3] = ["COULOIR_", "PYTORCH_NPU_ALLOC_", "ASCEND_RT_"];
const VARIABLES: [&str; 7] = [
    "ASCEND_HOME_PATH",
    "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_VISIBLE_DEVICES",
    "LD_PRELOAD",
    "MS_ENABLE_GMEM",
    "MULTI_STREAM_MEMORY_REUSE",
    "TASK_QUEUE_ENABLE",
];

pub(super) fn describe(report: &mut Report) -> Result<(), Failure> {
    report.fact("couloir", env!("CARGO_PKG_VERSION"))?;
    let (kernel, page) = (rustix::system::uname(), couloir::format_size(rustix::param::page_size() as u64));
    let [release, cpu] = [kernel.release(), kernel.machine()].map(|text| text.to_string_lossy());
    report.fact("kernel", &format!("Linux {release} on {cpu}, with pages of {page}"))?;
    report.fact("system", &value_in("/etc/os-release", "PRETTY_NAME="))?;
    report.fact("Ascend driver", &value_in(DRIVER_VERSION, "Version="))?;

    let bears_on_memory =
        |name: &str| VARIABLES.contains(&name) || PREFIXES.iter().any(|it| name.starts_with(it));
    let mut set: Vec<_> = std::env::vars_os()
        .filter(|(name, _)| name.to_str().is_some_and(bears_on_memory))
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .collect();
    set.sort();
    report.fact("variables", &if set.is_empty() { "none".to_owned() } else { set.join("\n") })
}

fn value_in(file: &str, key: &str) -> String {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or("unknown").trim_matches('"').to_owned()
}
