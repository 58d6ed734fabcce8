//! The part of an object's metadata that we read. Its managed fields can be most of an object.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) resource_version: String,
    pub(super) deletion_timestamp: Option<String>,
    pub(super) labels: StringMap,
    pub(super) annotations: StringMap,
    owner_references: Vec<OwnerReference>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct OwnerReference {
    pub(super) api_version: String,
    pub(super) kind: String,
    pub(super) name: String,
    pub(super) uid: String,
    controller: Option<bool>,
}

impl Metadata {
    /// The object that manages this one.
    pub(super) fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }
}

/// Labels or annotations. They stay JSON, since a map of very many short ones takes ten times that.
#[derive(Debug, Default, Deserialize)]
pub(super) struct StringMap(Option<Box<RawValue>>);

impl StringMap {
    pub(super) fn get(&self, key: &str) -> Option<String> {
        self.select(1, |other| other == key).into_values().next()
    }

    /// The first entries whose keys are wanted, up to `limit` of them.
    pub(super) fn select(
        &self,
        limit: usize,
        is_wanted: impl Fn(&str) -> bool,
    ) -> BTreeMap<String, String> {
        let Some(json) = &self.0 else { return BTreeMap::new() };
        json.deserialize_map(MapSelection { limit, is_wanted }).unwrap_or_default()
    }
}

struct MapSelection<Filter> {
    limit: usize,
    is_wanted: Filter,
}

impl<'de, Filter: Fn(&str) -> bool> Visitor<'de> for MapSelection<Filter> {
    type Value = BTreeMap<String, String>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map of strings")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Self::Value, Map::Error> {
        let mut selected = BTreeMap::new();
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            if selected.len() < self.limit
                && (self.is_wanted)(&key)
                && let Ok(value) = serde_json::from_str(value.get())
            {
                selected.insert(key, value);
            }
        }
        Ok(selected)
    }
}
