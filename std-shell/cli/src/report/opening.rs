//! The top of the page: the answer, what it rests on, and what to do.

use couloir::{Mode, format_size as size};
use maud::{Markup, html};

use super::study::{Study, Subject};
use crate::baseline::Policy;
use crate::trace::{Evidence, Failure, Trace};
use crate::verdict::{Cause, Diagnosis, Explanation, Verdict};
use crate::words::{counted, percent, printable};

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

pub(super) fn render(name: &str, trace: &Trace, diagnosis: &Diagnosis, study: &Study) -> Markup {
    let Explanation { headline, facts, advice } = answer(trace, diagnosis, study);
    let summary = &trace.summary;
    html! {
        @if let Some(headline) = &headline { h1 { (unbroken(headline)) } }
        p.note {
            (name)
            @if let Some(recorded) = &trace.recorded {
                @if recorded.is_host { ", the CPU" } @else { ", device " (recorded.device) }
            }
            " · " (counted(summary.events, "event")) " on " (counted(summary.streams.into(), "stream"))
        }
        @for warning in &trace.warnings { p.alert { "Warning: " (printable(warning)) "." } }
        @if let (Some(verdict), Some(_)) = (&diagnosis.verdict, &headline) { (balance(verdict)) }
        @if !facts.is_empty() { p { (unbroken(&printable(&facts.join(" ")))) } }
        @if !advice.is_empty() {
            div.advice {
                h2 #advice { "What to do" }
                ul { @for advice in &advice { li { (with_code(&unbroken(advice))) } } }
            }
        }
    }
}

/// A line must not break between a number and its unit.
fn unbroken(text: &str) -> String {
    let glue = |text: String, unit| text.replace(&format!(" {unit}"), &format!("\u{a0}{unit}"));
    ["KiB", "MiB", "GiB", "TiB"].into_iter().fold(text.to_owned(), glue)
}

fn with_code(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// Two bars to one scale: what the run needed when it failed, and what it could have.
fn balance(verdict: &Verdict) -> Markup {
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
    let bars = [("Needed", verdict.needed(), &request[..]), ("Could have", verdict.capacity, &rest)];
    html! {
        table.maps.balance {
            @for (title, total, more) in bars {
                tr {
                    th scope="row" { (title) }
                    td { b { (size(total)) } }
                    td.fill {
                        @for &(class, name, bytes) in in_use.iter().chain(more).filter(is_shown) {
                            @let (width, bytes) = (percent(bytes, widest), size(bytes));
                            span class=(class) style={ "width:" (width) } title={ (name) ": " (bytes) } {}
                        }
                    }
                }
            }
        }
        ul.legend {
            @for &(class, name, bytes) in in_use.iter().chain(&request).chain(&rest).filter(is_shown) {
                li class=(class) { (name) " " small { (size(bytes)) } }
            }
        }
    }
}
