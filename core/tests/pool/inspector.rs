//! The model device's bytes, as far as checks care: which are poison. It panics if a check could disturb the program.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use couloir_core::{Check, Finding, Inspector, MemoryKind, Range, Site, Stream};

use super::device::Device;

pub(crate) struct Eyes {
    pub(crate) device: Device,
    pub(crate) level: Check,
    /// Whether the backend can queue a fill.
    pub(crate) queues: bool,
    /// What `site` answers.
    pub(crate) line: AtomicU64,
    pub(crate) findings: Mutex<Vec<Finding>>,
}

impl Eyes {
    fn assert_allowed(&self, range: Range, stream: Option<u64>, is_write: bool) {
        let machine = self.device.machine();
        let is_fixed = self.device.properties.kind == MemoryKind::Fixed;
        assert!(
            range.len > 0 && (is_fixed || machine.is_backed(range.addr, range.end())),
            "{range:x?} is not backed"
        );
        if is_write {
            machine.assert_nobodys(range, stream);
        }
    }
}

impl Inspector for Eyes {
    fn level(&self) -> Check {
        self.level
    }

    fn fill(&self, range: Range, byte: u8) -> bool {
        assert_eq!(byte, 0xFF);
        self.assert_allowed(range, None, true);
        self.device.call("fill").map(|mut machine| machine.poison(range)).is_ok()
    }

    fn fill_on(&self, range: Range, _: u8, stream: Stream) -> bool {
        self.assert_allowed(range, Some(stream.handle), true);
        let Ok(mut machine) = self.device.call("fill_on") else { return false };
        assert!(!machine.destroyed.contains(&stream.handle), "filled on a destroyed stream");
        if self.queues {
            machine.launch(stream.handle, range.addr, range.len);
            machine.poison(range);
        }
        self.queues
    }

    fn read(&self, range: Range, visit: &mut dyn FnMut(&[u8])) -> bool {
        static PARTS: [[u8; 4096]; 2] = [[0; 4096], [0xFF; 4096]];
        self.assert_allowed(range, None, false);
        let Ok(runs) = self.device.call("read").map(|machine| machine.poison_in(range)) else { return false };
        for (len, is_poison) in runs {
            (0..len)
                .step_by(4096)
                .for_each(|done| visit(&PARTS[usize::from(is_poison)][..(len - done).min(4096) as usize]));
        }
        true
    }

    fn site(&self) -> Site {
        Site(self.line.load(Relaxed))
    }

    fn report(&self, finding: &Finding) {
        self.findings.lock().unwrap().push(*finding);
    }
}
