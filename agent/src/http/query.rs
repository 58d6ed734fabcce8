//! The one parser of query strings.

/// The decoded keys and values of a query string, in their order.
pub(super) struct QueryString(Vec<(String, String)>);

impl QueryString {
    /// A `+` stands for itself and not for a space, because job ids such as `123+1` contain one.
    pub(super) fn parse(text: &str) -> Self {
        let text = text.replace('+', "%2B");
        Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    pub(super) fn of(uri: &hyper::Uri) -> Self {
        Self::parse(uri.query().unwrap_or_default())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// The value of `key`, if the query holds that key once and nothing else.
    pub(super) fn only(&self, key: &str) -> Option<&str> {
        match self.0.as_slice() {
            [(only_key, value)] if only_key == key => Some(value),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plus_is_kept_and_an_escape_is_decoded() {
        assert_eq!(QueryString::parse("job=123+1%20a%2Bb%26c").only("job"), Some("123+1 a+b&c"));
    }

    #[test]
    fn a_repeated_or_further_key_is_not_the_only_one() {
        assert_eq!(QueryString::parse("accept=false&accept=true").only("accept"), None);
        assert_eq!(QueryString::parse("accept=true&force=1").only("accept"), None);
    }
}
