//! The calls that start or connect to an engine, and that set up groups and watches in it.

use std::ffi::{CStr, c_char, c_int};

use super::call::{DcgmStatus, export};
use super::engine::{
    EMBEDDED_HANDLE, WatchKey, change_engine, current_connection_handle, initialize, lock_engine,
    require_valid_handle, shut_down,
};
use super::entity::EntityPair;
use crate::host::node;

/// A struct's version is in the top byte, and its size is in the rest.
const CONNECT_PARAMETERS_VERSION: u32 = 0x0200_0010;

/// This has the layout of `dcgmConnectV2Params_t`.
#[repr(C)]
struct ConnectParameters {
    version: u32,
    persist_after_disconnect: u32,
    timeout_milliseconds: u32,
    address_is_unix_socket: u32,
}

export! {
    fn dcgmInit() {
        initialize();
        Ok(())
    }

    fn dcgmShutdown() {
        shut_down();
        Ok(())
    }

    fn dcgmStartEmbedded(_mode: c_int, to: *mut usize) {
        require_valid_handle(EMBEDDED_HANDLE)?;
        if node().error.get() != 0 {
            return Err(DcgmStatus::InitError);
        }
        node().dcgm.embedded_engines.add(1);
        to.write(EMBEDDED_HANDLE);
        Ok(())
    }

    fn dcgmStopEmbedded(_handle: usize) {
        node().dcgm.embedded_engines.subtract(1);
        Ok(())
    }

    fn dcgmConnect_v2(
        address: *const c_char,
        parameters: *const ConnectParameters,
        to: *mut usize,
    ) {
        let parameters = &*parameters;
        if parameters.version != CONNECT_PARAMETERS_VERSION {
            return Err(DcgmStatus::VersionMismatch);
        }
        let address_is_path = CStr::from_ptr(address).to_bytes().contains(&b'/');
        if address_is_path != (parameters.address_is_unix_socket == 1) {
            return Err(DcgmStatus::ConnectionNotValid);
        }

        let handle = current_connection_handle();
        require_valid_handle(handle)?;
        node().dcgm.connections.add(1);
        to.write(handle);
        Ok(())
    }

    fn dcgmDisconnect(_handle: usize) {
        node().dcgm.connections.subtract(1);
        Ok(())
    }

    fn dcgmGroupCreate(handle: usize, _kind: c_int, _name: *const c_char, to: *mut usize) {
        let group = change_engine(handle, |engine| engine.create_entity_group())?;
        to.write(group);
        Ok(())
    }

    fn dcgmGroupAddEntity(handle: usize, group: usize, kind: u32, id: u32) {
        lock_engine(handle)?.add_entity(group, EntityPair { kind, id })
    }

    fn dcgmGroupDestroy(handle: usize, group: usize) {
        change_engine(handle, |engine| engine.destroy_entity_group(group))
    }

    fn dcgmFieldGroupCreate(
        handle: usize,
        count: c_int,
        fields: *const u16,
        name: *const c_char,
        to: *mut usize,
    ) {
        let name = CStr::from_ptr(name);
        let fields = std::slice::from_raw_parts(fields, count as usize);
        let group = change_engine(handle, |engine| engine.create_field_group(name, fields))?;
        to.write(group);
        Ok(())
    }

    fn dcgmFieldGroupDestroy(handle: usize, group: usize) {
        change_engine(handle, |engine| engine.destroy_field_group(group))
    }

    fn dcgmWatchFields(
        handle: usize,
        entity_group: usize,
        field_group: usize,
        period_microseconds: i64,
        keep_seconds: f64,
        _keep_samples: c_int,
    ) {
        node().dcgm.kept_seconds.set(keep_seconds as u64);
        let key = WatchKey { entity_group, field_group };
        change_engine(handle, |engine| engine.watch(key, period_microseconds))
    }

    fn dcgmUnwatchFields(handle: usize, entity_group: usize, field_group: usize) {
        change_engine(handle, |engine| engine.unwatch(WatchKey { entity_group, field_group }))
    }

    fn dcgmUpdateAllFields(handle: usize, _wait: c_int) {
        require_valid_handle(handle)
    }
}
