//! DCGM's entry points. Structs are written by byte offset, so that they check the sampler's types.

/// Defines an entry point, as `nvml`'s macro does. DCGM's error codes are negative.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            #[allow(unused_unsafe)]
            // SAFETY: the caller passes pointers that are valid as `dcgm_agent.h` describes them.
            let answer = || -> Result<(), i32> { unsafe { $body } };
            answer().err().unwrap_or(0)
        }
    )*};
}

mod engine;
mod fields;
mod values;

const BAD_PARAMETER: i32 = -1;
const VERSION_MISMATCH: i32 = -12;

const GPU: u32 = 1;
const GPU_INSTANCE: u32 = 4;
const COMPUTE_INSTANCE: u32 = 5;

/// Kind and id. An instance's id is seven times its GPU's, plus its place.
type Entity = [u32; 2];

fn gpu_index([kind, id]: Entity) -> usize {
    (if kind == GPU { id } else { id / 7 }) as usize
}
