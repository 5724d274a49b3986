//! Turns any bytes into calls of the C API, with live, stale, null and mistyped handles, and checks them against a
//! model. The seeded test and the fuzzer share it.
#![allow(clippy::undocumented_unsafe_blocks, reason = "every pointer is valid, and no block is ever touched")]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, without_provenance_mut};

use couloir_ffi::arena::*;
use couloir_ffi::backend::couloir_pool_with_backend;
use couloir_ffi::blocks::*;
use couloir_ffi::config::{COULOIR_UNSET, couloir_config};
use couloir_ffi::keyed::*;
use couloir_ffi::last_error::couloir_last_error;
use couloir_ffi::pool::*;
use couloir_ffi::stats::couloir_pool_check;
use couloir_ffi::status::*;
use couloir_ffi::streams::*;

use super::device::{DEVICE, Device, PAGE, backend};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Pool,
    Arena,
    Keyed,
    Pin,
    Set,
}

#[derive(Clone, Copy)]
struct Issued {
    id: u64,
    kind: Kind,
    /// The pool that it was made from; for a pool, itself.
    pool: u64,
    open: bool,
}

struct Block {
    size: u64,
    pool: u64,
    /// The pool, arena or table that can free it.
    owner: u64,
}

#[derive(Default)]
struct Model<'a> {
    input: &'a [u8],
    handles: Vec<Issued>,
    blocks: BTreeMap<u64, Block>,
    /// Every address that was ever handed out.
    addresses: Vec<u64>,
    /// The address and the count under each table and key.
    keys: BTreeMap<(u64, u8), (u64, u64)>,
    suspended: BTreeSet<u64>,
    stitched_blocks: usize,
}

fn pointer(addr: u64) -> *mut c_void {
    without_provenance_mut(addr as usize)
}

fn stream(number: u8) -> couloir_stream {
    couloir_stream { handle: pointer(number.into()), context: pointer(0) }
}

/// Makes a call that has a result, which must be set even after a failure.
fn result<T>(call: impl FnOnce(Option<&mut MaybeUninit<T>>) -> couloir_status) -> (couloir_status, T) {
    let mut out = MaybeUninit::uninit();
    (call(Some(&mut out)), unsafe { out.assume_init() })
}

fn destroy(kind: Kind, id: u64) -> couloir_status {
    match kind {
        Kind::Pool => couloir_pool_destroy(couloir_pool { id }),
        Kind::Arena => couloir_arena_destroy(couloir_arena { id }),
        Kind::Keyed => couloir_keyed_destroy(couloir_keyed { id }),
        Kind::Pin => couloir_pin_destroy(couloir_pin { id }),
        Kind::Set => couloir_private_set_destroy(couloir_private_set { id }),
    }
}

