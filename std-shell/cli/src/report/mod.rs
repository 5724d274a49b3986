//! `couloir report`: one HTML page that says where a workload's memory goes. It has no script and loads nothing.

mod charts;
mod study;

use std::fmt::{self, Write};
use std::path::Path;

use couloir::{Mode, format_size as size};

use crate::baseline::{Policy, STREAM_CAVEAT};
use crate::layout::Kind;
use crate::trace::{Frame, Trace};
use crate::words::{count, counted, percent, printable};
pub use study::{Finding, Holder, Study, Subject};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
"#;

/// The answer, in a sentence of plain text.
pub fn answer(trace: &Trace, study: &Study) -> String {
    let device = |subject| size(study.smallest_device(subject).unwrap_or(0));
    format!(
        "This workload has {} live at its peak, and couloir fits it in {}, where PyTorch, as modelled, needs {} \
         by default and {} with expandable segments.",
        size(trace.summary.peak_live_bytes),
        device(Subject::Couloir(Mode::Steady)),
        device(Subject::Model(Policy::Torch)),
        device(Subject::Model(Policy::TorchExpandable)),
    )
}

/// The whole page.
pub fn page(trace: &Trace, study: &Study) -> String {
    let mut page = Page { html: HEAD.to_owned(), trace, study };
    page.write().expect("writing to a string cannot fail");
    page.html
}

/// A text from outside, as HTML that shows just that text.
fn escape(text: &str) -> String {
    let replacements = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    replacements.into_iter().fold(printable(text), |text, (mark, entity)| text.replace(mark, entity))
}

fn subject_title(subject: Subject) -> &'static str {
    match subject {
        Subject::Couloir(Mode::Tight) => "couloir tight",
        Subject::Couloir(_) => "couloir steady",
        Subject::Model(policy) => policy.title(),
        Subject::Recorded => "Real allocator",
    }
}

fn subject_class(subject: Subject) -> &'static str {
    match subject {
        Subject::Couloir(Mode::Tight) => "tight",
        Subject::Couloir(_) => "steady",
        Subject::Model(policy) => policy.key(),
        Subject::Recorded => "recorded",
    }
}

/// A table row's heading: the allocator, and where its figures come from.
fn row_heading(subject: Subject) -> String {
    let source = match subject {
        Subject::Couloir(_) => "replayed",
        Subject::Model(_) => "modelled",
        Subject::Recorded => "recorded",
    };
    format!(
        r#"<tr class="{}"><th scope="row">{} <small>{source}</small>"#,
        subject_class(subject),
        subject_title(subject)
    )
}

fn kind_name(kind: Kind) -> &'static str {
    ["live", "rounding", "holes", "pending", "idle"][kind as usize]
}

fn frame_text(frame: &Frame) -> String {
    escape(&format!("{}  {}:{}", frame.name, frame.file, frame.line))
}

struct Page<'a> {
    html: String,
    trace: &'a Trace,
    study: &'a Study,
}

