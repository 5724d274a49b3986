//! Reading and writing memory as a device does: through the mappings, and within its rights.

use crate::addresses::WINDOW;
use crate::bytes::Run;
use crate::footprint::Touch;
use crate::memory::{Backing, Mapping};
use crate::state::State;

/// Who makes an access.
#[derive(Clone, Copy)]
pub(crate) enum Agent {
    /// Queued work on this device. It reaches pinned host memory only.
    Device(usize),
    /// A call that is still in progress, whose host pointers the caller vouches for.
    Caller,
}

/// A stretch of an access that lies in one place.
pub(crate) enum Piece {
    /// Bytes of a handle, reached through its mapping at `base`.
    Device {
        handle: u64,
        base: u64,
        offset: u64,
        len: u64,
    },
    Host {
        start: u64,
        len: u64,
    },
}

impl State {
    pub(crate) fn are_peers(&self, a: usize, b: usize) -> bool {
        self.devices[a].peers >> b & self.devices[b].peers >> a & 1 == 1
    }

    fn may_reach(&self, device: usize, mapping: Mapping) -> bool {
        match mapping.backing {
            _ if device == mapping.device => true,
            Backing::Host(_) => true,
            Backing::Plain(_) => self.are_peers(device, mapping.device),
            Backing::Virtual(_) => {
                let granted = mapping.granted >> device & 1 == 1 || !self.config.peer_grants;
                granted && self.are_peers(device, mapping.device)
            }
        }
    }

    /// Finds the memory behind a touch, or says why the agent cannot have it.
    pub(crate) fn resolve(&self, agent: Agent, touch: Touch) -> Result<Vec<Piece>, String> {
        let Touch { start, len, .. } = touch;
        if !WINDOW.contains(&start) {
            return match agent {
                Agent::Device(_) if !self.is_pinned(start, len) => {
                    Err(format!("{start:#x}+{len} is neither device memory nor pinned"))
                }
                _ => Ok(vec![Piece::Host { start, len }]),
            };
        }
        let (mut pieces, mut at, end) = (Vec::new(), start, start.saturating_add(len));
        while at < end {
            let (base, mapping) = self
                .mapping_around(at)
                .ok_or_else(|| format!("{at:#x}, in {start:#x}+{len}, is not mapped"))?;
            if let Agent::Device(device) = agent
                && !self.may_reach(device, mapping)
            {
                return Err(format!("device {device} has no access to {at:#x} on device {}", mapping.device));
            }
            let (offset, len) = (at - base, end.min(base + mapping.len) - at);
            pieces.push(match mapping.backing {
                Backing::Plain(handle) | Backing::Virtual(handle) => {
                    Piece::Device { handle, base, offset, len }
                }
                Backing::Host(host) => Piece::Host { start: host + offset, len },
            });
            at += len;
        }
        Ok(pieces)
    }

    pub(crate) fn load(&self, agent: Agent, start: u64, len: u64) -> Result<Vec<Run>, String> {
        let mut runs = Vec::new();
        for piece in self.resolve(agent, Touch { start, len, writes: false })? {
            match piece {
                Piece::Device { handle, offset, len, .. } => {
                    self.read_memory(handle, offset, len, &mut runs)?
                }
                Piece::Host { start, len } => {
                    // SAFETY: `resolve` admits only live pinned memory and what the caller vouches for.
                    runs.push(Run::of(unsafe {
                        std::slice::from_raw_parts(start as *const u8, len as usize)
                    }));
                }
            }
        }
        Ok(runs)
    }

    pub(crate) fn store(&mut self, agent: Agent, mut at: u64, runs: &[Run]) -> Result<(), String> {
        for run in runs {
            let mut done = 0;
            for piece in self.resolve(agent, Touch::write(at, run.len))? {
                let (Piece::Device { len, .. } | Piece::Host { len, .. }) = piece;
                let part = run.slice(done, len);
                match piece {
                    Piece::Device { handle, base, .. } if self.loses_writes(agent, handle, base) => {}
                    Piece::Device { handle, offset, .. } => self.write_memory(handle, [(offset, part)])?,
                    Piece::Host { start, .. } => {
                        // SAFETY: as in `load`.
                        part.copy_to(unsafe {
                            std::slice::from_raw_parts_mut(start as *mut u8, len as usize)
                        });
                    }
                }
                done += len;
            }
            at += run.len;
        }
        Ok(())
    }
}
