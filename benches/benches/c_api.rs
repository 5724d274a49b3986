//! What a call through `libcouloir_ffi.so` costs beyond the same call in Rust. The difference is a few nanoseconds,
//! so the two take turns in short rounds, and the median of the rounds' differences is reported.
#![allow(missing_docs)]

use std::ffi::{c_char, c_void};
use std::hint::black_box;
use std::ptr::{null, null_mut};
use std::time::Instant;

use couloir::manager::{MemManager, MemType, MemoryManager};
use couloir::{ArenaConfig, BackendKind, Config, Pool, Range};
use couloir_core::{LentTables, Placer};
use couloir_ffi::config::{COULOIR_BACKEND_HOST, couloir_config};
use couloir_ffi::keyed::couloir_key_info;
use libloading::Library;

const ROUNDS: usize = 2001;
const STEPS: u64 = 500;
const TABLE_BYTES: usize = 1 << 16;

/// A handle is passed as its one field is.
type Handle = u64;
type Address = *mut c_void;

/// Looks calls up once, and makes a closure of each that checks its status.
macro_rules! import {
    ($library:ident: $($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        // SAFETY: this is the signature in couloir.h.
        let function = *unsafe { $library.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name).as_bytes()) }.unwrap();
        // SAFETY: the callers below pass valid pointers.
        let $name = move |$($argument: $type),*| assert_eq!(unsafe { function($($argument),*) }, 0);
    )*};
}

fn time(step: &mut impl FnMut(u64)) -> f64 {
    let started = Instant::now();
    (0..STEPS).for_each(|index| step(black_box(index)));
    started.elapsed().as_secs_f64() * 1e9 / STEPS as f64
}

fn compare(name: &str, calls: u8, mut rust: impl FnMut(u64), mut c: impl FnMut(u64)) {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [time(&mut rust), time(&mut c)]).collect();
    let median = |of: fn(&[f64; 2]) -> f64| {
        let mut values: Vec<_> = rounds.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2] / f64::from(calls)
    };
    let (rust, c, extra) =
        (median(|round| round[0]), median(|round| round[1]), median(|round| round[1] - round[0]));
    println!("{name:28} Rust {rust:5.1} ns   C {c:5.1} ns   {extra:+5.1} ns a call");
}

fn size(index: u64) -> u64 {
    64 + index % 16 * 256
}

fn pools(library: &Library, config: &couloir_config) {
    import! { library:
        couloir_pool_open(config: *const couloir_config, pool: *mut Handle);
        couloir_pool_allocate(pool: Handle, size: u64, align: u64, stream: *const c_void, addr: *mut Address);
        couloir_pool_free(pool: Handle, addr: Address);
        couloir_arena_create(pool: Handle, config: *const c_void, arena: *mut Handle);
        couloir_arena_allocate(arena: Handle, size: u64, align: u64, addr: *mut Address);
        couloir_arena_reset(arena: Handle);
        couloir_keyed_create(pool: Handle, keyed: *mut Handle);
        couloir_keyed_acquire(keyed: Handle, key: *const c_char, len: usize, size: u64, align: u64,
            stream: *const c_void, info: *mut couloir_key_info);
        couloir_keyed_release(keyed: Handle, key: *const c_char, len: usize, stream: *const c_void, left: *mut u64);
    }
    let (pool, mut c_pool, mut c_arena, mut c_keyed, mut addr) = (Pool::host().unwrap(), 0, 0, 0, null_mut());
    couloir_pool_open(config, &mut c_pool);
    let rust = |index| pool.free(pool.allocate(size(index)).unwrap()).unwrap();
    compare("pool: allocate, free", 2, rust, |index| {
        couloir_pool_allocate(c_pool, size(index), 0, null(), &mut addr);
        couloir_pool_free(c_pool, addr);
    });

    let mut arena = pool.arena(ArenaConfig::new()).unwrap();
    couloir_arena_create(c_pool, null(), &mut c_arena);
    let rust = |index| match index {
        0 => arena.reset().unwrap(),
        _ => _ = black_box(arena.allocate(64).unwrap().addr()),
    };
    compare("arena: allocate", 1, rust, |index| match index {
        0 => couloir_arena_reset(c_arena),
        _ => couloir_arena_allocate(c_arena, 64, 0, &mut addr),
    });

    let (keyed, key, mut info) = (pool.keyed(), black_box("weights"), couloir_key_info::default());
    couloir_keyed_create(c_pool, &mut c_keyed);
    let rust = |index| {
        keyed.acquire(key, size(index)).unwrap();
        keyed.release(key).unwrap();
    };
    compare("keyed: acquire, release", 2, rust, |index| {
        couloir_keyed_acquire(c_keyed, key.as_ptr().cast(), key.len(), size(index), 0, null(), &mut info);
        couloir_keyed_release(c_keyed, key.as_ptr().cast(), key.len(), null(), null_mut());
    });
}