impl Page<'_> {
    fn write(&mut self) -> fmt::Result {
        self.opening()?;
        self.devices()?;
        self.timeline()?;
        self.breakdown()?;
        self.maps()?;
        self.holders()?;
        self.method()
    }

    fn opening(&mut self) -> fmt::Result {
        let Self { html, trace, study } = self;
        // A report is passed around, so it leaves out the directories of the machine that made it.
        let name = Path::new(&trace.name)
            .file_name()
            .map_or(trace.name.as_str().into(), |name| name.to_string_lossy());
        let (name, summary) = (escape(&name), &trace.summary);
        writeln!(
            html,
            "<title>{name}: memory report</title>\n<style>\n{}</style>\n<main>",
            include_str!("style.css")
        )?;
        // A line must not break between a number and its unit.
        let glue = |text: String, unit| text.replace(&format!(" {unit}"), &format!("&nbsp;{unit}"));
        writeln!(
            html,
            "<h1>{}</h1>",
            ["KiB", "MiB", "GiB", "TiB"].into_iter().fold(answer(trace, study), glue)
        )?;
        write!(html, r#"<p class="note">{name}"#)?;
        if let Some(snapshot) = &trace.snapshot {
            write!(html, ", device {}", snapshot.device)?;
        }
        let (events, streams) = (counted(summary.events, "event"), counted(summary.streams.into(), "stream"));
        writeln!(html, " · {events} on {streams}</p>")?;
        if let Some(failure) = trace.snapshot.as_ref().and_then(|snapshot| snapshot.failure) {
            writeln!(
                html,
                "<p class=\"alert\">The recorded run ran out of memory: it asked for {} when the device had {} free. \
                 The allocator then held {}, of which {} was not live. The figures below leave that request out.</p>",
                size(failure.requested_bytes),
                size(failure.device_free_bytes),
                size(failure.reserved_bytes),
                size(failure.reserved_bytes.saturating_sub(failure.live_bytes)),
            )?;
        }
        trace
            .warnings
            .iter()
            .try_for_each(|warning| writeln!(html, r#"<p class="alert">Warning: {}.</p>"#, escape(warning)))
    }

    fn section(&mut self, id: &str, title: &str, note: &str) -> fmt::Result {
        writeln!(self.html, r#"<h2 id="{id}">{title}</h2><p class="note">{note}</p>"#)
    }

    fn table(&mut self, columns: &[&str]) -> fmt::Result {
        write!(self.html, r#"<div class="wide"><table><thead><tr><th>{}<tbody>"#, columns.join("<th>"))
    }

    fn end_table(&mut self) -> fmt::Result {
        writeln!(self.html, "</table></div>")
    }

    fn devices(&mut self) -> fmt::Result {
        let note = "Pressed by a small device, every allocator gives back its cache and tries again. With no limit, it keeps more.";
        self.section("devices", "The smallest device that completes", note)?;
        self.table(&["Allocator", "", "Smallest device", "Peak held, no limit", "Peak live / held"])?;
        let findings = &self.study.findings;
        let largest = findings.iter().filter_map(|finding| finding.smallest_device).max().unwrap_or(0);
        for finding in findings {
            let bar = percent(finding.smallest_device.unwrap_or(0), largest);
            let device = finding.smallest_device.map_or("–".to_owned(), size);
            let (heading, held) = (row_heading(finding.subject), finding.peak_held_bytes);
            write!(
                self.html,
                r#"{heading}<td class="fill"><div class="bar" style="width:{bar}"></div><td><b>{device}</b>"#
            )?;
            writeln!(
                self.html,
                "<td>{}<td>{}",
                size(held),
                percent(self.trace.summary.peak_live_bytes, held)
            )?;
        }
        self.end_table()?;
        if self.trace.summary.uses > 0 && self.trace.summary.streams > 1 {
            writeln!(self.html, r#"<p class="alert">{STREAM_CAVEAT} Go by the smallest device.</p>"#)?;
        }
        Ok(())
    }

    fn timeline(&mut self) -> fmt::Result {
        self.section("time", "Live and held bytes over time", "With no limit. Time is counted in events.")?;
        self.html.push_str(r#"<ul class="legend"><li class="area">live"#);
        for Finding { subject, .. } in &self.study.findings {
            write!(self.html, r#"<li class="{}">{}"#, subject_class(*subject), subject_title(*subject))?;
        }
        self.html.push_str(r#"</ul><div class="wide">"#);
        charts::timeline(&mut self.html, self.study, &self.trace.summary)?;
        writeln!(self.html, "</div>")
    }

    fn breakdown(&mut self) -> fmt::Result {
        let note = "At the peak of live bytes. <b>Rounding</b> is what blocks get beyond their request. <b>Holes</b> are free \
            but share a page or segment with a block. <b>Pending</b> bytes are freed but may still be in use on a stream. \
            <b>Idle</b> pages and segments are wholly free. <b>Other times</b> is how much more is held at the allocator's own peak.";
        self.section("difference", "Where the difference between held and live goes", note)?;
        self.table(&[
            "Allocator",
            "Live",
            "Rounding",
            "Holes",
            "Pending",
            "Idle",
            "Other times",
            "Peak held",
        ])?;
        for finding in &self.study.findings {
            let totals = finding.layout.totals();
            self.html.push_str(&row_heading(finding.subject));
            for (kind, bytes) in Kind::ALL.into_iter().zip(totals) {
                let is_unknown =
                    finding.subject == Subject::Recorded && matches!(kind, Kind::Rounding | Kind::Pending);
                write!(self.html, "<td>{}", if is_unknown { "in holes".to_owned() } else { size(bytes) })?;
            }
            let other_times = finding.peak_held_bytes.saturating_sub(totals.iter().sum());
            writeln!(self.html, "<td>{}<td><b>{}</b>", size(other_times), size(finding.peak_held_bytes))?;
        }
        self.end_table()
    }

    fn maps(&mut self) -> fmt::Result {
        let note = "Held memory in address order, all to one scale. Addresses with no memory behind them are left out. \
            couloir's stitched blocks are drawn whole, at their second addresses.";
        self.section("map", "The address map at the peak", note)?;
        let legend = Kind::ALL.map(|kind| format!(r#"<li class="{0}">{0}"#, kind_name(kind))).concat();
        write!(self.html, r#"<ul class="legend">{legend}</ul><div class="wide"><table class="maps">"#)?;
        let held = |finding: &Finding| finding.layout.totals().iter().sum::<u64>();
        let widest = self.study.findings.iter().map(held).max().unwrap_or(0);
        for finding in &self.study.findings {
            write!(self.html, r#"{}<td class="fill">"#, row_heading(finding.subject))?;
            charts::address_map(&mut self.html, &finding.layout, widest)?;
            writeln!(self.html, "<td>{}", size(held(finding)))?;
        }
        self.end_table()
    }

    fn holders(&mut self) -> fmt::Result {
        let (holders, peak) = (&self.study.holders, self.trace.summary.peak_live_bytes);
        let note = match holders.iter().any(|holder| holder.stack.is_some()) {
            true => {
                "Live blocks, grouped by the call stack that allocated them. Open a row for its frames. \
                Blocks that have none are grouped by size."
            }
            false => {
                "Live blocks, grouped by size. A PyTorch snapshot with stack frames groups them by caller."
            }
        };
        self.section("holders", "The largest holders at the peak", note)?;
        self.table(&["Holder", "Blocks", "Bytes", "Of live"])?;
        for holder in holders {
            self.html.push_str(r#"<tr><td class="holder">"#);
            self.holder(holder)?;
            writeln!(
                self.html,
                "<td>{}<td>{}<td>{}",
                count(holder.blocks),
                size(holder.bytes),
                percent(holder.bytes, peak)
            )?;
        }
        let rest = peak - holders.iter().map(|holder| holder.bytes).sum::<u64>();
        if rest > 0 {
            writeln!(
                self.html,
                r#"<tr><td class="holder">All others<td><td>{}<td>{}"#,
                size(rest),
                percent(rest, peak)
            )?;
        }
        self.end_table()
    }

    fn holder(&mut self, holder: &Holder) -> fmt::Result {
        let snapshot = self.trace.snapshot.as_ref();
        let Some((stack, snapshot)) = holder.stack.zip(snapshot) else {
            let since = match snapshot {
                Some(snapshot) if holder.first_event < snapshot.inherited_blocks as u64 => {
                    "before the recording".to_owned()
                }
                _ => format!("event {}", count(holder.first_event + 1)),
            };
            return write!(
                self.html,
                "{} each <small>the oldest from {since}</small>",
                size(holder.bytes / holder.blocks)
            );
        };
        let frames: Vec<&Frame> = snapshot.stacks.frames(stack).collect();
        let place = |frame: &Frame| {
            let file = frame.file.rsplit(['/', '\\']).next().unwrap_or_default();
            format!("{} <small>{}:{}</small>", escape(&frame.name), escape(file), frame.line)
        };
        write!(self.html, "<details><summary>{}", place(frames[0]))?;
        // The innermost frame is usually in a library. What the reader can change is the call from their own code.
        let is_own = |frame: &&Frame| !frame.file.contains("-packages") && !frame.file.starts_with('<');
        if let Some(own @ 1..) = frames.iter().position(is_own) {
            write!(self.html, " from {}", place(frames[own]))?;
        }
        let lines: Vec<String> = frames.into_iter().map(frame_text).collect();
        write!(self.html, "</summary><pre>{}</pre></details>", lines.join("\n"))
    }

    fn method(&mut self) -> fmt::Result {
        self.html.push_str(include_str!("method.html"));
        if self.study.npu_padding {
            self.html
                .push_str("<li>PyTorch and couloir add 32 bytes to each request, as an Ascend NPU needs.\n");
        }
        if let Some(snapshot) = &self.trace.snapshot {
            self.html.push_str(
                "<li><b>Recorded</b> figures are what the real allocator reserved, from the snapshot.\n",
            );
            if snapshot.inherited_blocks > 0 {
                let blocks = counted(snapshot.inherited_blocks as u64, "block");
                writeln!(
                    self.html,
                    "<li>The recording began with {blocks} already live. The others start with these packed together, \
                     while the real allocator also carries its earlier holes."
                )?;
            }
        }
        writeln!(
            self.html,
            "</ul>\n<p class=\"note\">couloir {}</p>\n</main>\n</html>",
            env!("CARGO_PKG_VERSION")
        )
    }
}
