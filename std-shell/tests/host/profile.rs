//! A pool's blocks in the profile. What `pprof` makes of the stacks is tested from Python.

use prost::Message;

use super::child::{in_child, is_emulated};
use super::{MIB, host};

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "2")]
    blocks_and_bytes: Vec<u64>,
}

#[test]
fn blocks_leave_the_profile_however_they_go() {
    if is_emulated() {
        return println!("skipped: making a backtrace crashes QEMU");
    }
    let folder = tempfile::tempdir().unwrap();
    if !in_child(|child| child.env("COULOIR_PROFILE", folder.path().join("heap.pb"))) {
        return;
    }
    let live = || {
        let path = folder.path().join("call.pb");
        couloir::write_profile(&path).unwrap();
        let profile = Profile::decode(&*std::fs::read(path).unwrap()).unwrap();
        profile.samples.iter().map(|sample| sample.blocks_and_bytes[1]).sum::<u64>() / MIB
    };
    let (closed, dropped) = (host(), host());
    let mut buffer = closed.buffer(64 * MIB).unwrap();
    let [freed, given_up, _] = [(); 3].map(|()| closed.allocate(32 * MIB).unwrap());
    dropped.allocate(20 * MIB).unwrap();
    assert_eq!(live(), 180);
    buffer.resize(24 * MIB).unwrap();
    assert_eq!(live(), 140);
    drop(buffer);
    closed.free(freed).unwrap();
    closed.give_up(given_up).unwrap();
    assert_eq!(live(), 52);
    closed.close().unwrap();
    assert_eq!(live(), 20);
    drop(dropped);
    assert_eq!(live(), 0);
}