impl Model<'_> {
    fn byte(&mut self) -> u8 {
        self.input.split_off_first().copied().unwrap_or(0)
    }

    fn size(&mut self) -> u64 {
        match self.byte() {
            0 => 0,
            255 => u64::MAX >> (self.byte() % 64),
            byte => u64::from(byte) << (byte % 10),
        }
    }

    fn align(&mut self) -> u64 {
        [0, 0, 0, 1, 8, 256, 1 << 14, 3][usize::from(self.byte() % 8)]
    }

    /// Mostly one of the last that were handed out; sometimes inside one.
    fn address(&mut self) -> u64 {
        let byte = self.byte();
        self.addresses.iter().rev().nth(usize::from(byte % 8)).map_or(0, |addr| addr + u64::from(byte > 240))
    }

    /// Mostly an open handle of this kind; sometimes any handle that there ever was, or none. In the answer `open`
    /// says whether it must work as one of this kind.
    fn handle(&mut self, kind: Kind) -> Issued {
        let (careful, index) = (self.byte() < 224, usize::from(self.byte()));
        let choice: Vec<_> =
            self.handles.iter().filter(|it| !careful || it.open && it.kind == kind).collect();
        let null = Issued { id: 0, kind, pool: 0, open: false };
        let picked = choice.get(index % choice.len().max(1)).map_or(null, |&&it| it);
        Issued { kind, open: picked.open && picked.kind == kind, ..picked }
    }

    fn issue(&mut self, kind: Kind, pool: Option<u64>, status: couloir_status, id: u64) -> couloir_status {
        assert_eq!(status == COULOIR_OK, id != 0);
        assert!(self.handles.iter().all(|it| it.id != id), "a handle was reused");
        self.handles.extend((id != 0).then_some(Issued { id, kind, pool: pool.unwrap_or(id), open: true }));
        status
    }

    fn allocated(&mut self, owner: Issued, size: u64, align: u64, (status, addr): (i32, *mut c_void)) -> i32 {
        let addr = addr as u64;
        assert_eq!(status == COULOIR_OK, addr != 0);
        if status == COULOIR_OK {
            assert_eq!(addr % align.max(1), 0);
            let before = self.blocks.range(..addr + size).next_back();
            assert!(before.is_none_or(|(start, block)| start + block.size <= addr), "blocks overlap");
            self.blocks.insert(addr, Block { size, pool: owner.pool, owner: owner.id });
            self.addresses.push(addr);
            let home = DEVICE.with_borrow(|device| device.home_of(addr));
            self.stitched_blocks += usize::from(home.is_some_and(|home| home != addr));
        }
        status
    }

    fn open_pool(&mut self) {
        let switches = self.byte();
        let backend = backend(switches & 3 != 0, switches & 4 != 0);
        let config = couloir_config {
            use_env: false,
            mode: u32::from(self.byte() % 4),
            limit: u64::from(self.byte()) * PAGE,
            idle_budget: [COULOIR_UNSET, 0, PAGE][usize::from(self.byte().saturating_sub(128) % 3)],
            large_pages: switches & 8 != 0,
            stitch: switches < 240,
            ..Default::default()
        };
        let (status, pool) = result(|out| unsafe { couloir_pool_with_backend(&backend, &config, out) });
        self.issue(Kind::Pool, None, status, pool.id);
        DEVICE.with_borrow_mut(|device| device.open_pools += usize::from(status == COULOIR_OK));
    }

    fn on_pool(&mut self, it: Issued, on: Option<&couloir_stream>) -> couloir_status {
        let (pool, size, align, addr) =
            (couloir_pool { id: it.id }, self.size(), self.align(), self.address());
        let own = self.blocks.get(&addr).is_some_and(|block| block.owner == it.id);
        let named = stream(self.byte() % 3);
        match self.byte() % 32 {
            0..10 => {
                let answer = result(|out| unsafe { couloir_pool_allocate(pool, size, align, on, out) });
                self.allocated(it, size, align, answer)
            }
            10..18 => {
                let status = unsafe { couloir_pool_free_after(pool, pointer(addr), on) };
                assert!(if own { status != COULOIR_BAD_ADDRESS } else { status != COULOIR_OK || addr == 0 });
                self.blocks.retain(|&start, _| status != COULOIR_OK || start != addr);
                status
            }
            18 => match unsafe { couloir_pool_resize(pool, pointer(addr), size) } {
                COULOIR_OK => {
                    assert!(own && self.blocks.remove(&addr).is_some());
                    self.allocated(it, size, 0, (COULOIR_OK, pointer(addr)))
                }
                status => status,
            },
            19 => unsafe { couloir_pool_use_on(pool, pointer(addr), Some(&named)) },
            20 => unsafe { couloir_pool_retire_stream(pool, Some(&named)) },
            21 => couloir_pool_trim(pool, size, None),
            22 => couloir_pool_set_limit(pool, size * u64::from(size > 16 * PAGE)),
            23 if align == 1 => couloir_pool_suspend(pool, COULOIR_CONTENTS_DISCARD),
            23 | 24 => couloir_pool_resume(pool),
            25 => {
                let (status, arena) = result(|out| unsafe { couloir_arena_create(pool, null(), out) });
                self.issue(Kind::Arena, Some(it.id), status, arena.id)
            }
            26 => {
                let (status, keyed) = result(|out| couloir_keyed_create(pool, out));
                self.issue(Kind::Keyed, Some(it.id), status, keyed.id)
            }
            // A pinned chunk or keyed block would outlive its owner, which the model does not follow.
            27 if own => {
                let (status, pin) = result(|out| couloir_pool_pin(pool, pointer(addr), out));
                self.issue(Kind::Pin, Some(it.id), status, pin.id)
            }
            28 => {
                let (status, set) = result(|out| couloir_pool_create_private_set(pool, out));
                self.issue(Kind::Set, Some(it.id), status, set.id)
            }
            29 | 30 => unsafe { couloir_pool_end_capture(pool, Some(&named)) },
            _ => couloir_pool_check(pool),
        }
    }

    fn on_arena(&mut self, it: Issued) -> couloir_status {
        let (arena, size, align) = (couloir_arena { id: it.id }, self.size(), self.align());
        if self.byte() < 200 {
            return self.allocated(
                it,
                size,
                align,
                result(|out| couloir_arena_allocate(arena, size, align, out)),
            );
        }
        self.blocks.retain(|_, block| !it.open || block.owner != it.id);
        couloir_arena_reset(arena)
    }

    fn on_keyed(&mut self, it: Issued, on: Option<&couloir_stream>) -> couloir_status {
        let (keyed, size, key) = (couloir_keyed { id: it.id }, self.size(), self.byte() % 4);
        let (addr, count) = self.keys.get(&(it.id, key)).copied().unwrap_or_default();
        let name = (&raw const key).cast();
        if self.byte() < 128 {
            let (status, info) =
                result(|out| unsafe { couloir_keyed_acquire(keyed, name, 1, size, 0, on, out) });
            if status == COULOIR_OK {
                assert!(
                    info.count == count + 1
                        && info.size >= size
                        && (count == 0 || info.addr == pointer(addr))
                );
                self.keys.insert((it.id, key), (info.addr as u64, info.count));
            }
            return if count == 0 { self.allocated(it, size, 0, (status, info.addr)) } else { status };
        }
        let (status, left) = result(|out| unsafe { couloir_keyed_release(keyed, name, 1, on, out) });
        if status == COULOIR_OK {
            assert_eq!(left + 1, count);
            self.keys.insert((it.id, key), (addr, left));
            self.blocks.retain(|&start, block| left > 0 || start != addr || block.owner != it.id);
        }
        status
    }

    fn destroy(&mut self, it: Issued) -> couloir_status {
        let mut status = destroy(it.kind, it.id);
        if status == COULOIR_DRIVER_ERROR {
            // The device fails only once, so the repeat must finish the job.
            status = destroy(it.kind, it.id);
            assert_eq!(status, COULOIR_OK);
        }
        if status == COULOIR_OK {
            self.handles.iter_mut().for_each(|other| other.open &= other.id != it.id);
            self.blocks.retain(|_, block| block.owner != it.id && block.pool != it.id);
        }
        status
    }

    fn step(&mut self) {
        let (action, on) = (self.byte(), self.byte() % 4);
        let on = (on < 3).then(|| stream(on));
        let kind = match action {
            0..4 => return self.open_pool(),
            4..8 => return DEVICE.with_borrow_mut(|device| device.fail_after = Some(action % 4)),
            8 => Kind::Pool,
            9..11 | 32..56 => Kind::Arena,
            11..13 | 56..80 => Kind::Keyed,
            13..24 => Kind::Pin,
            24..32 => Kind::Set,
            _ => Kind::Pool,
        };
        let it = self.handle(kind);
        let status = match (action, kind) {
            (..30, _) => self.destroy(it),
            (_, Kind::Arena) => self.on_arena(it),
            (_, Kind::Keyed) => self.on_keyed(it, on.as_ref()),
            (_, Kind::Set) => {
                let (pool, set) = (couloir_pool { id: it.pool }, couloir_private_set { id: it.id });
                let status = unsafe { couloir_pool_begin_capture(pool, on.as_ref(), set) };
                return assert!(it.open || status == COULOIR_BAD_HANDLE);
            }
            _ => self.on_pool(it, on.as_ref()),
        };
        let message = unsafe { CStr::from_ptr(couloir_last_error()) }.to_str().unwrap();
        assert_eq!(status == COULOIR_BAD_HANDLE, !it.open, "{message}");
        assert!(
            status < COULOIR_INTERNAL_ERROR && (status == COULOIR_OK || !message.is_empty()),
            "{message}"
        );
        self.check_backing();
    }

    fn check_backing(&mut self) {
        for pool in self.handles.iter().filter(|it| it.open && it.kind == Kind::Pool) {
            let asleep = result(|out| couloir_pool_is_suspended(couloir_pool { id: pool.id }, out)).1;
            _ = if asleep { self.suspended.insert(pool.id) } else { self.suspended.remove(&pool.id) };
        }
        let mut memory = Vec::new();
        DEVICE.with_borrow(|device| {
            for (addr, block) in self.blocks.iter().filter(|(_, block)| !self.suspended.contains(&block.pool))
            {
                let end = addr + block.size;
                for unit in (addr / PAGE * PAGE..end).step_by(PAGE as usize) {
                    let start = unit.max(*addr);
                    let home = device.home_of(start).expect("a block has no memory");
                    memory.push((home, home + (end.min(unit + PAGE) - start)));
                }
            }
        });
        memory.sort_unstable();
        assert!(memory.windows(2).all(|pair| pair[0].1 <= pair[1].0), "blocks share memory through an alias");
    }

    fn finish(&mut self) {
        DEVICE.with_borrow_mut(|device| device.fail_after = None);
        let open = |kind| self.handles.iter().filter(move |it| it.open && it.kind == kind).map(|it| it.id);
        for (id, number) in open(Kind::Pool).flat_map(|id| (0..3).map(move |number| (id, number))) {
            unsafe { couloir_pool_end_capture(couloir_pool { id }, Some(&stream(number))) };
        }
        for kind in [Kind::Pin, Kind::Pool, Kind::Set, Kind::Arena, Kind::Keyed] {
            open(kind).for_each(|id| assert_eq!(destroy(kind, id), COULOIR_OK));
        }
        let Device { mapped, aliases, reservations, fences, open_pools, .. } = DEVICE.take();
        assert_eq!(
            (mapped.len(), aliases.len(), reservations.len(), fences.len(), open_pools),
            (0, 0, 0, 0, 0),
            "something leaked"
        );
    }
}

/// Returns how many allocations succeeded, and how many of those were stitched.
pub(crate) fn run(input: &[u8]) -> (usize, usize) {
    let mut model = Model { input, ..Model::default() };
    model.open_pool();
    while !model.input.is_empty() {
        model.step();
    }
    model.finish();
    (model.addresses.len(), model.stitched_blocks)
}
