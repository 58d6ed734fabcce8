//! Stored JSON that is damaged, or that a newer release wrote.
//!
//! Reading skips what makes no sense and keeps the rest. Writing puts back what was skipped or
//! unknown, so that the newer release finds it again after a rollback.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

pub(super) struct Decoded<T> {
    pub(super) value: T,
    /// Why each part was skipped.
    pub(super) skipped: Vec<String>,
}

pub(super) fn decode<T: DeserializeOwned + Default>(text: &str) -> Decoded<T> {
    if let Ok(value) = serde_json::from_str(text) {
        return Decoded { value, skipped: Vec::new() };
    }
    match serde_json::from_str(text) {
        Ok(mut json) => remove_unreadable(&mut json),
        Err(error) => Decoded { value: T::default(), skipped: vec![error.to_string()] },
    }
}

/// Removes parts of `json` until the rest is a `T`.
fn remove_unreadable<T: DeserializeOwned + Default>(json: &mut Value) -> Decoded<T> {
    let mut skipped = Vec::new();
    loop {
        let error = match serde_path_to_error::deserialize(&*json) {
            Ok(value) => return Decoded { value, skipped },
            Err(error) => error,
        };
        skipped.push(error.to_string());
        let path: Vec<&Segment> = error.path().iter().collect();
        if !remove(json, &path) {
            return Decoded { value: T::default(), skipped };
        }
    }
}

/// Removes the first list item on the path, or else the last field on it that exists. A list's
/// item goes whole, so that it can be put back whole. Returns whether anything was removed.
fn remove(json: &mut Value, path: &[&Segment]) -> bool {
    match (json, path) {
        (Value::Array(items), [Segment::Seq { index }, ..]) if *index < items.len() => {
            items.remove(*index);
            true
        }
        (
            Value::Object(fields),
            [Segment::Map { key } | Segment::Enum { variant: key }, rest @ ..],
        ) => {
            let Some(field) = fields.get_mut(key) else { return false };
            if !remove(field, rest) {
                fields.remove(key);
            }
            true
        }
        _ => false,
    }
}

/// The JSON of `value`, with all that `stored` has and a `T` does not. `None` if there is no such part.
pub(super) fn with_unknown_parts<T>(value: &T, stored: &str) -> Option<String>
where
    T: Serialize + DeserializeOwned + Default,
{
    let stored: Value = serde_json::from_str(stored).ok()?;
    let mut readable = stored.clone();
    let understood = serde_json::to_value(remove_unreadable::<T>(&mut readable).value).ok()?;
    let ours = serde_json::to_value(value).ok()?;
    let mut merged = ours.clone();
    put_back(Stored { whole: &stored, readable: &readable, understood: &understood }, &mut merged);
    (merged != ours).then(|| merged.to_string())
}

/// One place in the stored JSON.
#[derive(Clone, Copy)]
struct Stored<'a> {
    whole: &'a Value,
    /// Without what had to be skipped.
    readable: &'a Value,
    /// As we would write it, and so without unknown fields either.
    understood: &'a Value,
}

/// What says which incident or GPU an object is about.
fn identity(object: &Value) -> Option<&Value> {
    object.get("id").or(object.get("uuid"))
}

fn put_back(stored: Stored, ours: &mut Value) {
    if identity(stored.whole) != identity(ours) {
        return;
    }
    match (stored.whole, ours) {
        (Value::Object(fields), Value::Object(our_fields)) => {
            // An enum is an object of one field. Ours may have become another variant.
            let is_enum = fields.len() == 1 && !stored.understood.is_object();
            for (key, whole) in fields {
                match (stored.understood.get(key), our_fields.get_mut(key)) {
                    (Some(understood), Some(our_field)) => {
                        let readable = &stored.readable[key];
                        put_back(Stored { whole, readable, understood }, our_field);
                    }
                    (None, None) if !is_enum => {
                        our_fields.insert(key.clone(), whole.clone());
                    }
                    _ => {}
                }
            }
        }
        (Value::Array(items), Value::Array(our_items)) => {
            let Some(readable_items) = stored.readable.as_array() else { return };
            for whole in items {
                let Some(place) = readable_items.iter().position(|item| item == whole) else {
                    our_items.push(whole.clone());
                    continue;
                };
                let understood = &stored.understood[place];
                let is_same = |item: &&mut Value| {
                    *item == understood
                        || (identity(item).is_some() && identity(item) == identity(whole))
                };
                if let Some(our_item) = our_items.iter_mut().find(is_same) {
                    put_back(Stored { whole, readable: whole, understood }, our_item);
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Rule {
        #[serde(rename = "xid:79")]
        FallenOffTheBus,
    }

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    #[serde(default)]
    struct Facts {
        count: u32,
        rules: Vec<(String, Rule)>,
        gpus: Vec<Gpu>,
        open: Option<Gpu>,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Gpu {
        uuid: String,
        index: u32,
    }

    fn gpu(uuid: &str, index: u32) -> Gpu {
        Gpu { uuid: uuid.into(), index }
    }

    #[test]
    fn only_the_values_that_make_no_sense_are_skipped() {
        let stored = json!({
            "count": "many",
            "rules": [["a", "new_rule"], ["b", "xid:79"], ["c"]],
            "gpus": [{"uuid": "GPU-1", "index": 1}],
        });
        let Decoded { value, skipped } = decode::<Facts>(&stored.to_string());
        let rules = vec![("b".into(), Rule::FallenOffTheBus)];
        assert_eq!(value, Facts { count: 0, rules, gpus: vec![gpu("GPU-1", 1)], open: None });
        assert_eq!(skipped.len(), 3, "{skipped:?}");
    }

    #[test]
    fn text_that_is_no_json_or_of_another_shape_gives_the_default() {
        for text in ["{", "", "7", "[[]]"] {
            let Decoded { value, skipped } = decode::<Facts>(text);
            assert_eq!(value, Facts::default());
            assert!(!skipped.is_empty());
        }
    }

    #[test]
    fn unknown_values_and_fields_outlast_any_number_of_writes() {
        let mut stored = json!({
            "count": 1,
            "repair": {"step": "reset"},
            "rules": [["a", "new_rule"], ["b", "xid:79"]],
            "gpus": [{"uuid": "GPU-1", "index": 1, "resets": 2}],
        })
        .to_string();
        let ours =
            Facts { count: 2, gpus: vec![gpu("GPU-0", 1), gpu("GPU-1", 0)], ..Facts::default() };
        for _ in 0..3 {
            stored = with_unknown_parts(&ours, &stored).unwrap();
        }
        let expected = json!({
            "count": 2,
            "repair": {"step": "reset"},
            "rules": [["a", "new_rule"]],
            "gpus": [{"uuid": "GPU-0", "index": 1}, {"uuid": "GPU-1", "index": 0, "resets": 2}],
            "open": null,
        });
        assert_eq!(serde_json::from_str::<Value>(&stored).unwrap(), expected);
    }

    #[test]
    fn an_unknown_field_goes_when_its_object_does() {
        let stored = json!({"open": {"uuid": "GPU-1", "index": 1, "resets": 2}}).to_string();
        for open in [None, Some(gpu("GPU-2", 1))] {
            assert_eq!(with_unknown_parts(&Facts { open, ..Facts::default() }, &stored), None);
        }
    }
}
