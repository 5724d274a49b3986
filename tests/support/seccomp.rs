//! Making the kernel allow less.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};

/// Makes a system call fail with `EINVAL` in this thread and those that it starts: always, or if its fourth argument
/// has one of `flags`. Returns `false`, and says that the test is skipped, where that cannot be done.
pub(crate) fn forbid(call: libc::c_long, flags: Option<u32>) -> bool {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let (number, fourth_argument) = (0, 16 + 3 * 8);
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, number, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, fourth_argument, 0),
        step(BPF_JMP | BPF_JSET, flags.unwrap_or(0), flags.is_some().into()),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call.
    let forbidden = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) == 0
    };
    if !forbidden {
        println!("skipped: no seccomp here");
    }
    forbidden
}
