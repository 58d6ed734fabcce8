//! The call that reads the latest values, and the blank values that DCGM gives for failures.

use super::call::{DcgmStatus, export, write_at};
use super::engine::lock_engine;
use super::entity::EntityPair;
use super::field_id::is_known;
use super::fields::{DcgmValue, read_field};
use crate::clock::{MICROSECOND, now};
use crate::code::{self, NvmlCode};
use crate::host::{hang_if, node};

/// This flag asks for a value from the driver, which needs no watch, instead of from the cache.
const FLAG_LIVE_DATA: u32 = 1;

// This is the layout of `dcgmFieldValue_v2`.
const RECORD_BYTES: usize = 4128;
const RECORD_VERSION: u32 = 0x0200_1020;
const VERSION_OFFSET: usize = 0;
const ENTITY_OFFSET: usize = 4;
const FIELD_OFFSET: usize = 12;
const TYPE_OFFSET: usize = 14;
const STATUS_OFFSET: usize = 16;
const TIMESTAMP_OFFSET: usize = 24;
const VALUE_OFFSET: usize = 32;

const INTEGER_BLANK: u64 = 0x7fff_ffff_ffff_fff0;
const DOUBLE_BLANK: f64 = (1_u64 << 47) as f64;

/// DCGM adds this to a blank value to say why it is blank.
fn blank_reason(error: NvmlCode) -> u8 {
    match error {
        code::NOT_FOUND => 1,
        code::NOT_SUPPORTED => 2,
        code::NO_PERMISSION => 3,
        _ => 0,
    }
}

fn write_value(record: &mut [u8], value: DcgmValue) {
    let mut write = |type_letter: u8, bytes: &[u8]| {
        write_at(record, TYPE_OFFSET, &u16::from(type_letter).to_ne_bytes());
        write_at(record, VALUE_OFFSET, bytes);
    };
    match value {
        DcgmValue::Integer(result) => {
            let number =
                result.unwrap_or_else(|error| INTEGER_BLANK + u64::from(blank_reason(error)));
            write(b'i', &number.to_ne_bytes());
        }
        DcgmValue::Double(result) => {
            let number =
                result.unwrap_or_else(|error| DOUBLE_BLANK + f64::from(blank_reason(error)));
            write(b'd', &number.to_ne_bytes());
        }
        DcgmValue::Text(text) => write(b's', format!("{text}\0").as_bytes()),
    }
}

/// When DCGM last updated a value that it reads at this period. Both are in microseconds.
fn last_update(entity: EntityPair, period: u64) -> u64 {
    let is_stale = node().dcgm.frozen.get() != 0 || entity.gpu().hung.get() != 0;
    if is_stale { 1 } else { now() / MICROSECOND / period * period }
}

/// `period_microseconds` is `None` for a field that nobody watches.
fn write_record(
    record: &mut [u8],
    entity: EntityPair,
    field: u16,
    period_microseconds: Option<i64>,
) {
    let status = if period_microseconds.is_some() { 0 } else { DcgmStatus::NotWatched as i32 };
    let period = period_microseconds.unwrap_or(1) as u64;

    write_at(record, VERSION_OFFSET, &RECORD_VERSION.to_ne_bytes());
    write_at(record, ENTITY_OFFSET, &entity.to_bytes());
    write_at(record, FIELD_OFFSET, &field.to_ne_bytes());
    write_at(record, STATUS_OFFSET, &status.to_ne_bytes());
    write_at(record, TIMESTAMP_OFFSET, &last_update(entity, period).to_ne_bytes());
    write_value(record, read_field(entity, field, period * MICROSECOND));
}

export! {
    fn dcgmEntitiesGetLatestValues(
        handle: usize,
        entities: *const EntityPair,
        entity_count: u32,
        fields: *const u16,
        field_count: u32,
        flags: u32,
        to: *mut [u8; RECORD_BYTES],
    ) {
        hang_if(&node().dcgm.hung);
        let engine = lock_engine(handle)?;
        let fields = std::slice::from_raw_parts(fields, field_count as usize);
        if !fields.iter().all(|&field| is_known(field)) {
            return Err(DcgmStatus::UnknownField);
        }
        let entities = std::slice::from_raw_parts(entities, entity_count as usize);
        let records = std::slice::from_raw_parts_mut(to, entities.len() * fields.len());
        let is_live = flags & FLAG_LIVE_DATA != 0;

        // DCGM promises no order, so the records are written backwards to catch a client that
        // relies on one.
        let mut records = records.iter_mut().rev();
        for &entity in entities {
            for (&field, record) in fields.iter().zip(&mut records) {
                let period = if is_live { Some(1) } else { engine.watch_period(entity, field) };
                write_record(record, entity, field, period);
            }
        }
        Ok(())
    }
}
