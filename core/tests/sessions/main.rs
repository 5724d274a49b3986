//! Arenas and keyed blocks on a fixed range, with 64 KiB of lent bookkeeping as in firmware.

mod arena;
mod keyed;

use couloir_core::{Backend, LentTables, MemoryKind, Mode, PoolConfig, Properties, Range, Standalone};

type Lock = spin::Mutex<()>;
type Pool = couloir_core::Pool<Fixed, Standalone<Lock>>;

const PADDING: u64 = 32;

struct Fixed;

impl Backend for Fixed {
    type Error = std::convert::Infallible;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Fixed);
        properties.tail_padding = PADDING;
        properties
    }
}

fn pool_over(range: Range) -> (Pool, &'static LentTables<Lock>) {
    let tables: &LentTables<Lock> = Box::leak(Box::default());
    tables.lend(Box::leak(Box::new_uninit_slice(64 << 10))).unwrap();
    let pool = Pool::new(Fixed, Standalone::new(None), PoolConfig::new(Mode::Tight), tables);
    pool.add_range(range).unwrap();
    (pool, tables)
}

fn pool(len: u64) -> (Pool, &'static LentTables<Lock>) {
    pool_over(Range::new(1 << 40, len))
}
