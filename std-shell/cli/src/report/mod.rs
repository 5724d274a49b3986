//! `couloir report`: one HTML page that says why a run ran out of memory, and where a workload's memory goes. It has
//! no script and loads nothing.

mod charts;
mod comparison;
mod html;
mod opening;
mod owners;
pub mod search;
mod study;

use std::path::Path;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::trace::Trace;
use crate::verdict::Diagnosis;
use crate::words::{counted, printable};
pub use opening::answer;
pub use study::{Finding, Study, Subject};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

/// The whole page. After a failure, who held the memory matters most; otherwise, the comparison does.
pub fn page(trace: &Trace, diagnosis: &Diagnosis, study: &Study) -> String {
    // A report is passed around, so it leaves out the directories of the machine that made it.
    let name = Path::new(&trace.name).file_name().and_then(|name| name.to_str()).unwrap_or(&trace.name);
    let name = printable(name);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta http-equiv="Content-Security-Policy" content=(POLICY);
            meta name="viewport" content="width=device-width, initial-scale=1";
            link rel="icon" href="data:,";
            title { (name) ": memory report" }
            style { (PreEscaped(include_str!("style.css"))) }
            main {
                (opening::render(&name, trace, diagnosis, study))
                (owners::at_failure(trace, diagnosis))
                (owners::growth(trace, &diagnosis.growth))
                (owners::outside(trace))
                (comparison::render(trace, study))
                (owners::at_peak(trace, diagnosis))
                (method(trace, study))
            }
        }
    };
    page.into_string() + "\n"
}

fn method(trace: &Trace, study: &Study) -> Markup {
    html! {
        h2 #method { "Where the figures come from" }
        ul.note {
            @if study.has_replays() {
                (PreEscaped(include_str!("method.html")))
                @if study.npu_padding {
                    li { "PyTorch and couloir add 32 bytes to each request, as an Ascend NPU needs." }
                }
            }
            @if let Some(recorded) = &trace.recorded {
                li { b { "Recorded" } " figures are what the real allocator reserved, from the file." }
                @if recorded.inherited_blocks > 0 && study.has_replays() {
                    li {
                        "The recording began with " (counted(recorded.inherited_blocks as u64, "block"))
                        " already live. The others start with these packed together, while the real "
                        "allocator also carries its earlier holes."
                    }
                }
            }
        }
        p.note { "couloir " (env!("CARGO_PKG_VERSION")) }
    }
}
