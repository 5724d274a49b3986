//! What `doctor` prints. Text comes as it goes, so that a driver that hangs or crashes shows where. JSON comes at
//! the end.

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
    passed: u64,
    failed: u64,
}

#[derive(Default)]
struct Section {
    name: String,
    facts: Map<String, Value>,
    checks: Vec<Value>,
}

impl Report {
    pub(super) fn new(as_json: bool) -> Self {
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
                ("skipped", Some(reason.to_owned()), format!("skipped: {reason}"))
            }
            Err(cause) => {
                self.failed += 1;
                ("failed", Some(cause.to_string()), format!("FAILED: {cause}"))
            }
        };
        self.current().checks.push(json!({ "name": name, "result": result, "reason": reason }));
        self.say(&value(&text))
    }

    pub(super) fn call_times(&mut self, times: &[CallTime]) -> Result<(), Failure> {
        self.say("\nTime in ACL's calls\n")?;
        self.say(&format!("  {:<42}{:>8}{:>14}{:>14}\n", "call", "count", "mean", "longest"))?;
        times.iter().try_for_each(|&CallTime { call, count: calls, total, longest, .. }| {
            let mean = total.div_f64(calls as f64);
            self.calls.push(json!({
                "name": call,
                "count": calls,
                "mean_seconds": mean.as_secs_f64(),
                "longest_seconds": longest.as_secs_f64(),
            }));
            self.say(&format!("  {call:<42}{:>8}{:>14}{:>14}\n", count(calls), micros(mean), micros(longest)))
        })
    }

    /// Fails if a check did.
    pub(super) fn finish(self) -> Result<(), Failure> {
        let Self { passed, failed, .. } = self;
        if self.as_json {
            let object = |Section { name, facts, checks }: &Section| json!({ "name": name, "facts": facts, "checks": checks });
            let sections: Vec<_> = self.sections.iter().map(object).collect();
            let all =
                json!({ "passed": passed, "failed": failed, "sections": sections, "calls": self.calls });
            print(&format!("{all:#}\n"))?;
        }
        match failed {
            0 => self.say(&format!("\nAll {passed} checks passed.\n")),
            _ => Err(Failure::of_run(format!("{failed} of {} checks failed", failed + passed))),
        }
    }

    fn current(&mut self) -> &mut Section {
        self.sections.last_mut().expect("a section has begun")
    }

    fn say(&self, text: &str) -> Result<(), Failure> {
        if self.as_json { Ok(()) } else { print(text) }
    }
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
