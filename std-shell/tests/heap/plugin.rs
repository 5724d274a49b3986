//! A heap in a shared library that its host closes.

use std::cmp::Reverse;
use std::ffi::CString;
use std::path::Path;
use std::process::Command;

use crate::alone;

/// Links the plug-in with the newest build of couloir that this compiler takes.
fn build(library: &Path) {
    let program = std::env::current_exe().unwrap();
    let deps = program.parent().unwrap();
    let mut builds: Vec<_> = deps.read_dir().unwrap().map(Result::unwrap).collect();
    builds.retain(|file| {
        file.file_name()
            .to_str()
            .is_some_and(|name| name.starts_with("libcouloir-") && name.ends_with(".rlib"))
    });
    builds.sort_by_key(|file| Reverse(file.metadata().unwrap().modified().unwrap()));
    let links = |couloir: &std::fs::DirEntry| {
        let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
        rustc.args(["--edition=2024", "--crate-type=cdylib", "tests/heap/plugin/library.rs"]);
        rustc.arg(format!("--extern=couloir={}", couloir.path().display())).arg("-L").arg(deps);
        rustc.arg("-o").arg(library).current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success()
    };
    assert!(builds.iter().any(links));
}

#[test]
#[cfg_attr(any(sanitized, not(target_arch = "x86_64")), ignore = "needs a library that plain rustc can link")]
fn threads_exit_and_fork_after_a_plug_in_is_closed() {
    alone(|| {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = directory.path().join("plugin.so");
        build(&path);
        let path = CString::new(path.to_str().unwrap()).unwrap();
        // SAFETY: the type is the function's, which is called while the library is open.
        let user = std::thread::spawn(move || unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null());
            let allocate: extern "C" fn() -> usize =
                std::mem::transmute(libc::dlsym(library, c"allocate".as_ptr()));
            (allocate(), libc::dlclose(library))
        });
        assert_eq!(user.join().unwrap(), (100, 0));
        assert!(crate::holds_in_a_fork(|| true));
    });
}
