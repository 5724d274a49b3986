//! Sorts any number of records in bounded memory: runs go to an unnamed file, and are merged as they are read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use super::Packed;

/// Records in a run: 16 MiB.
const RUN: usize = 1 << 18;
/// Records that are read from a run at a time. It divides [`RUN`].
const BATCH: usize = 256;

#[derive(Default)]
pub(super) struct Sorter {
    file: Option<File>,
    runs: usize,
    latest: Vec<Packed>,
}

impl Sorter {
    pub(super) fn push(&mut self, record: Packed) -> io::Result<()> {
        self.latest.push(record);
        if self.latest.len() == RUN {
            self.latest.sort_unstable();
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            file.write_all(bytemuck::cast_slice(&self.latest))?;
            self.runs += 1;
            self.latest.clear();
        }
        Ok(())
    }

    /// Visits every record in order. It can be called again.
    pub(super) fn for_each<E: From<io::Error>>(
        &mut self,
        mut visit: impl FnMut(Packed) -> Result<(), E>,
    ) -> Result<(), E> {
        self.latest.sort_unstable();
        let Some(file) = &self.file else { return self.latest.iter().copied().try_for_each(visit) };
        // Each run's current batch, and how many of its records have been taken.
        let mut runs = vec![(vec![Packed::default(); BATCH], 0); self.runs];
        let mut latest = self.latest.iter().copied();
        let mut next_of = |run: usize| -> io::Result<Option<Packed>> {
            let Some((batch, taken)) = runs.get_mut(run) else { return Ok(latest.next()) };
            if *taken == RUN {
                return Ok(None);
            }
            if taken.is_multiple_of(BATCH) {
                let offset = (run * RUN + *taken) * size_of::<Packed>();
                file.read_exact_at(bytemuck::cast_slice_mut(batch), offset as u64)?;
            }
            *taken += 1;
            Ok(Some(batch[(*taken - 1) % BATCH]))
        };
        let mut heads = BinaryHeap::new();
        for run in 0..=self.runs {
            heads.extend(next_of(run)?.map(|record| Reverse((record, run))));
        }
        while let Some(mut head) = heads.peek_mut() {
            let Reverse((record, run)) = *head;
            visit(record)?;
            match next_of(run)? {
                Some(next) => *head = Reverse((next, run)),
                None => _ = PeekMut::pop(head),
            }
        }
        Ok(())
    }
}
