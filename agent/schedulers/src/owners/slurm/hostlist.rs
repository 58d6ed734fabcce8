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
    let mut depth = 0;
    list.split(move |character| {
        depth += i32::from("[(".contains(character)) - i32::from("])".contains(character));
        character == ',' && depth == 0
    })
}

/// The numbers of `01-04,7`, padded as they are written.
pub(super) fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, range) = (first.len(), first.parse::<usize>().ok()?..=last.parse().ok()?);
        (width <= MAX_DIGITS).then_some(())?;
        (range.end().checked_sub(*range.start())? < MAX_NAMES - all.len()).then_some(())?;
        all.extend(range.map(|number| format!("{number:0width$}")));
    }
    Some(all)
}

/// `None` if it is malformed, or stands for more than any real list does.
pub(super) fn expand(list: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    let mut bytes_left = MAX_BYTES;
    for item in items(list) {
        let Some((prefix, rest)) = item.split_once('[') else {
            (all.len() < MAX_NAMES).then_some(())?;
            all.push(item.into());
            continue;
        };
        (item.matches('[').count() <= MAX_BRACKETS).then_some(())?;
        let (ranges, suffix) = rest.split_once(']')?;
        let (numbers, suffixes) = (numbers(ranges)?, expand(suffix)?);
        (all.len() + numbers.len() * suffixes.len() <= MAX_NAMES).then_some(())?;
        suffixes.iter().all(|own| prefix.len() + own.len() <= MAX_NAME_BYTES).then_some(())?;
        for number in numbers {
            for suffix in &suffixes {
                let name = format!("{prefix}{number}{suffix}");
                bytes_left = bytes_left.checked_sub(name.len())?;
                all.push(name);
            }
        }
    }
    Some(all)
}

pub(super) fn contains(list: &str, name: &str) -> bool {
    expand(list).is_some_and(|names| names.iter().any(|own| own == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_with_their_padding() {
        assert_eq!(expand("a[08-10,3]x,b").unwrap(), ["a08x", "a09x", "a10x", "a3x", "b"]);
        assert_eq!(expand("r[1-2]n[1-2]").unwrap(), ["r1n1", "r1n2", "r2n1", "r2n2"]);
        assert!(!contains("node[10-12]", "node1"));
        for bad in ["a[1", "a[3-1]", "a[x]", "a[0-99999999999]", "a[0-9999]b[0-9999]"] {
            assert_eq!(expand(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_list_that_would_take_the_stack_or_the_memory_is_refused() {
        let (deep, wide, long) = ("[1]".repeat(99_999), "0".repeat(99_999), "x".repeat(99_999));
        for bad in
            [deep, format!("[{wide}-9999]"), format!("{long}[0-9999]"), format!("[0-9999]{long}")]
        {
            assert_eq!(expand(&bad), None);
        }
        assert_eq!(expand(&format!("{}[0-99999]", &long[..200])), None);
    }
}
