//! The calls with which torch_npu and vllm-ascend start up, and the libraries that they link to.

use std::ffi::{CStr, CString};
use std::process::Command;

use couloir_sim::{Config, Sim, code::*};

use crate::client::*;

fn text(bytes: &[u8]) -> &str {
    CStr::from_bytes_until_nul(bytes).unwrap().to_str().unwrap()
}

#[test]
fn the_init_file_can_name_a_default_device() {
    let (sim, file, mut device) = (Sim::default(), tempfile::NamedTempFile::new().unwrap(), 9i32);
    assert_eq!(call!(sim, aclInit(c"/no/such/file".as_ptr())), INVALID_FILE);
    assert_eq!(call!(sim, aclrtGetDevice(&raw mut device)), RT_CONTEXT_NULL);
    std::fs::write(&file, r#"{"defaultDevice": {"default_device": "0"}}"#).unwrap();
    let path = CString::new(file.path().to_str().unwrap()).unwrap();
    ok!(sim, aclInit(path.as_ptr()));
    assert_eq!(make!(sim, aclrtGetDevice()), 0);
}

#[test]
fn addresses_can_be_reserved_before_a_device_is_open() {
    let (sim, mut active) = (Sim::default(), [9i32; 2]);
    reserve(&sim, 1);
    sim.set_device(1);
    for (device, active) in active.iter_mut().enumerate() {
        ok!(sim, aclrtGetPrimaryCtxState(device, 0, std::ptr::from_mut(active)));
    }
    assert_eq!(active, [0, 1]);
}

#[test]
fn the_machine_describes_itself() {
    let (sim, mut version, mut value) = (Sim::new(Config::default().capacity(5 << 30)), [1u8; 512], 0i64);
    ok!(sim, aclsysGetCANNVersion(7, version.as_mut_ptr()));
    assert_eq!([0, 128, 192].map(|at| text(&version[at..])), ["25.5.0", "25", "5"]);
    ok!(sim, aclrtGetDeviceInfo(1, 301, &raw mut value));
    assert_eq!(value, 5 << 30);
    assert_eq!(call!(sim, aclGetDeviceCapability(2, 0, &raw mut value)), RT_INVALID_DEVICEID);
    assert_eq!(call!(sim, aclGetDeviceCapability(0, -1i32, &raw mut value)), INVALID_PARAM);
}

#[test]
fn a_compile_option_is_kept_and_needs_room() {
    let (sim, mut value) = (Sim::default(), [1u8; 8]);
    ok!(sim, aclSetCompileopt(10, c"enable".as_ptr()));
    assert_eq!(invoke(&sim, "aclGetCompileoptSize", &[10]), 7);
    assert_eq!(call!(sim, aclGetCompileopt(10, value.as_mut_ptr(), 6)), INVALID_PARAM);
    ok!(sim, aclGetCompileopt(10, value.as_mut_ptr(), 7));
    assert_eq!(&value, b"enable\0\x01");
    assert_eq!(call!(sim, aclSetCompileopt(17, c"".as_ptr())), INVALID_PARAM);
}

#[test]
fn elapsed_time_needs_timed_events_that_have_happened() {
    let (sim, mut ms) = (opened(Config::default()), 0f32);
    let (stream, [start, end]) = (sim.stream(), [(); 2].map(|()| make!(sim, aclrtCreateEventExWithFlag(9))));
    ok!(sim, aclrtRecordEvent(start, stream.address()));
    stream.fill(sim.malloc(64), 64, 0);
    std::thread::sleep(std::time::Duration::from_millis(2));
    ok!(sim, aclrtRecordEvent(end, stream.address()));
    assert_eq!(call!(sim, aclrtEventElapsedTime(&raw mut ms, start, end)), RT_EVENT_NOT_COMPLETE);
    stream.sync();
    ok!(sim, aclrtEventElapsedTime(&raw mut ms, start, end));
    assert!(ms >= 2.0);
    assert_eq!(call!(sim, aclrtEventElapsedTime(&raw mut ms, start, record(&sim, 0))), RT_PARAM_INVALID);
}

#[test]
fn registered_memory_has_a_device_address() {
    let (sim, mut view) = (opened(Config::default().minimal_alignment(false)), 0u64);
    let host = make!(sim, aclrtMallocHost(4096));
    assert_eq!(call!(sim, aclrtHostGetDevicePointer(host, &raw mut view, 0)), HOST_MEMORY_NOT_REGISTERED);
    ok!(sim, aclrtHostRegisterV2(host, 4096, 0x1000_0002));
    ok!(sim, aclrtHostGetDevicePointer(host + 8, &raw mut view, 0));
    sim.write(view, &[7]);
    assert_eq!(sim.read(view - 8, 9), [0, 0, 0, 0, 0, 0, 0, 0, 7]);
}

#[test]
fn only_the_setting_lets_a_peer_copy_without_a_grant() {
    for (peer_grants, code) in [(true, RT_DRV_INTERNAL_ERROR), (false, 0)] {
        let sim = opened(Config::default().peer_grants(peer_grants));
        let page = reserve(&sim, 1);
        map_page(&sim, page);
        ok!(sim, aclrtDeviceEnablePeerAccess(1, 0));
        sim.set_device(1);
        ok!(sim, aclrtDeviceEnablePeerAccess(0, 0));
        assert_eq!(call!(sim, aclrtMemcpyAsync(page, 64, sim.malloc(64), 64, 3, 0)), code);
    }
}

#[test]
#[cfg_attr(any(sanitized, not(target_arch = "x86_64")), ignore = "needs a library that plain cc can link")]
fn installed_libraries_share_one_machine() {
    let sim = Sim::default();
    let (environment, folder) = (sim.env(), sim.acl_path().parent().unwrap());
    let (source, program) = (env!("CARGO_MANIFEST_DIR"), folder.join("framework"));
    let mut companions = Command::new("bash");
    assert!(
        companions.arg("companions/build.sh").arg(folder).current_dir(source).status().unwrap().success()
    );
    let mut compile = Command::new("cc");
    compile.args(["-Wall", "-Wextra", "-Werror", "-Iinclude", "tests/sim/framework.c"]);
    compile.args(["-lhccl", "-lacl_op_compiler", "-lascendcl", "-L"]).arg(folder);
    assert!(compile.arg("-o").arg(&program).current_dir(source).status().unwrap().success());
    let output = Command::new(&program).envs(environment).env("LD_LIBRARY_PATH", folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(sim.child_report()["violations"], 1);
}
