//! DCGM's entry points. Structs are written by byte offset and not through shared definitions, so
//! that a mistake in the sampler's definitions shows in the tests.

mod call;
mod engine;
mod entity;
mod field_id;
mod fields;
mod sessions;
mod topology;
mod values;
