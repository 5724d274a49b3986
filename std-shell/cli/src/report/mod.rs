//! `couloir report`: one HTML page that says why a run ran out of memory, and where a workload's memory goes. It has
//! no script and loads nothing.

mod charts;
mod comparison;
mod html;
mod opening;
mod owners;
pub mod search;
mod study;

use std::fmt::{self, Write};

use crate::trace::Trace;
use crate::verdict::Diagnosis;
use crate::words::counted;
pub use opening::answer;
pub use study::{Finding, Study, Subject};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
"#;

/// The whole page.
pub fn page(trace: &Trace, diagnosis: &Diagnosis, study: &Study) -> String {
    let mut html = HEAD.to_owned();
    write(&mut html, trace, diagnosis, study).expect("writing to a string cannot fail");
    html
}

/// After a failure, who held the memory matters most. Otherwise, how the allocators compare does.
fn write(html: &mut String, trace: &Trace, diagnosis: &Diagnosis, study: &Study) -> fmt::Result {
    opening::write(html, trace, diagnosis, study)?;
    owners::at_failure(html, trace, diagnosis)?;
    owners::growth(html, trace, &diagnosis.growth)?;
    owners::outside(html, trace)?;
    comparison::write(html, trace, study)?;
    owners::at_peak(html, trace, diagnosis)?;
    method(html, trace, study)
}

fn method(html: &mut String, trace: &Trace, study: &Study) -> fmt::Result {
    html.push_str("<h2 id=\"method\">Where the figures come from</h2>\n<ul class=\"note\">\n");
    if study.has_replays() {
        html.push_str(include_str!("method.html"));
    }
    if study.has_replays() && study.npu_padding {
        html.push_str("<li>PyTorch and couloir add 32 bytes to each request, as an Ascend NPU needs.\n");
    }
    if let Some(recorded) = &trace.recorded {
        html.push_str("<li><b>Recorded</b> figures are what the real allocator reserved, from the file.\n");
        if recorded.inherited_blocks > 0 && study.has_replays() {
            let blocks = counted(recorded.inherited_blocks as u64, "block");
            writeln!(
                html,
                "<li>The recording began with {blocks} already live. The others start with these packed together, \
                 while the real allocator also carries its earlier holes."
            )?;
        }
    }
    writeln!(html, "</ul>\n<p class=\"note\">couloir {}</p>\n</main>\n</html>", env!("CARGO_PKG_VERSION"))
}
