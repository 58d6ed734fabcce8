//! Which MIG profile a job would fit in.

const SEVEN_SLICES: [&str; 11] =
    ["A100", "A800", "H100", "H800", "H20", "H200", "GH200", "B200", "GB200", "B300", "GB300"];

/// An instance has a little less memory than its name says.
const USABLE: f64 = 0.9;

/// The smallest that has the memory and the compute, on a model that has MIG.
pub(super) fn smallest(
    model: &str,
    total_bytes: f64,
    bytes: f64,
    utilization: f64,
) -> Option<String> {
    let is = |name: &str| model.split([' ', '-']).any(|word| word == name);
    // Compute slices, and eighths of the memory.
    let (slices, profiles): (u8, &[(u8, u8)]) = match () {
        () if is("A30") => (4, &[(1, 2), (2, 4)]),
        () if SEVEN_SLICES.into_iter().any(is) => (7, &[(1, 1), (1, 2), (2, 2), (3, 4), (4, 4)]),
        () => return None,
    };
    let part = |eighths: u8| f64::from(eighths) / 8.0;
    let &(own, eighths) = profiles.iter().find(|&&(own, eighths)| {
        bytes <= USABLE * part(eighths) * total_bytes
            && utilization <= f64::from(own) / f64::from(slices)
    })?;
    Some(format!(
        "{own}g.{}gb",
        (part(eighths) * (total_bytes / f64::from(1 << 30)).ceil()).round()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_have_nvidias_names_and_room_for_the_job() {
        for (model, total_mib, gib, utilization, expected) in [
            ("NVIDIA H100 80GB HBM3", 81_559.0, 4.0, 0.1, Some("1g.10gb")),
            ("NVIDIA H100 80GB HBM3", 81_559.0, 9.9, 0.1, Some("1g.20gb")),
            ("NVIDIA A100-SXM4-40GB", 40_960.0, 4.0, 0.2, Some("2g.10gb")),
            ("NVIDIA H200", 143_771.0, 40.0, 0.1, Some("3g.71gb")),
            ("NVIDIA A30", 24_576.0, 4.0, 0.2, Some("1g.6gb")),
            ("NVIDIA RTX A3000", 6_144.0, 1.0, 0.1, None),
        ] {
            let found =
                smallest(model, total_mib * 1_048_576.0, gib * 1_073_741_824.0, utilization);
            assert_eq!(found.as_deref(), expected, "{model}");
        }
    }
}
