//! What must hold for every registered rule.

use std::collections::BTreeSet;

use super::*;

const FAULT_REFERENCE: &str = include_str!("../../../../docs/reference/faults.md");

/// The names in the first column of the tables that are headed `Kind`.
fn documented_kinds() -> BTreeSet<&'static str> {
    let tables = FAULT_REFERENCE.split("\n\n").filter(|block| block.starts_with("| Kind |"));
    let first_cells = tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
    first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
}

#[test]
fn the_fault_reference_lists_exactly_the_registered_rules() {
    let registered: BTreeSet<_> = AnomalyKind::NAMES.iter().copied().collect();
    let documented = documented_kinds();
    let differing: Vec<_> = registered.symmetric_difference(&documented).collect();
    assert!(differing.is_empty(), "add or remove these in docs/reference/faults.md: {differing:?}");
}

#[test]
fn every_rule_is_read_back_from_its_stored_name() {
    let kinds = AnomalyKind::ALL.iter().map(|&kind| Rule::Kind(kind));
    for rule in kinds.chain([Rule::Xid(79), Rule::Sxid(20034)]) {
        let stored = serde_json::to_string(&rule).unwrap();
        assert_eq!(serde_json::from_str::<Rule>(&stored).unwrap(), rule);
    }
}

#[test]
fn the_rule_of_a_newer_release_cannot_be_read_so_that_the_store_keeps_it() {
    let error = serde_json::from_str::<Rule>("\"port_down\"").unwrap_err().to_string();
    assert!(error.starts_with("\"port_down\" is not a rule."), "{error}");
}
