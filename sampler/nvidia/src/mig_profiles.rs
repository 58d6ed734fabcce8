//! The MIG profiles that each of NVIDIA's models offers.

use gpuwarden_sampler::MigProfile;

const SEVEN_SLICE_MODELS: [&str; 11] =
    ["A100", "A800", "H100", "H800", "H20", "H200", "GH200", "B200", "GB200", "B300", "GB300"];

const SEVEN_SLICE_PROFILES: [MigProfile; 5] = [
    MigProfile { slices: 1, board_slices: 7, memory_eighths: 1 },
    MigProfile { slices: 1, board_slices: 7, memory_eighths: 2 },
    MigProfile { slices: 2, board_slices: 7, memory_eighths: 2 },
    MigProfile { slices: 3, board_slices: 7, memory_eighths: 4 },
    MigProfile { slices: 4, board_slices: 7, memory_eighths: 4 },
];

const A30_PROFILES: [MigProfile; 2] = [
    MigProfile { slices: 1, board_slices: 4, memory_eighths: 2 },
    MigProfile { slices: 2, board_slices: 4, memory_eighths: 4 },
];

/// The profiles that are smaller than the whole GPU, the smallest first.
pub(crate) fn of_model(model: Option<&str>) -> &'static [MigProfile] {
    let is_model =
        |name: &str| model.unwrap_or_default().split([' ', '-']).any(|word| word == name);
    if is_model("A30") {
        &A30_PROFILES
    } else if SEVEN_SLICE_MODELS.into_iter().any(is_model) {
        &SEVEN_SLICE_PROFILES
    } else {
        &[]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = 1024.0 * 1024.0;
    const GIB: f64 = 1024.0 * MIB;

    #[test]
    fn profiles_have_nvidias_names_and_room_for_the_job() {
        for (model, board_mib, job_gib, utilization, expected) in [
            ("NVIDIA H100 80GB HBM3", 81_559.0, 4.0, 0.1, Some("1g.10gb")),
            ("NVIDIA H100 80GB HBM3", 81_559.0, 9.9, 0.1, Some("1g.20gb")),
            ("NVIDIA A100-SXM4-40GB", 40_960.0, 4.0, 0.2, Some("2g.10gb")),
            ("NVIDIA H200", 143_771.0, 40.0, 0.1, Some("3g.71gb")),
            ("NVIDIA A30", 24_576.0, 4.0, 0.2, Some("1g.6gb")),
            ("NVIDIA RTX A3000", 6_144.0, 1.0, 0.1, None),
        ] {
            let board_bytes = board_mib * MIB;
            let fits =
                |profile: &&MigProfile| profile.fits(board_bytes, job_gib * GIB, utilization);
            let smallest = of_model(Some(model)).iter().find(fits);
            let name = smallest.map(|profile| profile.name(board_bytes));
            assert_eq!(name.as_deref(), expected, "{model}");
        }
    }

    #[test]
    fn the_simulator_has_the_profiles_of_an_h100() {
        assert_eq!(
            gpuwarden_sampler::SIMULATED_MIG_PROFILES,
            of_model(Some("NVIDIA H100 80GB HBM3"))
        );
    }
}
