//! Confines a report to the jobs of one user, team or namespace.

use gpuwarden_model::ledger::LedgerRow;

/// A row must match every part that is set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnerFilter {
    pub user: Option<String>,
    pub team: Option<String>,
    pub namespace: Option<String>,
}

impl OwnerFilter {
    pub(super) fn matches(&self, row: &LedgerRow) -> bool {
        let is = |wanted: &Option<String>, found| wanted.is_none() || wanted == found;
        is(&self.user, &row.user)
            && is(&self.team, &row.team)
            && is(&self.namespace, &row.pod_namespace)
    }
}
