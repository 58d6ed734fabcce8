//! Slurm's lists of names, as in `gpu[01-04,7],login` or `/dev/nvidia[0-3]`.

/// More than any cluster has nodes.
const MAX_NAMES: usize = 1 << 18;
const MAX_NAME_BYTES: usize = 255;
/// Of all the names together.
const MAX_BYTES: usize = 4 << 20;
const MAX_DIGITS: usize = 20;
const MAX_BRACKETS: usize = 8;

/// Splits at the commas that are not within brackets or parentheses.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut depth: i32 = 0;
    list.split(move |character| {
        match character {
            '[' | '(' => depth += 1,
            ']' | ')' => depth -= 1,
            _ => {}
        }
        character == ',' && depth == 0
    })
}

/// The numbers of `01-04,7`, padded as they are written.
pub(super) fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let first: usize = first.parse().ok()?;
        let last: usize = last.parse().ok()?;
        if width > MAX_DIGITS || last < first || last - first >= MAX_NAMES - numbers.len() {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// `None` if it is malformed, or stands for more than any real list does.
pub(super) fn expand(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    let mut bytes_left = MAX_BYTES;
    for item in items(list) {
        let Some((prefix, rest)) = item.split_once('[') else {
            if names.len() >= MAX_NAMES {
                return None;
            }
            names.push(item.into());
            continue;
        };
        if item.matches('[').count() > MAX_BRACKETS {
            return None;
        }

        let (ranges, suffix) = rest.split_once(']')?;
        let numbers = numbers(ranges)?;
        let suffixes = expand(suffix)?;
        let are_too_many = names.len() + numbers.len() * suffixes.len() > MAX_NAMES;
        let is_too_long = |suffix: &String| prefix.len() + suffix.len() > MAX_NAME_BYTES;
        if are_too_many || suffixes.iter().any(is_too_long) {
            return None;
        }

        for number in numbers {
            for suffix in &suffixes {
                let name = format!("{prefix}{number}{suffix}");
                bytes_left = bytes_left.checked_sub(name.len())?;
                names.push(name);
            }
        }
    }
    Some(names)
}

pub(super) fn contains(list: &str, wanted: &str) -> bool {
    expand(list).is_some_and(|names| names.iter().any(|name| name == wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_with_their_padding() {
        assert_eq!(expand("a[08-10,3]x,b").unwrap(), ["a08x", "a09x", "a10x", "a3x", "b"]);
        assert_eq!(expand("r[1-2]n[1-2]").unwrap(), ["r1n1", "r1n2", "r2n1", "r2n2"]);
        assert!(!contains("node[10-12]", "node1"));
    }

    #[test]
    fn a_malformed_or_huge_range_is_refused() {
        for bad in ["a[1", "a[3-1]", "a[x]", "a[0-99999999999]", "a[0-9999]b[0-9999]"] {
            assert_eq!(expand(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_list_that_would_take_the_stack_or_the_memory_is_refused() {
        let deep = "[1]".repeat(99_999);
        let wide = "0".repeat(99_999);
        let long = "x".repeat(99_999);
        for bad in
            [deep, format!("[{wide}-9999]"), format!("{long}[0-9999]"), format!("[0-9999]{long}")]
        {
            assert_eq!(expand(&bad), None);
        }
        assert_eq!(expand(&format!("{}[0-99999]", &long[..200])), None);
    }
}
