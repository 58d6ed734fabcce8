//! Which GPUs of the campaign's node do work. A job is busy or idle by the GPU that it gets.

use std::ops::Range;

pub const GPU_COUNT: usize = 8;

pub const STEADY_GPUS: Range<usize> = 0..2;
pub const BURSTY_GPUS: Range<usize> = 2..4;
pub const IDLE_GPUS: Range<usize> = 4..GPU_COUNT;
