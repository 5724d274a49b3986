//! Exporting a pool's memory to other processes, and importing theirs.

use std::sync::OnceLock;

use couloir_core::{Range, Refusal};

use super::{Pin, Pool};
use crate::drivers::acl::backend::AclBackend;
use crate::drivers::acl::code;
use crate::drivers::acl::sharing::exports::ProcessId;
use crate::drivers::acl::sharing::message::Message;
use crate::drivers::acl::sharing::tickets::{Ticket, random_number};
use crate::error::check_bounds;
use crate::{Error, Result};

impl Pool {
    /// The name by which an exporter allows this process.
    pub fn process_id(&self) -> Result<ProcessId> {
        /// It tells this process from an earlier one that had the same number in the driver.
        static SALT: OnceLock<u64> = OnceLock::new();
        let mut id = 0;
        self.acl()?.device.run(|api| api.bare_process_id(&mut id)).map_err(code::sharing_error)?;
        Ok(ProcessId(SALT.get_or_init(random_number) >> 33 << 32 | u64::from(id as u32)))
    }

    /// Lets the processes `to` import `range`, which lies in one live block of an Ascend pool. Until the export is
    /// dropped the block is [pinned](Self::pin). This does not wait for work on the block.
    ///
    /// A device shares whole pages or segments. Those processes can reach whatever else lies on them, now or later,
    /// unless the block has [pages of its own](crate::Request::own_pages).
    pub fn export(&self, range: Range, to: &[ProcessId]) -> Result<Export> {
        self.export_as(range, to, |message| message.to_bytes())
    }

    /// Like [`export`](Self::export) to any process, in torch_npu's format if that can hold it. Also returns the offset of
    /// `range` in what an import gives.
    pub fn export_for_torch_npu(&self, range: Range) -> Result<(Export, u64)> {
        let mut offset = 0;
        let export = self.export_as(range, &[ProcessId::ANY], |message| {
            message.to_torch_npu().inspect(|_| offset = message.offset).unwrap_or_else(|| message.to_bytes())
        })?;
        Ok((export, offset))
    }

    fn export_as(
        &self,
        range: Range,
        to: &[ProcessId],
        encode: impl FnOnce(&Message) -> Vec<u8>,
    ) -> Result<Export> {
        let acl = self.acl()?;
        if to.is_empty() {
            return Err(Refusal::BadConfig("an export needs a process that may import it").into());
        }
        let block = self.block_containing(range.addr)?.block;
        let pin = self.pin_block(block)?;
        check_bounds(range.addr - block.addr(), range.len, self.core().info(block)?.size)?;
        // The importer's kernels touch the padding too.
        let padded = Range::new(range.addr, range.len + self.properties().tail_padding);
        if range.len == 0 {
            return Err(Refusal::ZeroSize.into());
        }
        // SAFETY: the range and its padding lie in the pinned block.
        let (start, memory) = unsafe { acl.export(padded, to) }?;
        self.core().note_export(block)?;
        let (device, ticket) = (acl.device.numbers()?, acl.device.pages.exports.issue()?);
        let bytes = encode(&Message {
            memory,
            offset: range.addr - start,
            len: range.len,
            ticket: Some(ticket),
            device,
        });
        *self.0.exported.lock().entry((range.addr, range.len)).or_default() += 1;
        Ok(Export { pool: self.clone(), range, ticket, bytes, _pin: pin })
    }

    /// Maps the memory of another process's [export](Export::bytes) on this pool's device. It does not count against the
    /// pool's limit. Memory that an earlier import still has mapped takes no driver call.
    ///
    /// # Errors
    ///
    /// [`Error::BadExport`] says what is wrong with the bytes, and [`Error::Driver`] that the device has refused.
    pub fn import(&self, export: &[u8]) -> Result<Import> {
        self.import_message(Message::parse(export)?)
    }

    /// Like [`import`](Self::import), and also takes torch_npu's format. A length that is not known is then 0.
    pub fn import_from_torch_npu(&self, export: &[u8]) -> Result<Import> {
        self.import_message(Message::parse_from_torch_npu(export)?)
    }

    fn import_message(&self, mut message: Message) -> Result<Import> {
        let &AclBackend { runtime, device, .. } = self.acl()?;
        if let Some(ticket) = message.ticket {
            if runtime.devices().iter().any(|device| device.pages.exports.has_issued(ticket)) {
                return Err(Error::BadExport("it is this process's own: use the block's address"));
            }
            if ticket.has_ended() {
                return Err(Error::BadExport("its owner has ended it"));
            }
        }
        let numbers = runtime.devices().iter().filter_map(|device| device.numbers().transpose());
        message.renumber(&numbers.collect::<Result<Vec<_>, _>>()?)?;
        let (mapping, start) =
            device.imports.acquire(&message.memory, device.id, &|calls| device.run(calls))?;
        Ok(Import { pool: self.clone(), mapping, range: Range::new(start + message.offset, message.len) })
    }

    /// The bytes of other processes' pages and segments that this process has mapped on the pool's device.
    #[must_use]
    pub fn imported_bytes(&self) -> u64 {
        self.acl().map_or(0, |acl| acl.device.imports.bytes())
    }

    /// Unmaps the imports that have been dropped, unless the device's work cannot be waited for now.
    pub(super) fn unmap_dropped_imports(&self) {
        let Ok(&AclBackend { device, .. }) = self.acl() else { return };
        let wait = || device.synchronize(self.core().config().timeout).is_ok();
        device.imports.unmap_unused(wait, &|calls| device.run(calls));
    }

    /// It refuses a forked child, which may have inherited the device's locks held.
    fn acl(&self) -> Result<&AclBackend> {
        let backend = (self.driver() as &dyn std::any::Any).downcast_ref::<AclBackend>();
        let backend = backend.ok_or(Refusal::Unsupported("sharing memory that is not an Ascend device's"))?;
        backend.runtime.check_process().map(|()| backend)
    }
}

/// Keeps a block where other processes can import it; see [`Pool::export`]. Drop it once they have dropped their imports.
#[derive(derive_more::Debug)]
#[debug("Export({range:?})")]
#[must_use = "the export ends when this is dropped"]
pub struct Export {
    pool: Pool,
    range: Range,
    ticket: Ticket,
    bytes: Vec<u8>,
    _pin: Pin,
}

impl Export {
    /// What [`Pool::import`] takes, to be sent in any way. Later releases will read it too.
    #[must_use]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let Ok(acl) = self.pool.acl() else { return };
        acl.device.pages.exports.revoke(self.ticket);
        let (mut exported, key) = (self.pool.0.exported.lock(), (self.range.addr, self.range.len));
        if let Some(count @ 2..) = exported.remove(&key) {
            exported.insert(key, count - 1);
        }
    }
}

/// Another process's memory, mapped here; see [`Pool::import`]. It stays valid even if that process dies.
///
/// Dropping the last import of a mapping waits for the device's work, and unmaps it. If that work cannot be waited
/// for, as during a capture, the next such drop or [trim](Pool::trim) does it.
#[derive(derive_more::Debug)]
#[debug("Import({range:?})")]
#[must_use = "the memory is unmapped when this is dropped"]
pub struct Import {
    pool: Pool,
    mapping: u64,
    range: Range,
}

impl Import {
    /// The exported bytes, at this process's addresses.
    #[must_use]
    pub fn range(&self) -> Range {
        self.range
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Ok(acl) = self.pool.acl() {
            acl.device.imports.release(self.mapping);
            self.pool.unmap_dropped_imports();
        }
    }
}
