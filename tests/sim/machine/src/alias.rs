//! Bytes that have several addresses: a handle mapped more than once, and registered host memory.

use crate::access::Agent;
use crate::addresses::WINDOW;
use crate::config::Profile;
use crate::footprint::Touch;
use crate::memory::Backing;
use crate::state::State;

/// The part of a touch that lies in the `len` bytes at `from`, moved to the same bytes at `to`.
fn translate(touch: Touch, from: u64, len: u64, to: u64) -> Touch {
    let offset = touch.start.saturating_sub(from);
    let end = len.min(touch.start.saturating_add(touch.len) - from);
    Touch { start: to + offset, len: end - offset, ..touch }
}

/// Joins ranges that adjoin. Neighbouring pages tend to be neighbours at their other addresses too.
pub(crate) fn joined(mut aliases: Vec<Touch>) -> Vec<Touch> {
    aliases.sort_unstable_by_key(|alias| alias.start);
    aliases.dedup_by(|next, run| {
        let adjoins = run.start + run.len == next.start;
        run.len += if adjoins { next.len } else { 0 };
        adjoins
    });
    aliases
}

impl State {
    pub(crate) fn allows_aliases(&self) -> bool {
        self.config.aliasing && self.config.profile != Profile::NoAlias
    }

    /// Whether a write through the mapping at `base` is lost, under the settings `coherent_aliases` and `device_aliases`.
    pub(crate) fn loses_writes(&self, agent: Agent, handle: u64, base: u64) -> bool {
        (!self.config.coherent_aliases || !self.config.device_aliases && matches!(agent, Agent::Device(_)))
            && self.physical[&handle].mappings.first().is_some_and(|&oldest| oldest != base)
    }

    /// The same bytes as a touch, at their other addresses.
    pub(crate) fn aliases(&self, touch: Touch) -> Vec<Touch> {
        if !WINDOW.contains(&touch.start) {
            let view = self.device_view_around(touch.start);
            return view.map(|(host, len, view)| translate(touch, host, len, view)).into_iter().collect();
        }
        let mut aliases = Vec::new();
        for (base, mapping) in self.mappings_under(touch.start, touch.len) {
            let moved_to = |other| translate(touch, base, mapping.len, other);
            match mapping.backing {
                Backing::Plain(_) => {}
                Backing::Host(host) => aliases.push(moved_to(host)),
                Backing::Virtual(handle) => {
                    let all = self.physical[&handle].mappings.iter().copied();
                    aliases.extend(all.filter(|&other| other != base).map(moved_to));
                }
            }
        }
        aliases
    }
}