fn managers(library: &Library, config: &couloir_config) {
    import! { library:
        couloir_manager_create(manager: *mut Handle);
        couloir_manager_configure(manager: Handle, config: *const couloir_config, job: *const c_char);
        couloir_manager_initialize(manager: Handle, types: *const u32, count: usize);
        couloir_manager_malloc_memory(manager: Handle, memory: u32, purpose: *const c_char, size: u64, device: i32,
            addr: *mut Address);
        couloir_manager_free_memory(manager: Handle, memory: u32, addr: Address, device: i32);
    }
    let mut host = Config::default();
    host.backend = Some(BackendKind::Host);
    let (manager, hbm, mut c_manager, mut addr) = (MemManager::new(host), MemType::HBM, 0, null_mut());
    manager.initialize(&[hbm]).unwrap();
    // The library cannot fold its arguments into constants, so Rust may not either.
    let (hbm, purpose, device) = black_box((hbm, "tensor", 0));
    couloir_manager_create(&mut c_manager);
    couloir_manager_configure(c_manager, config, null());
    couloir_manager_initialize(c_manager, &hbm.0, 1);
    let rust = |index| {
        manager
            .free_memory(hbm, manager.malloc_memory(hbm, purpose, size(index), device).unwrap(), device)
            .unwrap()
    };
    compare("manager: malloc, free", 2, rust, |index| {
        couloir_manager_malloc_memory(c_manager, hbm.0, c"tensor".as_ptr(), size(index), 0, &mut addr);
        couloir_manager_free_memory(c_manager, hbm.0, addr, 0);
    });
}

fn placers(library: &Library) {
    import! { library:
        couloir_placer_create(buffer: Address, len: usize, unit: u64, blocks: u32, ranges: u32, placer: *mut Handle);
        couloir_placer_add_range(placer: Handle, addr: u64, len: u64);
        couloir_placer_allocate(placer: Handle, size: u64, align: u64, addr: *mut u64);
        couloir_placer_free(placer: Handle, addr: u64);
    }
    static TABLES: LentTables<spin::Mutex<()>> = LentTables::new();
    let buffer = || Box::leak(Box::new_uninit_slice(TABLE_BYTES));
    TABLES.lend(buffer()).unwrap();
    let (mut placer, mut c_placer, mut addr) = (Placer::new(64, &TABLES), 0, 0);
    placer.add_range(Range::new(0, 1 << 30)).unwrap();
    couloir_placer_create(buffer().as_mut_ptr().cast(), TABLE_BYTES, 64, 16, 1, &mut c_placer);
    couloir_placer_add_range(c_placer, 0, 1 << 30);
    let rust = |index| {
        let block = placer.allocate_addressed(size(index), 1).unwrap();
        placer.free_address(block.addr()).unwrap();
    };
    compare("placer: allocate, free", 2, rust, |index| {
        couloir_placer_allocate(c_placer, size(index), 0, &mut addr);
        couloir_placer_free(c_placer, addr);
    });
}

fn main() {
    // Cargo builds the shared library beside this program.
    let path = std::env::current_exe().unwrap().with_file_name("libcouloir_ffi.so");
    // SAFETY: it is our own library, which runs nothing when it is loaded.
    let library = unsafe { Library::new(path) }.unwrap();
    let config = couloir_config {
        struct_size: size_of::<couloir_config>(),
        backend: COULOIR_BACKEND_HOST,
        ..Default::default()
    };
    pools(&library, &config);
    managers(&library, &config);
    placers(&library);
}
