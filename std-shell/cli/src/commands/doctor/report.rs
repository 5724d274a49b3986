//! What `doctor` prints. Text comes as it goes, so that a driver that hangs or crashes shows where. JSON comes at
//! the end.

use std::sync::Mutex;
use std::time::Duration;

use couloir::acl::CallTime;
use couloir_cli::words::{count, printable};
use serde_json::{Map, Value, json};

use super::checks::{Outcome, Verdict};
use crate::commands::{Failure, print};

const LABEL_WIDTH: usize = 22;

#[derive(Default)]
pub(super) struct Report {
    as_json: bool,
    sections: Vec<Section>,
    calls: Vec<Value>,
    timings: Vec<Value>,
    devices: Vec<Checked>,
    passed: u64,
    failed: u64,
}

#[derive(Default)]
struct Section {
    name: String,
    facts: Map<String, Value>,
    checks: Vec<Value>,
}

/// One step's calls of one name.
pub(super) struct Timing {
    pub(super) page_bytes: Option<u64>,
    pub(super) step: &'static str,
    pub(super) time: CallTime,
}

/// A device whose memory has been written and read back.
#[derive(serde::Serialize)]
struct Checked {
    device: u32,
    chip: Option<String>,
    stitching: bool,
}

/// The library's messages, for the JSON. Text leaves them on standard error.
struct Messages(Mutex<Vec<Value>>);

static MESSAGES: Messages = Messages(Mutex::new(Vec::new()));

impl log::Log for Messages {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let message =
            json!({ "level": record.level().as_str().to_lowercase(), "message": record.args().to_string() });
        self.0.lock().into_iter().for_each(|mut all| all.push(message.clone()));
    }

    fn flush(&self) {}
}

impl Report {
    pub(super) fn new(as_json: bool) -> Self {
        if as_json && log::set_logger(&MESSAGES).is_ok() {
            log::set_max_level(log::LevelFilter::Debug);
        }
        Self { as_json, ..Self::default() }
    }

    /// Begins the section that the next facts and checks belong to.
    pub(super) fn section(&mut self, name: &str) -> Result<(), Failure> {
        let gap = if self.sections.is_empty() { "" } else { "\n" };
        self.sections.push(Section { name: name.to_owned(), ..Section::default() });
        self.say(&format!("{gap}{name}\n"))
    }

    pub(super) fn fact(&mut self, name: &str, text: &str) -> Result<(), Failure> {
        self.current().facts.insert(name.to_owned(), text.into());
        self.say(&(label(name) + &value(text)))
    }

    pub(super) fn check(&mut self, name: &str, check: impl FnOnce() -> Outcome) -> Result<(), Failure> {
        self.say(&label(name))?;
        let (result, reason, text) = match check() {
            Ok(Verdict::Passed) => {
                self.passed += 1;
                ("ok", None, "ok".to_owned())
            }
            Ok(Verdict::Skipped(reason)) => {
                ("skipped", Some(reason.to_string()), format!("skipped: {reason}"))
            }
            Err(cause) => {
                self.failed += 1;
                ("failed", Some(cause.to_string()), format!("FAILED: {cause}"))
            }
        };
        self.current().checks.push(json!({ "name": name, "result": result, "reason": reason }));
        self.say(&value(&text))
    }

    /// Counts the device of the present section as checked, if its memory could be used at all.
    pub(super) fn note_device(&mut self, device: u32, chip: Option<String>, stitching: bool) {
        if self.current().checks.iter().any(|check| check["name"] == "copy" && check["result"] == "ok") {
            self.devices.push(Checked { device, chip, stitching });
        }
    }

    pub(super) fn checked_devices(&self) -> Vec<u32> {
        self.devices.iter().map(|checked| checked.device).collect()
    }

    pub(super) fn call_times(&mut self, times: &[CallTime]) -> Result<(), Failure> {
        self.calls.extend(times.iter().map(time_as_json));
        let rows: String = times.iter().map(|time| time_as_row(time.call, time)).collect();
        self.say(&format!(
            "\nTime in ACL's calls during the checks\n{}{rows}",
            row(["call", "count", "mean", "longest"])
        ))
    }

