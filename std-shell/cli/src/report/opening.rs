//! The top of the page: the answer, what it rests on, and what to do.

use std::fmt::{self, Write};
use std::path::Path;

use couloir::{Mode, format_size as size};

use super::html::escape;
use super::study::{Study, Subject};
use crate::baseline::Policy;
use crate::trace::{Evidence, Failure, Trace};
use crate::verdict::{Cause, Diagnosis, Explanation, Verdict};
use crate::words::{counted, percent};

/// The answer in plain text: the verdict if the run failed, and otherwise what it needs under each allocator.
pub fn answer(trace: &Trace, diagnosis: &Diagnosis, study: &Study) -> Explanation {
    let mut answer = Explanation::new(trace, diagnosis);
    if answer.headline.is_some() || trace.evidence != Evidence::History {
        return answer;
    }
    let subjects = [
        Subject::Couloir(Mode::Steady),
        Subject::Model(Policy::Torch),
        Subject::Model(Policy::TorchExpandable),
    ];
    let [ours, default, expandable] = subjects.map(|subject| study.smallest_device(subject).unwrap_or(0));
    answer.headline = Some(format!(
        "This workload has {} live at its peak, and couloir fits it in {}, where PyTorch, as modelled, needs {} \
         by default and {} with expandable segments.",
        size(trace.summary.peak_live_bytes),
        size(ours),
        size(default),
        size(expandable),
    ));
    let kept = diagnosis.at_peak.kept_bytes;
    let kept =
        (kept > 0).then(|| format!("That counts {} of freed temporaries, which graphs keep.", size(kept)));
    let is_host = trace.recorded.as_ref().is_some_and(|recorded| recorded.is_host);
    let host = is_host
        .then_some("The blocks were the CPU's, and these figures are what a device would need for them.");
    let saves_little = |theirs: u64| theirs.saturating_sub(ours) <= theirs / 100;
    let gain = match (saves_little(default), saves_little(expandable)) {
        (true, _) => Some("couloir would not help here: it saves 1% at most."),
        (false, true) => Some("Expandable segments are enough here: couloir saves 1% more at most."),
        (false, false) => None,
    };
    answer.facts.splice(..0, kept.into_iter().chain(host.into_iter().chain(gain).map(str::to_owned)));
    answer
}

pub(super) fn write(html: &mut String, trace: &Trace, diagnosis: &Diagnosis, study: &Study) -> fmt::Result {
    // A report is passed around, so it leaves out the directories of the machine that made it.
    let name =
        Path::new(&trace.name).file_name().map_or(trace.name.as_str().into(), |name| name.to_string_lossy());
    let (name, summary) = (escape(&name), &trace.summary);
    writeln!(
        html,
        "<title>{name}: memory report</title>\n<style>\n{}</style>\n<main>",
        include_str!("style.css")
    )?;
    let Explanation { headline, facts, advice } = answer(trace, diagnosis, study);
    headline.iter().try_for_each(|headline| writeln!(html, "<h1>{}</h1>", unbroken(headline)))?;

    write!(html, r#"<p class="note">{name}"#)?;
    match &trace.recorded {
        Some(recorded) if recorded.is_host => html.push_str(", the CPU"),
        Some(recorded) => write!(html, ", device {}", recorded.device)?,
        None => {}
    }
    let (events, streams) = (counted(summary.events, "event"), counted(summary.streams.into(), "stream"));
    writeln!(html, " · {events} on {streams}</p>")?;
    for warning in &trace.warnings {
        writeln!(html, r#"<p class="alert">Warning: {}.</p>"#, escape(warning))?;
    }
    if let Some(verdict) = diagnosis.verdict.as_ref().filter(|_| headline.is_some()) {
        balance(html, verdict)?;
    }
    if !facts.is_empty() {
        writeln!(html, "<p>{}</p>", unbroken(&escape(&facts.join(" "))))?;
    }
    if !advice.is_empty() {
        let items: String =
            advice.iter().map(|advice| format!("<li>{}", with_code(&unbroken(advice)))).collect();
        writeln!(html, r#"<div class="advice"><h2 id="advice">What to do</h2><ul>{items}</ul></div>"#)?;
    }
    Ok(())
}

/// A line must not break between a number and its unit.
fn unbroken(text: &str) -> String {
    let glue = |text: String, unit| text.replace(&format!(" {unit}"), &format!("&nbsp;{unit}"));
    ["KiB", "MiB", "GiB", "TiB"].into_iter().fold(text.to_owned(), glue)
}

fn with_code(text: &str) -> String {
    let part = |(index, part): (usize, &str)| {
        if index % 2 == 1 { format!("<code>{part}</code>") } else { part.to_owned() }
    };
    text.split('`').enumerate().map(part).collect()
}

/// Two bars to one scale: what the run needed when it failed, and what it could have.
fn balance(html: &mut String, verdict: &Verdict) -> fmt::Result {
    let Failure { bytes, live_bytes, kept_bytes, pending_bytes, held_bytes, .. } = verdict.failure;
    let outside = if let Cause::Outside(bytes) = verdict.cause { bytes } else { 0 };
    let in_use = [
        ("live", "live", live_bytes),
        ("kept", "kept by graphs", kept_bytes),
        ("pending", "queued work", pending_bytes),
    ];
    let request = [("request", "the request", bytes)];
    let rest = [
        ("holes", "held, not in use", held_bytes - live_bytes - kept_bytes - pending_bytes),
        ("idle", "free on the device", verdict.capacity - held_bytes),
        ("outside", "held outside", outside),
    ];
    let widest = verdict.needed().max(verdict.capacity.saturating_add(outside));
    let is_shown = |part: &&(&str, &str, u64)| part.2 > widest / 2000;
    html.push_str(r#"<table class="maps balance">"#);
    for (title, total, more) in
        [("Needed", verdict.needed(), &request[..]), ("Could have", verdict.capacity, &rest)]
    {
        write!(html, r#"<tr><th scope="row">{title}<td><b>{}</b><td class="fill">"#, size(total))?;
        for &(class, name, bytes) in in_use.iter().chain(more).filter(is_shown) {
            let (width, bytes) = (percent(bytes, widest), size(bytes));
            write!(html, r#"<span class="{class}" style="width:{width}" title="{name}: {bytes}"></span>"#)?;
        }
    }
    html.push_str(r#"</table><ul class="legend">"#);
    for &(class, name, bytes) in in_use.iter().chain(&request).chain(&rest).filter(is_shown) {
        write!(html, r#"<li class="{class}">{name} <small>{}</small>"#, size(bytes))?;
    }
    writeln!(html, "</ul>")
}
