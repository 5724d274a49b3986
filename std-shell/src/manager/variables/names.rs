//! What a variable's shared-memory object is called.

use std::os::unix::fs::MetadataExt;

use siphasher::sip128::SipHasher24;

/// The start of the names of all this user's objects.
pub(super) fn prefix() -> String {
    format!("couloir-{}-", rustix::process::geteuid().as_raw())
}

/// Hashing gives every string a short, safe name, and the same one in every build.
pub(super) fn scoped(job: &str, name: &str) -> String {
    let hash = |text: &str| SipHasher24::new().hash(text.as_bytes()).as_u128();
    format!("{}{:032x}-{:032x}", prefix(), hash(job), hash(name))
}

/// GraphEngine's name, which has libstdc++'s 64-bit `std::hash` in it: MurmurHash64A.
pub(super) fn graph_engine(name: &str) -> String {
    const SEED: u64 = 0xc70f_6907;
    const FACTOR: u64 = 0xc6a4_a793_5bd1_e995;
    let fold = |value: u64| value ^ value >> 47;
    let mut hash = SEED ^ (name.len() as u64).wrapping_mul(FACTOR);
    for bytes in name.as_bytes().chunks(8) {
        let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let mixed =
            if bytes.len() == 8 { fold(word.wrapping_mul(FACTOR)).wrapping_mul(FACTOR) } else { word };
        hash = (hash ^ mixed).wrapping_mul(FACTOR);
    }
    format!("Ascend_{}", fold(fold(hash).wrapping_mul(FACTOR)))
}

/// The job that the environment names, or else the process group.
pub(in crate::manager) fn default_job(use_env: bool) -> String {
    let variables = ["COULOIR_JOB", "JOB_ID", "SLURM_JOB_ID"].into_iter().filter(|_| use_env);
    let named = variables.filter_map(std::env::var_os).find(|job| !job.is_empty());
    named.map(|job| job.to_string_lossy().into_owned()).unwrap_or_else(|| {
        // Containers that share /dev/shm each number their processes from 1.
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
        // SAFETY: the call takes nothing and cannot fail.
        format!("process-group-{namespace}-{}", unsafe { libc::getpgrp() })
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn graph_engine_names_match_its_own() {
        // Each is what libstdc++ gives.
        for (name, hash) in [
            ("weights", 11297559339605424702_u64),
            ("", 6142509188972423790),
            ("embedding", 10515549668812557799),
            ("12345678", 10113836418918046885),
            ("model/layer_12/权重", 4947269240014380986),
        ] {
            assert_eq!(super::graph_engine(name), format!("Ascend_{hash}"));
        }
    }
}
