//! Values that are not signals. They are asked for by the vendor's ids, and passed on unchanged.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{Device, FieldReading};

/// Which fields are wanted, and their latest values. Clones share both, so several samplers can
/// each fill in the fields that their library has.
#[derive(Clone, Debug, Default)]
pub struct Fields(Arc<SharedFields>);

#[derive(Debug, Default)]
struct SharedFields {
    /// Rises whenever other fields are wanted, so that a reader takes no lock until a reading is due.
    generation: AtomicU64,
    /// Never held during a call.
    table: Mutex<FieldTable>,
}

#[derive(Debug, Default)]
struct FieldTable {
    ids: Vec<u16>,
    period: Duration,
    values: BTreeMap<FieldKey, StoredField>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FieldKey {
    uuid: String,
    instance: Option<u32>,
    id: u16,
}

#[derive(Debug)]
struct StoredField {
    read_at: Instant,
    reading: FieldReading,
}

impl StoredField {
    fn is_fresh(&self, period: Duration) -> bool {
        self.read_at.elapsed() < 2 * period + Duration::from_secs(5)
    }
}

impl Fields {
    fn table(&self) -> MutexGuard<'_, FieldTable> {
        self.0.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has these read at once and then every `period`, in place of any others.
    pub fn want(&self, ids: Vec<u16>, period: Duration) {
        let mut table = self.table();
        table.ids = ids;
        table.period = period;
        self.0.generation.fetch_add(1, Relaxed);
    }

    /// A field of a GPU, or of its MIG instance with that id. `None` unless it has been read lately.
    pub fn get(&self, uuid: &str, instance: Option<u32>, id: u16) -> Option<FieldReading> {
        let table = self.table();
        let stored = table.values.get(&FieldKey { uuid: uuid.into(), instance, id })?;
        stored.is_fresh(table.period).then(|| stored.reading.clone())
    }
}

/// Reads the wanted fields of one GPU or instance.
#[derive(Default)]
pub(crate) struct FieldReader {
    generation: u64,
    due_at: Option<Instant>,
}

impl FieldReader {
    pub(crate) fn read_if_due(
        &mut self,
        fields: &Fields,
        device: &mut dyn Device,
        uuid: &str,
        instance: Option<u32>,
    ) {
        let generation = fields.0.generation.load(Relaxed);
        let is_due = self.due_at.is_some_and(|due_at| Instant::now() >= due_at);
        if generation == self.generation && !is_due {
            return;
        }
        self.generation = generation;

        let table = fields.table();
        let ids = table.ids.clone();
        let period = table.period;
        drop(table);

        let read_at = Instant::now();
        let readings = device.fields(&ids, period);
        self.due_at = Some(Instant::now() + period);

        let mut table = fields.table();
        table.values.retain(|_, stored| stored.is_fresh(period));
        for (id, reading) in readings {
            let key = FieldKey { uuid: uuid.into(), instance, id };
            table.values.insert(key, StoredField { read_at, reading });
        }
    }
}
