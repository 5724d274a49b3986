//! A sorted set for free lists. The search for the smallest device spends most of its time in these, and short
//! arrays take half as long as a `BTreeSet`.

/// The most keys in a run. A longer one is halved.
const RUN: usize = 128;

#[derive(Default)]
pub(super) struct SortedSet {
    /// Each is sorted, and only a lone one can be empty.
    runs: Vec<Vec<u128>>,
    /// For each run but the first, a key above those before it and no higher than its own.
    starts: Vec<u128>,
}

impl SortedSet {
    /// The run where `key` belongs, and its place in there.
    fn find(&self, key: u128) -> (usize, usize) {
        let run = self.starts.partition_point(|&start| start <= key);
        (run, self.runs.get(run).map_or(0, |keys| keys.partition_point(|&other| other < key)))
    }

    pub(super) fn insert(&mut self, key: u128) {
        let (run, place) = self.find(key);
        let Some(keys) = self.runs.get_mut(run) else { return self.runs.push(vec![key]) };
        keys.insert(place, key);
        if keys.len() > RUN {
            let upper = keys.split_off(RUN / 2);
            self.starts.insert(run, upper[0]);
            self.runs.insert(run + 1, upper);
        }
    }

    /// The key must be in the set.
    pub(super) fn remove(&mut self, key: u128) {
        let (run, place) = self.find(key);
        let removed = self.runs[run].remove(place);
        debug_assert_eq!(removed, key);
        if self.runs[run].is_empty() && self.runs.len() > 1 {
            self.runs.remove(run);
            self.starts.remove(run.saturating_sub(1));
        }
    }

    /// The keys from `key` upwards.
    pub(super) fn from(&self, key: u128) -> impl Iterator<Item = u128> {
        let (run, place) = self.find(key);
        let first = self.runs.get(run).map_or(&[][..], |keys| &keys[place..]);
        first.iter().chain(self.runs.iter().skip(run + 1).flatten()).copied()
    }
}
