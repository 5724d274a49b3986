//! Holding a call in the driver, to see what other threads can do meanwhile.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use couloir_sim_machine::Machine;

#[derive(Default)]
struct Door {
    reached: bool,
    open: bool,
}

/// Blocks the next call of one name until it is opened or dropped. Later calls pass.
pub struct Gate(Arc<(Mutex<Door>, Condvar)>);

impl Gate {
    pub(crate) fn new(machine: &Machine, call: &str) -> Self {
        let shared = Arc::new((Mutex::new(Door::default()), Condvar::new()));
        let gate = Self(shared.clone());
        machine.on_call(call, move || {
            let mut door = shared.0.lock().unwrap();
            if !std::mem::replace(&mut door.reached, true) {
                shared.1.notify_all();
                drop(shared.1.wait_while(door, |door| !door.open));
            }
        });
        gate
    }

    /// Returns once a thread is held at the gate, and panics if none comes in 30 seconds.
    #[track_caller]
    pub fn wait_until_reached(&self) {
        let (door, changed) = &*self.0;
        let wait = changed.wait_timeout_while(door.lock().unwrap(), Duration::from_secs(30), |d| !d.reached);
        let timed_out = wait.unwrap().1.timed_out();
        assert!(!timed_out, "no call reached the gate");
    }

    /// Lets the call go on.
    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.0.lock().unwrap().open = true;
        self.0.1.notify_all();
    }
}