    pub(super) fn timings(&mut self, timings: &[Timing]) -> Result<(), Failure> {
        timings
            .first()
            .map_or(Ok(()), |_| self.say(&row(["pages     step     call", "count", "mean", "longest"])))?;
        timings.iter().try_for_each(|Timing { page_bytes, step, time }| {
            let mut object = time_as_json(time);
            (object["page_bytes"], object["step"]) = (json!(page_bytes), json!(step));
            self.timings.push(object);
            let pages = page_bytes.map(couloir::format_size).unwrap_or_default();
            self.say(&time_as_row(&format!("{pages:<10}{step:<9}{}", time.call), time))
        })
    }

    /// Fails if a check did, or if none was made on a device that `is_required`.
    pub(super) fn finish(self, is_required: bool) -> Result<(), Failure> {
        let Self { passed, failed, .. } = self;
        let outcome = match failed {
            0 if self.devices.is_empty() => format!("The {passed} checks without one passed."),
            0 => format!("All {passed} checks passed."),
            _ => format!("{failed} of {} checks failed.", failed + passed),
        };
        let summary = format!("{} {outcome}", self.devices_in_words());
        if self.as_json {
            let object = |Section { name, facts, checks }: &Section| json!({ "name": name, "facts": facts, "checks": checks });
            let all = json!({
                "summary": summary,
                "devices_checked": self.devices,
                "passed": passed,
                "failed": failed,
                "sections": self.sections.iter().map(object).collect::<Vec<_>>(),
                "calls": self.calls,
                "timings": self.timings,
                "log": MESSAGES.0.lock().map(|all| all.clone()).unwrap_or_default(),
            });
            print(&format!("{all:#}\n"))?;
        }
        self.say("\n")?;
        if failed > 0 || is_required && self.devices.is_empty() {
            return Err(Failure::of_run(summary));
        }
        self.say(&(summary + "\n"))
    }

    fn devices_in_words(&self) -> String {
        let Some(first) = self.devices.first() else { return "No Ascend device was checked.".to_owned() };
        let list = |is_wanted: fn(&&Checked) -> bool| {
            let numbers: Vec<_> =
                self.devices.iter().filter(is_wanted).map(|it| it.device.to_string()).collect();
            (!numbers.is_empty())
                .then(|| format!("device{} {}", if numbers.len() > 1 { "s" } else { "" }, numbers.join(", ")))
        };
        let stitching = list(|it| !it.stitching).map_or("on".to_owned(), |those| format!("off for {those}"));
        let chip = printable(first.chip.as_deref().unwrap_or("an unknown chip"));
        format!("Checked {} ({chip}), with stitching {stitching}.", list(|_| true).unwrap_or_default())
    }

    fn current(&mut self) -> &mut Section {
        self.sections.last_mut().expect("a section has begun")
    }

    fn say(&self, text: &str) -> Result<(), Failure> {
        if self.as_json { Ok(()) } else { print(text) }
    }
}

fn mean(time: &CallTime) -> Duration {
    time.total.div_f64(time.count as f64)
}

fn time_as_json(time: &CallTime) -> Value {
    let [mean, longest] = [mean(time), time.longest].map(|time| time.as_secs_f64());
    json!({ "name": time.call, "count": time.count, "mean_seconds": mean, "longest_seconds": longest })
}

fn time_as_row(name: &str, time: &CallTime) -> String {
    row([name, &count(time.count), &micros(mean(time)), &micros(time.longest)])
}

fn row([name, count, mean, longest]: [&str; 4]) -> String {
    format!("  {name:<52}{count:>8}{mean:>14}{longest:>14}\n")
}

fn label(name: &str) -> String {
    format!("{:LABEL_WIDTH$}", format!("  {name}"))
}

fn value(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join(&format!("\n{}", label(""))) + "\n"
}

pub(super) fn micros(time: Duration) -> String {
    format!("{:.1} µs", time.as_secs_f64() * 1e6)
}
