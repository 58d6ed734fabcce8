//! Puts text into PromQL so that it stays text.

/// As a string of PromQL, whose escapes include JSON's.
pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// A matcher for a label that has one of those values. It ends with a comma.
pub(super) fn one_of<'a>(label: &str, values: impl IntoIterator<Item = &'a str>) -> String {
    let patterns: Vec<_> = values.into_iter().map(regex_lite::escape).collect();
    format!("{label}=~{},", quoted(&patterns.join("|")))
}

/// Gives an expression's series the label `term`. Several expressions can then be joined by `or`, which
/// compares every label but the name, and their series can be told apart in the answer.
pub(super) fn with_term(expression: &str, term: &str) -> String {
    format!(r#"label_replace({expression}, "term", "{term}", "", "")"#)
}
