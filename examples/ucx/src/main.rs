//! A second process reads and writes a block of an RDMA pool, through UCX on the loopback device.
//!
//! With `libucx-dev` installed: `cargo run --manifest-path examples/ucx/Cargo.toml`.

mod ucx;

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use couloir::manager::{MemManager, MemType};
use couloir::{BackendKind, Config};
use ucx::Ucx;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const LEN: usize = 1 << 20;

fn main() -> Result {
    if std::env::args().nth(1).as_deref() == Some("--peer") { peer() } else { owner() }
}

fn owner() -> Result {
    let mut config = Config::default();
    config.backend = Some(BackendKind::Host);
    let (manager, ucx) = (MemManager::new(config), Arc::new(Ucx::open()?));
    manager.initialize(&[MemType::HBM])?;
    manager.set_transport(Some(ucx.clone()));
    manager.init_rdma_pool(8 << 20, MemType::HBM, 0)?;
    manager.rdma_remote_register(&[], MemType::HBM, 0)?;

    let rdma = manager.rdma_pool_instance(MemType::HBM)?;
    let (pool, block) = (rdma.range(0)?, rdma.malloc(LEN as u64, 0)?);
    let (mut sent, mut returned) = ((0..LEN).map(|at| (at % 251) as u8).collect::<Vec<_>>(), vec![0; LEN]);
    // SAFETY: no peer knows of the block yet.
    unsafe { rdma.write(block, &sent, 0) }?;

    let mut peer = Command::new(std::env::current_exe()?).arg("--peer").stdin(Stdio::piped()).spawn()?;
    let mut pipe = peer.stdin.take().ok_or("no pipe")?;
    for field in [&ucx.address[..], &ucx.key(pool).ok_or("the pool is not registered")?, &block.to_le_bytes()]
    {
        pipe.write_all(&field.len().to_le_bytes())?;
        pipe.write_all(field)?;
    }
    let started = Instant::now();
    while peer.try_wait()?.is_none() {
        ucx.progress();
        if started.elapsed() > Duration::from_secs(60) {
            peer.kill()?;
        }
    }
    assert!(peer.wait()?.success(), "the peer failed");

    // SAFETY: the peer has gone.
    unsafe { rdma.read(block, &mut returned, 0) }?;
    sent.reverse();
    assert!(returned == sent, "the block does not hold what the peer should have written");
    assert!(manager.finalize()?.kept.is_empty() && ucx.key(pool).is_none());
    println!(
        "a second process read {LEN} bytes of the pool and wrote them back reversed; the pool is deregistered"
    );
    Ok(())
}

fn peer() -> Result {
    let field = || -> Result<Vec<u8>> {
        let mut len = [0; size_of::<usize>()];
        std::io::stdin().read_exact(&mut len)?;
        let mut bytes = vec![0; usize::from_le_bytes(len)];
        std::io::stdin().read_exact(&mut bytes)?;
        Ok(bytes)
    };
    let (address, key, block) = (field()?, field()?, u64::from_le_bytes(field()?[..].try_into()?));
    let (ucx, mut bytes) = (Ucx::open()?, vec![0; LEN]);
    // SAFETY: the owner has sent its address, the pool's key and a block of that length.
    unsafe {
        ucx.transfer(&address, &key, block, &mut bytes, false)?;
        bytes.reverse();
        ucx.transfer(&address, &key, block, &mut bytes, true)?;
    }
    Ok(())
}
