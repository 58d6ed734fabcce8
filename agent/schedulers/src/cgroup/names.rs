//! The forms of the ids in cgroups' names.

pub(super) fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub(super) fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) fn is_uuid(text: &str) -> bool {
    let mut groups = text.split('-').zip([8, 4, 4, 4, 12]);
    text.len() == 36 && groups.all(|(group, length)| is_hex(group, length))
}

pub(super) fn number_between(segment: &str, prefix: &str, suffix: &str) -> Option<u32> {
    segment.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()
}
